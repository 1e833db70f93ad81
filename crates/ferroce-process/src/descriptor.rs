//! Descriptors that are ferroce's own, in a process that is not.
//!
//! A child that held its parent's sockets would keep the parent's ports claimed and hide its death
//! from peers. So every descriptor is entered in a bitmap, which a fork handler closes in the child.
//! The C library also uses the bitmap to spare them when a program closes all that it did not open.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::OFlags;
use rustix::time::Timespec;

pub use crate::fork::generation as fork_generation;
use crate::fork::{self, Birth};
use crate::numbers::Numbers;

/// Ours start at the first of these that the limit allows. Programs count on getting the lowest
/// numbers, and `dup2` onto them.
const FIRST_NUMBERS: [RawFd; 2] = [384, 32];

static OURS: Numbers = Numbers::new();
/// Those of them that are [renewed](Descriptor::renew_in_children).
static RENEWED: Numbers = Numbers::new();
/// Spares the fork of a program that never uses RDMA any work.
static ANY_OPENED: AtomicBool = AtomicBool::new(false);
/// How many threads are inside `fork`.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// How many threads have a descriptor whose bit does not yet tell the truth.
static CHANGES: AtomicU32 = AtomicU32::new(0);

/// Whether `number` is open as a [`Descriptor`].
#[inline]
pub fn is_ours(number: RawFd) -> bool {
    usize::try_from(number).is_ok_and(|number| OURS.has(number)) && !fork::is_unannounced_child()
}

/// All numbers that [are ours](is_ours), in order.
pub fn ours() -> impl Iterator<Item = RawFd> {
    (!fork::is_unannounced_child()).then(|| OURS.numbers()).into_iter().flatten()
}

/// An owned descriptor that is closed in a forked child. There, using it gives `EBADF`.
#[derive(Debug)]
pub struct Descriptor {
    raw: RawFd,
    birth: Birth,
    is_renewed: AtomicBool,
}

impl Descriptor {
    /// Owns what `open` returns. No other thread's fork can come in between, so it must not block.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        ANY_OPENED.store(true, Relaxed);
        let _change = Change::begin();
        let raw = out_of_the_way(open()?).into_raw_fd();
        OURS.set(raw, true);
        Ok(Self { raw, birth: Birth::now(), is_renewed: false.into() })
    }

    /// Has each forked child find a semaphore eventfd of its own under the number.
    pub fn renew_in_children(&self) {
        let _change = Change::begin();
        RENEWED.set(self.raw, true);
        self.is_renewed.store(true, Relaxed);
    }

    /// Whether this is a forked child's copy, which is already closed.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
            && !(self.is_renewed.load(Relaxed) && RENEWED.has(self.raw as usize))
    }
}

/// A fork that came before this has a copy, so prefer [`Descriptor::open`].
impl From<OwnedFd> for Descriptor {
    fn from(file: OwnedFd) -> Self {
        let Ok(descriptor) = Self::open(|| Ok::<_, std::convert::Infallible>(file));
        descriptor
    }
}

fn out_of_the_way(low: OwnedFd) -> OwnedFd {
    let fits_select = |file: &OwnedFd| file.as_raw_fd() < libc::FD_SETSIZE as RawFd;
    let higher = FIRST_NUMBERS.into_iter().take_while(|first| low.as_raw_fd() < *first);
    let mut copies = higher.filter_map(|first| rustix::io::fcntl_dupfd_cloexec(&low, first).ok());
    let high = copies.find(fits_select);
    high.unwrap_or(low)
}

impl AsRawFd for Descriptor {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        // The child may have reused the number for a file of its own.
        if self.is_inherited() { RawFd::MAX } else { self.raw }
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is ours until we drop, or is one that Linux never hands out.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let _change = Change::begin();
            close(self.raw);
        }
    }
}

fn close(raw: RawFd) {
    OURS.set(raw, false);
    if RENEWED.has(raw as usize) {
        RENEWED.set(raw, false);
    }
    // SAFETY: it was ours, and nothing uses it after this.
    unsafe { rustix::io::close(raw) };
}

/// Keeps forks out while a descriptor is opened or closed.
struct Change;

impl Change {
    fn begin() -> Self {
        let mut patience = Patience::new();
        CHANGES.fetch_add(1, SeqCst);
        while FORKS.load(SeqCst) != 0 && patience.0 > 0 {
            CHANGES.fetch_sub(1, SeqCst);
            patience.wait_for_zero(&FORKS);
            CHANGES.fetch_add(1, SeqCst);
        }
        Self
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        CHANGES.fetch_sub(1, SeqCst);
    }
}

/// Naps that add up to more than any fork takes. They run out only where the wait would never end:
/// a signal handler forks in the middle of a change, or the fork needs a lock that our caller has.
struct Patience(u32);

impl Patience {
    const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000 };

    fn new() -> Self {
        Self(50_000)
    }

    fn wait_for_zero(&mut self, count: &AtomicU32) {
        while count.load(SeqCst) != 0 && self.0 > 0 {
            self.0 -= 1;
            // Unlike the C library's, this is no cancellation point.
            let _ = rustix::thread::nanosleep(&Self::NAP);
        }
    }
}

pub(crate) extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    Patience::new().wait_for_zero(&CHANGES);
}

pub(crate) extern "C" fn after_fork_in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

pub(crate) fn after_fork_in_child() {
    FORKS.store(0, Relaxed);
    CHANGES.store(0, Relaxed);
    if ANY_OPENED.load(Relaxed) {
        OURS.numbers().filter(|raw| !RENEWED.has(*raw as usize)).for_each(close);
        RENEWED.numbers().filter(|raw| renew(*raw).is_err()).for_each(close);
    }
}

fn renew(raw: RawFd) -> rustix::io::Result<()> {
    // SAFETY: it is ours, and open.
    let old = unsafe { BorrowedFd::borrow_raw(raw) };
    let mut flags = EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE;
    flags.set(EventfdFlags::NONBLOCK, rustix::fs::fcntl_getfl(old)?.contains(OFlags::NONBLOCK));
    replace(old, eventfd(0, flags)?.as_fd())
}

/// Makes one of our numbers stand for the same file as `with`.
pub fn replace(number: BorrowedFd<'_>, with: BorrowedFd<'_>) -> rustix::io::Result<()> {
    // SAFETY: the number stays open, and is never dropped here.
    let mut number = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number.as_raw_fd()) });
    rustix::io::dup3(with, &mut number, rustix::io::DupFlags::CLOEXEC)
}

#[cfg(test)]
mod tests {
    use rustix::io::{Errno, fcntl_getfd, read, write};

    use super::*;
    use crate::fork::tests::in_child;

    fn open() -> Descriptor {
        Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).unwrap()
    }

    #[test]
    fn a_child_closes_descriptors_and_spares_their_reused_numbers() {
        let (own, descriptor) = (eventfd(0, EventfdFlags::CLOEXEC).unwrap(), open());
        let raw = descriptor.as_raw_fd();
        assert!(is_ours(raw) && ours().any(|it| it == raw) && !is_ours(own.as_raw_fd()));
        // SAFETY: the calls are on the child's own descriptor table, and its own copy of the value.
        assert!(in_child(|| unsafe {
            let closed = libc::fcntl(raw, libc::F_GETFD) == -1;
            libc::dup2(own.as_raw_fd(), raw);
            let inert = fcntl_getfd(&descriptor) == Err(Errno::BADF);
            drop(std::ptr::read(&descriptor));
            closed && inert && libc::fcntl(raw, libc::F_GETFD) != -1
        }));
        assert!(fcntl_getfd(&descriptor).is_ok());
    }

    #[test]
    fn a_renewed_descriptor_is_another_file_in_a_child() {
        let descriptor = open();
        descriptor.renew_in_children();
        write(&descriptor, &1_u64.to_ne_bytes()).unwrap();
        assert!(in_child(|| read(&descriptor, &mut [0; 8]) == Err(Errno::AGAIN)));
        assert_eq!(read(&descriptor, &mut [0; 8]), Ok(8));
    }

    #[test]
    fn a_fork_waits_for_a_slow_change() {
        static FINISHED: AtomicBool = AtomicBool::new(false);
        let (sender, opened) = std::sync::mpsc::channel();
        let slow = std::thread::spawn(move || {
            Descriptor::open(|| {
                let file = eventfd(0, EventfdFlags::CLOEXEC);
                sender.send(()).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(300));
                FINISHED.store(true, SeqCst);
                file
            })
        });
        opened.recv().unwrap();
        assert!(in_child(|| FINISHED.load(SeqCst)));
        slow.join().unwrap().unwrap();
    }
}
