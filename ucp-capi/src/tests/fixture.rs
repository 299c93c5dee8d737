//! What the tests share: contexts, workers and memory that clean up, and ways to wait.

pub(super) use std::ptr::{null, null_mut};
use std::{
    cell::RefCell,
    env,
    ffi::{CStr, CString},
    io::{self, Write as _},
    mem, process, slice,
    sync::mpsc::{self, RecvTimeoutError, TryRecvError},
    thread,
};

use tracing::subscriber::NoSubscriber;

use super::PATIENCE;
pub(super) use super::api::*;
pub(super) use crate::datatype::contiguous;
use crate::endpoint::Endpoint;

/// More than any ring or socket holds, so a put of this size can't end without its target.
pub(super) const HUGE: usize = 16 << 20;
/// The library needs no such hint.
pub(super) const UCP_OP_ATTR_FLAG_MULTI_SEND: u32 = 1 << 19;
pub(super) const FEATURES: u64 = UCP_FEATURE_TAG
    | UCP_FEATURE_RMA
    | UCP_FEATURE_AMO32
    | UCP_FEATURE_AMO64
    | UCP_FEATURE_WAKEUP
    | UCP_FEATURE_STREAM
    | UCP_FEATURE_AM;
pub(super) const PLAIN: &RequestParam = &unsafe { mem::zeroed() };
pub(super) const FORCE: &RequestParam = &RequestParam {
    op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
    flags: UCP_EP_CLOSE_FLAG_FORCE,
    ..*PLAIN
};

/// A C struct with these fields, and zero in the others.
macro_rules! c {
    ($type:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
        $type { $($field $(: $value)?,)* ..std::mem::zeroed() }
    };
}

/// Makes a test of each `unsafe fn()`, and of each `unsafe fn(Path)` for each path of its group.
macro_rules! tests {
    (once: [$($test:ident),* $(,)?], $($rest:tt)*) => {
        tests!(@ once () $($test)*);
        tests!($($rest)*);
    };
    ($(every: [$($every:ident),* $(,)?],)? served: [$($served:ident),* $(,)?],) => {
        tests!(@ mapped (super::Path::Mapped) $($($every)*)?);
        tests!(@ heap (super::Path::Heap) $($($every)*)? $($served)*);
        tests!(@ locked (super::Path::Locked) $($($every)*)? $($served)*);
        tests!(@ tcp (super::Path::Tcp) $($($every)*)? $($served)*);
    };
    (every: $every:tt,) => { tests!(every: $every, served: [],); };
    () => {};
    (@ $module:ident $arguments:tt $($test:ident)*) => {
        mod $module {$(
            #[test]
            fn $test() {
                super::within_deadline(|| unsafe { super::$test $arguments });
            }
        )*}
    };
}

pub(super) use {c, tests};

/// C's blocking calls have no deadline, so a test that hangs takes the process with it.
pub(super) fn within_deadline(test: impl FnOnce()) {
    // The errors that tests provoke would bury the results. A test of the log has its own process.
    if ["RUCX_LOG", "TEST_ROLE"].iter().all(|name| env::var_os(name).is_none()) {
        let _ = tracing::subscriber::set_global_default(NoSubscriber::new());
    }
    let (_running, ended) = mpsc::channel::<()>();
    let name = thread::current().name().unwrap_or_default().to_owned();
    thread::spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            let _ = writeln!(io::stderr(), "{name} didn't end within {PATIENCE:?}");
            process::abort();
        }
    });
    test();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    /// Shared memory, to a region that the library allocated.
    Mapped,
    /// Shared memory, to the program's own memory. The target serves it.
    Heap,
    /// The same between workers that threads may share, which have short paths of their own.
    Locked,
    Tcp,
}

impl Path {
    /// With the library's own default: a thread serves peers. Without it, a test knows what is pending.
    pub(super) fn serving(self) -> Setup {
        Setup { settings: &[], ..self.into() }
    }
}

#[track_caller]
pub(super) fn ok(status: Status) {
    assert_eq!(status, UCS_OK);
}

/// What a call that must succeed writes to its last argument.
#[track_caller]
pub(super) unsafe fn made<T>(call: impl FnOnce(*mut T) -> Status) -> T {
    let mut value = mem::zeroed();
    ok(call(&mut value));
    value
}

/// `UCS_PTR_STATUS`: a request is `UCS_INPROGRESS`.
pub(super) fn status_of(pointer: StatusPtr) -> Status {
    match pointer as isize {
        status @ -100..=0 => status as Status,
        _ => UCS_INPROGRESS,
    }
}

/// The request of a call that must not have ended yet.
#[track_caller]
pub(super) unsafe fn pending(request: StatusPtr) -> Handle {
    assert_eq!(status_of(request), UCS_INPROGRESS);
    assert_eq!(ucp_request_check_status(request), UCS_INPROGRESS);
    request
}

pub(super) fn pattern(len: usize, salt: u8) -> Vec<u8> {
    let period: Vec<_> = (1..=251).map(|byte| byte ^ salt).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub(super) fn bytes_of<T>(value: &T) -> *const u8 {
    (value as *const T).cast()
}

pub(super) fn room_of<T>(value: &mut T) -> *mut u8 {
    (value as *mut T).cast()
}

pub(super) unsafe fn text(string: &[std::ffi::c_char]) -> &str {
    CStr::from_ptr(string.as_ptr()).to_str().unwrap()
}

/// What a call prints to a stream.
pub(super) unsafe fn printed(print: impl FnOnce(*mut libc::FILE)) -> String {
    let (mut buffer, mut len) = (null_mut(), 0);
    let stream = libc::open_memstream(&mut buffer, &mut len);
    print(stream);
    libc::fclose(stream);
    let page = CStr::from_ptr(buffer).to_str().unwrap().to_owned();
    libc::free(buffer.cast());
    page
}

thread_local! {
    static HEARD: RefCell<Vec<(Handle, Status, Handle)>> = const { RefCell::new(Vec::new()) };
}

/// The arguments of each call of a `note` callback on this thread, since the last look.
pub(super) fn heard() -> Vec<(Handle, Status, Handle)> {
    HEARD.take()
}

pub(super) unsafe extern "C" fn note(request: Handle, status: Status) {
    note_nbx(request, status, null_mut());
}

pub(super) unsafe extern "C" fn note_nbx(request: Handle, status: Status, data: Handle) {
    HEARD.with_borrow_mut(|heard| heard.push((request, status, data)));
}

pub(super) unsafe extern "C" fn note_failure(arg: Handle, ep: *const Endpoint, status: Status) {
    note_nbx(ep as Handle, status, arg);
}

pub(super) const USER_DATA: Handle = std::ptr::without_provenance_mut(0xda7a);

/// Parameters with the callback `note_nbx`, `USER_DATA`, and these bits.
pub(super) unsafe fn noted(bits: u32) -> RequestParam {
    c!(RequestParam {
        op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | bits,
        cb: note_nbx as *const _,
        user_data: USER_DATA,
    })
}

pub(super) unsafe fn typed(datatype: u64) -> RequestParam {
    c!(RequestParam { op_attr_mask: UCP_OP_ATTR_FIELD_DATATYPE, datatype })
}

pub(super) fn remote_list(addresses: &[u64], lengths: &[usize], keys: &[Handle]) -> RemoteSgl {
    RemoteSgl {
        field_mask: UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS
            | UCP_DT_REMOTE_SGL_FIELD_LENGTHS
            | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        remote_addrs: addresses.as_ptr(),
        lengths: lengths.as_ptr(),
        rkeys: keys.as_ptr().cast(),
    }
}

pub(super) unsafe fn listed(remote: &RemoteSgl, count: usize) -> RequestParam {
    let mut param = typed(UCP_DATATYPE_SGL);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REMOTE_DATATYPE
        | UCP_OP_ATTR_FIELD_REMOTE
        | UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    (param.remote_datatype, param.remote, param.remote_count) = (UCP_DATATYPE_SGL, remote, count);
    param
}

/// Parameters for an atomic of `size` bytes that fetches.
pub(super) unsafe fn fetching(size: usize, result: *mut u8) -> RequestParam {
    c!(RequestParam {
        op_attr_mask: UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        datatype: contiguous(size),
        reply_buffer: result.cast(),
    })
}

/// Lets threads share handles, where their thread mode allows it.
pub(super) struct Shared<T>(pub(super) T);

unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub(super) fn get(&self) -> &T {
        &self.0
    }
}

/// How to make a [`Node`].
#[derive(Clone, Copy)]
pub(super) struct Setup {
    pub(super) path: Path,
    pub(super) context: Params,
    pub(super) worker: WorkerParams,
    pub(super) settings: &'static [(&'static str, &'static str)],
}

impl From<Path> for Setup {
    fn from(path: Path) -> Self {
        let context =
            unsafe { c!(Params { field_mask: UCP_PARAM_FIELD_FEATURES, features: FEATURES }) };
        let settings = &[("RUCX_PROGRESS_THREAD", "off")];
        let setup = Self { path, context, worker: unsafe { mem::zeroed() }, settings };
        if path == Path::Locked { setup.thread_mode(UCS_THREAD_MODE_MULTI) } else { setup }
    }
}

impl Setup {
    pub(super) fn thread_mode(mut self, mode: u32) -> Self {
        self.worker.field_mask |= UCP_WORKER_PARAM_FIELD_THREAD_MODE;
        self.worker.thread_mode = mode;
        self
    }

    pub(super) unsafe fn init(&self, context: *mut Handle) -> Status {
        let config = made(|out| ucp_config_read(null(), null(), out));
        let transports = if self.path == Path::Tcp { "tcp" } else { "shm,self" };
        for &(name, value) in
            [("TLS", transports), ("NET_DEVICES", "lo")].iter().chain(self.settings)
        {
            let [name, value] = [name, value].map(|it| CString::new(it).unwrap());
            ok(ucp_config_modify(config, name.as_ptr(), value.as_ptr()));
        }
        let status = ucp_init_version(1, 22, &self.context, config, context);
        ucp_config_release(config);
        status
    }
}

/// A context with one worker.
pub(super) struct Node {
    pub(super) context: Handle,
    pub(super) worker: Handle,
}

impl Node {
    pub(super) unsafe fn new(setup: impl Into<Setup>) -> Self {
        let setup = setup.into();
        let context = made(|out| setup.init(out));
        Self { context, worker: made(|out| ucp_worker_create(context, &setup.worker, out)) }
    }

    pub(super) unsafe fn address(&self) -> Vec<u8> {
        let mut start = null_mut();
        let len = made(|out| ucp_worker_get_address(self.worker, &mut start, out));
        let address = slice::from_raw_parts(start, len).to_vec();
        ucp_worker_release_address(self.worker, start);
        address
    }

    pub(super) unsafe fn connect(&self, address: &[u8]) -> Handle {
        made(|out| ucp_ep_create(self.worker, &to(address), out))
    }

    pub(super) unsafe fn destroy_worker(&mut self) {
        if !self.worker.is_null() {
            ucp_worker_destroy(mem::take(&mut self.worker));
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        unsafe {
            self.destroy_worker();
            ucp_cleanup(self.context);
        }
    }
}

pub(super) unsafe fn to(address: &[u8]) -> EpParams {
    c!(EpParams { field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, address: address.as_ptr() })
}

pub(super) fn with_handler(mut params: EpParams, callback: ErrorCallback, arg: Handle) -> EpParams {
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = ErrHandler { cb: Some(callback), arg };
    params
}

pub(super) unsafe fn mapping(address: *mut u8, length: usize, flags: u32) -> MemMapParams {
    let field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS
        | UCP_MEM_MAP_PARAM_FIELD_LENGTH
        | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    c!(MemMapParams { field_mask, address, length, flags })
}

/// A mapped region.
pub(super) struct Memory {
    context: Handle,
    pub(super) handle: Handle,
    pub(super) start: *mut u8,
    pub(super) len: usize,
    heap: Vec<u64>,
}

impl Memory {
    /// Zeroed memory of the path's kind.
    pub(super) unsafe fn new(node: &Node, path: Path, len: usize) -> Self {
        if path == Path::Mapped {
            return Self::map(node, &mapping(null_mut(), len, UCP_MEM_MAP_ALLOCATE));
        }
        let mut heap = vec![0; len.div_ceil(8)];
        let mut memory = Self::map(node, &mapping(heap.as_mut_ptr().cast(), len, 0));
        memory.heap = heap;
        memory
    }

    #[track_caller]
    pub(super) unsafe fn map(node: &Node, params: &MemMapParams) -> Self {
        let handle = made(|out| ucp_mem_map(node.context, params, out));
        let field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH;
        let mut attr = c!(MemAttr { field_mask });
        ok(ucp_mem_query(handle, &mut attr));
        let (start, len) = (attr.address, attr.length);
        Self { context: node.context, handle, start, len, heap: Vec::new() }
    }

    pub(super) unsafe fn packed_key(&self) -> Vec<u8> {
        let mut start = null_mut();
        let len = made(|out| ucp_rkey_pack(self.context, self.handle, &mut start, out));
        let packed = slice::from_raw_parts(start, len).to_vec();
        ucp_rkey_buffer_release(start);
        packed
    }

    pub(super) fn at(&self, offset: usize) -> u64 {
        (self.start.addr() + offset) as u64
    }

    /// Whether it holds these bytes.
    pub(super) unsafe fn has(&self, offset: usize, bytes: &[u8]) -> bool {
        slice::from_raw_parts(self.start.add(offset), bytes.len()) == bytes
    }

    pub(super) unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        self.start.add(offset).copy_from(bytes.as_ptr(), bytes.len());
    }

    pub(super) unsafe fn word(&self, offset: usize) -> u64 {
        self.start.add(offset).cast::<u64>().read_volatile()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        ok(unsafe { ucp_mem_unmap(self.context, self.handle) });
    }
}

/// An unpacked key.
pub(super) struct Key(pub(super) Handle);

impl Key {
    #[track_caller]
    pub(super) unsafe fn new(endpoint: Handle, packed: &[u8]) -> Self {
        Self(made(|out| ucp_ep_rkey_unpack(endpoint, packed.as_ptr(), out)))
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        unsafe { ucp_rkey_destroy(self.0) };
    }
}

/// An origin with an endpoint and a key to a target's memory.
pub(super) struct Pair {
    pub(super) ep: Handle,
    pub(super) key: Handle,
    _key: Key,
    pub(super) memory: Memory,
    pub(super) origin: Node,
    pub(super) target: Node,
}

impl Pair {
    /// It has connected, and has nothing outstanding.
    pub(super) unsafe fn new(setup: impl Into<Setup>, len: usize) -> Self {
        let pair = Self::unconnected(setup, len);
        ok(pair.wait(ucp_get_nbx(pair.ep, &mut 0, 1, pair.at(0), pair.key, PLAIN)));
        pair.flush();
        pair
    }

    pub(super) unsafe fn unconnected(setup: impl Into<Setup>, len: usize) -> Self {
        let setup = setup.into();
        Self::between(Node::new(setup), Node::new(setup), setup.path, len)
    }

    pub(super) unsafe fn between(origin: Node, target: Node, path: Path, len: usize) -> Self {
        let memory = Memory::new(&target, path, len);
        let ep = origin.connect(&target.address());
        let key = Key::new(ep, &memory.packed_key());
        Self { ep, key: key.0, _key: key, memory, origin, target }
    }

    pub(super) fn at(&self, offset: usize) -> u64 {
        self.memory.at(offset)
    }

    /// Progresses both sides until `condition` holds.
    pub(super) unsafe fn until(&self, condition: impl FnMut() -> bool) {
        progress_until(&[self.origin.worker, self.target.worker], condition);
    }

    /// The outcome of a call, whose request it waits for and frees.
    pub(super) unsafe fn wait(&self, pointer: StatusPtr) -> Status {
        wait(&[self.origin.worker, self.target.worker], pointer)
    }

    #[track_caller]
    pub(super) unsafe fn flush(&self) {
        ok(self.wait(ucp_ep_flush_nbx(self.ep, PLAIN)));
    }

    /// Runs `body` while another thread progresses the target.
    pub(super) unsafe fn served<T>(&self, body: impl FnOnce() -> T) -> T {
        let target = Shared([self.target.worker]);
        thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            let target = &target;
            scope.spawn(move || {
                progress_until(target.get(), || ended.try_recv() != Err(TryRecvError::Empty));
            });
            body()
        })
    }
}

pub(super) unsafe fn progress_until(workers: &[Handle], mut condition: impl FnMut() -> bool) {
    while !condition() {
        let live = workers.iter().filter(|worker| !worker.is_null());
        if live.map(|&worker| ucp_worker_progress(worker)).sum::<u32>() == 0 {
            thread::yield_now();
        }
    }
}

pub(super) unsafe fn wait(workers: &[Handle], pointer: StatusPtr) -> Status {
    if status_of(pointer) != UCS_INPROGRESS {
        return status_of(pointer);
    }
    progress_until(workers, || ucp_request_check_status(pointer) != UCS_INPROGRESS);
    let status = ucp_request_check_status(pointer);
    ucp_request_free(pointer);
    status
}
