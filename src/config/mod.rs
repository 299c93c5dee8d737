//! Settings, and the context that they open.
//!
//! A new setting is a row of the table in `variables.rs`, and one in `docs/settings.md`.

mod conditions;
mod devices;
mod file;
mod list;
mod open;
mod protocols;
mod sources;
mod survey;
#[cfg(test)]
mod tests;
mod transports;
mod variables;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tracing::level_filters::LevelFilter;
use uct_core::Domain;

pub use self::{
    open::RUN_FILE,
    protocols::Protocols,
    sources::{Setting, Source},
    survey::{DeviceReport, TransportReport},
};
use crate::{Error, ErrorKind, Result, WorkerBuilder, log};

/// Which transports a [`Context`](crate::Context) has, and how they and its workers behave.
///
/// The default has every transport of this host: all RDMA ports, and TCP on loopback only. What is
/// set last wins, so code can give defaults before the environment, or overrule it afterwards.
///
/// ```
/// let context = rucx::Config::default().transports("sm,self").open()?;
/// let names: Vec<_> = context.domains().iter().map(|domain| domain.name()).collect();
/// assert_eq!(names, ["shm", "self"]);
/// # Ok::<(), rucx::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    transports: String,
    net_devices: String,
    shm: uct_shm::Config,
    rc: uct_verbs::Config,
    tcp: uct_tcp::Config,
    /// Those of `tcp`, if they were chosen. They decide which interfaces are usable.
    families: Option<Vec<uct_tcp::Family>>,
    workers: WorkerDefaults,
    protocols: Protocols,
    snapshot_signal: Option<i32>,
    log: LogSettings,
    added: Vec<Arc<dyn Domain>>,
    /// What was set by name, with the variables of UCX that have no meaning here.
    given: BTreeMap<String, sources::Given>,
    /// Found while reading, and logged on opening, when the log is set up.
    warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default)]
struct WorkerDefaults {
    spin: Option<Duration>,
    max_message: Option<usize>,
    progress_thread: Option<bool>,
}

impl WorkerDefaults {
    fn apply(self, mut builder: WorkerBuilder) -> WorkerBuilder {
        if let Some(duration) = self.spin {
            builder = builder.spin(duration);
        }
        if let Some(len) = self.max_message {
            builder = builder.max_message(len);
        }
        if let Some(on) = self.progress_thread {
            builder = builder.progress_thread(on);
        }
        builder
    }
}

#[derive(Clone, Debug, Default)]
struct LogSettings {
    /// `RUCX_LOG`.
    level: Option<LevelFilter>,
    /// `UCX_LOG_LEVEL`. It may be meant for other programs, so it installs no subscriber.
    ucx_level: Option<LevelFilter>,
    file: String,
}

impl LogSettings {
    fn printer(&self) -> log::Printer {
        log::Printer::new(self.level.or(self.ucx_level).unwrap_or(LevelFilter::WARN), &self.file)
    }
}

impl Config {
    /// The defaults, changed by `ucx.conf` and the environment.
    pub fn from_env() -> Result<Self> {
        Self::default().with_env()
    }

    /// These settings, changed by the `ucx.conf` files that UCX would read, and then by the
    /// environment.
    ///
    /// A wrong value is an error: here, or from [`open`](Self::open) if it is for a transport that
    /// turns out to be in use. A `RUCX_` variable that doesn't exist is a warning. `UCX_` variables
    /// that have no meaning here are ignored.
    pub fn with_env(mut self) -> Result<Self> {
        self.read(None, None).map(|()| self)
    }

    /// The names that [`set`](Self::set) takes. Public for the fuzzer only.
    #[doc(hidden)]
    pub fn variables() -> impl Iterator<Item = &'static str> {
        variables::names()
    }

    /// Changes a setting by the name of its environment variable, such as `UCX_TLS`. An empty value
    /// changes nothing.
    ///
    /// The error's kind is [`Unsupported`](ErrorKind::Unsupported) if there is no such name, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the value is wrong. Both list what is right, and
    /// leave the settings as they were.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        self.set_from(name, value, Source::Program)
    }

    /// Chooses transports as `UCX_TLS` does: `"sm,tcp"`, or `"^tcp"` for all but that.
    /// [`open`](Self::open) checks the list.
    pub fn transports(mut self, list: impl Into<String>) -> Self {
        self.transports = list.into();
        self
    }

    /// Chooses RDMA ports and network interfaces as `UCX_NET_DEVICES` does: `"mlx5_0:1,eth0"`,
    /// `"all"` or `"^docker0"`. [`open`](Self::open) checks the list.
    pub fn net_devices(mut self, list: impl Into<String>) -> Self {
        self.net_devices = list.into();
        self
    }

    /// How long a cut link or a dead host can go unnoticed. The default is 10 s on RC and 30 s on
    /// TCP; the least is 100 ms on RC and 3 s on TCP.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.rc = self.rc.timeout(timeout);
        self.tcp = self.tcp.timeout(timeout);
        self
    }

    /// Lets RC operations share a doorbell. All but the first then wait for a full chain, a flush or
    /// [`progress`](crate::Worker::progress), and at most 2 ms. Off by default.
    pub fn batching(mut self, on: bool) -> Self {
        self.rc = self.rc.batching(on);
        self
    }

    /// The default of [`WorkerBuilder::spin`].
    pub fn spin(mut self, duration: Duration) -> Self {
        self.workers.spin = Some(duration);
        self
    }

    /// The default of [`WorkerBuilder::max_message`].
    pub fn max_message(mut self, len: usize) -> Self {
        self.workers.max_message = Some(len);
        self
    }

    /// The default of [`WorkerBuilder::progress_thread`].
    pub fn progress_thread(mut self, on: bool) -> Self {
        self.workers.progress_thread = Some(on);
        self
    }

    /// Adds a device of a transport of your own. [`transports`](Self::transports) and `UCX_TLS` then
    /// know its name: alone it chooses no other transport, and after `^` it leaves this one out. A
    /// list that doesn't name it leaves it in use.
    pub fn domain(mut self, domain: Arc<dyn Domain>) -> Self {
        self.added.push(domain);
        self
    }

    /// What `RUCX_PROGRESS_THREAD` or the program chose, if either did. Public for `ucp-capi` only,
    /// whose default is another.
    #[doc(hidden)]
    pub fn chosen_progress_thread(&self) -> Option<bool> {
        self.workers.progress_thread
    }

    /// The settings that choose between protocols. Public for `ucp-capi` only.
    #[doc(hidden)]
    pub fn protocols(&self) -> Protocols {
        self.protocols
    }

    /// The number of the signal that `RUCX_SNAPSHOT_SIGNAL` names. Public for `ucp-capi` only.
    #[doc(hidden)]
    pub fn snapshot_signal(&self) -> Option<i32> {
        self.snapshot_signal
    }

    /// Prints the process's `tracing` events from now on, as the settings of the log say. It does
    /// nothing if the process has a subscriber already.
    ///
    /// [`open`](Self::open) does this by itself if `RUCX_LOG` was set. Public for the command and
    /// `ucp-capi` only.
    #[doc(hidden)]
    pub fn start_logging(&self) {
        self.log.printer().install();
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// Reads `input` as a `ucx.conf`, and as the value of each variable.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(input: &[u8]) {
    let mut found = sources::Found::default();
    file::parse(input, "ucx.conf".as_ref(), &|_| "Grace".to_owned(), &mut found);
    let _ = Config::default().apply(found);

    let text = String::from_utf8_lossy(input);
    for name in Config::variables() {
        let refusal = Config::default().set(name, &text).err();
        assert!(refusal.is_none_or(|error| error.kind() == ErrorKind::InvalidInput));
    }
    let interfaces = [devices::Interface { name: "eth0".into(), is_up: true, addresses: 1 }];
    devices::Devices::choose(&text, &["mlx5_0:1".into()], &interfaces);
}
