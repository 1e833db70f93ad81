//! What ordinary sockets tell of the network, for sandboxes that forbid netlink or have only part.

use std::ffi::c_char;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::ptr;

use ferroce_types::{Error, Result, Route, error};
use ferroce_wire::netlink::{text, word};
use ferroce_wire::packet::UDP_PORT;
use rustix::net::{AddressFamily, SocketType, netdevice, sockopt};

use super::route::{Exits, FAR_AWAY, Query, USUAL_HOP_LIMIT, default_hop_limit};
use super::table::{Address, Link, Table};
use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

/// The bytes of an `ifreq`: a name, and then one value.
type Record = [u8; size_of::<libc::ifreq>()];
const VALUE: usize = libc::IFNAMSIZ;
const MOST_ADDRESSES: usize = 4096;
/// Drivers whose names are also the kinds of their links.
const KINDS: [&str; 7] = ["bridge", "dummy", "ipvlan", "macvlan", "tun", "veth", "vrf"];

/// The links that have addresses. See `netdevice(7)`.
pub fn table(namespace: &Namespace) -> Result<Table> {
    let socket = namespace.socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let ipv6 = namespace.enter(|| std::fs::read("/proc/thread-self/net/if_inet6"))?;
    let ipv6 = ipv6.unwrap_or_default();
    let ipv6 = String::from_utf8_lossy(&ipv6);
    let mut table = Table::default();
    for (label, address) in
        ipv4_addresses(&socket)?.into_iter().chain(ipv6.lines().filter_map(read_ipv6))
    {
        let name = label.split(':').next().unwrap_or_default();
        if let (Ok(index), Some(link)) =
            (netdevice::name_to_index(&socket, name), link(&socket, name))
        {
            table.links.insert(index, link);
            table.addresses.entry(index).or_default().push(address);
        }
    }
    Ok(table)
}

fn ipv4_addresses(socket: &Descriptor) -> Result<Vec<(String, Address)>> {
    let mut records: Vec<Record> = vec![[0; _]; MOST_ADDRESSES];
    let mut list = libc::ifconf {
        ifc_len: size_of_val(&records[..]) as i32,
        ifc_ifcu: libc::__c_anonymous_ifc_ifcu { ifcu_buf: records.as_mut_ptr().cast::<c_char>() },
    };
    // SAFETY: the kernel writes at most the given length to the buffer.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFCONF, &raw mut list) } < 0 {
        return Err(Error::system("listing network interfaces", std::io::Error::last_os_error()));
    }
    records.truncate(list.ifc_len as usize / size_of::<Record>());
    let ip = |record: &Record| {
        Ipv4Addr::from(std::array::from_fn::<u8, 4, _>(|at| record[VALUE + 4 + at]))
    };
    let read = |record: Record| {
        let mask =
            ask(socket, libc::SIOCGIFNETMASK, record).map_or(Ipv4Addr::BROADCAST, |it| ip(&it));
        let prefix_length = mask.to_bits().count_ones() as u8;
        let address =
            Address { ip: ip(&record).into(), prefix_length, avoided: false, secondary: false };
        (text(&record[..VALUE]), address)
    };
    Ok(records.into_iter().map(read).collect())
}

fn read_ipv6(line: &str) -> Option<(String, Address)> {
    let [ip, _, prefix_length, _, flags, name] = *line.split_whitespace().collect::<Vec<_>>()
    else {
        return None;
    };
    let flags = u32::from_str_radix(flags, 16).ok()?;
    let address = Address {
        ip: Ipv6Addr::from_bits(u128::from_str_radix(ip, 16).ok()?).into(),
        prefix_length: u8::from_str_radix(prefix_length, 16).ok()?,
        avoided: flags & libc::IFA_F_DEPRECATED != 0,
        secondary: flags & libc::IFA_F_SECONDARY != 0,
    };
    (flags & (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED) == 0)
        .then(|| (name.to_owned(), address))
}

fn link(socket: &Descriptor, name: &str) -> Option<Link> {
    let mut named: Record = [0; _];
    named[..VALUE - 1].get_mut(..name.len())?.copy_from_slice(name.as_bytes());
    let value = |request| Some(ask(socket, request, named)?[VALUE..].to_vec());
    let flags = i32::from(u16::from_ne_bytes(*value(libc::SIOCGIFFLAGS)?.first_chunk()?));
    let hardware_address = value(libc::SIOCGIFHWADDR).and_then(|it| it[2..].first_chunk().copied());
    Some(Link {
        name: name.to_owned(),
        kind: driver(socket, named).filter(|it| KINDS.contains(&it.as_str())).unwrap_or_default(),
        hardware_address: hardware_address.unwrap_or_default(),
        mtu: word(&value(libc::SIOCGIFMTU)?, 0)?,
        running: flags & libc::IFF_UP != 0 && flags & libc::IFF_RUNNING != 0,
        loopback: flags & libc::IFF_LOOPBACK != 0,
        master: 0,
    })
}

fn driver(socket: &Descriptor, mut record: Record) -> Option<String> {
    const GET_DRIVER_INFO: u32 = 3;
    // An `ethtool_drvinfo`.
    let mut facts = [0_u8; 196];
    facts[..4].copy_from_slice(&GET_DRIVER_INFO.to_ne_bytes());
    let place = ptr::from_mut(&mut facts).expose_provenance().to_ne_bytes();
    record[VALUE..][..place.len()].copy_from_slice(&place);
    // SAFETY: the record has the size of an `ifreq`, and points to what this command fills in.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &raw mut record) };
    (status == 0).then(|| text(&facts[4..36]))
}

/// Makes a request whose whole answer is in its record.
fn ask(socket: &Descriptor, request: libc::Ioctl, mut record: Record) -> Option<Record> {
    // SAFETY: the record has the size of an `ifreq`, and no caller's request follows a pointer.
    (unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut record) } == 0).then_some(record)
}

/// The route that a UDP socket takes. Nothing is sent.
pub fn route(namespace: &Namespace, table: &Table, query: Query) -> Result<Route> {
    let Query { source, destination, interface } = query;
    let failed = |error| Error::system(format_args!("routing to {destination}"), error);
    let scoped = |ip, port| match ip {
        IpAddr::V4(_) => SocketAddr::new(ip, port),
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, interface).into(),
    };
    let family = if destination.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = namespace.socket(family, SocketType::DGRAM, None)?;
    if let Some(source) = source {
        rustix::net::bind(&socket, &scoped(source, 0)).map_err(failed)?;
    }
    if let Some(link) = table.links.get(&interface) {
        let name = link.name.as_bytes();
        // Old kernels allow it only to root.
        _ = crate::system_call::set_option(&socket, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name);
    }
    rustix::net::connect(&socket, &scoped(destination, UDP_PORT)).map_err(failed)?;
    let own =
        rustix::net::getsockname(&socket).and_then(SocketAddr::try_from).map_err(failed)?.ip();

    let owner = |ip: IpAddr| {
        let has = |index: &u32| {
            table.addresses.get(index).is_some_and(|all| all.iter().any(|it| it.ip == ip))
        };
        let owns = |(index, link): &(&u32, &Link)| has(index) || link.loopback && ip.is_loopback();
        let owners = table.links.iter().filter(owns).map(|(index, _)| *index);
        owners.min_by_key(|index| *index != interface)
    };
    let here = owner(destination);
    let interface = here.or(Some(interface).filter(|it| *it != 0)).or_else(|| owner(own));
    let interface = interface.ok_or_else(|| error!(EADDRNOTAVAIL, "no interface has {own}"))?;
    let mtu =
        if destination.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) };
    Ok(Route {
        interface,
        source: own,
        hop_limit: default_hop_limit(namespace, destination, interface).unwrap_or(USUAL_HOP_LIMIT),
        mtu: mtu.ok().filter(|mtu| *mtu != 0),
        local: here.is_some(),
    })
}

/// The source addresses of the default routes.
pub fn exits(namespace: &Namespace, table: &Table) -> Exits {
    let to =
        |destination| route(namespace, table, Query { source: None, destination, interface: 0 });
    let sources = FAR_AWAY.into_iter().flat_map(to).map(|route| route.source);
    Exits { interfaces: Vec::new(), sources: sources.collect() }
}
