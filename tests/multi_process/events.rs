//! `tracing` events follow a request through its life.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    sync::{Arc, Mutex},
};

use rucx::FlushMode;
use tracing::{Event, Metadata, Subscriber, field::Field, span};

use crate::{
    OVERFLOW,
    support::{PATIENCE, Pair, Path, alone, on_paths},
};

on_paths! {
    served: [a_request_is_posted_queued_and_ended_under_one_name],
}

type Fields = BTreeMap<&'static str, String>;

#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<Fields>>>);

impl Subscriber for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        let mut fields = Fields::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name(), format!("{value:?}"));
        });
        self.0.lock().unwrap().push(fields);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

fn a_request_is_posted_queued_and_ended_under_one_name(path: Path) {
    alone(|| {
        let (pair, recorder) = (Pair::new(path, OVERFLOW), Recorder::default());
        tracing::subscriber::set_global_default(recorder.clone()).unwrap();
        pair.target.peer().stop();
        let _put = pair.endpoint.start_put(vec![0; OVERFLOW], &pair.area.key, 0).unwrap();
        let mut flush = pair.endpoint.start_flush(FlushMode::Remote).unwrap();
        pair.target.peer().resume();
        flush.wait(PATIENCE).unwrap();

        let events = recorder.0.lock().unwrap().clone();
        let find = |message| events.iter().find(|event| event["message"] == message).unwrap();
        let life = |first: &Fields| -> Vec<_> {
            let same = events.iter().filter(|event| event.get("request") == first.get("request"));
            same.map(|event| &*event["message"]).collect()
        };
        assert!(find("lane picked")["lane"].contains(path.transport()));
        assert_eq!(find("request posted")["endpoint"], pair.endpoint.id().to_string());
        assert_eq!(
            life(find("request posted")),
            ["request posted", "request queued", "request ended"]
        );
        assert_eq!(life(find("flush posted")), ["flush posted", "request ended"]);
    });
}
