//! What two ferroce ends tell each other: their terms as they connect, and a trailer on each SEND.
//!
//! The terms travel as the connection's vendor options (ECE), which other programs ignore. iWARP
//! has none, so there they follow the longest private data. If either end hears no terms, the
//! connection is *plain*: a message is one SEND, with nothing added.

use ferroce_types::limits::VENDOR_ID;

use crate::cm::{Ece, PeerOffer};

/// The end that sends terms. The tags differ, so that an echo is not taken for an answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Client = 1,
    Server = 2,
}

impl Role {
    pub fn private_bytes(self) -> usize {
        if self == Self::Client { 56 } else { 196 }
    }
}

/// Sizes up to this are told exactly, and larger ones in units.
const EXACT_BYTES: usize = 1 << 23;
const UNIT: usize = 512;
/// Depths up to this are their own code. The next ten codes are powers of two from 64.
const EXACT_DEPTH: u32 = 48;
/// The code of the smallest lean buffers. Each later one doubles them.
const LEAN: u32 = 59;
/// Ten of these fill six pages.
const LEAN_BYTES: usize = 2368;
/// What the smallest lean buffers of both directions add up to.
const LEAN_TOTAL: usize = 36 << 10;

/// An end's largest message, and the receives that it posts.
///
/// A receive normally holds a whole message. A *lean* end, which may register little memory, has a
/// few small ones, and messages cross in pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terms {
    pub max_message: usize,
    code: u32,
}

impl Terms {
    /// The largest message that terms can tell, from `bytes` up.
    pub fn rounded(bytes: usize) -> usize {
        if bytes > EXACT_BYTES { bytes.next_multiple_of(UNIT) } else { bytes }
    }

    /// The terms for about `depth` messages, whose buffers take at most about `budget` bytes.
    pub fn new(max_message: usize, depth: u32, budget: usize) -> Self {
        let code = if depth > EXACT_DEPTH { EXACT_DEPTH + (depth - 1).ilog2() - 4 } else { depth };
        let whole = Self { max_message, code };
        let buffers = (whole.receives() + whole.depth()) as usize;
        if buffers.saturating_mul(whole.buffer_bytes()) <= budget {
            return whole;
        }
        Self { max_message, code: LEAN + (budget / LEAN_TOTAL).max(1).ilog2().min(4) }
    }

    #[inline]
    pub fn is_lean(self) -> bool {
        self.code >= LEAN
    }

    /// How many buffers it sends from.
    pub fn depth(self) -> u32 {
        match self.code {
            ..=EXACT_DEPTH => self.code,
            LEAN.. => 4,
            code => 32 << (code - EXACT_DEPTH),
        }
    }

    /// The size of a buffer, with room for a trailer.
    #[inline]
    pub fn buffer_bytes(self) -> usize {
        let whole = (self.max_message + Trailer::BYTES).min(1 << 31);
        if self.is_lean() { whole.min(LEAN_BYTES << (self.code - LEAN)) } else { whole }
    }

    /// The bytes of a message that a buffer holds.
    #[inline]
    pub fn payload(self) -> usize {
        self.buffer_bytes() - Trailer::BYTES
    }

    /// How many receives it frees before it sends a SEND only to say so.
    #[inline]
    pub fn threshold(self) -> u32 {
        self.depth().div_ceil(2)
    }

    /// The peer's credits. Twice the depth is left when the most are untold.
    pub fn window(self) -> u32 {
        if self.is_lean() { self.depth() } else { 2 * self.depth() + self.threshold() - 1 }
    }

    /// The receives for the peer's credits, and for what it may send with none.
    pub fn receives(self) -> u32 {
        self.window() + SPARE
    }

    /// The vendor options and the private data that carry the terms and `private_data`.
    pub fn emit(self, role: Role, is_iwarp: bool, private_data: &[u8]) -> (Ece, Vec<u8>) {
        let size = match self.max_message {
            bytes @ ..=EXACT_BYTES => bytes - 1,
            bytes => EXACT_BYTES | (bytes / UNIT),
        };
        let options = (role as u32) << 30 | self.code << 24 | size as u32;
        let mut bytes = private_data.to_vec();
        if !is_iwarp {
            return (Ece { vendor_id: VENDOR_ID, options }, bytes);
        }
        bytes.resize(role.private_bytes(), 0);
        bytes.extend([VENDOR_ID, options].map(u32::to_be_bytes).as_flattened());
        (Ece::default(), bytes)
    }

    /// Takes the terms of the end in `role` out of its offer, and pads its private data.
    pub fn take(role: Role, offer: &mut PeerOffer) -> Option<Self> {
        let (mut ece, usual) = (offer.ece(), role.private_bytes());
        if let Some(([vendor, options], [])) = offer.private_data.get(usual..).map(<[_]>::as_chunks)
            && u32::from_be_bytes(*vendor) == VENDOR_ID
        {
            ece = Ece { vendor_id: VENDOR_ID, options: u32::from_be_bytes(*options) };
            offer.private_data.truncate(usual);
        }
        offer.private_data.resize(offer.private_data.len().max(usual), 0);
        let (code, size) = (ece.options >> 24 & 63, ece.options as usize % EXACT_BYTES);
        let max_message =
            if ece.options as usize & EXACT_BYTES == 0 { size + 1 } else { size * UNIT };
        let is_ours = ece.vendor_id == VENDOR_ID && ece.options >> 30 == role as u32;
        (is_ours && code > 0 && max_message > 0).then_some(Self { max_message, code })
    }
}

/// SENDs that need no credit and can be on their way at once: a window holds at most four
/// thresholds, and then come [`Kind::Finish`] and [`Kind::Close`].
pub(super) const SPARE: u32 = 6;

/// What a SEND between two ferroce ends is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// A message, or its last piece.
    Message = 1,
    /// An earlier piece of a message.
    Piece,
    /// Nothing but its credits.
    Credit,
    /// No message follows.
    Finish,
    /// No message follows, and none will be read.
    Close,
}

/// The last bytes of each SEND between two ferroce ends.
#[derive(Clone, Copy)]
pub(super) struct Trailer {
    pub kind: Kind,
    /// How many credits the sender has ever given, modulo [`CREDITS`].
    pub credits: u32,
}

pub(super) const CREDITS: u32 = 1 << 24;

impl Trailer {
    pub const BYTES: usize = 4;

    #[inline]
    pub fn emit(self) -> [u8; Self::BYTES] {
        ((self.kind as u32) << 24 | (self.credits % CREDITS)).to_be_bytes()
    }

    #[inline]
    pub fn parse(bytes: [u8; Self::BYTES]) -> Option<Self> {
        const KINDS: [Kind; 5] =
            [Kind::Message, Kind::Piece, Kind::Credit, Kind::Finish, Kind::Close];
        let kind = *KINDS.get(usize::from(bytes[0]).wrapping_sub(1))?;
        Some(Self { kind, credits: u32::from_be_bytes(bytes) % CREDITS })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_arrive_as_they_were_sent_and_only_from_their_role() {
        let sizes = [1, 1000, EXACT_BYTES, EXACT_BYTES + 1, 1 << 31].map(Terms::rounded);
        for (size, depth) in
            sizes.into_iter().flat_map(|it| (1..200).map(move |n| (it, n * n / 2 + 1)))
        {
            for (budget, is_iwarp) in [(0, true), (1 << 20, false), (usize::MAX, true)] {
                let terms = Terms::new(size, depth, budget);
                assert!(terms.is_lean() || terms.depth() >= depth);
                assert!(terms.window() / terms.threshold() + 2 <= SPARE);
                let mut offer = PeerOffer::default();
                (offer.ece, offer.private_data) = terms.emit(Role::Client, is_iwarp, &[7; 56]);
                assert_eq!(Terms::take(Role::Server, &mut offer.clone()), None);
                assert_eq!(Terms::take(Role::Client, &mut offer), Some(terms));
                assert_eq!(offer.private_data, [7; 56]);
            }
        }
    }
}
