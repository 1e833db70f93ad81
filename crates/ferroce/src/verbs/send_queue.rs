//! A send queue with one user, whose requests may own memory and still go unsignaled.
//!
//! Requests end in order, so one completion accounts for all before it, and no ledger is needed.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_types::SendFlags;

use super::ledger::classify;
use super::local::Owned;
use super::{
    Access, AddressHandle, Buffer, CompletionQueue, CompletionStatus, MemoryRegion, PostError,
    QueuePair, SendRequest, Sge, SharedMemory,
};
use crate::backend::{Data, Work, on};
use crate::error::require;
use crate::{Error, Result};

/// The requests in flight on a queue pair, each with a note of type `T`.
pub(crate) struct SendQueue<T: Send + 'static> {
    queue_pair: QueuePair,
    completions: CompletionQueue,
    size: usize,
    slots: VecDeque<Slot<T>>,
    /// The identifier of the first slot's request.
    first: u64,
    /// A word for each slot, made when the first is needed.
    trailers: Option<(SharedMemory, MemoryRegion)>,
    polled: Vec<(u64, CompletionStatus)>,
}

struct Slot<T> {
    memory: Option<Owned>,
    _handle: Option<AddressHandle>,
    note: T,
}

impl<T: Send> SendQueue<T> {
    /// Nothing else may send on `queue_pair` or complete on `completions`. Both hold `size`.
    pub fn new(queue_pair: &QueuePair, completions: CompletionQueue, size: usize) -> Self {
        let (queue_pair, slots, polled) = (queue_pair.clone(), VecDeque::new(), Vec::new());
        Self { queue_pair, completions, size, slots, first: 0, trailers: None, polled }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.size - self.slots.len()
    }

    /// Starts a request. One whose source is a buffer or a slice may have a `trailer` follow that.
    #[inline(always)]
    pub fn post(
        &mut self,
        request: SendRequest<'_>,
        signaled: bool,
        trailer: Option<[u8; 4]>,
        note: T,
    ) -> Result<(), PostError> {
        let id = self.first + self.slots.len() as u64;
        let checked = self.check(&request);
        let trailer = match checked.and_then(|()| trailer.map(|it| self.store(id, it)).transpose())
        {
            Ok(trailer) => trailer,
            Err(error) => return Err(PostError::new(error, request.local.into_buffer())),
        };
        let SendRequest { operation, mut flags, local, destination, .. } = request;
        flags.set(SendFlags::SIGNALED, signaled);
        let (mut room, both) = (Default::default(), &mut [Sge::default(); 2]);
        let (mut data, memory) = local.split(&mut room);
        if let (Some(trailer), Data::Listed(list)) = (trailer, data) {
            *both = [list.first().copied().unwrap_or(trailer), trailer];
            data = Data::Listed(&both[usize::from(list.is_empty())..]);
        }
        let work = Work { id, operation, flags, data, shared_queue: None };
        let posted = self.queue_pair.raw().and_then(|raw| {
            on!(raw, |queue_pair, _wrap, peel| {
                let to = match destination {
                    Some(to) => Some((peel(&to.handle.0.raw)?, to.qp_number, to.qkey)),
                    None => None,
                };
                // SAFETY: the request has been matched to the queue pair, and binds no window. Its
                // slot keeps the memory and the handle, or the maker of a raw list answers for it.
                unsafe { queue_pair.post_send(&work, to, None) }.map_err(classify)
            })
        });
        if let Err(error) = posted {
            return Err(PostError::new(error, memory.and_then(Owned::into_buffer)));
        }
        self.slots.push_back(Slot {
            memory,
            _handle: destination.map(|to| to.handle.clone()),
            note,
        });
        Ok(())
    }

    /// Posts a connection's requests as one list, with no signal. It stops at the first refusal.
    #[inline(always)]
    pub fn post_list<'a>(
        &mut self,
        mut requests: impl Iterator<Item = SendRequest<'a>>,
        mut note: impl FnMut(&SendRequest<'a>) -> T,
    ) -> Result<()> {
        // A refused request outlives the list, since dropping its memory may deregister it.
        let mut next;
        on!(self.queue_pair.raw()?, |queue_pair| {
            // SAFETY: as in `post`.
            let mut post = unsafe { queue_pair.start_list() }?;
            loop {
                next = requests.next();
                let Some(request) = &mut next else { break };
                self.check(request)?;
                let (id, mut room) = (self.first + self.slots.len() as u64, Default::default());
                let (operation, flags) = (request.operation, request.flags - SendFlags::SIGNALED);
                let data = request.local.data(&mut room);
                post(&Work { id, operation, flags, data, shared_queue: None }).map_err(classify)?;
                let note = note(request);
                self.slots.push_back(Slot { memory: request.local.take(), _handle: None, note });
            }
        });
        Ok(())
    }

    /// Hands `each` the requests that have ended, in order.
    #[inline]
    pub fn reap(
        &mut self,
        mut each: impl FnMut(CompletionStatus, Option<Buffer>, T),
    ) -> Result<()> {
        if self.slots.is_empty() {
            return Ok(());
        }
        let (raw, polled) = (self.completions.raw()?, &mut self.polled);
        let outcome = on!(raw, |it| it.poll(self.size, |done| polled.push((done.id, done.status))));
        for (id, status) in polled.drain(..) {
            while self.first <= id
                && let Some(Slot { memory, note, .. }) = self.slots.pop_front()
            {
                // A request that fails has a completion of its own.
                let status = if self.first == id { status } else { CompletionStatus::Success };
                self.first += 1;
                each(status, memory.and_then(Owned::into_buffer), note);
            }
        }
        outcome.map_err(Error::from)
    }

    pub fn arm(&self) -> Result<()> {
        self.completions.arm()
    }

    #[inline(always)]
    fn check(&self, request: &SendRequest<'_>) -> Result<()> {
        require!(request.window.is_none(), Unsupported, "windows are bound at the object level");
        require!(self.room() > 0, QueueFull, "the send queue is full");
        self.queue_pair.check_send(request)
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
