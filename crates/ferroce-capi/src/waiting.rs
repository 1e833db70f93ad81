//! Waits that behave as `read` on one of the kernel's event descriptors does: the thread can be
//! cancelled, and a signal ends the wait unless its handler asks for a restart.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{io, mem, ptr};

use ferroce_engine::{EventQueue, Signal};
use ferroce_host::Host;
use ferroce_types::{Errno, Result, ensure};

use crate::call;

unsafe extern "C-unwind" {
    // Cancellation unwinds out of these. Unlike `poll`, the kernel restarts them after a handler
    // that has `SA_RESTART`.
    fn read(descriptor: c_int, count: &mut u64, size: usize) -> isize;
    fn sem_wait(semaphore: *mut libc::sem_t) -> c_int;
}

thread_local! {
    static HAS_TOKEN: Cell<bool> = const { Cell::new(false) };
}

/// Whether the sleep before this attempt took a token, of which the queue must be told.
pub fn took_token() -> bool {
    HAS_TOKEN.take()
}

/// Runs `attempt` until it gives something, sleeping on the descriptor that it gives otherwise.
///
/// Call it from an `extern "C-unwind"` function, outside [`call`]'s functions, with nothing to drop.
pub fn until<T>(attempt: impl FnOnce() -> Result<Attempt<T>> + Copy) -> Result<T, Errno> {
    loop {
        let failed = match call::run(attempt)? {
            Attempt::Done(value) => return Ok(value),
            // SAFETY: the count has that size.
            Attempt::SleepOn(descriptor) => unsafe { read(descriptor, &mut 0, 8) < 0 },
            // SAFETY: the semaphore is set up before it is used.
            Attempt::SleepForEver => unsafe {
                let mut never = mem::zeroed();
                libc::sem_init(&mut never, 0, 0);
                sem_wait(&mut never) < 0
            },
        };
        if failed {
            return Err(io::Error::last_os_error().raw_os_error().map_or(Errno::EIO, Errno));
        }
        HAS_TOKEN.set(true);
    }
}

/// What came of looking for an event.
pub enum Attempt<T> {
    Done(T),
    /// A blocking eventfd, which the sleeper reads.
    SleepOn(c_int),
    SleepForEver,
}

impl<T> Attempt<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Attempt<U> {
        match self {
            Self::Done(value) => Attempt::Done(convert(value)),
            Self::SleepOn(descriptor) => Attempt::SleepOn(descriptor),
            Self::SleepForEver => Attempt::SleepForEver,
        }
    }
}

/// The queue's next event, if it has one or gets one within a short spin.
pub fn look<T>(queue: &EventQueue<Host, T>) -> Result<Attempt<T>> {
    queue.engine().check_process()?;
    if took_token() {
        queue.took_token();
    }
    if let Some(event) = queue.try_pop() {
        return Ok(Attempt::Done(event));
    }
    let blocking = queue.signal().is_blocking();
    if let Some(event) = queue.pop_timeout(Some(Duration::from_nanos(blocking.into())))? {
        return Ok(Attempt::Done(event));
    }
    ensure!(blocking, EAGAIN, "no event is waiting");
    Ok(Attempt::SleepOn(queue.signal().as_fd().as_raw_fd()))
}

/// Whether every signal that can have interrupted this thread has `SA_RESTART`. `poll` does not say
/// which one did, but the relay in front of handlers does, where there is one.
pub fn handlers_restart() -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    const FAULTS: [c_int; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];
    let handled = ferroce_host::shield::take_handled();
    let may_have = |signal: &c_int| match handled {
        0 => !FAULTS.contains(signal),
        _ => handled >> (signal - 1) & 1 == 1,
    };
    // SAFETY: the calls only read the thread's settings into plain structs.
    unsafe {
        let (mut blocked, mut action): (libc::sigset_t, libc::sigaction) = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut blocked);
        (1..=libc::SIGRTMAX()).filter(may_have).all(|signal| {
            libc::sigismember(&blocked, signal) == 1
                || libc::sigaction(signal, ptr::null(), &mut action) != 0
                || action.sa_flags & libc::SA_RESTART != 0
                || (action.sa_sigaction <= libc::SIG_IGN
                    && action.sa_flags & libc::SA_RESETHAND == 0)
        })
    }
}
