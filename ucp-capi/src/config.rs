//! `ucp_config_t`: settings from a file, the environment and the program, in rising precedence.

use std::{
    collections::BTreeMap,
    env,
    ffi::{c_char, c_uint},
    fmt::Write as _,
    fs, io,
};

use rucx::ErrorKind;

use crate::{
    abi::*,
    status::{Failure, Out, Result, given, status},
    text,
};

const LOG_LEVEL: &str = "UCX_LOG_LEVEL";

#[derive(Clone, Default)]
pub(crate) struct Config {
    rucx: rucx::Config,
    /// What has been set, by full name.
    applied: BTreeMap<String, String>,
    ignored: BTreeMap<String, String>,
}

impl Config {
    /// Variables that start with `<prefix>_` overrule those that don't.
    pub(crate) fn read(prefix: Option<&str>, file: Option<&str>) -> Result<Self> {
        let environment: Vec<_> = env::vars_os()
            .map(|(name, value)| [name, value].map(|it| it.to_string_lossy().into_owned()))
            .collect();
        let mut config = Self::default();
        let read = config.apply_all(file, &environment, prefix);
        // Also on failure, so that the reason is seen.
        config.rucx.log_to_stderr();
        read.map(|()| config)
    }

    pub(crate) fn apply_all(
        &mut self,
        file: Option<&str>,
        environment: &[[String; 2]],
        prefix: Option<&str>,
    ) -> Result<()> {
        let contents = file.map(read_file).transpose()?.unwrap_or_default();
        let from_file = contents.lines().filter_map(|line| line.split_once('='));
        let plain = environment.iter().map(|[name, value]| (name.as_str(), value.as_str()));
        let prefixed = plain.clone().filter_map(|(name, value)| {
            Some((name.strip_prefix(prefix?)?.strip_prefix('_')?, value))
        });
        from_file
            .chain(plain)
            .chain(prefixed)
            .map(|(name, value)| (name.trim(), value))
            .filter(|(name, _)| name.starts_with("UCX_") || name.starts_with("RUCX_"))
            .try_for_each(|(name, value)| self.set(name, value.trim()))
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let outcome = match (name, log_level(value)) {
            (LOG_LEVEL, _) if self.applied.contains_key("RUCX_LOG") => Ok(()),
            (LOG_LEVEL, Some(level)) => self.rucx.set("RUCX_LOG", level),
            _ => self.rucx.set(name, value),
        };
        let list = match outcome {
            Ok(()) => &mut self.applied,
            Err(error) if error.kind() == ErrorKind::Unsupported && name.starts_with("UCX_") => {
                &mut self.ignored
            }
            Err(error) => return Err(Failure::invalid(error.to_string())),
        };
        list.insert(name.to_owned(), value.to_owned());
        Ok(())
    }

    pub(crate) fn open(&self) -> Result<rucx::Context> {
        for (name, value) in &self.ignored {
            tracing::debug!(target: "libucp", "{name}={value:?} has no meaning here, and is ignored");
        }
        self.rucx.open().map_err(|error| match error.kind() {
            ErrorKind::Unsupported => Failure::new(UCS_ERR_NO_DEVICE, error.to_string()),
            _ => error.into(),
        })
    }

    /// Whether workers may get a thread of their own, whatever their thread mode.
    pub(crate) fn mentions_progress_thread(&self) -> bool {
        self.applied.contains_key("RUCX_PROGRESS_THREAD")
    }

    /// Every setting, in the form that a configuration file takes.
    pub(crate) fn listing(&self) -> String {
        let mut listing = String::new();
        for name in rucx::Config::variables().chain([LOG_LEVEL]) {
            let value = self.applied.get(name).map_or("", String::as_str);
            let _ = writeln!(listing, "{name}={}", value.escape_debug());
        }
        for (name, value) in &self.ignored {
            let _ =
                writeln!(listing, "# ignored: {}={}", name.escape_debug(), value.escape_debug());
        }
        listing
    }
}

fn read_file(path: &str) -> Result<String> {
    match fs::read(path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(Failure::new(UCS_ERR_IO_ERROR, format!("can't read {path:?}: {error}"))),
    }
}

/// The `RUCX_LOG` level for one of UCX's.
fn log_level(theirs: &str) -> Option<&'static str> {
    Some(match theirs.to_ascii_lowercase().as_str() {
        "fatal" => "off",
        "error" => "error",
        "warn" => "warn",
        "diag" | "info" => "info",
        "debug" => "debug",
        "trace" | "req" | "data" | "async" | "func" | "poll" => "trace",
        _ => return None,
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_config_read(
    prefix: *const c_char,
    file: *const c_char,
    out: Out<'_, Box<Config>>,
) -> Status {
    status("ucp_config_read", || {
        // SAFETY: the caller's promise.
        let (prefix, file) = unsafe { (text::read(prefix), text::read(file)) };
        let config = Config::read(prefix.as_deref(), file.as_deref())?;
        given(out, "the place for the configuration")?.write(Box::new(config));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_config_release(config: Option<Box<Config>>) {
    drop(config);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_config_modify(
    config: Option<&mut Config>,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    status("ucp_config_modify", || {
        // SAFETY: the caller's promise.
        let (name, value) = unsafe { (text::read(name), text::read(value)) };
        let (name, value) = (given(name, "the name")?, given(value, "the value")?);
        let name = if name.starts_with("RUCX_") { name } else { format!("UCX_{name}") };
        given(config, "the configuration")?.set(&name, &value)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_config_print(
    config: Option<&Config>,
    stream: *mut libc::FILE,
    title: *const c_char,
    flags: c_uint,
) {
    status("ucp_config_print", || {
        let mut page = String::new();
        if flags & UCS_CONFIG_PRINT_HEADER != 0 {
            // SAFETY: the caller's promise.
            page = format!("#\n# {}\n#\n", unsafe { text::read(title) }.unwrap_or_default());
        }
        if flags & UCS_CONFIG_PRINT_CONFIG != 0 {
            page += &given(config, "the configuration")?.listing();
        }
        // SAFETY: the caller's promise.
        unsafe { text::print(&page, stream) }
    });
}
