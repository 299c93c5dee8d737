//! The settings that choose between protocols, as plain values.

use ucp_core::WorkerBuilder;

/// What [`Config::protocols`](super::Config::protocols) returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Protocols {
    /// `UCX_RNDV_THRESH`.
    pub(super) rendezvous_threshold: Thresholds,
    /// `RUCX_UNEXPECTED_BUDGET`, in bytes for each worker.
    pub(super) unexpected_budget: usize,
    /// `UCX_MAX_RMA_RAILS`. It is at least 1, and `usize::MAX` unless it is given.
    pub(super) max_rma_rails: usize,
    /// `UCX_MAX_RNDV_RAILS`. It is at least 1.
    pub(super) max_rendezvous_rails: usize,
    /// Whether `UCX_ATOMIC_MODE` is `device`.
    pub device_atomics: bool,
    /// Whether `RUCX_C_ORDER` is `program`.
    pub c_program_order: bool,
}

impl Default for Protocols {
    fn default() -> Self {
        Self {
            rendezvous_threshold: Thresholds::default(),
            unexpected_budget: 1 << 30,
            max_rma_rails: usize::MAX,
            max_rendezvous_rails: 2,
            device_atomics: false,
            c_program_order: true,
        }
    }
}

impl Protocols {
    pub(super) fn apply(self, builder: WorkerBuilder) -> WorkerBuilder {
        let Thresholds { intra, inter } = self.rendezvous_threshold;
        builder
            .rendezvous_from(intra, inter)
            .unexpected_budget(self.unexpected_budget)
            .max_rails(self.max_rma_rails)
            .max_rendezvous_rails(self.max_rendezvous_rails)
    }
}

/// The least length of a message that goes by rendezvous. `None` leaves it to the lane, and
/// `usize::MAX` means never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Thresholds {
    /// To a peer on this host.
    pub(super) intra: Option<usize>,
    /// To a peer on another.
    pub(super) inter: Option<usize>,
}
