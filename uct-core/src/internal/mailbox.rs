//! How a background thread tells a worker.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use crate::Alarm;

/// Mail for one worker, which looks for it with one load.
#[derive(Debug)]
pub struct Mailbox<T> {
    mail: Mutex<T>,
    /// Relaxed: it only says to take the lock, under which it is written. The alarm publishes it.
    has_mail: AtomicBool,
    alarm: Alarm,
}

impl<T> Mailbox<T> {
    /// A mailbox for the worker that has this alarm.
    pub fn new(empty: T, alarm: Alarm) -> Self {
        Self { mail: Mutex::new(empty), has_mail: AtomicBool::new(false), alarm }
    }

    /// The mail, for a change that the worker needn't hear of.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds to the mail, and wakes the worker. A worker that looks while `add` runs waits for it.
    pub fn post<R>(&self, add: impl FnOnce(&mut T) -> R) -> R {
        let mut mail = self.lock();
        self.has_mail.store(true, Ordering::Relaxed);
        let result = add(&mut mail);
        drop(mail);
        self.alarm.raise();
        result
    }

    /// Whether there has been a `post` since the last `collect`.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    /// The mail, for the worker to take.
    pub fn collect(&self) -> MutexGuard<'_, T> {
        let mail = self.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        mail
    }
}
