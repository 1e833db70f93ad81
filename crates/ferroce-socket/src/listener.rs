//! The blocking listener.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;
use std::{fmt, io};

use crate::options::try_each;
use crate::raw::{self, block_on};
use crate::timeout::Timeout;
use crate::{Options, Stream};

/// Takes streams, as a [`TcpListener`](std::net::TcpListener) does. Its ports are apart from TCP's.
///
/// A peer's connect finishes without waiting for [`accept`](Self::accept).
pub struct Listener {
    raw: raw::Listener,
    timeout: Timeout,
}

impl Listener {
    /// Listens on the first of the addresses that works. Port 0 picks a free one.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_with(address, &Options::new())
    }

    /// Like [`bind`](Self::bind), with options.
    pub fn bind_with(address: impl ToSocketAddrs, options: &Options) -> io::Result<Self> {
        let raw = try_each(address.to_socket_addrs()?, |address| options.listen(address))?;
        Ok(Self { raw, timeout: Timeout::default() })
    }

    /// Waits for a stream, and gives it with its peer's address.
    pub fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        let connection = block_on(self.timeout.get(), "a stream", |watch| self.raw.accept(watch))?;
        let stream = Stream::new(connection);
        let peer = stream.peer_addr()?;
        Ok((stream, peer))
    }

    /// Has [`accept`](Self::accept) fail with [`io::ErrorKind::TimedOut`] after this long.
    /// Zero is refused.
    pub fn set_accept_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.timeout.set(timeout)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.raw.local_address()?)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Listener").field("local", &self.local_addr().ok()).finish()
    }
}
