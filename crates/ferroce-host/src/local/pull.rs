//! Reads another process's memory with `process_vm_readv`.

use std::ops::Range;

use super::loan::MOST_PIECES;

const NOTHING: libc::iovec = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };

/// Why a pull failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The process has gone, is closed to this one, or has become another program.
    Lender,
    Unmapped,
}

/// A payload in another process.
#[derive(Clone, Copy)]
pub struct Source {
    pub process: i32,
    /// The address of a word there, and its value. It comes in each call, as proof that the process
    /// has not become another program.
    pub proof: (u64, u64),
    /// Addresses and lengths. Those that are not needed are empty.
    pub pieces: [(u64, u64); MOST_PIECES],
}

impl Source {
    /// Pulls `range` of the payload to `into`, and the bytes after it to `tail`.
    ///
    /// # Safety
    /// Whatever is mapped at the `range.len()` bytes from `into` must be free to be overwritten.
    pub unsafe fn pull(
        &self,
        range: Range<usize>,
        into: *mut u8,
        tail: &mut [u8],
    ) -> Result<(), Failure> {
        let (mut proof, length) = ([0; 8], range.len() + tail.len());
        let body = libc::iovec { iov_base: into.cast(), iov_len: range.len() };
        let local = [buffer(&mut proof), body, buffer(tail)];
        let mut remote = [NOTHING; 1 + MOST_PIECES];
        remote[0] = vector(self.proof.0, 8);
        let (mut skip, mut left, mut count) = (range.start as u64, length as u64, 1);
        for &(address, size) in &self.pieces {
            let skipped = skip.min(size);
            let taken = left.min(size - skipped);
            if taken > 0 {
                remote[count] = vector(address.wrapping_add(skipped), taken);
                count += 1;
            }
            (skip, left) = (skip - skipped, left - taken);
        }
        // SAFETY: the lists are valid, and the kernel checks their ranges. The local buffers are
        // this function's own, and the caller's.
        let pulled = unsafe {
            libc::process_vm_readv(self.process, local.as_ptr(), 3, remote.as_ptr(), count as _, 0)
        };
        if proof != self.proof.1.to_ne_bytes() {
            Err(Failure::Lender)
        } else if usize::try_from(pulled) != Ok(8 + length) {
            Err(Failure::Unmapped)
        } else {
            Ok(())
        }
    }
}

fn buffer(bytes: &mut [u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }
}

fn vector(address: u64, length: u64) -> libc::iovec {
    let iov_base = std::ptr::without_provenance_mut(address as usize);
    libc::iovec { iov_base, iov_len: length as usize }
}
