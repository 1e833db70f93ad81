//! Calls of the C library that rustix lacks, which must leave the program's `errno` alone.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use libc::{c_int, c_long};
use rustix::event::epoll::Event;
use rustix::io::{self, Errno};

use crate::descriptor::Descriptor;

/// Sets a socket option to the bytes of `value`.
pub fn set_option(socket: &Descriptor, level: c_int, name: c_int, value: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel reads the slice. No option that we pass here holds a pointer.
    let status = checked(|| unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _)
            .into()
    });
    status.map(drop)
}

/// Waits on an epoll set. rustix leaves the call's last argument undefined, which Valgrind reports.
pub fn epoll_wait(
    set: impl AsFd,
    room: &mut [MaybeUninit<Event>],
    timeout: Option<Duration>,
) -> io::Result<&[Event]> {
    let milliseconds = |time: Duration| time.as_nanos().div_ceil(1_000_000).min(c_int::MAX as _);
    let timeout = timeout.map_or(-1, |time| milliseconds(time) as c_long);
    let set = c_long::from(set.as_fd().as_raw_fd());
    let (start, most) = (room.as_mut_ptr(), room.len());
    // SAFETY: an `Event` is the kernel's struct, and the kernel fills as many as it counts.
    unsafe {
        let call =
            || libc::syscall(libc::SYS_epoll_pwait, set, start, most, timeout, 0_usize, 8_usize);
        Ok(std::slice::from_raw_parts(start.cast(), checked(call)?))
    }
}

/// The result of `call`, which reports a failure as the C library does.
pub fn checked(call: impl FnOnce() -> c_long) -> io::Result<usize> {
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe {
        let errno = libc::__errno_location();
        let before = errno.read();
        usize::try_from(call()).map_err(|_| Errno::from_raw_os_error(errno.replace(before)))
    }
}
