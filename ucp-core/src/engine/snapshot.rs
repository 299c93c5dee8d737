//! An answer to "why is it stuck?".

use std::{fmt, time::Duration};

use uct_core::ConnId;

use super::Engine;
use crate::{
    endpoint::{Ep, Status},
    link::LaneStatus,
};

/// What a worker is doing at one moment. It prints as a table, and with the `serde` feature it
/// serialises.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The worker's process and host.
    pub worker: String,
    /// Its endpoints, and the connections that peers have made to it.
    pub endpoints: Vec<EndpointSnapshot>,
    /// Requests that are running, or whose result nobody has taken. A raw get or fetch that is one
    /// record may have none, and counts among its endpoint's awaited replies.
    pub requests: usize,
    /// Receives that no tagged message has matched.
    pub posted_receives: usize,
    /// Tagged messages that no receive has matched.
    pub unexpected_messages: usize,
    /// What those, and the unread bytes of streams, count against the worker's budget.
    pub stored_bytes: u64,
    /// Callbacks and messages that wait for the program to make progress.
    pub callbacks_due: usize,
}

/// An endpoint, a peer's connection, or an endpoint that uses one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct EndpointSnapshot {
    /// The number of the [`EndpointId`](crate::EndpointId), if it is an endpoint.
    pub endpoint: Option<u64>,
    /// The number of the [`PeerId`](crate::PeerId), if the peer made the connection.
    pub peer: Option<u64>,
    /// The process and host at the other end, by their own word; empty until they are known.
    pub name: String,
    /// The devices in use, as `transport/device`.
    pub lanes: Vec<String>,
    /// Why the endpoint takes no more operations.
    pub error: Option<String>,
    /// Whether a message from the other end has come in part.
    pub receiving: bool,
    /// Its work.
    #[cfg_attr(feature = "serde", serde(flatten))]
    pub status: Status,
    /// How long it has waited, with nothing acknowledged, in whole milliseconds. It is good to 10 ms.
    pub waited_ms: u64,
}

impl Engine {
    fn snapshot_of(&self, ep: &Ep) -> EndpointSnapshot {
        let lanes = ep.paths.describe(&self.env.res).unwrap_or_default().into_iter();
        let lanes = lanes.filter(|lane| lane.status == LaneStatus::Connected);
        let status = ep.status(&self.env.res);
        EndpointSnapshot {
            endpoint: ep.id().map(|id| id.0),
            peer: self.peer_of(ep.paths.conn()).map(|id| id.0),
            name: ep.paths.peer().map(|peer| peer.name()).unwrap_or_default(),
            lanes: lanes.map(|lane| format!("{}/{}", lane.transport, lane.device)).collect(),
            error: ep.check_open().err().map(|error| error.to_string()),
            receiving: ep.paths.association().is_some_and(|it| it.is_receiving()),
            waited_ms: status.waits_for.map_or(Duration::ZERO, |_| ep.waited()).as_millis() as u64,
            status,
        }
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let res = &self.env.res;
        let (posted_receives, unexpected_messages) = res.matcher.depths();
        let shown = self.endpoints.iter().filter(|(_, ep)| !ep.paths.is_reader());
        Snapshot {
            worker: res.identity.name(),
            endpoints: shown.map(|(_, ep)| self.snapshot_of(ep)).collect(),
            requests: res.requests.len(),
            posted_receives,
            unexpected_messages,
            stored_bytes: res.store.used(),
            callbacks_due: res.requests.callbacks.due() + res.inbox.arrivals().left(),
        }
    }

    pub(crate) fn borrows(&self) -> bool {
        self.endpoints.iter().any(|(_, ep)| ep.borrows())
    }

    /// Names what one endpoint, or each that is waiting, waits for.
    #[cold]
    pub(crate) fn describe_wait(&self, conn: Option<ConnId>) -> String {
        const SPELLED_OUT: usize = 8;
        let all = self.endpoints.iter().filter(|_| conn.is_none()).map(|(_, ep)| ep);
        let chosen = conn.and_then(|conn| self.endpoints.get(conn.into())).into_iter().chain(all);
        let mut waits = chosen.filter_map(|ep| {
            let (id, waits_for) = (ep.id()?, ep.quick_status(&self.env.res).waits_for?);
            Some((id, ep.paths.peer(), waits_for))
        });
        let mut named: Vec<_> = (waits.by_ref().take(SPELLED_OUT))
            .map(|(id, peer, waits_for)| match peer {
                Some(peer) => format!("{id}, to {}, waits for {waits_for}", peer.name()),
                None => format!("{id} waits for {waits_for}"),
            })
            .collect();
        named.extend(
            Some(waits.count()).filter(|&more| more > 0).map(|more| format!("{more} more wait")),
        );
        named.join("; ")
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            worker,
            requests,
            posted_receives,
            unexpected_messages,
            stored_bytes,
            callbacks_due,
            ..
        } = self;
        writeln!(f, "worker of {worker}: {requests} requests, {callbacks_due} callbacks due")?;
        writeln!(
            f,
            "{posted_receives} receives posted, {unexpected_messages} messages unexpected, {stored_bytes} bytes stored"
        )?;
        let titles = [
            "endpoint",
            "peer",
            "other end",
            "lanes",
            "queued",
            "in flight",
            "unacked B",
            "offers",
            "flushes",
            "ms",
            "waits for",
        ];
        let or_dash = |number: Option<u64>| number.map_or("-".into(), |it| it.to_string());
        let rows = self.endpoints.iter().map(|it| {
            let Status {
                queued, in_flight, unacknowledged_bytes, offers, flushes, waits_for, ..
            } = it.status;
            let rest = it.receiving.then_some("the rest of a message from the other end");
            [
                or_dash(it.endpoint),
                or_dash(it.peer),
                it.name.clone(),
                it.lanes.join(","),
                queued.to_string(),
                in_flight.to_string(),
                unacknowledged_bytes.to_string(),
                offers.to_string(),
                flushes.to_string(),
                it.waited_ms.to_string(),
                waits_for.or(rest).or(it.error.as_deref()).unwrap_or("-").into(),
            ]
        });
        let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
        let widths = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
            .map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
        rows.iter().try_for_each(|row| {
            row.iter().zip(widths).try_for_each(|(cell, width)| write!(f, "{cell:width$}  "))?;
            writeln!(f, "{}", row[widths.len()])
        })
    }
}
