//! `ucp_context_h`, and what the library says about itself.

use std::{
    ffi::{CString, c_char, c_uint},
    sync::Arc,
};

use rucx::Order;

use crate::{
    abi::*,
    config::Config,
    request::{self, Shape},
    snapshots,
    status::{Failure, Out, Result, given, not_null, status},
    text,
};

/// The handle is an `Arc`'s pointer, and workers hold clones.
pub(crate) struct Context {
    pub(crate) core: rucx::Context,
    pub(crate) name: String,
    /// The minor version of the header that the caller was built with.
    pub(crate) api_minor: c_uint,
    /// The caller has said that it will wait for workers' descriptors.
    pub(crate) may_sleep: bool,
    pub(crate) requests: Shape,
    /// `RUCX_PROGRESS_THREAD`, if it was given.
    pub(crate) progress_thread: Option<bool>,
    pub(crate) order: Order,
    /// The port that runs the atomics on regions, with `UCX_ATOMIC_MODE=device`.
    pub(crate) atomic_device: Option<String>,
    /// For each of the core's domains, its transport and device under UCX's names.
    pub(crate) resources: Vec<[CString; 2]>,
}

/// Programs ask for features that they never use, so it is the calls that are refused.
fn check_features(features: u64) -> Result<()> {
    const KNOWN: u64 = UCP_FEATURE_TAG
        | UCP_FEATURE_RMA
        | UCP_FEATURE_AMO32
        | UCP_FEATURE_AMO64
        | UCP_FEATURE_WAKEUP
        | UCP_FEATURE_STREAM
        | UCP_FEATURE_AM
        | UCP_FEATURE_EXPORTED_MEMH
        | UCP_FEATURE_DEVICE;
    match features & !KNOWN {
        0 => Ok(()),
        unknown => Err(Failure::unsupported(format!(
            "this library is rucx, which doesn't know the features {unknown:#x}"
        ))),
    }
}

/// Programs choose whether to use UCX by these names, and print them.
fn ucx_names(domain: &dyn rucx::transport::Domain) -> [CString; 2] {
    let names = match domain.name() {
        "shm" => ["posix", "memory"],
        "self" => ["self", "memory"],
        "rc" => ["rc_verbs", domain.device()],
        other => [other, domain.device()],
    };
    names.map(|name| CString::new(name).unwrap_or_default())
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_get_version(
    major: Out<'_, c_uint>,
    minor: Out<'_, c_uint>,
    release: Out<'_, c_uint>,
) {
    for (out, number) in [major, minor, release].into_iter().zip(API_VERSION) {
        out.map(|out| out.write(number));
    }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_lib_query(attr: *mut LibAttr) -> Status {
    status("ucp_lib_query", || {
        not_null(attr, "the attributes")?;
        fill!(attr.max_thread_level if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL => UCS_THREAD_MODE_MULTI);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_init_version(
    api_major: c_uint,
    api_minor: c_uint,
    params: *const Params,
    config: Option<&Config>,
    out: Out<'_, *const Context>,
) -> Status {
    status("ucp_init", || {
        let config = config.cloned().map_or_else(|| Config::read(None, None), Ok)?;
        let out = given(out, "the place for the context")?;
        not_null(params, "the parameters")?;
        let features = given(field!(params.features if UCP_PARAM_FIELD_FEATURES), "features")?;
        check_features(features)?;
        let requests = Shape::new(
            field!(params.request_size if UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            field!(params.request_init if UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            field!(params.request_cleanup if UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        )?;
        let name = field!(params.name if UCP_PARAM_FIELD_NAME);
        let core = config.open()?;
        config.snapshot_signal().map_or(Ok(()), snapshots::print_on)?;
        let port = core.domains().iter().find(|it| it.name() == "rc" && config.device_atomics());
        let context = Context {
            atomic_device: port.map(|port| port.device().to_owned()),
            resources: core.domains().iter().map(|domain| ucx_names(&**domain)).collect(),
            core,
            // SAFETY: the caller's promise.
            name: unsafe { text::name_or_default(name, "context") },
            api_minor,
            may_sleep: features & UCP_FEATURE_WAKEUP != 0,
            requests,
            progress_thread: config.progress_thread(),
            order: config.order(),
        };
        tracing::info!(
            target: "libucp",
            "rucx {} opened a context for API {api_major}.{api_minor}, with {}",
            env!("CARGO_PKG_VERSION"),
            context.resource_names().collect::<Vec<_>>().join(" "),
        );
        out.write(Arc::into_raw(Arc::new(context)));
        Ok(())
    })
}

impl Context {
    /// Each resource as `transport/device`.
    pub(crate) fn resource_names(&self) -> impl Iterator<Item = String> {
        self.resources.iter().map(|names| names.each_ref().map(|it| it.to_string_lossy()).join("/"))
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_cleanup(context: *const Context) {
    status("ucp_cleanup", || {
        not_null(context, "the context")?;
        // SAFETY: the handle came from `Arc::into_raw`, and the caller gives it up.
        drop(unsafe { Arc::from_raw(context) });
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_context_query(
    context: Option<&Context>,
    attr: *mut ContextAttr,
) -> Status {
    status("ucp_context_query", || {
        let context = given(context, "the context")?;
        not_null(attr, "the attributes")?;
        fill!(attr.request_size if UCP_ATTR_FIELD_REQUEST_SIZE => request::PREFIX_LEN);
        fill!(attr.thread_mode if UCP_ATTR_FIELD_THREAD_MODE => UCS_THREAD_MODE_MULTI);
        fill!(attr.memory_types if UCP_ATTR_FIELD_MEMORY_TYPES => 1 << UCS_MEMORY_TYPE_HOST);
        fill!(attr.name if UCP_ATTR_FIELD_NAME => text::to_name(&context.name));
        fill!(attr.device_counter_size if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE => 0);
        Ok(())
    })
}
