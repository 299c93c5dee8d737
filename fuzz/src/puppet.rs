//! A real worker whose only peer, in both directions, says whatever the input does.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use arbitrary::Unstructured;
use rucx::{
    AtomicOp, Context, FlushMode, Region, Rights,
    transport::{
        Capabilities, ConnId, Connect, Disconnect, Domain, Events, Flush, FlushScope, Header,
        InboundId, Part, Post, Result, Route, Setup, Token, Transport, View,
    },
};

const CONN: ConnId = ConnId(0);
const INBOUND: InboundId = InboundId(0);
const MAX_MESSAGE: usize = 1024;

type Report = Box<dyn FnOnce(&mut dyn Events) + Send>;

#[derive(Clone, Default)]
struct Puppet(Arc<Mutex<Strings>>);

#[derive(Default)]
struct Strings {
    reports: VecDeque<Report>,
    is_full: bool,
}

impl Puppet {
    fn report(&self, report: impl FnOnce(&mut dyn Events) + Send + 'static) {
        self.0.lock().unwrap().reports.push_back(Box::new(report));
    }

    fn post(&self, payload: View<'_>) -> Result<Post> {
        assert!(payload.to_vec().len() <= MAX_MESSAGE);
        Ok(if self.0.lock().unwrap().is_full { Post::Full } else { Post::Accepted })
    }
}

impl std::fmt::Debug for Puppet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Puppet")
    }
}

// SAFETY: it registers nothing.
unsafe impl Domain for Puppet {
    fn name(&self) -> &str {
        "puppet"
    }

    fn device(&self) -> &str {
        "input"
    }

    fn open(&self, _: &Setup) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: it takes no loans.
unsafe impl Transport for Puppet {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.max_message = MAX_MESSAGE;
        capabilities
    }

    fn address(&self) -> Vec<u8> {
        vec![1]
    }

    fn reaches(&self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, _: ConnId, _: &[u8]) -> Result<Connect> {
        Ok(Connect::Ready)
    }

    fn disconnect(&mut self, _: ConnId) -> Disconnect {
        Disconnect::Released
    }

    fn progress(&mut self, events: &mut dyn Events) -> usize {
        let reports = std::mem::take(&mut self.0.lock().unwrap().reports);
        reports.into_iter().map(|report| report(events)).count()
    }

    fn flush(&mut self, _: ConnId, _: FlushScope, _: Token) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn flush_iface(&mut self, _: FlushScope, _: Option<Token>) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn send(&mut self, _: ConnId, _: Header, payload: View<'_>) -> Result<Post> {
        self.post(payload)
    }

    fn reply(&mut self, _: InboundId, _: Header, payload: View<'_>) -> Result<Post> {
        self.post(payload)
    }
}

/// Mostly small, as the numbers that get past the checks are.
fn number(input: &mut Unstructured<'_>) -> arbitrary::Result<u64> {
    Ok(match input.arbitrary::<u8>()? {
        255 => input.arbitrary()?,
        254 => input.arbitrary::<u16>()?.into(),
        small => small.into(),
    })
}

/// Twelve bits of kind and flags, and above them a subject that is often one of `subjects`.
fn tag(input: &mut Unstructured<'_>, subjects: &[u64]) -> arbitrary::Result<u64> {
    let known = subjects.get(input.int_in_range(0..=subjects.len())?).copied().unwrap_or(0);
    Ok((known ^ number(input)?) << 12 | number(input)? & 0xfff)
}

/// The subject by which messages name a region. In its key, that is the word before its address.
fn subject_of(region: &Region) -> u64 {
    let (key, address) = (region.key(), region.as_ptr().addr().to_le_bytes());
    let end = key.windows(8).position(|word| word == address).unwrap();
    u64::from_le_bytes(*key[..end].last_chunk().unwrap())
}

/// Delivers a message or reply, whole, or if it is long enough in parts of `step` bytes.
fn deliver(events: &mut dyn Events, route: Route, header: Header, payload: &[u8], step: usize) {
    let mut part = Part { offset: 0, total: payload.len() };
    match route {
        _ if step > 0 && part.total > rucx::transport::MIN_MESSAGE => {
            while part.offset < part.total {
                let before = part;
                events.part(route, header, before, &mut |into| {
                    assert!((1..=part.total - part.offset).contains(&into.len()));
                    let len = step.min(into.len());
                    into.chunk(0, len).copy_from(payload[part.offset..][..len].into());
                    part.offset += len;
                    len
                });
                assert!(part.offset > before.offset, "`fill` wasn't called");
            }
        }
        Route::Incoming(inbound) => events.message(inbound, header, payload.into()),
        Route::Outgoing(conn) => events.reply(conn, header, payload.into()),
    }
}

/// Nothing panics, a read-only region stays as it was, and every request ends.
pub fn run(bytes: &[u8]) -> arbitrary::Result<()> {
    let (input, puppet) = (&mut Unstructured::new(bytes), Puppet::default());
    let context = Context::builder().domain(Arc::new(puppet.clone())).build().unwrap();
    let worker = context.worker_builder().max_message(1 << 16).build().unwrap();
    worker
        .on_message(0, |message| assert!(message.header().len() + message.data().len() <= 1 << 16));
    let read_only = context.register(vec![0; 2048], Rights::READ).unwrap();
    let mut open = Some(context.register(vec![0; 2048], Rights::ALL).unwrap());
    let key = context.unpack_key(open.as_ref().unwrap().key()).unwrap();
    // The last stands for the handler of public messages.
    let subjects = [subject_of(&read_only), subject_of(open.as_ref().unwrap()), 1 << 16];
    let endpoint = worker.connect(worker.address()).unwrap();
    let (mut transfers, mut requests) = (Vec::new(), Vec::new());
    puppet.report(|events| events.accepted(INBOUND));

    while !input.is_empty() {
        match input.int_in_range(0..=11)? {
            direction @ 0..=3 => {
                let route =
                    if direction < 3 { Route::Incoming(INBOUND) } else { Route::Outgoing(CONN) };
                let header = Header { tag: tag(input, &subjects)?, arg: number(input)? };
                let mut payload = [number(input)?, number(input)?].map(u64::to_le_bytes).concat();
                payload.resize(number(input)? as usize % (MAX_MESSAGE + 1), 0xa5);
                let step = input.arbitrary::<u8>()?.into();
                puppet.report(move |events| deliver(events, route, header, &payload, step));
            }
            4 => {
                let count = number(input)?;
                puppet.report(move |events| events.acknowledged(CONN, count));
            }
            5 => transfers.extend(endpoint.start_get(
                vec![0; number(input)? as usize % 2048],
                &key,
                0,
            )),
            6 => transfers.extend(endpoint.start_send(
                0,
                b"header",
                vec![0; number(input)? as usize % 2048],
            )),
            7 => drop(endpoint.start_fetch(AtomicOp::Add(1u32), &key, 0)),
            8 => requests.extend(endpoint.start_flush(FlushMode::Remote)),
            9 => puppet.0.lock().unwrap().is_full ^= true,
            10 if input.ratio(1, 8)? => drop(open.take()),
            _ => _ = worker.progress(),
        }
    }
    worker.progress();
    drop(worker);
    assert!(transfers.iter_mut().all(rucx::Transfer::has_ended));
    assert!(requests.iter_mut().all(|request| request.test().is_some()));
    assert_eq!(read_only.load::<[u8; 2048]>(0).unwrap(), [0; 2048]);
    Ok(())
}
