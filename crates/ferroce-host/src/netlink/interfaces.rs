//! The interfaces that are up, with their addresses.

use std::net::IpAddr;

use ferroce_types::Interface;
use rustix::io;

use super::message::{Request, address, attribute, short_records, word};
use super::route::ROUTE_LENGTH;
use super::socket::Socket;

/// The size of `ifinfomsg`.
const LINK_LENGTH: usize = 16;
/// The size of `ifaddrmsg`.
const ADDRESS_LENGTH: usize = 8;
const SKIP_STATISTICS: u32 = 1 << 3;

/// In the order of their indexes, each with its IPv4 addresses first.
pub fn list(socket: &mut Socket) -> io::Result<Vec<Interface>> {
    let mut links = Request::dump(libc::RTM_GETLINK, &[0; LINK_LENGTH]);
    // With a mask, the kernel also sizes its datagrams for the largest interface.
    links.add(libc::IFLA_EXT_MASK, &SKIP_STATISTICS.to_ne_bytes());
    let mut interfaces = socket.ask(&links, read_link)?;
    let addresses =
        socket.ask(&Request::dump(libc::RTM_GETADDR, &[0; ADDRESS_LENGTH]), read_address)?;
    let routes = Request::dump(libc::RTM_GETROUTE, &[0; ROUTE_LENGTH]);
    let exits = socket.ask(&routes, read_default_route)?.concat();

    interfaces.sort_by_key(|interface| interface.index);
    for (index, address, prefix_length) in addresses {
        if let Ok(place) = interfaces.binary_search_by_key(&index, |interface| interface.index) {
            interfaces[place].addresses.push((address, prefix_length));
        }
    }
    for interface in &mut interfaces {
        interface.default_route = exits.contains(&interface.index);
    }
    Ok(interfaces)
}

pub(super) fn read_link(body: &[u8]) -> Option<Interface> {
    let (fixed, rest) = body.split_at_checked(LINK_LENGTH)?;
    let flags = word(fixed, 8)? as i32;
    let name = attribute(rest, libc::IFLA_IFNAME)?.split(|&byte| byte == 0).next()?;
    let hardware_address = attribute(rest, libc::IFLA_ADDRESS).and_then(|it| it.try_into().ok());
    (flags & libc::IFF_UP != 0).then_some(Interface {
        index: word(fixed, 4)?,
        name: String::from_utf8_lossy(name).into_owned(),
        hardware_address: hardware_address.unwrap_or_default(),
        mtu: word(attribute(rest, libc::IFLA_MTU)?, 0)?,
        // IFF_RUNNING follows the carrier up to a second late.
        running: flags & libc::IFF_LOWER_UP != 0,
        loopback: flags & libc::IFF_LOOPBACK != 0,
        default_route: false,
        addresses: Vec::new(),
    })
}

pub(super) fn read_address(body: &[u8]) -> Option<(u32, IpAddr, u8)> {
    let (fixed @ [family, prefix_length, flags, ..], rest) =
        body.split_first_chunk::<ADDRESS_LENGTH>()?;
    let unusable = u32::from(*flags) & (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED) != 0;
    if unusable || !is_ip(*family) {
        return None;
    }
    // On a point-to-point link, IFA_ADDRESS is the peer's.
    let own = attribute(rest, libc::IFA_LOCAL).or_else(|| attribute(rest, libc::IFA_ADDRESS))?;
    Some((word(fixed, 4)?, address(own)?, *prefix_length))
}

/// The interfaces that it leaves through, if this is a default route of the main table.
pub(super) fn read_default_route(body: &[u8]) -> Option<Vec<u32>> {
    let (&[family, prefix_length, _, _, table, _, _, kind, ..], rest) =
        body.split_first_chunk::<ROUTE_LENGTH>()?;
    if !is_ip(family) || (prefix_length, table, kind) != (0, libc::RT_TABLE_MAIN, libc::RTN_UNICAST)
    {
        return None;
    }
    let hops = short_records(attribute(rest, libc::RTA_MULTIPATH).unwrap_or_default());
    let single = attribute(rest, libc::RTA_OIF).and_then(|value| word(value, 0));
    Some(hops.filter_map(|hop| word(hop, 4)).chain(single).collect())
}

fn is_ip(family: u8) -> bool {
    matches!(i32::from(family), libc::AF_INET | libc::AF_INET6)
}
