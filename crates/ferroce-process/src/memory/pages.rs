//! Asks the kernel about pages, and has it copy those that may be missing or protected.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU8, Ordering};
use std::{io, ptr};

use ferroce_transport::Fault;
use ferroce_types::{Result, ensure};
use rustix::fs::{Mode, OFlags};

use super::{Span, common, dma};
use crate::descriptor::Descriptor;

/// The size of an ordinary page.
pub fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The pages that hold any of `bytes`.
pub fn around(bytes: &Span) -> Span {
    let mask = page_size() - 1;
    if bytes.is_empty() {
        0..0
    } else {
        bytes.start & !mask..bytes.end.saturating_add(mask) & !mask
    }
}

/// Checks that all of `bytes` is mapped with the right protection, and faults it in.
pub fn fault_in(bytes: &Span, writable: bool) -> Result<()> {
    let pages = around(bytes);
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // Linux knows the advice from 5.14 on. gVisor takes any advice for no bytes, so give it some.
    let on_stack = (&raw const advice).addr();
    let is_known = || advise(&around(&(on_stack..on_stack + 1)), advice);
    let allowed = advise(&pages, advice) || !is_known() && touch(bytes, writable);
    let (right, length) = (if writable { "writable" } else { "readable" }, bytes.len());
    ensure!(allowed, EFAULT, "the {length} bytes at {:#x} are not all {right}", bytes.start);
    Ok(())
}

/// Checks that `bytes` is mapped, and that its first and last pages have the right protection.
pub fn check_ends(bytes: &Span, writable: bool) -> Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    let length = bytes.len();
    ensure!(
        is_mapped(bytes),
        EFAULT,
        "the {length} bytes at {:#x} are not all mapped",
        bytes.start
    );
    fault_in(&(bytes.start..bytes.start + 1), writable)?;
    fault_in(&(bytes.end - 1..bytes.end), writable)
}

fn is_mapped(bytes: &Span) -> bool {
    let pages = around(bytes);
    // SAFETY: an asynchronous msync only looks the range up.
    let status =
        unsafe { libc::syscall(libc::SYS_msync, pages.start, pages.len(), libc::MS_ASYNC) };
    // Any other error is a sandbox's refusal.
    status == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM)
}

fn touch(bytes: &Span, writable: bool) -> bool {
    let Some(mappings) = mappings(bytes) else { return is_mapped(bytes) };
    let allowed = mappings.iter().filter(|it| if writable { it.writable } else { it.readable });
    if allowed.map(|mapping| mapping.span.len()).sum::<usize>() != bytes.len() {
        return false;
    }
    for page in around(bytes).step_by(page_size()) {
        let byte = ptr::with_exposed_provenance_mut::<u8>(page.max(bytes.start));
        // SAFETY: the byte is mapped with these rights, and keeps its value.
        unsafe {
            match writable {
                true => AtomicU8::from_ptr(byte).update(
                    Ordering::Relaxed,
                    Ordering::Relaxed,
                    std::hint::black_box,
                ),
                false => byte.read_volatile(),
            }
        };
    }
    true
}

/// Gives advice that changes no byte.
pub fn advise(pages: &Span, advice: c_int) -> bool {
    // SAFETY: the kernel checks the range.
    unsafe { libc::syscall(libc::SYS_madvise, pages.start, pages.len(), advice) == 0 }
}

/// The runs of `pages` that have neither memory nor swap behind them, as far as `/proc` says.
/// Calling `mincore` would end a service that systemd has hardened.
pub fn absent(pages: &Span) -> Vec<Span> {
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    let size = page_size();
    let mut entries = vec![0; pages.len() / size * 8];
    let read = open(c"/proc/thread-self/pagemap", OFlags::RDONLY).and_then(|file| {
        rustix::io::pread(file, &mut entries[..], (pages.start / size * 8) as u64).ok()
    });
    let mut runs: Vec<Span> = Vec::new();
    for (page, entry) in pages.clone().step_by(size).zip(entries[..read.unwrap_or(0)].as_chunks().0)
    {
        if u64::from_ne_bytes(*entry) & PRESENT_OR_SWAPPED == 0 {
            match runs.last_mut() {
                Some(run) if run.end == page => run.end += size,
                _ => runs.push(page..page + size),
            }
        }
    }
    runs
}

/// Part of a line of `/proc/self/maps`.
#[derive(Debug)]
pub struct Mapping {
    pub span: Span,
    readable: bool,
    writable: bool,
    pub shared: bool,
    /// The address at which the file's first byte would be.
    pub origin: usize,
}

/// What is mapped within `span`, unless there is no `/proc`.
pub fn mappings(span: &Span) -> Option<Vec<Mapping>> {
    let file = open(c"/proc/thread-self/maps", OFlags::RDONLY)?;
    let (mut text, mut part) = (Vec::new(), vec![0; 1 << 16]);
    while let length @ 1.. = rustix::io::read(&file, &mut part[..]).ok()? {
        text.extend_from_slice(&part[..length]);
    }
    let parse = |line: &str| {
        let mut fields = line.split([' ', '-']);
        let hex = |field| usize::from_str_radix(field, 16).ok();
        let whole = hex(fields.next()?)?..hex(fields.next()?)?;
        let mut fields = line.split(' ').skip(1);
        let (rights, offset) = (fields.next()?, hex(fields.next()?)?);
        Some(Mapping {
            span: common(&whole, span)?,
            readable: rights.contains('r'),
            writable: rights.contains('w'),
            shared: rights.contains('s'),
            origin: whole.start.wrapping_sub(offset),
        })
    };
    Some(String::from_utf8_lossy(&text).lines().filter_map(parse).collect())
}

/// Copies within this process, and fails where a plain copy would crash.
///
/// # Safety
/// Whatever is mapped at `into` must be free to be overwritten.
pub unsafe fn guarded_copy(from: *const u8, into: *mut u8, length: usize) -> Result<(), Fault> {
    /// One call moves less than 2 GiB.
    const MOST: usize = 1 << 30;
    for done in (0..length).step_by(MOST) {
        let (from, into) = (from.wrapping_add(done), into.wrapping_add(done));
        let length = MOST.min(length - done);
        let local = libc::iovec { iov_base: into.cast(), iov_len: length };
        let remote = libc::iovec { iov_base: from.cast_mut().cast(), iov_len: length };
        // A process's number stops serving when its first thread ends.
        let thread = rustix::thread::gettid().as_raw_pid();
        // SAFETY: the kernel checks both ranges, and the caller allows the write.
        let copied = unsafe {
            libc::syscall(
                libc::SYS_process_vm_readv,
                thread,
                &local,
                1_usize,
                &remote,
                1_usize,
                0_usize,
            )
        };
        if copied as usize == length {
            continue;
        }
        if copied >= 0 || io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT) {
            return Err(Fault::Local);
        }
        // A sandbox forbids the call, so look first and then copy.
        fault_in(&(from.addr()..from.addr() + length), false)
            .and_then(|()| fault_in(&(into.addr()..into.addr() + length), true))
            .map_err(|_| Fault::Local)?;
        // SAFETY: both ranges were just seen to be mapped.
        unsafe { dma::copy(from, into, length) };
    }
    Ok(())
}

/// Copies within this process as a debugger does, whatever protection private pages have. One side
/// is `address`, which is written if `inward`, and the other is `buffer`.
///
/// # Safety
/// The side that is written must be free to be overwritten.
pub unsafe fn forced_copy(
    address: usize,
    buffer: *mut u8,
    length: usize,
    inward: bool,
) -> Result<(), Fault> {
    use std::os::fd::AsRawFd;
    let file = open(c"/proc/thread-self/mem", OFlags::RDWR).ok_or(Fault::Local)?;
    let call = if inward { libc::SYS_pwrite64 } else { libc::SYS_pread64 };
    let mut done = 0;
    while done < length {
        let (rest, at) = (buffer.wrapping_add(done), address + done);
        // SAFETY: the kernel checks both ranges, and the caller allows the write.
        match unsafe { libc::syscall(call, file.as_raw_fd(), rest, length - done, at) } {
            ..=0 => return Err(Fault::Local),
            copied => done += copied as usize,
        }
    }
    Ok(())
}

fn open(path: &std::ffi::CStr, mode: OFlags) -> Option<Descriptor> {
    Descriptor::open(|| rustix::fs::open(path, mode | OFlags::CLOEXEC, Mode::empty())).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_of_old_kernels_checks_rights_too() {
        static CONSTANT: [u8; 64] = [7; 64];
        let mut variable = vec![7_u8; 3 * page_size()];
        let span = |start: *const u8, length| start.expose_provenance()..start.addr() + length;
        let constant = span(CONSTANT.as_ptr(), 64);
        assert!(touch(&constant, false) && !touch(&constant, true) && !touch(&(4096..4097), false));
        assert!(touch(&span(variable.as_mut_ptr(), variable.len()), true));
        assert!(variable.iter().all(|byte| *byte == 7));
    }
}
