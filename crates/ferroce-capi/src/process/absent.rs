//! Functions that we stand in for, and that a C library before 2.34 does not export.
//!
//! Our own code calls them, and so does a program that has found our stand-in by `dlsym`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, SYS_close_range, SYS_newfstatat};

/// The usual ceiling of descriptors' numbers, `fs.nr_open`.
const MOST_DESCRIPTORS: c_int = 1 << 20;

/// What does the work of `name`, if anything.
pub fn substitute(name: &str) -> Option<*const ()> {
    Some(match name {
        "stat" | "stat64" => stat as _,
        "lstat" | "lstat64" => lstat as _,
        "fstatat" | "fstatat64" => fstatat as _,
        "close_range" => close_range as _,
        "closefrom" => closefrom as _,
        _ => return None,
    })
}

unsafe extern "C" fn stat(path: *const c_char, facts: *mut c_void) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { fstatat(AT_FDCWD, path, facts, 0) }
}

unsafe extern "C" fn lstat(path: *const c_char, facts: *mut c_void) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { fstatat(AT_FDCWD, path, facts, AT_SYMLINK_NOFOLLOW) }
}

unsafe extern "C" fn fstatat(
    folder: c_int,
    path: *const c_char,
    facts: *mut c_void,
    flags: c_int,
) -> c_int {
    // SAFETY: the caller's promise. On 64-bit Linux, the kernel's `struct stat` is the library's.
    unsafe { libc::syscall(SYS_newfstatat, folder, path, facts, flags) as c_int }
}

unsafe extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    // SAFETY: the caller gives the descriptors up.
    unsafe { libc::syscall(SYS_close_range, first, last, flags) as c_int }
}

unsafe extern "C" fn closefrom(first: c_int) {
    // SAFETY: the caller gives the descriptors up.
    unsafe {
        if close_range(first.max(0) as c_uint, c_uint::MAX, 0) != 0 {
            for number in first..libc::getdtablesize().min(MOST_DESCRIPTORS) {
                libc::syscall(libc::SYS_close, number);
            }
        }
    }
}
