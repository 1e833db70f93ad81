//! Payloads that stay in the sender's memory until the receiver pulls them.
//!
//! After a lent record's header come these words: whether the sender has revoked it, the number of
//! pieces, and then each piece's address and length.

use std::sync::atomic::{Ordering, fence};

use ferroce_transport::{Fault, Memory};
use ferroce_types::limits;

use super::ring::{Rings, SALT};
use crate::Region;

pub const MOST_PIECES: usize = limits::SGES as usize;
pub const REVOKED: usize = 0;
pub const PIECE_COUNT: usize = 8;
pub const PIECES: usize = 16;
const TAIL: usize = 8;
const NOTHING: libc::iovec = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };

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
    let mut salt = [0; 8];
    let remote = vector(rings.peer_address().wrapping_add(SALT as u64), 8);
    // SAFETY: the one local buffer is this function's own.
    let pulled = unsafe { pull(process, &[buffer(&mut salt)], &[remote]) };
    pulled == Ok(8) && salt == rings.salt.to_ne_bytes()
}

impl Loan<'_> {
    /// Pulls `length` bytes from its byte `start` on, to `at` in `region`.
    pub fn copy_to(&self, start: u32, length: u32, region: &Region, at: u64) -> Result<(), Fault> {
        let length = length as usize;
        let into = region.locate(at, length)?;
        let body = length.saturating_sub(TAIL);
        // The salt comes in the same call, as proof that the process has not become another
        // program. The tail is stored only once all is known to be well.
        let (mut salt, mut tail) = ([0; 8], [0; TAIL]);
        let tail = &mut tail[..length - body];
        let local =
            [buffer(&mut salt), libc::iovec { iov_base: into.cast(), iov_len: body }, buffer(tail)];
        let mut remote = [NOTHING; 1 + MOST_PIECES];
        remote[0] = vector(self.rings.peer_address().wrapping_add(SALT as u64), 8);
        let (mut skip, mut left) = (u64::from(start), length as u64);
        for (index, piece) in remote[1..=self.pieces].iter_mut().enumerate() {
            let (address, size) =
                (self.word(PIECES + 16 * index), self.word(PIECES + 16 * index + 8));
            let skipped = skip.min(size);
            let taken = left.min(size - skipped);
            *piece = vector(address.wrapping_add(skipped), taken as usize);
            (skip, left) = (skip - skipped, left - taken);
        }
        if self.word(REVOKED) != 0 {
            return Err(Fault::Withdrawn);
        }
        self.rings.set_pulling(true);
        // SAFETY: the local buffers are this function's own, and a range within the region.
        let pulled = unsafe { pull(self.process, &local, &remote[..=self.pieces]) };
        self.rings.set_pulling(false);
        fence(Ordering::SeqCst);
        if salt != self.rings.salt.to_ne_bytes() {
            tracing::info!("process {} can no longer be read: {pulled:?}", self.process);
            self.rings.set_borrows(false);
            return Err(Fault::Withdrawn);
        }
        if self.word(REVOKED) != 0 {
            return Err(Fault::Withdrawn);
        }
        if pulled != Ok(8 + length) {
            tracing::warn!("a transfer from process {} met unmapped memory", self.process);
            return Err(Fault::Local);
        }
        region.write(at + body as u64, tail)
    }

    fn word(&self, offset: usize) -> u64 {
        self.rings.shared.word(self.offset + offset).load(Ordering::Acquire)
    }
}

fn buffer(bytes: &mut [u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }
}

fn vector(address: u64, length: usize) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: length }
}

/// # Safety
/// Whatever is mapped at the `local` ranges must be free to be overwritten.
unsafe fn pull(
    process: i32,
    local: &[libc::iovec],
    remote: &[libc::iovec],
) -> Result<usize, std::io::ErrorKind> {
    // SAFETY: the lists are valid, the kernel checks their ranges, and the caller allows the writes.
    let pulled = unsafe {
        libc::process_vm_readv(
            process,
            local.as_ptr(),
            local.len() as _,
            remote.as_ptr(),
            remote.len() as _,
            0,
        )
    };
    usize::try_from(pulled).map_err(|_| std::io::Error::last_os_error().kind())
}
