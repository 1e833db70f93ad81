//! The sockets that packets arrive at and leave from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ferroce_engine::OWN_PORTS;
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
/// Room for a few dozen ICMP errors.
const ERROR_QUEUE_SIZE: c_int = 32 << 10;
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

    pub fn raw(self) -> AddressFamily {
        self.choose(AddressFamily::INET, AddressFamily::INET6)
    }

    pub fn wildcard(self, port: u16) -> SocketAddr {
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
        let socket = namespace.socket(self.raw(), SocketType::DGRAM, None)?;
        set_all(&socket, self.choose(&[], &[(SOL_IPV6, libc::IPV6_V6ONLY, 1)]))?;
        set_all(&socket, options).map(|()| socket)
    }

    /// The options that have the kernel tell a datagram's addresses, class and hop limit.
    fn facts(self) -> [(c_int, c_int, c_int); 3] {
        self.choose(
            [libc::IP_PKTINFO, libc::IP_RECVTOS, libc::IP_RECVTTL].map(|name| (SOL_IP, name, 1)),
            [libc::IPV6_RECVPKTINFO, libc::IPV6_FLOWINFO, libc::IPV6_RECVHOPLIMIT]
                .map(|name| (SOL_IPV6, name, 1)),
        )
    }
}

fn set_all(socket: &Descriptor, options: &[(c_int, c_int, c_int)]) -> Result<()> {
    options.iter().try_for_each(|&(level, name, value)| {
        set_number(socket, level, name, value).map_err(|error| {
            Error::system(format_args!("setting socket option {level}/{name}"), error)
        })
    })
}

/// A socket for IPv4 and IPv6, or for IPv4 on a host that has only that.
pub fn both_families(namespace: &Namespace, kind: SocketType) -> Result<(Descriptor, Family)> {
    match namespace.socket(AddressFamily::INET6, kind, None) {
        Ok(socket) => {
            set_all(&socket, &[(SOL_IPV6, libc::IPV6_V6ONLY, 0)]).map(|()| (socket, Family::V6))
        }
        Err(_) => Ok((namespace.socket(AddressFamily::INET, kind, None)?, Family::V4)),
    }
}

/// The size of the receive buffer that an [`Inlet`] gets.
pub fn receive_capacity(namespace: &Namespace) -> Result<usize> {
    let socket = Family::V4.socket(namespace, &[(SOL_SOCKET, libc::SO_RCVBUF, BUFFER_SIZE)])?;
    Ok(rustix::net::sockopt::socket_recv_buffer_size(&socket).unwrap_or(0))
}

/// A socket that packets arrive at.
#[derive(Debug)]
pub struct Inlet {
    pub socket: Descriptor,
    pub port: u16,
}

impl Inlet {
    /// Binds the RoCE port, beside this user's other processes.
    pub fn standard(namespace: &Namespace, family: Family, port: u16) -> Result<Self> {
        let socket = family.socket(namespace, &[(SOL_SOCKET, libc::SO_REUSEPORT, 1)])?;
        // On IPv4 every process gets the packets of any joined group. If only one socket wanted them,
        // some kernels would treat them as unicast and steer them to another socket of the port.
        let groups = family
            .choose((SOL_IP, libc::IP_MULTICAST_ALL, 1), (SOL_IPV6, libc::IPV6_MULTICAST_ALL, 0));
        set_if_possible(&socket, groups);
        Self::bind(socket, family, port)
    }

    /// Binds a port for this process alone, in both families.
    pub fn own(namespace: &Namespace, port: u16) -> Result<Self> {
        let (socket, family) = both_families(namespace, SocketType::DGRAM)?;
        set_all(&socket, &Family::V4.facts())?;
        set_if_possible(&socket, (SOL_IP, libc::IP_MULTICAST_ALL, 0));
        Self::bind(socket, family, port)
    }

    fn bind(socket: Descriptor, family: Family, port: u16) -> Result<Self> {
        set_all(&socket, &family.facts())?;
        set_all(&socket, &[(SOL_SOCKET, libc::SO_RCVBUF, BUFFER_SIZE)])?;
        // RoCE senders leave the UDP checksum zero, on IPv6 too.
        set_if_possible(&socket, (SOL_UDP, libc::UDP_NO_CHECK6_RX, 1));
        set_if_possible(&socket, (SOL_UDP, libc::UDP_GRO, 1));
        match rustix::net::bind(&socket, &family.wildcard(port)) {
            Ok(()) => Ok(Self { socket, port }),
            Err(Errno::ADDRINUSE) => Err(error!(
                EADDRINUSE,
                "UDP port {port} is taken by another user, another program or the kernel's Soft-RoCE"
            )),
            Err(error) => Err(Error::system(format_args!("binding UDP port {port}"), error)),
        }
    }
}

fn set_if_possible(socket: &Descriptor, option: (c_int, c_int, c_int)) {
    if let Err(error) = set_all(socket, &[option]) {
        tracing::debug!("doing without: {error}");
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
        let [whole, no_echo, errors] = family.choose(
            [
                (SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
                (SOL_IP, libc::IP_MULTICAST_LOOP, 0),
                (SOL_IP, libc::IP_RECVERR, 1),
            ],
            [
                (SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO),
                (SOL_IPV6, libc::IPV6_MULTICAST_LOOP, 0),
                (SOL_IPV6, libc::IPV6_RECVERR, 1),
            ],
        );
        let (large, small) = (
            (SOL_SOCKET, libc::SO_SNDBUF, BUFFER_SIZE),
            (SOL_SOCKET, libc::SO_RCVBUF, ERROR_QUEUE_SIZE),
        );
        let socket = family.socket(namespace, &[whole, no_echo, errors, large, small])?;
        let segments = set_number(&socket, SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();

        let ports = std::iter::repeat_with(|| grh::source_port(super::random() as u32));
        let port = (ports.filter(|port| !OWN_PORTS.contains(port)).take(PORT_ATTEMPTS))
            .find(|&port| rustix::net::bind(&socket, &family.wildcard(port)).is_ok())
            .ok_or_else(|| error!(EADDRNOTAVAIL, "found no free UDP source port above 49151"))?;
        Ok(Self { socket, port, segments })
    }
}
