//! Asks the kernel about memory, and has it copy memory that may not be there.

use std::sync::OnceLock;

use ferroce_transport::Fault;
use ferroce_types::{Result, ensure};

/// Checks that a range is mapped, and that its first and last pages have the right protection.
pub fn check(address: usize, length: usize, writable: bool) -> Result<()> {
    if length == 0 {
        return Ok(());
    }
    let page = |address: usize| address & !(page_size() - 1);
    let (first, end) = (page(address), address + length);
    // SAFETY: an asynchronous msync only looks the range up. It is not a cancellation point here.
    let mapped = unsafe { libc::syscall(libc::SYS_msync, first, end - first, libc::MS_ASYNC) } == 0;
    ensure!(mapped, EFAULT, "the {length} bytes at {address:#x} are not all mapped");

    // Before Linux 5.14 there is no way to ask, short of parsing /proc.
    static CAN_ASK: OnceLock<bool> = OnceLock::new();
    if *CAN_ASK.get_or_init(|| populate(page((&raw const CAN_ASK).addr()), false)) {
        let last = page(end - 1);
        let allowed = populate(first, writable) && (last == first || populate(last, writable));
        let right = if writable { "writable" } else { "readable" };
        ensure!(allowed, EFAULT, "the {length} bytes at {address:#x} are not {right}");
    }
    Ok(())
}

/// Copies within this process, and fails where a plain copy would crash.
///
/// # Safety
/// Whatever is mapped at `into` must be free to be overwritten.
pub unsafe fn guarded_copy(from: *const u8, into: *mut u8, length: usize) -> Result<(), Fault> {
    let local = libc::iovec { iov_base: into.cast(), iov_len: length };
    let remote = libc::iovec { iov_base: from.cast_mut().cast(), iov_len: length };
    // SAFETY: the kernel checks both ranges, and the caller allows the write.
    let copied = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
    if copied == length as isize {
        return Ok(());
    }
    if copied >= 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT) {
        return Err(Fault::Local);
    }
    // A sandbox forbids the call, so look first and then copy.
    check(from.addr(), length, false)
        .and(check(into.addr(), length, true))
        .map_err(|_| Fault::Local)?;
    // SAFETY: both ranges were just seen to be mapped.
    unsafe { std::ptr::copy(from, into, length) };
    Ok(())
}

fn populate(page: usize, writable: bool) -> bool {
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: populating a page does not change what it holds.
    unsafe { libc::madvise(std::ptr::without_provenance_mut(page), 1, advice) == 0 }
}

fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
