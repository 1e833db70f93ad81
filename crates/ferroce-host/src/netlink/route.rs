//! Look-ups in the routing table. It is never listed, since it may hold millions of routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6};

use ferroce_types::{Error, Result, Route, ensure, error};
use ferroce_wire::netlink::{Request, address, attribute, short_records, word};
use rustix::io;
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::socket::Socket;
use crate::namespace::Namespace;

/// The size of `rtmsg`.
const ROUTE_LENGTH: usize = 12;
/// Asks for the table's entry, not for the path made from it.
const FIB_MATCH: u32 = 0x2000;
const METRIC_MTU: u16 = 2;
const METRIC_HOP_LIMIT: u16 = 10;
pub const USUAL_HOP_LIMIT: u8 = 64;
/// Reserved addresses, which only a default route leads to. Nothing is sent to them.
pub const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(255, 255, 255, 254)),
    IpAddr::V6(Ipv6Addr::new(0x3fff, 0xfff, 0, 0, 0, 0, 0, 1)),
];

/// Where the default routes leave, and the source addresses that they take.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Exits {
    pub interfaces: Vec<u32>,
    pub sources: Vec<IpAddr>,
}

impl Exits {
    pub fn find(socket: &mut Socket) -> Self {
        let mut exits = Self::default();
        for destination in FAR_AWAY {
            let query = Query { source: None, destination, interface: 0 };
            let Ok(path @ Reply { local: false, .. }) = query.ask(socket, 0) else { continue };
            exits.interfaces.extend(path.interface);
            exits
                .interfaces
                .extend(query.ask(socket, FIB_MATCH).into_iter().flat_map(|it| it.hops));
            exits.sources.extend(path.source);
        }
        exits
    }
}

/// What a caller asks of the routing table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Query {
    pub source: Option<IpAddr>,
    pub destination: IpAddr,
    pub interface: u32,
}

pub(super) struct Reply {
    local: bool,
    interface: Option<u32>,
    source: Option<IpAddr>,
    hop_limit: Option<u8>,
    mtu: Option<u32>,
    /// The interfaces of an entry that has several next hops.
    hops: Vec<u32>,
}

impl Query {
    pub fn look_up(&self, socket: &mut Socket, namespace: &Namespace) -> Result<Route> {
        let destination = self.destination;
        ensure!(
            self.source.is_none_or(|source| source.is_ipv4() == destination.is_ipv4()),
            EINVAL,
            "the source is not of the same address family as {destination}"
        );
        let reply = self.ask(socket, 0).map_err(|error| match self.source {
            Some(source) => Error::system(format!("routing from {source} to {destination}"), error),
            None => Error::system(format!("routing to {destination}"), error),
        })?;
        // Given an interface with no route, IPv4 assumes that the destination is its neighbour.
        if self.interface != 0 && destination.is_ipv4() && !destination.is_multicast() {
            let unrouted =
                self.ask(socket, FIB_MATCH).is_err_and(|it| it == io::Errno::HOSTUNREACH);
            ensure!(
                !unrouted,
                ENETUNREACH,
                "interface {} has no route to {destination}",
                self.interface
            );
        }
        // The path to this host goes through loopback, but the entry names the address's interface.
        let entry = reply.local.then(|| self.ask(socket, FIB_MATCH).ok()).flatten();
        let interface = (entry.and_then(|entry| entry.interface).or(reply.interface))
            .ok_or_else(|| error!(ENETUNREACH, "the route to {destination} has no interface"))?;
        let source = (self.source.or(reply.source)).ok_or_else(|| {
            error!(EADDRNOTAVAIL, "no address of this host reaches {destination}")
        })?;
        let hop_limit = (reply.hop_limit)
            .or_else(|| default_hop_limit(namespace, destination, interface))
            .unwrap_or(USUAL_HOP_LIMIT);
        Ok(Route { interface, source, hop_limit, mtu: reply.mtu, local: reply.local })
    }

    fn ask(&self, socket: &mut Socket, flags: u32) -> io::Result<Reply> {
        let (family, bits) = match self.destination {
            IpAddr::V4(_) => (libc::AF_INET, 32),
            IpAddr::V6(_) => (libc::AF_INET6, 128),
        };
        let mut fixed = [0; ROUTE_LENGTH];
        fixed[..3].copy_from_slice(&[family as u8, bits, self.source.map_or(0, |_| bits)]);
        fixed[8..].copy_from_slice(&flags.to_ne_bytes());
        let mut request = Request::get(libc::RTM_GETROUTE, &fixed);
        request.add_address(libc::RTA_DST, self.destination);
        if let Some(source) = self.source {
            request.add_address(libc::RTA_SRC, source);
        }
        if self.interface != 0 {
            request.add(libc::RTA_OIF, &self.interface.to_ne_bytes());
        }
        socket.ask(&request, read_reply)?.pop().ok_or(io::Errno::NETUNREACH)
    }
}

pub(super) fn read_reply(body: &[u8]) -> Option<Reply> {
    let (&[.., kind, _, _, _, _], rest) = body.split_first_chunk::<ROUTE_LENGTH>()?;
    let metrics = attribute(rest, libc::RTA_METRICS).unwrap_or_default();
    let metric = |kind| word(attribute(metrics, kind)?, 0);
    let hops = short_records(attribute(rest, libc::RTA_MULTIPATH).unwrap_or_default());
    Some(Reply {
        local: kind == libc::RTN_LOCAL,
        interface: attribute(rest, libc::RTA_OIF).and_then(|value| word(value, 0)),
        source: attribute(rest, libc::RTA_PREFSRC).and_then(address),
        hop_limit: metric(METRIC_HOP_LIMIT).and_then(|limit| limit.try_into().ok()),
        mtu: metric(METRIC_MTU),
        hops: hops.filter_map(|hop| word(hop, 4)).collect(),
    })
}

/// What a socket would use, which needs no `/proc`. Nothing is sent.
pub fn default_hop_limit(namespace: &Namespace, destination: IpAddr, interface: u32) -> Option<u8> {
    let IpAddr::V6(destination) = destination else {
        let socket = namespace.socket(AddressFamily::INET, SocketType::DGRAM, None).ok()?;
        return sockopt::ip_ttl(&socket).ok()?.try_into().ok();
    };
    // Each interface has its own, which shows once the socket has a route.
    let socket = namespace.socket(AddressFamily::INET6, SocketType::DGRAM, None).ok()?;
    let port = ferroce_wire::packet::UDP_PORT;
    rustix::net::connect(&socket, &SocketAddrV6::new(destination, port, 0, interface)).ok()?;
    sockopt::ipv6_unicast_hops(&socket).ok()
}
