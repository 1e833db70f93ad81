//! Peels the link layers and tunnels off a frame, down to InfiniBand's transport.
//!
//! GRE, ERSPAN and ERF are read as Wireshark reads them, and the tests compare the two.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use etherparse::{IpNumber, Ipv6ExtensionSlice, LaxIpSlice, UdpHeaderSlice};
use ferroce_types::Gid;
use ferroce_wire::{grh, packet};

use crate::file::Frame;

/// The most layers that may come before the transport's. A VLAN tag is one, a tunnel up to five.
pub const MOST_LAYERS: usize = 32;

/// A port, as a packet names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Address {
    /// On RoCE.
    Ip(IpAddr),
    /// On InfiniBand.
    Lid(u16),
}

impl Address {
    pub(crate) fn is_loopback(self) -> bool {
        matches!(self, Self::Ip(address) if address.is_loopback())
    }

    pub(crate) fn is_multicast(self) -> bool {
        match self {
            Self::Ip(address) => address.is_multicast(),
            Self::Lid(lid) => (0xc000..0xffff).contains(&lid),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(out),
            Self::Lid(lid) => write!(out, "LID {lid}"),
        }
    }
}

/// One packet from its base transport header to its ICRC, or a batch of them.
#[derive(Clone, Debug)]
pub struct Datagram<'a> {
    /// The sender.
    pub source: Address,
    /// The receiver.
    pub destination: Address,
    /// What only RoCEv2 has.
    pub udp: Option<Udp<'a>>,
    /// Whether a switch marked it as having met congestion.
    pub marked: bool,
    /// Its size.
    pub length: usize,
    /// As much of it as was captured.
    pub captured: &'a [u8],
    /// A digest of where it was seen: the interface, link addresses, tunnels and hop limit.
    pub point: u64,
}

/// The IP and UDP headers of a datagram.
#[derive(Clone, Debug)]
pub struct Udp<'a> {
    /// The IP header, with any options or extensions.
    pub ip_header: &'a [u8],
    /// The IPv4 ID.
    pub id: Option<u16>,
    /// The UDP header.
    pub header: UdpHeaderSlice<'a>,
}

/// What a frame holds.
#[derive(Clone, Debug)]
pub enum Content<'a> {
    /// RDMA traffic.
    Datagram(Datagram<'a>),
    /// A request to stop sending, on the whole link or for some priorities.
    Pause,
    /// Another protocol, or too little to tell.
    Other,
    /// Its link type is unknown.
    UnknownLink,
    /// It has more than [`MOST_LAYERS`] layers.
    TooDeep,
}

#[derive(Clone, Copy)]
enum Layer {
    Erf,
    Ethernet,
    /// What this EtherType announces.
    Typed(u16),
    Ip,
    Gre,
    InfiniBand,
}

enum Step<'a> {
    Next(Layer, &'a [u8]),
    Found(Content<'a>),
}

/// Looks into a frame. RoCEv2 is on port 4791 and on `udp_port`.
pub fn dissect<'a>(frame: &Frame<'a>, udp_port: u16) -> Content<'a> {
    let mut peeler = Peeler { point: DefaultHasher::new(), udp_port };
    frame.interface.hash(&mut peeler.point);
    let mut step = peeler.link(frame.link, frame.bytes);
    let mut layers = 0;
    loop {
        layers += 1;
        step = match step {
            None => return Content::Other,
            Some(Step::Found(content)) => return content,
            _ if layers > MOST_LAYERS => return Content::TooDeep,
            Some(Step::Next(Layer::Erf, bytes)) => peeler.erf(bytes),
            Some(Step::Next(Layer::Ethernet, bytes)) => peeler.typed_header(bytes, 12, 14),
            Some(Step::Next(Layer::Typed(kind), bytes)) => peeler.typed(kind, bytes),
            Some(Step::Next(Layer::Ip, bytes)) => peeler.ip(bytes),
            Some(Step::Next(Layer::Gre, bytes)) => peeler.gre(bytes),
            Some(Step::Next(Layer::InfiniBand, bytes)) => peeler.infiniband(bytes),
        };
    }
}

/// Each method takes one header off, and returns `None` if no RDMA can be found behind it.
struct Peeler {
    point: DefaultHasher,
    udp_port: u16,
}

impl Peeler {
    fn link<'a>(&mut self, link: u16, bytes: &'a [u8]) -> Option<Step<'a>> {
        use pcap_file::DataLink::*;
        Some(match u32::from(link).into() {
            ETHERNET => Step::Next(Layer::Ethernet, bytes),
            RAW | IPV4 | IPV6 => Step::Next(Layer::Ip, bytes),
            NULL | LOOP => Step::Next(Layer::Ip, bytes.get(4..)?),
            // What follows a short link address may be anything.
            LINUX_SLL => {
                self.point.write(bytes.get(..6 + usize::from(number(bytes, 4)?.min(8)))?);
                Step::Next(Layer::Typed(number(bytes, 14)?), &bytes[16..])
            }
            LINUX_SLL2 => {
                self.point.write(bytes.get(..12 + usize::from(*bytes.get(11)?.min(&8)))?);
                Step::Next(Layer::Typed(number(bytes, 0)?), bytes.get(20..)?)
            }
            ERF => Step::Next(Layer::Erf, bytes),
            INFINIBAND => Step::Next(Layer::InfiniBand, bytes),
            _ => Step::Found(Content::UnknownLink),
        })
    }

    /// A header of `length` bytes with an EtherType in it, all of which tell where it was seen.
    fn typed_header<'a>(&mut self, bytes: &'a [u8], at: usize, length: usize) -> Option<Step<'a>> {
        let (header, rest) = bytes.split_at_checked(length)?;
        self.point.write(header);
        Some(Step::Next(Layer::Typed(number(header, at)?), rest))
    }

    fn erf<'a>(&mut self, bytes: &'a [u8]) -> Option<Step<'a>> {
        const HAS_EXTENSION: u8 = 0x80;
        let (header, mut rest) = bytes.split_first_chunk::<16>()?;
        let (kind, port) = (header[8], header[9] & 3);
        self.point.write_u8(port);
        let mut more = kind;
        while more & HAS_EXTENSION != 0 {
            more = rest.split_off(..8)?[0];
        }
        Some(match kind & !HAS_EXTENSION {
            2 | 11 | 16 | 20 => Step::Next(Layer::Ethernet, rest.get(2..)?),
            21 => Step::Next(Layer::InfiniBand, rest),
            22 | 23 => Step::Next(Layer::Ip, rest),
            _ => return None,
        })
    }

    fn typed<'a>(&mut self, kind: u16, bytes: &'a [u8]) -> Option<Step<'a>> {
        Some(match kind {
            0x0800 | 0x86dd => Step::Next(Layer::Ip, bytes),
            // A VLAN tag.
            0x8100 | 0x88a8 | 0x9100 => self.typed_header(bytes, 2, 4)?,
            // Bridged Ethernet, and ERSPAN of type I.
            0x6558 | 0x88be => Step::Next(Layer::Ethernet, bytes),
            0x8808 if is_pause(bytes) => Step::Found(Content::Pause),
            // RoCEv1.
            0x8915 => {
                let (header, rest) = bytes.split_first_chunk::<{ grh::LENGTH }>()?;
                let address = |at: usize| Some(Gid(*header[at..].first_chunk()?).to_ip());
                let ends = [address(8)?, address(24)?].map(Address::Ip);
                self.found(ends, None, false, number(header, 4)?.into(), rest)
            }
            _ => return None,
        })
    }

    fn ip<'a>(&mut self, bytes: &'a [u8]) -> Option<Step<'a>> {
        const CONGESTION_EXPERIENCED: u8 = 3;
        let (ip, _) = LaxIpSlice::from_slice(bytes).ok()?;
        // A first fragment has all the headers, and counts as a packet that was cut.
        let (offset, id, ecn, hops, header_length) = match &ip {
            LaxIpSlice::Ipv4(ip) => {
                let (header, extensions) = (ip.header(), ip.extensions());
                let length =
                    header.slice().len() + extensions.auth.map_or(0, |it| it.slice().len());
                let (offset, id) = (header.fragments_offset().value(), header.identification());
                (offset, Some(id), header.ecn().value(), header.ttl(), length)
            }
            LaxIpSlice::Ipv6(ip) => {
                let (header, extensions) = (ip.header(), ip.extensions());
                let offset = extensions.clone().into_iter().find_map(|it| match it {
                    Ipv6ExtensionSlice::Fragment(it) => Some(it.fragment_offset().value()),
                    _ => None,
                });
                let length = header.slice().len() + extensions.slice().len();
                (offset.unwrap_or(0), None, header.traffic_class() & 3, header.hop_limit(), length)
            }
        };
        if offset != 0 {
            return None;
        }
        let (ends, rest) = ([ip.source_addr(), ip.destination_addr()], ip.payload().payload);
        (ends, hops).hash(&mut self.point);
        let header = match ip.payload().ip_number {
            IpNumber::UDP => UdpHeaderSlice::from_slice(rest).ok()?,
            IpNumber::GRE => return Some(Step::Next(Layer::Gre, rest)),
            IpNumber::IPV4 | IpNumber::IPV6 => return Some(Step::Next(Layer::Ip, rest)),
            _ => return None,
        };
        let (port, rest) = (header.destination_port(), &rest[header.slice().len()..]);
        Some(match port {
            _ if [self.udp_port, packet::UDP_PORT].contains(&port) || is_ours(&header, rest) => {
                let length = usize::from(header.length()).saturating_sub(header.slice().len());
                let udp = Udp { ip_header: bytes.get(..header_length)?, id, header };
                let marked = ecn == CONGESTION_EXPERIENCED;
                self.found(ends.map(Address::Ip), Some(udp), marked, length, rest)
            }
            // VXLAN, on its own port and on Linux's default.
            4789 | 8472 => {
                self.point.write(rest.get(4..7)?);
                Step::Next(Layer::Ethernet, rest.get(8..)?)
            }
            // Geneve.
            6081 => {
                self.point.write(rest.get(4..7)?);
                let options = usize::from(rest[0] & 0x3f) * 4;
                Step::Next(Layer::Typed(number(rest, 2)?), rest.get(8 + options..)?)
            }
            _ => return None,
        })
    }

    fn gre<'a>(&mut self, bytes: &'a [u8]) -> Option<Step<'a>> {
        let (flags, kind) = (number(bytes, 0)?, number(bytes, 2)?);
        let [checksum, key, sequence] = [15, 13, 12].map(|bit| usize::from(flags >> bit & 1) * 4);
        self.point.write(bytes.get(4 + checksum..4 + checksum + key)?);
        let rest = bytes.get(4 + checksum + key + sequence..)?;
        if kind != 0x22eb && (kind != 0x88be || sequence == 0) {
            return Some(Step::Next(Layer::Typed(kind), rest));
        }
        // ERSPAN of type II or III. Its session and its port or direction tell the point.
        self.point.write_u16(number(rest, 2)? & 0x3ff);
        match rest[0] >> 4 {
            1 => {
                self.point.write(rest.get(4..8)?);
                Some(Step::Next(Layer::Ethernet, &rest[8..]))
            }
            2 => {
                let flags = number(rest, 10)?;
                self.point.write_u16(flags);
                let layer = if flags >> 10 & 0x1f == 2 { Layer::Ip } else { Layer::Ethernet };
                Some(Step::Next(layer, rest.get(12 + usize::from(flags & 1) * 8..)?))
            }
            _ => None,
        }
    }

    /// The local route header. Ports go by LID, since one conversation may have GIDs only at times.
    fn infiniband<'a>(&mut self, bytes: &'a [u8]) -> Option<Step<'a>> {
        let headers = match bytes.get(1)? & 3 {
            2 => 8,
            3 => 8 + grh::LENGTH,
            _ => return None,
        };
        let length = (usize::from(number(bytes, 4)? & 0x7ff) * 4).saturating_sub(headers);
        let ends = [number(bytes, 6)?, number(bytes, 2)?].map(Address::Lid);
        let rest = bytes.get(headers..)?;
        let has_fecn = rest.get(4).is_some_and(|bits| bits & 0x80 != 0);
        Some(self.found(ends, None, has_fecn, length, rest))
    }

    fn found<'a>(
        &self,
        [source, destination]: [Address; 2],
        udp: Option<Udp<'a>>,
        marked: bool,
        length: usize,
        rest: &'a [u8],
    ) -> Step<'a> {
        let (captured, point) = (&rest[..length.min(rest.len())], self.point.finish());
        let datagram = Datagram { source, destination, udp, marked, length, captured, point };
        Step::Found(Content::Datagram(datagram))
    }
}

/// Whether a datagram is for the port of its own that a ferroce process has beside the standard one.
fn is_ours(udp: &UdpHeaderSlice<'_>, payload: &[u8]) -> bool {
    udp.destination_port() >= 61_000
        && (49_152..61_000).contains(&udp.source_port())
        && udp.length().is_multiple_of(4)
        && packet::parse_headers(payload).is_ok_and(|header| header.pkey & 0x7fff != 0)
        // The reserved bits.
        && payload[4] & 0x3f | payload[8] & 0x7f == 0
}

/// Whether a MAC control frame stops a link or a priority. A time of 0 lets it go on.
fn is_pause(bytes: &[u8]) -> bool {
    let is_set = |at| number(bytes, at).is_some_and(|time| time != 0);
    match (number(bytes, 0), number(bytes, 2)) {
        (Some(0x0001), _) => is_set(2),
        (Some(0x0101), Some(priorities)) => {
            (0..8).any(|priority| priorities >> priority & 1 != 0 && is_set(4 + 2 * priority))
        }
        _ => false,
    }
}

fn number(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}
