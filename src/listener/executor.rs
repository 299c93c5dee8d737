//! The thread that serves every listener's and client's socket, so that none waits for a worker.
//!
//! It runs one task for each socket, and lives only while there are tasks. A task is polled when its
//! socket changes, when a time that it named has come, or when it is [woken](Task::wake).

use std::{
    collections::{BTreeSet, HashMap},
    future,
    mem::{self, MaybeUninit},
    os::fd::AsFd,
    panic::{self, AssertUnwindSafe},
    pin::Pin,
    sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use rustix::event::epoll::EventFlags;
use uct_core::{
    Error, Result,
    internal::Epoll,
    os::{self, Bell, Lineage},
};

type Work = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The bell's token. Tasks are numbered from one.
const BELL: u64 = 0;

/// How many commands the thread may be behind before [`catch_up`] waits, and for how long at most.
const MAX_BEHIND: usize = 32;
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// No lock of this module's is held across anything that could leave its data half changed.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a call that is about to open a socket. The thread closes them, so a loop that outran it would use up
/// the process's descriptors.
pub(super) fn catch_up() {
    let Some(executor) = lock(&Process::current().running).clone() else { return };
    let is_behind = |commands: &mut Commands| commands.queue.len() > MAX_BEHIND;
    drop(executor.taken.wait_timeout_while(lock(&executor.commands), LONGEST_WAIT, is_behind));
}

/// Starts a task.
pub(super) fn spawn<F>(work: impl FnOnce(Task) -> F) -> Result<Task>
where
    F: Future<Output = ()> + Send + 'static,
{
    let process = Process::current();
    let mut running = lock(&process.running);
    let executor = match &*running {
        Some(executor) => executor.clone(),
        None => running.insert(Executor::start(process)?).clone(),
    };
    let mut commands = lock(&executor.commands);
    commands.last_id += 1;
    let task = Task { id: commands.last_id, executor: Arc::downgrade(&executor) };
    commands.queue.push((task.id, Command::Start(Box::pin(work(task.clone())))));
    executor.bell.ring();
    Ok(task)
}

/// A handle to a task, for itself and for others. It must not be used in a forked child.
#[derive(Clone, Debug)]
pub(super) struct Task {
    id: u64,
    executor: Weak<Executor>,
}

impl Task {
    /// Ends a [`suspend`](Self::suspend).
    pub(super) fn wake(&self) {
        self.command(Command::Wake);
    }

    /// Drops the task's future soon, unless it has ended.
    pub(super) fn cancel(&self) {
        self.command(Command::Cancel);
    }

    fn command(&self, command: Command) {
        if let Some(executor) = self.executor.upgrade() {
            lock(&executor.commands).queue.push((self.id, command));
            executor.bell.ring();
        }
    }

    /// Waits until `socket` is ready for one of `on`, or as [`suspend`](Self::suspend) does.
    pub(super) async fn wait_for(
        &self,
        socket: &(impl AsFd + Sync),
        on: EventFlags,
        until: Option<Instant>,
    ) -> Result<()> {
        struct Watched<'a, S: AsFd>(Arc<Executor>, &'a S);

        impl<S: AsFd> Drop for Watched<'_, S> {
            fn drop(&mut self) {
                self.0.epoll.remove(self.1);
            }
        }

        let executor = self.own_executor();
        executor
            .epoll
            .add(socket, self.id, on)
            .map_err(|cause| Error::os("watch a socket", cause))?;
        let _watched = Watched(executor, socket);
        self.suspend(until).await;
        Ok(())
    }

    /// Waits until the task is woken, or the time has come. It may end sooner.
    pub(super) async fn suspend(&self, until: Option<Instant>) {
        *lock(&self.own_executor().resume_at) = until;
        let mut is_over = false;
        future::poll_fn(|_| {
            if mem::replace(&mut is_over, true) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn own_executor(&self) -> Arc<Executor> {
        self.executor.upgrade().expect("only a task waits, and its thread holds the executor")
    }
}

/// A forked child adds an entry of its own to this list, since it may have inherited a held lock.
struct Process {
    lineage: Lineage,
    running: Mutex<Option<Arc<Executor>>>,
    child: OnceLock<Box<Process>>,
}

impl Process {
    fn current() -> &'static Self {
        static FIRST: OnceLock<Box<Process>> = OnceLock::new();
        let new = || {
            let (running, child) = Default::default();
            Box::new(Self { lineage: Lineage::current(), running, child })
        };
        let mut process = FIRST.get_or_init(new);
        while process.lineage.is_forked() {
            process = process.child.get_or_init(new);
        }
        process
    }
}

enum Command {
    Start(Work),
    Wake,
    Cancel,
}

#[derive(Default)]
struct Commands {
    queue: Vec<(u64, Command)>,
    last_id: u64,
}

struct Executor {
    epoll: Epoll,
    bell: Bell,
    commands: Mutex<Commands>,
    /// Notified when the thread has taken them.
    taken: Condvar,
    /// Left by the task that is being polled.
    resume_at: Mutex<Option<Instant>>,
}

impl Executor {
    fn start(process: &'static Process) -> Result<Arc<Self>> {
        let (epoll, bell, (commands, taken, resume_at)) =
            (Epoll::new()?, Bell::new()?, Default::default());
        epoll
            .add(&bell, BELL, EventFlags::IN)
            .map_err(|cause| Error::os("watch an eventfd", cause))?;
        let executor = Arc::new(Self { epoll, bell, commands, taken, resume_at });
        let (tasks, timers) = Default::default();
        let event_loop = EventLoop { executor: executor.clone(), tasks, timers };
        os::spawn("rucx-listen", || event_loop.run(process))?;
        Ok(executor)
    }
}

/// The thread's own state.
struct EventLoop {
    executor: Arc<Executor>,
    tasks: HashMap<u64, (Work, Option<Instant>)>,
    timers: BTreeSet<(Instant, u64)>,
}

impl EventLoop {
    fn run(mut self, process: &Process) {
        let mut room = [MaybeUninit::uninit(); 64];
        while !(self.tasks.is_empty() && self.retire(process)) {
            let wait =
                self.timers.first().map(|(at, _)| at.saturating_duration_since(Instant::now()));
            for event in self.executor.epoll.wait(&mut room, wait) {
                match event.data.u64() {
                    BELL => self.run_commands(),
                    id => self.poll(id),
                }
            }
            let due =
                Vec::from_iter(self.timers.range(..(Instant::now(), u64::MAX)).map(|it| it.1));
            due.into_iter().for_each(|id| self.poll(id));
        }
    }

    /// Makes the next task start a new thread, unless one is on its way to this.
    fn retire(&self, process: &Process) -> bool {
        let mut running = lock(&process.running);
        running.take_if(|executor| lock(&executor.commands).queue.is_empty()).is_some()
    }

    fn run_commands(&mut self) {
        self.executor.bell.silence();
        let commands = mem::take(&mut lock(&self.executor.commands).queue);
        self.executor.taken.notify_all();
        for (id, command) in commands {
            match command {
                Command::Start(work) => self.resume(id, work),
                Command::Wake => self.poll(id),
                Command::Cancel => drop(self.take(id)),
            }
        }
    }

    fn take(&mut self, id: u64) -> Option<Work> {
        let (work, timer) = self.tasks.remove(&id)?;
        if let Some(at) = timer {
            self.timers.remove(&(at, id));
        }
        Some(work)
    }

    fn poll(&mut self, id: u64) {
        if let Some(work) = self.take(id) {
            self.resume(id, work);
        }
    }

    fn resume(&mut self, id: u64, mut work: Work) {
        // Tasks call users' wakers, and one that panics must not stop the other sockets.
        let poll = || work.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if let Ok(Poll::Pending) = panic::catch_unwind(AssertUnwindSafe(poll)) {
            let timer = lock(&self.executor.resume_at).take();
            self.timers.extend(timer.map(|at| (at, id)));
            self.tasks.insert(id, (work, timer));
        }
    }
}
