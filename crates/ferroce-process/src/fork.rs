//! What becomes of ferroce's state in a forked child.
//!
//! A child has none of its parent's threads, and any lock may have been held when it was copied. So
//! it leaves its parent's state alone. An object notes its [`Birth`], and is inert where that is
//! inherited. State that the child needs again is a [`PerProcess`], which there starts empty.
//! Only descriptors need work at the fork itself.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32};

/// How many forks lie between this process and the one that loaded ferroce.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static PROCESS: AtomicI32 = AtomicI32::new(0);

/// The process that made something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Birth(u32);

impl Birth {
    /// The process that loaded ferroce.
    pub const FIRST: Self = Self(0);

    /// This process.
    #[inline]
    pub fn now() -> Self {
        Self(GENERATION.load(Relaxed))
    }

    /// Whether that was an ancestor of this process.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self != Self::now()
    }
}

/// The same as a [`Birth`], as a number.
#[inline]
pub fn generation() -> u32 {
    Birth::now().0
}

/// Whether this is a child that ran no fork handlers, as after `vfork`. It costs a system call.
pub fn is_unannounced_child() -> bool {
    let announced = PROCESS.load(Relaxed);
    announced != 0 && announced != rustix::process::getpid().as_raw_pid()
}

/// A value that each process makes for itself, without a lock. A child never drops its parent's.
pub struct PerProcess<T>(AtomicPtr<(Birth, T)>, PhantomData<std::sync::OnceLock<T>>);

impl<T> PerProcess<T> {
    /// One that is empty.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// This process's, if it has made one.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: an entry is freed only with `self`.
        let entry = unsafe { self.0.load(Acquire).as_ref() };
        entry.filter(|(birth, _)| !birth.is_inherited()).map(|(_, value)| value)
    }

    /// This process's, or else that of the nearest ancestor, whose locks may be held for ever.
    pub fn latest(&self) -> Option<&T> {
        // SAFETY: as in `get`.
        unsafe { self.0.load(Acquire).as_ref() }.map(|(_, value)| value)
    }

    /// This process's, made now if need be. If threads race, all but one value are dropped.
    #[inline]
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let Ok(value) = self.get_or_try_init(|| Ok::<_, Infallible>(make()));
        value
    }

    /// As [`get_or_init`](Self::get_or_init), for a value whose making can fail.
    #[inline]
    pub fn get_or_try_init<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let known = self.0.load(Acquire);
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let new = Box::into_raw(Box::new((Birth::now(), make()?)));
        let current = self.0.compare_exchange(known, new, AcqRel, Acquire).map_or_else(
            |winner| {
                // SAFETY: it came from a box just above, and was not published.
                drop(unsafe { Box::from_raw(new) });
                winner
            },
            |_| new,
        );
        // SAFETY: as in `get`.
        Ok(unsafe { &(*current).1 })
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> From<T> for PerProcess<T> {
    fn from(value: T) -> Self {
        Self(AtomicPtr::new(Box::into_raw(Box::new((Birth::now(), value)))), PhantomData)
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: it came from a box, and nothing borrows it any more.
            drop(unsafe { Box::from_raw(*self.0.get_mut()) });
        }
    }
}

/// Notes which process this is.
pub(crate) fn announce() {
    PROCESS.store(rustix::process::getpid().as_raw_pid(), Relaxed);
}

pub(crate) fn enter_child() {
    GENERATION.fetch_add(1, Relaxed);
    announce();
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::Mutex;

    use rustix::process::{Pid, WaitOptions, waitpid};

    use super::*;

    /// What `check` says in a forked child.
    pub(crate) fn in_child(check: impl FnOnce() -> bool) -> bool {
        // SAFETY: the child only runs the check, and ends without running exit handlers.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(i32::from(!check()));
            }
            child
        };
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        status.exit_status() == Some(0)
    }

    #[test]
    fn a_child_makes_its_own_value_while_its_parents_is_locked() {
        static COUNT: PerProcess<Mutex<u32>> = PerProcess::new();
        let (birth, held) = (Birth::now(), COUNT.get_or_init(|| 1.into()).lock().unwrap());
        assert!(in_child(|| {
            birth.is_inherited()
                && !is_unannounced_child()
                && COUNT.get().is_none()
                && COUNT.latest().is_some()
                && *COUNT.get_or_init(|| 2.into()).lock().unwrap() == 2
        }));
        assert!(*held == 1 && !birth.is_inherited());
    }
}
