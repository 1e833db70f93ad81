//! What a host knows of its IP network.

use std::net::IpAddr;

/// A network interface that is up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// The kernel's index for it.
    pub index: u32,
    /// Its name, such as `eth0`.
    pub name: String,
    /// Its Ethernet address, or zeros.
    pub hardware_address: [u8; 6],
    /// The largest IP packet that it carries.
    pub mtu: u32,
    /// Whether it has a carrier.
    pub running: bool,
    /// Whether it is the loopback interface.
    pub loopback: bool,
    /// Whether a default route leaves through it.
    pub default_route: bool,
    /// Its usable addresses, each with its prefix length.
    pub addresses: Vec<(IpAddr, u8)>,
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
    /// Whether the destination is this host.
    pub local: bool,
}
