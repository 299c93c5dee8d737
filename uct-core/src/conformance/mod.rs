//! The tests that every transport passes. They need the `conformance` feature.
//!
//! [`conformance_tests!`](crate::conformance_tests) stamps out a named test for each clause of the
//! [`Transport`](crate::Transport), [`Domain`] and [`Events`](crate::Events) contracts. Where a
//! transport doesn't offer something, the test checks that it refuses as documented.
//!
//! Throughout every test the kit also audits each report: a token is reported once, in the right way
//! and before any later flush; nothing names a connection that is gone; no connection fails unless
//! the test broke it; and `progress` returns zero only if it reported nothing.

mod audit;
#[doc(hidden)]
pub mod checks;
mod pair;
mod recorder;
mod region;
mod side;
mod traffic;

use std::{sync::Arc, time::Duration};

pub use recorder::{Event, Recorder};

use crate::{Clock, Domain};

/// The two domains that a test runs between, and how long it waits for them.
///
/// The origin connects, sends and posts operations; the target accepts, replies and owns the memory.
/// On a virtual clock both stay on the test's thread. A transport with
/// [`loopback`](crate::Capabilities::loopback) is its own peer, and only the origin's domain is used.
#[derive(Clone, Debug)]
pub struct Fixture {
    origin: Arc<dyn Domain>,
    target: Arc<dyn Domain>,
    clock: Option<Arc<dyn Clock>>,
    patience: Duration,
    quiet_time: Duration,
    connections: usize,
    delivers_what_has_left: bool,
}

impl Fixture {
    /// A fixture on the system's clock. The origin must reach the target, and map what it allocates.
    pub fn new(origin: Arc<dyn Domain>, target: Arc<dyn Domain>) -> Self {
        Self {
            origin,
            target,
            clock: None,
            patience: Duration::from_secs(30),
            quiet_time: Duration::from_millis(20),
            connections: 64,
            delivers_what_has_left: false,
        }
    }

    /// Runs on another clock, whose [`skip_idle_time`](Clock::skip_idle_time) is called whenever
    /// neither side has anything to do.
    #[must_use]
    pub fn clock(self, clock: Arc<dyn Clock>) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// How long to wait for something that must happen. The default is 30 s.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// How long to watch for something that must not happen. The default is 20 ms.
    #[must_use]
    pub fn quiet_time(self, quiet_time: Duration) -> Self {
        Self { quiet_time, ..self }
    }

    /// How many connections the test of many makes at once. The default is 64.
    #[must_use]
    pub fn connections(self, connections: usize) -> Self {
        Self { connections, ..self }
    }

    /// Demands that what [has left](crate::Transport::has_left) arrives in full after a `close` or
    /// the sender's drop. By default any prefix passes, as the default `close` promises no more.
    #[must_use]
    pub fn delivers_what_has_left(self) -> Self {
        Self { delivers_what_has_left: true, ..self }
    }
}

/// Stamps out a module of tests that run the whole contract against a transport.
///
/// The expression makes a [`Fixture`](crate::conformance::Fixture), afresh for each test. Attributes
/// go on every test.
///
/// ```
/// # fn domain() -> std::sync::Arc<dyn uct_core::Domain> { unreachable!() }
/// use uct_core::{conformance::Fixture, conformance_tests};
///
/// conformance_tests!(mod channel = Fixture::new(domain(), domain()));
/// conformance_tests!(#[ignore = "needs a device"] mod device = Fixture::new(domain(), domain()));
/// ```
#[macro_export]
macro_rules! conformance_tests {
    ($(#[$attribute:meta])* mod $module:ident = $fixture:expr) => {
        #[cfg(test)]
        mod $module {
            #[allow(unused_imports, reason = "the expression may need none of them")]
            use super::*;

            fn conformance_fixture() -> $crate::conformance::Fixture {
                $fixture
            }

            $crate::conformance_tests!(@each [$(#[$attribute])*]
                capabilities_are_consistent
                domains_have_names
                an_address_names_one_interface_for_its_life
                cut_lengthened_and_other_version_addresses_are_refused
                damaged_addresses_cause_no_panic

                an_unused_connection_is_quiet
                two_interfaces_connect_to_each_other
                an_interface_that_reaches_itself_is_its_own_peer
                many_connections_made_at_once_stay_apart
                disconnect_while_connecting_frees_the_id
                disconnect_of_an_idle_connection_tells_the_target
                disconnect_of_a_blocked_connection_leaves_a_prefix
                a_reused_id_gets_no_replies_of_its_last_connection
                evict_fails_only_that_connection
                a_dropped_target_is_closed_after_its_last_replies
                a_dropped_target_closes_a_connection_that_was_never_used
                a_dropped_origin_is_lost
                a_connection_to_an_interface_that_is_gone_ends

                messages_of_every_length_arrive_intact
                replies_of_every_length_arrive_intact
                header_words_arrive_unchanged
                streams_in_both_directions_stay_in_order
                many_at_once_arrive_in_order_whatever_is_refused
                the_first_message_needs_no_push
                push_progress_and_arm_each_send_what_was_held_back
                the_latest_acknowledgement_arrives_if_they_are_carried

                records_of_every_size_keep_their_place_among_messages_and_replies
                a_window_can_be_the_first_use_of_a_connection
                a_record_wakes_a_sleeper_after_a_burst_of_any_length
                a_full_window_resumes_with_room
                each_byte_of_records_counts_in_an_acknowledgement
                what_has_left_is_delivered_after_a_close
                what_has_left_is_delivered_after_the_sender_is_dropped

                blocked_messages_are_bounded_and_resume
                blocked_replies_are_bounded_and_resume
                a_purged_route_does_not_resume
                every_blocked_route_resumes
                replies_pass_while_messages_are_blocked
                a_busy_connection_does_not_starve_another

                short_and_buffered_puts_write_exactly_their_bytes
                buffered_gets_read_exactly_their_bytes
                a_zero_copy_put_is_done_with_its_buffer_when_reported
                a_zero_copy_get_has_filled_its_buffer_when_reported
                disconnect_ends_every_loan
                atomics_change_one_word_and_return_its_old_value

                a_flush_with_nothing_before_it_is_done_at_once
                a_remote_flush_makes_earlier_puts_visible
                many_flushes_may_be_outstanding
                later_operations_do_not_hold_up_a_flush
                an_interface_flush_covers_every_connection
                an_interface_check_is_done_only_if_everything_is
                a_fence_orders_a_put_before_a_later_get_and_put
                a_fence_orders_a_get_before_everything_later
                a_fence_orders_puts_before_a_later_message

                a_revoked_key_fails_only_its_connection
                an_access_out_of_bounds_fails_only_its_connection
                an_access_without_the_right_fails_only_its_connection
                an_interface_flush_ends_when_a_connection_fails

                allocations_are_zeroed_aligned_and_mapped
                a_freed_allocation_is_not_live_and_never_reused
                a_mapping_outlives_its_allocation_and_interfaces
                a_fixed_allocation_is_in_place_and_mapped_elsewhere
                a_key_maps_no_more_than_was_allocated
                an_impossible_allocation_is_refused
                cut_lengthened_and_other_version_keys_are_refused

                an_idle_interface_sleeps_on_one_descriptor
                connecting_wakes_both_sides
                messages_and_replies_wake_a_sleeper
                arm_notices_what_came_before_it
                a_long_rally_between_threads_loses_no_wake_up
                an_acknowledgement_wakes_a_sleeper
                room_for_a_queued_route_wakes_a_sleeper
                a_completion_wakes_a_sleeper
                an_eviction_wakes_a_sleeper
                messages_and_replies_alert_a_lookout
                a_peer_that_leaves_wakes_a_sleeper_who_then_sleeps_again
            );
        }
    };
    (@each $attributes:tt $($check:ident)*) => {
        $($crate::conformance_tests!(@one $attributes $check);)*
    };
    (@one [$($attribute:tt)*] $check:ident) => {
        #[test]
        $($attribute)*
        fn $check() {
            $crate::conformance::checks::$check(&conformance_fixture());
        }
    };
}
