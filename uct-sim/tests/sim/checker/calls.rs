//! Posts a program's operations, and judges whether each was rightly accepted or refused.

use ucp_core::{AtomicOp, Error, ErrorKind, Order, Request, Result, Rights, Signal};

use super::{
    forms::{Call, Called},
    history::Effect,
    layout::{self, OpId, POISON, REGION_LEN, Set},
    letters::{Letter, tag_of},
    observer::{Memory, Observer, Purpose},
    pending::{End, Pending},
    program::{Answer, Ending, Form, Operation},
    runner::Runner,
    words::{Kind, Rmw, Span},
};

impl Rmw {
    fn typed<T>(self, cast: fn(u64) -> T) -> AtomicOp<T> {
        let operand = cast(self.operand);
        match self.kind {
            Kind::Add => AtomicOp::Add(operand),
            Kind::And => AtomicOp::And(operand),
            Kind::Or => AtomicOp::Or(operand),
            Kind::Xor => AtomicOp::Xor(operand),
            Kind::Swap => AtomicOp::Swap(operand),
            Kind::CompareSwap { expected } => {
                AtomicOp::CompareSwap { expected: cast(expected), new: operand }
            }
        }
    }

    fn offset(self, word: usize) -> usize {
        layout::word_offset(word) + if self.span == Span::High { 4 } else { 0 }
    }
}

impl Operation {
    /// The regions that it touches, each with the right that it needs.
    fn needs(&self) -> Vec<(usize, Rights)> {
        match *self {
            Self::Put { region, flag, .. } => {
                let flag = flag.map(|flag| {
                    (flag.region, if flag.adds { Rights::ATOMIC } else { Rights::WRITE })
                });
                [(region, Rights::WRITE)].into_iter().chain(flag).collect()
            }
            Self::Get { region, .. } => vec![(region, Rights::READ)],
            Self::Atomic { region, .. } => vec![(region, Rights::ATOMIC)],
            _ => Vec::new(),
        }
    }

    /// What its receiver does with it, if it is an offer.
    fn offer(&self, rendezvous_from: usize) -> Option<Answer> {
        match *self {
            Self::Send { offer, .. } => offer,
            Self::Tagged { len, sync, .. } => {
                (sync || len >= rendezvous_from).then_some(Answer::Take)
            }
            _ => None,
        }
    }
}

impl Runner<'_> {
    pub(super) fn post(&mut self, ep: usize, operation: &Operation, form: Form, askew: bool) {
        let Some(endpoint) = self.endpoint(ep) else { return };
        let reader =
            self.program.pair_of(ep).filter(|_| matches!(operation, Operation::Bytes { .. }));
        if reader.is_some_and(|it| self.observer.lock().inflows[it].finish.is_some()) {
            return;
        }
        let is_offer = operation.offer(self.program.rendezvous_from).is_some();
        let (deadline, may_pass) = match is_offer {
            true => (self.deadline_for_a_match(), true),
            false => self.deadline(form == Form::Blocking { hasty: true }),
        };
        let may_pass = may_pass && matches!(form, Form::Blocking { .. });
        let had_failed = self.observer.lock().peerings[ep].error.is_some();
        let (op, ops) = self.record(ep, operation, may_pass);
        if let Form::Typed(shape) = form {
            self.observer.lock().shapes.insert(op, shape);
        }
        // No flush waits for an offer.
        let covered = if is_offer { 0 } else { ops };
        let mut call = Call { endpoint: &endpoint, form, deadline, buffer: Vec::new() };
        let (purpose, called) = self.call(&mut call, ep, op, operation, askew);

        let wrong = self.mistakes(ep, operation, askew);
        let mut observer = self.observer.lock();
        let Some(error) = called.as_ref().err().and_then(End::error) else {
            observer.expect(!had_failed, || format!("failed endpoint {ep} accepted {op}"));
            observer.expect(wrong.is_empty(), || format!("{op} was accepted, and is {wrong:?}"));
            observer.peerings[ep].posted |= covered;
            observer.accepted |= ops;
            observer.copied |= if form == Form::Try { ops } else { 0 };
            return match called {
                Err(end) => end.report(&purpose, &mut observer),
                Ok(pending) => {
                    if let Pending::Raw(_) | Pending::Ticket(_) | Pending::Hooked(_) = pending {
                        observer.lent.insert(op, (purpose.clone(), call.buffer));
                    }
                    drop(observer);
                    self.keep(purpose, self.program.endpoints[ep].from, pending, form.ending());
                }
            };
        };

        // A call during which the endpoint fails may have done a part. No other error may have.
        let still_runs = error.to_string().contains("still runs");
        if error.endpoint().is_some() {
            observer.endpoint_failed(ep, &error);
        } else {
            let excused = wrong.contains(&error.kind())
                || self.excuses(&observer, ep, operation, &error, may_pass);
            observer.expect(excused, || format!("{op} was refused for no reason: {error:?}"));
            observer.peerings[ep].posted |= if still_runs { covered } else { 0 };
        }
        if had_failed || (error.endpoint().is_none() && !still_runs) {
            observer.history.refuse(ops);
            observer.letters.sent.remove(&op);
            reader.inspect(|&reader| observer.inflows[reader].refuse(op));
        }
        if let Err(End::Buffer(_, buffer)) = called {
            observer.came_back(&purpose, buffer, false);
        }
    }

    /// Enters an operation in the history, and returns its id and those of it and its signal.
    fn record(&self, ep: usize, operation: &Operation, may_time_out: bool) -> (OpId, Set) {
        let Observer { history, peerings, letters, inflows, streamed, .. } =
            &mut *self.observer.lock();
        let peering = &mut peerings[ep];
        peering.provoked.extend(may_time_out.then_some(ErrorKind::TimedOut));
        peering.may_abort |= may_time_out;
        operation.needs().iter().for_each(|need| peering.regions |= 1 << need.0);
        let in_order = self.program.endpoints[ep].order == Order::Program;
        // Fences order no tagged message, and no stream.
        let ordered = !(letters.those(|it| it.class.is_some()) | *streamed);
        let fenced = match operation {
            Operation::Tagged { .. } | Operation::Bytes { .. } => 0,
            _ => ordered & if in_order { peering.posted } else { peering.fenced },
        };
        let effect = match operation.clone() {
            Operation::Put { region, cells, .. } if !cells.is_empty() => {
                Effect::Write { region, cells }
            }
            Operation::Get { region, cells } => Effect::Read { region, cells },
            Operation::Atomic { region, word, rmw, .. } => Effect::Atomic { region, word, rmw },
            _ => Effect::None,
        };
        let op = history.post(effect, fenced);
        let (mut ops, to, offer) =
            (1 << op, peering.plan.to, operation.offer(self.program.rendezvous_from));
        let letter = |class, header_len, len| Letter {
            ep,
            to,
            class,
            header_len,
            len,
            offer,
            response: None,
        };
        match *operation {
            Operation::Put { flag: Some(flag), .. } => {
                let effect = Effect::Write { region: flag.region, cells: flag.cell..flag.cell + 1 };
                ops |= 1 << history.post(effect, ordered & peering.posted | 1 << op);
            }
            Operation::Send { header_len, len, .. } => {
                _ = letters.sent.insert(op, letter(None, header_len, len))
            }
            Operation::Tagged { class, len, .. } => {
                _ = letters.sent.insert(op, letter(Some(class), 0, len))
            }
            Operation::Call { header_len, len, response } => {
                _ = letters.sent.insert(op, Letter { response, ..letter(None, header_len, len) })
            }
            Operation::Bytes { len, is_last } => {
                let inflow = &mut inflows[self.program.pair_of(ep).unwrap()];
                // A write of nothing waits for nothing, so its end says nothing of those before it.
                inflow.writes.extend((len > 0 || is_last).then_some((op, len)));
                inflow.finish = is_last.then_some(op);
                *streamed |= ops;
            }
            _ => {}
        }
        peering.tried |= ops;
        if peering.is_mourned {
            layout::members(peering.served.into()).for_each(|region| history.ban(region, ops));
        }
        (op, ops)
    }

    fn call(
        &self,
        call: &mut Call<'_>,
        ep: usize,
        op: OpId,
        operation: &Operation,
        askew: bool,
    ) -> (Purpose, Called) {
        let keys = &self.keys[self.program.workers[self.program.endpoints[ep].from]];
        let overrun = if askew { REGION_LEN + 1 } else { 0 };
        match *operation {
            Operation::Put { region, ref cells, flag } => {
                let signal = flag.map(|flag| {
                    let bytes = layout::bytes_of(&(flag.cell..flag.cell + 1));
                    let value = layout::pattern(op + 1, bytes.clone()).try_into().unwrap();
                    let signal = if flag.adds { Signal::add } else { Signal::set };
                    signal(u64::from_ne_bytes(value), &keys[flag.region], bytes.start)
                });
                let bytes = layout::bytes_of(cells);
                call.buffer = layout::pattern(op, bytes.clone());
                (Purpose::Write { ep, op }, call.put(&keys[region], bytes.start + overrun, signal))
            }
            Operation::Get { region, ref cells } => {
                let bytes = layout::bytes_of(cells);
                call.buffer = vec![POISON; bytes.len()];
                // A get of nothing waits for nothing, so its end says nothing of those before it.
                let purpose = if bytes.is_empty() {
                    Purpose::Write { ep, op }
                } else {
                    Purpose::Get { ep, op }
                };
                (purpose, call.get(&keys[region], bytes.start + overrun))
            }
            Operation::Atomic { region, word, rmw, fetch } => {
                let place = (&keys[region], rmw.offset(word) - usize::from(askew));
                let called = match rmw.span {
                    Span::Whole => {
                        call.atomic((rmw.typed(|value| value), fetch), place, Pending::Wide)
                    }
                    _ => call.atomic(
                        (rmw.typed(|value| value as u32), fetch),
                        place,
                        Pending::Narrow,
                    ),
                };
                (if fetch { Purpose::Fetch { ep, op } } else { Purpose::Write { ep, op } }, called)
            }
            Operation::Send { header_len, len, offer } => {
                call.buffer = layout::pattern(op, 1..1 + len);
                let header = layout::pattern(op, 0..header_len);
                (Purpose::Write { ep, op }, call.send(ep as u16, &header, offer.is_some()))
            }
            Operation::Tagged { class, len, sync } => {
                call.buffer = layout::pattern(op, 1..1 + len);
                (Purpose::Write { ep, op }, call.tagged(tag_of(op, class), sync))
            }
            Operation::Bytes { len, is_last } => {
                call.buffer = layout::pattern(op, 1..1 + len);
                (Purpose::Write { ep, op }, call.bytes(is_last))
            }
            Operation::Call { header_len, len, .. } => {
                let (header, data) =
                    (layout::pattern(op, 0..header_len), layout::pattern(op, 1..1 + len));
                let started = call.endpoint.start_call(ep as u16, &header, data);
                (
                    Purpose::Call { ep, op },
                    started.map(Pending::Call).map_err(|it| End::Response(Err(it))),
                )
            }
        }
    }

    /// What is wrong with a call, so that it must be refused for one of these reasons.
    fn mistakes(&self, ep: usize, operation: &Operation, askew: bool) -> Vec<ErrorKind> {
        let peer = self.program.workers[self.program.endpoints[ep].to];
        let mut mistakes = Vec::new();
        for (region, right) in operation.needs() {
            let plan = &self.program.regions[region];
            let slip = match operation {
                Operation::Atomic { .. } => ErrorKind::Misaligned,
                _ => ErrorKind::OutOfBounds,
            };
            mistakes.extend((plan.rank != peer).then_some(ErrorKind::InvalidInput));
            mistakes.extend((!plan.rights.contains(right)).then_some(ErrorKind::PermissionDenied));
            mistakes.extend(askew.then_some(slip));
        }
        mistakes
    }

    /// Whether a right call may be refused with this error, on an endpoint that goes on.
    fn excuses(
        &self,
        observer: &Observer,
        ep: usize,
        operation: &Operation,
        error: &Error,
        may_pass: bool,
    ) -> bool {
        let (needs, lost_a_lane) = (operation.needs(), observer.may_be_cut(ep));
        let on_device = |&(region, right): &(usize, Rights)| {
            right == Rights::ATOMIC && self.has_device_atomics[region]
        };
        match error.kind() {
            ErrorKind::TimedOut => may_pass,
            ErrorKind::Revoked => needs.iter().any(|need| observer.is_retired(need.0)),
            ErrorKind::Unsupported => {
                let mut offers = self.program.lanes.iter().map(|lane| lane.capabilities());
                !offers.any(|offers| offers.max_message > 0 && !offers.loopback)
            }
            ErrorKind::Unreachable if self.program.loses_keys && needs.iter().any(on_device) => {
                true
            }
            ErrorKind::Unreachable | ErrorKind::PeerLost | ErrorKind::PeerClosed => lost_a_lane,
            _ => false,
        }
    }

    pub(super) fn flush_started(
        &mut self,
        purpose: Purpose,
        worker: usize,
        started: Result<Request>,
        ending: Ending,
    ) {
        match started {
            Ok(request) => self.keep(purpose, worker, Pending::Plain(request), ending),
            Err(error) => self.observer.lock().ended(&purpose, Err(error), None),
        }
    }

    fn keep(&mut self, purpose: Purpose, worker: usize, pending: Pending, ending: Ending) {
        match (ending, &self.workers[worker]) {
            (Ending::Dropped, _) => {}
            (Ending::Callback, Some(handle)) => {
                let observer = self.observer.clone();
                let number = observer.lock().callbacks.len();
                observer.lock().callbacks.push(Some((worker, purpose.clone())));
                pending.on_complete(handle, move |end| {
                    let mut observer = observer.lock();
                    observer.callbacks[number] = None;
                    end.report(&purpose, &mut observer);
                });
            }
            _ => self.pending.push((purpose, worker, pending)),
        }
    }

    pub(super) fn owner_atomic(&self, region: usize, word: usize, rmw: Rmw) {
        let mut observer = self.observer.lock();
        let Memory::Registered(live) = &observer.memories[region] else { return };
        let result = match rmw.span {
            Span::Whole => live.fetch(rmw.offset(word), rmw.typed(|value| value)),
            _ => live.fetch(rmw.offset(word), rmw.typed(|value| value as u32)).map(u64::from),
        };
        let right = result.is_err() == self.has_device_atomics[region];
        observer.expect(right, || format!("the owner's atomic on region {region} gave {result:?}"));
        if let Ok(old) = result {
            let op = observer.history.post(Effect::Atomic { region, word, rmw }, 0);
            observer.history.fetched(op, old);
        }
    }
}
