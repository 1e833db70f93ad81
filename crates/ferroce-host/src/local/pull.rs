//! Reads another process's memory with `process_vm_readv`.

use ferroce_link::{Pull, Pulled};
use ferroce_transport::Fault;
use libc::iovec;

use super::segment::Shared;
use crate::memory::Region;

/// The word at `address` in `process`, if that can be read.
pub fn word(process: i32, address: u64) -> Option<u64> {
    let mut word = [0; 8];
    let remote = range(std::ptr::without_provenance_mut(address as usize), 8);
    // SAFETY: the kernel checks the remote range, and the local one is this function's own.
    let read =
        unsafe { libc::process_vm_readv(process, &range(word.as_mut_ptr(), 8), 1, &remote, 1, 0) };
    (read == 8).then_some(u64::from_ne_bytes(word))
}

/// Carries out a pull from `process`.
pub fn pull(process: i32, shared: &Shared, pull: Pull<'_, Region>) -> Result<Pulled, Fault> {
    let Pull { list, ranges, memory, at, body, tail, done } = pull;
    let (mut proof, body) = ([0; 8], body as usize);
    let remote = shared.range(list, ranges * size_of::<iovec>()).cast();
    let outcome = memory.fill(at, body, |into| {
        let local = [
            range(proof.as_mut_ptr(), 8),
            range(into, body),
            range(tail.as_mut_ptr(), tail.len()),
            range(shared.range(done, 8), 8),
        ];
        // SAFETY: the kernel checks the remote list, whatever the lender does to it. The local
        // ranges are this function's own, the region's, the caller's and the segment's.
        let read =
            unsafe { libc::process_vm_readv(process, local.as_ptr(), 4, remote, ranges as _, 0) };
        (usize::try_from(read) == Ok(16 + body + tail.len())).then_some(()).ok_or(())
    })?;
    Ok(Pulled { proof: u64::from_ne_bytes(proof), is_whole: outcome.is_ok() })
}

fn range(start: *mut u8, length: usize) -> iovec {
    iovec { iov_base: start.cast(), iov_len: length }
}
