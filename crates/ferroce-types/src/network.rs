//! What a host knows of its IP network.

use std::net::IpAddr;

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// The kernel's index for it.
    pub index: u32,
    /// Its name, such as `eth0`.
    pub name: String,
    /// Its Ethernet address, or zeros.
    pub hardware_address: [u8; 6],
    /// Tells it from others with that address. 0 where its maker has made the address unique.
    pub salt: u64,
    /// The largest IP packet that it carries.
    pub mtu: u32,
    /// Whether it is up, and has a carrier.
    pub running: bool,
    /// Whether it is the loopback interface.
    pub loopback: bool,
    /// What it is there for.
    pub role: InterfaceRole,
    /// The index of the VRF that it is in, or 0.
    pub vrf: u32,
    /// Whether a default route leaves through it, or takes its source address from it.
    pub default_route: bool,
    /// Its usable addresses, each with its prefix length, the most widely routed first.
    pub addresses: Vec<(IpAddr, u8)>,
}

impl Interface {
    /// Whether it has this address.
    pub fn has(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|(own, _)| *own == address)
    }

    /// Whether it has an address that can cross a router.
    pub fn is_numbered(&self) -> bool {
        self.addresses.iter().any(|(address, _)| is_routable(*address))
    }
}

/// Whether `address` can cross a router.
pub fn is_routable(address: IpAddr) -> bool {
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !link_local && !address.is_loopback()
}

/// What an interface is there for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InterfaceRole {
    /// It leads to other hosts.
    #[default]
    Link,
    /// It leads only to this host's containers and guests, or is a port of a bridge or bond.
    Inner,
    /// It only holds addresses, whose packets leave through others: loopback, a dummy or a VRF.
    Anchor,
}

/// The routing table's answer for one destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The interface that packets leave through; for a local destination, the one that has it.
    pub interface: u32,
    /// The source address: the caller's, or the one that the table prefers.
    pub source: IpAddr,
    /// The time to live for packets on this route.
    pub hop_limit: u8,
    /// The largest IP packet that it carries, where that is known.
    pub mtu: Option<u32>,
    /// Whether the destination is this host.
    pub local: bool,
}

/// The IP-level facts of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    /// The sender's address.
    pub source: IpAddr,
    /// The receiver's address, or a group's.
    pub destination: IpAddr,
    /// The interface that it leaves or arrives through.
    pub interface: u32,
    /// The 20-bit flow label.
    pub flow_label: u32,
    /// The time to live.
    pub hop_limit: u8,
    /// The type of service.
    pub traffic_class: u8,
}

impl Flow {
    /// The bits of the traffic class for explicit congestion notification. Both set is the mark.
    pub const ECN: u8 = 0b11;
    /// ECT(0): a switch may mark the packet rather than drop it.
    pub const ECN_CAPABLE: u8 = 0b10;

    /// The flow of an answer.
    pub fn reversed(&self) -> Self {
        Self { source: self.destination, destination: self.source, ..*self }
    }

    /// The flow with these ECN bits, whatever the program or the peer asked for.
    pub fn with_ecn(&self, bits: u8) -> Self {
        Self { traffic_class: self.traffic_class & !Self::ECN | bits, ..*self }
    }
}
