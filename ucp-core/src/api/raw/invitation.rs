//! Endpoints that are made before their connection, for a connection manager such as a listener.
//!
//! The server expects the client's worker and gets a ticket. It sends that, with its own address, by
//! any means. The client dials with both, and the two endpoints are then a pair on one connection.

use std::{fmt, sync::Arc};

use uct_core::ConnId;

use super::Worker;
use crate::{
    api::Endpoint,
    endpoint::Order,
    engine::{Dial, Engine},
    error::{Error, Result},
    ids::EndpointId,
    runtime::{Shared, Sleeping},
};

/// The means to connect, or fail, an endpoint that waits. It isn't a handle to the endpoint.
///
/// Its calls run none of the program's code, not even a packer, so any thread may make them.
pub struct Invitation {
    worker: Arc<Shared>,
    endpoint: (ConnId, EndpointId),
    ticket: u64,
}

impl Worker<'_> {
    /// The client's side: an endpoint whose operations wait until its invitation has
    /// [dialled](Invitation::dial).
    pub fn connect_later(self, order: Order) -> Result<(Endpoint, Invitation)> {
        self.invite(Dial::Later, 0, order)
    }

    /// The server's side: an endpoint whose operations wait until the worker with this address has
    /// dialled with the invitation's [ticket](Invitation::ticket).
    pub fn expect(self, address: &[u8], order: Order) -> Result<(Endpoint, Invitation)> {
        let ticket = u64::from_ne_bytes(uct_core::os::random()?);
        self.invite(Dial::Expect(address, ticket), ticket, order)
    }

    /// An endpoint to this worker that isn't its own partner: the first that is made this way pairs with
    /// the second, the third with the fourth, and so on.
    pub fn connect_crossed(self, order: Order) -> Result<Endpoint> {
        self.invite(Dial::Crossed, 0, order).map(|(endpoint, _)| endpoint)
    }

    fn invite(self, dial: Dial<'_>, ticket: u64, order: Order) -> Result<(Endpoint, Invitation)> {
        let worker = self.0.shared();
        let handle = worker.enter()?.connect(dial, order)?;
        let invitation =
            Invitation { worker: worker.clone(), endpoint: (handle.conn, handle.id), ticket };
        Ok((Endpoint::new(worker, handle), invitation))
    }
}

impl Invitation {
    /// The random number that the client must dial with. It works once.
    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    /// Connects the client's endpoint to the server's worker.
    pub fn dial(&self, address: &[u8], ticket: u64) -> Result<()> {
        self.in_background(|engine| engine.dial(self.endpoint, address, ticket))
    }

    /// Whether the endpoint no longer waits: it has its connection, or has ended.
    pub fn is_linked(&self) -> bool {
        self.worker.peek().map_or(true, |mut engine| engine.is_linked(self.endpoint))
    }

    /// The same, after [serving](Worker::serve) peers as long as they have work, or 64 times. So it is `true` of
    /// a connection that waits for a program that computes.
    pub fn find_link(&self) -> bool {
        for _ in 0..64 {
            if self.is_linked() || self.worker.serve(Sleeping::Wake) == 0 {
                break;
            }
        }
        self.is_linked()
    }

    /// Whether the endpoint has failed or been closed.
    pub fn has_ended(&self) -> bool {
        self.worker.peek().map_or(true, |mut engine| engine.has_ended(self.endpoint))
    }

    /// Fails the endpoint, unless it [is linked](Self::is_linked).
    pub fn fail(&self, error: Error) {
        drop(self.in_background(|engine| {
            engine.fail_unlinked(self.endpoint, error);
            Ok(())
        }));
    }

    fn in_background(&self, act: impl FnOnce(&mut Engine) -> Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        self.worker.enter()?.in_background(|engine| {
            outcome = act(engine);
            1
        });
        outcome
    }
}

impl fmt::Debug for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Invitation").field(&self.endpoint.1).finish()
    }
}
