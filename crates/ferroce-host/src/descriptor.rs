//! Descriptors that a forked child does not keep.
//!
//! A child that held its parent's sockets would keep the parent's ports claimed and hide its death
//! from peers. So every descriptor is entered in a bitmap, which a fork handler closes in the child.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
use std::time::Duration;

static GENERATION: AtomicU32 = AtomicU32::new(0);
static REGISTERED: Chunk = Chunk::new();
/// How many threads are inside `fork`.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// How many threads have a descriptor whose bit does not yet tell the truth.
static CHANGES: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between this process and the one that made the first [`Descriptor`].
#[inline]
pub fn fork_generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// An owned descriptor that is closed in a forked child. There, using it gives `EBADF`.
#[derive(Debug)]
pub struct Descriptor {
    raw: RawFd,
    generation: u32,
}

impl Descriptor {
    /// Owns what `open` returns. Unlike with `from`, another thread's fork cannot come in between.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        install_handlers();
        let _change = Change::begin();
        open().map(Self::from)
    }

    /// Whether this is a forked child's copy, which is already closed.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation != fork_generation()
    }
}

impl From<OwnedFd> for Descriptor {
    fn from(owned: OwnedFd) -> Self {
        install_handlers();
        let raw = owned.into_raw_fd();
        let (word, bit) = REGISTERED.locate(raw as usize);
        word.fetch_or(bit, SeqCst);
        Self { raw, generation: fork_generation() }
    }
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
        if self.is_inherited() {
            return;
        }
        let _change = Change::begin();
        let (word, bit) = REGISTERED.locate(self.raw as usize);
        word.fetch_and(!bit, SeqCst);
        // SAFETY: we own the descriptor, and nothing uses it after this.
        unsafe { rustix::io::close(self.raw) };
    }
}

/// One bit per descriptor number, in a list that only grows.
struct Chunk {
    words: [AtomicU64; Self::BITS / 64],
    next: AtomicPtr<Chunk>,
}

impl Chunk {
    const BITS: usize = 16384;

    const fn new() -> Self {
        Self { words: [const { AtomicU64::new(0) }; _], next: AtomicPtr::new(ptr::null_mut()) }
    }

    fn next(&self) -> Option<&'static Self> {
        // SAFETY: the pointer is null, or comes from a box that is never freed.
        unsafe { self.next.load(Acquire).as_ref() }
    }

    fn locate(&'static self, mut number: usize) -> (&'static AtomicU64, u64) {
        let mut chunk = self;
        while number >= Self::BITS {
            match chunk.next() {
                Some(next) => (chunk, number) = (next, number - Self::BITS),
                None => chunk.grow(),
            }
        }
        (&chunk.words[number / 64], 1 << (number % 64))
    }

    fn grow(&self) {
        let fresh = Box::into_raw(Box::new(Self::new()));
        if self.next.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: it came from a box just above, and was not published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

/// Keeps forks out while a descriptor is opened or closed.
struct Change;

impl Change {
    fn begin() -> Self {
        CHANGES.fetch_add(1, SeqCst);
        if FORKS.load(SeqCst) != 0 {
            CHANGES.fetch_sub(1, SeqCst);
            wait_for_zero(&FORKS);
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

/// Gives up after a while: the program's own fork handlers may wait for a lock that our caller
/// holds, and a descriptor left in a child is better than a deadlock.
fn wait_for_zero(count: &AtomicU32) {
    for _ in 0..1000 {
        if count.load(SeqCst) == 0 {
            return;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
}

fn install_handlers() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if INSTALLED.load(Relaxed) || INSTALLED.swap(true, Relaxed) {
        return;
    }
    // SAFETY: the handlers use only atomics and async-signal-safe calls.
    if unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) } != 0 {
        tracing::warn!("no memory for fork handlers: a child will keep this process's ports");
        INSTALLED.store(false, Relaxed);
    }
}

extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    wait_for_zero(&CHANGES);
}

extern "C" fn in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    FORKS.store(0, Relaxed);
    CHANGES.store(0, Relaxed);
    let chunks = std::iter::successors(Some(&REGISTERED), |chunk| chunk.next());
    for (index, word) in chunks.flat_map(|chunk| &chunk.words).enumerate() {
        let mut bits = word.swap(0, Relaxed);
        while bits != 0 {
            // SAFETY: its owner is now of an older generation, so never uses or closes it.
            unsafe { libc::close((index * 64) as RawFd + bits.trailing_zeros() as RawFd) };
            bits &= bits - 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{EventfdFlags, eventfd};
    use rustix::io::{Errno, fcntl_getfd};
    use rustix::process::{Pid, WaitOptions, waitpid};

    use super::*;

    #[test]
    fn a_child_closes_descriptors_and_spares_their_reused_numbers() {
        let own = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let descriptor = Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC)).unwrap();
        let (raw, generation) = (descriptor.as_raw_fd(), fork_generation());
        // SAFETY: the child makes only async-signal-safe calls, on its own descriptor table.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                let closed = libc::fcntl(raw, libc::F_GETFD) == -1;
                libc::dup2(own.as_raw_fd(), raw);
                let inert = fcntl_getfd(&descriptor) == Err(Errno::BADF);
                drop(descriptor);
                let spared = libc::fcntl(raw, libc::F_GETFD) != -1;
                libc::_exit(i32::from(
                    !(closed && inert && spared && fork_generation() > generation),
                ));
            }
            child
        };
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        assert!(fcntl_getfd(&descriptor).is_ok());
    }

    #[test]
    fn the_bitmap_grows_for_high_numbers() {
        static BITMAP: Chunk = Chunk::new();
        let (word, bit) = BITMAP.locate(2 * Chunk::BITS + 65);
        assert!(ptr::eq(word, &BITMAP.next().unwrap().next().unwrap().words[1]));
        assert_eq!(bit, 2);
    }
}
