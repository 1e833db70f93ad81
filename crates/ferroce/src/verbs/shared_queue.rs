//! Shared receive queues, and the XRC domains that they may be in.

use std::sync::Arc;

use super::ledger::{Ledger, Owner};
use super::{CompletionQueue, Context, PostError, ProtectionDomain, Sink};
use crate::Result;
use crate::backend::{Raw, on};
use crate::error::require;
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
    xrc: Option<(XrcDomain, Arc<super::completion_queue::Inner>)>,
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
        self.new_shared_queue((requests, sges), None, token)
    }

    /// Makes such a queue for the XRC targets of `domain`. Its receives complete on `completions`.
    pub fn create_xrc_queue(
        &self,
        domain: &XrcDomain,
        completions: &CompletionQueue,
        requests: u32,
        sges: u32,
        token: usize,
    ) -> Result<SharedReceiveQueue> {
        let contexts = [domain.context(), completions.channel().context()];
        require!(contexts == [self.context(); 2], "an object is of another context");
        self.new_shared_queue((requests, sges), Some((domain, completions)), token)
    }

    fn new_shared_queue(
        &self,
        sizes: (u32, u32),
        xrc: Option<(&XrcDomain, &CompletionQueue)>,
        token: usize,
    ) -> Result<SharedReceiveQueue> {
        let raw = on!(self.raw(), |it, wrap, peel| {
            let xrc = match xrc {
                Some((domain, queue)) => Some((peel(&domain.0.0)?, peel(&queue.inner.raw)?)),
                None => None,
            };
            wrap(it.create_shared_queue(sizes, xrc, token)?)
        });
        let posted = Posted { owner: Owner::new(), domain: self.clone() };
        let xrc = xrc.map(|(domain, queue)| (domain.clone(), queue.inner.clone()));
        Ok(SharedReceiveQueue(Arc::new(Inner { raw, sges: sizes.1, posted, xrc })))
    }
}

impl SharedReceiveQueue {
    /// The domain that it was made in.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.posted.domain
    }

    /// The number by which a peer's [requests](super::SendRequest::to_shared_queue) name an XRC queue.
    pub fn number(&self) -> Result<u32> {
        require!(self.0.xrc.is_some(), "only an XRC queue has a number");
        Ok(on!(&self.0.raw, |queue| queue.number())?)
    }

    /// Offers `sink` for one message, as [`QueuePair::post_receive`](super::QueuePair::post_receive)
    /// does.
    #[inline]
    pub fn post_receive<'a>(&self, id: u64, sink: impl Into<Sink<'a>>) -> Result<(), PostError> {
        let (Inner { raw, sges, posted, .. }, sink) = (&*self.0, sink.into().0);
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

/// A set of XRC targets, and of the shared receive queues that they deliver to (`ibv_xrcd`).
#[derive(Clone)]
pub struct XrcDomain(pub(super) Arc<(Raw!(XrcDomain), Context)>);

impl Context {
    /// Makes an XRC domain for this process.
    pub fn create_xrc_domain(&self) -> Result<XrcDomain> {
        let raw = on!(&self.0.raw, |context, wrap| wrap(context.create_xrc_domain()?));
        Ok(XrcDomain(Arc::new((raw, self.clone()))))
    }
}

impl XrcDomain {
    /// The context that it was made on.
    pub fn context(&self) -> &Context {
        &self.0.1
    }
}

debug_by!(XrcDomain: context);
