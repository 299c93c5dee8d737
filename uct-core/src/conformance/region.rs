//! Registered memory, and the puts, gets, atomics and flushes that a pair runs on it.
#![expect(unsafe_code, reason = "registers and lends memory, as the core does")]

use std::sync::Arc;

use super::{
    Event,
    audit::{Phase, Work},
    pair::{Pair, Who},
    traffic::{accepted, assert_same_bytes, noise},
};
use crate::{
    Atomic, ConnId, DeviceKey, Domain, ErrorKind, Flush, FlushScope, Lend, Loan, Pages, Placement,
    Post, Reach, Registration, Result, Rights, Route, Token, ViewMut,
};

/// The unregistered bytes on either side of a region.
const GUARD: usize = 4096;

/// Memory between two guards, with a model of what it should hold.
pub(super) struct Region {
    /// First, so that it is dropped before the pages.
    pub(super) registration: Option<Box<dyn Registration>>,
    pages: Arc<Pages>,
    model: Vec<u8>,
}

impl Region {
    pub(super) fn len(&self) -> usize {
        self.model.len() - 2 * GUARD
    }

    pub(super) fn memory(&self) -> ViewMut<'_> {
        self.pages.memory().chunk(GUARD, self.len())
    }

    /// What these bytes should be.
    pub(super) fn expected(&self, offset: usize, len: usize) -> &[u8] {
        &self.model[GUARD + offset..][..len]
    }

    /// Notes that a transport has been asked to write these bytes.
    pub(super) fn will_hold(&mut self, offset: usize, bytes: &[u8]) {
        self.model[GUARD + offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.memory().chunk(offset, bytes.len()).copy_from(bytes.into());
        self.will_hold(offset, bytes);
    }

    /// Panics unless the memory, guards included, is as the model says.
    #[track_caller]
    pub(super) fn verify(&self, what: &str) {
        let what = format!("{what} (counting {GUARD} guard bytes first)");
        assert_same_bytes(&self.pages.memory().view().to_vec(), &self.model, &what);
    }
}

/// Which way a zero-copy operation moves its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Put,
    Get,
}

impl Pair {
    /// Fresh noise that no domain knows of.
    pub(super) fn buffer(&mut self, len: usize) -> Region {
        self.serial += 1;
        let model = noise(self.serial as usize, len + 2 * GUARD).to_vec();
        let pages = Pages::anonymous(model.len(), Placement::ANYWHERE).expect("there is memory");
        pages.memory().copy_from(model[..].into());
        Region { registration: None, pages: Arc::new(pages), model }
    }

    /// Fresh noise, registered if the domain has a use for it.
    pub(super) fn register(&mut self, domain: &dyn Domain, len: usize, rights: Rights) -> Region {
        let mut region = self.buffer(len);
        // SAFETY: a region drops its registration before its pages, and yields only views of them.
        let registered = unsafe { domain.register(region.memory(), rights) };
        region.registration = registered.expect("ordinary memory can be registered");
        region
    }

    /// A buffer for the origin's zero-copy operations.
    pub(super) fn local(&mut self, len: usize) -> Region {
        self.register(&*self.fixture.origin.clone(), len, Rights::ALL)
    }

    /// Memory at the target, and the origin's key to it. `None`, once the refusals have been checked,
    /// if the transport has no RMA.
    #[track_caller]
    pub(super) fn remote(&mut self, len: usize, rights: Rights) -> Option<(Region, DeviceKey)> {
        if self.offers.max_buffered == 0 {
            let nowhere = DeviceKey { address: 0, handle: 0 };
            self.expect_refusal(|pair, conn| pair.put(conn, &[0; 8], nowhere));
            self.expect_refusal(|pair, conn| pair.get(conn, 8, nowhere).map(drop));
            return None;
        }
        let region = self.register(&*self.fixture.target.clone(), len, rights);
        let packed = region.registration.as_ref().expect("RMA needs `register`").pack();
        match self.fixture.origin.unpack(&packed, len, rights) {
            Ok(Reach::Device(key)) => Some((region, key)),
            other => panic!("a registration unpacks to {other:?}, and RMA needs a device key"),
        }
    }

    /// Checks, on a connection of its own, that a call is refused as unsupported.
    #[track_caller]
    pub(super) fn expect_refusal(&mut self, call: impl FnOnce(&mut Self, ConnId) -> Result<()>) {
        let conn = self.connect();
        self.doom(conn);
        assert_eq!(call(self, conn).map_err(|error| error.kind()), Err(ErrorKind::Unsupported));
        self.disconnect(conn);
    }

    /// A token above all earlier ones, which uses its high bits.
    pub(super) fn token(&mut self) -> Token {
        self.serial += 1;
        Token(0xfedc << 48 | self.serial)
    }

    /// A short put if the bytes fit, and otherwise a buffered one.
    #[track_caller]
    pub(super) fn put(&mut self, conn: ConnId, data: &[u8], to: DeviceKey) -> Result<()> {
        if data.len() > self.offers.max_short {
            return self.put_buffered(conn, data, to);
        }
        self.retry(Route::Outgoing(conn), |side| {
            accepted(from_scratch(data, |copy| side.call().put_short(conn, copy.into(), to)))
        })
    }

    #[track_caller]
    pub(super) fn put_buffered(&mut self, conn: ConnId, data: &[u8], to: DeviceKey) -> Result<()> {
        self.retry(Route::Outgoing(conn), |side| {
            accepted(from_scratch(data, |copy| side.call().put_buffered(conn, copy.into(), to)))
        })
    }

    #[track_caller]
    pub(super) fn get(&mut self, conn: ConnId, len: usize, from: DeviceKey) -> Result<Token> {
        let token = self.token();
        self.retry(Route::Outgoing(conn), |side| {
            accepted(side.call().get_buffered(conn, len, from, token))
        })?;
        self.origin.audit.tokens.insert(token, Work::Fetch(conn));
        Ok(token)
    }

    #[track_caller]
    pub(super) fn atomic(
        &mut self,
        conn: ConnId,
        atomic: Atomic,
        at: DeviceKey,
        token: Option<Token>,
    ) -> Result<()> {
        self.retry(Route::Outgoing(conn), |side| {
            accepted(side.call().atomic(conn, atomic, at, token))
        })?;
        self.origin.audit.tokens.extend(token.map(|token| (token, Work::Fetch(conn))));
        Ok(())
    }

    /// Lends all of `local`. `None` if the transport declines.
    #[track_caller]
    pub(super) fn zero_copy(
        &mut self,
        conn: ConnId,
        direction: Direction,
        local: &Region,
        remote: DeviceKey,
    ) -> Option<Token> {
        let token = self.token();
        self.lent.push(local.pages.clone());
        let outcome = self.retry(Route::Outgoing(conn), |side| {
            // SAFETY: `lent` keeps the pages, which yield only views, until the transport is gone.
            let loan = unsafe { Loan::new(local.memory().view()) };
            let outcome = match direction {
                Direction::Put => side.call().put_zero_copy(conn, loan, remote, token)?,
                Direction::Get => side.call().get_zero_copy(conn, loan, remote, token)?,
            };
            Ok((outcome != Lend::Full).then_some(outcome))
        });
        (outcome.expect("a zero-copy operation is posted") == Lend::Accepted).then(|| {
            self.origin.audit.tokens.insert(token, Work::ZeroCopy(conn));
            token
        })
    }

    /// Starts a flush. `None` if it is done already.
    #[track_caller]
    pub(super) fn start_flush(&mut self, conn: ConnId, scope: FlushScope) -> Result<Option<Token>> {
        let token = self.token();
        let outcome = self.retry(Route::Outgoing(conn), |side| {
            Ok(Some(side.call().flush(conn, scope, token)?).filter(|flush| *flush != Flush::Full))
        })?;
        Ok(self.track_flush(outcome, token, Work::Flush(conn)))
    }

    /// Returns the moment that the flush is reported, or the connection has failed.
    #[track_caller]
    pub(super) fn flush(&mut self, conn: ConnId, scope: FlushScope) -> Result<()> {
        let Some(token) = self.start_flush(conn, scope)? else { return Ok(()) };
        self.wait_until_reported(token);
        match &self.origin.audit.conns[&conn] {
            Phase::Ended(error) if !self.origin_heard(&Event::Completed(conn, token)) => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    /// Returns the moment that a flush of the interface is reported.
    #[track_caller]
    pub(super) fn flush_iface(&mut self, scope: FlushScope) {
        let token = self.token();
        let outcome = self.wait_for(Who::Both, "room to flush the interface", |pair| {
            let outcome = pair.origin.call().flush_iface(scope, Some(token));
            Some(outcome.expect("the interface flushes")).filter(|flush| *flush != Flush::Full)
        });
        if let Some(token) = self.track_flush(outcome, token, Work::IfaceFlush) {
            self.wait_until_reported(token);
        }
    }

    fn track_flush(&mut self, outcome: Flush, token: Token, flush: Work) -> Option<Token> {
        if outcome == Flush::Done {
            self.origin.audit.flush_finished(token, flush);
            return None;
        }
        self.origin.audit.tokens.insert(token, flush);
        Some(token)
    }

    #[track_caller]
    pub(super) fn wait_until_reported(&mut self, token: Token) {
        self.wait(Who::Both, "a token's report", |pair| {
            !pair.origin.audit.tokens.contains_key(&token)
        });
    }

    /// Waits for what a get or an atomic read.
    #[track_caller]
    pub(super) fn fetched(&mut self, token: Token) -> Vec<u8> {
        self.wait_until_reported(token);
        let data = self.origin.log.events().iter().rev().find_map(|event| match event {
            Event::Fetched(_, reported, data) if *reported == token => Some(data.clone()),
            _ => None,
        });
        data.expect("the connection outlives the fetch")
    }
}

/// Posts from a copy that is overwritten as soon as the call returns.
fn from_scratch(data: &[u8], post: impl FnOnce(&[u8]) -> Result<Post>) -> Result<Post> {
    let mut copy = data.to_vec();
    let outcome = post(&copy);
    copy.fill(0xee);
    std::hint::black_box(&copy);
    outcome
}
