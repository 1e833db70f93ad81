//! The payloads of consecutive packets of one message, read as one where they arrived.

use ferroce_transport::{Fault, Memory, Payload};
use ferroce_types::Mtu;
use ferroce_wire::packet::{BASE_HEADER_LENGTH, ICRC_LENGTH};

/// One packet's payload, and perhaps whole packets after it whose payloads have the same size.
#[derive(Clone, Copy, Debug)]
pub struct Payloads<'a> {
    first: &'a [u8],
    packets: &'a [u8],
    length: u32,
}

impl<'a> Payloads<'a> {
    /// What lies between two payloads.
    pub const GAP: usize = ICRC_LENGTH + BASE_HEADER_LENGTH;

    #[inline]
    pub fn one(first: &'a [u8]) -> Self {
        Self { first, packets: &[], length: first.len() as u32 }
    }

    #[inline]
    pub fn length(&self) -> u32 {
        self.length
    }

    /// The MTU that the first payload fills.
    pub fn as_mtu(&self) -> Option<Mtu> {
        let all = [Mtu::Bytes256, Mtu::Bytes512, Mtu::Bytes1024, Mtu::Bytes2048, Mtu::Bytes4096];
        all.into_iter().find(|mtu| mtu.bytes() as usize == self.first.len())
    }

    /// The size of each, if there are several.
    #[inline]
    pub fn mtu(&self) -> Option<Mtu> {
        if self.packets.is_empty() { None } else { self.as_mtu() }
    }

    pub fn follow_with(&mut self, packets: &'a [u8]) {
        let count = packets.len() / (self.first.len() + Self::GAP);
        (self.packets, self.length) = (packets, ((1 + count) * self.first.len()) as u32);
    }

    fn pieces(&self) -> impl Iterator<Item = &'a [u8]> {
        let size = self.first.len();
        let packets = self.packets.chunks_exact(size + Self::GAP);
        std::iter::once(self.first).chain(packets.map(move |it| &it[BASE_HEADER_LENGTH..][..size]))
    }
}

impl<M: Memory> Payload<M> for Payloads<'_> {
    #[inline]
    fn length(&self) -> u32 {
        self.length
    }

    #[inline]
    fn copy_to(&self, start: u32, length: u32, memory: &M, mut at: u64) -> Result<(), Fault> {
        if self.packets.is_empty() {
            return self.first.copy_to(start, length, memory, at);
        }
        let size = self.first.len() as u32;
        let (mut skip, mut left) = (start % size, length);
        for piece in self.pieces().skip((start / size) as usize) {
            let part = left.min(size - skip);
            if part == 0 {
                break;
            }
            piece.copy_to(skip, part, memory, at)?;
            (skip, left, at) = (0, left - part, at + u64::from(part));
        }
        if left == 0 { Ok(()) } else { Err(Fault::Withdrawn) }
    }

    fn read(&self, into: &mut [u8]) -> Result<(), Fault> {
        if into.len() != self.length as usize {
            return Err(Fault::Withdrawn);
        }
        let places = into.chunks_mut(self.first.len().max(1));
        places.zip(self.pieces()).for_each(|(place, piece)| place.copy_from_slice(piece));
        Ok(())
    }
}
