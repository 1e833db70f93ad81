//! Payloads that stay in the sender's memory until the receiver pulls them.
//!
//! After a lent record's header come these words: whether the sender has revoked it, the number of
//! pieces, and then each piece's address and length.

use std::sync::atomic::{Ordering, fence};

use ferroce_transport::{Fault, Memory};
use ferroce_types::limits;

use super::porter;
use super::pull::{Failure, Source};
use super::ring::{Rings, SALT};
use crate::Region;

pub const MOST_PIECES: usize = limits::SGES as usize;
pub const REVOKED: usize = 0;
pub const PIECE_COUNT: usize = 8;
pub const PIECES: usize = 16;
const TAIL: usize = 8;

/// The size of the description of a loan with this many pieces.
pub const fn size(pieces: usize) -> usize {
    PIECES + 16 * pieces
}

/// The receiver's view of a lent payload.
pub struct Loan<'a> {
    pub rings: &'a Rings,
    pub process: i32,
    /// Where its description lies in the segment.
    pub offset: usize,
    pub pieces: usize,
}

/// Whether this process may read the memory of `process`, and that is the peer.
pub fn can_borrow(rings: &Rings, process: i32) -> bool {
    // SAFETY: the range is empty.
    unsafe { source(rings, process).pull(0..0, std::ptr::null_mut(), &mut []) }.is_ok()
}

fn source(rings: &Rings, process: i32) -> Source {
    let proof = (rings.peer_address().wrapping_add(SALT as u64), rings.salt);
    Source { process, proof, pieces: [(0, 0); MOST_PIECES] }
}

impl Loan<'_> {
    /// Pulls `length` bytes from its byte `start` on, to `at` in `region`.
    pub fn copy_to(&self, start: u32, length: u32, region: &Region, at: u64) -> Result<(), Fault> {
        let (start, length) = (start as usize, length as usize);
        let body = length.saturating_sub(TAIL);
        // The tail is stored only once all is known to be well.
        let tail = &mut [0; TAIL][..length - body];
        let mut source = source(self.rings, self.process);
        for (index, piece) in source.pieces[..self.pieces].iter_mut().enumerate() {
            *piece = (self.word(size(index)), self.word(size(index) + 8));
        }
        if self.word(REVOKED) != 0 {
            return Err(Fault::Withdrawn);
        }
        self.rings.set_pulling(true);
        // SAFETY: the range is within the region.
        let pull = |into| unsafe { porter::pull(&source, start..start + body, into, tail) };
        let pulled = region.fill(at, body, pull);
        self.rings.set_pulling(false);
        fence(Ordering::SeqCst);
        match pulled? {
            Err(Failure::Lender) => {
                tracing::info!("process {} can no longer be read", self.process);
                self.rings.set_borrows(false);
                Err(Fault::Withdrawn)
            }
            _ if self.word(REVOKED) != 0 => Err(Fault::Withdrawn),
            Err(Failure::Unmapped) => {
                tracing::warn!("a transfer from process {} met unmapped memory", self.process);
                Err(Fault::Local)
            }
            Ok(()) => region.write(at + body as u64, tail),
        }
    }

    fn word(&self, offset: usize) -> u64 {
        self.rings.shared.word(self.offset + offset).load(Ordering::Acquire)
    }
}
