//! A send queue with one user, whose requests may own memory and still go unsignaled.
//!
//! Requests end in order, so one completion accounts for all before it, and no ledger is needed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_transport::SendOperation;
use ferroce_types::{QpType, SendFlags, Tag};

use super::ledger::classify;
use super::local::Owned;
use super::{
    Access, AddressHandle, Buffer, CompletionQueue, CompletionStatus, MemoryRegion, PostError,
    QueuePair, SendRequest, Sge, SharedMemory,
};
use crate::backend::{Data, Work, on};
use crate::error::require;
use crate::{Error, Result};

/// An array, a `Vec` or a `Vec`'s `drain` of requests for one call of
/// [`Connection::start`](crate::Connection::start).
#[expect(private_bounds, reason = "it is sealed")]
pub trait Batch<'a>:
    AsRef<[SendRequest<'a>]> + IntoIterator<Item = SendRequest<'a>> + Honest
{
}

/// It gives up the same requests that it shows.
trait Honest {}

impl<const N: usize> Honest for [SendRequest<'_>; N] {}
impl Honest for Vec<SendRequest<'_>> {}
impl Honest for std::vec::Drain<'_, SendRequest<'_>> {}
impl<'a, const N: usize> Batch<'a> for [SendRequest<'a>; N] {}
impl<'a> Batch<'a> for Vec<SendRequest<'a>> {}
impl<'a> Batch<'a> for std::vec::Drain<'_, SendRequest<'a>> {}

/// The requests in flight on a queue pair, some with a note of type `T`.
pub(crate) struct SendQueue<T: Send + 'static> {
    queue_pair: QueuePair,
    completions: CompletionQueue,
    size: usize,
    /// The identifiers of the requests in flight.
    ids: Range<u64>,
    /// For those among them that are signaled, or own something.
    slots: VecDeque<Slot<T>>,
    /// A word for each request, made when the first is needed.
    trailers: Option<(SharedMemory, MemoryRegion)>,
    polled: Vec<(u64, CompletionStatus)>,
}

struct Slot<T> {
    id: u64,
    memory: Option<Owned>,
    _handle: Option<AddressHandle>,
    note: T,
}

impl<T: Send + Default> SendQueue<T> {
    /// Nothing else may send on `queue_pair` or complete on `completions`. Both hold `size`.
    pub fn new(queue_pair: &QueuePair, completions: CompletionQueue, size: usize) -> Self {
        let (queue_pair, slots, polled) = (queue_pair.clone(), VecDeque::new(), Vec::new());
        Self { queue_pair, completions, size, ids: 0..0, slots, trailers: None, polled }
    }

    #[inline]
    pub fn len(&self) -> usize {
        (self.ids.end - self.ids.start) as usize
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.size - self.len()
    }

    /// Starts a signaled request. One whose source is a buffer or a slice may have a `trailer`
    /// follow that.
    #[inline(always)]
    pub fn post(
        &mut self,
        request: SendRequest<'_>,
        trailer: Option<[u8; 4]>,
        note: T,
    ) -> Result<(), PostError> {
        if let Err(error) = self.start(&request, trailer) {
            return Err(PostError::new(error, request.local.into_buffer()));
        }
        let _handle = request.destination.map(|to| to.handle.clone());
        let memory = request.local.into_owned();
        self.slots.push_back(Slot { id: self.ids.end, memory, _handle, note });
        self.ids.end += 1;
        Ok(())
    }

    /// Starts a connection's signaled SEND of inline bytes, with fewer checks than a request needs.
    #[inline(always)]
    pub fn post_inline(&mut self, bytes: &[u8], note: T) -> Result<()> {
        let (id, queue_pair) = (self.ids.end, &self.queue_pair);
        let fits = bytes.len() <= queue_pair.capacity().inline_bytes as usize && self.room() > 0;
        require!(fits && queue_pair.qp_type() == QpType::Rc, "that cannot be sent inline");
        on!(queue_pair.raw()?, |queue_pair| {
            let (operation, flags) = (SendOperation::Send(Tag::None), SendFlags::SIGNALED);
            let work = Work { id, operation, flags, data: Data::Inline(bytes), shared_queue: None };
            // SAFETY: the request suits the queue pair, and leaves the device no memory.
            unsafe { queue_pair.post_send(&work, None, None) }.map_err(classify)
        })?;
        self.slots.push_back(Slot { id, memory: None, _handle: None, note });
        self.ids.end += 1;
        Ok(())
    }

    /// Posts the first `count` requests of a connection's batch as one list, and gives back the
    /// rest. If there are none, the last is signaled. That one, and each that owns memory, gets a
    /// `note`, which is told whether it is signaled. Only the device refuses part of a list.
    #[inline(always)]
    pub fn post_list<'a, B: Batch<'a>>(
        &mut self,
        batch: B,
        count: usize,
        mut note: impl FnMut(bool) -> T,
    ) -> Result<B::IntoIter> {
        let (list, first) = (&batch.as_ref()[..count], self.ids.end);
        let signaled = first + batch.as_ref().len() as u64 - 1;
        require!(self.room() >= count, QueueFull, "the send queue is full");
        self.check_list(list)?;
        let mut next = first;
        let posted = on!(self.queue_pair.raw()?, |queue_pair| queue_pair.post_list(
            #[inline(always)]
            |mut queue| {
                for SendRequest { operation, flags, local, .. } in list {
                    let (mut flags, mut room) = (*flags, Default::default());
                    flags.set(SendFlags::SIGNALED, next == signaled);
                    let (operation, data) = (*operation, local.data(&mut room));
                    let work = Work { id: next, operation, flags, data, shared_queue: None };
                    // SAFETY: as in `start`. The batch keeps the memory until the slot does.
                    unsafe { queue.post(&work) }?;
                    next += 1;
                }
                Ok(())
            }
        ));
        self.ids.end = next;
        let mut requests = batch.into_iter();
        for (id, request) in (first..next).zip(&mut requests) {
            let memory = request.local.into_owned();
            if memory.is_some() || id == signaled {
                self.slots.push_back(Slot {
                    id,
                    memory,
                    _handle: None,
                    note: note(id == signaled),
                });
            }
        }
        posted.map(|()| requests).map_err(classify)
    }

    /// Hands `each` the requests that have ended, in order: those with a note, and those that failed.
    #[inline]
    pub fn reap(
        &mut self,
        mut each: impl FnMut(CompletionStatus, Option<Buffer>, T),
    ) -> Result<()> {
        if self.ids.is_empty() {
            return Ok(());
        }
        let (raw, polled) = (self.completions.raw()?, &mut self.polled);
        let outcome = on!(raw, |it| it.poll(self.size, |done| polled.push((done.id, done.status))));
        for (id, status) in polled.drain(..) {
            // A request that fails has a completion of its own.
            while let Some(Slot { memory, note, .. }) = self.slots.pop_front_if(|it| it.id < id) {
                each(CompletionStatus::Success, memory.and_then(Owned::into_buffer), note);
            }
            match self.slots.pop_front_if(|it| it.id == id) {
                Some(Slot { memory, note, .. }) => {
                    each(status, memory.and_then(Owned::into_buffer), note);
                }
                None if status == CompletionStatus::Success => {}
                None => each(status, None, T::default()),
            }
            self.ids.start = (id + 1).clamp(self.ids.start, self.ids.end);
        }
        outcome.map_err(Error::from)
    }

    pub fn arm(&self) -> Result<()> {
        self.completions.arm()
    }

    #[inline(always)]
    pub fn check_list(&self, list: &[SendRequest<'_>]) -> Result<()> {
        for request in list {
            self.check(request)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn check(&self, request: &SendRequest<'_>) -> Result<()> {
        require!(request.window.is_none(), Unsupported, "windows are bound at the object level");
        self.queue_pair.check_send(request)
    }

    /// Gives the device the next request. The caller then puts what that owns in a slot.
    #[inline(always)]
    fn start(&mut self, request: &SendRequest<'_>, trailer: Option<[u8; 4]>) -> Result<()> {
        require!(self.room() > 0, QueueFull, "the send queue is full");
        self.check(request)?;
        let (id, mut room, both) = (self.ids.end, Default::default(), &mut [Sge::default(); 2]);
        let mut data = request.local.data(&mut room);
        if let (Some(trailer), Data::Listed(list)) = (trailer, data) {
            let trailer = self.store(id, trailer)?;
            *both = [list.first().copied().unwrap_or(trailer), trailer];
            data = Data::Listed(&both[usize::from(list.is_empty())..]);
        }
        let (operation, flags) = (request.operation, request.flags | SendFlags::SIGNALED);
        let work = Work { id, operation, flags, data, shared_queue: None };
        on!(self.queue_pair.raw()?, |queue_pair, _wrap, peel| {
            let to = match request.destination {
                Some(to) => Some((peel(&to.handle.0.raw)?, to.qp_number, to.qkey)),
                None => None,
            };
            // SAFETY: the request has been matched to the queue pair, and binds no window. Its
            // slot keeps the memory and the handle, or the maker of a raw list answers for it.
            unsafe { queue_pair.post_send(&work, to, None) }.map_err(classify)
        })
    }

    fn store(&mut self, id: u64, trailer: [u8; 4]) -> Result<Sge> {
        let (memory, region) = match &mut self.trailers {
            Some(made) => made,
            none => {
                let memory = SharedMemory::new(self.size * size_of::<u64>())?;
                let region = self.queue_pair.domain().register(&memory, Access::empty())?;
                none.insert((memory, region))
            }
        };
        let (index, [a, b, c, d]) = ((id % self.size as u64) as usize, trailer);
        memory.words()[index].store(u64::from_ne_bytes([a, b, c, d, 0, 0, 0, 0]), Relaxed);
        let address = region.remote().address() + (index * size_of::<u64>()) as u64;
        Ok(Sge { address, length: 4, key: region.local_key() })
    }
}

impl<T: Send> Drop for SendQueue<T> {
    fn drop(&mut self) {
        if !self.slots.is_empty() {
            self.queue_pair.keep((std::mem::take(&mut self.slots), self.trailers.take()));
        }
    }
}
