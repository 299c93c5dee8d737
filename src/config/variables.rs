//! Settings by the names of their environment variables, and the forms that their values take.

use std::{ops::RangeInclusive, time::Duration};

use tracing::level_filters::LevelFilter;
use uct_tcp::Family;

use self::Scope::{All, Devices, Log, Only, Transports};
use super::{
    Config, LogSettings,
    list::List,
    protocols::Thresholds,
    transports::{
        Builtin::{self, Rc, Shm, Tcp},
        Selection,
    },
};
use crate::units;

/// Every setting. `rucx info`, `ucp_config_print`, `ucx.conf` and the fuzzer follow this table.
pub(super) const VARIABLES: &[Variable] =
    &[
        row("UCX_TLS", "all", Transports, |config, value| Ok(config.transports(value))),
        row("UCX_NET_DEVICES", "", Devices, |config, value| Ok(config.net_devices(value))),
        row("UCX_IB_GID_INDEX", "auto", Only(Rc), |config, value| {
            rc_number(config, value, 255, uct_verbs::Config::gid_index)
        }),
        row("UCX_IB_SL", "auto", Only(Rc), |config, value| {
            rc_number(config, value, 15, uct_verbs::Config::service_level)
        }),
        row("UCX_IB_TRAFFIC_CLASS", "auto", Only(Rc), |config, value| {
            rc_number(config, value, 255, uct_verbs::Config::traffic_class)
        }),
        row("UCX_IB_PKEY", "auto", Only(Rc), |config, value| {
            rc_or_auto(config, value, partition, uct_verbs::Config::partition)
        }),
        row("UCX_RCACHE_MAX_SIZE", "4G", Only(Rc), |config, value| {
            rc_or_auto(config, value, size_or_inf, uct_verbs::Config::registration_cache)
        }),
        row("RUCX_IB_READ_AT_FENCE", "auto", Only(Rc), |config, value| {
            rc_or_auto(config, value, switch, uct_verbs::Config::read_at_fence)
        }),
        row("RUCX_IB_CONNECT_TIMEOUT", "auto", Only(Rc), |config, value| {
            rc_or_auto(config, value, timeout, uct_verbs::Config::connect_timeout)
        }),
        row("UCX_TCP_AF_PRIO", "inet,inet6", Only(Tcp), |config, value| {
            let families = families(value)?;
            let tcp = config.tcp.families(families.clone());
            Ok(Config { tcp, families: Some(families), ..config })
        }),
        row("UCX_TCP_PORT_RANGE", "0", Only(Tcp), |config, value| {
            Ok(Config { tcp: config.tcp.ports(ports(value)?), ..config })
        }),
        row("UCX_RNDV_THRESH", "auto", All, |mut config, value| {
            config.protocols.rendezvous_threshold = thresholds(value)?;
            Ok(config)
        }),
        row("UCX_MAX_RMA_RAILS", "inf", Only(Rc), |mut config, value| {
            config.protocols.max_rma_rails = rails(value)?;
            Ok(config)
        }),
        row("UCX_MAX_RNDV_RAILS", "2", Only(Rc), |mut config, value| {
            config.protocols.max_rendezvous_rails = rails(value)?;
            Ok(config)
        }),
        row("UCX_ATOMIC_MODE", "guess", Only(Rc), |mut config, value| {
            let modes = [("cpu", false), ("device", true), ("guess", false)];
            config.protocols.device_atomics = one_of(value, &modes)?;
            Ok(config)
        }),
        row("RUCX_TIMEOUT", "", All, |config, value| Ok(config.timeout(timeout(value)?))),
        row("RUCX_BATCHING", "off", Only(Rc), |config, value| Ok(config.batching(switch(value)?))),
        row("RUCX_SHM_ALWAYS_FENCE", "off", Only(Shm), |config, value| {
            Ok(Config { shm: config.shm.always_fence(switch(value)?), ..config })
        }),
        row("RUCX_PROGRESS_THREAD", "", All, |config, value| {
            Ok(config.progress_thread(switch(value)?))
        }),
        row("RUCX_SPIN", "200us", All, |config, value| Ok(config.spin(duration(value)?))),
        row("RUCX_MAX_MESSAGE", "1G", All, |config, value| Ok(config.max_message(size(value)?))),
        row("RUCX_UNEXPECTED_BUDGET", "1G", All, |mut config, value| {
            config.protocols.unexpected_budget = size_or_inf(value)?;
            Ok(config)
        }),
        row("RUCX_C_ORDER", "program", All, |mut config, value| {
            config.protocols.c_program_order =
                one_of(value, &[("program", true), ("fence", false)])?;
            Ok(config)
        }),
        row("RUCX_SNAPSHOT_SIGNAL", "off", All, |config, value| {
            Ok(Config { snapshot_signal: signal(value)?, ..config })
        }),
        row("RUCX_LOG", "", All, |config, value| {
            Ok(Config { log: LogSettings { level: Some(level(value)?), ..config.log }, ..config })
        }),
        row("UCX_LOG_LEVEL", "warn", Log, |config, value| {
            let ucx_level = Some(ucx_level(value)?);
            Ok(Config { log: LogSettings { ucx_level, ..config.log }, ..config })
        }),
        row("UCX_LOG_FILE", "stderr", Log, |config, value| {
            Ok(Config { log: LogSettings { file: value.to_owned(), ..config.log }, ..config })
        }),
    ];

pub(super) struct Variable {
    pub(super) name: &'static str,
    /// Only shown, never applied. It is empty if no one value says the same.
    pub(super) default: &'static str,
    pub(super) scope: Scope,
    pub(super) apply: Apply,
}

/// Applies a value that is trimmed and not empty, or says what would be right.
type Apply = fn(Config, &str) -> Result<Config, String>;

const fn row(name: &'static str, default: &'static str, scope: Scope, apply: Apply) -> Variable {
    Variable { name, default, scope, apply }
}

/// What a variable is for. That decides the fate of a wrong value from a file or the environment,
/// which may have been written for another node. From a program, it is always an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    /// An error at once.
    All,
    /// An error if the transport is in use, and otherwise a warning.
    Only(Builtin),
    /// A warning.
    Log,
    /// The two lists take any text, and opening makes the best of it.
    Transports,
    Devices,
}

impl Variable {
    /// Refuses a list that is wrong on every host.
    pub(super) fn check_list(&self, value: &str, own_transports: &[&str]) -> Result<(), String> {
        match self.scope {
            Transports => {
                List::check(value).and_then(|()| Selection::parse(value, own_transports).map(drop))
            }
            Devices => List::check(value),
            All | Only(_) | Log => Ok(()),
        }
    }
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    VARIABLES.iter().map(|variable| variable.name)
}

pub(super) fn find(name: &str) -> Option<&'static Variable> {
    VARIABLES.iter().find(|variable| variable.name.eq_ignore_ascii_case(name))
}

/// Checks a variable of UCX that has no meaning here, if its name says that it is a size. Programs
/// test that a wrong one is refused.
pub(super) fn check_ignored(name: &str, value: &str) -> Result<(), String> {
    let is_size = name.ends_with("_SIZE") || name.ends_with("_THRESH") && !name.contains("MMAP");
    // Some are lists such as `host:512K,cuda:4M`, and some are fractions, hexadecimal or `inf`.
    let sizes = value.split(',').filter_map(|item| item.rsplit(':').next()).map(str::trim);
    sizes
        .filter(|it| is_size && !it.eq_ignore_ascii_case("auto") && it.parse::<f64>().is_err())
        .filter(|it| !it.starts_with("0x"))
        .try_for_each(|it| size(it).map(drop))
}

fn expected(right: &str) -> String {
    format!("expected {right}")
}

fn one_of<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(value));
    found.map(|(_, meaning)| *meaning).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        format!("expected one of {}", words.join(", "))
    })
}

fn switch(value: &str) -> Result<bool, String> {
    let yes = ["on", "yes", "y", "true", "1"].map(|word| (word, true));
    let no = ["off", "no", "n", "false", "0"].map(|word| (word, false));
    one_of(value, &[yes, no].concat())
}

fn level(value: &str) -> Result<LevelFilter, String> {
    let levels = [
        ("off", LevelFilter::OFF),
        ("error", LevelFilter::ERROR),
        ("warn", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("debug", LevelFilter::DEBUG),
        ("trace", LevelFilter::TRACE),
    ];
    one_of(value, &levels)
}

fn ucx_level(value: &str) -> Result<LevelFilter, String> {
    let levels = [
        ("fatal", LevelFilter::OFF),
        ("error", LevelFilter::ERROR),
        ("warn", LevelFilter::WARN),
        ("diag", LevelFilter::INFO),
        ("info", LevelFilter::INFO),
        ("debug", LevelFilter::DEBUG),
    ];
    let finest = ["trace", "req", "data", "async", "func", "poll", "print"];
    one_of(value, &[&levels[..], &finest.map(|word| (word, LevelFilter::TRACE))].concat())
}

fn size(value: &str) -> Result<usize, String> {
    units::parse_size(value).map_err(expected)
}

fn size_or_inf(value: &str) -> Result<usize, String> {
    // UCX reads -1 as the largest size.
    if value.eq_ignore_ascii_case("inf") || value == "-1" {
        return Ok(usize::MAX);
    }
    size(value).map_err(|right| right + "; or inf")
}

/// As in UCX, a value with no key is for whichever key isn't given.
fn thresholds(value: &str) -> Result<Thresholds, String> {
    let [mut both, mut intra, mut inter] = [None; 3];
    for item in value.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (key, text) = item.split_once(':').unwrap_or(("", item));
        let place = match &*key.trim().to_ascii_lowercase() {
            "" => &mut both,
            "intra" => &mut intra,
            "inter" => &mut inter,
            _ => return Err(expected("one threshold, or two such as intra:8K,inter:auto")),
        };
        if place.is_some() {
            return Err("a comma parts two thresholds, and each distance may have only one".into());
        }
        *place = Some(match text.trim() {
            text if text.eq_ignore_ascii_case("auto") => None,
            text => Some(size_or_inf(text).map_err(|right| right + ", or auto")?),
        });
    }
    Ok(Thresholds { intra: intra.or(both).flatten(), inter: inter.or(both).flatten() })
}

/// UCX takes 0 to mean that data go by messages, which also use one rail.
fn rails(value: &str) -> Result<usize, String> {
    if value.eq_ignore_ascii_case("inf") || value.eq_ignore_ascii_case("auto") {
        return Ok(usize::MAX);
    }
    value.parse().map(|count: usize| count.max(1)).map_err(|_| expected("a number, such as 2"))
}

/// Only those that report no fault, and that a process can catch.
fn signal(value: &str) -> Result<Option<i32>, String> {
    let named = [
        ("USR1", libc::SIGUSR1),
        ("USR2", libc::SIGUSR2),
        ("HUP", libc::SIGHUP),
        ("INT", libc::SIGINT),
        ("QUIT", libc::SIGQUIT),
        ("TERM", libc::SIGTERM),
        ("ALRM", libc::SIGALRM),
        ("CONT", libc::SIGCONT),
        ("TSTP", libc::SIGTSTP),
        ("URG", libc::SIGURG),
        ("WINCH", libc::SIGWINCH),
        ("PWR", libc::SIGPWR),
    ];
    if value == "0" || value.eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    let (first, last, upper) = (libc::SIGRTMIN(), libc::SIGRTMAX(), value.to_ascii_uppercase());
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let offset = |base| match name.strip_prefix(base)? {
        "" => Some(0),
        signed => signed.starts_with(['+', '-']).then(|| signed.parse::<i8>().ok())?.map(i32::from),
    };
    let is_real_time = |number: &i32| (first..=last).contains(number);
    let number = name.parse().ok();
    let by_name = named.iter().find(|it| it.0 == name || Some(it.1) == number).map(|it| it.1);
    let real_time = offset("RTMIN").map(|it| first + it).or(offset("RTMAX").map(|it| last + it));
    by_name.or(real_time.or(number).filter(is_real_time)).map(Some).ok_or_else(|| {
        let names = named.map(|(name, _)| name).join(", ");
        format!("expected one of {names} or RTMIN+n, by name or number; or off")
    })
}

fn duration(value: &str) -> Result<Duration, String> {
    units::parse_duration(value).map_err(expected)
}

fn timeout(value: &str) -> Result<Duration, String> {
    let timeout = duration(value)?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    allowed.contains(&timeout).then_some(timeout).ok_or_else(|| expected("a time from 100ms to 1h"))
}

fn rc_number(
    config: Config,
    value: &str,
    most: u8,
    set: fn(uct_verbs::Config, u8) -> uct_verbs::Config,
) -> Result<Config, String> {
    let number = |value: &str| {
        let hexadecimal = value.strip_prefix("0x").or(value.strip_prefix("0X"));
        let number = hexadecimal.map_or(value.parse(), |digits| u8::from_str_radix(digits, 16));
        let number = number.ok().filter(|number| *number <= most);
        number.ok_or_else(|| format!("expected a number from 0 to {most}"))
    };
    rc_or_auto(config, value, number, set)
}

fn rc_or_auto<T>(
    config: Config,
    value: &str,
    parse: impl Fn(&str) -> Result<T, String>,
    set: fn(uct_verbs::Config, T) -> uct_verbs::Config,
) -> Result<Config, String> {
    if value.eq_ignore_ascii_case("auto") {
        return Ok(config);
    }
    let value = parse(value).map_err(|right| right + ", or auto")?;
    Ok(Config { rc: set(config.rc, value), ..config })
}

/// UCX takes only the hexadecimal form, so `8001` is refused rather than guessed at.
fn partition(value: &str) -> Result<u16, String> {
    let digits = value.strip_prefix("0x").or(value.strip_prefix("0X"));
    let key = digits.and_then(|digits| u16::from_str_radix(digits, 16).ok());
    key.filter(|key| key & 0x7fff != 0).ok_or_else(|| expected("a partition key such as 0x8001"))
}

fn families(value: &str) -> Result<Vec<Family>, String> {
    let known = [("inet", Family::V4), ("inet6", Family::V6)];
    match List::parse(value) {
        List::Only(names) => names.into_iter().map(|name| one_of(name, &known)).collect(),
        _ => Err(expected("inet, inet6 or both, best first")),
    }
}

fn ports(value: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = value.split_once('-').unwrap_or((value, value));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last && (first > 0 || last == 0) => Ok(first..=last),
        _ => Err(expected("a port, a range within 1-65535 such as 7000-7099, or 0 for any")),
    }
}
