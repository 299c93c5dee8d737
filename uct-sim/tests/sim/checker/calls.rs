//! Makes each form of each call, and judges whether it was rightly accepted or refused.
#![expect(unsafe_code, reason = "the raw calls are under test too")]

use std::time::Duration;

use ucp_core::{
    AtomicOp, Endpoint, Error, ErrorKind, Order, RemoteKey, Request, Result, Rights, Signal,
    Transfer, TransferError, Word, Worker,
    raw::{self, Completion, Delivery, Ticket},
};

use super::{
    datatypes::{self, Slot},
    history::Effect,
    layout::{self, OpId, POISON, REGION_LEN, Set},
    letters::{Letter, tag_of},
    observer::{Memory, Observer, Purpose},
    program::{Answer, Ending, Form, Operation, Shape},
    runner::Runner,
    words::{Kind, Rmw, Span},
};

/// A request of any type.
pub(super) enum Pending {
    Plain(Request),
    /// Its memory is with the observer.
    Raw(Request),
    Narrow(Request<u32>),
    Wide(Request<u64>),
    Transfer(Transfer),
    /// As `Raw`. It only ever gets a hook.
    Ticket(Ticket),
    /// As `Raw`, with the hook that it began with. It is only ever tested.
    Hooked(Slot),
    /// It is only ever tested.
    Call(ucp_core::Call),
}

impl Pending {
    pub(super) fn has_ended(&mut self) -> bool {
        match self {
            Self::Plain(request) | Self::Raw(request) => request.test().is_some(),
            Self::Narrow(request) => request.test().is_some(),
            Self::Wide(request) => request.test().is_some(),
            Self::Transfer(transfer) => transfer.has_ended(),
            Self::Call(call) => call.has_ended(),
            Self::Hooked(slot) => slot.lock().is_some(),
            Self::Ticket(_) => unreachable!(),
        }
    }

    /// Tells the observer how it has ended.
    pub(super) fn report(self, purpose: &Purpose, observer: &mut Observer) {
        let end = match self {
            Self::Plain(mut request) => End::Value(request.test().unwrap().map(|()| 0)),
            Self::Raw(mut request) => End::Raw(request.test().unwrap()),
            Self::Narrow(mut request) => End::Value(request.test().unwrap().map(u64::from)),
            Self::Wide(mut request) => End::Value(request.test().unwrap()),
            Self::Transfer(transfer) => End::from(transfer.wait(Duration::ZERO)),
            Self::Hooked(slot) => slot.lock().take().unwrap().into(),
            Self::Call(mut call) => End::Response(call.wait(Duration::ZERO)),
            Self::Ticket(_) => unreachable!(),
        };
        end.report(purpose, observer);
    }

    fn on_complete(self, worker: &Worker, then: impl FnOnce(End) + Send + 'static) {
        match self {
            Self::Plain(request) => {
                request.on_complete(worker, |r| then(End::Value(r.map(|()| 0))))
            }
            Self::Raw(request) => request.on_complete(worker, |r| then(End::Raw(r))),
            Self::Narrow(request) => {
                request.on_complete(worker, |r| then(End::Value(r.map(u64::from))))
            }
            Self::Wide(request) => request.on_complete(worker, |r| then(End::Value(r))),
            Self::Transfer(transfer) => transfer.on_complete(worker, |r| then(r.into())),
            Self::Ticket(ticket) => {
                datatypes::hook(worker, &ticket, Box::new(|it| then(it.into())));
            }
            Self::Call(_) | Self::Hooked(_) => unreachable!(),
        }
    }
}

/// How a call or a request ended.
enum End {
    Value(Result<u64>),
    Raw(Result<()>),
    Buffer(Result<()>, Vec<u8>),
    Response(Result<Vec<u8>>),
}

impl From<Result<ucp_core::Buffer, TransferError>> for End {
    fn from(result: Result<ucp_core::Buffer, TransferError>) -> Self {
        match result {
            Ok(buffer) => Self::Buffer(Ok(()), buffer.into_vec()),
            Err(failed) => {
                Self::Buffer(Err(failed.error().clone()), failed.into_buffer().unwrap().into_vec())
            }
        }
    }
}

impl From<raw::Outcome> for End {
    fn from(outcome: raw::Outcome) -> Self {
        Self::Raw(outcome.error.map_or(Ok(()), Err))
    }
}

impl End {
    fn error(&self) -> Option<Error> {
        match self {
            Self::Value(result) => result.clone().err(),
            Self::Response(result) => result.clone().err(),
            Self::Raw(result) | Self::Buffer(result, _) => result.clone().err(),
        }
    }

    fn report(self, purpose: &Purpose, observer: &mut Observer) {
        match self {
            Self::Value(result) => observer.ended(purpose, result, None),
            Self::Response(result) => {
                let &Purpose::Call { ep, op } = purpose else { unreachable!() };
                observer.call_ended(ep, op, result);
            }
            Self::Buffer(result, buffer) => {
                observer.ended(purpose, result.map(|()| 0), Some(buffer))
            }
            Self::Raw(result) => match purpose.op().and_then(|op| observer.lent.remove(&op)) {
                Some((_, buffer)) => observer.ended(purpose, result.map(|()| 0), Some(buffer)),
                // A flush has taken the memory back, and judged the bytes.
                None => observer.ended(&purpose.as_write(), result.map(|()| 0), None),
            },
        }
    }
}

impl Purpose {
    fn as_write(&self) -> Self {
        match *self {
            Self::Get { ep, op } | Self::Fetch { ep, op } => Self::Write { ep, op },
            _ => self.clone(),
        }
    }
}

/// What a call gave.
type Called = std::result::Result<Pending, End>;

impl Form {
    pub(super) fn ending(self) -> Ending {
        match self {
            Self::Owned(ending) | Self::Raw(ending) => ending,
            Self::Try | Self::Blocking { .. } | Self::Now(_) => Ending::Tested,
            Self::Typed(_) => Ending::Callback,
        }
    }
}

/// What all forms of a call have in common. `buffer` is left here only by a raw call.
struct Call<'a> {
    endpoint: &'a Endpoint,
    form: Form,
    deadline: Duration,
    buffer: Vec<u8>,
}

impl Call<'_> {
    fn returned(&mut self, result: Result<(), impl Into<Error>>) -> Called {
        Err(End::Buffer(result.map_err(Into::into), std::mem::take(&mut self.buffer)))
    }

    fn owned(&mut self, start: impl FnOnce(Vec<u8>) -> Result<Transfer, TransferError>) -> Called {
        start(std::mem::take(&mut self.buffer))
            .map(Pending::Transfer)
            .map_err(|failed| Err(failed).into())
    }

    /// `start` gets memory that the observer keeps until the request or a later flush has ended, or
    /// the worker is gone.
    fn raw(&mut self, start: impl FnOnce(*mut u8, usize) -> Result<Request>) -> Called {
        match start(self.buffer.as_mut_ptr(), self.buffer.len()) {
            Ok(request) => Ok(Pending::Raw(request)),
            Err(error) => self.returned(Err(error)),
        }
    }

    /// The same with a datatype. `start` also gets the endpoint's raw calls.
    fn typed(
        &mut self,
        shape: Shape,
        is_source: bool,
        start: impl FnOnce(raw::Endpoint<'_>, raw::Memory) -> raw::Posted,
    ) -> Called {
        shape.scatter(&mut self.buffer);
        // SAFETY: see `raw`.
        match start(self.endpoint.raw(), unsafe { shape.memory(&mut self.buffer, is_source) }) {
            Ok(Some(ticket)) => Ok(Pending::Ticket(ticket)),
            ended => self.returned(ended.map(drop)),
        }
    }

    /// For [`Form::Now`]: has `write` try the operation, which is then complete here.
    fn now(
        &mut self,
        write: impl FnOnce(raw::Endpoint<'_>, *const u8, usize) -> bool,
    ) -> Option<Called> {
        let is_written = matches!(self.form, Form::Now(_))
            && write(self.endpoint.raw(), self.buffer.as_ptr(), self.buffer.len());
        is_written.then(|| self.returned(Result::<()>::Ok(())))
    }

    /// The same for one with a reply. Its memory is as for `raw`.
    fn now_with_reply(
        &mut self,
        start: impl FnOnce(raw::Endpoint<'_>, &mut [u8], Completion) -> Option<Ticket>,
    ) -> Option<Called> {
        let (Form::Now(telling), slot) = (self.form, Slot::default()) else { return None };
        let start = |completion| start(self.endpoint.raw(), &mut self.buffer, completion);
        datatypes::start_hooked((telling, &slot), start).map(|_| Ok(Pending::Hooked(slot)))
    }

    fn bytes(&mut self, is_last: bool) -> Called {
        let ep = self.endpoint;
        match self.form {
            _ if is_last => {
                ep.finish_stream().map(Pending::Plain).map_err(|it| End::Value(Err(it)))
            }
            Form::Blocking { .. } => self.returned(ep.write_stream(&self.buffer, self.deadline)),
            Form::Typed(shape) => {
                self.typed(shape, true, |ep, data| ep.write_stream(data, Delivery::Eager))
            }
            _ => self.owned(|data| ep.start_write_stream(data)),
        }
    }

    fn put(&mut self, key: &RemoteKey, at: usize, signal: Option<Signal<'_>>) -> Called {
        // SAFETY: here and in the other calls of `now`, the bytes are the buffer's.
        let put = |ep: raw::Endpoint<'_>, data, len| unsafe {
            signal.is_none() && ep.put_now(data, len, key, at)
        };
        if let Some(called) = self.now(put) {
            return called;
        }
        let (ep, data, deadline) = (self.endpoint, &self.buffer[..], self.deadline);
        match (self.form, signal) {
            (Form::Typed(shape), _) => self.typed(shape, true, |ep, data| ep.put(data, key, at)),
            (Form::Try, None) => self.returned(ep.try_put(data, key, at)),
            (Form::Try, Some(signal)) => self.returned(ep.try_put_signal(data, key, at, signal)),
            (Form::Blocking { .. }, None) => self.returned(ep.put(data, key, at, deadline)),
            (Form::Blocking { .. }, Some(signal)) => {
                self.returned(ep.put_signal(data, key, at, signal, deadline))
            }
            (Form::Owned(_), None) => self.owned(|data| ep.start_put(data, key, at)),
            (Form::Owned(_), Some(signal)) => {
                self.owned(|data| ep.start_put_signal(data, key, at, signal))
            }
            // SAFETY: see `raw`.
            (Form::Raw(_) | Form::Now(_), signal) => self.raw(|data, len| unsafe {
                match signal {
                    None => ep.put_raw(data, len, key, at),
                    Some(signal) => ep.put_signal_raw(data, len, key, at, signal),
                }
            }),
        }
    }

    fn get(&mut self, key: &RemoteKey, at: usize) -> Called {
        let ep = self.endpoint;
        match self.form {
            Form::Blocking { .. } => {
                let result = ep.get(&mut self.buffer, key, at, self.deadline);
                self.returned(result)
            }
            Form::Typed(shape) => self.typed(shape, false, |ep, into| ep.get(into, key, at)),
            Form::Try | Form::Owned(_) => self.owned(|into| ep.start_get(into, key, at)),
            // SAFETY: see `raw`.
            Form::Raw(_) | Form::Now(_) => unsafe {
                self.now_with_reply(|ep, into, hook| {
                    ep.get_now(into.as_mut_ptr(), into.len(), key, at, hook)
                })
                .unwrap_or_else(|| self.raw(|into, len| ep.get_raw(into, len, key, at)))
            },
        }
    }

    fn tagged(&mut self, tag: u64, sync: bool) -> Called {
        // SAFETY: see `put`.
        let send = |ep: raw::Endpoint<'_>, data, len| unsafe {
            !sync && ep.send_tagged_now(tag, data, len)
        };
        if let Some(called) = self.now(send) {
            return called;
        }
        let (ep, data, deadline) = (self.endpoint, &self.buffer[..], self.deadline);
        match (self.form, sync) {
            (Form::Typed(shape), _) => {
                let delivery = if sync { Delivery::Offer } else { Delivery::Auto };
                self.typed(shape, true, |ep, data| ep.send_tagged(tag, data, delivery))
            }
            (Form::Blocking { .. }, false) => self.returned(ep.send_tagged(tag, data, deadline)),
            (Form::Blocking { .. }, true) => {
                self.returned(ep.send_tagged_sync(tag, data, deadline))
            }
            (_, false) => self.owned(|data| ep.start_send_tagged(tag, data)),
            (_, true) => self.owned(|data| ep.start_send_tagged_sync(tag, data)),
        }
    }

    fn send(&mut self, id: u16, header: &[u8], is_offer: bool) -> Called {
        let ep = self.endpoint;
        match self.form {
            Form::Typed(shape) => {
                let delivery = if is_offer { Delivery::Offer } else { Delivery::Eager };
                self.typed(shape, true, |ep, data| ep.send(id, header, data, delivery, true))
            }
            _ if is_offer => self.owned(|data| ep.start_offer(id, header, data)),
            Form::Try => self.returned(ep.try_send(id, header, &self.buffer)),
            Form::Blocking { .. } => {
                self.returned(ep.send(id, header, &self.buffer, self.deadline))
            }
            Form::Owned(_) => self.owned(|data| ep.start_send(id, header, data)),
            // SAFETY: see `raw`.
            Form::Raw(_) | Form::Now(_) => unsafe {
                self.now(|ep, data, len| ep.send_now(id, header, data, len, true))
                    .unwrap_or_else(|| self.raw(|data, len| ep.send_raw(id, header, data, len)))
            },
        }
    }

    fn atomic<T: Word + Into<u64>>(
        &mut self,
        (op, fetch): (AtomicOp<T>, bool),
        (key, at): (&RemoteKey, usize),
        pending: fn(Request<T>) -> Pending,
    ) -> Called {
        let (ep, refused) = (self.endpoint, |error| End::Value(Err(error)));
        match (self.form, fetch) {
            (Form::Try, false) => self.returned(ep.try_atomic(op, key, at)),
            (Form::Blocking { .. }, false) => self.returned(ep.atomic(op, key, at, self.deadline)),
            (_, false) => self.now(|ep, _, _| ep.atomic_now(op, key, at)).unwrap_or_else(|| {
                ep.start_atomic(op, key, at).map(Pending::Plain).map_err(refused)
            }),
            (Form::Blocking { .. }, true) => {
                Err(End::Value(ep.fetch(op, key, at, self.deadline).map(T::into)))
            }
            (Form::Raw(_) | Form::Now(_), true) => {
                self.buffer = vec![POISON; size_of::<T>()];
                // SAFETY: see `raw`.
                unsafe {
                    self.now_with_reply(|ep, old, hook| {
                        ep.fetch_now(op, old.as_mut_ptr().cast(), key, at, hook)
                    })
                    .unwrap_or_else(|| self.raw(|old, _| ep.fetch_raw(op, old.cast(), key, at)))
                }
            }
            (_, true) => ep.start_fetch(op, key, at).map(pending).map_err(refused),
        }
    }
}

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
