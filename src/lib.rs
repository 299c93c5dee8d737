//! One-sided communication over RDMA, shared memory and TCP.
