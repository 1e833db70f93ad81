//! The one error type.

use std::{fmt, io};

use ferroce_types::Errno;

use crate::verbs::CompletionStatus;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Match on [`kind`](Self::kind); the text names the cause and what to do.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    errno: Option<i32>,
    rejection: Option<Rejection>,
    status: Option<CompletionStatus>,
}

/// The classes of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No back end has that name.
    UnknownBackend,
    /// The back end has no device, none for that address, or the device is gone.
    NoDevice,
    /// Another listener or endpoint has the address.
    AddressInUse,
    /// The address is not one of this host's, or a name has no address.
    AddressUnavailable,
    /// There is no route to the peer, or it does not answer.
    Unreachable,
    /// The peer said no, or nothing listens there. See [`Error::rejection`].
    Refused,
    /// The caller's time limit passed.
    TimedOut,
    /// The connection has ended.
    Disconnected,
    /// The data does not fit the buffer, here or at the peer.
    MessageTooLarge,
    /// The peer did not allow an operation on its memory.
    RemoteAccess,
    /// A queue has no room for the request until an earlier one completes.
    QueueFull,
    /// An argument is wrong, or the object is in the wrong state for the call.
    InvalidInput,
    /// The process lacks a privilege.
    PermissionDenied,
    /// Memory, descriptors or the device's objects have run out.
    OutOfResources,
    /// The back end or the device cannot do that.
    Unsupported,
    /// Anything else. Causes may move from here to new kinds.
    Other,
}

/// What a peer said when it refused a connection or a datagram lookup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub(crate) reason: u16,
    pub(crate) by_application: bool,
    pub(crate) private_data: Vec<u8>,
}

impl Rejection {
    /// The InfiniBand CM's reject reason or, for a datagram lookup, its SIDR status.
    pub fn reason(&self) -> u16 {
        self.reason
    }

    /// Whether something listens there and refused, rather than the peer's connection manager.
    pub fn is_by_application(&self) -> bool {
        self.by_application
    }

    /// The peer's bytes. No length is sent, so they are padded with zeros to the field's size.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }
}

impl Error {
    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The errno that the C interface gives, if the error came from such a call or event.
    pub fn errno(&self) -> Option<i32> {
        self.0.errno
    }

    /// What the peer said, if the kind is [`ErrorKind::Refused`].
    pub fn rejection(&self) -> Option<&Rejection> {
        self.0.rejection.as_ref()
    }

    /// The status of the failed work request, if that was the cause.
    pub fn completion_status(&self) -> Option<CompletionStatus> {
        self.0.status
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        ferroce_host::exit::hold_back();
        let message = message.into();
        tracing::debug!("{message}");
        Self(Box::new(Details { kind, message, errno: None, rejection: None, status: None }))
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    #[cold]
    pub(crate) fn system(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        ferroce_types::Error::system(doing, error).into()
    }

    #[cold]
    pub(crate) fn from_errno(errno: i32, message: impl Into<String>) -> Self {
        let kind = match Errno(errno) {
            Errno::ENODEV | Errno::ENXIO => ErrorKind::NoDevice,
            Errno::EADDRINUSE => ErrorKind::AddressInUse,
            Errno::EADDRNOTAVAIL => ErrorKind::AddressUnavailable,
            Errno::EHOSTUNREACH | Errno::ENETUNREACH | Errno::ENETDOWN | Errno::ETIMEDOUT => {
                ErrorKind::Unreachable
            }
            Errno::ECONNRESET | Errno::ENOTCONN => ErrorKind::Disconnected,
            Errno::EMSGSIZE => ErrorKind::MessageTooLarge,
            Errno::EINVAL | Errno::EFAULT | Errno::EISCONN => ErrorKind::InvalidInput,
            Errno::EACCES | Errno::EPERM => ErrorKind::PermissionDenied,
            Errno::ENOMEM | Errno::EMFILE | Errno::ENOBUFS => ErrorKind::OutOfResources,
            Errno::EOPNOTSUPP | Errno::ENOSYS | Errno::EAFNOSUPPORT | Errno::EPROTONOSUPPORT => {
                ErrorKind::Unsupported
            }
            _ => ErrorKind::Other,
        };
        let mut error = Self::new(kind, message);
        error.0.errno = Some(errno);
        error
    }

    #[cold]
    pub(crate) fn refused(rejection: Rejection, message: String) -> Self {
        let mut error = Self::new(ErrorKind::Refused, message);
        (error.0.errno, error.0.rejection) = (Some(Errno::ECONNREFUSED.0), Some(rejection));
        error
    }

    #[cold]
    pub(crate) fn from_status(status: CompletionStatus) -> Self {
        use CompletionStatus as Status;
        let (kind, message) = match status {
            Status::LocalLength => (
                ErrorKind::MessageTooLarge,
                "a message did not fit the buffer for it: make the receiver's buffers larger",
            ),
            Status::RemoteInvalidRequest => (
                ErrorKind::MessageTooLarge,
                "the peer refused a request: a message must fit its receive buffers, and its \
                 queue pair must allow the operation",
            ),
            Status::RemoteAccess => (
                ErrorKind::RemoteAccess,
                "the peer refused access to its memory: check the key, the range and the rights, \
                 and that the region is still registered",
            ),
            // Soft-RoCE reports a message that is too long like this.
            Status::RemoteOperation => (
                ErrorKind::MessageTooLarge,
                "the peer could not carry out a request: a message must fit its receive buffers",
            ),
            Status::Flushed => (ErrorKind::Disconnected, "the queue pair is in the error state"),
            Status::RetryExceeded | Status::ResponseTimeout => (
                ErrorKind::Unreachable,
                "the peer stopped answering: it has ended, or the network drops its packets",
            ),
            Status::RnrRetryExceeded => (
                ErrorKind::TimedOut,
                "the peer posted no receive in time: post more, or raise the RNR retry count",
            ),
            Status::LocalProtection | Status::LocalAccess | Status::WindowBind => {
                (ErrorKind::InvalidInput, "a local key, range or right is wrong")
            }
            _ => (ErrorKind::Other, "the device could not carry out a request"),
        };
        let mut error = Self::new(kind, format!("{message} ({status:?})"));
        error.0.status = Some(status);
        error
    }

    /// Puts what the caller was doing in front of the cause.
    pub(crate) fn during(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!("{doing}: {}", self.0.message);
        self
    }

    /// Puts what the caller can do after the cause.
    pub(crate) fn advise(mut self, advice: &str) -> Self {
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

/// Reads well as the last words of a `main` that returns it.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<ferroce_types::Error> for Error {
    fn from(error: ferroce_types::Error) -> Self {
        Self::from_errno(error.errno().0, error.cause())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::NoDevice => io::ErrorKind::NotFound,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            ErrorKind::AddressUnavailable => io::ErrorKind::AddrNotAvailable,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::Refused => io::ErrorKind::ConnectionRefused,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Disconnected => io::ErrorKind::ConnectionReset,
            ErrorKind::QueueFull => io::ErrorKind::WouldBlock,
            ErrorKind::UnknownBackend | ErrorKind::MessageTooLarge | ErrorKind::InvalidInput => {
                io::ErrorKind::InvalidInput
            }
            ErrorKind::RemoteAccess | ErrorKind::PermissionDenied => {
                io::ErrorKind::PermissionDenied
            }
            ErrorKind::OutOfResources => io::ErrorKind::OutOfMemory,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Other => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Returns an [`ErrorKind::InvalidInput`] error, or one of the named kind, unless a condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)));
        }
    };
    ($condition:expr, $($message:tt)+) => {
        $crate::error::require!($condition, InvalidInput, $($message)+)
    };
}
pub(crate) use require;
