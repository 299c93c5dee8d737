//! A `tracing` subscriber that prints one line for each event, to standard error or `UCX_LOG_FILE`.

use std::{
    env,
    fmt::{self, Write as _},
    fs::File,
    io::{self, Write as _},
    path::{self, PathBuf},
    process,
    sync::OnceLock,
    time::Instant,
};

use tracing::{
    Event, Level, Metadata, Subscriber,
    field::Field,
    level_filters::LevelFilter,
    span::{Attributes, Id, Record},
    subscriber::NoSubscriber,
};

pub(crate) struct Printer {
    level: LevelFilter,
    start: Instant,
    output: Output,
}

enum Output {
    Stderr,
    Stdout,
    /// Opened for the first line, so that a quiet job leaves no empty file for each rank.
    File(PathBuf, OnceLock<Option<File>>),
}

impl Printer {
    /// `file` is the value of `UCX_LOG_FILE`.
    pub(crate) fn new(level: LevelFilter, file: &str) -> Self {
        let output = match &*file.to_ascii_lowercase() {
            "" | "stderr" => Output::Stderr,
            "stdout" => Output::Stdout,
            _ => {
                let name = file_name(file);
                Output::File(path::absolute(&name).unwrap_or(name.into()), OnceLock::new())
            }
        };
        Self { level, start: Instant::now(), output }
    }

    /// Does nothing if the process has a subscriber already.
    pub(crate) fn install(self) {
        let _ = tracing::subscriber::set_global_default(self);
    }

    /// Warns of a mistake in the settings. It is printed even if the program has no subscriber,
    /// since whoever made the mistake may have no way to add one.
    pub(crate) fn warn(&self, message: &str) {
        if !tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
            tracing::warn!(target: "rucx::config", "{message}");
        } else if Level::WARN <= self.level {
            self.print(Level::WARN, "rucx::config", &format!(" {message}"));
        }
    }

    fn line(&self, level: Level, target: &str, text: &str) -> String {
        let (pid, seconds) = (process::id(), self.start.elapsed().as_secs_f64());
        one_line(&format!("[rucx {pid} {seconds:.6}] {level} {target}:{text}"))
    }

    /// One write, so that the lines of processes that share a terminal or a file stay whole.
    fn print(&self, level: Level, target: &str, text: &str) {
        let line = self.line(level, target, text);
        let is_written = match &self.output {
            Output::Stderr => false,
            Output::Stdout => io::stdout().write_all(line.as_bytes()).is_ok(),
            Output::File(path, file) => {
                let complain = |cause| {
                    let text = format!(" can't open {path:?}, which UCX_LOG_FILE names: {cause}");
                    let line = self.line(Level::WARN, module_path!(), &text);
                    let _ = io::stderr().write_all(line.as_bytes());
                };
                let open = || File::options().append(true).create(true).open(path);
                let file = file.get_or_init(|| open().map_err(complain).ok());
                file.as_ref().is_some_and(|mut file| file.write_all(line.as_bytes()).is_ok())
            }
        };
        if !is_written {
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
}

/// Replaces UCX's placeholders, and leaves any other `%` as it is.
fn file_name(template: &str) -> String {
    let value = |letter| {
        Some(match letter {
            'p' => process::id().to_string(),
            'h' => rustix::system::uname().nodename().to_string_lossy().split('.').next()?.into(),
            'u' => env::var("USER").ok()?,
            'i' => rustix::process::geteuid().as_raw().to_string(),
            'e' => env::current_exe().ok()?.file_name()?.to_string_lossy().into_owned(),
            _ => return None,
        })
    };
    let mut pieces = template.split('%');
    let mut name = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let _ = match piece.chars().next().and_then(value) {
            Some(value) => write!(name, "{value}{}", &piece[1..]),
            None => write!(name, "%{piece}"),
        };
    }
    name
}

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, " {value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        self.print(*event.metadata().level(), event.metadata().target(), &text);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

/// Escapes control characters, so that text from a peer can't forge a line or drive the terminal.
fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len() + 1);
    for c in text.chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line + "\n"
}

#[test]
fn control_characters_are_escaped() {
    assert_eq!(one_line("µ\n\x1b[2J"), "µ\\n\\u{1b}[2J\n");
}

#[test]
fn only_known_placeholders_are_replaced() {
    assert_eq!(file_name("%µ/100%.%p.log%"), format!("%µ/100%.{}.log%", process::id()));
}
