//! A worker's settings.

use std::{sync::Arc, time::Duration};

use super::{Shared, Worker, progress_thread};
use crate::{Context, Result};

/// Settings for a [`Worker`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    context: Context,
    spin: Duration,
    max_message: usize,
    progress_thread: bool,
}

impl WorkerBuilder {
    pub(crate) fn new(context: Context) -> Self {
        Self {
            context,
            spin: Duration::from_micros(200),
            max_message: 1 << 30,
            progress_thread: false,
        }
    }

    /// How long a blocking call polls, with nothing happening, before it sleeps. The default is 200 µs.
    /// Past the first 5 µs it yields the processor between polls.
    pub fn spin(mut self, duration: Duration) -> Self {
        self.spin = duration;
        self
    }

    /// The longest message, header included, that peers may send to this worker. The default is 1 GiB.
    /// A message is held whole until it is handled, so this bounds what one peer can make it hold.
    pub fn max_message(mut self, len: usize) -> Self {
        self.max_message = len;
        self
    }

    /// Starts a thread that makes progress whenever the application hasn't for a millisecond, so that
    /// peers are served while it computes. Callbacks then run on either thread.
    pub fn progress_thread(mut self, enabled: bool) -> Self {
        self.progress_thread = enabled;
        self
    }

    /// Makes the worker. A device that can't be opened is left out, and [`Endpoint::lanes`] says why;
    /// it is an error only if none can.
    ///
    /// [`Endpoint::lanes`]: crate::Endpoint::lanes
    pub fn build(self) -> Result<Worker> {
        self.context.check_process()?;
        let worker =
            Worker::new(&Arc::new(Shared::new(self.context, self.spin, self.max_message)?));
        if self.progress_thread {
            progress_thread::start(worker.shared())?;
        }
        Ok(worker)
    }
}
