//! Runs a child so that signals and its end look as they would without this process between.
#![expect(unsafe_code, reason = "blocks, waits for and passes on signals")]

use std::{
    io, mem,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
    ptr,
};

use rustix::process::{self, DumpableBehavior, Signal};

/// Signals that wait for [`run`](Self::run) to take them. The process must have one thread.
pub(super) struct Signals {
    held: libc::sigset_t,
    before: libc::sigset_t,
}

impl Signals {
    /// Holds all but those of job control, since a shell must see this process stop.
    pub(super) fn hold() -> Self {
        // SAFETY: a set is plain data, each pointer is to one here, and no handler is installed.
        unsafe {
            let [mut held, mut before] = mem::zeroed::<[libc::sigset_t; 2]>();
            libc::sigfillset(&mut held);
            for stop in [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
                libc::sigdelset(&mut held, stop);
            }
            libc::sigprocmask(libc::SIG_BLOCK, &held, &mut before);
            // If our parent ignored it, the child's status would be thrown away.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Self { held, before }
        }
    }

    /// The child starts with none held, and is asked to end if this process is killed.
    pub(super) fn released_in<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let before = self.before;
        // SAFETY: the closure makes two system calls, which are safe after a fork.
        unsafe {
            command.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &before, ptr::null_mut());
                Ok(process::set_parent_process_death_signal(Some(Signal::TERM))?)
            })
        }
    }

    /// Passes signals on until the child ends.
    pub(super) fn run(&self, command: &mut Command) -> io::Result<ExitStatus> {
        let mut child = self.released_in(command).spawn()?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            // SAFETY: the information is plain data, and both pointers are to live values.
            let (signal, info) = unsafe {
                let mut info = mem::zeroed::<libc::siginfo_t>();
                (libc::sigwaitinfo(&self.held, &mut info), info)
            };
            // The child has had these too, and a launcher takes a second Ctrl-C as "no clean-up".
            let is_from_terminal = info.si_code == libc::SI_KERNEL
                && [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH].contains(&signal);
            if signal > 0 && signal != libc::SIGCHLD && !is_from_terminal {
                // SAFETY: it takes no pointer, and the id is the child's until we have waited.
                unsafe { libc::kill(child.id() as libc::pid_t, signal) };
            }
        }
    }
}

/// Returns the status to exit with, or dies of the signal that killed the child.
pub(super) fn pass_on(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or(1) as u8 };
    // Our core would take the place of the child's.
    let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    // SAFETY: a set is plain data, each pointer is to this one, and no handler is installed.
    unsafe {
        let mut only = mem::zeroed::<libc::sigset_t>();
        libc::sigaddset(&mut only, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
    }
    // The first process of a container can't signal itself.
    128 + signal as u8
}
