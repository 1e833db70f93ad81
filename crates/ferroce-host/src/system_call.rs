//! Calls of the C library that rustix lacks, which must leave the program's `errno` alone.

use std::os::fd::AsRawFd;

use libc::{c_int, c_long};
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

/// The result of `call`, which reports a failure as the C library does.
pub fn checked(call: impl FnOnce() -> c_long) -> io::Result<usize> {
    // SAFETY: the pointer is to this thread's `errno`.
    unsafe {
        let errno = libc::__errno_location();
        let before = errno.read();
        usize::try_from(call()).map_err(|_| Errno::from_raw_os_error(errno.replace(before)))
    }
}
