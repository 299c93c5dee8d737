//! The constants of the C API, under their C names.

/// Declares constants. `[new]` marks one that the oldest supported header, 1.13, lacks.
macro_rules! constants {
    ($($type:ty { $($([$new:ident])? $name:ident = $value:expr,)* })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        /// Each constant's name and value, and whether it is new.
        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, i64, bool)] =
            &[$($((stringify!($name), $name as i64, !stringify!($($new)?).is_empty()),)*)*];
    };
}

constants! {
    super::Status {
        UCS_OK = 0,
        UCS_INPROGRESS = 1,
        UCS_ERR_NO_RESOURCE = -2,
        UCS_ERR_IO_ERROR = -3,
        UCS_ERR_NO_MEMORY = -4,
        UCS_ERR_INVALID_PARAM = -5,
        UCS_ERR_UNREACHABLE = -6,
        UCS_ERR_INVALID_ADDR = -7,
        UCS_ERR_MESSAGE_TRUNCATED = -9,
        UCS_ERR_NO_DEVICE = -14,
        UCS_ERR_BUSY = -15,
        UCS_ERR_CANCELED = -16,
        UCS_ERR_OUT_OF_RANGE = -19,
        UCS_ERR_EXCEEDS_LIMIT = -21,
        UCS_ERR_UNSUPPORTED = -22,
        UCS_ERR_REJECTED = -23,
        UCS_ERR_NOT_CONNECTED = -24,
        UCS_ERR_CONNECTION_RESET = -25,
        UCS_ERR_ENDPOINT_TIMEOUT = -80,
        UCS_ERR_LAST = -100,
    }
    u32 {
        UCS_THREAD_MODE_SINGLE = 0,
        UCS_THREAD_MODE_MULTI = 2,
        UCS_MEMORY_TYPE_HOST = 0,
        UCS_MEMORY_TYPE_CUDA = 1,
        UCS_MEMORY_TYPE_ROCM = 3,
        UCS_MEMORY_TYPE_ROCM_MANAGED = 4,
        [new] UCS_MEMORY_TYPE_ZE_DEVICE = 7,
        [new] UCS_MEMORY_TYPE_UNKNOWN = 10,
    }
    u32 {
        UCS_CONFIG_PRINT_CONFIG = 1 << 0,
        UCS_CONFIG_PRINT_HEADER = 1 << 1,
    }
    usize {
        UCP_ENTITY_NAME_MAX = 32,
    }
    u64 {
        UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0,
    }
    u64 {
        UCP_PARAM_FIELD_FEATURES = 1 << 0,
        UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
        UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
        UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
        UCP_PARAM_FIELD_NAME = 1 << 8,
    }
    u64 {
        UCP_FEATURE_TAG = 1 << 0,
        UCP_FEATURE_RMA = 1 << 1,
        UCP_FEATURE_AMO32 = 1 << 2,
        UCP_FEATURE_AMO64 = 1 << 3,
        UCP_FEATURE_WAKEUP = 1 << 4,
        UCP_FEATURE_STREAM = 1 << 5,
        UCP_FEATURE_AM = 1 << 6,
        [new] UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
        [new] UCP_FEATURE_DEVICE = 1 << 8,
    }
    u64 {
        UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
        UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
        UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
        UCP_ATTR_FIELD_NAME = 1 << 3,
        [new] UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4,
    }
    u64 {
        UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
        UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
        UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
        UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
        UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
        UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8,
    }
    u64 {
        UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
        UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
        UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
        UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
        UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5,
    }
    u64 {
        UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0,
    }
    u32 {
        UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0,
    }
    u32 {
        UCP_WAKEUP_EDGE = 1 << 16,
    }
    u64 {
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
        UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
        UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
        UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
        UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
        UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
        UCP_EP_PARAM_FIELD_NAME = 1 << 7,
        UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8,
    }
    u64 {
        UCP_EP_ATTR_FIELD_NAME = 1 << 0,
        UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
        UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
        [new] UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
        [new] UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4,
    }
    u32 {
        UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
        UCP_EP_CLOSE_MODE_FORCE = 0,
        UCP_EP_CLOSE_MODE_FLUSH = 1,
    }
    u64 {
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
        UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
        UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
        UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
        UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
        [new] UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5,
    }
    u32 {
        UCP_MEM_MAP_NONBLOCK = 1 << 0,
        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        UCP_MEM_MAP_FIXED = 1 << 2,
        [new] UCP_MEM_MAP_LOCK = 1 << 4,
        UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
    }
    u64 {
        UCP_MEM_ATTR_FIELD_ADDRESS = 1 << 0,
        UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
        UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2,
    }
    u64 {
        UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1 << 0,
        UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1 << 1,
        UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 1 << 2,
    }
    u32 {
        UCP_MADV_NORMAL = 0,
        UCP_MADV_WILLNEED = 1,
    }
    u64 {
        [new] UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1 << 0,
        [new] UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0,
    }
    u32 {
        UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
        UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
        UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
        UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
        [new] UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
        [new] UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
        [new] UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
    }
    u64 {
        UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
        UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
        UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
        UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3,
    }
    u32 {
        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
    }
    u32 {
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
    }
    u32 {
        UCP_ATOMIC_FETCH_OP_FADD = 0,
        UCP_ATOMIC_FETCH_OP_SWAP = 1,
        UCP_ATOMIC_FETCH_OP_CSWAP = 2,
        UCP_ATOMIC_FETCH_OP_FAND = 3,
        UCP_ATOMIC_FETCH_OP_FOR = 4,
        UCP_ATOMIC_FETCH_OP_FXOR = 5,
    }
    u64 {
        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_IOV = 2,
        [new] UCP_DATATYPE_SGL = 4,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
    }
    u64 {
        [new] UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
        [new] UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
        [new] UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2,
    }
    u64 {
        [new] UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
        [new] UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
        [new] UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
        [new] UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
        [new] UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4,
    }
    u64 {
        [new] UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
        [new] UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
        [new] UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2,
    }
    u64 {
        UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
        UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
        UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
        UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3,
    }
    u32 {
        UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
        UCP_AM_SEND_FLAG_REPLY = 1 << 0,
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        UCP_AM_SEND_FLAG_RNDV = 1 << 2,
        UCP_CB_PARAM_FLAG_DATA = 1 << 0,
    }
    u64 {
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
    }
    u32 {
        UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
        UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
        UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
        UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0,
    }
    u64 {
        UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
        UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2,
        UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0,
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1,
    }
    u64 {
        UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0,
        UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0,
    }
}
