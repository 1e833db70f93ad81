//! The invariant CRC (InfiniBand specification, annex A17.3.3).
//!
//! It is an ordinary CRC-32 over the IP header, the UDP header and the packet, with the fields that
//! routers may change set to ones (Linux's `rxe_icrc_hdr`).
//! It covers the IPv4 ID, which a UDP socket does not show.
//!
//! A CRC is linear: changing some bytes of a message changes the register by those bytes times a
//! power of x. So the headers are summed once for a run of packets, each packet's ID is a table
//! look-up, and a receiver can work back from a wrong sum to the one ID that makes it right.

use std::net::{IpAddr, SocketAddr};

use crc32fast::Hasher;

use crate::packet::{BASE_HEADER_LENGTH, ICRC_LENGTH, MAX_LENGTH};
use crate::{Header, Service, grh};

/// The CRC-32 polynomial. Here and below, the highest bit is the coefficient of x⁰.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
/// How many bytes lie between the start of the IPv4 ID and the start of the packet.
const ID_DISTANCE: i32 = 24;
/// The byte of the base transport header that holds the congestion bits.
const VARIANT_BYTE: usize = 4;

/// What each value of the ID's two bytes adds to the register at the start of the packet.
static ID_EFFECT: [[u32; 256]; 2] = [byte_effects(ID_DISTANCE), byte_effects(ID_DISTANCE - 1)];
/// The same for the variant byte, which comes after that point.
static VARIANT_EFFECT: [u32; 256] = byte_effects(-(VARIANT_BYTE as i32));
/// For each packet length in words, the factor that takes the final register back to the ID.
static REWIND: [u32; MAX_LENGTH / 4 + 1] = {
    let mut table = [0; _];
    let mut factor = shift(ONE, ICRC_LENGTH as i32 - ID_DISTANCE);
    let mut words = 0;
    while words < table.len() {
        table[words] = factor;
        factor = shift(factor, -4);
        words += 1;
    }
    table
};

/// The IP and UDP headers of packets that have the same addresses and length, already summed.
#[derive(Clone, Copy, Debug)]
pub struct PseudoHeader {
    sum: u32,
    length: usize,
    has_id: bool,
}

impl PseudoHeader {
    /// For packets of `length` bytes, ICRC included, with no IP options and "don't fragment" set.
    pub fn new(source: SocketAddr, destination: SocketAddr, length: usize) -> Self {
        let udp_length = (length + grh::UDP_HEADER_LENGTH) as u16;
        // The first eight bytes stand for InfiniBand's local route header.
        let mut bytes = [0xff; 56];
        let (udp, has_id) = match (source.ip(), destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let ip = grh::ipv4_header(source, destination, 0xff, 0xff, udp_length);
                bytes[8..28].copy_from_slice(&ip);
                bytes[8 + grh::IPV4_CHECKSUM..][..2].fill(0xff);
                (28, true)
            }
            (source, destination) => {
                let ip = grh::ipv6_header(source, destination, 0xff, u32::MAX, 0xff, udp_length);
                bytes[8..48].copy_from_slice(&ip);
                (48, false)
            }
        };
        bytes[udp..][..2].copy_from_slice(&source.port().to_be_bytes());
        bytes[udp + 2..][..2].copy_from_slice(&destination.port().to_be_bytes());
        bytes[udp + 4..][..2].copy_from_slice(&udp_length.to_be_bytes());
        Self { sum: crc32fast::hash(&bytes[..udp + grh::UDP_HEADER_LENGTH]), length, has_id }
    }

    /// The length of the packets that it is for.
    #[inline]
    pub fn length(&self) -> usize {
        self.length
    }

    /// Writes the ICRC into the last four bytes of `packet`. IPv6 ignores `id`.
    #[inline]
    pub fn seal(&self, id: u16, packet: &mut [u8]) {
        debug_assert_eq!(packet.len(), self.length);
        if let Some((covered, icrc)) = packet.split_last_chunk_mut() {
            *icrc = self.compute(id, covered, passes(covered)).to_le_bytes();
        }
    }

    /// Returns the IPv4 ID that makes the ICRC of `packet` right, or `None` if it is damaged.
    ///
    /// `expected_id` is tried first, and is the answer on IPv6. One damaged IPv4 packet in
    /// 65,536 has such an ID, so [`Senders`] must say whether it is a likely one.
    #[inline]
    pub fn check(&self, expected_id: u16, packet: &[u8]) -> Option<u16> {
        if packet.len() != self.length || packet.len() < BASE_HEADER_LENGTH + ICRC_LENGTH {
            return None;
        }
        let (covered, icrc) = packet.split_last_chunk()?;
        (1..=passes(covered)).rev().find_map(|passes| {
            match self.compute(expected_id, covered, passes) ^ u32::from_le_bytes(*icrc) {
                0 => Some(expected_id),
                difference => Some(expected_id ^ self.solve(difference, passes)?),
            }
        })
    }

    #[inline]
    fn compute(&self, id: u16, covered: &[u8], passes: usize) -> u32 {
        let [high, low] = if self.has_id { id.to_be_bytes() } else { [0; 2] };
        let masking = covered.get(VARIANT_BYTE).map_or(0, |byte| !byte);
        let mut hasher = Hasher::new_with_initial(
            self.sum
                ^ ID_EFFECT[0][usize::from(high)]
                ^ ID_EFFECT[1][usize::from(low)]
                ^ VARIANT_EFFECT[usize::from(masking)],
        );
        (0..passes).for_each(|_| hasher.update(covered));
        hasher.finalize()
    }

    /// The bits of the ID whose change would change the ICRC by `difference`.
    fn solve(&self, difference: u32, passes: usize) -> Option<u16> {
        if !self.has_id || !self.length.is_multiple_of(4) {
            return None;
        }
        let summed = passes * (self.length - ICRC_LENGTH) + ICRC_LENGTH;
        let change = multiply(difference, *REWIND.get(summed / 4)?);
        u16::try_from(change).ok().map(u16::swap_bytes)
    }
}

/// How often a packet is summed. Soft-RoCE sums a FLUSH a second time, as its own payload, since
/// `rxe_opcode.c` gives it no payload offset, and drops any other. We send that, and take both.
#[inline]
fn passes(covered: &[u8]) -> usize {
    const RC_FLUSH: u8 = 0x1c;
    1 + usize::from(covered.first() == Some(&RC_FLUSH))
}

/// Which IPv4 IDs each recent sender uses.
///
/// A socket that forbids fragments, as ferroce's do, sends 0 and counts only through the segments of
/// one datagram. Adapters and Soft-RoCE run counters, so a message's packets have IDs that are close.
#[derive(Debug)]
pub struct Senders(Box<[Option<Habit>; 256]>);

#[derive(Clone, Copy, Debug)]
struct Habit {
    source: SocketAddr,
    /// How often it has sent ID 0 since it last sent a large one.
    zeros: u8,
    /// The destination, kind and ID of its last packet.
    last: (u32, bool, u16),
}

impl Default for Senders {
    fn default() -> Self {
        Self(Box::new([None; _]))
    }
}

impl Senders {
    const MOST_SEGMENTS: u16 = 64;
    const CONVINCING_ZEROS: u8 = 8;
    /// A counter may serve other traffic too.
    const LARGEST_STEP: u16 = 1024;

    /// Whether `source` is likely to have given this `id` to a packet. One that is not is forgotten,
    /// so a sender that has changed loses one packet.
    #[inline]
    pub fn admit(&mut self, source: SocketAddr, header: &Header, id: u16) -> bool {
        let IpAddr::V4(address) = source.ip() else { return true };
        let slot = &mut self.0[usize::from(address.octets()[3] ^ source.port() as u8)];
        let (destination, is_response) = (header.destination_qp, header.operation.is_response());
        let last = (destination, is_response, id);
        let habit = slot.take().filter(|habit| habit.source == source);
        let habit = habit.unwrap_or(Habit { source, zeros: 0, last });
        let is_small = id < Self::MOST_SEGMENTS;
        let continues = !header.first
            && matches!(header.service, Service::Rc | Service::Xrc)
            && (habit.last.0, habit.last.1) == (destination, is_response);
        let step = (id.wrapping_sub(habit.last.2) as i16).unsigned_abs();
        let is_likely = is_small
            || habit.zeros < Self::CONVINCING_ZEROS && (!continues || step <= Self::LARGEST_STEP);
        let zeros = if is_small { habit.zeros.saturating_add((id == 0).into()) } else { 0 };
        *slot = is_likely.then_some(Habit { source, zeros, last });
        is_likely
    }
}

const fn times_x(value: u32) -> u32 {
    value >> 1 ^ POLYNOMIAL & (value & 1).wrapping_neg()
}

const fn over_x(value: u32) -> u32 {
    if value & ONE == 0 { value << 1 } else { (value ^ POLYNOMIAL) << 1 | 1 }
}

/// The register after `bytes` more zero bytes, or before that many if it is negative.
const fn shift(mut register: u32, bytes: i32) -> u32 {
    let mut steps = bytes.unsigned_abs() * 8;
    while steps > 0 {
        register = if bytes > 0 { times_x(register) } else { over_x(register) };
        steps -= 1;
    }
    register
}

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right & (left >> 31).wrapping_neg();
        left <<= 1;
        right = times_x(right);
    }
    product
}

/// What each value of a byte adds to the register `distance` bytes after its own start.
const fn byte_effects(distance: i32) -> [u32; 256] {
    let factor = shift(ONE, distance);
    let mut table = [0; 256];
    let mut value = 0;
    while value < 256 {
        table[value] = multiply(value as u32, factor);
        value += 1;
    }
    table
}
