//! The `_print_info` calls.

use std::{ffi::c_char, fmt::Write as _};

use rucx::Rights;

use crate::{
    context::Context,
    endpoint::Endpoint,
    status::{Failure, Result, given, status},
    text,
    worker::Worker,
};

/// Prints lines as the comment block that UCX's tools put together.
///
/// # Safety
///
/// `stream` is null, or open for writing.
unsafe fn print(call: &str, stream: *mut libc::FILE, lines: impl FnOnce() -> Result<Vec<String>>) {
    status(call, || {
        let mut page = "#\n".to_owned();
        for line in lines()? {
            let _ = writeln!(page, "# {}", line.replace(char::is_control, " "));
        }
        // SAFETY: the caller's promise.
        unsafe { text::print(&(page + "#\n"), stream) }
    });
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_context_print_info(
    context: Option<&Context>,
    stream: *mut libc::FILE,
) {
    let lines = || {
        let context = given(context, "the context")?;
        let title = format!("UCP context {}, of rucx {}", context.name, env!("CARGO_PKG_VERSION"));
        // Open MPI parses these lines to decide whether to use the library.
        let resource = |(index, names)| {
            format!("     resource {index}  :  md {index}  dev {index}  flags -- {names}")
        };
        Ok([title].into_iter().chain(context.resource_names().enumerate().map(resource)).collect())
    };
    // SAFETY: the caller's promise.
    unsafe { print("ucp_context_print_info", stream, lines) };
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_print_info(
    worker: Option<&Worker>,
    stream: *mut libc::FILE,
) {
    let lines = || {
        let worker = given(worker, "the worker")?;
        let endpoints = worker.serial.turn().state().endpoints.count();
        Ok(vec![
            format!("UCP worker {}", worker.name),
            format!("    address: {} bytes", worker.core.address().len()),
            format!("    endpoints: {endpoints}"),
        ])
    };
    // SAFETY: the caller's promise.
    unsafe { print("ucp_worker_print_info", stream, lines) };
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_print_info(
    endpoint: Option<&Endpoint>,
    stream: *mut libc::FILE,
) {
    let lines = || {
        let endpoint = given(endpoint, "the endpoint")?;
        let lanes = endpoint.core.lanes()?.into_iter().map(|lane| {
            format!("    {}/{}: {:?}, {}", lane.transport, lane.device, lane.status, lane.reason)
        });
        Ok([format!("UCP endpoint {}", endpoint.name)].into_iter().chain(lanes).collect())
    };
    // SAFETY: the caller's promise.
    unsafe { print("ucp_ep_print_info", stream, lines) };
}

/// The bytes in `4096`, `64k` or `1m,host`.
fn parse_spec(spec: &str) -> Option<usize> {
    let size = spec.strip_suffix(",host").unwrap_or(spec).to_ascii_lowercase();
    let (number, unit) =
        size.split_at(size.find(|c: char| !c.is_ascii_digit()).unwrap_or(size.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|it| *it == unit.trim_end_matches('b'))?;
    number.parse::<usize>().ok()?.checked_mul(1 << (10 * power))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_mem_print_info(
    spec: *const c_char,
    context: Option<&Context>,
    stream: *mut libc::FILE,
) {
    // SAFETY: the caller's promise.
    let spec = unsafe { text::read(spec) };
    let lines = || {
        let spec = given(spec, "the size")?;
        let len = parse_spec(&spec).ok_or_else(|| {
            Failure::invalid(format!("{spec:?} is not a size of host memory, such as 64k"))
        })?;
        let region = given(context, "the context")?.core.allocate(len, Rights::ALL)?;
        let summary = format!(
            "UCP memory: {len} bytes allocated, with a key of {} bytes",
            region.key().len()
        );
        let unpinned = region.pin_errors().map(|error| format!("    not pinned: {error}"));
        Ok([summary].into_iter().chain(unpinned).collect())
    };
    // SAFETY: the caller's promise.
    unsafe { print("ucp_mem_print_info", stream, lines) };
}

#[test]
fn a_memory_spec_is_a_size_of_host_memory() {
    let specs = ["32768", "64K", "1mb,host", "1m,cuda", "k", "99999999999t"];
    assert_eq!(
        specs.map(parse_spec),
        [Some(32768), Some(64 << 10), Some(1 << 20), None, None, None]
    );
}
