//! The core's records, fed to a real worker in both directions while it makes calls of its own.
//!
//! This knows the format of `ucp-core/src/wire/record.rs`, so that most inputs get past its checks.

use std::sync::{Arc, Mutex};

use arbitrary::{Result, Unstructured};
use rucx::{
    AtomicOp, Context, Endpoint, FlushMode, Receiving, Region, RemoteKey, Request, Rights, Tags,
    Transfer, Worker,
    transport::{Header, InboundId, Route},
};

use crate::puppet::{MAX_MESSAGE, Puppet, Report};

const REGION_LEN: usize = 2048;
const MAX_HANDLED: usize = 1 << 16;

const PUT: u64 = 0;
const GET: u64 = 1;
const ATOMIC: u64 = 2;
const REGION: u64 = 3;
const MESSAGE: u64 = 6;
const TAG: u64 = 7;
const SYNCHRONOUS: u64 = 8;
const OPEN: u64 = 9;
const MORE: u64 = 10;
const BYTES: u64 = 11;
const HELLO: u64 = 12;
const DATA: u64 = 14;
const PULL: u64 = 18;
const BULK: u64 = 19;
const BATCH: u64 = 22;
const SHELVED: u64 = 23;
/// The flags of `OPEN`.
const OFFER: u64 = 1;
const TAGGED: u64 = 4;
const CALL: u64 = 8;
const RESPONSE: u64 = 16;

struct Record {
    kind: u64,
    flags: u64,
    arg: u64,
    payload: Vec<u8>,
}

impl Record {
    fn new(kind: u64, flags: u64, arg: u64, words: &[u64]) -> Self {
        Self { kind, flags, arg, payload: words.iter().flat_map(|it| it.to_le_bytes()).collect() }
    }

    fn header(&self) -> Header {
        Header { tag: 1 | (self.kind % 32) << 1 | (self.flags % 32) << 6, arg: self.arg }
    }

    /// Puts its payload on a shelf, and gives the record that names that.
    fn shelve(self, shelf: &mut Vec<u8>) -> Self {
        let arg = (self.kind % 32)
            | ((self.payload.len() as u64) << 5)
            | ((shelf.len() as u64 / 64) << 22);
        shelf.extend(self.payload);
        shelf.resize(shelf.len().next_multiple_of(64), 0);
        Self::new(SHELVED, self.flags, arg, &[self.arg])
    }

    fn pack(&self) -> Vec<u8> {
        let word = self.header().tag | (self.payload.len() as u64) << 11 | self.arg << 24;
        let mut bytes = [&word.to_le_bytes(), &self.payload[..]].concat();
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        bytes
    }
}

/// What an input has made the worker do. Inputs that reach none of it would test nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    pub regions_written: usize,
    pub messages_handled: usize,
    pub receives_succeeded: usize,
    pub transfers_succeeded: usize,
}

/// What handlers add to.
#[derive(Default)]
struct Handled {
    count: usize,
    receives: Vec<Receiving>,
    transfers: Vec<Transfer>,
}

/// Mostly small, as the numbers that get past the checks are.
fn number(input: &mut Unstructured<'_>) -> Result<u64> {
    Ok(match input.arbitrary::<u8>()? {
        255 => input.arbitrary()?,
        250.. => input.arbitrary::<u16>()?.into(),
        small @ 128.. => u64::from(small % 4) * 8,
        small => small.into(),
    })
}

fn buffer(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    Ok(vec![0xa5; number(input)? as usize % (MAX_MESSAGE + 1)])
}

/// The id by which records name a region. In its key, that is the word before its address.
fn id_of(region: &Region) -> u64 {
    let (key, address) = (region.key(), region.as_ptr().addr().to_le_bytes());
    let end = key.windows(8).position(|word| word == address).unwrap();
    u64::from_le_bytes(*key[..end].last_chunk().unwrap())
}

struct Stage {
    puppet: Puppet,
    worker: Worker,
    endpoint: Endpoint,
    key: RemoteKey,
    region_ids: [u64; 2],
    handled: Arc<Mutex<Handled>>,
    requests: Vec<Request>,
}

impl Stage {
    /// A run of records that belong together, or one of any kind.
    fn phrase(&self, input: &mut Unstructured<'_>) -> Result<Vec<Record>> {
        let (a, b, small) = (number(input)?, number(input)?, input.int_in_range(0..=1)?);
        let bytes = |kind, arg, payload| Record { kind, flags: 0, arg, payload };
        let select = Record::new(REGION, 0, 0, &[self.region_ids[usize::from(b != 1)]]);
        let open = |flags, len| match b % 2 == 1 {
            true => Record::new(OPEN, flags | TAGGED, 0, &[len, small]),
            false => Record::new(OPEN, flags, small, &[len, 0]),
        };
        Ok(match input.int_in_range(0..=11)? {
            0 => vec![select, bytes(PUT, a, buffer(input)?)],
            1 => vec![select, Record::new(GET, 0, a, &[b])],
            2 => vec![select, Record::new(ATOMIC + 2 * small, b, a, &[a, b])],
            3 => vec![bytes(MESSAGE, small | (a % 2) << 16, buffer(input)?)],
            4 => vec![Record::new(*input.choose(&[TAG, SYNCHRONOUS])?, 0, b, &[small, a, b])],
            5 => {
                let data = buffer(input)?;
                let flags = *input.choose(&[0, 0, CALL, RESPONSE])?;
                vec![open(flags, data.len() as u64), bytes(MORE, 0, data)]
            }
            6 => {
                // Keys to the sender's buffer may follow the offer's id and length.
                let mut description = Record::new(MORE, 0, 0, &[small, a]);
                if input.ratio(1, 4)? {
                    let len = input.int_in_range(0..=16)?;
                    description.payload.extend(input.bytes(len)?);
                }
                vec![open(OFFER, description.payload.len() as u64), description]
            }
            7 => vec![bytes([BULK, DATA][small as usize], 0, buffer(input)?)],
            8 => vec![Record::new(PULL + 2 * small, a / 2 % 2, 0, &[a % 2, b])],
            9 => vec![Record { flags: small, ..bytes(BYTES, 0, buffer(input)?) }],
            _ => {
                let mut record = Record::new(number(input)?, number(input)?, a, &[b, small]);
                record.payload.resize(buffer(input)?.len(), 0xa5);
                vec![record]
            }
        })
    }

    /// Has records arrive by one of the four ways that they can.
    fn send(&self, route: Route, records: Vec<Record>, input: &mut Unstructured<'_>) -> Result<()> {
        let (mut packed, step) = (
            records.iter().flat_map(Record::pack).collect::<Vec<_>>(),
            input.arbitrary::<u8>()?.into(),
        );
        if input.ratio(1, 32)? {
            packed.truncate((number(input)? as usize).saturating_add(8));
        }
        let message = |header, payload| Report::Message { route, header, payload, step };
        match input.int_in_range(0..=3)? {
            0 => records
                .into_iter()
                .for_each(|it| self.puppet.report(message(it.header(), it.payload))),
            1 => self.puppet.report(message(Record::new(BATCH, 0, 0, &[]).header(), packed)),
            2 => self.puppet.report(Report::Records(route, packed)),
            _ => {
                let mut shelf = Vec::new();
                let mut records: Vec<_> =
                    records.into_iter().map(|it| it.shelve(&mut shelf)).collect();
                if input.ratio(1, 16)? {
                    records[0].arg ^= input.arbitrary::<u64>()?;
                }
                self.puppet.report(Report::Shelf(route, shelf));
                self.puppet.report(Report::Records(
                    route,
                    records.iter().flat_map(Record::pack).collect(),
                ));
            }
        }
        Ok(())
    }

    /// A new connection, whose hello is sound unless the input damages it.
    fn accept(&self, inbound: InboundId, input: &mut Unstructured<'_>) -> Result<()> {
        let pairing = [input.int_in_range(0..=1)? * 2, 0, 0, 0, 0, 0, 0, 0, 0];
        let mut payload = [&pairing, self.worker.address()].concat();
        if input.ratio(1, 8)? {
            let at = input.choose_index(payload.len())?;
            payload[at] ^= input.arbitrary::<u8>()?;
        }
        let rest = payload.split_off(input.choose_index(payload.len())?);
        let piece = |arg, payload| Record { kind: HELLO, flags: 0, arg, payload };
        self.puppet.report(Report::Lost(inbound));
        self.puppet.report(Report::Accepted(inbound));
        let pieces = vec![piece(rest.len() as u64, payload), piece(0, rest)];
        self.send(Route::Incoming(inbound), pieces, input)
    }

    fn speak(&self, input: &mut Unstructured<'_>) -> Result<()> {
        let (inbound, dialled) = (InboundId(input.int_in_range(0..=1)?), self.puppet.dialled());
        match (input.int_in_range(0..=31)?, input.choose(&dialled).ok()) {
            (0..=3, _) => self.accept(inbound, input)?,
            (4, _) => self.puppet.report(Report::Lost(inbound)),
            (5, Some(&conn)) => self.puppet.report(Report::Closed(conn)),
            (6, Some(&conn)) => self.puppet.report(Report::Acknowledged(conn, number(input)?)),
            (7..=14, Some(&conn)) => {
                self.send(Route::Outgoing(conn), self.phrase(input)?, input)?
            }
            _ => self.send(Route::Incoming(inbound), self.phrase(input)?, input)?,
        }
        Ok(())
    }

    fn call(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let Self { worker, endpoint, key, .. } = self;
        let (data, tag) = (buffer(input)?, input.int_in_range(0..=1)?);
        let Handled { receives, transfers, .. } = &mut *self.handled.lock().unwrap();
        match input.int_in_range(0..=13)? {
            0 => transfers.extend(endpoint.start_get(data, key, 0)),
            1 => drop(endpoint.start_send(0, b"header", data)),
            2 => transfers.extend(endpoint.start_offer(0, b"header", data)),
            3 => transfers.extend(endpoint.start_send_tagged_sync(tag, data)),
            4 => drop(endpoint.start_fetch(AtomicOp::Add(1u32), key, 0)),
            5 => self.requests.extend(endpoint.start_flush(FlushMode::Remote)),
            6 | 7 => receives.push(worker.start_receive(Tags::masked(0, tag), data)),
            8 => receives.extend(worker.claim(Tags::ANY).map(|it| it.start_receive(data))),
            9 => receives.push(endpoint.start_read_stream(data)),
            10 => drop(receives.pop()),
            11 => _ = worker.peers().first().map(|peer| worker.evict(peer.id)),
            12 => drop(endpoint.start_call(0, b"header", data)),
            _ => *endpoint = worker.connect(worker.address()).unwrap(),
        }
        Ok(())
    }

    fn play(&mut self, input: &mut Unstructured<'_>, open: &mut Option<Region>) -> Result<()> {
        self.accept(InboundId(0), input)?;
        while !input.is_empty() {
            match input.int_in_range(0..=63)? {
                0 if input.ratio(1, 4)? => drop(open.take()),
                1 => self.puppet.toggle_full(),
                2..=19 => self.call(input)?,
                20..=47 => self.speak(input)?,
                _ => _ = self.worker.progress(),
            }
        }
        Ok(())
    }
}

/// One handler takes whole messages and replies, and the other takes offers.
fn set_handlers(worker: &Worker) -> Arc<Mutex<Handled>> {
    let handled = Arc::<Mutex<Handled>>::default();
    let [whole, offers] = [handled.clone(), handled.clone()];
    worker.on_message(0, move |message| {
        assert!([message.header(), message.data()].concat().len() <= MAX_HANDLED);
        whole.lock().unwrap().count += 1;
        // It fails unless the message is a call.
        let _ = message.respond(vec![0; 8]);
        if let Ok(endpoint) = message.reply_endpoint() {
            let offer = endpoint.start_offer(0, &[], vec![0; 8]);
            whole.lock().unwrap().transfers.extend(offer);
        }
    });
    worker.on_message_or_offer(1, move |message| {
        offers.lock().unwrap().receives.push(message.claim().start_receive(vec![0; 64]));
    });
    handled
}

/// Nothing panics, a read-only region stays as it was, and every request ends.
pub fn run(bytes: &[u8]) -> Effects {
    let Some((&mode, rest)) = bytes.split_first() else { return Effects::default() };
    let puppet = Puppet::new(mode & 1 != 0, mode & 2 != 0);
    let context = Context::builder().domain(Arc::new(puppet.clone())).build().unwrap();
    let worker = context.worker_builder().max_message(MAX_HANDLED).build().unwrap();
    if mode & 4 != 0 {
        // SAFETY: the puppet never writes to a shelf.
        unsafe { worker.raw().leave_data_in_place() };
    }
    let read_only = context.register(vec![0; REGION_LEN], Rights::READ).unwrap();
    let open = context.register(vec![0; REGION_LEN], Rights::ALL).unwrap();
    let mut stage = Stage {
        puppet,
        endpoint: worker.connect(worker.address()).unwrap(),
        key: context.unpack_key(open.key()).unwrap(),
        region_ids: [id_of(&read_only), id_of(&open)],
        handled: set_handlers(&worker),
        requests: Vec::new(),
        worker,
    };
    let mut open = Some(open);
    // An error says only that the input has run out.
    let _ = stage.play(&mut Unstructured::new(rest), &mut open);

    let Stage { worker, handled, mut requests, .. } = stage;
    worker.progress();
    drop(worker);
    assert!(requests.iter_mut().all(|request| request.test().is_some()));
    let is_blank = |region: &Region| region.load::<[u8; REGION_LEN]>(0).unwrap() == [0; REGION_LEN];
    assert!(is_blank(&read_only));

    let Handled { count, mut receives, mut transfers } =
        std::mem::take(&mut *handled.lock().unwrap());
    assert!(receives.iter_mut().all(Receiving::has_ended));
    assert!(transfers.iter_mut().all(Transfer::has_ended));
    let now = std::time::Duration::ZERO;
    Effects {
        regions_written: open.iter().filter(|region| !is_blank(region)).count(),
        messages_handled: count,
        receives_succeeded: receives.iter_mut().filter_map(|it| it.wait(now).ok()).count(),
        transfers_succeeded: transfers.into_iter().filter_map(|it| it.wait(now).ok()).count(),
    }
}
