//! Shared receive queues.

use std::sync::{Arc, Mutex};

use ferroce_check::Object;
use ferroce_transport::{Receive, ReceiveQueue};
use ferroce_types::{AsyncEventKind, Result, Sge, ensure, limits};

use crate::lifetime::Lifetime;
use crate::{CompletionQueue, EventSource, Platform, ProtectionDomain, XrcDomain, lock};

const WHAT: &str = "shared receive queue";

/// The sizes of a shared receive queue (`ibv_srq_attr`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SharedQueueAttributes {
    /// The most receives that may wait.
    pub requests: u32,
    /// The most scatter entries in one.
    pub sges: u32,
    /// Falling below this many raises one event; 0 for none. Ignored at creation.
    pub limit: u32,
}

/// Receives that many queue pairs draw from.
pub struct SharedQueue<P: Platform> {
    domain: Arc<ProtectionDomain<P>>,
    number: u32,
    is_checked: bool,
    pub(crate) xrc: Option<Xrc<P>>,
    /// The receives, and the limit.
    state: Mutex<(ReceiveQueue, u32)>,
    source: Arc<EventSource>,
    pub(crate) lifetime: Lifetime,
}

pub(crate) struct Xrc<P: Platform> {
    domain: Arc<XrcDomain<P>>,
    pub(crate) completions: Arc<CompletionQueue<P>>,
}

impl<P: Platform> ProtectionDomain<P> {
    /// Makes a shared receive queue.
    pub fn create_shared_queue(
        self: &Arc<Self>,
        attributes: &SharedQueueAttributes,
    ) -> Result<Arc<SharedQueue<P>>> {
        self.new_shared_queue(attributes, None)
    }

    /// Makes a shared receive queue that the XRC targets of `domain` deliver to.
    pub fn create_xrc_queue(
        self: &Arc<Self>,
        attributes: &SharedQueueAttributes,
        domain: &Arc<XrcDomain<P>>,
        completions: &Arc<CompletionQueue<P>>,
    ) -> Result<Arc<SharedQueue<P>>> {
        let retained = [domain.retain()?, completions.lifetime.retain("completion queue")?];
        let xrc = Xrc { domain: Arc::clone(domain), completions: Arc::clone(completions) };
        let queue = self.new_shared_queue(attributes, Some(xrc))?;
        domain.insert_queue(&queue);
        retained.into_iter().for_each(|retained| retained.keep());
        Ok(queue)
    }

    fn new_shared_queue(
        self: &Arc<Self>,
        attributes: &SharedQueueAttributes,
        xrc: Option<Xrc<P>>,
    ) -> Result<Arc<SharedQueue<P>>> {
        let retained = self.retain()?;
        let (sges, most) = (attributes.sges, limits::SGES);
        ensure!(sges <= most, EINVAL, "{sges} scatter entries, where {most} are allowed");
        self.engine().admit(|limits| limits.shared_queue(sges))?;
        let queue =
            ReceiveQueue::new(self.handle(), self.rounded(attributes.requests)?, sges.max(1));
        let quota = &self.context().shared_queues;
        quota.take(limits::SHARED_RECEIVE_QUEUES, "shared receive queues")?.keep();
        retained.keep();
        let queue = self.context().list(SharedQueue {
            is_checked: self.engine().is_checked(),
            domain: Arc::clone(self),
            number: self.engine().new_handle() & 0xff_ffff,
            xrc,
            state: Mutex::new((queue, 0)),
            source: Arc::default(),
            lifetime: Lifetime::default(),
        });
        self.engine()
            .check(|checker| checker.add_shared_queue(Object::of(&*queue), self.lineage()));
        Ok(queue)
    }

    fn rounded(&self, requests: u32) -> Result<u32> {
        let most = limits::WORK_REQUESTS;
        ensure!(
            (1..=most).contains(&requests),
            EINVAL,
            "{requests} requests, where 1 to {most} are allowed"
        );
        Ok(self.engine().grant(requests, most))
    }
}

impl<P: Platform> SharedQueue<P> {
    /// The protection domain that it is in.
    pub fn domain(&self) -> &Arc<ProtectionDomain<P>> {
        &self.domain
    }

    /// The number by which XRC requests name it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// What its asynchronous events name.
    pub fn source(&self) -> &Arc<EventSource> {
        &self.source
    }

    /// Adds a receive.
    #[inline]
    pub fn post(&self, id: u64, sges: &[Sge]) -> Result<()> {
        self.domain.engine().check_process()?;
        let mut state = lock(&self.state);
        let verdict = state.0.post(id, sges);
        if self.is_checked {
            self.domain.engine().check(|it| it.post_shared(Object::of(self), id, sges, &verdict));
        }
        verdict
    }

    /// Its sizes and limit.
    pub fn query(&self) -> Result<SharedQueueAttributes> {
        self.domain.engine().check_process()?;
        let state = lock(&self.state);
        let (requests, sges) = state.0.limits();
        Ok(SharedQueueAttributes { requests, sges, limit: state.1 })
    }

    /// Changes its size, its limit, or both.
    pub fn modify(&self, requests: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.domain.context().check_usable()?;
        let mut state = lock(&self.state);
        let requests = requests.map_or(Ok(state.0.limits().0), |it| self.domain.rounded(it))?;
        let limit = limit.unwrap_or(state.1);
        ensure!(limit <= requests, EINVAL, "a limit of {limit} on a queue of {requests} requests");
        state.0.resize(requests)?;
        state.1 = limit;
        Ok(())
    }

    /// Destroys it, unless a queue pair uses it. Waits until its events are acknowledged.
    pub fn destroy(&self) -> Result<()> {
        let engine = self.domain.engine();
        if engine.platform().is_inherited() || !engine.ended(self, self.lifetime.end(WHAT))? {
            return Ok(());
        }
        if let Some(Xrc { domain, completions }) = &self.xrc {
            domain.remove_queue(self.number);
            engine.all_queue_pairs().iter().for_each(|qp| qp.forget_shared_queue(self.number));
            completions.lifetime.release();
        }
        self.domain.context().settle_events(Object::of(self), &self.source, WHAT);
        self.domain.context().shared_queues.release();
        self.domain.lifetime.release();
        Ok(())
    }

    #[inline]
    pub(crate) fn take(&self, into: &mut Receive) -> bool {
        let mut state = lock(&self.state);
        let taken = state.0.take(into);
        if taken && state.0.waiting() < state.1 {
            state.1 = 0;
            self.domain.context().raise(AsyncEventKind::SrqLimitReached, Some(&self.source));
        }
        taken
    }
}
