//! The errors of the core.

use std::{
    fmt, io,
    sync::{Arc, LazyLock},
};

use uct_core::ErrorKind;

use crate::ids::EndpointId;

/// The result of a call into the core.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that says what failed and where.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    endpoint: Option<EndpointId>,
    losses: Vec<Error>,
    /// For a worker flush: how many losses its worker had recorded in all.
    losses_recorded: usize,
    taken_back: bool,
    code: Option<i32>,
}

impl Error {
    /// An error of this kind, for layers built on the core.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Details {
            kind,
            message,
            endpoint: None,
            losses: vec![],
            losses_recorded: 0,
            taken_back: false,
            code: None,
        }))
    }

    /// The kind of failure. For a worker flush, that of the first loss.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The endpoint that this error ended, if it ended one.
    pub fn endpoint(&self) -> Option<EndpointId> {
        self.0.endpoint
    }

    /// For a worker flush, the error of each endpoint that lost an operation, up to the latest
    /// 65,536; otherwise empty.
    pub fn losses(&self) -> &[Error] {
        &self.0.losses
    }

    /// Whether the operation timed out or was cancelled before any of it had gone out, so that
    /// repeating it is safe. After any other timeout it may still take effect.
    pub fn was_taken_back(&self) -> bool {
        self.0.taken_back
    }

    /// The number that the receiver of an offer [declined](crate::Claimed::decline) it with, or that a
    /// [`Packer`](crate::raw::Packer) failed with.
    pub fn code(&self) -> Option<i32> {
        self.0.code
    }

    #[cold]
    pub(crate) fn with_code(kind: ErrorKind, what: &str, code: i32) -> Self {
        let mut error = Self::new(kind, format!("{what}, with code {code}"));
        Arc::make_mut(&mut error.0).code = Some(code);
        error
    }

    #[cold]
    pub(crate) fn broken_protocol(how: &str) -> Self {
        Self::new(ErrorKind::Protocol, format!("the peer broke the protocol: {how}"))
    }

    #[cold]
    pub(crate) fn forked() -> Self {
        let message = "this handle belongs to the parent process; open a new context after `fork`";
        Self::new(ErrorKind::Forked, message)
    }

    #[cold]
    pub(crate) fn worker_dropped() -> Self {
        Self::new(ErrorKind::Closed, "the worker has been dropped")
    }

    /// Adds what may explain it, if there is anything.
    #[cold]
    pub(crate) fn with_note(mut self, note: &str) -> Self {
        if !note.is_empty() {
            let details = Arc::make_mut(&mut self.0);
            details.message = format!("{} ({note})", details.message);
        }
        self
    }

    /// This error, with what it happened to in front.
    #[cold]
    pub(crate) fn about(mut self, subject: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{subject}: {}", details.message);
        self
    }

    /// This error, as the end of an endpoint.
    #[cold]
    pub(crate) fn ending(self, endpoint: EndpointId) -> Self {
        let mut error = self.about(endpoint);
        Arc::make_mut(&mut error.0).endpoint = Some(endpoint);
        error
    }

    /// The result of a worker flush that found `count` losses, of which these were kept; `None` if
    /// there are none.
    #[cold]
    pub(crate) fn from_losses(
        losses: Vec<Error>,
        count: usize,
        losses_recorded: usize,
    ) -> Option<Self> {
        const SPELLED_OUT: usize = 8;
        let mut named: Vec<_> = losses.iter().take(SPELLED_OUT).map(Error::to_string).collect();
        if count > named.len() {
            named.push(format!("and {} more", count - named.len()));
        }
        let mut error = Self::new(
            losses.first()?.kind(),
            format!("operations were lost on {}", named.join("; ")),
        );
        let details = Arc::make_mut(&mut error.0);
        (details.losses, details.losses_recorded) = (losses, losses_recorded);
        Some(error)
    }

    /// One error for the failures of several subjects, with the kind of the first and the losses of
    /// all; `None` if there are none.
    #[cold]
    pub(crate) fn of_each(failures: impl Iterator<Item = (String, Self)>) -> Option<Self> {
        let (mut kind, mut messages, mut losses) = (None, Vec::new(), Vec::new());
        for (subject, error) in failures {
            kind.get_or_insert(error.kind());
            messages.push(format!("{subject}: {error}"));
            losses.extend(error.losses().iter().map(|loss| loss.clone().about(&subject)));
        }
        let mut error = Self::new(kind?, messages.join("; "));
        Arc::make_mut(&mut error.0).losses = losses;
        Some(error)
    }

    /// The error of an operation that was given up, as `kind` says why, before any of it had gone out.
    pub(crate) fn taken_back(kind: ErrorKind) -> Self {
        fn made(kind: ErrorKind, what: &str) -> Error {
            let mut error = Error::new(kind, format!("{what}; nothing was sent"));
            Arc::make_mut(&mut error.0).taken_back = true;
            error
        }

        // Programs cancel and time out as a matter of course, so each is made once.
        static TIMED_OUT: LazyLock<Error> = LazyLock::new(|| {
            made(ErrorKind::TimedOut, "the deadline passed before the operation could start")
        });
        static CANCELLED: LazyLock<Error> = LazyLock::new(|| {
            made(ErrorKind::Cancelled, "the operation was cancelled before it started")
        });
        Self::clone(if kind == ErrorKind::TimedOut { &TIMED_OUT } else { &CANCELLED })
    }

    pub(crate) fn losses_recorded(&self) -> usize {
        self.0.losses_recorded
    }
}

impl From<uct_core::Error> for Error {
    #[cold]
    fn from(error: uct_core::Error) -> Self {
        Self::new(error.kind(), error.to_string())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::WouldBlock => io::ErrorKind::WouldBlock,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

/// Why a `try_` call took nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TryError {
    /// The endpoint's queue is full. Retry after [`Worker::progress`](crate::Worker::progress).
    Full,
    /// The call is wrong, or the endpoint has failed.
    Failed(Error),
}

impl From<Error> for TryError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<TryError> for Error {
    fn from(error: TryError) -> Self {
        match error {
            TryError::Full => Self::new(ErrorKind::WouldBlock, error.to_string()),
            TryError::Failed(error) => error,
        }
    }
}

impl fmt::Display for TryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => {
                f.write_str("the endpoint's queue is full; progress the worker and retry")
            }
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for TryError {}
