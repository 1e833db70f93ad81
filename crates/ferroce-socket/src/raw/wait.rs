//! Waiting for sockets.
//!
//! A waiter sleeps on the completion channels itself. Another thread may take the completion that
//! it waits for, so it also leaves a waker, and whoever changes a socket wakes all of its waiters.

use std::cell::Cell;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use ferroce::verbs::CompletionQueue;
use ferroce_host::descriptor::Descriptor;
use ferroce_host::{SPIN, Spinner};
use rustix::event::EventfdFlags;

use super::{Error, Result, failure, lock};

bitflags::bitflags! {
    /// What a socket is ready for, as `poll` says it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Readiness: i16 {
        /// Reading or accepting would not block.
        const READ = libc::POLLIN | libc::POLLRDNORM;
        /// Writing would not block.
        const WRITE = libc::POLLOUT | libc::POLLWRNORM;
        /// The peer has written its last byte.
        const FINISHED = libc::POLLRDHUP;
        /// The connection has ended, and all of it has been read.
        const HUNG_UP = libc::POLLHUP;
        /// The connection has failed.
        const FAILED = libc::POLLERR;
    }
}

impl Readiness {
    /// The part that is reported to someone with this `interest`.
    pub fn reported(self, interest: Self) -> Self {
        self & (interest | Self::HUNG_UP | Self::FAILED)
    }
}

/// How the caller will wait if a call cannot finish. By default, it will not.
#[derive(Default)]
pub struct Watch<'a> {
    waker: Option<&'a Waker>,
    descriptors: Option<&'a mut Vec<libc::pollfd>>,
}

impl<'a> Watch<'a> {
    /// For a task, which has its own way to watch the socket's completion channel.
    pub fn task(waker: &'a Waker) -> Self {
        Self { waker: Some(waker), descriptors: None }
    }

    /// Whether the caller is about to sleep.
    pub fn will_sleep(&self) -> bool {
        self.waker.is_some()
    }

    /// Ends the sleep at the next change that `waiters` are told of.
    pub fn join(&self, waiters: &Waiters) {
        let Some(waker) = self.waker else { return };
        let mut wakers = lock(&waiters.wakers);
        if !wakers.iter().any(|other| other.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        waiters.any.store(true, SeqCst);
    }

    /// Ends the sleep when a descriptor has the events that `entry` asks for.
    pub fn add(&mut self, entry: libc::pollfd) {
        if let Some(descriptors) = &mut self.descriptors {
            descriptors.push(entry);
        }
    }

    pub(super) fn add_readable(&mut self, descriptor: BorrowedFd<'_>) {
        self.add(readable(descriptor.as_raw_fd()));
    }
}

/// Those who wait for one socket.
#[derive(Default)]
pub struct Waiters {
    any: AtomicBool,
    wakers: Mutex<Vec<Waker>>,
}

impl Waiters {
    /// Has them all look again.
    #[inline]
    pub fn wake_all(&self) {
        if self.any.load(SeqCst) {
            self.any.store(false, SeqCst);
            let wakers = mem::take(&mut *lock(&self.wakers));
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}

/// When a wait gives up. The clock is first read when there is something to wait for.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    timeout: Option<Duration>,
    start: Option<Instant>,
}

impl Deadline {
    /// After `timeout`, or never.
    pub fn after(timeout: Option<Duration>) -> Self {
        Self { timeout, start: None }
    }

    /// The time that is left, if it is limited.
    pub fn remaining(&mut self) -> Option<Duration> {
        let timeout = self.timeout?;
        if timeout.is_zero() {
            return self.timeout;
        }
        Some(timeout.saturating_sub(self.start.get_or_insert_with(Instant::now).elapsed()))
    }

    /// The same, for `ppoll`.
    pub fn timespec(&mut self) -> Option<libc::timespec> {
        let left = self.remaining()?;
        let tv_sec = left.as_secs().min(i32::MAX as u64) as _;
        Some(libc::timespec { tv_sec, tv_nsec: left.subsec_nanos() as _ })
    }
}

/// How far a call got without sleeping.
pub enum Step<T> {
    /// It has finished.
    Done(T),
    /// Its deadline has passed.
    TimedOut,
    /// It is to be tried again after this sleep.
    Sleep(Sleeper),
}

/// Tries `attempt`, keeps trying for a moment, and then prepares to sleep.
#[inline]
pub fn step<T>(
    deadline: &mut Deadline,
    mut attempt: impl FnMut(&mut Watch<'_>) -> Poll<T>,
) -> Result<Step<T>> {
    let mut look = || match attempt(&mut Watch::default()) {
        Poll::Ready(value) => Some(Step::Done(value)),
        Poll::Pending => (deadline.remaining() == Some(Duration::ZERO)).then_some(Step::TimedOut),
    };
    if let Some(step) = look().or_else(|| SPINNER.with(|spinner| spinner.start(SPIN).until(look))) {
        return Ok(step);
    }
    let mut sleeper = Sleeper::take()?;
    sleeper.bell.is_heeded.store(true, SeqCst);
    let Sleeper { waker, descriptors, .. } = &mut sleeper;
    Ok(match attempt(&mut Watch { waker: Some(waker), descriptors: Some(descriptors) }) {
        Poll::Ready(value) => {
            sleeper.rise();
            Step::Done(value)
        }
        Poll::Pending => Step::Sleep(sleeper),
    })
}

/// Runs `attempt` until it finishes, or `timeout` passes while waiting for `awaited`.
pub fn block_on<T>(
    timeout: Option<Duration>,
    awaited: &str,
    mut attempt: impl FnMut(&mut Watch<'_>) -> Poll<Result<T>>,
) -> Result<T> {
    let mut deadline = Deadline::after(timeout);
    loop {
        match step(&mut deadline, &mut attempt)? {
            Step::Done(outcome) => return outcome,
            Step::TimedOut => return Err(failure!(ETIMEDOUT, "timed out waiting for {awaited}")),
            Step::Sleep(sleeper) => sleeper.sleep(deadline.timespec())?,
        }
    }
}

/// What a thread sleeps on. The thread keeps it between sleeps.
pub struct Sleeper {
    bell: Arc<Bell>,
    waker: Waker,
    /// The first is the bell's.
    descriptors: Vec<libc::pollfd>,
}

struct Bell {
    descriptor: Descriptor,
    /// Spares the system call for a thread that has woken already.
    is_heeded: AtomicBool,
}

thread_local! {
    static SPINNER: Spinner = const { Spinner::new() };
    static SLEEPER: Cell<Option<Sleeper>> = const { Cell::new(None) };
}

impl Sleeper {
    /// Leaves it with the thread, for a sleep that may be cancelled and so can own nothing.
    ///
    /// The entries are valid until the thread's next call of [`step`] or [`Self::end_loan`].
    pub fn lend(mut self) -> *mut [libc::pollfd] {
        let entries = ptr::from_mut(self.descriptors.as_mut_slice());
        let mut sleeper = Some(self);
        let _ = SLEEPER.try_with(|kept| kept.set(sleeper.take()));
        // A thread that is ending has no place for it.
        mem::forget(sleeper);
        entries
    }

    /// Says that the thread has woken.
    pub fn end_loan() {
        if let Some(sleeper) = Self::kept() {
            sleeper.rise();
        }
    }

    fn kept() -> Option<Self> {
        let sleeper = SLEEPER.try_with(Cell::take).ok()?;
        sleeper.filter(|sleeper| !sleeper.bell.descriptor.is_inherited())
    }

    fn take() -> Result<Self> {
        if let Some(mut sleeper) = Self::kept() {
            sleeper.descriptors.truncate(1);
            return Ok(sleeper);
        }
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let descriptor = Descriptor::open(|| rustix::event::eventfd(0, flags))
            .map_err(|error| Error::system("making a descriptor to sleep on", error))?;
        let descriptors = vec![readable(descriptor.as_raw_fd())];
        let bell = Arc::new(Bell { descriptor, is_heeded: false.into() });
        Ok(Self { waker: bell.clone().into(), bell, descriptors })
    }

    fn sleep(mut self, timeout: Option<libc::timespec>) -> Result<()> {
        let (entries, count) = (self.descriptors.as_mut_ptr(), self.descriptors.len() as _);
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the entries and the timeout outlive the call.
        let failed = unsafe { libc::ppoll(entries, count, timeout, ptr::null()) } < 0;
        let error = failed.then(io::Error::last_os_error);
        self.rise();
        let error = error.filter(|error| error.kind() != io::ErrorKind::Interrupted);
        error.map_or(Ok(()), |error| Err(Error::system("waiting for a socket", error)))
    }

    fn rise(mut self) {
        self.bell.is_heeded.store(false, SeqCst);
        if mem::take(&mut self.descriptors[0].revents) != 0 {
            let _ = rustix::io::read(&self.bell.descriptor, &mut [0; 8]);
        }
        let _ = SLEEPER.try_with(|kept| kept.set(Some(self)));
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        if self.is_heeded.swap(false, SeqCst) {
            // The counter cannot fill up, since every sleep that sees it empties it.
            let _ = rustix::io::write(&self.descriptor, &1_u64.to_ne_bytes());
        }
    }
}

fn readable(fd: i32) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// Empties a queue's channel, and has it fire at the next completion.
pub(super) fn rearm(queue: &CompletionQueue) -> Result<()> {
    while queue.channel().poll()?.is_some() {}
    Ok(queue.arm()?)
}
