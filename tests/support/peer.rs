//! Starts, signals and reaps the processes that play a test's roles.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io,
    ops::Deref,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    process::{self, Child, Command, ExitStatus, Stdio},
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{MemfdFlags, memfd_create},
    process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid},
};

use super::{Link, PATIENCE};

const ROLE: &str = "TEST_ROLE";
const PATIENCE_SECONDS: &str = "TEST_PATIENCE";

/// Set once this process has been taken over by its role, which may then spawn peers of its own.
static PLAYING: OnceLock<()> = OnceLock::new();

/// Declares a role. In a process that was [spawned](Role::spawn) for it, this runs `body`, with the
/// link to the test, and exits. All that comes before it in the test runs in that process too.
pub(crate) fn role(name: &str, body: impl FnOnce(&Link)) -> Role {
    if env::var(ROLE).is_ok_and(|role| role == name) {
        let link = join_the_test();
        PLAYING.set(()).expect("a role's body declares its own name again");
        process::exit(catch_unwind(AssertUnwindSafe(|| body(&link))).is_err().into());
    }
    let test = thread::current().name().expect("roles are declared on the test's thread").into();
    Role { name: name.into(), test, prefix: Vec::new(), env: Vec::new(), patience: PATIENCE }
}

/// Runs a whole test in a process of its own, for what the other tests would disturb or be hurt by.
pub(crate) fn alone(body: impl FnOnce()) {
    alone_behind(&[], body);
}

/// As [`alone`], behind a [`prefix`](Role::prefix).
pub(crate) fn alone_behind(prefix: &[&str], body: impl FnOnce()) {
    match env::var(ROLE) {
        // The body declares the role that this process is looking for.
        Ok(role) if role != "alone" => body(),
        _ => role("alone", |_| body()).prefix(prefix).patience(5 * PATIENCE).spawn().finish(),
    }
}

fn join_the_test() -> Link {
    // The signal ends a stopped peer; the thread ends one that a prefix has forked.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    thread::spawn(|| {
        while poll(&mut [PollFd::new(&io::stdin(), PollFlags::empty())], None).is_err() {}
        process::abort();
    });
    let stream = io::stdin().as_fd().try_clone_to_owned().unwrap().into();
    let patience = Duration::from_secs(env::var(PATIENCE_SECONDS).unwrap().parse().unwrap());
    let link = Link::new(stream, "the test", patience);
    link.barrier();
    link
}

/// A part that any number of processes can play.
#[derive(Clone)]
#[must_use]
pub(crate) struct Role {
    name: String,
    test: String,
    prefix: Vec<OsString>,
    env: Vec<(String, String)>,
    patience: Duration,
}

impl Role {
    /// Runs the peer through a command such as `["unshare", "--net"]`.
    pub(crate) fn prefix(&self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { prefix: words.into_iter().map(Into::into).collect(), ..self.clone() }
    }

    /// Sets a variable in the peer's environment.
    pub(crate) fn env(&self, name: &str, value: impl ToString) -> Self {
        let mut role = self.clone();
        role.env.push((name.into(), value.to_string()));
        role
    }

    /// Gives each wait on the link this long, at both ends, in place of [`PATIENCE`].
    pub(crate) fn patience(&self, patience: Duration) -> Self {
        Self { patience, ..self.clone() }
    }

    /// Starts a process in this role, and returns when its body has begun. It dies with this thread.
    #[track_caller]
    pub(crate) fn spawn(&self) -> Peer {
        let is_awaited = env::var_os(ROLE).is_some() && PLAYING.get().is_none();
        assert!(!is_awaited, "declare every role before spawning any");
        let (ours, theirs) = UnixStream::pair().unwrap();
        let log = File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap());
        let mut words = self.prefix.iter().cloned().chain([env::current_exe().unwrap().into()]);
        let child = Command::new(words.next().unwrap())
            .args(words)
            .args([&self.test, "--exact", "--include-ignored", "--nocapture"])
            .env(ROLE, &self.name)
            .env(PATIENCE_SECONDS, self.patience.as_secs().to_string())
            .envs(self.env.iter().cloned())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(log.try_clone().unwrap())
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("can't start {} {:?}: {error}", self.name, self.prefix));
        let name = format!("{} (process {})", self.name, child.id());
        let link = Link::new(ours, &name, self.patience);
        let peer = Peer { link, child, log, name, reaped: false };
        peer.barrier();
        peer
    }
}

/// A running peer, and the link to it. Dropping it [finishes](Self::finish) it, or kills it and
/// prints what it wrote to standard error if the test is failing.
pub(crate) struct Peer {
    link: Link,
    child: Child,
    log: File,
    name: String,
    reaped: bool,
}

impl Peer {
    /// The id of the process, or of its prefix if that forks.
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Hangs up the link, waits for the role to return, and fails with its message if it panicked.
    #[track_caller]
    pub(crate) fn finish(&mut self) {
        self.link.hang_up();
        let (deadline, mut ended) = (Instant::now() + self.link.patience(), false);
        while !ended && Instant::now() < deadline {
            ended = self.reaches(WaitIdOptions::EXITED, Duration::from_millis(50));
            // More than once: `nsenter` stops itself when it sees its child stopped, however late. And
            // only if stopped: the signal would cancel the stop that LeakSanitizer waits for at exit.
            if !ended && self.has_thread(|state| state == "T") {
                self.resume();
            }
        }
        let status = self.reap();
        assert!(ended, "{} didn't finish\n{}", self.name, self.log());
        assert!(status.success(), "{} failed with {status}\n{}", self.name, self.log());
    }

    /// Crashes the peer, and returns when it is dead. It fails if the peer had failed by itself.
    #[track_caller]
    pub(crate) fn kill(&mut self) {
        let status = self.reap();
        let killed = status.signal() == Some(Signal::KILL.as_raw());
        assert!(killed || status.success(), "{} failed with {status}\n{}", self.name, self.log());
    }

    /// Freezes the peer, and returns when none of its threads runs.
    #[track_caller]
    pub(crate) fn stop(&self) {
        self.signal(Signal::STOP);
        assert!(self.reaches(WaitIdOptions::STOPPED, PATIENCE), "{} didn't stop", self.name);
        // That was only the prefix, if it forks.
        let deadline = Instant::now() + PATIENCE;
        while self.has_thread(|state| !"TtZX".contains(state)) {
            assert!(Instant::now() < deadline, "a child of {} didn't stop", self.name);
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Whether any thread of the peer's process group is in such a state, as `/proc` spells it.
    fn has_thread(&self, is_wanted: fn(&str) -> bool) -> bool {
        let entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
        // `None` outside the group.
        let fits = |task: &fs::DirEntry| {
            let stat = fs::read_to_string(task.path().join("stat")).ok()?;
            let mut fields = stat.rsplit_once(") ")?.1.split(' ');
            let (state, group) = (fields.next()?, fields.nth(1)?);
            (group.parse() == Ok(self.id())).then(|| is_wanted(state))
        };
        entries("/proc".into())
            .filter(|process| fits(process).is_some())
            .flat_map(|process| entries(process.path().join("task")))
            .any(|thread| fits(&thread) == Some(true))
    }

    /// Lets a stopped peer go on.
    pub(crate) fn resume(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        assert!(!self.reaped, "{} has ended", self.name);
        let _already_gone = kill_process_group(Pid::from_child(&self.child), signal);
    }

    fn reaches(&self, state: WaitIdOptions, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        let options = state | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let pid = Pid::from_child(&self.child);
        while !waitid(WaitId::Pid(pid), options).is_ok_and(|status| status.is_some()) {
            if Instant::now() > deadline {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }

    fn reap(&mut self) -> ExitStatus {
        self.signal(Signal::KILL);
        self.reaped = true;
        self.child.wait().unwrap()
    }

    fn log(&self) -> String {
        let log = fs::read(format!("/proc/self/fd/{}", self.log.as_raw_fd())).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }
}

impl Deref for Peer {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if self.reaped {
            return;
        }
        if thread::panicking() {
            let status = self.reap();
            eprintln!("--- {} ended with {status}\n{}", self.name, self.log());
        } else {
            self.finish();
        }
    }
}
