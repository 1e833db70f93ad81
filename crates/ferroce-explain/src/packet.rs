//! Turns datagrams into packets, though they be batches, or cut short by a snap length.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::time::Duration;

use ferroce_types::limits;
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::mad::{self, CmMad, MadError, MadHeader};
use ferroce_wire::packet::{self, BASE_HEADER_LENGTH, ICRC_LENGTH, MAX_LENGTH, MAX_PAYLOAD};
use ferroce_wire::{Header, MANAGEMENT_QP, Operation, Service};

use crate::Summary;
use crate::frame::{Address, Datagram};

/// The size of a packet with no extension header and no payload.
pub const SHORTEST: usize = BASE_HEADER_LENGTH + ICRC_LENGTH;
pub const SMALLEST_MTU: u32 = 256;
/// The size of the headers of any packet but an atomic request.
const USUAL_HEADERS: usize = BASE_HEADER_LENGTH + 24;
/// This much of a CM message holds its IDs, and its service, reason or queue pair.
const LEAST_OF_MESSAGE: usize = 16;
/// This much of a MAD tells it from others. Their PSNs may be equal.
const TELLING_BYTES: usize = MadHeader::SIZE + 8;
/// A payload that is full of what looks like headers must not cost an ICRC for each.
const MOST_SUMS: usize = 64;
/// An IPv4 ID below this may be a packet's place in a batch, which ferroce's own captures give as 0.
const MOST_SEGMENTS: u16 = 64;

/// A place in a capture.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    /// Since the first frame.
    pub time: Duration,
    /// The pause frames before it.
    pub pauses: u64,
    /// The packets before it that [may hide others](Packet::may_hide).
    pub hiding: u64,
}

pub struct Packet {
    pub at: Moment,
    pub source: Address,
    pub destination: Address,
    /// The UDP source port, which Linux makes the same in both directions.
    pub flow: Option<u16>,
    pub header: Header,
    /// The size of its payload, and of all that it hides.
    pub length: u32,
    pub management: Option<Box<Management>>,
    pub marked: bool,
    /// It was cut short, and may be the head of a batch.
    pub may_hide: bool,
    /// The same for all copies of it, and perhaps for its retransmissions.
    pub digest: u64,
    pub point: u64,
}

pub struct Management {
    /// With zeros for what was cut off.
    pub mad: CmMad,
    /// The bytes of its message that were captured.
    pub seen: usize,
}

impl Management {
    pub fn is_whole(&self) -> bool {
        MadHeader::SIZE + self.seen == mad::SIZE
    }
}

enum Skip {
    Malformed,
    TooShort,
    /// It is a keepalive, or is for a manager other than the connection manager.
    Foreign,
}

/// Hands each packet of a datagram to `take`, and counts in `summary` those that it cannot.
pub fn for_each(
    datagram: &Datagram<'_>,
    at: &mut Moment,
    summary: &mut Summary,
    mut take: impl FnMut(Packet),
) {
    let size = segment_size(datagram);
    summary.cut += u64::from(datagram.captured.len() < datagram.length);
    let mut start = 0;
    for index in 0.. {
        let mut end = datagram.length.min(size.map_or(usize::MAX, |size| start + size));
        // The last packet whose headers were captured stands for the rest.
        let is_last_seen = datagram.captured.len() < (end + USUAL_HEADERS).min(datagram.length);
        let hidden = if is_last_seen { datagram.length - end } else { 0 };
        let captured = &datagram.captured[start..end.min(datagram.captured.len())];
        match parse(datagram, index, captured, end - start, *at) {
            Ok(mut packet) => {
                packet.length += hidden as u32;
                packet.may_hide = hidden > 0 || packet.may_hide && size.is_none();
                at.hiding += u64::from(packet.may_hide);
                summary.packets += 1;
                take(packet);
            }
            Err(Skip::Malformed) => summary.malformed += 1,
            Err(Skip::Foreign) => summary.other_management += 1,
            Err(Skip::TooShort) => {
                summary.too_short += 1;
                at.hiding += 1;
            }
        }
        end += hidden;
        if end == datagram.length {
            return;
        }
        start = end;
    }
}

/// Reads packet `index` of a datagram, of whose `length` some bytes were `captured`.
fn parse(
    datagram: &Datagram<'_>,
    index: u16,
    captured: &[u8],
    length: usize,
    at: Moment,
) -> Result<Packet, Skip> {
    let (header, payload_length, may_hide) = if captured.len() == length {
        let (header, payload) = packet::parse(captured).map_err(|_| Skip::Malformed)?;
        (header, payload.len(), false)
    } else {
        parse_cut(captured, length, may_be_batch(datagram))?
    };
    let (headers, payload) = captured.split_at(packet::header_length(&header));
    let payload = &payload[..payload_length.min(payload.len())];
    let management = match header.destination_qp {
        _ if header.service != Service::Ud => None,
        0 => return Err(Skip::Foreign),
        MANAGEMENT_QP => Some(Box::new(parse_mad(payload, payload_length, may_hide)?)),
        qp if qp & 0xfff == 0 && header.qkey >> 8 == limits::VENDOR_ID => {
            return Err(Skip::Foreign);
        }
        _ => None,
    };

    let Datagram { source, destination, ref udp, marked, point, .. } = *datagram;
    let mut digest = DefaultHasher::new();
    let id = udp.as_ref().and_then(|udp| udp.id).map(|id| id.wrapping_add(index));
    let id = id.filter(|&id| id >= MOST_SEGMENTS);
    // The fifth byte may change on the way.
    (source, destination, id, &headers[..4], &headers[5..]).hash(&mut digest);
    if management.is_some() {
        digest.write(&payload[..TELLING_BYTES]);
    }
    Ok(Packet {
        at,
        source,
        destination,
        flow: udp.as_ref().map(|udp| udp.header.source_port()),
        header,
        length: payload_length as u32,
        management,
        marked,
        may_hide,
        digest: digest.finish(),
        point,
    })
}

/// Returns the headers, the size of what follows them, and whether that may be more packets.
fn parse_cut(
    captured: &[u8],
    length: usize,
    may_be_batch: bool,
) -> Result<(Header, usize, bool), Skip> {
    let header = match packet::parse_headers(captured) {
        Ok(header) => header,
        Err(packet::Malformed::Truncated) => return Err(Skip::TooShort),
        Err(_) => return Err(Skip::Malformed),
    };
    let pad = usize::from(captured[1] >> 4 & 3);
    let size = length.checked_sub(packet::length(&header, 0) + pad).ok_or(Skip::Malformed)?;
    let is_alone = match header.operation {
        _ if header.destination_qp == MANAGEMENT_QP => size == mad::SIZE,
        _ if !header.last => is_mtu(size),
        Operation::Write if header.first => size == header.dma_length as usize,
        Operation::Send | Operation::Write | Operation::ReadResponse => size < SHORTEST,
        _ => size == 0,
    };
    Ok((header, size, may_be_batch && !is_alone))
}

fn parse_mad(captured: &[u8], length: usize, may_hide: bool) -> Result<Management, Skip> {
    if length < mad::SIZE || length > mad::SIZE && !may_hide {
        return Err(Skip::Malformed);
    }
    let (captured, mut bytes) = (&captured[..captured.len().min(mad::SIZE)], [0; mad::SIZE]);
    bytes[..captured.len()].copy_from_slice(captured);
    let seen = captured.len().saturating_sub(MadHeader::SIZE);
    match CmMad::parse(&bytes) {
        Err(MadError::Class(1..)) => Err(Skip::Foreign),
        _ if seen < LEAST_OF_MESSAGE => Err(Skip::TooShort),
        Ok(mad) => Ok(Management { mad, seen }),
        Err(MadError::Attribute(_)) => Err(Skip::Foreign),
        Err(_) => Err(Skip::Malformed),
    }
}

/// Only what a UDP socket sent is batched. Adapters and Soft-RoCE leave the checksum 0.
fn may_be_batch(datagram: &Datagram<'_>) -> bool {
    datagram.udp.as_ref().is_some_and(|udp| udp.header.checksum() != 0)
}

/// A capture beside UDP offloads holds batches of equal packets as one datagram. The first packet
/// ends where the partition key repeats, and its ICRC fits.
fn segment_size(datagram: &Datagram<'_>) -> Option<usize> {
    let (Address::Ip(source), Address::Ip(destination), Some(udp)) =
        (datagram.source, datagram.destination, &datagram.udp)
    else {
        return None;
    };
    let source = SocketAddr::new(source, udp.header.source_port());
    let destination = SocketAddr::new(destination, udp.header.destination_port());
    let bytes = datagram.captured;
    let largest = bytes.len().checked_sub(5)?.min(datagram.length.checked_sub(SHORTEST)?);
    let starts_header =
        |at: usize| bytes[at + 1] & 0x0f == 0 && bytes[at + 2..at + 5] == bytes[2..5];
    let fits =
        |size| PseudoHeader::new(source, destination, size).check(0, &bytes[..size]).is_some();
    let header = packet::parse_headers(bytes).ok()?;
    let overhead = packet::length(&header, 0);
    // The packets of a long message but its last have a full MTU.
    let step = if header.last { 4 } else { SMALLEST_MTU as usize };
    let sizes = (overhead..=largest.min(MAX_LENGTH)).step_by(step);
    sizes.filter(|&size| starts_header(size)).take(MOST_SUMS).find(|&size| fits(size))
}

fn is_mtu(size: usize) -> bool {
    size.is_power_of_two() && (SMALLEST_MTU as usize..=MAX_PAYLOAD).contains(&size)
}
