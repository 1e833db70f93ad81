//! How the transport hands bursts to a link.

use ferroce_types::Mtu;
use ferroce_wire::Header;

use crate::{Fault, Memory, Message};

/// The sending end of a link, for connected traffic.
pub trait Outlet<M: Memory> {
    /// How many of `wanted` bytes the next burst may carry: all, or a multiple of 4096.
    /// `None` means that the link is full. A burst without payload needs no room.
    fn room(&mut self, wanted: u32) -> Option<u32>;

    /// As [`room`](Self::room), for memory that stays in place until the peer has answered. The
    /// link may then let the peer fetch it, and copy nothing.
    fn room_to_lend(&mut self, wanted: u32) -> Option<u32> {
        self.room(wanted)
    }

    /// As [`room`](Self::room), for the answer to a READ, which must take its data no sooner than
    /// earlier answers do. The link lends it only if it `may_lend`.
    fn room_to_answer(&mut self, wanted: u32, _may_lend: bool) -> Option<u32> {
        self.room(wanted)
    }

    /// Sends a message at once. Returns false if it must go by way of [`transmit`](Self::transmit).
    fn send_message(&mut self, _: &Message, _payload: Piece<'_, M>) -> bool {
        false
    }

    /// Sends `length` bytes as consecutive packets of `mtu`. Nothing is sent if `payload` fails.
    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<M>,
    ) -> Result<(), Fault>;
}

/// A contiguous part of an outgoing payload.
#[derive(Debug)]
pub enum Piece<'a, M> {
    /// Inline data, or a value of the transport's own.
    Bytes(&'a [u8]),
    /// Registered memory.
    Memory {
        /// The region's memory.
        memory: &'a M,
        /// Where the piece starts in it.
        offset: u64,
        /// The size of the piece.
        length: u32,
        /// The region's key, by which a link can be told to let go of it.
        key: u32,
    },
}

impl<M: Memory> Piece<'_, M> {
    /// Its size in bytes.
    #[inline]
    pub fn length(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Memory { length, .. } => *length as usize,
        }
    }

    /// Fills `into` with its bytes from `start` on.
    #[inline]
    pub fn read_at(&self, start: usize, into: &mut [u8]) -> Result<(), Fault> {
        match self {
            Self::Bytes(bytes) => {
                into.copy_from_slice(bytes.get(start..start + into.len()).ok_or(Fault::Local)?);
                Ok(())
            }
            Self::Memory { memory, offset, .. } => memory.read(offset + start as u64, into),
        }
    }
}

/// An outgoing payload.
pub trait Gather<M: Memory>: Sized {
    /// Hands its pieces to `sink`, in order. None is empty.
    fn for_each(self, sink: impl FnMut(Piece<'_, M>) -> Result<(), Fault>) -> Result<(), Fault>;

    /// Copies all of it to `into`, which has its size.
    fn read(self, into: &mut [u8]) -> Result<(), Fault> {
        let mut filled = 0;
        self.for_each(|piece| {
            let end = filled + piece.length();
            piece.read_at(0, into.get_mut(filled..end).ok_or(Fault::Local)?)?;
            filled = end;
            Ok(())
        })
    }
}

impl<M: Memory> Gather<M> for &[u8] {
    #[inline]
    fn for_each(
        self,
        mut sink: impl FnMut(Piece<'_, M>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        if self.is_empty() { Ok(()) } else { sink(Piece::Bytes(self)) }
    }
}

/// The outlet of a queue pair that has no peer: everything sent is lost.
#[derive(Clone, Copy, Debug)]
pub struct Discard;

impl<M: Memory> Outlet<M> for Discard {
    fn room(&mut self, wanted: u32) -> Option<u32> {
        Some(wanted)
    }

    fn transmit(
        &mut self,
        _: &Header,
        _: Mtu,
        _: u32,
        payload: impl Gather<M>,
    ) -> Result<(), Fault> {
        payload.for_each(|_| Ok(()))
    }
}
