//! A failed call: the errno that Linux gives, and the cause that it does not.

use std::{fmt, io};

/// The result of a call that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A Linux error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Errno(pub i32);

macro_rules! errnos {
    ($($name:ident)*) => {
        impl Errno {
            $(#[doc = concat!("`", stringify!($name), "`.")]
            pub const $name: Self = Self(libc::$name);)*

            /// The symbolic name, for the numbers that ferroce uses.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

errnos! {
    EACCES EADDRINUSE EADDRNOTAVAIL EAFNOSUPPORT EAGAIN EBADF EBUSY ECONNREFUSED ECONNRESET
    EDESTADDRREQ EEXIST EFAULT EHOSTUNREACH EINPROGRESS EINTR EINVAL EIO EISCONN EMFILE EMSGSIZE
    ENETDOWN ENETUNREACH ENOBUFS ENODATA ENODEV ENOENT ENOMEM ENOSPC ENOSYS ENOTCONN ENXIO
    EOPNOTSUPP EOVERFLOW EPERM EPIPE EPROTO EPROTONOSUPPORT ETIMEDOUT
}

impl fmt::Display for Errno {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => formatter.write_str(name),
            None => write!(formatter, "errno {}", self.0),
        }
    }
}

/// Why a call was refused. Build one with [`error!`](crate::error) or [`bail!`](crate::bail).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<(Errno, String)>);

impl Error {
    /// An error with Linux's `errno` and a cause in plain words.
    #[cold]
    pub fn new(errno: Errno, cause: impl Into<String>) -> Self {
        Self(Box::new((errno, cause.into())))
    }

    /// A system call's failure while `doing` something.
    #[cold]
    pub fn system(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        Self::new(error.raw_os_error().map_or(Errno::EIO, Errno), format!("{doing}: {error}"))
    }

    /// The number that the C interface reports.
    pub fn errno(&self) -> Errno {
        self.0.0
    }

    /// The cause, in plain words.
    pub fn cause(&self) -> &str {
        &self.0.1
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.cause(), self.errno())
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`]: `error!(EINVAL, "port {port} does not exist")`.
#[macro_export]
macro_rules! error {
    ($errno:ident, $($cause:tt)+) => {
        $crate::Error::new($crate::Errno::$errno, format!($($cause)+))
    };
}

/// Returns an [`Error`] from the enclosing function.
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::bail!($($error)+);
        }
    };
}
