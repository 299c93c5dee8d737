//! Data and offers that a program holds by their address, until it receives or releases them.

use std::ffi::c_void;

use foldhash::HashMap;
use rucx::{
    Claimed,
    raw::{InPlace, Memory, Outcome, Receipt},
};

use crate::{
    abi::*,
    datatype::{self, Side, room_for},
    request::{self, Kind, Options},
    status::{Failure, Result, given, pointer, status},
    worker::Worker,
};

pub(crate) struct Kept {
    /// The data of the handler that is running, which move here only if it keeps them.
    pub(super) shown: Option<*mut [u8]>,
    /// Most are let go before the next comes, and so never reach the map.
    latest: Option<(*mut u8, Item)>,
    earlier: HashMap<*mut u8, Item>,
    /// What the address of a message's data is a multiple of.
    pub(super) alignment: usize,
}

pub(super) enum Item {
    /// The storage, and where the data start in it.
    Bytes(Vec<u8>, usize),
    InPlace(InPlace),
    /// They last until the handler that is running returns.
    Shown(*mut [u8]),
    /// Its address is that of the box.
    Offer(Box<Claimed>),
}

impl Kept {
    pub(crate) fn new(alignment: usize) -> Result<Self> {
        if alignment != 0 && !alignment.is_power_of_two() {
            let reason = format!("am_alignment is {alignment}, not a power of two");
            return Err(Failure::invalid(reason));
        }
        Ok(Self {
            shown: None,
            latest: None,
            earlier: HashMap::default(),
            alignment: alignment.max(1),
        })
    }

    /// Keeps bytes where they are, and returns their address. There is at least one.
    pub(crate) fn keep_bytes(&mut self, bytes: Vec<u8>) -> *mut u8 {
        self.keep(Item::Bytes(bytes, 0))
    }

    pub(super) fn keep(&mut self, mut item: Item) -> *mut u8 {
        let address = item.address();
        if let Some((address, item)) = self.latest.replace((address, item)) {
            self.earlier.insert(address, item);
        }
        address
    }

    pub(super) fn take(&mut self, data: *mut u8) -> Option<Item> {
        if let Some(shown) = self.shown.take_if(|it| it.cast() == data) {
            return Some(Item::Shown(shown));
        }
        self.latest.take_if(|it| it.0 == data).map(|it| it.1).or_else(|| self.earlier.remove(&data))
    }
}

impl Item {
    /// Even an empty copy has an address of its own.
    pub(super) fn aligned_copy(bytes: &[u8], alignment: usize) -> Result<Self> {
        let mut storage = room_for(bytes.len().saturating_add(alignment))?;
        let padding = storage.as_ptr().align_offset(alignment);
        storage.resize(padding, 0);
        storage.extend_from_slice(bytes);
        Ok(Self::Bytes(storage, padding))
    }

    pub(super) fn address(&mut self) -> *mut u8 {
        match self {
            Self::Bytes(storage, start) => storage.as_mut_ptr().wrapping_add(*start),
            Self::InPlace(data) => data.as_mut_ptr(),
            Self::Shown(data) => data.cast(),
            Self::Offer(offer) => (&raw mut **offer).cast(),
        }
    }
}

fn take(worker: &Worker, data: *mut u8) -> Result<Item> {
    let item = worker.serial.turn().state().kept.take(data);
    item.ok_or_else(|| Failure::invalid(format!("{data:p} isn't data that this worker is keeping")))
}

fn receive_here(data: &[u8], into: Memory) -> Result<Receipt> {
    into.fill(data)?;
    let mut outcome = Outcome::default();
    outcome.value = data.len() as u64;
    Ok(Receipt::Ended(outcome))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: Option<&Worker>,
    data: *mut u8,
    buffer: *mut c_void,
    count: usize,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    pointer("ucp_am_recv_data_nbx", || unsafe {
        let (worker, options) = (given(worker, "the worker")?, Options::read(param)?);
        let into = datatype::memory(buffer, count, options, Side::Receive)?;
        let receipt = match take(worker, data)? {
            // That is how a program gives it up.
            Item::Offer(_) if count == 0 => Receipt::Ended(Outcome::default()),
            Item::Offer(offer) => {
                options.tell_received(
                    Kind::Bytes,
                    TagInfo { sender_tag: 0, length: offer.info().len },
                );
                worker.core.raw().receive_claimed(*offer, into)
            }
            Item::Bytes(storage, start) => receive_here(&storage[start..], into)?,
            Item::InPlace(data) => receive_here(data.bytes(), into)?,
            Item::Shown(data) => receive_here(&*data, into)?,
        };
        request::hand_over_receive(worker, receipt, Kind::Bytes, options)
    })
}

fn release(worker: &Worker, data: *mut u8) -> Result<()> {
    if let Item::Bytes(storage, _) = take(worker, data)? {
        worker.core.raw().recycle(storage);
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_am_data_release(worker: Option<&Worker>, data: *mut u8) {
    status("ucp_am_data_release", || release(given(worker, "the worker")?, data));
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_stream_data_release(
    endpoint: Option<&crate::endpoint::Endpoint>,
    data: *mut u8,
) {
    status("ucp_stream_data_release", || {
        release(given(endpoint, "the endpoint")?.worker.get(), data)
    });
}
