//! A transport that connects at once and takes nothing. It can have one piece of work, which is due at a time.
#![expect(unsafe_code, reason = "implements `Domain` and `Transport`")]

use std::{sync::Arc, thread, time::Instant};

use uct_core::{
    Arm, Capabilities, Clock, ConnId, Connect, Disconnect, Domain, Events, Flush, FlushScope,
    Header, PendingAdd, Post, Result, Route, Setup, Token, Transport, View, Window,
};

#[derive(Debug, Default)]
pub(crate) struct StandIn {
    pub(crate) work_due: Option<Instant>,
    /// The name of a thread that finds it busy at every arm.
    pub(crate) busy_for: Option<&'static str>,
}

struct Interface {
    work_due: Option<Instant>,
    busy_for: Option<&'static str>,
    clock: Arc<dyn Clock>,
}

// SAFETY: it registers nothing.
unsafe impl Domain for StandIn {
    fn name(&self) -> &str {
        "stand-in"
    }

    fn device(&self) -> &str {
        "none"
    }

    fn open(&self, setup: &Setup) -> Result<Box<dyn Transport>> {
        let Self { work_due, busy_for } = *self;
        Ok(Box::new(Interface { work_due, busy_for, clock: setup.clock.clone() }))
    }
}

// SAFETY: it takes no loan.
unsafe impl Transport for Interface {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        (capabilities.max_message, capabilities.max_record) = (1024, 1024);
        capabilities
    }

    fn address(&self) -> Vec<u8> {
        vec![1]
    }

    fn reaches(&self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, _: ConnId, _: &[u8]) -> Result<Connect> {
        Ok(Connect::Ready)
    }

    fn disconnect(&mut self, _: ConnId) -> Disconnect {
        Disconnect::Released
    }

    fn progress(&mut self, _: &mut dyn Events) -> usize {
        self.work_due.take_if(|due| *due <= self.clock.now()).into_iter().count()
    }

    fn flush(&mut self, _: ConnId, _: FlushScope, _: Token) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn flush_iface(&mut self, _: FlushScope, _: Option<Token>) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn pending_add(&mut self, _: Route) -> Result<PendingAdd> {
        Ok(PendingAdd::Queued)
    }

    fn send(&mut self, _: ConnId, _: Header, _: View<'_>) -> Result<Post> {
        Ok(Post::Full)
    }

    fn window(&mut self, _: Route, _: usize) -> Result<Option<Window>> {
        Ok(None)
    }

    fn arm(&mut self) -> Arm {
        let is_busy = self.busy_for.is_some_and(|name| thread::current().name() == Some(name));
        if is_busy { Arm::Busy } else { Arm::Armed }
    }

    fn wake_at(&self) -> Option<Instant> {
        self.work_due
    }
}
