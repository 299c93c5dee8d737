//! Random programs: a network, who is on it, and what they do.

use std::{ops::Range, time::Duration};

use fastrand::Rng;
use ucp_core::{CloseMode, Endpoint, FlushMode, Order, Rights};
use uct_sim::{Fault, Hold, MAX_LANES, Model};

use super::{
    layout::{CELLS, DATA_CELLS, WORDS},
    words::{Kind, Rmw, Span},
};

/// Each action is at most two operations, and a set has room for 127.
pub(super) const MAX_ACTIONS: usize = 56;

#[derive(Clone, Debug)]
pub(super) struct Program {
    pub(super) seed: u64,
    pub(super) lanes: Vec<Model>,
    /// Whether a key may lack a path that its region has.
    pub(super) loses_keys: bool,
    /// Whether endpoints have failure hooks.
    pub(super) hooks_failures: bool,
    /// Whether workers also have what a serving thread does: between polls, and while their rank stalls.
    pub(super) serves: bool,
    /// Whether every other call that doesn't block is made in a callback of its worker's.
    pub(super) calls_in_callbacks: bool,
    /// The least length of a tagged message that is only offered.
    pub(super) rendezvous_from: usize,
    /// In a few programs it is enough for two rails to read.
    pub(super) longest_message: usize,
    pub(super) ranks: usize,
    /// The rank of each worker.
    pub(super) workers: Vec<usize>,
    pub(super) regions: Vec<RegionPlan>,
    pub(super) endpoints: Vec<EndpointPlan>,
    pub(super) actions: Vec<Action>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RegionPlan {
    pub(super) rank: usize,
    pub(super) allocated: bool,
    pub(super) rights: Rights,
    /// The lane whose device runs its atomics.
    pub(super) atomic_lane: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct EndpointPlan {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) order: Order,
    pub(super) making: Making,
    /// Whether the handler of its messages is given offers as they are.
    pub(super) handles_offers: bool,
}

/// How an endpoint comes by its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Making {
    Dialled,
    /// The handler of another endpoint's first message makes it, on that one's connection.
    Reply {
        to: usize,
    },
    /// The two ends of a listener's connection.
    Client {
        server: usize,
    },
    Server {
        client: usize,
    },
}

impl Making {
    /// The endpoint whose end can end this one.
    pub(super) fn partner(self) -> Option<usize> {
        match self {
            Self::Dialled => None,
            Self::Reply { to: other }
            | Self::Client { server: other }
            | Self::Server { client: other } => Some(other),
        }
    }
}

/// What a handler does with an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Take,
    Decline,
    Ignore,
}

/// The classes of tagged message that a receive matches.
#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    pub(super) class: u64,
    pub(super) mask: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Taking {
    Blocking,
    Started,
    Claim,
    Typed(Shape),
    /// As [`Form::Now`].
    Now(Telling),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Reading {
    Owned,
    /// It ends only with a multiple of `unit` bytes.
    Typed {
        shape: Shape,
        unit: usize,
    },
}

/// A datatype.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    /// A list of this many.
    Pieces(usize),
    /// By callbacks, in elements of this length.
    Packed(usize),
}

/// Which of an operation's calls is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Try,
    Blocking {
        hasty: bool,
    },
    Owned(Ending),
    Raw(Ending),
    /// A raw call with a datatype and a hook.
    Typed(Shape),
    /// The call that C tries first, which writes a record or declines. Then it is `Raw`.
    Now(Telling),
}

/// When a hook that comes with its call is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Telling {
    InOrder,
    AtOnce,
}

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Tested,
    Callback,
    Dropped,
}

#[derive(Clone, Debug)]
pub(super) enum Operation {
    Put {
        region: usize,
        cells: Range<usize>,
        flag: Option<Flag>,
    },
    Get {
        region: usize,
        cells: Range<usize>,
    },
    Atomic {
        region: usize,
        word: usize,
        rmw: Rmw,
        fetch: bool,
    },
    Send {
        header_len: usize,
        len: usize,
        offer: Option<Answer>,
    },
    Tagged {
        class: u64,
        len: usize,
        sync: bool,
    },
    /// A write to the stream, or its end.
    Bytes {
        len: usize,
        is_last: bool,
    },
    /// With no `response`, which is a length, its handler drops it.
    Call {
        header_len: usize,
        len: usize,
        response: Option<usize>,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Flag {
    pub(super) region: usize,
    pub(super) cell: usize,
    pub(super) adds: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Scope {
    Endpoint(usize),
    Worker(usize),
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    /// With `askew`, the offset is out of bounds or misaligned.
    Post {
        ep: usize,
        operation: Operation,
        form: Form,
        askew: bool,
    },
    OwnerAtomic {
        region: usize,
        word: usize,
        rmw: Rmw,
    },
    Receive {
        worker: usize,
        filter: Filter,
        room: usize,
        how: Taking,
    },
    CancelReceive(usize),
    Read {
        ep: usize,
        room: usize,
        how: Reading,
    },
    CancelRead(usize),
    Fence(Scope),
    Flush {
        scope: Scope,
        mode: FlushMode,
        form: Form,
    },
    Close {
        ep: usize,
        mode: CloseMode,
        ending: Ending,
    },
    DropEndpoint(usize),
    Unregister(usize),
    DropWorker(usize),
    Evict {
        worker: usize,
        nth: usize,
    },
    /// A rank makes no call until the others have come to rest. With `rings`, its timer does ring.
    Compute {
        rank: usize,
        rings: bool,
    },
    Crash(usize),
    Break {
        rank: usize,
        lane: usize,
    },
    Stall(usize),
    Hold {
        rank: usize,
        lane: usize,
        what: Hold,
    },
    Withdraw {
        rank: usize,
        lane: usize,
    },
    /// Ends every stall, hold and withdrawal.
    Relent,
    Steps(usize),
}

pub(super) fn pick<T: Clone>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())].clone()
}

pub(super) fn ending(rng: &mut Rng) -> Ending {
    pick(rng, &[Ending::Tested, Ending::Tested, Ending::Callback, Ending::Dropped])
}

pub(super) fn one_in(rng: &mut Rng, odds: u32) -> bool {
    rng.u32(..odds) == 0
}

/// A model with limits small enough for small programs to reach them.
fn lane(rng: &mut Rng, harsh: bool, loses_keys: bool) -> Model {
    let nanos = Duration::from_nanos;
    let models = [
        Model::mm,
        Model::ugni_rdma,
        Model::ugni_smsg,
        Model::cuda_copy,
        Model::rc,
        Model::rc,
        Model::stream,
    ];
    let mut model = pick(rng, &models)();
    let offers = model.capabilities();
    if offers.max_message > 0 {
        model = model.messages(pick(rng, &[256, 400, 2048])).delivers_parts(rng.bool());
        model = model.carries_acknowledgements(one_in(rng, 3)).answers_at_once(rng.bool());
        model = model.windows(pick(rng, &[0, 0, 272, 1024]));
    }
    if offers.max_buffered > 0 {
        model =
            model.rma(pick(rng, &[0, 8, 64]), pick(rng, &[64, 200, 1024])).fence(!one_in(rng, 3));
        model = model.zero_copy(pick(rng, &[1, 30, 500]), pick(rng, &[0, 250, 1 << 20, 1 << 20]));
    }
    model = model
        .latency(nanos(rng.u64(300..1500)))
        .jitter(nanos(pick(rng, &[0, 500, 4000])))
        .bandwidth(pick(rng, &[200_000_000, 10_000_000_000]))
        .queue_depth(pick(rng, &[1, 2, 4, 64]))
        .poll_limit(pick(rng, &[1, 3, 64]))
        .connect_time(nanos(pick(rng, &[0, 0, 1000, 6000])))
        .drain_time(nanos(pick(rng, &[0, 1000, 8000])))
        .detection_time(nanos(pick(rng, &[1000, 20_000])))
        .pending_queue(!one_in(rng, 8))
        .costly_connections(one_in(rng, 4))
        .send_queue(one_in(rng, 4))
        .batches(one_in(rng, 4));

    let gentle =
        [Fault::Full, Fault::RetryNow, Fault::Declined, Fault::Withdrawal, Fault::RegisterError];
    let fatal = [Fault::PostError, Fault::LateError, Fault::ReplyError, Fault::PendingAddError];
    let mut sometimes = |faults: &[Fault], odds: &[f64]| {
        for &fault in faults {
            model = model.clone().fault(fault, pick(rng, odds));
        }
    };
    sometimes(&gentle, &[0.0, 0.0, 0.05, 0.4]);
    if harsh {
        sometimes(&fatal, &[0.0, 0.0, 0.01, 0.06]);
        sometimes(&[Fault::ConnectError, Fault::LateConnectError], &[0.0, 0.0, 0.3]);
    }
    if loses_keys {
        sometimes(&[Fault::UnpackError], &[0.3]);
    }
    model
}

/// Adds an endpoint from the target of `ep` to its origin.
fn add_way_back(endpoints: &mut Vec<EndpointPlan>, ep: usize, rng: &mut Rng) {
    let (making, order) = match rng.u8(..4) {
        0 => (Making::Dialled, Order::Relaxed),
        1 => {
            endpoints[ep].making = Making::Client { server: endpoints.len() };
            (Making::Server { client: ep }, Order::Relaxed)
        }
        _ => (Making::Reply { to: ep }, Order::Program),
    };
    let (from, to, handles_offers) = (endpoints[ep].to, endpoints[ep].from, rng.bool());
    endpoints.push(EndpointPlan { from, to, order, making, handles_offers });
}

impl Program {
    pub(super) fn generate(seed: u64) -> Self {
        Self::plain(seed).varied()
    }

    /// One with no datatype, stream or call.
    pub(super) fn plain(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed ^ 0x5eed);
        let (harsh, loses_keys) = (rng.bool(), one_in(rng, 8));
        let mut lanes = vec![lane(rng, harsh, loses_keys)];
        for _ in 1..pick(rng, &[1, 2, 2, 2, 3, 3, 4, MAX_LANES]) {
            lanes.push(match rng.u8(..8) {
                0 => Model::loopback().messages(256).queue_depth(pick(rng, &[1, 64])),
                1 | 2 => pick(rng, &lanes),
                _ => lane(rng, harsh, loses_keys),
            });
        }

        let ranks = pick(rng, &[1, 2, 2, 3, 3]);
        let mut workers: Vec<_> = (0..ranks).collect();
        workers.extend(one_in(rng, 4).then(|| rng.usize(..ranks)));
        let mut endpoints: Vec<_> = (0..pick(rng, &[1, 1, 2, 3, 5]))
            .map(|_| EndpointPlan {
                from: if rng.bool() { 0 } else { rng.usize(..workers.len()) },
                to: if rng.bool() { ranks - 1 } else { rng.usize(..workers.len()) },
                order: if one_in(rng, 4) { Order::Program } else { Order::Relaxed },
                making: Making::Dialled,
                handles_offers: rng.bool(),
            })
            .collect();
        let mut offers = lanes.iter().map(Model::capabilities);
        if offers.any(|offers| offers.max_message > 0 && !offers.loopback) && rng.bool() {
            (0..endpoints.len().min(2)).for_each(|ep| add_way_back(&mut endpoints, ep, rng));
        }

        let has_atomics = |&lane: &usize| lanes[lane].capabilities().atomics != Default::default();
        let atomic_lanes: Vec<_> = (0..lanes.len()).filter(has_atomics).collect();
        let mut regions = Vec::new();
        for rank in (0..ranks).filter(|&rank| endpoints.iter().any(|ep| workers[ep.to] == rank)) {
            for _ in 0..rng.usize(1..=2) {
                regions.push(RegionPlan {
                    rank,
                    allocated: rng.bool(),
                    rights: if one_in(rng, 30) { Rights::READ } else { Rights::ALL },
                    atomic_lane: rng.choice(&atomic_lanes).copied().filter(|_| rng.bool()),
                });
            }
        }
        let lends = lanes.iter().any(|lane| lane.capabilities().max_zero_copy > 1000);
        let mut program = Self {
            longest_message: if lends && one_in(rng, 12) { 33_000 } else { 2500 },
            seed,
            lanes,
            loses_keys,
            hooks_failures: one_in(rng, 5),
            serves: false,
            calls_in_callbacks: false,
            rendezvous_from: pick(rng, &[0, 100, 1000, usize::MAX]),
            ranks,
            workers,
            regions,
            endpoints,
            actions: Vec::new(),
        };
        program.actions = Author::new(&program, rng, harsh).write();
        program
    }

    /// Removes the last of several lanes, unless something names it, and says whether it did.
    pub(super) fn remove_last_lane(&mut self) -> bool {
        let last = self.lanes.len() - 1;
        let names_it = |action: &Action| matches!(*action, Action::Break { lane, .. } | Action::Hold { lane, .. } | Action::Withdraw { lane, .. } if lane == last);
        last > 0 && !self.actions.iter().any(names_it) && self.lanes.pop().is_some()
    }
}

/// Writes a program's actions. Each program leans to some kinds and leaves others out.
struct Author<'a> {
    program: &'a Program,
    rng: &'a mut Rng,
    harsh: bool,
    /// By region, the next flag that no operation writes.
    free_flags: Vec<usize>,
}

impl<'a> Author<'a> {
    fn new(program: &'a Program, rng: &'a mut Rng, harsh: bool) -> Self {
        Self { program, rng, harsh, free_flags: vec![DATA_CELLS; program.regions.len()] }
    }

    fn write(mut self) -> Vec<Action> {
        type Writer = fn(&mut Author<'_>) -> Action;
        let kinds: [(usize, Writer); 12] = [
            (8, |author| author.post(Author::put)),
            (4, |author| author.post(Author::get)),
            (4, |author| author.post(Author::atomic)),
            (2, |author| author.post(Author::send)),
            (4, |author| author.post(Author::tagged)),
            (4, |author| author.receive()),
            (1, |author| Action::Compute { rank: author.port().0, rings: author.rng.bool() }),
            (5, |author| Action::Fence(author.scope())),
            (4, |author| author.flush()),
            (5, |author| Action::Steps(pick(author.rng, &[1, 2, 5, 20, 60]))),
            (2, |author| author.delay()),
            (1, |author| author.upset()),
        ];
        let mut urn = vec![kinds[0].1];
        for (weight, kind) in kinds {
            urn.extend(std::iter::repeat_n(kind, weight * pick(self.rng, &[0, 1, 1, 2])));
        }
        // Without a first message, there would seldom be an endpoint to reply on.
        let mut actions = Vec::new();
        for plan in &self.program.endpoints {
            if let (Making::Reply { to: ep }, false) = (plan.making, one_in(self.rng, 4)) {
                let operation = Operation::Send { header_len: 0, len: 8, offer: None };
                actions.push(Action::Post { ep, operation, form: Form::Try, askew: false });
                actions.push(Action::Steps(60));
            }
        }
        let count = self.rng.usize(4..=MAX_ACTIONS - actions.len());
        actions.extend((0..count).map(|_| pick(self.rng, &urn)(&mut self)));
        actions
    }

    fn ep(&mut self) -> usize {
        self.rng.usize(..self.program.endpoints.len())
    }

    fn scope(&mut self) -> Scope {
        let ep = self.ep();
        match one_in(self.rng, 3) {
            true => Scope::Worker(self.program.endpoints[ep].from),
            false => Scope::Endpoint(ep),
        }
    }

    fn form(&mut self) -> Form {
        match self.rng.u8(..8) {
            0 | 1 => Form::Try,
            2 => Form::Blocking { hasty: one_in(self.rng, 4) },
            3..6 => Form::Owned(ending(self.rng)),
            _ => Form::Raw(ending(self.rng)),
        }
    }

    /// A region of an endpoint's peer, but for a rare slip.
    fn region(&mut self, ep: usize) -> usize {
        let Program { regions, workers, endpoints, .. } = self.program;
        let slips = one_in(self.rng, 100);
        let fits = |&region: &usize| slips || regions[region].rank == workers[endpoints[ep].to];
        pick(self.rng, &(0..regions.len()).filter(fits).collect::<Vec<_>>())
    }

    fn cells(&mut self) -> Range<usize> {
        let (a, b) = (self.rng.usize(..DATA_CELLS), self.rng.usize(..DATA_CELLS));
        match self.rng.u8(..30) {
            0 => a..a,
            1..10 => a..a + 1,
            _ => a.min(b)..a.max(b) + 1,
        }
    }

    fn rmw(&mut self) -> Rmw {
        let mut value = || if one_in(self.rng, 3) { self.rng.u64(..2) } else { self.rng.u64(..) };
        let (operand, swap) = (value(), Kind::CompareSwap { expected: value() });
        let kinds = [Kind::Add, Kind::Add, Kind::And, Kind::Or, Kind::Xor, Kind::Swap, swap];
        let span = pick(self.rng, &[Span::Whole, Span::Whole, Span::Low, Span::High]);
        Rmw { kind: pick(self.rng, &kinds), span, operand }
    }

    fn post(&mut self, operation: fn(&mut Self, usize) -> Operation) -> Action {
        let ep = self.ep();
        match operation(self, ep) {
            Operation::Atomic { region, word, rmw, .. } if one_in(self.rng, 8) => {
                Action::OwnerAtomic { region, word, rmw }
            }
            operation => {
                let form = match (&operation, self.form()) {
                    (Operation::Tagged { .. }, form @ Form::Blocking { .. }) => form,
                    (Operation::Tagged { .. } | Operation::Send { offer: Some(_), .. }, form) => {
                        Form::Owned(form.ending())
                    }
                    (&Operation::Send { len, .. }, Form::Try) if len > Endpoint::MAX_TRY_LEN => {
                        Form::Owned(Ending::Tested)
                    }
                    (_, form) => form,
                };
                Action::Post { ep, operation, form, askew: one_in(self.rng, 60) }
            }
        }
    }

    fn put(&mut self, ep: usize) -> Operation {
        let region = self.region(ep);
        let cell = self.free_flags[region];
        let flag = (cell < CELLS && one_in(self.rng, 4)).then(|| {
            self.free_flags[region] += 1;
            Flag { region, cell, adds: self.rng.bool() }
        });
        Operation::Put { region: self.region(ep), cells: self.cells(), flag }
    }

    fn get(&mut self, ep: usize) -> Operation {
        let cells = if one_in(self.rng, 8) { 0..CELLS } else { self.cells() };
        Operation::Get { region: self.region(ep), cells }
    }

    fn atomic(&mut self, ep: usize) -> Operation {
        let (region, word) = (self.region(ep), self.rng.usize(..WORDS));
        Operation::Atomic { region, word, rmw: self.rmw(), fetch: self.rng.bool() }
    }

    fn send(&mut self, _: usize) -> Operation {
        let answers = [Answer::Take, Answer::Take, Answer::Decline, Answer::Ignore];
        let offer = one_in(self.rng, 3).then(|| pick(self.rng, &answers));
        // An offer is told from those around it by its header.
        let header_len = pick(self.rng, &[5, 300, 0, 0][..if offer.is_some() { 2 } else { 4 }]);
        Operation::Send { header_len, len: self.message_len(), offer }
    }

    fn message_len(&mut self) -> usize {
        pick(self.rng, &[0, 8, 8, 230, 257, 900, self.program.longest_message])
    }

    fn tagged(&mut self, _: usize) -> Operation {
        let (class, sync) = (self.rng.u64(..4), one_in(self.rng, 5));
        Operation::Tagged { class, len: self.message_len(), sync }
    }

    fn receive(&mut self) -> Action {
        if one_in(self.rng, 8) {
            return Action::CancelReceive(self.rng.usize(..8));
        }
        let worker = self.program.endpoints[self.ep()].to;
        let filter = Filter { class: self.rng.u64(..4), mask: pick(self.rng, &[0, 1, 2, 0xff]) };
        let room =
            if one_in(self.rng, 6) { self.message_len() } else { self.program.longest_message };
        let ways =
            [Taking::Started, Taking::Started, Taking::Started, Taking::Claim, Taking::Blocking];
        Action::Receive { worker, filter, room, how: pick(self.rng, &ways) }
    }

    fn flush(&mut self) -> Action {
        let mode = match self.rng.u8(..24) {
            0 => FlushMode::Cancel,
            1..7 => FlushMode::Local,
            _ => FlushMode::Remote,
        };
        Action::Flush { scope: self.scope(), mode, form: self.form() }
    }

    fn port(&mut self) -> (usize, usize) {
        (self.rng.usize(..self.program.ranks), self.rng.usize(..self.program.lanes.len()))
    }

    fn delay(&mut self) -> Action {
        let (rank, lane) = self.port();
        match self.rng.u8(..6) {
            0 => Action::Stall(rank),
            1 => Action::Hold { rank, lane, what: Hold::Everything },
            2 => Action::Hold { rank, lane, what: Hold::Completions },
            3 => Action::Withdraw { rank, lane },
            _ => Action::Relent,
        }
    }

    fn upset(&mut self) -> Action {
        let (ep, (rank, lane)) = (self.ep(), self.port());
        match self.rng.u8(..if self.harsh { 13 } else { 8 }) {
            0 | 1 => Action::Close { ep, mode: CloseMode::Flush, ending: ending(self.rng) },
            2 => Action::Close { ep, mode: CloseMode::Force, ending: ending(self.rng) },
            3 => Action::DropEndpoint(ep),
            4 | 5 => Action::Unregister(self.region(ep)),
            6 => Action::Close { ep, mode: CloseMode::Leave, ending: ending(self.rng) },
            7..=9 => Action::DropWorker(self.rng.usize(..self.program.workers.len())),
            10 => Action::Crash(rank),
            11 => Action::Evict { worker: self.program.endpoints[ep].to, nth: self.rng.usize(..4) },
            _ => Action::Break { rank, lane },
        }
    }
}
