//! The local peers that polls look at.

use std::sync::Arc;

use ferroce_engine::{BriefLock, Poller};

use crate::{LANES, Peer, System};

/// A list of peers, of which each polling thread has a copy, and the program's other threads one.
pub struct HotPeers<S: System>([Shard<S>; LANES + 1]);

#[repr(align(128))]
struct Shard<S: System>(BriefLock<Vec<Arc<Peer<S>>>>);

impl<S: System> Default for HotPeers<S> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Shard(BriefLock::default())))
    }
}

impl<S: System> HotPeers<S> {
    #[inline(always)]
    pub fn of(&self, poller: Poller) -> &BriefLock<Vec<Arc<Peer<S>>>> {
        &self.0[usize::from(poller.0).min(LANES)].0
    }

    /// Only the progress thread does this.
    pub fn set(&self, peers: &[Arc<Peer<S>>]) {
        for Shard(shard) in &self.0 {
            let copy = peers.to_vec();
            let _earlier = std::mem::replace(&mut *shard.lock(), copy);
        }
    }
}
