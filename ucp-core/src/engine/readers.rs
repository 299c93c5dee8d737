//! Gives an association a reader at its first long message, and has the two work together.

use uct_core::ConnId;

use super::Engine;
use crate::{endpoint::Order, ids::EndpointId, protocol::Pair};

/// Endpoints are numbered from one, so no stream has this.
const NO_PAIR: Pair = Pair::Endpoint(EndpointId(0));

impl Engine {
    /// Reads what can be read of the offers that an entry has taken, and pulls what that leaves.
    pub(super) fn read_offers(&mut self, conn: ConnId) {
        let Some(reader) = self.reader_of(conn) else { return };
        let Some((owner, ep)) = self.endpoints.get2_mut(conn.into(), reader.into()) else { return };
        if let Err(error) = ep.read_for(&mut owner.paths, &mut self.env) {
            ep.fail(error);
            return self.advance(reader);
        }
        if owner.paths.association_mut().is_some_and(|it| it.pull_after_reads(&ep.paths.lanes)) {
            self.advance(conn);
        }
    }

    /// The reader of an entry that has offers to read.
    fn reader_of(&mut self, conn: ConnId) -> Option<ConnId> {
        let paths = &self.endpoints.get(conn.into())?.paths;
        paths.association().filter(|it| it.is_reading() && !self.has_shut_down())?;
        if let Some(reader) = paths.reader() {
            return Some(reader);
        }
        let peer = paths.peer()?.clone();
        let (reader, ep) = self.add_entry(None, NO_PAIR, Order::Relaxed);
        ep.become_reader(conn, peer);
        self.endpoints[conn.into()].paths.set_reader(reader);
        Some(reader)
    }

    pub(super) fn dismiss_reader(&mut self, reader: ConnId) {
        self.endpoints[reader.into()].stop_reading();
        self.advance(reader);
    }
}
