//! Queue pairs.

use std::sync::{Arc, Mutex};

use ferroce_types::{QpMask, SendFlags};

use super::completion_queue::Inner as Queue;
use super::ledger::{Entry, Owner, classify};
use super::local::{Local, Owned};
use super::{
    CompletionQueue, Gid, PostError, ProtectionDomain, QpAttributes, QpCapacity, QpState, QpType,
    SendRequest, SharedReceiveQueue, Sink, XrcDomain,
};
use crate::backend::{Data, Raw, Work, on};
use crate::error::require;
use crate::faults::Faults;
use crate::macros::{debug_by, setters};
use crate::sync::{check_birth, lock};
use crate::{Error, Result};

/// What a new queue pair is to be like (`ibv_qp_init_attr`).
#[derive(Clone, Debug)]
pub struct QpOptions<'a> {
    qp_type: QpType,
    send: &'a CompletionQueue,
    receive: &'a CompletionQueue,
    shared: Option<&'a SharedReceiveQueue>,
    xrc: Option<&'a XrcDomain>,
    capacity: QpCapacity,
    token: usize,
}

impl<'a> QpOptions<'a> {
    /// A queue pair of this type, all of whose requests complete on `queue`.
    pub fn new(qp_type: QpType, queue: &'a CompletionQueue) -> Self {
        let capacity = QpCapacity {
            send_requests: 16,
            receive_requests: 16,
            send_sges: 1,
            receive_sges: 1,
            inline_bytes: 0,
        };
        Self { qp_type, send: queue, receive: queue, shared: None, xrc: None, capacity, token: 0 }
    }

    setters! {
        /// Has receives complete on a queue of their own.
        receive_completions(queue: &'a CompletionQueue) => receive = queue;
        /// Takes receives from `queue`, in place of a receive queue of its own.
        shared_receive_queue(queue: &'a SharedReceiveQueue) => shared = Some(queue);
        /// The domain of an [`XrcReceive`](QpType::XrcReceive) target, which uses none of the rest.
        xrc_domain(domain: &'a XrcDomain) => xrc = Some(domain);
        /// Outstanding send requests. The default is 16.
        send_requests(count: u32) => capacity.send_requests = count;
        /// Outstanding receives. The default is 16.
        receive_requests(count: u32) => capacity.receive_requests = count;
        /// Entries in a raw gather list. The default is 1.
        send_sges(count: u32) => capacity.send_sges = count;
        /// Entries in a raw scatter list. The default is 1.
        receive_sges(count: u32) => capacity.receive_sges = count;
        /// Bytes that a request may send straight from a byte slice. The default is 0.
        inline_bytes(bytes: u32) => capacity.inline_bytes = bytes;
        /// What asynchronous events name it by. The default is 0.
        token(token: usize) => token = token;
    }
}

/// A send queue and a receive queue (`ibv_qp`).
///
/// When the last handle is dropped, or it is reset, its requests end with no completion and their
/// buffers are freed, also those of completions that have not been polled.
#[derive(Clone)]
pub struct QueuePair(Arc<Inner>);

struct Inner {
    raw: Raw!(QueuePair),
    qp_type: QpType,
    capacity: QpCapacity,
    groups: Mutex<Vec<(Gid, u16)>>,
    /// After `raw`, so that the buffers outlive the queue pair.
    posted: Posted,
    shared: Option<SharedReceiveQueue>,
    _xrc: Option<XrcDomain>,
    domain: ProtectionDomain,
}

struct Posted {
    owner: Owner,
    send: Arc<Queue>,
    receive: Arc<Queue>,
    /// Of requests that are in no ledger.
    orphans: Mutex<Vec<Box<dyn Send>>>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.posted.send.ledger.birth.is_inherited() {
            return;
        }
        for (group, lid) in lock(&self.groups).drain(..) {
            if let Err(error) = on!(&self.raw, |queue_pair| queue_pair.detach(group, lid)) {
                tracing::debug!("{error}");
            }
        }
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        self.send.ledger.release(self.owner, u64::MAX);
        self.receive.ledger.release(self.owner, u64::MAX);
    }
}

impl ProtectionDomain {
    /// Makes a queue pair in the RESET state.
    ///
    /// Hand it to an [`Id`](crate::cm::Id::attach_queue_pair), or [`modify`](QueuePair::modify) it.
    pub fn create_queue_pair(&self, options: &QpOptions<'_>) -> Result<QueuePair> {
        let QpOptions { qp_type, send, receive, shared, xrc, mut capacity, token } = *options;
        let is_xrc = matches!(qp_type, QpType::XrcSend | QpType::XrcReceive);
        let known = is_xrc || matches!(qp_type, QpType::Rc | QpType::Uc | QpType::Ud);
        require!(known, Unsupported, "queue pairs are RC, UC, UD or XRC here, not {qp_type:?}");
        require!(
            xrc.is_some() == (qp_type == QpType::XrcReceive),
            "an XRC target, and no other, has an XRC domain"
        );
        require!(!is_xrc || shared.is_none(), "XRC requests name their shared queue");
        if is_xrc {
            (capacity.receive_requests, capacity.receive_sges) = (0, 0);
        }
        let contexts = [send.channel().context(), receive.channel().context()];
        let contexts = contexts.into_iter().chain(xrc.map(XrcDomain::context));
        let mut contexts = contexts.chain(shared.map(|it| it.domain().context()));
        require!(contexts.all(|it| it == self.context()), "a queue is of another context");
        let (send, receive) = (send.inner.clone(), receive.inner.clone());
        let (raw, capacity) = on!(self.raw(), |domain, wrap, peel| {
            let queues = (peel(&send.raw)?, peel(&receive.raw)?);
            let shared = shared.map(|shared| peel(&shared.0.raw)).transpose()?;
            let xrc = xrc.map(|domain| peel(&domain.0.0)).transpose()?;
            let (raw, granted) =
                domain.create_queue_pair(qp_type, queues, (shared, xrc), capacity, token)?;
            (wrap(raw), granted)
        });
        let posted = Posted { owner: Owner::new(), send, receive, orphans: Mutex::default() };
        let groups = Mutex::default();
        let (shared, _xrc, domain) = (shared.cloned(), xrc.cloned(), self.clone());
        Ok(QueuePair(Arc::new(Inner {
            raw,
            qp_type,
            capacity,
            groups,
            posted,
            shared,
            _xrc,
            domain,
        })))
    }
}

impl QueuePair {
    #[inline(always)]
    pub(crate) fn raw(&self) -> Result<&Raw!(QueuePair)> {
        check_birth(self.0.posted.send.ledger.birth).map(|()| &self.0.raw)
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        on!(&self.0.raw, |queue_pair| queue_pair.number())
    }

    /// Its transport service.
    #[inline]
    pub fn qp_type(&self) -> QpType {
        self.0.qp_type
    }

    /// The sizes that it got, which are at least those that were asked for.
    #[inline(always)]
    pub fn capacity(&self) -> QpCapacity {
        self.0.capacity
    }

    /// The domain that it was made in.
    #[inline]
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// The queue that it takes its receives from, if that is shared.
    pub fn shared_receive_queue(&self) -> Option<&SharedReceiveQueue> {
        self.0.shared.as_ref()
    }

    /// Sets attributes, and with them perhaps the state.
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        let (raw, Posted { owner, send, receive, .. }) = (self.raw()?, &self.0.posted);
        let moments = [send, receive].map(|queue| (&queue.ledger, queue.ledger.now()));
        on!(raw, |queue_pair| queue_pair.modify(&attributes.values, attributes.mask))?;
        if attributes.state() == Some(QpState::Reset) {
            moments.into_iter().for_each(|(ledger, before)| ledger.release(*owner, before));
        }
        Ok(())
    }

    /// All of its attributes.
    pub fn query(&self) -> Result<QpAttributes> {
        let values = on!(self.raw()?, |queue_pair| queue_pair.query())?;
        Ok(QpAttributes { values, mask: QpMask::all() })
    }

    /// Its state.
    pub fn state(&self) -> Result<QpState> {
        Ok(self.query()?.values.state)
    }

    /// Has a datagram queue pair receive what is sent to a group. The LID is 0 on Ethernet.
    pub fn attach_multicast(&self, group: Gid, lid: u16) -> Result<()> {
        let (raw, mut groups) = (self.raw()?, lock(&self.0.groups));
        if !groups.contains(&(group, lid)) {
            on!(raw, |queue_pair| queue_pair.attach(group, lid))?;
            groups.push((group, lid));
        }
        Ok(())
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast). Dropping the queue pair does too.
    pub fn detach_multicast(&self, group: Gid, lid: u16) -> Result<()> {
        let (raw, mut groups) = (self.raw()?, lock(&self.0.groups));
        require!(groups.contains(&(group, lid)), "the queue pair is not attached to {group}");
        on!(raw, |queue_pair| queue_pair.detach(group, lid))?;
        groups.retain(|attached| *attached != (group, lid));
        Ok(())
    }

    /// Offers `sink` for one message. Its completion has the identifier `id`.
    ///
    /// A datagram needs [`ROUTE_HEADER`](super::ROUTE_HEADER) bytes more than its payload.
    #[inline]
    pub fn post_receive<'a>(&self, id: u64, sink: impl Into<Sink<'a>>) -> Result<(), PostError> {
        let (Inner { raw, posted, .. }, sink) = (&*self.0, sink.into().0);
        if let Err(error) = self.check_receive(&sink) {
            return Err(PostError::new(error, sink.into_buffer()));
        }
        posted.receive.ledger.post_receive(posted.owner, id, sink, |id, list| {
            // SAFETY: the ledger keeps the memory, or the maker of a raw sink answers for it.
            unsafe { on!(raw, |queue_pair| queue_pair.post_receive(id, list)) }
        })
    }

    /// Starts a request. It never waits: a full queue gives [`QueueFull`](crate::ErrorKind).
    #[inline(always)]
    pub fn post_send(&self, request: SendRequest<'_>) -> Result<(), PostError> {
        if let Err(error) = self.check_send(&request) {
            return Err(PostError::new(error, request.local.into_buffer()));
        }
        let SendRequest { id, operation, flags, local, destination, window, shared_queue, .. } =
            request;
        let (Inner { raw, posted, .. }, mut room) = (&*self.0, Default::default());
        let kept = destination.filter(|_| !matches!(local, Local::Raw(_)));
        let (mut data, memory) = local.split(&mut room);
        let mut binding = None;
        if let (Some(window), Some(Owned::Slice(slice))) = (window, &memory) {
            window.keep(&slice.registration);
            (data, binding) = (Data::Listed(&[]), Some((window, slice.registration.clone())));
        }
        let (handle, window) = (kept.map(|to| to.handle.clone()), window.cloned());
        let entry = Entry { owner: posted.owner, id, is_receive: false, memory, handle, window };
        let post = |id| {
            on!(raw, |queue_pair, _wrap, peel| {
                let destination = match destination {
                    Some(to) => Some((peel(&to.handle.0.raw)?, to.qp_number, to.qkey)),
                    None => None,
                };
                let binding = match binding.as_ref().map(|(window, region)| (window, &region.raw)) {
                    Some((window, Some(region))) => Some((peel(&window.0.raw)?, peel(region)?)),
                    _ => None,
                };
                let work = Work { id, operation, flags, data, shared_queue };
                // SAFETY: `check_send` has matched the request to the queue pair. The ledger keeps
                // its memory and objects, or the maker of a raw list answers for them.
                unsafe { queue_pair.post_send(&work, destination, binding) }
            })
        };
        if flags.contains(SendFlags::SIGNALED) {
            return posted.send.ledger.post(entry, post);
        }
        if entry.needs_ticket() {
            let rule = "an unsignaled request must own nothing, and have an identifier below 2^63";
            return Err(entry.refuse(Error::invalid(rule)));
        }
        post(id).map_err(|error| entry.refuse(classify(error)))
    }

    /// Impairs the packets that it sends from now on, and those of no other queue pair.
    ///
    /// This is for a connected queue pair on the software back end, and needs no
    /// [`Injector`](crate::faults::Injector).
    pub fn set_faults(&self, faults: &Faults) -> Result<()> {
        require!(self.qp_type() != QpType::Ud, Unsupported, "datagrams need an Injector's faults");
        let faults = faults.checked()?;
        Ok(on!(self.raw()?, |queue_pair| queue_pair.set_faults(faults))?)
    }

    /// Keeps `memory` for as long as the device may use it.
    pub(super) fn keep(&self, memory: impl Send + 'static) {
        lock(&self.0.posted.orphans).push(Box::new(memory));
    }

    #[inline(always)]
    fn check_receive(&self, sink: &Local<'_>) -> Result<()> {
        let has_own = self.0.shared.is_none() && self.0.capacity.receive_requests > 0;
        require!(has_own, "post receives to the shared receive queue instead");
        sink.check(self.domain(), self.0.capacity.receive_sges, 0)
    }

    #[inline(always)]
    pub(crate) fn check_send(&self, request: &SendRequest<'_>) -> Result<()> {
        let Inner { qp_type, capacity, domain, .. } = &*self.0;
        self.raw()?;
        request.check(*qp_type)?;
        let ours = request.destination.is_none_or(|to| to.handle.0.domain == *domain)
            && request.window.is_none_or(|window| window.0.domain == *domain);
        require!(ours, "the address handle or window is of another protection domain");
        request.local.check(domain, capacity.send_sges, capacity.inline_bytes)
    }
}

debug_by!(QueuePair: number, qp_type);
