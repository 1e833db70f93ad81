//! The headers of datagrams.
//!
//! A socket first sends over UDP, behind an [`Introduction`] that names its queue pair. The peer
//! answers with its own. From then on datagrams go between the queue pairs, behind their source.
//!
//! A peer that restarts has a new queue pair, so a sender keeps asking for its number.

use std::net::{IpAddr, SocketAddr};

/// The size of a receive buffer, on either path.
pub const SLOT: usize = 2048;
/// The largest payload that fits a slot behind any header.
pub const MOST_PAYLOAD: usize = SLOT - 28;
/// The Q_Key of the UDP port space.
pub const QKEY: u32 = 0x0123_4567;

const TAG: [u8; 4] = [0x55; 4];
const DATA: u8 = 0;
const CONTROL: u8 = 7;
/// In the reserved byte, which librdmacm ignores.
const WANTS_ANSWER: u8 = 1;

/// The header of a datagram that goes over UDP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction {
    /// The sender's queue pair.
    pub qp_number: u32,
    pub purpose: Purpose,
}

/// Why an introduction was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It carries a datagram for the program, and is answered.
    Data,
    /// It only asks for an answer. librdmacm takes it for one.
    Question,
    Answer,
}

impl Introduction {
    /// The header and the payload.
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (&[version, kind, length, flags], rest) =
            packet.strip_prefix(&TAG)?.split_first_chunk()?;
        let qp_number = u32::from_be_bytes(*rest.first_chunk()?) & 0xff_ffff;
        let purpose = match (kind, flags) {
            (DATA, _) => Purpose::Data,
            (CONTROL, WANTS_ANSWER) => Purpose::Question,
            (CONTROL, _) => Purpose::Answer,
            _ => return None,
        };
        let is_valid = matches!((version, length), (4, 16) | (6, 28));
        Some((Self { qp_number, purpose }, packet.get(length.into()..).filter(|_| is_valid)?))
    }

    pub fn emit(self, source: IpAddr, payload: &[u8]) -> Vec<u8> {
        let (version, address) = match source {
            IpAddr::V4(address) => (4, &address.octets()[..]),
            IpAddr::V6(address) => (6, &address.octets()[..]),
        };
        let (kind, flags) = match self.purpose {
            Purpose::Data => (DATA, 0),
            Purpose::Question => (CONTROL, WANTS_ANSWER),
            Purpose::Answer => (CONTROL, 0),
        };
        let fields = [version, kind, 12 + address.len() as u8, flags];
        [&TAG, &fields, &self.qp_number.to_be_bytes(), address, payload].concat()
    }
}

/// The header of a datagram that goes between queue pairs.
pub fn emit_source(source: SocketAddr) -> Vec<u8> {
    let port = source.port().to_be_bytes();
    match source.ip() {
        IpAddr::V4(address) => [&[4, 8], &port, &address.octets()[..]].concat(),
        IpAddr::V6(address) => [&[6, 24], &port, &[0; 4][..], &address.octets()].concat(),
    }
}

/// The source and the payload of a datagram that came between queue pairs.
pub fn parse_source(packet: &[u8]) -> Option<(SocketAddr, &[u8])> {
    let (&[version, length, high, low], rest) = packet.split_first_chunk()?;
    let address = match (version, length) {
        (4, 8) => IpAddr::from(*rest.first_chunk::<4>()?),
        (6, 24) => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?).to_canonical(),
        _ => return None,
    };
    Some((SocketAddr::new(address, u16::from_be_bytes([high, low])), packet.get(length.into()..)?))
}
