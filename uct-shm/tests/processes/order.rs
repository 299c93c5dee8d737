//! A peer that leaves in the middle of another worker's poll.

use std::sync::Arc;

use uct_core::{
    ConnId, Connect, Error, Events, Header, InboundId, Part, Post, Route, Setup, SystemClock,
    Token, Transport, View, ViewMut,
    conformance::{Event, Recorder},
};

use crate::support::{CONN, domain, header, wait_for};

/// Records events, and runs its closure as the first connection comes or goes.
struct Interrupted<F>(Recorder, Option<F>);

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        $(fn $name(&mut self, $($argument: $type),*) { self.0.$name($($argument),*) })*
    };
}

impl<F: FnOnce()> Events for Interrupted<F> {
    fn accepted(&mut self, inbound: InboundId) {
        self.1.take().into_iter().for_each(|it| it());
        self.0.accepted(inbound);
    }

    fn lost(&mut self, inbound: InboundId) {
        self.1.take().into_iter().for_each(|it| it());
        self.0.lost(inbound);
    }

    forward! {
        connected(conn: ConnId);
        withdrawn(conn: ConnId);
        closed(conn: ConnId);
        failed(conn: ConnId, error: Error);
        released(conn: ConnId);
        completed(conn: ConnId, token: Token);
        fetched(conn: ConnId, token: Token, data: View<'_>);
        iface_flushed(token: Token);
        acknowledged(conn: ConnId, count: u64);
        resumed(route: Route);
        message(from: InboundId, header: Header, payload: View<'_>);
        reply(conn: ConnId, header: Header, payload: View<'_>);
        part(route: Route, header: Header, part: Part, fill: &mut dyn FnMut(ViewMut<'_>) -> usize);
    }
}

#[test]
fn a_peers_last_message_comes_before_its_end_though_it_leaves_during_a_review() {
    // The peer leaves as the worker takes the calls ahead of a review, or in the review itself.
    for is_in_review in [false, true] {
        let (domain, setup) = (domain(), Setup::new(Arc::new(SystemClock)));
        let [mut worker, mut peer, mut other, mut leaver] =
            [(); 4].map(|()| domain.open(&setup).unwrap());
        let address = worker.address();
        let greet = |from: &mut Box<dyn Transport>, arg| {
            assert_eq!(from.connect(CONN, &address), Ok(Connect::Ready));
            assert_eq!(from.send(CONN, header(arg), View::EMPTY), Ok(Post::Accepted));
        };
        assert_eq!(worker.connect(CONN, &peer.address()), Ok(Connect::Ready));
        greet(&mut leaver, 0);
        wait_for(|| worker.progress(&mut Recorder::default()) == 0);
        drop(leaver);
        if !is_in_review {
            greet(&mut other, 0);
        }

        let leave = || {
            greet(&mut peer, 7);
            drop(peer);
        };
        let mut events = Interrupted(Recorder::default(), Some(leave));
        wait_for(|| {
            worker.progress(&mut events);
            events.0.events().contains(&Event::Closed(CONN))
        });
        let events = events.0.take();
        let mut before_end = events.iter().take_while(|it| **it != Event::Closed(CONN));
        let is_last = |it: &Event| matches!(it, Event::Message(_, its, _) if *its == header(7));
        assert!(before_end.any(is_last), "{events:?}");
    }
}
