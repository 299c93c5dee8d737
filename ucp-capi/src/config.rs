//! `ucp_config_t`: settings from files, the environment and the program, in rising precedence.

use std::{
    ffi::{c_char, c_uint},
    fmt::Write as _,
    path::Path,
};

use rucx::{ErrorKind, Order, Source};

use crate::{
    abi::*,
    status::{Failure, Out, Result, given, status},
    text,
};

/// Where programs built for UCX expect another default than Rust's.
const DEFAULTS: [(&str, &str); 1] = [("UCX_NET_DEVICES", "all")];

#[derive(Clone)]
pub(crate) struct Config {
    rucx: rucx::Config,
    /// Why the program's `TLS` leaves no transport. As in UCX it is `ucp_init` that fails, since programs take
    /// an error from `ucp_config_modify` for an unknown name, and go on with transports that they didn't want.
    no_transport: Option<String>,
}

impl Config {
    /// Variables that start with `<prefix>_` overrule those that don't.
    pub(crate) fn read(prefix: Option<&str>, file: Option<&str>) -> Result<Self> {
        let mut rucx = rucx::Config::default();
        for (name, value) in DEFAULTS {
            rucx.set_from(name, value, Source::Default)?;
        }
        let read = rucx.read(file.map(Path::new), prefix);
        // Also on failure, so that the reason is seen.
        rucx.start_logging();
        read.map(|()| Self { rucx, no_transport: None }).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => error.into(),
            _ => Failure::new(UCS_ERR_IO_ERROR, error.to_string()),
        })
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let outcome = self.rucx.modify(name, value).map_err(|error| error.to_string());
        if name == "UCX_TLS" {
            self.no_transport = outcome.err();
            return Ok(());
        }
        outcome.map_err(Failure::invalid)
    }

    pub(crate) fn open(&self) -> Result<rucx::Context> {
        if let Some(reason) = &self.no_transport {
            return Err(Failure::new(UCS_ERR_NO_DEVICE, reason));
        }
        for setting in self.rucx.settings().into_iter().filter(|it| it.is_ignored) {
            let (name, value) = (setting.name, setting.value);
            tracing::debug!(target: "libucp", "{name}={value:?} has no meaning here, and is ignored");
        }
        self.rucx.open().map_err(|error| match error.kind() {
            ErrorKind::Unsupported => Failure::new(UCS_ERR_NO_DEVICE, error.to_string()),
            _ => error.into(),
        })
    }

    /// The value of `RUCX_PROGRESS_THREAD`, if it was given.
    pub(crate) fn progress_thread(&self) -> Option<bool> {
        self.rucx.chosen_progress_thread()
    }

    /// Open MPI counts on program order with no fence, so that is the default.
    pub(crate) fn order(&self) -> Order {
        if self.rucx.protocols().c_program_order { Order::Program } else { Order::Relaxed }
    }

    pub(crate) fn device_atomics(&self) -> bool {
        self.rucx.protocols().device_atomics
    }

    pub(crate) fn snapshot_signal(&self) -> Option<i32> {
        self.rucx.snapshot_signal()
    }

    /// The settings, in the form of a `ucx.conf`. UCXX takes every line for `UCX_NAME=value`, so
    /// there are no comments, and ours appear only if they were set.
    fn listing(&self) -> String {
        let mut listing = String::new();
        for setting in self.rucx.settings() {
            if setting.name.starts_with("UCX_") || setting.source != Source::Default {
                let line = format!("{}={}", setting.name, setting.value);
                let _ = writeln!(listing, "{}", line.replace(char::is_control, " "));
            }
        }
        listing
    }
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
