//! A flag that any thread can raise to alert a worker.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering, fence},
};

use super::{Bell, Lineage, fork};
use crate::Result;

/// Makes a worker poll its transports before its next operation, and wakes it if it sleeps.
///
/// A loop of puts and flushes on mapped memory never calls `progress`, but it does load this flag.
/// A transport that learns of a peer's death on another thread raises it, and then reports the
/// death from the very next `progress`. In a forked child every alarm is raised for good.
#[derive(Clone, Debug)]
pub struct Alarm {
    /// Apart from the rest, so that checking it is two loads.
    flag: Arc<AtomicBool>,
    state: Arc<State>,
}

#[derive(Debug)]
struct State {
    bell: OnceLock<Bell>,
    lineage: Lineage,
    _raised_in_child: fork::Watch,
}

impl Alarm {
    /// An alarm that is not raised.
    pub fn new() -> Self {
        let flag = Arc::new(AtomicBool::new(false));
        let _raised_in_child = fork::Watch::flag(flag.clone());
        let state = State { bell: OnceLock::new(), lineage: Lineage::current(), _raised_in_child };
        Self { flag, state: Arc::new(state) }
    }

    /// Raises the alarm. What this thread wrote before is visible to the `progress` that follows.
    pub fn raise(&self) {
        // Pairs with the swap in `take`.
        self.flag.store(true, Ordering::Release);
        // Pairs with the fence in `bell`: either the bell is seen here, or the flag there.
        fence(Ordering::SeqCst);
        if let Some(bell) = self.state.bell.get() {
            bell.ring();
        }
    }

    /// Whether the alarm is raised.
    #[inline]
    pub fn is_raised(&self) -> bool {
        // Relaxed: only a hint to call `take`.
        self.flag.load(Ordering::Relaxed)
    }

    /// Lowers the alarm, unless this is a forked child, and says whether it was raised.
    pub fn take(&self) -> bool {
        // Pairs with the store in `raise`.
        self.state.lineage.is_forked() || self.flag.swap(false, Ordering::AcqRel)
    }

    /// The bell that [`raise`](Self::raise) rings, made on first use. A sleeper silences it, checks
    /// [`is_raised`](Self::is_raised), and only then sleeps.
    pub fn bell(&self) -> Result<&Bell> {
        if let Some(bell) = self.state.bell.get() {
            return Ok(bell);
        }
        let fresh = Bell::new()?;
        let bell = self.state.bell.get_or_init(|| fresh);
        // Pairs with the fence in `raise`.
        fence(Ordering::SeqCst);
        Ok(bell)
    }
}

impl Default for Alarm {
    fn default() -> Self {
        Self::new()
    }
}
