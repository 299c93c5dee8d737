//! The conformance kit can fail: each test breaks one rule, and names the check that objects.
//!
//! The broken transports are simulated, so a check that has to give up waiting does so at once.
#![expect(unsafe_code, reason = "implements the transport traits")]

use std::{panic, sync::Arc};

use uct_core::{
    Arm, Capabilities, ConnId, Connect, Disconnect, Domain, Error, ErrorKind, Events, Flush,
    FlushScope, Header, InboundId, Lookout, PendingAdd, Post, Result, Route, Setup, Token,
    Transport, View,
    conformance::{Event, Fixture, Recorder, checks},
};
use uct_sim::{Lie, Model, Network};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    /// Rewrites the reports of each `progress`.
    Reports(Tamper),
    Reorders,
    IgnoresPurge,
    ClaimsToBeIdle,
    NeverWakes,
    WatchesNothing,
    TakesAnyAddress,
    HasOneQueue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Tamper {
    LosesAMessage,
    CutsArguments,
    FlipsALastByte,
    ForgetsResumed,
    ForgetsAccepted,
    FailsInsteadOfClosing,
}

impl Tamper {
    fn apply(self, reports: &mut Vec<Event>) {
        reports.retain_mut(|event| {
            match (self, &mut *event) {
                (Self::LosesAMessage, Event::Message(_, header, _)) => return header.arg != 1234,
                (Self::ForgetsResumed, Event::Resumed(_)) => return false,
                (Self::ForgetsAccepted, Event::Accepted(_)) => return false,
                (Self::CutsArguments, Event::Reply(_, header, _)) => header.arg &= u64::MAX >> 8,
                (Self::FlipsALastByte, Event::Message(.., data)) if data.len() == 4097 => {
                    data[4096] ^= 1;
                }
                (Self::FailsInsteadOfClosing, &mut Event::Closed(conn)) => {
                    *event = Event::Failed(conn, Error::new(ErrorKind::PeerLost, "reset"));
                }
                _ => {}
            }
            true
        });
    }
}

/// Wraps a domain or an interface that has only messages.
#[derive(Debug)]
struct Broken<T> {
    inner: T,
    flaw: Option<Flaw>,
    is_full: bool,
    held: Option<(Header, Vec<u8>)>,
}

// SAFETY: it registers nothing.
unsafe impl Domain for Broken<Arc<dyn Domain>> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn device(&self) -> &str {
        self.inner.device()
    }

    fn open(&self, setup: &Setup) -> Result<Box<dyn Transport>> {
        let deaf = Setup::new(setup.clock.clone());
        let inner =
            self.inner.open(if self.flaw == Some(Flaw::NeverWakes) { &deaf } else { setup })?;
        Ok(Box::new(Broken { inner, flaw: self.flaw, is_full: false, held: None }))
    }
}

// SAFETY: it declines every loan.
unsafe impl Transport for Broken<Box<dyn Transport>> {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        if self.flaw == Some(Flaw::TakesAnyAddress) { Ok(()) } else { self.inner.reaches(address) }
    }

    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        self.inner.connect(conn, address)
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        self.inner.disconnect(conn)
    }

    fn progress(&mut self, events: &mut dyn Events) -> usize {
        let Some(Flaw::Reports(tamper)) = self.flaw else {
            let work = self.inner.progress(events);
            return if self.flaw == Some(Flaw::ClaimsToBeIdle) { 0 } else { work };
        };
        let mut recorder = Recorder::default();
        let work = self.inner.progress(&mut recorder);
        let mut reports = recorder.take();
        tamper.apply(&mut reports);
        for report in reports {
            match report {
                Event::Connected(conn) => events.connected(conn),
                Event::Closed(conn) => events.closed(conn),
                Event::Failed(conn, error) => events.failed(conn, error),
                Event::Resumed(route) => events.resumed(route),
                Event::Accepted(inbound) => events.accepted(inbound),
                Event::Lost(inbound) => events.lost(inbound),
                Event::Message(from, header, data) => events.message(from, header, data[..].into()),
                Event::Reply(conn, header, data) => events.reply(conn, header, data[..].into()),
                other => unreachable!("{other:?} from a transport with only messages"),
            }
        }
        work
    }

    fn watch(&mut self, _: &mut Lookout) -> bool {
        self.flaw == Some(Flaw::WatchesNothing)
    }

    fn flush(&mut self, conn: ConnId, scope: FlushScope, token: Token) -> Result<Flush> {
        self.inner.flush(conn, scope, token)
    }

    fn flush_iface(&mut self, scope: FlushScope, token: Option<Token>) -> Result<Flush> {
        self.inner.flush_iface(scope, token)
    }

    fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        self.inner.pending_add(route)
    }

    fn pending_purge(&mut self, route: Route) {
        if self.flaw != Some(Flaw::IgnoresPurge) {
            self.inner.pending_purge(route);
        }
    }

    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        if self.flaw == Some(Flaw::Reorders) && header.arg == 1234 {
            self.held = Some((header, payload.to_vec()));
            return Ok(Post::Accepted);
        }
        if let Some((late, data)) = self.held.as_ref().filter(|_| header.arg > 1235) {
            if self.inner.send(conn, *late, data[..].into())? == Post::Full {
                return Ok(Post::Full);
            }
            self.held = None;
        }
        let outcome = self.inner.send(conn, header, payload)?;
        self.is_full = outcome == Post::Full;
        Ok(outcome)
    }

    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        if self.is_full && self.flaw == Some(Flaw::HasOneQueue) {
            return Ok(Post::Full);
        }
        self.inner.reply(to, header, payload)
    }

    fn arm(&mut self) -> Arm {
        if self.flaw == Some(Flaw::NeverWakes) { Arm::Armed } else { self.inner.arm() }
    }
}

/// Runs a check, and returns what it objects to.
fn objection(check: fn(&Fixture), model: Model, flaw: Option<Flaw>) -> Option<String> {
    let is_wrapped = model.capabilities().max_buffered == 0;
    let network = Network::new(1, [model]);
    let nodes = [network.add_node(), network.add_node()];
    let [origin, target] = nodes.each_ref().map(|node| -> Arc<dyn Domain> {
        let inner = node.domains().remove(0);
        if is_wrapped {
            Arc::new(Broken { inner, flaw, is_full: false, held: None })
        } else {
            inner
        }
    });
    let fixture = Fixture::new(origin, target).clock(network.clock());
    let panic = panic::catch_unwind(panic::AssertUnwindSafe(|| check(&fixture))).err()?;
    let literal = panic.downcast_ref::<&str>().map(|text| text.to_string());
    Some(literal.or(panic.downcast_ref().cloned()).expect("the objection is text"))
}

#[track_caller]
fn assert_objects(check: fn(&Fixture), sound: Model, broken: (Model, Option<Flaw>), words: &str) {
    assert_eq!(objection(check, sound, None), None, "the check fails without the flaw too");
    let objection = objection(check, broken.0, broken.1).expect("the check misses the flaw");
    assert!(objection.contains(words), "the check fails for another reason: {objection}");
}

#[track_caller]
fn assert_catches(flaw: Flaw, check: fn(&Fixture), words: &str) {
    // Only with loopback do both queues belong to one interface.
    let model = if flaw == Flaw::HasOneQueue { Model::loopback() } else { Model::mm() };
    let model = model.carries_acknowledgements(false);
    assert_objects(check, model.clone(), (model, Some(flaw)), words);
}

#[track_caller]
fn assert_catches_lie(lie: Lie, check: fn(&Fixture), words: &str) {
    assert_objects(check, Model::rc(), (Model::rc().lie(lie), None), words);
}

#[test]
fn reordered_messages_are_caught() {
    let check = checks::streams_in_both_directions_stay_in_order;
    assert_catches(Flaw::Reorders, check, "out of order");
}

#[test]
fn a_lost_message_is_caught() {
    let check = checks::streams_in_both_directions_stay_in_order;
    assert_catches(Flaw::Reports(Tamper::LosesAMessage), check, "waiting for 4000 deliveries");
}

#[test]
fn a_header_word_that_loses_its_top_byte_is_caught() {
    let check = checks::header_words_arrive_unchanged;
    assert_catches(Flaw::Reports(Tamper::CutsArguments), check, "its header changed");
}

#[test]
fn one_wrong_bit_at_one_length_is_caught() {
    let check = checks::messages_of_every_length_arrive_intact;
    assert_catches(Flaw::Reports(Tamper::FlipsALastByte), check, "from byte 4096 of 4097");
}

#[test]
fn a_forgotten_resumed_is_caught() {
    let check = checks::blocked_messages_are_bounded_and_resume;
    assert_catches(Flaw::Reports(Tamper::ForgetsResumed), check, "waiting for `resumed`");
}

#[test]
fn a_forgotten_accepted_is_caught() {
    let check = checks::the_first_message_needs_no_push;
    assert_catches(Flaw::Reports(Tamper::ForgetsAccepted), check, "never accepted");
}

#[test]
fn an_orderly_shutdown_reported_as_a_failure_is_caught() {
    let check = checks::a_dropped_target_is_closed_after_its_last_replies;
    assert_catches(Flaw::Reports(Tamper::FailsInsteadOfClosing), check, "reset");
}

#[test]
fn an_ignored_purge_is_caught() {
    assert_catches(Flaw::IgnoresPurge, checks::a_purged_route_does_not_resume, "was not queued");
}

#[test]
fn a_busy_progress_that_returns_zero_is_caught() {
    assert_catches(Flaw::ClaimsToBeIdle, checks::the_first_message_needs_no_push, "returned zero");
}

#[test]
fn a_lost_wake_up_is_caught() {
    assert_catches(Flaw::NeverWakes, checks::messages_and_replies_wake_a_sleeper, "Asleep");
}

#[test]
fn a_lookout_that_misses_a_message_is_caught() {
    assert_catches(Flaw::WatchesNothing, checks::messages_and_replies_alert_a_lookout, "no word");
}

#[test]
fn an_unchecked_address_is_caught() {
    let check = checks::cut_lengthened_and_other_version_addresses_are_refused;
    assert_catches(Flaw::TakesAnyAddress, check, "reaches([])");
}

#[test]
fn replies_that_queue_behind_messages_are_caught() {
    let check = checks::replies_pass_while_messages_are_blocked;
    assert_catches(Flaw::HasOneQueue, check, "messages hold up a reply");
}

#[test]
fn a_flush_that_ends_before_the_puts_are_visible_is_caught() {
    let check = checks::a_remote_flush_makes_earlier_puts_visible;
    assert_catches_lie(Lie::EarlyFlush, check, "memory after a flush");
}

#[test]
fn a_fence_that_orders_nothing_is_caught() {
    let check = checks::a_fence_orders_a_get_before_everything_later;
    assert_catches_lie(Lie::IgnoredFence, check, "a get before a fence");
}

#[test]
fn a_put_that_leaves_out_a_byte_is_caught() {
    let check = checks::short_and_buffered_puts_write_exactly_their_bytes;
    assert_catches_lie(Lie::ShortWrite, check, "memory after a flush");
}

#[test]
fn an_atomic_that_runs_twice_is_caught() {
    let check = checks::atomics_change_one_word_and_return_its_old_value;
    assert_catches_lie(Lie::RepeatedAtomic, check, "kind: Add");
}

#[test]
fn a_failure_that_is_never_reported_is_caught() {
    let check = checks::a_revoked_key_fails_only_its_connection;
    assert_catches_lie(Lie::SilentFailure, check, "gave up waiting");
}
