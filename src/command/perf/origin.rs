//! The side that measures: its endpoint to the target, and its requests.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use rucx::{Endpoint, Error, ErrorKind, LaneStatus, RemoteKey, Worker};

use super::{
    PATIENCE, Result, Stop,
    options::Memory,
    protocol::{ANSWER, Pattern, REQUEST, Request},
    target::Target,
};

pub(super) struct Origin {
    pub(super) worker: Worker,
    pub(super) endpoint: Endpoint,
    answer: Arc<Mutex<Option<Result<Vec<u8>>>>>,
    lost: Arc<OnceLock<Error>>,
    /// A target on this very worker, which runs while the origin waits.
    pub(super) local: Option<Target>,
}

impl Origin {
    pub(super) fn connect(worker: &Worker, address: &[u8], local: Option<Target>) -> Result<Self> {
        let answer = Arc::new(Mutex::new(None));
        let slot = answer.clone();
        worker.on_message(ANSWER, move |message| {
            let data = message.take_data();
            *slot.lock() = Some(match message.header() {
                [] => Ok(data),
                _ => {
                    let why = String::from_utf8_lossy(&data).replace(char::is_control, " ");
                    Err(Stop::Failed(format!("at the target: {why}")))
                }
            });
        });
        let (endpoint, lost) = (worker.connect(address)?, Arc::new(OnceLock::new()));
        let hook = lost.clone();
        endpoint.on_failure(move |error| drop(hook.set(error)));
        Ok(Self { worker: worker.clone(), endpoint, answer, lost, local })
    }

    /// The transport and device of the endpoint's best lane.
    pub(super) fn transport(&self) -> Result<(String, String)> {
        let is_used = |status| matches!(status, LaneStatus::Picked | LaneStatus::Connected);
        let lane = self.endpoint.lanes()?.into_iter().find(|lane| is_used(lane.status));
        let lane = lane.ok_or_else(|| match self.endpoint.error() {
            Some(error) => error.into(),
            None => Stop::Failed("no transport reaches the target".into()),
        })?;
        Ok((lane.transport, lane.device))
    }

    /// Makes progress until `condition` holds, or the target is gone.
    #[inline]
    pub(super) fn wait_until(&mut self, mut condition: impl FnMut() -> bool) -> Result<()> {
        let (mut held, mut stepped) = (false, Ok(false));
        let waited = self.worker.wait_until(PATIENCE, || {
            if let Some(target) = &mut self.local {
                stepped = target.step();
            }
            held = condition();
            held || stepped.is_err() || self.lost.get().is_some()
        });
        stepped?;
        match (self.lost.get(), waited) {
            _ if held => Ok(()),
            (Some(error), _) => Err(error.clone().into()),
            (None, waited) => waited.map_err(|cause| Stop::cant("get the target's answer", cause)),
        }
    }

    pub(super) fn ask(&mut self, request: Request, data: &[u8]) -> Result<Vec<u8>> {
        self.endpoint.send(REQUEST, &request.encode(), data, PATIENCE)?;
        let answer = self.answer.clone();
        self.wait_until(|| answer.lock().is_some())?;
        answer.lock().take().expect("the wait ended with an answer")
    }

    /// Fails unless the target answers with this number.
    pub(super) fn expect(&mut self, request: Request, expected: u64) -> Result<()> {
        let found = self.ask(request, &[])?.try_into().ok().map(u64::from_le_bytes);
        (found == Some(expected)).then_some(()).ok_or_else(|| {
            Stop::Failed(format!("wrong result: the target counts {found:?}, not {expected}"))
        })
    }

    /// Has the target make a region, in place of its last.
    pub(super) fn region(&mut self, memory: Memory, pattern: Pattern) -> Result<RemoteKey> {
        let packed = self.ask(Request::Region(memory, pattern), &[])?;
        Ok(self.worker.context().unpack_key(&packed)?)
    }

    /// Tells the target that the run is over.
    pub(super) fn dismiss(self) -> Result<()> {
        self.endpoint.send(REQUEST, &Request::Leave.encode(), &[], PATIENCE)?;
        match self.endpoint.flush(PATIENCE) {
            // It may leave before it acknowledges.
            Err(error) if matches!(error.kind(), ErrorKind::PeerClosed | ErrorKind::PeerLost) => {
                Ok(())
            }
            flushed => Ok(flushed?),
        }
    }
}
