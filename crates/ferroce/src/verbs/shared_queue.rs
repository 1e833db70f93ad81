//! Shared receive queues.

use std::sync::Arc;

use super::ledger::{Ledger, Owner};
use super::{PostError, ProtectionDomain, Sink};
use crate::Result;
use crate::backend::{Raw, on};
use crate::macros::debug_by;

/// Receives that any of several queue pairs may use (`ibv_srq`).
///
/// Each completes on the receive completion queue of the queue pair that used it.
#[derive(Clone)]
pub struct SharedReceiveQueue(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub raw: Raw!(SharedQueue),
    sges: u32,
    /// After `raw`, so that the buffers outlive the queue.
    pub posted: Posted,
}

pub(super) struct Posted {
    owner: Owner,
    pub domain: ProtectionDomain,
}

impl Posted {
    fn ledger(&self) -> &Ledger {
        &self.domain.context().0.shared_receives
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        self.ledger().release(self.owner, u64::MAX);
    }
}

impl ProtectionDomain {
    /// Makes a queue for at least `requests` receives, each of up to `sges` scatter entries.
    /// Events name it by `token`.
    pub fn create_shared_receive_queue(
        &self,
        requests: u32,
        sges: u32,
        token: usize,
    ) -> Result<SharedReceiveQueue> {
        let raw = on!(self.raw(), |it, wrap| wrap(it.create_shared_queue(requests, sges, token)?));
        let posted = Posted { owner: Owner::new(), domain: self.clone() };
        Ok(SharedReceiveQueue(Arc::new(Inner { raw, sges, posted })))
    }
}

impl SharedReceiveQueue {
    /// The domain that it was made in.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.posted.domain
    }

    /// Offers `sink` for one message, as [`QueuePair::post_receive`](super::QueuePair::post_receive)
    /// does.
    #[inline]
    pub fn post_receive<'a>(&self, id: u64, sink: impl Into<Sink<'a>>) -> Result<(), PostError> {
        let (Inner { raw, sges, posted }, sink) = (&*self.0, sink.into().0);
        if let Err(error) = sink.check(&posted.domain, *sges, 0) {
            return Err(PostError::new(error, sink.into_buffer()));
        }
        posted.ledger().post_receive(posted.owner, id, sink, |id, list| {
            // SAFETY: the ledger keeps the memory, or the maker of a raw sink answers for it.
            unsafe { on!(raw, |queue| queue.post_receive(id, list)) }
        })
    }

    /// Asks for one [`SrqLimitReached`](super::AsyncEventKind::SrqLimitReached) event when fewer
    /// than `limit` receives are left.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        Ok(on!(&self.0.raw, |queue| queue.set_limit(limit))?)
    }
}

debug_by!(SharedReceiveQueue: domain);
