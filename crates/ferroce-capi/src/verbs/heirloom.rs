//! Objects that a forked child can go on using, as a service does that daemonises.

use std::sync::Arc;

use ferroce_host::fork::{Birth, PerProcess};
use ferroce_types::Result;

/// An object with no state worth keeping, so that a child can make one like it in its own engine.
pub struct Heirloom<T> {
    original: Arc<T>,
    birth: Birth,
    replica: PerProcess<Arc<T>>,
}

impl<T> Heirloom<T> {
    pub fn new(original: Arc<T>) -> Self {
        Self { original, birth: Birth::now(), replica: PerProcess::new() }
    }

    /// This process's, if it has one yet.
    pub fn own(&self) -> Option<&Arc<T>> {
        if self.birth.is_inherited() { self.replica.get() } else { Some(&self.original) }
    }

    /// This process's, which `replicate` makes if need be. It must take no lock of the original.
    pub fn get(&self, replicate: impl FnOnce(&T) -> Result<Arc<T>>) -> Result<&Arc<T>> {
        self.own().map_or_else(|| self.replica.get_or_try_init(|| replicate(&self.original)), Ok)
    }
}
