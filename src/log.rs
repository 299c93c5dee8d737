//! A `tracing` subscriber that prints one line for each event to standard error.

use std::{
    fmt::{self, Write as _},
    io::{self, Write as _},
    time::Instant,
};

use tracing::{
    Event, Metadata, Subscriber,
    field::Field,
    level_filters::LevelFilter,
    span::{Attributes, Id, Record},
};

/// Does nothing if the process has a subscriber already.
pub(crate) fn install(level: LevelFilter) {
    let _ = tracing::subscriber::set_global_default(Stderr { level, start: Instant::now() });
}

struct Stderr {
    level: LevelFilter,
    start: Instant,
}

impl Subscriber for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        let (seconds, about) = (self.start.elapsed().as_secs_f64(), event.metadata());
        let (pid, level, target) = (std::process::id(), about.level(), about.target());
        let mut text = format!("[rucx {pid} {seconds:.6}] {level} {target}:");
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, " {value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        // One write, so that the lines of processes that share a terminal stay whole.
        let _ = io::stderr().write_all(one_line(&text).as_bytes());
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
