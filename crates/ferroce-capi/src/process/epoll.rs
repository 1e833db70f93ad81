//! Stand-ins by which a busy event loop waits as our own calls do: it spins for a moment, and
//! packets from other hosts wake it directly, and not through the progress thread.
//!
//! The thread sleeps on the program's set and on the wire. It delivers what comes, which makes the
//! completion channels readable, and returns only what the set itself reports.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use ferroce_host::shield::Shield;
use ferroce_host::{SPIN, Sleeper, Spinner};
use ferroce_types::Errno;
use libc::{POLLIN, nfds_t, pollfd, sigset_t, timespec};

use super::stand_ins;
use crate::call::set_errno;

unsafe extern "C-unwind" {
    // Cancellation unwinds out of it.
    fn ppoll(
        all: *mut pollfd,
        count: nfds_t,
        most: *const timespec,
        mask: *const sigset_t,
    ) -> c_int;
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

/// Does what `wait` would with these milliseconds and this signal mask.
fn attend(
    set: c_int,
    milliseconds: c_int,
    mask: Option<&sigset_t>,
    wait: impl Fn(c_int, *const sigset_t) -> c_int,
) -> c_int {
    let look = |woken| (work(woken), wait(0, ptr::null()));
    let attempt = || Some(look(false).1).filter(|ready| *ready != 0);
    if let Some(ready) = attempt() {
        return ready;
    }
    let deadline = u64::try_from(milliseconds).ok().map(Duration::from_millis);
    let deadline = deadline.map(|time| Instant::now() + time);
    let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    without_signals(|before| {
        let mask = mask.unwrap_or(before);
        if let Some(ready) = SPINNER.with(|spinner| spinner.start(SPIN).until(attempt)) {
            return ready;
        }
        let mut woken = false;
        loop {
            let wire = match look(woken) {
                (Some(wire), 0) if left() != Some(Duration::ZERO) => wire,
                (_, 0) => {
                    let rounded_up = |left: Duration| left.as_micros().div_ceil(1000) as c_int;
                    return wait(left().map_or(-1, rounded_up), mask);
                }
                (_, ready) => return ready,
            };
            let most = left().map(|left| timespec {
                tv_sec: left.as_secs() as _,
                tv_nsec: left.subsec_nanos().into(),
            });
            let most = most.as_ref().map_or(ptr::null(), ptr::from_ref);
            let mut both = [set, wire].map(|fd| pollfd { fd, events: POLLIN, revents: 0 });
            // SAFETY: there are two entries, and the other arguments are valid or null.
            if unsafe { ppoll(both.as_mut_ptr(), 2, most, mask) } < 0 {
                return -1;
            }
            woken = both[1].revents != 0;
        }
    })
}

/// Gives `wait` the thread's mask for its sleeps. Signals come only then, so each still ends the call.
fn without_signals(wait: impl FnOnce(&sigset_t) -> c_int) -> c_int {
    // SAFETY: zeros are a valid set. `pthread_sigmask` leaves `errno` alone.
    unsafe {
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let answer = wait(&before);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        answer
    }
}

stand_ins! { real:
    plain [epoll_wait] (set: c_int, events: *mut c_void, most: c_int, milliseconds: c_int) -> c_int {
        if milliseconds == 0 || sleeper().is_none() {
            real(set, events, most, milliseconds)
        } else {
            epoll_pwait(set, events, most, milliseconds, ptr::null())
        }
    }

    plain [epoll_pwait] (set: c_int, events: *mut c_void, most: c_int, milliseconds: c_int, mask: *const sigset_t) -> c_int {
        if milliseconds == 0 || sleeper().is_none() {
            real(set, events, most, milliseconds, mask)
        } else {
            attend(set, milliseconds, mask.as_ref(), |milliseconds, mask| real(set, events, most, milliseconds, mask))
        }
    }
}
