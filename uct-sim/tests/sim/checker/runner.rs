//! Runs a program on the real core, and shows the observer all that happens.
#![expect(unsafe_code, reason = "lets handlers see data in place, and a callback use the runner")]

use std::{
    ptr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use fastrand::Rng;
use parking_lot::Mutex;
use ucp_core::{
    CloseMode, Context, Endpoint, ErrorKind, FlushMode, RemoteKey, Result, Worker, raw::Invitation,
};
use uct_core::Clock;
use uct_sim::{Network, Node};

use super::{
    history::Verdict,
    layout::{REGION_LEN, Set, members},
    observer::{Memory, Observer, Purpose},
    peers::{self, Peering},
    pending::Pending,
    program::{Action, Form, Program, RegionPlan, Scope, Taking},
};

/// Far longer than any program takes, in virtual time and in steps.
const PATIENCE: Duration = Duration::from_millis(50);
const MAX_STEPS: usize = 200_000;
/// A deadline that often passes.
const HASTE: Duration = Duration::from_micros(3);

/// Lets the observer look at every step of a blocking call too.
#[derive(Debug)]
struct WatchedClock(Arc<dyn Clock>, Weak<Mutex<Observer>>);

impl Clock for WatchedClock {
    fn now(&self) -> Instant {
        self.0.now()
    }

    fn skip_idle_time(&self, deadline: Option<Instant>) -> bool {
        let skipped = self.0.skip_idle_time(deadline);
        self.1.upgrade().inspect(|observer| observer.lock().look());
        skipped
    }

    fn stop_at(&self, time: Instant) {
        self.0.stop_at(time);
    }
}

fn in_callback(worker: &Worker, mut act: &mut dyn FnMut()) {
    let (address, has_run) = ((&raw mut act).expose_provenance(), Arc::new(AtomicBool::new(false)));
    let note = has_run.clone();
    worker.raw().defer(move || {
        // SAFETY: the progress below runs this, on this thread.
        unsafe { (*ptr::with_exposed_provenance_mut::<&mut dyn FnMut()>(address))() };
        note.store(true, Relaxed);
    });
    worker.progress();
    assert!(has_run.load(Relaxed), "a progress has left a callback that was due");
}

/// Fields are dropped in this order, so that raw memory outlasts the workers.
pub(super) struct Runner<'a> {
    pub(super) program: &'a Program,
    /// The requests that are tested after every step.
    pub(super) pending: Vec<(Purpose, usize, Pending)>,
    pub(super) endpoints: Vec<Option<Endpoint>>,
    /// Those of the endpoints that wait for a client.
    pub(super) invitations: Vec<(usize, Invitation)>,
    /// By rank, and then by region.
    pub(super) keys: Vec<Vec<RemoteKey>>,
    pub(super) network: Network,
    /// `None` once dropped.
    pub(super) workers: Vec<Option<Worker>>,
    /// By region.
    pub(super) has_device_atomics: Vec<bool>,
    /// By worker.
    pub(super) addresses: Vec<Vec<u8>>,
    pub(super) nodes: Vec<Node>,
    pub(super) crashed: Vec<bool>,
    stalled: Vec<bool>,
    /// Something is stalled, held or withdrawn, so a wait may rightly never end.
    impeded: bool,
    pub(super) observer: Arc<Mutex<Observer>>,
}

impl<'a> Runner<'a> {
    pub(super) fn new(program: &'a Program) -> Self {
        let network = Network::new(program.seed, program.lanes.iter().cloned());
        let observer =
            Arc::new(Mutex::new(Observer::new(program.regions.len(), program.workers.len())));
        let clock = Arc::new(WatchedClock(network.clock(), Arc::downgrade(&observer)));
        let nodes: Vec<_> = (0..program.ranks).map(|_| network.add_node()).collect();
        let context =
            |node: &Node| Context::builder().domains(node.domains()).clock(clock.clone()).build();
        let contexts: Vec<_> = nodes.iter().map(|node| context(node).unwrap()).collect();
        let from = Some(program.rendezvous_from);
        let worker =
            |&rank: &usize| contexts[rank].worker_builder().rendezvous_from(from, from).build();
        let workers: Vec<_> = program.workers.iter().map(|rank| worker(rank).unwrap()).collect();
        for worker in workers.iter().filter(|_| program.serves) {
            // SAFETY: only the transport writes to a simulated shelf.
            unsafe { worker.raw().leave_data_in_place() };
        }

        let (mut keys, mut has_device_atomics) = (vec![Vec::new(); program.ranks], Vec::new());
        for &RegionPlan { rank, allocated, rights, atomic_lane } in &program.regions {
            let make = |builder: ucp_core::RegionBuilder| match allocated {
                true => builder.allocate(REGION_LEN),
                false => builder.register(vec![0; REGION_LEN]),
            };
            let builder = contexts[rank].region_builder(rights);
            // The device may refuse to pin it.
            let on_device = atomic_lane
                .and_then(|lane| make(builder.clone().atomic_device(format!("sim{lane}"))).ok());
            has_device_atomics.push(on_device.is_some());
            let region = on_device.unwrap_or_else(|| make(builder).unwrap());
            for (keys, context) in keys.iter_mut().zip(&contexts) {
                keys.push(context.unpack_key(region.key()).unwrap());
            }
            observer.lock().memories.push(Memory::Registered(region));
        }

        let (endpoints, invitations) = peers::connect(program, (&workers, &nodes), &observer);
        if program.lanes.iter().all(|lane| lane.capabilities().max_buffered == 0) {
            for peering in &mut observer.lock().peerings {
                let keys = keys[program.workers[peering.worker]].iter().enumerate();
                peering.served =
                    keys.map(|(region, key)| u32::from(!key.is_mapped()) << region).sum();
            }
        }

        let runner = Self {
            program,
            pending: Vec::new(),
            endpoints,
            invitations,
            keys,
            network,
            addresses: workers.iter().map(|worker| worker.address().to_vec()).collect(),
            workers: workers.into_iter().map(Some).collect(),
            has_device_atomics,
            nodes,
            crashed: vec![false; program.ranks],
            stalled: vec![false; program.ranks],
            impeded: false,
            observer,
        };
        (0..program.ranks).for_each(|rank| runner.set_poller(rank));
        runner
    }

    fn set_poller(&self, rank: usize) {
        let (serves, is_stalled) = (self.program.serves, self.stalled[rank]);
        if self.crashed[rank] || (is_stalled && !serves) {
            return self.network.remove_poller(&self.nodes[rank]);
        }
        let ours =
            self.workers.iter().zip(&self.program.workers).filter(|worker| *worker.1 == rank);
        let workers: Vec<_> = ours.filter_map(|worker| worker.0.clone()).collect();
        let observer = self.observer.clone();
        let mut rng = Rng::with_seed(self.program.seed);
        let mut poll = move |worker: &Worker| {
            let served =
                if serves && (is_stalled || rng.bool()) { worker.raw().serve() } else { 0 };
            if is_stalled || served > 0 { served } else { worker.progress() }
        };
        self.network.set_poller(&self.nodes[rank], move || {
            let work = workers.iter().map(&mut poll).sum();
            if work > 0 {
                observer.lock().look();
            }
            work
        });
    }

    /// Whether a worker's rank is alive to make calls.
    pub(super) fn can_act(&self, worker: usize) -> bool {
        !self.crashed[self.program.workers[worker]]
    }

    /// The deadline of a blocking call, and whether it may pass.
    pub(super) fn deadline(&self, hasty: bool) -> (Duration, bool) {
        let awaits_client = self.invitations.iter().any(|it| !it.1.is_linked());
        if hasty || self.impeded || awaits_client { (HASTE, true) } else { (PATIENCE, false) }
    }

    /// That of a call that waits for another, which may never be made.
    pub(super) fn deadline_for_a_match(&self) -> Duration {
        4 * HASTE
    }

    /// Runs the program to its end or its first broken promise. `log` hears of each action.
    pub(super) fn run(&mut self, mut log: impl FnMut(&Network, &dyn std::fmt::Debug)) -> Verdict {
        for (number, action) in self.program.actions.iter().enumerate() {
            log(&self.network, action);
            let caller = self.program.caller_of(action).and_then(|it| self.worker(it));
            match caller.filter(|_| self.program.calls_in_callbacks && number % 2 == 1) {
                Some(worker) => in_callback(&worker, &mut || self.act(action)),
                None => self.act(action),
            }
            self.inspect()?;
        }
        log(&self.network, &"wind down");
        self.relent();
        self.run_to_rest()?;
        self.give_up_on_clients();
        self.run_to_rest()?;
        // Nothing waits for a message that no receive has matched, but its own send.
        let offers = self.observer.lock().letters.those(|it| it.class.and(it.offer).is_some());
        self.check_all_ended(offers)?;
        self.observer.lock().is_at_rest = true;
        self.take_all_messages();
        self.observer.lock().is_at_rest = false;
        self.run_to_rest()?;
        self.check_all_ended(0)?;
        self.check_all_received()?;
        self.read_all_streams();
        self.run_to_rest()?;

        for worker in 0..self.workers.len() {
            self.flush(Scope::Worker(worker), FlushMode::Remote, Form::Blocking { hasty: false });
        }
        // All that could be lost by the end of a pair's other endpoint has been judged by now.
        self.observer.lock().conclude(|worker| !self.can_act(worker));
        (0..self.endpoints.len()).for_each(|ep| self.act(&Action::DropEndpoint(ep)));
        self.run_to_rest()?;
        self.check_for_leaks()?;
        let mut observer = self.observer.lock();
        observer.conclude(|worker| !self.can_act(worker));
        observer.judge_streams(|ep| !self.can_act(self.program.endpoints[ep].from));
        observer.verdict.clone()
    }

    /// Steps until nothing more happens.
    fn run_until_idle(&mut self) -> Verdict {
        let mut steps = 0..MAX_STEPS;
        while self.network.step() {
            self.inspect()?;
            steps.next().ok_or("the network never comes to rest")?;
        }
        self.inspect()
    }

    /// The same, and lets the time pass for which news of a peer's end may be kept back.
    fn run_to_rest(&mut self) -> Verdict {
        for _ in 0..if self.program.hooks_failures || self.program.has_streams() { 3 } else { 0 } {
            self.run_until_idle()?;
            self.network.run_for(PATIENCE);
        }
        self.run_until_idle()
    }

    fn check_all_received(&self) -> Verdict {
        let Observer { receiving, letters, .. } = &*self.observer.lock();
        let running = receiving.iter().find(|it| self.can_act(letters.receives[it.0].worker));
        running.map_or(Ok(()), |it| Err(format!("receive {} never ends", it.0)))
    }

    /// Every request and callback but those of the `exempt` operations.
    fn check_all_ended(&self, exempt: Set) -> Verdict {
        let observer = self.observer.lock();
        let callbacks = observer.callbacks.iter().flatten().map(|it| (&it.1, it.0));
        let mut requests = self.pending.iter().map(|it| (&it.0, it.1)).chain(callbacks);
        let is_due = |purpose: &Purpose| purpose.op().is_none_or(|op| exempt & 1 << op == 0);
        match requests.find(|&(purpose, worker)| self.can_act(worker) && is_due(purpose)) {
            Some((purpose, _)) => Err(format!("{purpose:?} never ends")),
            None => Ok(()),
        }
    }

    /// What was reported complete gets to its target with no more calls at its origin: a message by
    /// itself, and a put or atomic once the timer has rung, unless a transport had no room.
    fn compute(&mut self, rank: usize, rings: bool) -> Verdict {
        if self.impeded || self.crashed[rank] {
            return Ok(());
        }
        let ours = |worker: &usize| self.program.workers[*worker] == rank;
        let mut unqueued = Vec::new();
        for worker in (0..self.workers.len()).filter(|it| rings && ours(it)) {
            let Some(handle) = self.worker(worker) else { continue };
            let all = handle.snapshot().unwrap().endpoints;
            let idle = all.iter().filter(|it| it.status.queued == 0).filter_map(|it| it.endpoint);
            unqueued.extend(idle.map(|number| (worker, format!("endpoint {number}"))));
            // Time is virtual, so there is no timer. This sends off what that would, and doesn't poll.
            let _ = handle.arm().unwrap();
        }
        self.stalled[rank] = true;
        self.set_poller(rank);
        self.run_until_idle()?;
        self.stalled[rank] = false;
        self.set_poller(rank);

        let counters =
            (0..self.program.lanes.len()).map(|lane| self.nodes[rank].port(lane).counters());
        let had_room = counters.map(|it| it.pending_adds + it.withdrawals).sum::<u64>() == 0;
        let observer = &mut *self.observer.lock();
        for (ep, plan) in self.program.endpoints.iter().enumerate() {
            let ranks = [plan.from, plan.to].map(|worker| self.program.workers[worker]);
            if ranks[0] != rank || ranks[1] == rank || !observer.delivers(ep) {
                continue;
            }
            let Peering { id, posted, withdraws, .. } = observer.peerings[ep];
            let active = observer.letters.those(|it| it.ep == ep && it.class.is_none());
            // A handler of whole messages waits for an offer's data, and those need their sender.
            let has_offers = active & observer.letters.those(|it| it.offer.is_some()) != 0;
            let late = members(active & observer.departed & !observer.letters.handled).next();
            observer.expect(late.is_none() || has_offers, || {
                format!("message {late:?} waits at its origin")
            });
            if had_room
                && !withdraws
                && id.is_some_and(|id| unqueued.contains(&(plan.from, id.to_string())))
            {
                observer.history.complete(observer.history.without_gets(posted));
            }
        }
        observer.look();
        observer.verdict.clone()
    }

    /// Has the observer see the memory, and the requests that have ended.
    fn inspect(&mut self) -> Verdict {
        let mut observer = self.observer.lock();
        observer.look();
        observer.collect_receives();
        observer.collect_reads();
        observer.new_endpoints.drain(..).for_each(|(ep, it)| self.endpoints[ep] = Some(it));
        for (purpose, _, request) in self.pending.extract_if(.., |pending| pending.2.has_ended()) {
            request.report(&purpose, &mut observer);
        }
        let mut running = self.pending.iter().filter_map(|pending| pending.0.op());
        let late = running.find(|op| observer.must_have_ended & 1 << op != 0);
        observer.expect(late.is_none(), || format!("operation {late:?} outlasts a flush of it"));
        observer.verdict.clone()
    }

    fn act(&mut self, action: &Action) {
        let start = self.network.elapsed();
        match *action {
            Action::Post { ep, ref operation, form, askew } => {
                self.post(ep, operation, form, askew)
            }
            Action::OwnerAtomic { region, word, rmw } => {
                if !self.crashed[self.program.regions[region].rank] {
                    self.owner_atomic(region, word, rmw);
                }
            }
            Action::Receive { worker, filter, room, how } => {
                _ = self.receive(worker, filter, room, how)
            }
            Action::CancelReceive(nth) => self.cancel_receive(nth),
            Action::Read { ep, room, how } => self.read(ep, room, how),
            Action::CancelRead(ep) => self.cancel_read(ep),
            Action::Fence(scope) => self.fence(scope),
            Action::Flush { scope, mode, form } => self.flush(scope, mode, form),
            Action::Close { ep, mode, ending } => {
                let Some(endpoint) = self.take_endpoint(ep) else { return };
                let like =
                    if mode == CloseMode::Flush { FlushMode::Remote } else { FlushMode::Cancel };
                let may_abort = self.observer.lock().peerings[ep].may_abort;
                let purpose = self.flush_purpose(Scope::Endpoint(ep), like);
                self.observer.lock().peerings[ep].may_abort = may_abort || mode == CloseMode::Force;
                self.observer.lock().peerings[ep].withdraws = true;
                let worker = self.program.endpoints[ep].from;
                self.flush_started(purpose, worker, endpoint.start_close(mode), ending);
            }
            Action::DropEndpoint(ep) => drop(self.take_endpoint(ep)),
            Action::Unregister(region) => self.unregister(region),
            Action::DropWorker(worker) => self.drop_worker(worker),
            Action::Evict { worker, nth } => self.evict(worker, nth),
            Action::Compute { rank, rings } => {
                let verdict = self.compute(rank, rings);
                self.observer.lock().note(verdict);
            }
            Action::Crash(rank) => {
                let Observer { is_gone, peerings, .. } = &mut *self.observer.lock();
                for worker in (0..is_gone.len()).filter(|&it| self.program.workers[it] == rank) {
                    is_gone[worker] = true;
                    peerings.iter_mut().for_each(|it| it.is_severed |= it.worker == worker);
                }
                self.crashed[rank] = true;
                self.set_poller(rank);
                self.nodes[rank].crash();
            }
            Action::Break { rank, lane } => self.nodes[rank].port(lane).break_connections(),
            Action::Stall(rank) => {
                self.stalled[rank] = true;
                self.set_poller(rank);
            }
            Action::Hold { rank, lane, what } => self.nodes[rank].port(lane).hold(what),
            Action::Withdraw { rank, lane } => self.nodes[rank].port(lane).withdraw(),
            Action::Relent => self.relent(),
            Action::Steps(count) => {
                _ = (0..count).all(|_| self.network.step() && self.inspect().is_ok())
            }
        }
        match action {
            Action::Stall(_) | Action::Hold { .. } | Action::Withdraw { .. } => self.impeded = true,
            Action::Post { form: Form::Blocking { .. }, .. }
            | Action::Flush { form: Form::Blocking { .. }, .. }
            | Action::Receive { how: Taking::Blocking, .. }
            | Action::Compute { .. }
            | Action::Steps(_) => {}
            _ => {
                let waited = self.network.elapsed() != start;
                self.observer.lock().expect(!waited, || format!("{action:?} blocked"));
            }
        }
    }

    fn relent(&mut self) {
        if !std::mem::take(&mut self.impeded) {
            return;
        }
        self.stalled.fill(false);
        for (rank, node) in self.nodes.iter().enumerate() {
            self.set_poller(rank);
            for port in (0..self.program.lanes.len()).map(|lane| node.port(lane)) {
                port.release();
                port.restore();
            }
        }
    }

    pub(super) fn endpoint(&self, ep: usize) -> Option<Endpoint> {
        self.endpoints[ep].clone().filter(|_| self.can_act(self.program.endpoints[ep].from))
    }

    fn take_endpoint(&mut self, ep: usize) -> Option<Endpoint> {
        self.endpoint(ep)?;
        self.observer.lock().peerings[ep].is_closed = true;
        self.endpoints[ep].take()
    }

    pub(super) fn worker(&self, worker: usize) -> Option<Worker> {
        self.workers[worker].clone().filter(|_| self.can_act(worker))
    }

    /// The endpoints in a scope.
    fn within(&self, scope: Scope) -> impl Iterator<Item = usize> + use<'a> {
        let plans = &self.program.endpoints;
        (0..plans.len()).filter(move |&index| match scope {
            Scope::Endpoint(ep) => ep == index,
            Scope::Worker(worker) => plans[index].from == worker,
        })
    }

    fn fence(&self, scope: Scope) {
        let fenced = match scope {
            Scope::Endpoint(ep) => self.endpoint(ep).map(|endpoint| endpoint.fence()),
            Scope::Worker(worker) => self.worker(worker).map(|worker| worker.fence()),
        };
        for ep in self.within(scope).filter(|_| fenced.is_some()) {
            let peering = &mut self.observer.lock().peerings[ep];
            peering.fenced = peering.posted;
        }
    }

    fn flush_purpose(&self, scope: Scope, mode: FlushMode) -> Purpose {
        let peerings = &mut self.observer.lock().peerings;
        for ep in self.within(scope).filter(|_| mode == FlushMode::Cancel) {
            peerings[ep].provoked.push(ErrorKind::Cancelled);
            peerings[ep].may_abort = true;
        }
        match scope {
            Scope::Endpoint(ep) => {
                // An endpoint that ends in order with nothing lost has nothing to fail a flush for.
                let kind = peerings[ep].error.as_ref().map(|error| error.kind());
                let doomed =
                    !matches!(kind, None | Some(ErrorKind::PeerClosed | ErrorKind::Closed));
                Purpose::Flush { ep, mode, covers: peerings[ep].posted, doomed }
            }
            Scope::Worker(worker) => {
                let covers =
                    |of: &Peering| (of.worker == worker && !of.reported).then_some(of.posted);
                Purpose::WorkerFlush { worker, mode, covers: peerings.iter().map(covers).collect() }
            }
        }
    }

    fn flush(&mut self, scope: Scope, mode: FlushMode, form: Form) {
        let (endpoint, worker, index) = match scope {
            Scope::Endpoint(ep) => (self.endpoint(ep), None, self.program.endpoints[ep].from),
            Scope::Worker(worker) => (None, self.worker(worker), worker),
        };
        if endpoint.is_none() && worker.is_none() {
            return;
        }
        let purpose = self.flush_purpose(scope, mode);
        let Form::Blocking { hasty } = form else {
            let started = match (endpoint, worker) {
                (Some(endpoint), _) => endpoint.start_flush(mode),
                (_, worker) => worker.unwrap().start_flush(mode),
            };
            return self.flush_started(purpose, index, started, form.ending());
        };
        let (deadline, may_pass) = self.deadline(hasty);
        let result: Result<()> = match (endpoint, worker, mode) {
            (Some(endpoint), _, FlushMode::Remote) => endpoint.flush(deadline),
            (Some(endpoint), _, FlushMode::Local) => endpoint.flush_local(deadline),
            (Some(endpoint), _, _) => endpoint.flush_cancel(deadline),
            (_, worker, FlushMode::Remote) => worker.unwrap().flush(deadline),
            (_, worker, FlushMode::Local) => worker.unwrap().flush_local(deadline),
            (_, worker, _) => worker.unwrap().flush_cancel(deadline),
        };
        let mut observer = self.observer.lock();
        match result {
            Err(error) if error.endpoint().is_none() && error.losses().is_empty() => {
                let excused = may_pass && error.kind() == ErrorKind::TimedOut;
                observer.expect(excused, || format!("{purpose:?} gave {error:?}"));
            }
            result => observer.ended(&purpose, result.map(|()| 0), None),
        }
    }

    fn unregister(&self, region: usize) {
        let mut observer = self.observer.lock();
        let Memory::Registered(live) = &observer.memories[region] else { return };
        let mut last = vec![0; REGION_LEN];
        live.read(0, &mut last).unwrap();
        if let Memory::Registered(live) =
            std::mem::replace(&mut observer.memories[region], Memory::Retired(last))
            && let Some(memory) = live.unregister()
        {
            observer.memories[region] = Memory::Retired(memory);
        }
    }

    fn drop_worker(&mut self, worker: usize) {
        let Some(last) = self.worker(worker) else { return };
        self.workers[worker] = None;
        self.set_poller(self.program.workers[worker]);
        let endpoints: Vec<_> = self.within(Scope::Worker(worker)).collect();
        self.observer.lock().is_gone[worker] = true;
        for &ep in &endpoints {
            let peering = &mut self.observer.lock().peerings[ep];
            peering.provoked.push(ErrorKind::Closed);
            peering.withdraws = true;
        }
        drop(last);
        let mut observer = self.observer.lock();
        for ep in endpoints {
            let posted = observer.peerings[ep].posted;
            observer.flushed(posted, None);
        }
    }
}
