//! Calls that may sleep. As with sockets, the thread can then be cancelled or interrupted.
//!
//! Call these from an `extern "C-unwind"` function, outside [`call`]'s, with nothing to drop.

use std::ffi::c_int;
use std::task::Poll;
use std::time::Duration;
use std::{io, ptr};

use ferroce_socket::raw::{self, Deadline, Sleeper, Step, Watch};
use ferroce_types::{Errno, Result};

use super::socket::{Direction, Socket};
use super::table::Named;
use crate::{call, waiting};

unsafe extern "C-unwind" {
    /// Cancellation unwinds out of it.
    fn ppoll(
        entries: *mut libc::pollfd,
        count: libc::nfds_t,
        timeout: *const libc::timespec,
        signals: *const libc::sigset_t,
    ) -> c_int;
}

enum Round<T> {
    Over(Option<T>),
    Sleep(*mut [libc::pollfd], Option<libc::timespec>),
}

/// Runs `attempt` on a socket, for as long as that and the `MSG_*` flags allow: then `EAGAIN`.
#[inline]
pub fn on_socket<T>(
    named: &mut Named,
    direction: Direction,
    flags: c_int,
    mut attempt: impl FnMut(&Socket, &mut Watch<'_>) -> Poll<Result<T>>,
) -> Result<T, Errno> {
    let mut deadline = None;
    let outcome = repeat(true, || {
        let socket = named.socket()?;
        let deadline =
            deadline.get_or_insert_with(|| Deadline::after(socket.patience(direction, flags)));
        round(deadline, |watch| attempt(&socket, watch))
    });
    outcome?.ok_or_else(|| fail_quietly(Errno::EAGAIN))
}

/// Runs `attempt` until it finishes or `timeout` passes. Any signal ends it, as with `poll`.
pub fn for_at_most<T>(
    timeout: Option<Duration>,
    mut attempt: impl FnMut(&mut Watch<'_>) -> Poll<Result<T>>,
) -> Result<Option<T>, Errno> {
    let mut deadline = Deadline::after(timeout);
    repeat(false, || round(&mut deadline, &mut attempt))
}

/// As [`for_at_most`], but if `goes_on`, no signal ends it.
pub fn despite_signals<T>(
    goes_on: bool,
    timeout: Duration,
    mut attempt: impl FnMut(&mut Watch<'_>) -> Poll<Result<T>>,
) -> Result<Option<T>, Errno> {
    let mut deadline = Deadline::after(Some(timeout));
    loop {
        match repeat(false, || round(&mut deadline, &mut attempt)) {
            Err(Errno::EINTR) if goes_on => {}
            outcome => return outcome,
        }
    }
}

/// Sets `errno` for an outcome that is not worth a line in the log.
pub fn fail_quietly(errno: Errno) -> Errno {
    call::set_errno(errno);
    errno
}

#[inline]
fn round<T>(
    deadline: &mut Deadline,
    attempt: impl FnMut(&mut Watch<'_>) -> Poll<Result<T>>,
) -> Result<Round<T>> {
    Ok(match raw::step(deadline, attempt)? {
        Step::Done(outcome) => Round::Over(Some(outcome?)),
        Step::TimedOut => Round::Over(None),
        Step::Sleep(sleeper) => Round::Sleep(sleeper.lend(), deadline.timespec()),
    })
}

#[inline]
fn repeat<T>(
    may_restart: bool,
    mut round: impl FnMut() -> Result<Round<T>>,
) -> Result<Option<T>, Errno> {
    loop {
        #[expect(clippy::redundant_closure, reason = "the log finds the function's name in it")]
        let (entries, timeout) = match call::run(|| round())? {
            Round::Over(outcome) => return Ok(outcome),
            Round::Sleep(entries, timeout) => (entries, timeout),
        };
        let limit = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        ferroce_host::shield::take_handled();
        // SAFETY: the entries are lent to this thread until the next line.
        let failed = unsafe { ppoll(entries.cast(), entries.len() as _, limit, ptr::null()) } < 0;
        let error = failed.then(io::Error::last_os_error).and_then(|error| error.raw_os_error());
        Sleeper::end_loan();
        if let Some(errno) = error.map(Errno)
            && !(errno == Errno::EINTR
                && may_restart
                && timeout.is_none()
                && waiting::handlers_restart())
        {
            return Err(fail_quietly(errno));
        }
    }
}
