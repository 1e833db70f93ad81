//! Finds the RoCEv2 packets in a captured frame.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ferroce_wire::icrc::Envelope;
use ferroce_wire::{Header, packet};

use crate::file::Frame;

const PROTOCOL_UDP: u8 = 17;
const SHORTEST_PACKET: usize = packet::BASE_HEADER_LENGTH + packet::ICRC_LENGTH;

pub struct Packet<'a> {
    /// Since the capture's first frame.
    pub time: Duration,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub header: Header,
    pub payload: &'a [u8],
    /// False if zeros stand in for a part of the payload that was not captured.
    pub whole: bool,
}

pub enum Skip {
    UnknownLink,
    OtherProtocol,
    Unreadable,
}

struct Datagram<'a> {
    source: SocketAddr,
    destination: SocketAddr,
    length: usize,
    captured: &'a [u8],
}

pub fn for_each_packet(
    frame: &Frame<'_>,
    time: Duration,
    udp_port: u16,
    mut take: impl FnMut(&Packet<'_>),
) -> Result<(), Skip> {
    let datagram = ip_packet(frame)?.and_then(datagram);
    let is_roce = |it: &Datagram<'_>| [udp_port, packet::UDP_PORT].contains(&it.destination.port());
    let datagram = datagram.filter(is_roce).ok_or(Skip::OtherProtocol)?;
    let whole = datagram.captured.len() >= datagram.length;
    let padded;
    let bytes = if whole {
        &datagram.captured[..datagram.length]
    } else {
        padded = [datagram.captured, &vec![0; datagram.length - datagram.captured.len()]].concat();
        &padded
    };
    if bytes.len() < SHORTEST_PACKET {
        return Err(Skip::Unreadable);
    }
    for bytes in bytes.chunks(segment_size(&datagram, bytes)) {
        let (header, payload) = packet::parse(bytes).map_err(|_| Skip::Unreadable)?;
        if datagram.captured.len() < packet::header_length(&header) {
            return Err(Skip::Unreadable);
        }
        let (source, destination) = (datagram.source.ip(), datagram.destination.ip());
        take(&Packet { time, source, destination, header, payload, whole });
    }
    Ok(())
}

/// What follows the link layer's header, if that says that it is IP.
fn ip_packet<'a>(frame: &Frame<'a>) -> Result<Option<&'a [u8]>, Skip> {
    const ETHERNET: u16 = 1;
    const RAW_IP: [u16; 3] = [101, 228, 229];
    const LINUX_COOKED: u16 = 113;
    const LINUX_COOKED_2: u16 = 276;
    let (mut type_at, mut start) = match frame.link {
        ETHERNET => (12, 14),
        LINUX_COOKED => (14, 16),
        LINUX_COOKED_2 => (0, 20),
        link if RAW_IP.contains(&link) => return Ok(Some(frame.bytes)),
        _ => return Err(Skip::UnknownLink),
    };
    loop {
        match number(frame.bytes, type_at) {
            Some(0x0800 | 0x86dd) => return Ok(frame.bytes.get(start..)),
            // A VLAN tag.
            Some(0x8100 | 0x88a8 | 0x9100) => (type_at, start) = (start + 2, start + 4),
            _ => return Ok(None),
        }
    }
}

fn datagram(ip: &[u8]) -> Option<Datagram<'_>> {
    let (source, destination, udp): (IpAddr, IpAddr, _) = match ip.first()? >> 4 {
        // Only a first fragment has the UDP header.
        4 if *ip.get(9)? == PROTOCOL_UDP && number(ip, 6)? & 0x1fff == 0 => {
            let udp = ip.get(usize::from(ip[0] & 0x0f) * 4..)?;
            (array::<4>(ip, 12)?.into(), array::<4>(ip, 16)?.into(), udp)
        }
        6 if *ip.get(6)? == PROTOCOL_UDP => {
            (array::<16>(ip, 8)?.into(), array::<16>(ip, 24)?.into(), ip.get(40..)?)
        }
        _ => return None,
    };
    Some(Datagram {
        source: (source, number(udp, 0)?).into(),
        destination: (destination, number(udp, 2)?).into(),
        length: usize::from(number(udp, 4)?).checked_sub(8)?,
        captured: udp.get(8..)?,
    })
}

/// A capture beside UDP offloads holds batches of equal packets as one datagram. The first packet
/// ends where the partition key repeats, and its ICRC fits.
fn segment_size(datagram: &Datagram<'_>, bytes: &[u8]) -> usize {
    let fits = |size| {
        let envelope = Envelope::new(datagram.source, datagram.destination, size);
        envelope.check(0, &bytes[..size]).is_some()
    };
    // The packets of a long message but its last have a full MTU, of at least 256 bytes.
    let is_full = packet::parse(bytes).is_ok_and(|(header, payload)| {
        !header.last && payload.len() >= 256 && payload.len().is_power_of_two()
    });
    let largest = if is_full { 0 } else { (bytes.len() - SHORTEST_PACKET).min(packet::MAX_LENGTH) };
    let mut sizes = (SHORTEST_PACKET..=largest).step_by(4);
    let starts_header =
        |at: usize| bytes[at + 1] & 0x0f == 0 && bytes[at + 2..at + 5] == bytes[2..5];
    sizes.find(|&size| starts_header(size) && fits(size)).unwrap_or(bytes.len())
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn number(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).map(u16::from_be_bytes)
}
