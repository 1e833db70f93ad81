//! The UDP socket that gives a datagram socket its port, and carries its introductions.
//!
//! These are direct system calls: a preloaded library may turn the C library's into rsockets.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use ferroce_host::descriptor::Descriptor;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::raw::{Error, Result, failure};

pub struct Udp {
    socket: Descriptor,
    /// Never sends. Connecting it asks the routing table of the socket's own network namespace.
    route_finder: Descriptor,
    is_ipv6: bool,
}

impl Udp {
    pub fn new(is_ipv6: bool) -> Result<Self> {
        let family = if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = || {
            Descriptor::open(|| net::socket_with(family, SocketType::DGRAM, flags, None))
                .map_err(|error| Error::system("making a UDP socket", error))
        };
        Ok(Self { socket: open()?, route_finder: open()?, is_ipv6 })
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        net::bind(&self.socket, &address)
            .map_err(|error| Error::system(format_args!("binding to {address}"), error))
    }

    pub fn connect(&self, peer: SocketAddr) -> Result<()> {
        net::connect(&self.socket, &self.outward(peer))
            .map_err(|error| Error::system(format_args!("connecting to {peer}"), error))
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        name_of(&self.socket)
    }

    /// The address that `peer` sees datagrams come from. A socket without a port gets one.
    pub fn source_for(&self, peer: SocketAddr) -> Result<SocketAddr> {
        let mut own = self.local_address()?;
        if own.port() == 0 {
            self.bind(own)?;
            own = self.local_address()?;
        }
        if own.ip().is_unspecified() {
            // A socket keeps its source address until it is disconnected.
            net::connect_unspec(&self.route_finder)
                .and_then(|()| net::connect(&self.route_finder, &self.outward(peer)))
                .map_err(|error| Error::system(format_args!("finding a route to {peer}"), error))?;
            let port = own.port();
            own = name_of(&self.route_finder)?;
            own.set_port(port);
        }
        Ok(canonical(own))
    }

    /// Returns false if the socket has no room.
    pub fn send(&self, packet: &[u8], peer: SocketAddr) -> Result<bool> {
        match net::sendto(&self.socket, packet, SendFlags::empty(), &self.outward(peer)) {
            Ok(_) => Ok(true),
            Err(Errno::AGAIN) => Ok(false),
            Err(error) => Err(Error::system(format_args!("sending to {peer}"), error)),
        }
    }

    /// The next packet's whole length, which may be more than was copied, and its source.
    pub fn receive(&self, into: &mut [u8]) -> Option<(usize, SocketAddr)> {
        match net::recvfrom(&self.socket, into, RecvFlags::TRUNC) {
            Ok((_, length, source)) => Some((length, canonical(source?.try_into().ok()?))),
            Err(Errno::AGAIN) => None,
            Err(error) => {
                tracing::info!("a datagram did not reach its peer: {error}");
                None
            }
        }
    }

    /// The address as this socket's family writes it.
    pub fn outward(&self, address: SocketAddr) -> SocketAddr {
        match address.ip() {
            IpAddr::V4(ip) if self.is_ipv6 => (ip.to_ipv6_mapped(), address.port()).into(),
            _ => address,
        }
    }
}

impl AsFd for Udp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// One spelling for each peer: IPv4 as itself, no flow label, and a scope only where it matters.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(mut address) if address.ip().is_unicast_link_local() => {
            address.set_flowinfo(0);
            address.into()
        }
        _ => (address.ip().to_canonical(), address.port()).into(),
    }
}

fn name_of(socket: &Descriptor) -> Result<SocketAddr> {
    let name = net::getsockname(socket).map_err(|error| Error::system("naming a socket", error))?;
    name.try_into().map_err(|_| failure!(EAFNOSUPPORT, "the UDP socket has no IP address"))
}
