//! The blocking datagram socket.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;
use std::{fmt, io};

use crate::Options;
use crate::options::{no_address, try_each};
use crate::raw::{self, Reading, Received, block_on};
use crate::timeout::Timeout;

/// Unreliable datagrams, like a [`UdpSocket`](std::net::UdpSocket).
///
/// It takes the UDP port of its number. The first datagrams to a peer go over UDP, and so do those
/// too large for one RDMA packet. Datagrams may be lost or change places.
pub struct DatagramSocket {
    raw: raw::Datagram,
    read_timeout: Timeout,
}

impl DatagramSocket {
    /// The most bytes that a datagram can have.
    pub const MAX_DATAGRAM: usize = raw::MOST_PAYLOAD;

    /// Binds to the first of the addresses that works. Port 0 picks a free one.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_with(address, &Options::new())
    }

    /// Like [`bind`](Self::bind), with options.
    pub fn bind_with(address: impl ToSocketAddrs, options: &Options) -> io::Result<Self> {
        let raw = try_each(address.to_socket_addrs()?, |address| options.bind_datagram(address))?;
        Ok(Self { raw, read_timeout: Timeout::default() })
    }

    /// Sets the peer for [`send`](Self::send), and drops datagrams from any other.
    pub fn connect(&self, address: impl ToSocketAddrs) -> io::Result<()> {
        try_each(address.to_socket_addrs()?, |peer| Ok(self.raw.connect(peer)?))
    }

    /// Its own address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.raw.local_address()?)
    }

    /// The address that it is connected to.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.raw.peer_address()?)
    }

    /// Sends a datagram to the address that it is connected to, and gives its length.
    pub fn send(&self, datagram: &[u8]) -> io::Result<usize> {
        self.transmit(datagram, None)
    }

    /// Sends a datagram to the first of the addresses, and gives its length.
    pub fn send_to(&self, datagram: &[u8], address: impl ToSocketAddrs) -> io::Result<usize> {
        self.transmit(datagram, Some(address.to_socket_addrs()?.next().ok_or_else(no_address)?))
    }

    /// Waits for a datagram, and gives the length that fitted. The rest is lost.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer)?.0)
    }

    /// Like [`recv`](Self::recv), and gives the sender's address too.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let Received { length, source } =
            block_on(self.read_timeout.get(), "a datagram", |watch| {
                self.raw.receive(buffer, Reading::Consume, watch)
            })?;
        Ok((length.min(buffer.len()), source))
    }

    /// Has receiving fail with [`io::ErrorKind::TimedOut`] after this long. Zero is refused.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.read_timeout.set(timeout)
    }

    fn transmit(&self, datagram: &[u8], peer: Option<SocketAddr>) -> io::Result<usize> {
        block_on(None, "room to send", |watch| self.raw.send(datagram, peer, watch))?;
        Ok(datagram.len())
    }
}

impl fmt::Debug for DatagramSocket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("DatagramSocket").field("local", &self.local_addr().ok()).finish()
    }
}
