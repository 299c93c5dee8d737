//! A worker's settings.

use std::time::Duration;

use super::Worker;
use crate::{
    api::Context,
    error::Result,
    protocol::Settings,
    runtime::{DEFAULT_SPIN, Helper, Shared, Siblings},
};

/// Settings for a [`Worker`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    context: Context,
    spin: Duration,
    settings: Settings,
    progress_thread: bool,
    serving_thread: bool,
}

impl WorkerBuilder {
    pub(crate) fn new(context: Context) -> Self {
        Self {
            context,
            spin: DEFAULT_SPIN,
            settings: Settings {
                max_message: 1 << 30,
                unexpected_budget: 1 << 30,
                rendezvous_from: [None; 2],
                max_rma_rails: usize::MAX,
                max_rendezvous_rails: 2,
            },
            progress_thread: false,
            serving_thread: false,
        }
    }

    /// How long a blocking call polls, with nothing happening, before it sleeps. The default is 200 µs.
    /// Past the first 5 µs it yields the processor between polls. Unless this is raised, it sleeps sooner
    /// where another thread computes on its processor.
    pub fn spin(mut self, duration: Duration) -> Self {
        self.spin = duration;
        self
    }

    /// The longest message, header included, that peers may send to this worker. The default is 1 GiB.
    /// A message is held whole until it is handled, so this bounds what one peer can make it hold.
    pub fn max_message(mut self, len: usize) -> Self {
        self.settings.max_message = len;
        self
    }

    /// How many bytes of tagged messages that no receive has matched, and of streams that nobody has
    /// read, this worker stores before it tells senders to keep theirs. The default is 1 GiB. Each
    /// sender may pass it by the credit that it holds.
    pub fn unexpected_budget(mut self, len: usize) -> Self {
        self.settings.unexpected_budget = len;
        self
    }

    /// The least length at which this worker's tagged messages wait for their receive, to a peer on this
    /// host and on another. With `None`, the default, it follows from the lane: 256 to 512 KiB.
    pub fn rendezvous_from(mut self, on_host: Option<usize>, off_host: Option<usize>) -> Self {
        self.settings.rendezvous_from = [on_host, off_host];
        self
    }

    /// The most devices that an endpoint spreads a long put or get over. The default is all that are
    /// about as fast as the best.
    pub fn max_rails(mut self, count: usize) -> Self {
        self.settings.max_rma_rails = count.max(1);
        self
    }

    /// The most devices that read one long message, to or from this worker. The default is 2.
    pub fn max_rendezvous_rails(mut self, count: usize) -> Self {
        self.settings.max_rendezvous_rails = count.max(1);
        self
    }

    /// Starts a thread that makes progress whenever the application hasn't for a millisecond, so that
    /// peers are served while it computes. Callbacks then run on either thread.
    pub fn progress_thread(mut self, enabled: bool) -> Self {
        self.progress_thread = enabled;
        self
    }

    /// Starts a thread that serves peers within 20 ms when the application has stopped making progress,
    /// and runs none of its code: callbacks, handlers and the ends of receives wait for the application. A
    /// [progress thread](Self::progress_thread) takes its place.
    pub fn serving_thread(mut self, enabled: bool) -> Self {
        self.serving_thread = enabled;
        self
    }

    /// Makes the worker. A device that can't be opened is left out, and [`Endpoint::lanes`] says why;
    /// it is an error only if none can.
    ///
    /// [`Endpoint::lanes`]: crate::Endpoint::lanes
    pub fn build(self) -> Result<Worker> {
        self.context.domains.check_process()?;
        let shared = Shared::new(self.context.domains.clone(), self.spin, self.settings)?;
        let worker = Worker::new(&shared, &self.context);
        if self.progress_thread {
            Helper::Progress.start(&shared, Siblings::default())?;
        } else if self.serving_thread {
            Helper::Serving.start(&shared, self.context.siblings.clone())?;
        }
        Ok(worker)
    }
}
