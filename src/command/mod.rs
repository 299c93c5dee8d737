//! Picks the subcommand, and turns its outcome into an exit status.

mod info;
mod output;
mod perf;
mod run;

use std::{fmt, process::ExitCode, sync::Arc};

use lexopt::{Arg, Parser};
use rucx::{Config, transport::Domain};

use self::perf::Subcommand;

const HELP: &str = "\
One-sided and two-sided communication over RDMA, shared memory and TCP.

Usage:
  rucx                  Start a second process, and time and check each kind of operation
  rucx perf [OPTIONS]   Time the operations, sizes and transports of your choice
  rucx info [--json]    Show each transport or why it is unavailable, and each setting
  rucx report           Check and time RDMA between two hosts, and describe both
  rucx run -- COMMAND   Run a program or an MPI job that was built for UCX on rucx

Options:
  -h, --help            Show this; `rucx perf --help` and the like say more
  -V, --version         Show the version

UCX_TLS and UCX_NET_DEVICES choose transports and devices. RUCX_LOG=debug shows what happens.";

/// Why the command stopped early.
#[derive(Debug)]
enum Stop {
    Usage(String),
    Failed(String),
    /// Nobody reads the output any more, as after `| head`.
    OutputClosed,
    /// What `rucx run` started ended with this status, or couldn't start.
    Status(u8),
}

type Result<T, E = Stop> = std::result::Result<T, E>;

impl Stop {
    /// `action` completes "can't …".
    fn cant(action: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::Failed(format!("can't {action}: {cause}"))
    }
}

impl From<rucx::Error> for Stop {
    fn from(error: rucx::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<rucx::TransferError> for Stop {
    fn from(error: rucx::TransferError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<lexopt::Error> for Stop {
    fn from(error: lexopt::Error) -> Self {
        Self::Usage(error.to_string())
    }
}

/// Devices of transports that rucx doesn't have itself.
type Added = Vec<Arc<dyn Domain>>;

pub(crate) fn main(added: Added) -> ExitCode {
    let (message, status) = match run(Parser::from_env(), added) {
        Ok(()) | Err(Stop::OutputClosed) => return ExitCode::SUCCESS,
        Err(Stop::Status(status)) => return ExitCode::from(status),
        Err(Stop::Failed(message)) => (message, 1),
        Err(Stop::Usage(message)) => (message + "\nSee `rucx --help` and `rucx perf --help`.", 2),
    };
    output::note(&format!("rucx: {message}"));
    ExitCode::from(status)
}

fn run(mut arguments: Parser, added: Added) -> Result<()> {
    match arguments.next()? {
        None => perf::run(perf::Options::tour(added)),
        Some(Arg::Short('h') | Arg::Long("help")) => output::print(HELP),
        Some(Arg::Short('V') | Arg::Long("version")) => {
            output::print(concat!("rucx ", env!("CARGO_PKG_VERSION")))
        }
        Some(Arg::Value(name)) => match name.to_str() {
            Some("perf") => match perf::Options::parse(Subcommand::Perf, arguments, added)? {
                Some(options) => perf::run(options),
                None => output::print(&perf::help()),
            },
            Some("report") => match perf::Options::parse(Subcommand::Report, arguments, added)? {
                Some(options) => perf::run(options),
                None => output::print(perf::REPORT_HELP),
            },
            Some("info") => info::run(arguments, &added),
            Some("run") => run::run(arguments),
            Some("help") => match arguments.next()? {
                Some(Arg::Value(topic)) if topic == "perf" => output::print(&perf::help()),
                Some(Arg::Value(topic)) if topic == "report" => output::print(perf::REPORT_HELP),
                Some(Arg::Value(topic)) if topic == "run" => output::print(run::HELP),
                _ => output::print(HELP),
            },
            _ => Err(Stop::Usage(format!(
                "{name:?} is not a command; choose run, perf, report or info"
            ))),
        },
        Some(other) => Err(other.unexpected().into()),
    }
}

/// The settings of the environment, with warnings going to the log.
fn settings(added: &Added) -> Result<Config> {
    let config = Config::from_env()?;
    // Standard output has the results, which may be JSON.
    let mut log = config.clone();
    let is_stdout = |it: &rucx::Setting| it.value.eq_ignore_ascii_case("stdout");
    if config.settings().iter().any(|it| it.name == "UCX_LOG_FILE" && is_stdout(it)) {
        log.set("UCX_LOG_FILE", "stderr")?;
    }
    log.start_logging();
    Ok(added.iter().cloned().fold(config, Config::domain))
}

#[cfg(test)]
mod tests {
    #![expect(unsafe_code, reason = "implements a domain")]

    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use rucx::transport::{self, Setup, Transport};

    use super::*;

    /// Shared memory's messages under another name, with a count of its interfaces.
    #[derive(Debug)]
    struct Renamed(Arc<dyn Domain>, AtomicUsize);

    // SAFETY: it registers no memory.
    unsafe impl Domain for Renamed {
        fn name(&self) -> &str {
            "mine"
        }

        fn device(&self) -> &str {
            "memory"
        }

        fn open(&self, setup: &Setup) -> transport::Result<Box<dyn Transport>> {
            self.1.fetch_add(1, SeqCst);
            self.0.open(setup)
        }
    }

    #[test]
    fn every_test_runs_on_an_added_transport_within_one_process() {
        let shm = uct_shm::domains(&uct_shm::Config::default()).unwrap().remove(0);
        let mine = Arc::new(Renamed(shm, AtomicUsize::new(0)));
        let words = "perf --transport mine --one-process --sizes 100 --iterations 3".split(' ');
        run(Parser::from_args(words), vec![mine.clone()]).unwrap();
        assert_eq!(mine.1.load(SeqCst), 2);
    }
}
