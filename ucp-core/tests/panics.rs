//! A trace subscriber is safe code that runs inside the engine, and it may panic there.

use std::{
    cell::Cell,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{Event, Metadata, Subscriber, span};
use ucp_core::{AtomicOp, Context, ErrorKind, Rights};
use uct_core::Clock;

type Hook = Cell<Option<Box<dyn FnOnce()>>>;

thread_local! {
    static ON_EVENT: Hook = Hook::default();
    static ON_CLOCK: Hook = Hook::default();
}

/// Runs each hook once, when the core next calls out.
#[derive(Debug)]
struct Hooks;

impl Clock for Hooks {
    fn now(&self) -> Instant {
        ON_CLOCK.take().into_iter().for_each(|hook| hook());
        Instant::now()
    }
}

impl Subscriber for Hooks {
    fn event(&self, _: &Event<'_>) {
        ON_EVENT.take().into_iter().for_each(|hook| hook());
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_subscribers_panic_disturbs_no_operation() {
    tracing::subscriber::set_global_default(Hooks).unwrap();
    let domains = uct_shm::domains(&uct_shm::Config::default()).unwrap();
    let context = Context::builder().domains(domains).clock(Arc::new(Hooks)).build().unwrap();
    let region = context.register(vec![1; 64], Rights::ALL).unwrap();
    let key = context.unpack_key(region.key()).unwrap();
    let [origin, quick, slow] = [(); 3].map(|()| context.worker().unwrap());
    let [to_quick, to_slow] = [&quick, &slow].map(|peer| origin.connect(peer.address()).unwrap());
    let mut fetch = to_quick.start_fetch(AtomicOp::Add(0u64), &key, 0).unwrap();

    // Just as the get gives up, the fetch ends, and its event panics.
    let worker = origin.clone();
    ON_CLOCK.set(Some(Box::new(move || {
        quick.progress();
        worker.signal();
        ON_EVENT.set(Some(Box::new(|| panic!("the log is full"))));
    })));
    let mut into = [0; 64];
    let got = to_slow.get(&mut into, &key, 0, Instant::now());
    assert!(ON_EVENT.take().is_none(), "the subscriber ran");
    assert_eq!(got.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(fetch.test(), Some(Ok(u64::from_ne_bytes([1; 8]))));

    slow.progress();
    to_slow.flush(Duration::from_secs(60)).unwrap();
    assert_eq!(std::hint::black_box(&into), &[0; 64], "the late reply is dropped");
}
