//! A RoCEv2 packet as a UDP socket sees it: transport headers, payload, pad and ICRC.
//!
//! The layouts are those of the InfiniBand specification, volume 1, sections 9.2 and 9.3. The
//! ICRC depends on the IP header, so [`icrc`](crate::icrc) computes and checks it.

mod opcode;

use ferroce_types::{RemoteAddress, Tag};

use self::opcode::Layout;
use crate::{Acknowledgement, Header, Operation, Psn};

/// The UDP port that RoCEv2 packets go to.
pub const UDP_PORT: u16 = 4791;
/// The size of the base transport header.
pub const BASE_HEADER_LENGTH: usize = 12;
/// The size of the invariant CRC that ends a packet.
pub const ICRC_LENGTH: usize = 4;
/// The largest payload of one packet.
pub const MAX_PAYLOAD: usize = 4096;
/// The largest packet: an XRC WRITE with immediate data and a full payload.
pub const MAX_LENGTH: usize = BASE_HEADER_LENGTH + 24 + MAX_PAYLOAD + ICRC_LENGTH;

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// It ends too early.
    #[error("the packet ends inside its headers, pad or ICRC")]
    Truncated,
    /// Its size is impossible.
    #[error("the packet's {0} bytes are not a multiple of four")]
    Unaligned(usize),
    /// It is of a later standard.
    #[error("transport header version {0} is unknown")]
    Version(u8),
    /// Its opcode is reserved, or of a service or operation that ferroce lacks.
    #[error("opcode {0:#04x} is not supported")]
    Opcode(u8),
    /// Its acknowledgement has no meaning.
    #[error("acknowledgement syndrome {0:#04x} is reserved")]
    Syndrome(u8),
    /// Its payload is too long for its opcode.
    #[error("opcode {opcode:#04x} cannot carry {length} bytes")]
    Payload {
        /// The packet's opcode.
        opcode: u8,
        /// The size of its payload.
        length: usize,
    },
}

/// Splits a packet into its headers and its payload. Does not check the ICRC.
#[inline]
pub fn parse(packet: &[u8]) -> Result<(Header, &[u8]), Malformed> {
    let (covered, _) = packet.split_last_chunk::<ICRC_LENGTH>().ok_or(Malformed::Truncated)?;
    if !packet.len().is_multiple_of(4) {
        return Err(Malformed::Unaligned(packet.len()));
    }
    let mut reader = Reader(covered);
    let header = read_headers(&mut reader)?;
    let (opcode, flags) = (covered[0], covered[1]);
    let pad = usize::from(flags >> 4 & 3);
    let length = reader.0.len().checked_sub(pad).ok_or(Malformed::Truncated)?;
    let limit = match header.operation {
        Operation::Send | Operation::Write | Operation::ReadResponse => MAX_PAYLOAD,
        _ => 0,
    };
    if length > limit {
        return Err(Malformed::Payload { opcode, length });
    }
    Ok((header, &reader.0[..length]))
}

/// Reads the headers of a packet whose end may be missing.
pub fn parse_headers(start: &[u8]) -> Result<Header, Malformed> {
    read_headers(&mut Reader(start))
}

#[inline]
fn read_headers(reader: &mut Reader<'_>) -> Result<Header, Malformed> {
    let [opcode, flags, pkey @ ..] = reader.u32()?.to_be_bytes();
    if flags & 0x0f != 0 {
        return Err(Malformed::Version(flags & 0x0f));
    }
    let mut header = opcode::decode(opcode).ok_or(Malformed::Opcode(opcode))?;
    header.solicited = flags & 0x80 != 0;
    header.migrated = flags & 0x40 != 0;
    header.pkey = u16::from_be_bytes(pkey);
    header.destination_qp = low_24(reader.u32()?);
    let sequence = reader.u32()?;
    header.ack_request = sequence >> 31 != 0;
    header.psn = Psn::new(sequence);
    parse_extensions(&mut header, reader)?;
    Ok(header)
}

#[inline]
fn parse_extensions(header: &mut Header, reader: &mut Reader<'_>) -> Result<(), Malformed> {
    let layout = Layout::of(header);
    if layout.datagram {
        header.qkey = reader.u32()?;
        header.source_qp = low_24(reader.u32()?);
    }
    if layout.shared_queue {
        header.shared_queue = low_24(reader.u32()?);
    }
    if layout.flush {
        header.operand = reader.u32()?.into();
    }
    if layout.remote || layout.atomic {
        header.remote = RemoteAddress { address: reader.u64()?, key: reader.u32()? };
    }
    if layout.remote {
        header.dma_length = reader.u32()?;
    }
    if layout.word {
        header.operand = u64::from_ne_bytes(reader.take()?);
    }
    if layout.atomic {
        header.operand = reader.u64()?;
        header.compare = reader.u64()?;
    }
    if layout.acknowledgement {
        let word = reader.u32()?;
        let syndrome = (word >> 24) as u8;
        header.acknowledgement =
            Acknowledgement::from_syndrome(syndrome).ok_or(Malformed::Syndrome(syndrome))?;
        header.msn = low_24(word);
    }
    if layout.atomic_result {
        header.operand = reader.u64()?;
    }
    if let Tag::Immediate(value) | Tag::Invalidate(value) = &mut header.tag {
        *value = reader.u32()?;
    }
    if layout.notification {
        reader.take::<16>()?;
    }
    Ok(())
}

/// The size of the transport headers of one packet.
#[inline]
pub fn header_length(header: &Header) -> usize {
    BASE_HEADER_LENGTH + Layout::of(header).length()
}

/// The size of a whole packet: headers, payload, pad and ICRC.
#[inline]
pub fn length(header: &Header, payload_length: usize) -> usize {
    header_length(header) + payload_length.next_multiple_of(4) + ICRC_LENGTH
}

/// Writes the headers and the pad of one packet, and returns the place of its payload.
///
/// # Panics
///
/// If `packet` is shorter than [`length`] says.
#[inline]
pub fn emit_around<'a>(
    header: &Header,
    payload_length: usize,
    packet: &'a mut [u8],
) -> &'a mut [u8] {
    let pad = payload_length.wrapping_neg() % 4;
    let flags = u8::from(header.solicited) << 7 | u8::from(header.migrated) << 6 | (pad as u8) << 4;
    let [pkey_high, pkey_low] = header.pkey.to_be_bytes();
    let mut writer = Writer { bytes: packet, filled: 0 };
    writer.put([opcode::encode(header), flags, pkey_high, pkey_low]);
    let becn = u32::from(header.operation == Operation::CongestionNotification) << 30;
    writer.u32(becn | low_24(header.destination_qp));
    writer.u32(u32::from(header.ack_request) << 31 | header.psn.value());
    emit_extensions(header, &mut writer);

    let start = writer.filled;
    let (payload, trailer) = packet[start..].split_at_mut(payload_length);
    if pad != 0 {
        trailer[..pad].fill(0);
    }
    payload
}

#[inline]
fn emit_extensions(header: &Header, writer: &mut Writer<'_>) {
    let layout = Layout::of(header);
    if layout.datagram {
        writer.u32(header.qkey);
        writer.u32(low_24(header.source_qp));
    }
    if layout.shared_queue {
        writer.u32(low_24(header.shared_queue));
    }
    if layout.flush {
        writer.u32(header.operand as u32);
    }
    if layout.remote || layout.atomic {
        writer.put(header.remote.address.to_be_bytes());
        writer.u32(header.remote.key);
    }
    if layout.remote {
        writer.u32(header.dma_length);
    }
    if layout.word {
        writer.put(header.operand.to_ne_bytes());
    }
    if layout.atomic {
        writer.put(header.operand.to_be_bytes());
        writer.put(header.compare.to_be_bytes());
    }
    if layout.acknowledgement {
        let syndrome = u32::from(header.acknowledgement.syndrome());
        writer.u32(syndrome << 24 | low_24(header.msn));
    }
    if layout.atomic_result {
        writer.put(header.operand.to_be_bytes());
    }
    if let Tag::Immediate(value) | Tag::Invalidate(value) = layout.tag {
        writer.u32(value);
    }
    if layout.notification {
        writer.put([0; 16]);
    }
}

/// One whole packet, with zeros in place of its ICRC.
pub fn emit(header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; length(header, payload.len())];
    emit_around(header, payload.len(), &mut packet).copy_from_slice(payload);
    packet
}

/// The header of packet `index` of a burst of `count` packets.
#[inline]
pub fn cut(burst: &Header, index: u32, count: u32) -> Header {
    let mut header = Header { psn: burst.psn.after(index), ..*burst };
    if index != 0 {
        header.first = false;
        header.remote = RemoteAddress::default();
        header.dma_length = 0;
    }
    if index + 1 != count {
        header.last = false;
        header.tag = Tag::None;
        header.solicited = false;
        header.ack_request = false;
    }
    header
}

const fn low_24(word: u32) -> u32 {
    word & 0xff_ffff
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline]
    fn u32(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_be_bytes)
    }

    #[inline]
    fn u64(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_be_bytes)
    }
}

struct Writer<'a> {
    bytes: &'a mut [u8],
    filled: usize,
}

impl Writer<'_> {
    #[inline]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.bytes[self.filled..self.filled + N].copy_from_slice(&bytes);
        self.filled += N;
    }

    #[inline]
    fn u32(&mut self, word: u32) {
        self.put(word.to_be_bytes());
    }
}
