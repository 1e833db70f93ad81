//! The 40-byte global route header that precedes a received datagram, and flow labels.
//!
//! On RoCEv2 it is the packet's IPv6 header, or 20 unused bytes and its IPv4 header (InfiniBand
//! specification, annex A17.4.5.2).

use std::net::{IpAddr, Ipv4Addr};

use ferroce_types::Gid;

use crate::{Header, packet};

/// The size of a global route header.
pub const LENGTH: usize = 40;
/// The bits of a flow label.
pub const FLOW_LABEL_MASK: u32 = 0xf_ffff;

pub(crate) const UDP_HEADER_LENGTH: usize = 8;
/// Where an IPv4 header keeps its checksum.
pub(crate) const IPV4_CHECKSUM: usize = 10;
const IPV4_LENGTH: usize = 20;
/// Version 4, with no options.
const IPV4_FIRST_BYTE: u8 = 0x45;
const DONT_FRAGMENT: u8 = 0x40;
const PROTOCOL_UDP: u8 = 17;
const FIRST_SOURCE_PORT: u16 = 0xc000;

/// What a global route header says of its packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteHeader {
    /// The sender.
    pub source: IpAddr,
    /// The receiver, or a group.
    pub destination: IpAddr,
    /// The type of service.
    pub traffic_class: u8,
    /// The flow label; 0 on IPv4.
    pub flow_label: u32,
    /// The time to live.
    pub hop_limit: u8,
}

/// The global route header of a datagram with these transport headers and this much payload.
pub fn route_header(
    source: IpAddr,
    destination: IpAddr,
    traffic_class: u8,
    flow_label: u32,
    hop_limit: u8,
    header: &Header,
    payload_length: usize,
) -> [u8; 40] {
    let udp_length = (UDP_HEADER_LENGTH + packet::length(header, payload_length)) as u16;
    let (IpAddr::V4(source), IpAddr::V4(destination)) =
        (source.to_canonical(), destination.to_canonical())
    else {
        return ipv6_header(source, destination, traffic_class, flow_label, hop_limit, udp_length);
    };
    let mut ip = ipv4_header(source, destination, traffic_class, hop_limit, udp_length);
    let sum = checksum(&ip);
    ip[IPV4_CHECKSUM..][..2].copy_from_slice(&sum.to_be_bytes());
    let mut bytes = [0; LENGTH];
    bytes[LENGTH - IPV4_LENGTH..].copy_from_slice(&ip);
    bytes
}

/// The global route header of a packet on InfiniBand. `packet_length` counts from its BTH.
pub fn native_header(
    source: Gid,
    destination: Gid,
    traffic_class: u8,
    flow_label: u32,
    hop_limit: u8,
    packet_length: usize,
) -> [u8; LENGTH] {
    const BTH_FOLLOWS: u8 = 0x1b;
    let (source, destination, length) =
        (source.0.into(), destination.0.into(), packet_length as u16);
    let mut bytes = ipv6_header(source, destination, traffic_class, flow_label, hop_limit, length);
    bytes[6] = BTH_FOLLOWS;
    bytes
}

/// Reads a global route header, unless it holds neither an IPv4 nor an IPv6 header.
/// The two are told apart as in Linux's `ib_get_rdma_header_version`.
pub fn parse_route_header(bytes: &[u8; 40]) -> Option<RouteHeader> {
    let ipv4 = &bytes[LENGTH - IPV4_LENGTH..];
    let may_be_ipv6 = bytes[0] >> 4 == 6;
    // The unused bytes before an IPv4 header may hold anything. Then its checksum decides.
    if ipv4[0] == IPV4_FIRST_BYTE && (!may_be_ipv6 || checksum(ipv4) == 0) {
        return Some(RouteHeader {
            source: IpAddr::from(*ipv4[12..].first_chunk::<4>()?),
            destination: IpAddr::from(*ipv4.last_chunk::<4>()?),
            traffic_class: ipv4[1],
            flow_label: 0,
            hop_limit: ipv4[8],
        });
    }
    let word = u32::from_be_bytes(*bytes.first_chunk()?);
    may_be_ipv6.then_some(RouteHeader {
        source: Gid(*bytes[8..].first_chunk()?).to_ip(),
        destination: Gid(*bytes.last_chunk()?).to_ip(),
        traffic_class: (word >> 20) as u8,
        flow_label: word & FLOW_LABEL_MASK,
        hop_limit: bytes[7],
    })
}

/// The UDP source port that Linux gives a flow: `rdma_flow_label_to_udp_sport`.
pub const fn source_port(flow_label: u32) -> u16 {
    let label = flow_label & FLOW_LABEL_MASK;
    FIRST_SOURCE_PORT | (label & 0x3fff ^ label >> 14) as u16
}

/// The flow label that Linux derives for two queue pairs whose path has none:
/// `rdma_calc_flow_label`.
pub const fn flow_label_of_queue_pairs(local: u32, remote: u32) -> u32 {
    let mut mixed = local as u64 * remote as u64;
    mixed ^= mixed >> 20;
    mixed ^= mixed >> 40;
    mixed as u32 & FLOW_LABEL_MASK
}

/// An IPv4 header whose ID and checksum are zero.
pub(crate) fn ipv4_header(
    source: Ipv4Addr,
    destination: Ipv4Addr,
    traffic_class: u8,
    hop_limit: u8,
    udp_length: u16,
) -> [u8; IPV4_LENGTH] {
    let mut bytes = [0; IPV4_LENGTH];
    bytes[0] = IPV4_FIRST_BYTE;
    bytes[1] = traffic_class;
    bytes[2..4].copy_from_slice(&udp_length.wrapping_add(IPV4_LENGTH as u16).to_be_bytes());
    bytes[6] = DONT_FRAGMENT;
    bytes[8] = hop_limit;
    bytes[9] = PROTOCOL_UDP;
    bytes[12..16].copy_from_slice(&source.octets());
    bytes[16..].copy_from_slice(&destination.octets());
    bytes
}

pub(crate) fn ipv6_header(
    source: IpAddr,
    destination: IpAddr,
    traffic_class: u8,
    flow_label: u32,
    hop_limit: u8,
    udp_length: u16,
) -> [u8; LENGTH] {
    let word = 6 << 28 | u32::from(traffic_class) << 20 | flow_label & FLOW_LABEL_MASK;
    let mut bytes = [0; LENGTH];
    bytes[..4].copy_from_slice(&word.to_be_bytes());
    bytes[4..6].copy_from_slice(&udp_length.to_be_bytes());
    bytes[6] = PROTOCOL_UDP;
    bytes[7] = hop_limit;
    bytes[8..24].copy_from_slice(&Gid::from(source).0);
    bytes[24..].copy_from_slice(&Gid::from(destination).0);
    bytes
}

/// The Internet checksum (RFC 1071). It is zero over a header that holds its own.
fn checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word)));
    let sum: u32 = words.sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}
