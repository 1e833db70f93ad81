//! A datagram's addresses and control messages, as bytes. See `cmsg(3)`, `ip(7)` and `ipv6(7)`.

use std::net::{IpAddr, SocketAddr};

use ferroce_engine::Flow;
use ferroce_wire::grh::FLOW_LABEL_MASK;
use libc::{SOL_IP, SOL_IPV6, SOL_UDP, c_int};

use super::system::Ancillary;

const WORD: usize = size_of::<usize>();
const HEADER_LENGTH: usize = WORD + 8;

/// A few bytes, without an allocation.
#[derive(Clone, Copy, Debug)]
pub struct Bytes<const N: usize> {
    bytes: [u8; N],
    length: usize,
}

impl<const N: usize> Bytes<N> {
    const EMPTY: Self = Self { bytes: [0; N], length: 0 };

    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    fn extend(&mut self, parts: &[&[u8]]) {
        for part in parts {
            self.bytes[self.length..][..part.len()].copy_from_slice(part);
            self.length += part.len();
        }
    }
}

/// A `sockaddr_in` or `sockaddr_in6`.
pub type Address = Bytes<28>;

impl Address {
    pub fn of_destination(flow: &Flow, port: u16) -> Self {
        let (mut address, port) = (Self::EMPTY, port.to_be_bytes());
        match flow.destination {
            IpAddr::V4(ip) => {
                let family = (libc::AF_INET as u16).to_ne_bytes();
                address.extend(&[&family, &port, &ip.octets(), &[0; 8]]);
            }
            IpAddr::V6(ip) => {
                let family = (libc::AF_INET6 as u16).to_ne_bytes();
                let scope = flow.interface.to_ne_bytes();
                address.extend(&[&family, &port, &[0; 4], &ip.octets(), &scope]);
            }
        }
        address
    }
}

/// The control messages of an outgoing datagram.
pub type Control = Bytes<112>;

impl Control {
    /// Chooses the flow's source address, interface, hop limit and traffic class.
    pub fn of_flow(flow: &Flow) -> Self {
        let (mut control, interface) = (Self::EMPTY, flow.interface.to_ne_bytes());
        let (level, names) = match flow.source {
            IpAddr::V4(source) => {
                control.add(SOL_IP, libc::IP_PKTINFO, &[&interface, &source.octets(), &[0; 4]]);
                (SOL_IP, [libc::IP_TTL, libc::IP_TOS])
            }
            IpAddr::V6(source) => {
                control.add(SOL_IPV6, libc::IPV6_PKTINFO, &[&source.octets(), &interface]);
                (SOL_IPV6, [libc::IPV6_HOPLIMIT, libc::IPV6_TCLASS])
            }
        };
        for (name, value) in names.into_iter().zip([flow.hop_limit, flow.traffic_class]) {
            if value != 0 {
                control.add(level, name, &[&c_int::from(value).to_ne_bytes()]);
            }
        }
        control
    }

    /// Also has the kernel cut the datagram into packets of `size` bytes.
    pub fn with_segments(mut self, size: u16) -> Self {
        self.add(SOL_UDP, libc::UDP_SEGMENT, &[&size.to_ne_bytes()]);
        self
    }

    fn add(&mut self, level: c_int, name: c_int, parts: &[&[u8]]) {
        let length = HEADER_LENGTH + parts.iter().map(|part| part.len()).sum::<usize>();
        self.extend(&[&length.to_ne_bytes(), &level.to_ne_bytes(), &name.to_ne_bytes()]);
        self.extend(parts);
        self.length = self.length.next_multiple_of(WORD);
    }
}

/// What the kernel says of a received datagram.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub flow: Flow,
    pub source_port: u16,
    /// The size of each packet in it but the last.
    pub segment_size: usize,
}

impl Facts {
    pub fn read(ancillary: &Ancillary) -> Option<Self> {
        let source = read_address(&ancillary.address)?;
        let (mut target, mut segment_size) = (None, ancillary.length);
        let (mut hop_limit, mut traffic_class, mut flow_label) = (0, 0, 0);
        for (level, name, value) in messages(ancillary) {
            let number = |offset| at(value, offset).map(u32::from_ne_bytes);
            match (level, name) {
                (SOL_IP, libc::IP_PKTINFO) => {
                    target = Some((at::<4>(value, 8)?.into(), number(0)?))
                }
                (SOL_IPV6, libc::IPV6_PKTINFO) => {
                    target = Some((IpAddr::from(at::<16>(value, 0)?).to_canonical(), number(16)?));
                }
                (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                    hop_limit = number(0)? as u8;
                }
                (SOL_IP, libc::IP_TOS) => traffic_class = *value.first()?,
                (SOL_IPV6, libc::IPV6_FLOWINFO) => {
                    let word = u32::from_be(number(0)?);
                    (traffic_class, flow_label) = ((word >> 20) as u8, word & FLOW_LABEL_MASK);
                }
                (SOL_UDP, libc::UDP_GRO) => segment_size = number(0)? as usize,
                _ => {}
            }
        }
        let (source, source_port, (destination, interface)) = (source.ip(), source.port(), target?);
        let flow = Flow { source, destination, interface, flow_label, hop_limit, traffic_class };
        (segment_size != 0).then_some(Self { flow, source_port, segment_size })
    }
}

/// Where a packet went that drew "port unreachable", if this entry of an error queue says that.
pub fn closed_port(ancillary: &Ancillary) -> Option<SocketAddr> {
    let (.., error) = messages(ancillary).find(|&(level, name, _)| {
        matches!((level, name), (SOL_IP, libc::IP_RECVERR) | (SOL_IPV6, libc::IPV6_RECVERR))
    })?;
    let is_refusal = c_int::from_ne_bytes(at(error, 0)?) == libc::ECONNREFUSED;
    let (destination, reporter) = (read_address(&ancillary.address)?, error.get(16..)?);
    // A router that reports this is a firewall, and knows nothing of the host's ports.
    let is_from_host = read_address(reporter)?.ip() == destination.ip();
    (is_refusal && is_from_host).then_some(destination)
}

/// The level, name and value of each control message.
#[inline]
fn messages(ancillary: &Ancillary) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
    let mut rest = ancillary.control();
    std::iter::from_fn(move || {
        let length = usize::from_ne_bytes(at(rest, 0)?);
        let [level, name] = [at(rest, WORD)?, at(rest, WORD + 4)?].map(c_int::from_ne_bytes);
        let value = rest.get(HEADER_LENGTH..length)?;
        rest = rest.get(length.next_multiple_of(WORD)..).unwrap_or_default();
        Some((level, name, value))
    })
}

fn read_address(bytes: &[u8]) -> Option<SocketAddr> {
    let ip = match u16::from_ne_bytes(at(bytes, 0)?).into() {
        libc::AF_INET => IpAddr::from(at::<4>(bytes, 4)?),
        _ => IpAddr::from(at::<16>(bytes, 8)?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(at(bytes, 2)?)))
}

fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
