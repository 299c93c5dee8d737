//! Settings, and the context that they open.

mod devices;
mod survey;
#[cfg(test)]
mod tests;
mod transports;
mod variables;

use std::{env, ffi::OsString, sync::Arc, time::Duration};

use tracing::level_filters::LevelFilter;
use uct_core::Domain;

pub use self::survey::{DeviceReport, TransportReport};
use self::{
    devices::Devices,
    transports::{Builtin, Selection},
};
use crate::{Context, Error, ErrorKind, Result, WorkerBuilder};

/// Which transports a [`Context`] has, and how they and its workers behave.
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
    workers: WorkerDefaults,
    log: Option<LevelFilter>,
    added: Vec<Arc<dyn Domain>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct WorkerDefaults {
    spin: Option<Duration>,
    max_message: Option<usize>,
    progress_thread: bool,
}

impl WorkerDefaults {
    fn apply(self, mut builder: WorkerBuilder) -> WorkerBuilder {
        if let Some(duration) = self.spin {
            builder = builder.spin(duration);
        }
        if let Some(len) = self.max_message {
            builder = builder.max_message(len);
        }
        builder.progress_thread(self.progress_thread)
    }
}

impl Config {
    /// The defaults, changed by the environment.
    pub fn from_env() -> Result<Self> {
        Self::default().with_env()
    }

    /// These settings, changed by the environment.
    ///
    /// A wrong value is an error, and so is a `RUCX_` variable that doesn't exist. `UCX_` variables
    /// that have no meaning here are ignored.
    pub fn with_env(self) -> Result<Self> {
        self.with_variables(env::vars_os())
    }

    fn with_variables(
        mut self,
        all: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self> {
        for (name, value) in all {
            let name = name.to_string_lossy();
            if !name.starts_with("RUCX_") && !Self::variables().any(|known| known == name) {
                continue;
            }
            let not_text = || invalid(format!("{name}={value:?} is not UTF-8"));
            self.set(&name, value.to_str().ok_or_else(not_text)?)?;
        }
        Ok(self)
    }

    /// The names that [`set`](Self::set) takes. Public for `ucp-capi` only.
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
        variables::set(self, name, value)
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
    /// [`progress`](crate::Worker::progress). Off by default.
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
        self.workers.progress_thread = on;
        self
    }

    /// Adds a device of a transport of your own, which is used whatever
    /// [`transports`](Self::transports) says.
    pub fn domain(mut self, domain: Arc<dyn Domain>) -> Self {
        self.added.push(domain);
        self
    }

    /// Prints the process's `tracing` events to standard error from now on, down to the level of
    /// `RUCX_LOG`, or else `warn`. It does nothing if the process has a subscriber already.
    ///
    /// [`open`](Self::open) does this by itself if `RUCX_LOG` was set. Public for the command and
    /// `ucp-capi` only.
    #[doc(hidden)]
    pub fn log_to_stderr(&self) {
        crate::log::install(self.log.unwrap_or(LevelFilter::WARN));
    }

    /// Opens the chosen transports. One that this host lacks is left out, with a `tracing` warning if
    /// it was asked for by name. It is an error if none is left, or if a setting is wrong.
    pub fn open(&self) -> Result<Context> {
        if self.log.is_some_and(|level| level != LevelFilter::OFF) {
            self.log_to_stderr();
        }
        let (selection, devices) = self.choices()?;
        let (mut domains, mut missing) = (Vec::new(), Vec::new());
        for transport in Builtin::ALL.into_iter().filter(|it| selection.contains(*it)) {
            match self.domains_of(transport, &devices) {
                Ok(found) => domains.extend(found),
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(error) => missing.push((transport, error)),
            }
        }
        // The first domain that can allocate does, and no other process can map what `self` gives.
        let loopback = domains.pop_if(|domain| domain.name() == Builtin::Loopback.name());
        domains.extend(self.added.iter().cloned().chain(loopback));

        let reasons =
            missing.iter().map(|(it, why)| format!("{} is unavailable: {why}", it.name()));
        if domains.is_empty() {
            let reasons = reasons.collect::<Vec<_>>().join("; ");
            let message = format!("UCX_TLS={:?} leaves no transport: {reasons}", self.transports);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        for reason in reasons {
            if selection.is_by_name() {
                tracing::warn!("{reason}");
            } else {
                tracing::debug!("{reason}");
            }
        }
        let workers = self.workers;
        Context::builder().domains(domains).worker_defaults(move |it| workers.apply(it)).build()
    }

    fn choices(&self) -> Result<(Selection, Devices)> {
        let selection = Selection::parse(&self.transports)
            .map_err(|problem| wrong_value("UCX_TLS", &self.transports, &problem))?;
        // A site's list of devices shouldn't stop a run that uses no network.
        if !selection.contains(Builtin::Rc) && !selection.contains(Builtin::Tcp) {
            return Ok((selection, Devices::default()));
        }
        let devices = Devices::on_this_host(&self.net_devices)
            .map_err(|problem| wrong_value("UCX_NET_DEVICES", &self.net_devices, &problem))?;
        Ok((selection, devices))
    }

    fn domains_of(&self, transport: Builtin, devices: &Devices) -> Result<Vec<Arc<dyn Domain>>> {
        Ok(match (transport, &devices.rdma) {
            (Builtin::Shm, _) => uct_shm::domains(&self.shm),
            (Builtin::Rc, None) => uct_verbs::domains(&self.rc),
            (Builtin::Rc, Some(ports)) if ports.is_empty() => {
                let message = format!(
                    "UCX_NET_DEVICES={:?} leaves no RDMA port; add one of {}",
                    self.net_devices,
                    uct_verbs::device_names().join(", ")
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            (Builtin::Rc, Some(ports)) => uct_verbs::domains(&self.rc.clone().devices(ports)),
            (Builtin::Tcp, _) => uct_tcp::domains(&self.tcp.clone().devices(&devices.tcp)),
            (Builtin::Loopback, _) => uct_self::domains(&uct_self::Config::default()),
        }?)
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn wrong_value(name: &str, value: &str, problem: &str) -> Error {
    invalid(format!("{name}={value:?}: {problem}"))
}

/// A list of names as UCX writes it, where a leading `^` means "all but these".
#[derive(Debug)]
enum List<'a> {
    Unset,
    Only(Vec<&'a str>),
    AllBut(Vec<&'a str>),
}

impl<'a> List<'a> {
    fn parse(text: &'a str) -> Result<Self, String> {
        let names = |text: &'a str| {
            let names = text.split(|c: char| c == ',' || c.is_whitespace());
            names.filter(|name| !name.is_empty())
        };
        let text = text.trim();
        match text.strip_prefix('^') {
            Some(rest) => {
                // People often repeat the `^` before each name.
                let names = names(rest).map(|name| name.trim_start_matches('^'));
                let names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
                if names.is_empty() {
                    return Err("`^` needs the names to leave out after it".into());
                }
                Ok(Self::AllBut(names))
            }
            None if text.contains('^') => {
                Err("`^` goes at the start, and leaves out every name in the list".into())
            }
            None if names(text).next().is_none() => Ok(Self::Unset),
            None => Ok(Self::Only(names(text).collect())),
        }
    }
}

/// Reads `input` as lines of `NAME=VALUE`, and as the value of each variable.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(input: &[u8]) {
    use std::os::unix::ffi::OsStringExt;

    let lines = input.split(|byte| *byte == b'\n').map(|line| {
        let mut parts = line.splitn(2, |byte| *byte == b'=').map(<[u8]>::to_vec);
        [(); 2].map(|()| OsString::from_vec(parts.next().unwrap_or_default())).into()
    });
    let _ = Config::default().with_variables(lines);

    let text = String::from_utf8_lossy(input);
    for name in Config::variables() {
        let refusal = Config::default().set(name, &text).err();
        assert!(refusal.is_none_or(|error| error.kind() == ErrorKind::InvalidInput));
    }
    if let Ok(list) = List::parse(&text) {
        let _ = Devices::choose(&list, &["mlx5_0:1".into()], &["lo".into(), "eth0".into()]);
    }
}
