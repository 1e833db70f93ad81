//! How ports are addressed.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// A port's or multicast group's global identifier. On RoCEv2 it is an IP address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID of an empty table entry.
    pub const ZERO: Self = Self([0; 16]);

    /// The IP address that this GID stands for on RoCEv2.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether this names a multicast group, an IPv4-mapped one included.
    pub fn is_multicast(self) -> bool {
        self.to_ip().is_multicast()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(formatter)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// The routed part of an address (`ibv_global_route`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GlobalRoute {
    /// The destination port or group.
    pub destination: Gid,
    /// The index of the source in the port's GID table.
    pub source_index: u8,
    /// The 20-bit flow label.
    pub flow_label: u32,
    /// The IP time to live.
    pub hop_limit: u8,
    /// The IP type of service.
    pub traffic_class: u8,
}

/// The way to a remote port (`ibv_ah_attr`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressVector {
    /// The routed part, which RoCE needs to leave the host.
    pub global: Option<GlobalRoute>,
    /// The destination's local identifier.
    pub destination_lid: u16,
    /// The service level.
    pub service_level: u8,
    /// The low bits of the source LID.
    pub source_path_bits: u8,
    /// The `ibv_rate` code of the rate limit; 0 for none.
    pub static_rate: u8,
    /// The local port, counted from 1.
    pub port: u8,
}
