//! Gives a program what plain ones lack: datatypes, streams, calls, other ways to call and poll, and other kinds of lane.
//! It draws numbers of its own, so the rest of a seed's program doesn't change with it.

use fastrand::Rng;
use ucp_core::Order;

use super::program::{
    Action, Ending, EndpointPlan, Form, MAX_ACTIONS, Making, Operation, Program, Reading, Scope,
    Shape, Taking, Telling, ending, one_in, pick,
};

fn shape(rng: &mut Rng) -> Shape {
    match rng.bool() {
        true => Shape::Pieces(pick(rng, &[1, 2, 3, 9, 40])),
        false => Shape::Packed(pick(rng, &[1, 24, 700, usize::MAX])),
    }
}

impl Program {
    pub(super) fn varied(mut self) -> Self {
        let rng = &mut Rng::with_seed(!self.seed);
        let mut offers = self.lanes.iter().map(|lane| lane.capabilities());
        let has_messages = offers.any(|offers| offers.max_message > 0 && !offers.loopback);
        if has_messages && one_in(rng, 3) {
            self.add_streams(rng);
        }
        if has_messages && rng.bool() {
            self.add_calls(rng);
        }
        if one_in(rng, 3) {
            self.add_datatypes(rng);
        }
        self.lanes = self.lanes.into_iter().map(|lane| lane.orders_gets(rng.bool())).collect();
        let has_lookouts = rng.bool();
        self.lanes = self.lanes.into_iter().map(|lane| lane.lookouts(has_lookouts)).collect();
        self.serves = one_in(rng, 3);
        self.calls_in_callbacks = one_in(rng, 4);
        if one_in(rng, 3) {
            self.call_as_c_does(rng);
        }
        let is_bypassed = rng.bool();
        self.lanes = self.lanes.into_iter().map(|lane| lane.bypassable(is_bypassed)).collect();
        self
    }

    /// The endpoint whose stream is this one's.
    pub(super) fn pair_of(&self, ep: usize) -> Option<usize> {
        let EndpointPlan { from, to, making, .. } = self.endpoints[ep];
        let dialled = |ends| {
            let is_it =
                move |it: &EndpointPlan| it.making == Making::Dialled && (it.from, it.to) == ends;
            (0..self.endpoints.len()).filter(move |&ep| is_it(&self.endpoints[ep]))
        };
        match making {
            Making::Dialled => {
                dialled((to, from)).nth(dialled((from, to)).position(|it| it == ep)?)
            }
            Making::Reply { .. } => None,
            _ => making.partner(),
        }
    }

    /// The worker that an action is one call of, unless that blocks or drops it.
    pub(super) fn caller_of(&self, action: &Action) -> Option<usize> {
        match *action {
            Action::Post { form: Form::Blocking { .. }, .. }
            | Action::Flush { form: Form::Blocking { .. }, .. }
            | Action::Receive { how: Taking::Blocking, .. } => None,
            Action::Post { ep, .. }
            | Action::Read { ep, .. }
            | Action::CancelRead(ep)
            | Action::Close { ep, .. }
            | Action::DropEndpoint(ep)
            | Action::Flush { scope: Scope::Endpoint(ep), .. } => Some(self.endpoints[ep].from),
            Action::Receive { worker, .. }
            | Action::Evict { worker, .. }
            | Action::Flush { scope: Scope::Worker(worker), .. } => Some(worker),
            _ => None,
        }
    }

    pub(super) fn has_streams(&self) -> bool {
        self.actions.iter().any(|action| {
            matches!(
                action,
                Action::Read { .. } | Action::Post { operation: Operation::Bytes { .. }, .. }
            )
        })
    }

    /// Puts an action anywhere, in the place of another if there is no room.
    fn insert(&mut self, action: Action, rng: &mut Rng) {
        if self.actions.len() == MAX_ACTIONS {
            self.actions.remove(rng.usize(..MAX_ACTIONS));
        }
        self.actions.insert(rng.usize(..=self.actions.len()), action);
    }

    fn add_streams(&mut self, rng: &mut Rng) {
        if self.pair_of(0).is_none() {
            let EndpointPlan { from: to, to: from, .. } = self.endpoints[0];
            let (order, making) = (Order::Relaxed, Making::Dialled);
            self.endpoints.push(EndpointPlan { from, to, order, making, handles_offers: false });
        }
        let paired = (0..self.endpoints.len()).filter_map(|ep| Some((ep, self.pair_of(ep)?)));
        let paired: Vec<_> = paired.collect();
        let favourite = pick(rng, &paired);
        for _ in 0..rng.usize(2..16) {
            let (ep, reader) = if one_in(rng, 3) { pick(rng, &paired) } else { favourite };
            let len = pick(rng, &[1, 8, 230, 257, 900, self.longest_message]);
            let action = match rng.u8(..16) {
                0 => Action::CancelRead(reader),
                1..5 => Action::Read { ep: reader, room: len, how: Reading::Owned },
                5..8 => {
                    let how = Reading::Typed { shape: shape(rng), unit: pick(rng, &[1, 8, len]) };
                    Action::Read { ep: reader, room: len, how }
                }
                kind => {
                    let (len, is_last) =
                        if one_in(rng, 6) { (0, rng.bool()) } else { (len, false) };
                    let form = match kind {
                        8 if !is_last => Form::Blocking { hasty: rng.bool() },
                        _ => Form::Owned(ending(rng)),
                    };
                    Action::Post {
                        ep,
                        operation: Operation::Bytes { len, is_last },
                        form,
                        askew: false,
                    }
                }
            };
            self.insert(action, rng);
        }
    }

    /// Only on endpoints with a known way back, since that is what a response takes.
    fn add_calls(&mut self, rng: &mut Rng) {
        let has_way_back = |&ep: &usize| {
            self.endpoints.iter().any(|it| it.making.partner() == Some(ep))
                || self.endpoints[ep].making.partner().is_some()
        };
        let callers: Vec<_> = (0..self.endpoints.len()).filter(has_way_back).collect();
        for _ in 0..rng.usize(1..8) {
            let Some(&ep) = rng.choice(&callers) else { return };
            let [len, response] = [(); 2].map(|()| pick(rng, &[0, 8, 257, self.longest_message]));
            let response = Some(response).filter(|_| !one_in(rng, 5));
            let operation = Operation::Call { header_len: pick(rng, &[0, 5, 300]), len, response };
            let form = Form::Owned(Ending::Tested);
            self.insert(Action::Post { ep, operation, form, askew: false }, rng);
        }
    }

    fn call_as_c_does(&mut self, rng: &mut Rng) {
        for action in &mut self.actions {
            let telling = pick(rng, &[Telling::InOrder, Telling::AtOnce]);
            match action {
                Action::Post {
                    operation: Operation::Bytes { .. } | Operation::Call { .. },
                    ..
                } => {}
                _ if one_in(rng, 4) => {}
                Action::Post { form, .. } => *form = Form::Now(telling),
                Action::Receive { how, .. } => *how = Taking::Now(telling),
                _ => {}
            }
        }
    }

    fn add_datatypes(&mut self, rng: &mut Rng) {
        for action in &mut self.actions {
            match action {
                _ if one_in(rng, 3) => {}
                Action::Post {
                    operation:
                        Operation::Put { flag: None, .. }
                        | Operation::Get { .. }
                        | Operation::Send { .. }
                        | Operation::Tagged { .. }
                        | Operation::Bytes { is_last: false, .. },
                    form,
                    ..
                } => *form = Form::Typed(shape(rng)),
                Action::Receive { how, .. } => *how = Taking::Typed(shape(rng)),
                _ => {}
            }
        }
    }
}
