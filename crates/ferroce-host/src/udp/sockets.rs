//! The sockets that packets arrive at and leave from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ferroce_types::{Error, Result, error};
use ferroce_wire::grh;
use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP, c_int};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};

use super::system::set_number;
use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

/// What we ask for. The kernel caps it at `rmem_max` or `wmem_max`, then doubles it.
const BUFFER_SIZE: c_int = 4 << 20;
const PORT_ATTEMPTS: usize = 16;

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn loopback(self) -> IpAddr {
        self.choose(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    }

    pub fn choose<T>(self, ipv4: T, ipv6: T) -> T {
        if self == Self::V4 { ipv4 } else { ipv6 }
    }

    fn wildcard(self, port: u16) -> SocketAddr {
        SocketAddr::new(
            self.choose(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()),
            port,
        )
    }

    fn socket(
        self,
        namespace: &Namespace,
        options: &[(c_int, c_int, c_int)],
    ) -> Result<Descriptor> {
        let family = self.choose(AddressFamily::INET, AddressFamily::INET6);
        let socket = namespace.socket(family, SocketType::DGRAM, None)?;
        let own = self.choose(None, Some(&(SOL_IPV6, libc::IPV6_V6ONLY, 1)));
        for &(level, name, value) in options.iter().chain(own) {
            set_number(&socket, level, name, value).map_err(|error| {
                Error::system(format_args!("setting UDP socket option {level}/{name}"), error)
            })?;
        }
        Ok(socket)
    }
}

/// Binds the RoCE port, beside this user's other processes.
pub fn open_receiver(namespace: &Namespace, family: Family, port: u16) -> Result<Descriptor> {
    let [first, second, third] = family.choose(
        [libc::IP_PKTINFO, libc::IP_RECVTOS, libc::IP_RECVTTL].map(|name| (SOL_IP, name, 1)),
        [libc::IPV6_RECVPKTINFO, libc::IPV6_FLOWINFO, libc::IPV6_RECVHOPLIMIT]
            .map(|name| (SOL_IPV6, name, 1)),
    );
    let shared = (SOL_SOCKET, libc::SO_REUSEPORT, 1);
    let large = (SOL_SOCKET, libc::SO_RCVBUF, BUFFER_SIZE);
    let socket = family.socket(namespace, &[first, second, third, shared, large])?;

    // On IPv4 every process gets the packets of any joined group. If only one socket wanted them,
    // some kernels would treat them as unicast and steer them to another socket of the port.
    let groups =
        family.choose((SOL_IP, libc::IP_MULTICAST_ALL, 1), (SOL_IPV6, libc::IPV6_MULTICAST_ALL, 0));
    // RoCE senders leave the UDP checksum zero, on IPv6 too.
    let no_checksum = (SOL_UDP, libc::UDP_NO_CHECK6_RX, 1);
    for (level, name, value) in [groups, no_checksum, (SOL_UDP, libc::UDP_GRO, 1)] {
        if let Err(error) = set_number(&socket, level, name, value) {
            tracing::debug!("doing without UDP socket option {level}/{name}: {error}");
        }
    }
    match rustix::net::bind(&socket, &family.wildcard(port)) {
        Ok(()) => Ok(socket),
        Err(Errno::ADDRINUSE) => Err(error!(
            EADDRINUSE,
            "UDP port {port} is taken by another user, another program or the kernel's Soft-RoCE; \
             set FERROCE_UDP_PORT to the same free port on all hosts"
        )),
        Err(error) => Err(Error::system(format_args!("binding UDP port {port}"), error)),
    }
}

/// A socket to send from.
///
/// It stays unconnected and forbids fragments, since only then are its IPv4 IDs known: 0 for each
/// datagram, counting up through the packets that the kernel cuts it into.
#[derive(Debug)]
pub struct Source {
    pub socket: Descriptor,
    pub port: u16,
    /// Whether the kernel can cut datagrams.
    pub segments: bool,
}

impl Source {
    pub fn open(namespace: &Namespace, family: Family) -> Result<Self> {
        let [whole, no_echo] = family.choose(
            [
                (SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
                (SOL_IP, libc::IP_MULTICAST_LOOP, 0),
            ],
            [
                (SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO),
                (SOL_IPV6, libc::IPV6_MULTICAST_LOOP, 0),
            ],
        );
        let (large, unread) =
            ((SOL_SOCKET, libc::SO_SNDBUF, BUFFER_SIZE), (SOL_SOCKET, libc::SO_RCVBUF, 0));
        let socket = family.socket(namespace, &[whole, no_echo, large, unread])?;
        let segments = set_number(&socket, SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();

        let ports = std::iter::repeat_with(|| grh::source_port(super::random() as u32));
        let port = (ports.take(PORT_ATTEMPTS))
            .find(|&port| rustix::net::bind(&socket, &family.wildcard(port)).is_ok())
            .ok_or_else(|| error!(EADDRNOTAVAIL, "found no free UDP source port above 49151"))?;
        Ok(Self { socket, port, segments })
    }
}
