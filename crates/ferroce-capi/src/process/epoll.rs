//! Stand-ins by which a busy event loop waits as our own calls do: it spins for a moment, and
//! packets from other hosts wake it directly, and not through the progress thread.
//!
//! The thread sleeps on the program's set and on the wire. It delivers what comes, which makes the
//! completion channels readable, and returns only what the set itself reports.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use ferroce_host::shield::{Shield, take_handled};
use ferroce_host::{SPIN, Sleeper, Spinner};
use ferroce_types::Errno;
use libc::{POLLIN, nfds_t, pollfd, sigset_t};

use super::stand_ins;
use crate::call::set_errno;

unsafe extern "C-unwind" {
    // Cancellation unwinds out of it.
    fn poll(all: *mut pollfd, count: nfds_t, milliseconds: c_int) -> c_int;
}

thread_local! {
    static SPINNER: Spinner = const { Spinner::new() };
}

#[inline(always)]
fn sleeper() -> Option<Sleeper> {
    (crate::call::is_prepared() && !Shield::is_raised()).then(Sleeper::current)?
}

/// Returns the wire's descriptor, if the thread is to watch it. It leaves `errno` alone.
#[inline(never)]
fn work(woken: bool) -> Option<RawFd> {
    let (sleeper, errno, _shield) = (sleeper()?, io::Error::last_os_error(), Shield::raise());
    let wire = catch_unwind(AssertUnwindSafe(|| sleeper.work(woken)));
    let wire = wire.inspect_err(|_| ferroce_host::reset_devices()).ok().flatten();
    set_errno(Errno(errno.raw_os_error().unwrap_or_default()));
    wire.map(|wire| wire.as_raw_fd())
}

/// Does what `wait` would with these milliseconds.
fn attend(set: c_int, milliseconds: c_int, wait: impl Fn(c_int) -> c_int) -> c_int {
    if milliseconds == 0 || sleeper().is_none() {
        return wait(milliseconds);
    }
    // A handler that runs between two sleeps ends the call too.
    take_handled();
    let unless_handled = |ready| {
        if ready != 0 || take_handled() == 0 {
            return ready;
        }
        set_errno(Errno::EINTR);
        -1
    };
    let look = |woken| (work(woken), unless_handled(wait(0)));
    let attempt = || Some(look(false).1).filter(|ready| *ready != 0);
    if let Some(ready) = attempt() {
        return ready;
    }
    let timeout = u64::try_from(milliseconds).ok().map(Duration::from_millis);
    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    if let Some(ready) = SPINNER.with(|spinner| spinner.start(SPIN).until(attempt)) {
        return ready;
    }
    let mut woken = false;
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.map_or(-1, |left| left.as_nanos().div_ceil(1_000_000) as c_int);
        let wire = match look(woken) {
            (Some(wire), 0) if left != 0 => wire,
            (_, 0) => return wait(left),
            (_, ready) => return ready,
        };
        let mut both = [set, wire].map(|fd| pollfd { fd, events: POLLIN, revents: 0 });
        // SAFETY: there are two entries.
        if unsafe { poll(both.as_mut_ptr(), 2, left) } < 0 {
            return -1;
        }
        woken = both[1].revents != 0;
    }
}

stand_ins! { real:
    plain [epoll_wait] (set: c_int, events: *mut c_void, most: c_int, milliseconds: c_int) -> c_int {
        attend(set, milliseconds, |milliseconds| real(set, events, most, milliseconds))
    }

    // A mask has to hold for the whole call.
    plain [epoll_pwait] (set: c_int, events: *mut c_void, most: c_int, milliseconds: c_int, mask: *const sigset_t) -> c_int {
        let wait = |milliseconds| real(set, events, most, milliseconds, mask);
        if mask.is_null() { attend(set, milliseconds, wait) } else { wait(milliseconds) }
    }
}
