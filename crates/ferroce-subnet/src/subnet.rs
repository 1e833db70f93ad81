//! From IP addresses to LIDs, GIDs and partition keys, and back.
//!
//! An IPv4 address's LID is its host part, and its GUID ends with the address. An interface's first
//! one is its port's; the others are like alias GUIDs. An IPv6 address is its own GID, and counts
//! as lying beyond a router.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ferroce_types::{Gid, GidEntry, Interface, LinkLayer, Mtu, Port, PortState, limits};

use crate::partition::Partition;
use crate::{DEFAULT_PKEY, Rate, same_partition};

/// The highest LID of a port. Those above are multicast groups'.
pub(crate) const LAST_LID: u16 = 0xbfff;
/// The default subnet prefix, `fe80::/64`.
const PREFIX: u64 = 0xfe80 << 48;
/// The upper half of a GUID that is made from an address.
pub(crate) const GUID_MARK: u32 = limits::VENDOR_ID << 8;

/// What every host of an InfiniBand subnet knows about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subnet {
    pub(crate) mtu: Mtu,
    pub(crate) rate: Rate,
    pub(crate) packet_lifetime: u8,
    pub(crate) udp_uses_broadcast_qkey: bool,
    /// The default partition comes first.
    pub(crate) partitions: Vec<Partition>,
    pub(crate) ports: Vec<PortSettings>,
}

/// What the file says about one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortSettings {
    pub(crate) address: Ipv4Addr,
    pub(crate) lid: Option<u16>,
    pub(crate) guid: Option<u64>,
    pub(crate) alternate: Option<Ipv4Addr>,
}

impl Default for Subnet {
    fn default() -> Self {
        Self {
            mtu: Mtu::Bytes4096,
            rate: Rate::DEFAULT,
            packet_lifetime: 18,
            udp_uses_broadcast_qkey: false,
            partitions: vec![Partition::new(DEFAULT_PKEY)],
            ports: Vec::new(),
        }
    }
}

impl Subnet {
    /// The rate that its ports and paths report.
    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// Whether the UDP port space takes the broadcast group's Q_Key, as the IPOIB one does.
    pub fn udp_uses_broadcast_qkey(&self) -> bool {
        self.udp_uses_broadcast_qkey
    }

    /// The port that stands for `interface`.
    pub fn port(&self, interface: &Interface) -> Port {
        let mut addresses: Vec<_> = interface.addresses.iter().map(|(own, _)| *own).collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        addresses.retain(|address| self.gid(*address).is_some());
        let gids = addresses.iter().filter_map(|address| self.gid(*address));
        let key_to = |partition: &Partition| {
            let best = addresses.iter().filter_map(|address| partition.key_of(*address)).max();
            best.or((partition.pkey == DEFAULT_PKEY).then_some(DEFAULT_PKEY))
        };
        Port {
            state: match (interface.running, addresses.is_empty()) {
                (false, _) => PortState::Down,
                (true, true) => PortState::Init,
                (true, false) => PortState::Active,
            },
            link_layer: LinkLayer::InfiniBand,
            active_mtu: self.mtu_on(interface),
            lid: addresses.first().and_then(|own| self.lid(interface, *own)).unwrap_or(0),
            gids: (0..=(limits::GID_TABLE - 1) as u8)
                .zip(gids)
                .map(|(index, gid)| GidEntry { index, gid, roce_v1: false })
                .collect(),
            pkeys: self.partitions.iter().filter_map(key_to).collect(),
        }
    }

    /// The GID of `address`. A link-local IPv6 address has none, since the subnet's prefix is its.
    pub fn gid(&self, address: IpAddr) -> Option<Gid> {
        let IpAddr::V4(address) = address else {
            return Some(address.into()).filter(|gid| self.address(*gid) == Some(address));
        };
        let made = u64::from(GUID_MARK) << 32 | u64::from(address.to_bits());
        let guid = self.settings(address).and_then(|port| port.guid).unwrap_or(made);
        Some(Gid((u128::from(PREFIX) << 64 | u128::from(guid)).to_be_bytes()))
    }

    /// The address that has `gid`, unless no port can have it.
    pub fn address(&self, gid: Gid) -> Option<IpAddr> {
        let ipv6 = Ipv6Addr::from(gid.0);
        let (prefix, guid) = ((ipv6.to_bits() >> 64) as u64, ipv6.to_bits() as u64);
        if prefix != PREFIX {
            let routable = !(ipv6.is_unspecified()
                || ipv6.is_multicast()
                || ipv6.is_unicast_link_local()
                || ipv6.to_ipv4_mapped().is_some());
            return routable.then_some(ipv6.into());
        }
        if let Some(port) = self.ports.iter().find(|port| port.guid == Some(guid)) {
            return Some(port.address.into());
        }
        let address = Ipv4Addr::from_bits(guid as u32);
        let unicast =
            !(address.is_unspecified() || address.is_multicast() || address.is_broadcast());
        (unicast && self.gid(address.into()) == Some(gid)).then_some(address.into())
    }

    /// The LID by which the port on `interface` reaches `address`, if there is one.
    pub fn lid(&self, interface: &Interface, address: IpAddr) -> Option<u16> {
        let IpAddr::V4(ipv4) = address else { return None };
        if let Some(lid) = self.settings(ipv4).and_then(|port| port.lid) {
            return Some(lid);
        }
        let lid = u16::try_from(i64::from(ipv4.to_bits()) - before_first_lid(interface)?.0).ok()?;
        (self.address_at(interface, lid) == Some(address)).then_some(lid)
    }

    /// The address that the port on `interface` reaches by `lid`, if there is one.
    pub fn address_at(&self, interface: &Interface, lid: u16) -> Option<IpAddr> {
        if let Some(port) = self.ports.iter().find(|port| port.lid == Some(lid)) {
            return Some(port.address.into());
        }
        let (origin, last) = before_first_lid(interface)?;
        let bits = u32::try_from(origin + i64::from(lid)).ok().filter(|bits| *bits <= last)?;
        let address = Ipv4Addr::from_bits(bits);
        let renumbered = self.settings(address).is_some_and(|port| port.lid.is_some());
        ((1..=LAST_LID).contains(&lid) && !renumbered).then_some(address.into())
    }

    /// The key that `address` holds to the partition of `pkey`, if it is a member.
    pub fn key(&self, address: IpAddr, pkey: u16) -> Option<u16> {
        self.partitions.iter().find(|known| same_partition(known.pkey, pkey))?.key_of(address)
    }

    /// A full member's key to the partition of the IPoIB interface that has `address`.
    pub fn ipoib_partition(&self, address: IpAddr) -> u16 {
        let has = |known: &&Partition| known.ipoib.iter().any(|network| network.contains(address));
        self.partitions.iter().find(has).map_or(DEFAULT_PKEY, |partition| partition.pkey)
    }

    /// The GID that takes over when paths through `gid` fail, if the file names one.
    pub fn alternate(&self, gid: Gid) -> Option<Gid> {
        let IpAddr::V4(address) = self.address(gid)? else { return None };
        self.gid(self.settings(address)?.alternate?.into())
    }

    pub(crate) fn mtu_on(&self, interface: &Interface) -> Mtu {
        self.mtu.min(Mtu::for_interface(interface.mtu))
    }

    fn settings(&self, address: Ipv4Addr) -> Option<&PortSettings> {
        self.ports.iter().find(|port| port.address == address)
    }
}

/// The address that would have LID 0 as `interface` sees it, and the last one of its network.
///
/// A network with more addresses than there are LIDs is cut into ranges, each of which starts
/// again at LID 1. One of fewer than 256 addresses counts as the 256 around it.
fn before_first_lid(interface: &Interface) -> Option<(i64, u32)> {
    let (own, prefix) = interface.addresses.iter().find_map(|&(own, prefix)| match own {
        IpAddr::V4(own) => Some((own.to_bits(), prefix)),
        IpAddr::V6(_) => None,
    })?;
    let hosts = u32::MAX >> prefix.min(24);
    let lid = (i64::from(own & hosts) - 1).rem_euclid(LAST_LID.into()) + 1;
    Some((i64::from(own) - lid, own | hosts))
}
