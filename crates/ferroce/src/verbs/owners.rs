//! Keeps the program's destructors from running under a connection's locks.
//!
//! A request may have the last hold on memory that the program owns. Dropping that owner can use the
//! connection: it may be a received message, which then gives its credit.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};

use ferroce_engine::{BriefGuard, BriefLock};

/// Set in [`HOLDS`] while [`WAITING`] has any.
const HAS_WAITING: u32 = 1 << 31;

thread_local! {
    /// How many of these locks the thread holds.
    static HOLDS: Cell<u32> = const { Cell::new(0) };
    static WAITING: RefCell<Vec<Box<dyn Any + Send>>> = const { RefCell::new(Vec::new()) };
}

/// Drops `owner`, once the thread holds no [`RequestLock`].
pub(super) fn release(owner: Box<dyn Any + Send>) {
    if HOLDS.get() != 0 && WAITING.try_with(|waiting| waiting.borrow_mut().push(owner)).is_ok() {
        HOLDS.set(HOLDS.get() | HAS_WAITING);
    }
}

/// A lock under which requests end.
#[derive(Default)]
pub(crate) struct RequestLock<T>(BriefLock<T>);

/// Its fields are dropped in this order.
pub(crate) struct RequestGuard<'a, T>(BriefGuard<'a, T>, Hold);

struct Hold;

impl<T> RequestLock<T> {
    pub fn new(value: T) -> Self {
        Self(BriefLock::new(value))
    }

    #[inline(always)]
    pub fn lock(&self) -> RequestGuard<'_, T> {
        HOLDS.set(HOLDS.get() + 1);
        RequestGuard(self.0.lock(), Hold)
    }
}

impl Drop for Hold {
    #[inline(always)]
    fn drop(&mut self) {
        HOLDS.set(HOLDS.get() - 1);
        if HOLDS.get() == HAS_WAITING {
            drop_waiting();
        }
    }
}

#[cold]
fn drop_waiting() {
    HOLDS.set(0);
    drop(WAITING.try_with(RefCell::take));
}

impl<T> Deref for RequestGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for RequestGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
