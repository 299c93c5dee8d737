//! The library's own threads.
#![expect(unsafe_code, reason = "sets the signal mask that a thread starts with")]

use std::{
    mem::MaybeUninit,
    ptr,
    thread::{Builder, JoinHandle},
};

use rustix::thread::{MembarrierCommand, membarrier};

use crate::{Error, ErrorKind, Result};

/// Starts a thread that never takes a signal that was meant for the application.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // Workers' locks need this once there are threads, and by then it takes milliseconds. A failure shows
    // again, and is dealt with, at the first barrier.
    let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
    let builder = Builder::new().name(name.into());
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read, and these arguments can't make a call fail.
    let spawned = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = builder.spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    };
    spawned.map_err(|cause| match cause.raw_os_error() {
        Some(libc::EAGAIN) => Error::new(
            ErrorKind::OutOfResources,
            format!(
                "can't start the thread {name}; raise `ulimit -u`, `ulimit -v` or the cgroup's pids.max"
            ),
        ),
        _ => Error::os(format_args!("start the thread {name}"), cause),
    })
}

#[cfg(test)]
mod tests {
    use std::{fs, sync::mpsc};

    fn blocks_sigterm() -> bool {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
        u64::from_str_radix(mask, 16).unwrap() >> (libc::SIGTERM - 1) & 1 == 1
    }

    #[test]
    fn the_new_thread_blocks_signals_and_its_starter_is_unchanged() {
        let (before, (sender, receiver)) = (blocks_sigterm(), mpsc::channel());
        let thread = super::spawn("test", move || sender.send(blocks_sigterm()).unwrap());
        thread.unwrap().join().unwrap();
        assert_eq!((receiver.recv(), blocks_sigterm()), (Ok(true), before));
    }
}
