//! The kernel's links and addresses, kept up to date from its announcements.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ferroce_wire::netlink::{Request, address, attribute, text, word};
use rustix::io;

use super::socket::Socket;

/// The size of `ifinfomsg`.
const LINK_LENGTH: usize = 16;
/// The size of `ifaddrmsg`.
const ADDRESS_LENGTH: usize = 8;
const SKIP_STATISTICS: u32 = 1 << 3;

/// The links and their usable addresses, by index.
#[derive(Debug, Default)]
pub struct Table {
    pub links: BTreeMap<u32, Link>,
    pub addresses: BTreeMap<u32, Vec<Address>>,
}

#[derive(Debug, Default)]
pub struct Link {
    pub name: String,
    /// Such as `veth` or `bridge`. Hardware has none.
    pub kind: String,
    pub hardware_address: [u8; 6],
    pub mtu: u32,
    pub running: bool,
    pub loopback: bool,
    /// The index of its bridge, bond or VRF, or 0.
    pub master: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub ip: IpAddr,
    pub prefix_length: u8,
    /// Whether the kernel avoids it as a source: deprecated, or of less than global scope.
    pub avoided: bool,
    /// Whether it is a secondary IPv4 address, or a temporary IPv6 one.
    pub secondary: bool,
}

impl Table {
    /// Asks for all of it.
    pub fn load(socket: &mut Socket) -> io::Result<Self> {
        let mut links = Request::dump(libc::RTM_GETLINK, &[0; LINK_LENGTH]);
        // With a mask, the kernel also sizes its datagrams for the largest interface.
        links.add(libc::IFLA_EXT_MASK, &SKIP_STATISTICS.to_ne_bytes());
        let links = socket.ask(&links, read_link)?.into_iter().collect();
        let mut table = Self { links, addresses: BTreeMap::new() };
        let addresses = Request::dump(libc::RTM_GETADDR, &[0; ADDRESS_LENGTH]);
        for (index, address, usable) in socket.ask(&addresses, read_address)? {
            table.addresses.entry(index).or_default().extend(usable.then_some(address));
        }
        Ok(table)
    }

    /// Follows one announcement.
    pub fn apply(&mut self, kind: u16, body: &[u8]) -> Option<()> {
        match kind {
            libc::RTM_NEWLINK => self.links.extend(read_link(body)),
            libc::RTM_DELLINK => {
                let (index, _) = read_link(body)?;
                self.links.remove(&index);
                self.addresses.remove(&index);
            }
            libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                let (index, new, usable) = read_address(body)?;
                let known = self.addresses.entry(index).or_default();
                let same = |it: &Address| (it.ip, it.prefix_length) == (new.ip, new.prefix_length);
                let place = known.iter().position(same);
                let replaced = place.map_or(known.len()..known.len(), |place| place..place + 1);
                known.splice(replaced, (usable && kind == libc::RTM_NEWADDR).then_some(new));
            }
            _ => {}
        }
        Some(())
    }
}

fn read_link(body: &[u8]) -> Option<(u32, Link)> {
    // A bridge announces its ports under a family of its own.
    let (fixed @ [0, ..], rest) = body.split_first_chunk::<LINK_LENGTH>()? else { return None };
    let flags = word(fixed, 8)? as i32;
    let number = |kind| word(attribute(rest, kind)?, 0);
    let kind =
        attribute(rest, libc::IFLA_LINKINFO).and_then(|it| attribute(it, libc::IFLA_INFO_KIND));
    let hardware_address = attribute(rest, libc::IFLA_ADDRESS).and_then(|it| it.try_into().ok());
    let link = Link {
        name: text(attribute(rest, libc::IFLA_IFNAME)?),
        kind: text(kind.unwrap_or_default()),
        hardware_address: hardware_address.unwrap_or_default(),
        mtu: number(libc::IFLA_MTU)?,
        // IFF_RUNNING follows the carrier up to a second late, but gVisor has only that.
        running: flags & libc::IFF_UP != 0
            && (flags & libc::IFF_LOWER_UP != 0
                || flags & libc::IFF_RUNNING != 0 && attribute(rest, libc::IFLA_CARRIER).is_none()),
        loopback: flags & libc::IFF_LOOPBACK != 0,
        master: number(libc::IFLA_MASTER).unwrap_or(0),
    };
    Some((word(fixed, 4)?, link))
}

/// The link's index, the address, and whether it can be used.
fn read_address(body: &[u8]) -> Option<(u32, Address, bool)> {
    let (fixed @ &[family, prefix_length, flags, scope, ..], rest) =
        body.split_first_chunk::<ADDRESS_LENGTH>()?;
    if !matches!(i32::from(family), libc::AF_INET | libc::AF_INET6) {
        return None;
    }
    let has = |flag| u32::from(flags) & flag != 0;
    // On a point-to-point link, IFA_ADDRESS is the peer's.
    let own = attribute(rest, libc::IFA_LOCAL).or_else(|| attribute(rest, libc::IFA_ADDRESS))?;
    let address = Address {
        ip: address(own)?,
        prefix_length,
        avoided: has(libc::IFA_F_DEPRECATED) || scope >= libc::RT_SCOPE_LINK,
        secondary: has(libc::IFA_F_SECONDARY),
    };
    Some((word(fixed, 4)?, address, !has(libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED)))
}
