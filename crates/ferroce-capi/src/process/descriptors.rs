//! Stand-ins that spare our descriptors when a program closes all that it did not open.
//!
//! On Linux the kernel holds what these stand for, so the program has no reason to expect them.

use std::ffi::{c_int, c_long, c_uint};

use ferroce_host::descriptor::{is_ours, ours};
use ferroce_types::Errno;

use super::{cancellable_for_program, stand_ins};
use crate::call::set_errno;

/// Has `close` close each part of a range that is not ours. It stops at the first failure.
fn around_ours(
    mut first: c_uint,
    last: c_uint,
    close: impl Fn(c_uint, c_uint) -> c_long,
) -> c_long {
    if first > last {
        return close(first, last);
    }
    for own in ours().map(|own| own as c_uint).take_while(|own| *own <= last) {
        if first < own && close(first, own - 1) != 0 {
            return -1;
        }
        first = first.max(own + 1);
    }
    if first > last { 0 } else { close(first, last) }
}

/// Linux answers so when the number is being opened.
fn refuse() -> c_int {
    set_errno(Errno::EBUSY);
    -1
}

stand_ins! { real:
    plain [close] (number: c_int) -> c_int {
        if is_ours(number) { 0 } else { cancellable_for_program(|| real(number)) }
    }

    plain [close_range] (first: c_uint, last: c_uint, flags: c_int) -> c_int {
        around_ours(first, last, |first, last| real(first, last, flags).into()) as c_int
    }

    plain [closefrom] (first: c_int) -> () {
        let rest = ours().last().map_or(first, |last| first.max(last + 1));
        (first.max(0)..rest).for_each(|number| _ = close(number));
        real(rest)
    }

    plain [dup2] (from: c_int, onto: c_int) -> c_int {
        if from != onto && is_ours(onto) { refuse() } else { real(from, onto) }
    }

    plain [dup3] (from: c_int, onto: c_int, flags: c_int) -> c_int {
        if from != onto && is_ours(onto) { refuse() } else { real(from, onto, flags) }
    }

    // Programs that predate glibc 2.34 reach `close_range` so.
    plain [syscall] (call: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        match call {
            libc::SYS_close if is_ours(a as c_int) => 0,
            libc::SYS_close_range => {
                around_ours(a as c_uint, b as c_uint, |first, last| real(call, first as usize, last as usize, c, d, e, f))
            }
            _ => real(call, a, b, c, d, e, f),
        }
    }
}
