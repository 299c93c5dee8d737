//! Settings by the names of their environment variables.

use std::{ops::RangeInclusive, time::Duration};

use tracing::level_filters::LevelFilter;
use uct_tcp::Family;

use super::{Config, List, Selection, wrong_value};
use crate::{Error, ErrorKind, Result, units};

/// Applies a value that is trimmed and not empty, or says what would be right.
type Apply = fn(Config, &str) -> Result<Config, String>;

const VARIABLES: &[(&str, Apply)] = &[
    ("UCX_TLS", |config, value| Selection::parse(value).map(|_| config.transports(value))),
    ("UCX_NET_DEVICES", |config, value| List::parse(value).map(|_| config.net_devices(value))),
    ("UCX_IB_GID_INDEX", |config, value| {
        rc_number(config, value, 255, uct_verbs::Config::gid_index)
    }),
    ("UCX_IB_SL", |config, value| rc_number(config, value, 15, uct_verbs::Config::service_level)),
    ("UCX_IB_TRAFFIC_CLASS", |config, value| {
        rc_number(config, value, 255, uct_verbs::Config::traffic_class)
    }),
    ("UCX_TCP_AF_PRIO", |config, value| {
        Ok(Config { tcp: config.tcp.families(families(value)?), ..config })
    }),
    ("UCX_TCP_PORT_RANGE", |config, value| {
        Ok(Config { tcp: config.tcp.ports(ports(value)?), ..config })
    }),
    ("RUCX_TIMEOUT", |config, value| Ok(config.timeout(timeout(value)?))),
    ("RUCX_BATCHING", |config, value| Ok(config.batching(switch(value)?))),
    ("RUCX_SHM_ALWAYS_FENCE", |config, value| {
        Ok(Config { shm: config.shm.always_fence(switch(value)?), ..config })
    }),
    ("RUCX_PROGRESS_THREAD", |config, value| Ok(config.progress_thread(switch(value)?))),
    ("RUCX_SPIN", |config, value| Ok(config.spin(units::parse_duration(value).map_err(expected)?))),
    ("RUCX_MAX_MESSAGE", |config, value| {
        Ok(config.max_message(units::parse_size(value).map_err(expected)?))
    }),
    ("RUCX_LOG", |config, value| Ok(Config { log: Some(level(value)?), ..config })),
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    VARIABLES.iter().map(|(name, _)| *name)
}

pub(super) fn set(config: &mut Config, name: &str, value: &str) -> Result<()> {
    let Some((name, apply)) = VARIABLES.iter().find(|(it, _)| it.eq_ignore_ascii_case(name)) else {
        let right = names().collect::<Vec<_>>().join(", ");
        let message = format!("{name:?} is not a setting of rucx, which has {right}");
        return Err(Error::new(ErrorKind::Unsupported, message));
    };
    if !value.trim().is_empty() {
        *config = apply(config.clone(), value.trim())
            .map_err(|problem| wrong_value(name, value, &problem))?;
    }
    Ok(())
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

fn timeout(value: &str) -> Result<Duration, String> {
    let timeout = units::parse_duration(value).map_err(expected)?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    allowed.contains(&timeout).then_some(timeout).ok_or_else(|| expected("a time from 100ms to 1h"))
}

fn rc_number(
    config: Config,
    value: &str,
    most: u8,
    set: fn(uct_verbs::Config, u8) -> uct_verbs::Config,
) -> Result<Config, String> {
    match value.parse() {
        Ok(number) if number <= most => Ok(Config { rc: set(config.rc, number), ..config }),
        _ if value.eq_ignore_ascii_case("auto") => Ok(config),
        _ => Err(format!("expected a number from 0 to {most}, or auto")),
    }
}

fn families(value: &str) -> Result<Vec<Family>, String> {
    let known = [("inet", Family::V4), ("inet6", Family::V6)];
    match List::parse(value) {
        Ok(List::Only(names)) => names.into_iter().map(|name| one_of(name, &known)).collect(),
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
