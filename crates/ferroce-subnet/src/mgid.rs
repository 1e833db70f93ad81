//! The GIDs of multicast groups (RFC 4391, section 4), and the IP groups that carry them.

use std::net::{IpAddr, Ipv4Addr};

use ferroce_types::Gid;

use crate::partition::FULL;

const IPV4_SIGNATURE: u16 = 0x401b;
const IPV6_SIGNATURE: u16 = 0x601b;
const ASSIGNED_SIGNATURE: u16 = 0xa01b;
/// A group that is not permanent, with the scope of one subnet.
const LOCAL_GROUP: u16 = 0xff12;
/// Replaces the signature's low byte in the UDP port space.
const UDP_MARK: u8 = 0x01;

fn compose(signature: u16, pkey: u16, low: u128) -> Gid {
    let head =
        u128::from(LOCAL_GROUP) << 32 | u128::from(signature) << 16 | u128::from(pkey | FULL);
    Gid((head << 80 | low).to_be_bytes())
}

/// The IPoIB broadcast group of a partition.
pub fn broadcast(pkey: u16) -> Gid {
    compose(IPV4_SIGNATURE, pkey, u32::MAX.into())
}

/// A group that the administrator has named.
pub(crate) fn assigned(pkey: u16, number: u64) -> Gid {
    compose(ASSIGNED_SIGNATURE, pkey, number.into())
}

/// The group for an IP address in a partition. The wildcard gives zeros, which ask the
/// administrator for a new group, and the name of such a group stands for itself.
pub fn of_address(address: IpAddr, pkey: u16, udp_space: bool) -> Gid {
    let mut gid = match address {
        _ if address.is_unspecified() || address.is_loopback() => return Gid::ZERO,
        IpAddr::V6(ip)
            if ip.segments()[0] >> 4 == 0xff1 && ip.segments()[1] == ASSIGNED_SIGNATURE =>
        {
            return Gid(ip.octets());
        }
        IpAddr::V6(ip) => compose(IPV6_SIGNATURE, pkey, ip.to_bits() & ((1 << 80) - 1)),
        IpAddr::V4(ip) => compose(IPV4_SIGNATURE, pkey, (ip.to_bits() & 0x0fff_ffff).into()),
    };
    if udp_space {
        gid.0[3] = UDP_MARK;
    }
    gid
}

/// Whether `gid` names a group on InfiniBand.
pub fn is_group(gid: Gid) -> bool {
    gid.0[0] == 0xff
}

/// The IP group, in 239.0.0.0/8, that a group's datagrams travel to. Hosts of different releases
/// must agree on it.
pub fn carrier(group: Gid) -> IpAddr {
    // The 32-bit FNV-1a hash, folded to 24 bits.
    let mix = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193);
    let hash = group.0.iter().fold(0x811c_9dc5, mix);
    Ipv4Addr::from_bits(239 << 24 | (hash ^ hash >> 24) & 0xff_ffff).into()
}

/// 24 more bits of a group's name, which its datagrams carry to tell it from others of its carrier.
pub fn tag(group: Gid) -> u32 {
    const ODD: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
    let name = u128::from_be_bytes(group.0);
    // Groups that differ only in their last 24 bits never share it.
    (((name >> 24).wrapping_mul(ODD) >> 104 ^ name) & 0xff_ffff) as u32
}
