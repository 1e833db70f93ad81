//! Errors that serve both languages: a socket call's errno, and a cause in plain words.

use std::{fmt, io};

use ferroce::ErrorKind;
use ferroce::verbs::PostError;
use ferroce_types::Errno;

use crate::protocol::Violation;

/// The result of a call that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Debug)]
pub struct Error(pub(crate) ferroce_types::Error);

/// Builds an [`Error`], as [`ferroce_types::error`] does.
macro_rules! failure {
    ($($error:tt)+) => {
        $crate::raw::Error(ferroce_types::error!($($error)+))
    };
}
pub(crate) use failure;

impl Error {
    /// The number that C reports.
    pub fn errno(&self) -> Errno {
        self.0.errno()
    }

    /// A system call's failure while `doing` something.
    pub(crate) fn system(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        Self(ferroce_types::Error::system(doing, error))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0.cause())
    }
}

impl From<ferroce::Error> for Error {
    fn from(error: ferroce::Error) -> Self {
        let by_kind = match error.kind() {
            ErrorKind::NoDevice => Errno::ENODEV,
            ErrorKind::InvalidInput | ErrorKind::UnknownBackend => Errno::EINVAL,
            ErrorKind::Unreachable | ErrorKind::TimedOut => Errno::ETIMEDOUT,
            ErrorKind::Disconnected => Errno::ECONNRESET,
            ErrorKind::OutOfResources => Errno::ENOMEM,
            ErrorKind::Unsupported => Errno::EOPNOTSUPP,
            _ => Errno::EIO,
        };
        Self(ferroce_types::Error::new(error.errno().map_or(by_kind, Errno), error.to_string()))
    }
}

impl From<PostError> for Error {
    fn from(error: PostError) -> Self {
        ferroce::Error::from(error).into()
    }
}

impl From<Violation> for Error {
    fn from(Violation(cause): Violation) -> Self {
        failure!(EPROTO, "the peer is not a working rsocket: {cause}")
    }
}

impl From<Error> for ferroce_types::Error {
    fn from(error: Error) -> Self {
        error.0
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.errno() {
            Errno::EPROTO => io::ErrorKind::InvalidData,
            Errno::EMSGSIZE | Errno::EAFNOSUPPORT => io::ErrorKind::InvalidInput,
            Errno::EDESTADDRREQ => io::ErrorKind::NotConnected,
            Errno::ENODEV => io::ErrorKind::NotFound,
            Errno(number) => Self::from_raw_os_error(number).kind(),
        };
        Self::new(kind, error.to_string())
    }
}
