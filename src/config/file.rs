//! `ucx.conf`: where UCX looks for it, and what its lines mean.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use configparser::ini::Ini;

use super::{
    conditions::Condition,
    invalid,
    list::advice,
    sources::{Found, Source, is_setting},
    variables,
};
use crate::{Error, Result};

const MAX_LEN: u64 = 1 << 20;

/// The files that exist, each once, and the one that wins last.
pub(super) fn find() -> Vec<PathBuf> {
    let from_variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let folders = [PathBuf::from("/etc/ucx")]
        .into_iter()
        .chain(installations().into_iter().map(|prefix| prefix.join("etc/ucx")))
        .chain(["HOME", "UCX_CONFIG_DIR"].into_iter().filter_map(from_variable))
        .chain([".".into()]);
    let mut files = Vec::new();
    for file in folders.filter_map(|folder| folder.join("ucx.conf").canonicalize().ok()) {
        files.retain(|earlier| *earlier != file);
        files.extend(file.is_file().then_some(file));
    }
    files
}

/// The prefix of the UCX that this program was built for, if it loads that one's `libucs`; and then
/// ours, if this is `libucp.so` or the command.
fn installations() -> Vec<PathBuf> {
    let maps = fs::read("/proc/thread-self/maps").unwrap_or_default();
    let mapped = maps.split(|byte| *byte == b'\n').filter_map(|line| {
        let start = line.iter().position(|byte| *byte == b'/')?;
        Some(Path::new(OsStr::from_bytes(&line[start..])))
    });
    let prefix_of = |is_wanted: fn(&str) -> bool| {
        let is_it = |path: &&Path| path.file_name().and_then(OsStr::to_str).is_some_and(is_wanted);
        Some(mapped.clone().find(is_it)?.parent()?.parent()?.to_owned())
    };
    let ucx = prefix_of(|name| name.starts_with("libucs.so"));
    let ours = prefix_of(|name| name == "rucx" || name == "libucp.so" || name == "libucp.so.0");
    ucx.into_iter().chain(ours).collect()
}

/// A file that doesn't exist has no settings.
pub(super) fn read(path: &Path, found: &mut Found) -> Result<()> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_LEN + 1).read_to_end(&mut bytes)) {
        Ok(len) if len as u64 > MAX_LEN => {
            Err(invalid(format!("{path:?} is not read, because it is longer than 1 MiB")))
        }
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Error::from(uct_core::Error::os(format!("read {path:?}"), cause)))
        }
        _ => {
            parse(&bytes, path, &Condition::of_this_host, found);
            Ok(())
        }
    }
}

/// As in UCX, a condition that fails skips the rest of its section, and a line that makes no sense
/// spoils no other. `host` gives the value that a condition is compared with.
pub(super) fn parse(
    bytes: &[u8],
    path: &Path,
    host: &dyn Fn(Condition) -> String,
    found: &mut Found,
) {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut applies = true;
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let source = Source::File(path.to_owned(), number);
        let advice = match Line::parse(line) {
            Line::Empty => continue,
            Line::Section { is_whole } => {
                applies = true;
                if is_whole {
                    continue;
                }
                String::new()
            }
            Line::Unclosed => String::new(),
            _ if !applies => continue,
            Line::Pair(name, value) if is_setting(&name) => {
                found.add(&name, value.into(), source);
                continue;
            }
            Line::Pair(name, pattern) => match Condition::named(&name) {
                Some(condition) => {
                    let matches = Condition::matches(&pattern, &host(condition));
                    applies = matches.as_ref().is_ok_and(|it| *it);
                    let Err(error) = matches else { continue };
                    format!(" and the rest of its section: {}", error.msg)
                }
                None => {
                    advice(&name, variables::names().chain(Condition::ALL.map(Condition::name)))
                }
            },
            Line::Other => String::new(),
        };
        found.warnings.push(format!(
            "{source}: skipping {:?}{advice}; expected UCX_NAME=value, a condition or a [section]",
            line.trim().chars().take(80).collect::<String>()
        ));
    }
}

enum Line {
    Empty,
    /// As in UCX, one with more behind it still ends the section before, and one that isn't closed doesn't.
    Section {
        is_whole: bool,
    },
    Unclosed,
    Pair(String, String),
    Other,
}

impl Line {
    /// The parser gets one line at a time, because it returns a map, and order matters here.
    fn parse(line: &str) -> Self {
        if line.trim_start().starts_with('[') {
            let Some((_, rest)) = line.split_once(']') else { return Self::Unclosed };
            return Self::Section { is_whole: without_comment(rest).trim().is_empty() };
        }
        let mut parser = Ini::new_cs();
        parser.set_comment_symbols(&[]);
        let Ok(sections) = parser.read(without_comment(line).to_owned()) else {
            return Self::Other;
        };
        match sections.into_values().next().map(|pairs| pairs.into_iter().next()) {
            None | Some(None) => Self::Empty,
            Some(Some((name, Some(value)))) => Self::Pair(name, value),
            Some(Some((_, None))) => Self::Other,
        }
    }
}

/// A comment starts a line or follows a space, so that a file's name may have a `#`.
fn without_comment(line: &str) -> &str {
    let is_start = |at: &usize| line[..*at].chars().next_back().is_none_or(char::is_whitespace);
    &line[..line.match_indices([';', '#']).map(|it| it.0).find(is_start).unwrap_or(line.len())]
}
