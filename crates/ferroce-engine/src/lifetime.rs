//! When an object may be destroyed, and how many there may be.

use std::sync::atomic::{AtomicU32, Ordering};

use ferroce_types::{Result, bail, ensure, error};

const DESTROYED: u32 = u32::MAX;

/// Counts the objects that depend on one.
#[derive(Debug, Default)]
pub(crate) struct Lifetime(AtomicU32);

impl Lifetime {
    pub(crate) fn retain(&self, what: &str) -> Result<Retained<'_>> {
        let add = |users| (users != DESTROYED).then(|| users + 1);
        let added = self.0.fetch_update(Ordering::AcqRel, Ordering::Acquire, add);
        added.map(|_| Retained(&self.0)).map_err(|_| error!(EINVAL, "the {what} was destroyed"))
    }

    pub(crate) fn release(&self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
    }

    /// How many objects depend on it, unless it is destroyed.
    pub(crate) fn users(&self) -> Option<u32> {
        Some(self.0.load(Ordering::Acquire)).filter(|users| *users != DESTROYED)
    }

    /// Marks the object destroyed. Returns false if it already was.
    pub(crate) fn end(&self, what: &str) -> Result<bool> {
        match self.0.compare_exchange(0, DESTROYED, Ordering::AcqRel, Ordering::Acquire) {
            Ok(_) => Ok(true),
            Err(DESTROYED) => Ok(false),
            Err(users) => bail!(EBUSY, "the {what} is still in use by {users} other objects"),
        }
    }
}

/// Counts the objects of one kind.
#[derive(Debug, Default)]
pub(crate) struct Quota(AtomicU32);

impl Quota {
    pub(crate) fn take(&self, most: u32, what: &str) -> Result<Retained<'_>> {
        let before = self.0.fetch_add(1, Ordering::Relaxed);
        let retained = Retained(&self.0);
        ensure!(before < most, ENOMEM, "all {most} {what} are in use");
        Ok(retained)
    }

    pub(crate) fn release(&self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A count that is undone if making the new object fails.
#[must_use]
pub(crate) struct Retained<'a>(&'a AtomicU32);

impl Retained<'_> {
    /// Keeps the count, for the new object's `destroy` to release.
    pub(crate) fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for Retained<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
    }
}
