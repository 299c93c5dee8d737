//! The loop behind every blocking call: poll, spin, yield, sleep.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Deadline, Shared,
    crowding::Plan,
    shared::{Polled, Sleeping},
    sleep::{Duties, Woken},
    spin,
};
use crate::{
    engine::nap_after,
    error::Result,
    request::{Outcome, RequestId},
};

/// About a microsecond of calm polls.
const FIRST_TURNS: u32 = 128;
/// What a poll that had work counts for. Its callbacks may take any time.
const BUSY_TURNS: u32 = FIRST_TURNS / 4;
/// The most idle polls between looks at the clock, which costs more than one. The first looks come sooner, since a
/// caller's condition may be slow.
const POLLS_PER_LOOK: u32 = 16;
/// After this long with nothing to do, a wait [makes room](super::crowding) for other threads.
const YIELD_AFTER: Duration = Duration::from_micros(5);
/// How far a virtual clock may move while a transport is being retried.
const RETRY_STEP: Duration = Duration::from_micros(1);

/// Whether what is waited for can come about with no event that wakes a sleeper.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wakeup {
    Announced,
    Unannounced,
}

impl Wakeup {
    /// How many polls that the lookout stands in for count as one. A caller's condition may be slow.
    fn calm_polls(self) -> u32 {
        match self {
            Self::Announced => 16,
            Self::Unannounced => 4,
        }
    }
}

impl Shared {
    /// Takes the request's outcome once it has ended. `None` if the deadline passes first.
    #[inline]
    pub(crate) fn wait_for_request(
        self: &Arc<Self>,
        request: RequestId,
        deadline: Deadline,
    ) -> Result<Option<Outcome>> {
        // Most waits end before the clock matters. Until then a turn enters the engine only once.
        let mut turns = 0;
        while turns < FIRST_TURNS {
            turns += 1;
            let mut state = self.peek()?;
            if let outcome @ Some(_) = state.take_awaited(request) {
                return Ok(outcome);
            }
            self.note_poll();
            let Some(sign) = self.look(&mut state) else { continue };
            turns += BUSY_TURNS;
            if state.has_lookout() {
                self.poll_signs(state, sign, Sleeping::Wake);
            } else if let (polled, Some(mut state)) = self.poll_inside(state, 0, Sleeping::Wake) {
                if let outcome @ Some(_) = state.take_awaited(request) {
                    return Ok(outcome);
                }
                if polled.work == 0 && !state.has_lookout() {
                    break;
                }
            }
        }
        self.wait_long_for_request(request, deadline)
    }

    #[inline(never)]
    fn wait_long_for_request(
        self: &Arc<Self>,
        request: RequestId,
        deadline: Deadline,
    ) -> Result<Option<Outcome>> {
        let has_ended =
            &mut || self.peek().map_or(true, |mut state| state.requests().ends_wait(request));
        self.wait(deadline, Wakeup::Announced, has_ended)?;
        Ok(self.peek()?.take_awaited(request))
    }

    /// Makes progress until `is_over`, and says whether that came before the deadline.
    #[inline]
    pub(crate) fn wait(
        self: &Arc<Self>,
        deadline: Deadline,
        wakeup: Wakeup,
        is_over: &mut impl FnMut() -> bool,
    ) -> Result<bool> {
        let mut pace = Pace {
            worker: self,
            wakeup,
            deadline,
            until: None,
            overdue: false,
            idle_since: None,
            plan: None,
            woken: Woken::Otherwise,
            polls_left: 1,
            stride: 1,
        };
        // It may hold only once, and that may be in the look just before a sleep.
        let mut held = false;
        let is_over = &mut || {
            held = held || is_over();
            held
        };
        loop {
            self.note_poll();
            let mut calm_polls = wakeup.calm_polls();
            let polled = loop {
                if !self.is_calm() {
                    break self.poll(Sleeping::Leave);
                }
                calm_polls -= 1;
                if calm_polls == 0 {
                    break Polled::default();
                }
                // Nobody sleeps while it is calm, so there is nobody to wake.
                if is_over() {
                    return Ok(true);
                }
            };
            let over = is_over();
            if over || !pace.go_on(&polled, is_over)? {
                if polled.work == 0 {
                    self.wake_sleepers();
                }
                return Ok(over);
            }
        }
    }
}

/// Decides what comes between two polls.
struct Pace<'a> {
    worker: &'a Shared,
    wakeup: Wakeup,
    deadline: Deadline,
    /// The deadline as an instant, once the wait has had to look.
    until: Option<Option<Instant>>,
    /// A virtual clock has reached it.
    overdue: bool,
    idle_since: Option<Instant>,
    plan: Option<Plan>,
    /// How the last sleep of this stretch of idle polls ended.
    woken: Woken,
    polls_left: u32,
    stride: u32,
}

impl Pace<'_> {
    /// Returns `false` once the deadline has passed.
    #[inline]
    fn go_on(&mut self, polled: &Polled, is_over: &mut dyn FnMut() -> bool) -> Result<bool> {
        let clock = &*self.worker.domains.clock;
        let until = *self.until.get_or_insert_with(|| self.deadline.instant(|| clock.now()));
        if polled.work > 0 {
            (self.idle_since, self.plan, self.woken) = (None, None, Woken::Otherwise);
        } else if self.skip_idle_time(polled, until) {
            // One more poll follows the skip that reaches the deadline.
            return Ok(!mem::replace(
                &mut self.overdue,
                until.is_some_and(|until| clock.now() >= until),
            ));
        }
        if self.polls_left > 0 && (polled.work == 0 || until.is_none()) {
            self.polls_left -= 1;
            return Ok(true);
        }
        self.look_at_the_clock(clock.now(), until, is_over)
    }

    #[inline(never)]
    fn look_at_the_clock(
        &mut self,
        now: Instant,
        until: Option<Instant>,
        is_over: &mut dyn FnMut() -> bool,
    ) -> Result<bool> {
        if until.is_some_and(|until| now >= until) {
            return Ok(false);
        }
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle > YIELD_AFTER && self.plan.is_none() {
            self.plan = Some(match spin::is_raised(self.worker.spin) {
                true => Plan::Yield,
                false => self.worker.peek()?.crowding.plan(Instant::now()),
            });
        }
        let spin = match self.plan {
            Some(Plan::SleepAfter(spin)) => spin.min(self.worker.spin),
            _ => self.worker.spin,
        };
        if idle > spin {
            self.worker.peek()?.crowding.on_sleep();
            let nap = nap_after(idle);
            let left = until.map(|until| until - now);
            let limit = match self.wakeup {
                Wakeup::Announced => left,
                Wakeup::Unannounced => Some(left.map_or(nap, |left| left.min(nap))),
            };
            self.woken.follow_with(self.worker.sleep(limit, nap, Duties::Program, is_over)?);
        } else if let Some(plan) = self.plan {
            let began = Instant::now();
            self.worker.peek()?.summon_late_peers(began);
            if plan == Plan::Yield {
                std::thread::yield_now();
                self.worker.peek()?.crowding.on_yield(began, Instant::now());
            }
        } else {
            self.stride = POLLS_PER_LOOK.min(2 * self.stride);
            self.polls_left = self.stride;
        }
        Ok(true)
    }

    /// Whether the clock is a virtual one, which has now moved on.
    #[inline]
    fn skip_idle_time(&self, polled: &Polled, until: Option<Instant>) -> bool {
        let clock = &*self.worker.domains.clock;
        let retry = polled.retrying.then(|| clock.now() + RETRY_STEP);
        let timer = self.worker.is_virtual.then(|| self.worker.peek().ok()?.wake_at()).flatten();
        clock.skip_idle_time(retry.into_iter().chain(timer).chain(until).min())
    }
}
