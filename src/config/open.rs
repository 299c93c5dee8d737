//! Makes the most of the settings on this host.

use std::{env, fs::File, io::Write, sync::Arc};

use tracing::level_filters::LevelFilter;
use uct_core::Domain;

use super::{
    Config,
    devices::{Devices, Interface},
    invalid,
    transports::{Builtin, Selection},
};
use crate::{Context, Error, ErrorKind, Result};

type Domains = Vec<Arc<dyn Domain>>;

/// What became of one transport.
pub(super) struct Attempt {
    pub(super) transport: Builtin,
    pub(super) domains: Result<Domains>,
    is_chosen: bool,
    is_named: bool,
}

impl Config {
    /// Opens the chosen transports. A transport or device that this host lacks is left out, with a
    /// warning if it was asked for by name or a resource ran out. It is an error if no transport is left, if
    /// such a shortage leaves only `self`, or if a setting is wrong for one that is in use.
    pub fn open(&self) -> Result<Context> {
        if self.log.level.is_some_and(|level| level != LevelFilter::OFF) {
            self.start_logging();
        }
        let (mut domains, mut missing, mut shortage) = (Vec::new(), Vec::new(), None);
        for attempt in self.attempts()?.into_iter().filter(|it| it.is_chosen) {
            let name = attempt.transport.name();
            match attempt.domains {
                Ok(found) => domains.extend(found),
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(why) => {
                    let reason = format!("{name} is unavailable: {why}");
                    let is_short = why.kind() == ErrorKind::OutOfResources;
                    shortage = shortage.or(is_short.then(|| Error::new(why.kind(), &reason)));
                    missing.push((reason, attempt.is_named || is_short));
                }
            }
        }
        // The first domain that can allocate does, and no other process can map what `self` gives.
        let loopback = domains.pop_if(|domain| domain.name() == Builtin::Loopback.name());
        let selection = self.selection()?;
        let added = self.added.iter().filter(|domain| !selection.excludes_own(domain.name()));
        domains.extend(added.cloned());
        if let Some(error) = shortage.filter(|_| domains.is_empty()) {
            return Err(error);
        }
        domains.extend(loopback);

        if domains.is_empty() {
            let reasons: Vec<_> = missing.into_iter().map(|(reason, _)| reason).collect();
            let problem = format!("that leaves no transport: {}", reasons.join("; "));
            return Err(Error::new(ErrorKind::Unsupported, self.about_transports(&problem)));
        }
        for (reason, is_unexpected) in missing {
            if is_unexpected {
                tracing::warn!("{reason}");
            } else {
                tracing::debug!("{reason}");
            }
        }
        let (workers, protocols) = (self.workers, self.protocols);
        let builder = Context::builder().domains(domains);
        builder
            .worker_defaults(move |it| protocols.apply(workers.apply(it)))
            .build()
            .inspect(|_| tell_rucx_run())
    }

    /// The names of the transports that the program added.
    pub(super) fn own_transports(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.added.iter().map(|domain| domain.name()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    fn selection(&self) -> Result<Selection> {
        Selection::parse(&self.transports, &self.own_transports())
            .map_err(|problem| invalid(self.about_transports(&problem)))
    }

    /// Tries each built-in transport, and logs the warnings about the settings.
    pub(super) fn attempts(&self) -> Result<Vec<Attempt>> {
        let printer = self.log.printer();
        self.attempts_with(&mut |warning| printer.warn(&warning))
    }

    pub(super) fn attempts_with(&self, warn: &mut dyn FnMut(String)) -> Result<Vec<Attempt>> {
        self.warnings.iter().cloned().for_each(&mut *warn);
        let selection = self.selection()?;
        selection.warnings.iter().for_each(|problem| warn(self.about_transports(problem)));
        // A site's list of devices is nothing to a run that uses no network.
        let devices = if selection.contains(Builtin::Rc) || selection.contains(Builtin::Tcp) {
            Devices::on_this_host(&self.net_devices, self.families.as_deref())
        } else {
            Devices::default()
        };
        devices.warnings.iter().for_each(|problem| warn(self.about_devices(problem)));

        let attempt = |transport: Builtin| {
            let (name, is_chosen) = (transport.name(), selection.contains(transport));
            let mut domains = if is_chosen {
                self.domains_of(transport, &selection, &devices, warn)
            } else {
                let list = &self.transports;
                let message = format!("UCX_TLS={list:?} leaves it out; unset that, or list {name}");
                Err(Error::new(ErrorKind::Unsupported, message))
            };
            let wrong: Vec<_> = self.wrong_values_for(transport).collect();
            if domains.is_err() {
                wrong.iter().for_each(|it| warn(format!("{it}; ignored, as {name} isn't in use")));
            } else if !wrong.is_empty() {
                domains = Err(invalid(wrong.join("; ")));
            }
            Attempt { transport, domains, is_chosen, is_named: selection.is_by_name() }
        };
        Ok(Builtin::ALL.map(attempt).into())
    }

    fn domains_of(
        &self,
        transport: Builtin,
        selection: &Selection,
        devices: &Devices,
        warn: &mut dyn FnMut(String),
    ) -> Result<Domains> {
        Ok(match (transport, &devices.rdma) {
            (Builtin::Shm, _) => {
                uct_shm::domains(&self.shm.clone().read_peers(selection.reads_peers))
            }
            (Builtin::Rc, Some(ports)) if ports.is_empty() => {
                let message = format!(
                    "UCX_NET_DEVICES={:?} leaves no RDMA port; add one of {}",
                    self.net_devices,
                    uct_verbs::device_names().join(", ")
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            (Builtin::Rc, _) => uct_verbs::domains(&self.rc_on(devices)),
            (Builtin::Tcp, _) => self.tcp_domains(devices.tcp.clone(), warn),
            (Builtin::Loopback, _) => uct_self::domains(&uct_self::Config::default()),
        }?)
    }

    pub(super) fn rc_on(&self, devices: &Devices) -> uct_verbs::Config {
        let Some(ports) = &devices.rdma else { return self.rc.clone() };
        let rc = self.rc.clone().devices(ports);
        // An exclusion or a range says which ports to use, but not which comes first.
        if self.net_devices.contains(['^', '[']) { rc.in_any_order() } else { rc }
    }

    /// While there are more addresses than TCP listens on, the interface with the most is left out.
    /// It is likely to hold a cluster's service addresses, which lead to no rank.
    fn tcp_domains(
        &self,
        mut interfaces: Vec<Interface>,
        warn: &mut dyn FnMut(String),
    ) -> uct_core::Result<Domains> {
        loop {
            let names = interfaces.iter().map(|it| &it.name);
            let result = uct_tcp::domains(&self.tcp.clone().devices(names));
            let fullest = (0..interfaces.len()).max_by_key(|at| interfaces[*at].addresses);
            match (result, fullest) {
                (Err(why), Some(at)) if why.kind() == ErrorKind::LimitExceeded => {
                    let name = interfaces.remove(at).name;
                    warn(self.about_devices(&format!("leaving out {name:?}, because {why}")));
                }
                (result, _) => return result,
            }
        }
    }

    fn about_transports(&self, problem: &str) -> String {
        self.about("UCX_TLS", &self.transports, problem)
    }

    fn about_devices(&self, problem: &str) -> String {
        self.about("UCX_NET_DEVICES", &self.net_devices, problem)
    }
}

/// The variable by which `rucx run` names an empty file, to learn whether any process used rucx.
pub const RUN_FILE: &str = "LIBRUCX_RUN_FILE";

fn tell_rucx_run() {
    // A host that doesn't see the file can't tell.
    let file = env::var_os(RUN_FILE).and_then(|path| File::options().append(true).open(path).ok());
    if let Some(mut file) = file.filter(|it| it.metadata().is_ok_and(|it| it.len() == 0)) {
        let _ = file.write_all(b"\n");
    }
}
