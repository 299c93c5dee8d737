//! The operating system's part in sleeping, waking and forking.

mod alarm;
mod fork;
mod sleep;
mod summons;
mod thread;

pub use alarm::Alarm;
pub use fork::{Lineage, Private};
pub use sleep::{Bell, Poller, sleep};
#[doc(hidden)]
pub use summons::{SummonsWord, await_summons, summon};
pub use thread::spawn;

use crate::{Error, Result};

/// `N` bytes that nobody can guess, for ids and secrets.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        let flags = rustix::rand::GetRandomFlags::empty();
        filled +=
            rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[filled..], flags))
                .map_err(|cause| Error::os("get random bytes", cause))?;
    }
    Ok(bytes)
}
