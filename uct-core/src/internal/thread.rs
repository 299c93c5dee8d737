//! A background thread that its owner waits for.

use std::{mem, thread::JoinHandle};

use crate::{
    Result,
    os::{self, Lineage},
};

/// Dropping it leaves the thread running.
#[derive(Debug)]
pub struct Thread {
    handle: Option<JoinHandle<()>>,
    lineage: Lineage,
}

impl Thread {
    /// As [`os::spawn`].
    pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<Self> {
        Ok(Self { handle: Some(os::spawn(name, run)?), lineage: Lineage::current() })
    }

    /// Whether the thread stayed behind in this process's parent. It may have held any lock that it
    /// shares, so none of those may be taken.
    #[inline]
    pub fn is_forked(&self) -> bool {
        self.lineage.is_forked()
    }

    /// Waits for a thread that has been told to stop, unless it is the parent's.
    pub fn join(&mut self) {
        if let Some(handle) = self.handle.take_if(|_| !self.lineage.is_forked()) {
            // A panic has been printed by now.
            let _ = handle.join();
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if self.is_forked() {
            // The C library may have given the handle's number to a thread of the child's.
            mem::forget(self.handle.take());
        }
    }
}
