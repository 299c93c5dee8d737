//! One of a domain's own workers, as other threads alert it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use uct_core::Alarm;

use crate::{
    layout::{Call, Inbox},
    pipe::Pipe,
    reactor::Reactor,
    shared::Mapped,
};

/// How long a reminder takes.
const REMINDER: Duration = Duration::from_millis(100);

pub(crate) struct Notifier {
    pub(crate) inbox: Mapped<Inbox>,
    /// What the worker sleeps on.
    pub(crate) bell: Pipe,
    alarm: Alarm,
    /// Each side writes one of these two and then reads the other, so a reminder is never lost.
    wants_reminder: AtomicBool,
    has_timer: AtomicBool,
}

impl AsRef<AtomicU32> for Notifier {
    fn as_ref(&self) -> &AtomicU32 {
        &self.inbox.summons
    }
}

impl Notifier {
    pub(crate) fn new(inbox: Mapped<Inbox>, bell: Pipe, alarm: Alarm) -> Self {
        let (wants_reminder, has_timer) = Default::default();
        Self { inbox, bell, alarm, wants_reminder, has_timer }
    }

    /// Has the worker review its peers before its next operation.
    pub(crate) fn alert(&self) {
        self.ask_for_review();
        self.alarm.raise();
    }

    fn ask_for_review(&self) {
        if self.inbox.doorbell.ring(Call::Review.number()) {
            self.bell.ring();
        }
    }

    /// Has the worker review its peers in a while, or takes that back.
    pub(crate) fn set_reminder(self: &Arc<Self>, is_wanted: bool, reactor: &Reactor) {
        self.wants_reminder.store(is_wanted, SeqCst);
        if is_wanted && !self.has_timer.swap(true, SeqCst) {
            reactor.after(REMINDER, self, |notifier| {
                notifier.has_timer.store(false, SeqCst);
                if notifier.wants_reminder.load(SeqCst) {
                    notifier.ask_for_review();
                }
            });
        }
    }
}
