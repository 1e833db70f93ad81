//! The blocking stream.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use crate::Options;
use crate::options::try_each;
use crate::raw::{Connection, Reading, block_on};
use crate::timeout::Timeout;

/// The longest that a shutdown waits for the peer to take what is on its way.
const LINGER: Duration = Duration::from_secs(30);

/// A reliable stream of bytes, like a [`TcpStream`](std::net::TcpStream).
///
/// `&Stream` reads and writes too, so one thread may read while another writes. A write is sent at
/// once, and `flush` does nothing. If the peer ends without closing the stream, reading fails with
/// [`io::ErrorKind::ConnectionReset`] after the bytes that did arrive.
///
/// Dropping it waits until the peer's device has all that was written. That takes one round trip,
/// whether or not the peer's program is reading. If the peer takes nothing for two seconds, delivery
/// goes on in the background. [`shutdown`](Self::shutdown) tells whether it succeeded.
pub struct Stream {
    connection: Connection,
    read_timeout: Timeout,
    write_timeout: Timeout,
}

impl Stream {
    /// Connects to the first of the addresses that answers.
    pub fn connect(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::connect_with(address, &Options::new())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(address: impl ToSocketAddrs, options: &Options) -> io::Result<Self> {
        try_each(address.to_socket_addrs()?, |peer| {
            let connection = options.start_connecting(peer)?;
            block_on(options.connect_timeout, "the peer", |watch| connection.opened(watch))?;
            Ok(Self::new(connection))
        })
    }

    /// This end's address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.connection.local_address()?)
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.connection.peer_address()?)
    }

    /// Reads, but leaves the bytes to be read again.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.receive(buffer, Reading::Peek(0))
    }

    /// Ends one direction or both, and wakes the threads that wait on it.
    ///
    /// Ending the writing waits until the peer's device has all that was written, and fails if the
    /// connection broke first. After 30 seconds it gives `TimedOut`, and delivery goes on.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.connection.shutdown(how)?;
        if how != Shutdown::Read {
            block_on(Some(LINGER), "the peer", |watch| self.connection.settle(watch))?;
        }
        Ok(())
    }

    /// Has a read fail with [`io::ErrorKind::TimedOut`] after this long. Zero is refused.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.read_timeout.set(timeout)
    }

    /// Has a write fail with [`io::ErrorKind::TimedOut`] after this long. Zero is refused.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.write_timeout.set(timeout)
    }

    pub(crate) fn new(connection: Connection) -> Self {
        Self { connection, read_timeout: Timeout::default(), write_timeout: Timeout::default() }
    }

    fn receive(&self, buffer: &mut [u8], how: Reading) -> io::Result<usize> {
        let timeout = self.read_timeout.get();
        Ok(block_on(timeout, "bytes to read", |watch| self.connection.read(buffer, how, watch))?)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let (connection, mut owed) = (&self.connection, u32::MAX);
        let _ = connection.close();
        while let Some(patience) = connection.patience(&mut owed) {
            let settled = block_on(Some(patience), "the peer", |it| connection.settle(it).map(Ok));
            match settled {
                Ok(Ok(())) => return,
                Ok(Err(error)) => return tracing::warn!("the last bytes may be lost: {error}"),
                Err(_) => {}
            }
        }
    }
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.receive(buffer, Reading::Consume)
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let timeout = self.write_timeout.get();
        Ok(block_on(timeout, "room to write", |watch| self.connection.write(bytes, None, watch))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (local, peer) = (self.local_addr().ok(), self.peer_addr().ok());
        formatter.debug_struct("Stream").field("local", &local).field("peer", &peer).finish()
    }
}
