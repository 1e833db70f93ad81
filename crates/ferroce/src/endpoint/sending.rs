//! A pipe's send queue: messages, and operations on the peer's memory.

use std::sync::atomic::Ordering::Acquire;

use ferroce_engine::BriefGuard;

use super::{Options, Pipe};
use crate::error::require;
use crate::verbs::{
    Completion, CompletionStatus, Destination, PostError, ProtectionDomain, SendRequest,
};
use crate::{Buffer, Error, RemoteMemory, Result};

/// The low bit of a request's identifier says that its buffer is the pool's. The rest count.
const POOLED: u64 = 1;
const WORD: usize = size_of::<u64>();

pub(super) struct Sending {
    /// As many buffers as there can be requests, so whoever has room finds one.
    pool: Vec<Buffer>,
    depth: u64,
    posted: u64,
    /// Requests end in order. After a failure this stands still.
    succeeded: u64,
    has_failed: bool,
    /// The operations that somebody still waits for, by their place in the count.
    awaited: Vec<(u64, Option<Outcome>)>,
    batch: Vec<Completion>,
}

/// Something to do to the peer's memory.
pub(crate) enum Operation {
    Read(Buffer),
    Write(Buffer),
    FetchAdd(u64),
    CompareSwap(u64, u64),
}

/// What an [`Operation`] gives back: the caller's buffer, or the word that an atomic found.
pub(crate) struct Outcome {
    buffer: Option<Buffer>,
    pub word: u64,
}

impl Outcome {
    pub fn into_buffer(self) -> Result<Buffer> {
        self.buffer.ok_or_else(|| Error::invalid("the operation had no buffer"))
    }
}

/// A claim on an operation's outcome. Without it, the buffer is freed when the operation ends.
pub(crate) struct Ticket<'a> {
    pipe: &'a Pipe,
    place: u64,
}

impl Sending {
    pub fn new(domain: &ProtectionDomain, options: &Options) -> Result<Self> {
        let depth = options.queue_depth as usize;
        Ok(Self {
            pool: domain.create_buffers(depth, options.max_message.max(WORD))?,
            depth: depth as u64,
            posted: 0,
            succeeded: 0,
            has_failed: false,
            awaited: Vec::with_capacity(depth),
            batch: Vec::with_capacity(depth),
        })
    }

    #[inline]
    fn in_flight(&self) -> u64 {
        self.posted - self.succeeded
    }

    #[inline]
    fn borrow(&mut self, length: usize) -> Result<Buffer> {
        let mut buffer = self.pool.pop().ok_or_else(|| Error::invalid("no send buffer is left"))?;
        buffer.resize(length)?;
        Ok(buffer)
    }

    #[inline]
    fn settle(&mut self, completion: Completion) {
        let (place, pooled) = (completion.id() >> 1, completion.id() & POOLED != 0);
        let mut outcome = Outcome { buffer: completion.into_buffer(), word: 0 };
        if let Some(buffer) = outcome.buffer.take_if(|_| pooled) {
            outcome.word = <[u8; WORD]>::try_from(&buffer[..]).map_or(0, u64::from_ne_bytes);
            self.pool.push(buffer);
        }
        if let Some((_, slot)) = self.awaited.iter_mut().find(|(awaited, _)| *awaited == place) {
            *slot = Some(outcome);
        }
        self.succeeded += 1;
    }
}

impl Pipe {
    /// Copies a message and starts it on its way, unless the queue is full.
    #[inline]
    pub fn try_send(&self, bytes: &[u8], to: Option<&Destination>) -> Result<Option<()>> {
        let (length, most) = (bytes.len(), self.max_message);
        require!(
            length <= most,
            MessageTooLarge,
            "a message of {length} bytes exceeds the limit of {most}: split it{}",
            if to.is_none() { ", or raise Options::max_message at both ends" } else { "" }
        );
        let Some(mut sending) = self.room()? else { return Ok(None) };
        let pooled = length > self.queue_pair.capacity().inline_bytes as usize;
        let mut request = if pooled {
            let mut buffer = sending.borrow(length)?;
            buffer.copy_from_slice(bytes);
            SendRequest::send(buffer)
        } else {
            SendRequest::send(bytes)
        };
        if let Some(destination) = to {
            request = request.to(destination);
        }
        self.post(&mut sending, request, pooled)?;
        // Done now, this is off the next message's path.
        if sending.in_flight() > sending.depth / 2 {
            self.reap(&mut sending)?;
        }
        Ok(Some(()))
    }

    /// Takes `operation` and starts it, unless the queue is full.
    pub fn try_start(
        &self,
        remote: RemoteMemory,
        operation: &mut Option<Operation>,
    ) -> Result<Option<Ticket<'_>>> {
        let Some(mut sending) = self.room()? else { return Ok(None) };
        let (request, pooled) = match operation.take() {
            Some(Operation::Read(buffer)) => (SendRequest::read(buffer, remote), false),
            Some(Operation::Write(buffer)) => (SendRequest::write(buffer, remote), false),
            Some(Operation::FetchAdd(add)) => {
                (SendRequest::fetch_add(sending.borrow(WORD)?, remote, add), true)
            }
            Some(Operation::CompareSwap(compare, swap)) => {
                (SendRequest::compare_swap(sending.borrow(WORD)?, remote, compare, swap), true)
            }
            None => return Err(Error::invalid("the operation has been started")),
        };
        let place = sending.posted;
        self.post(&mut sending, request, pooled)?;
        sending.awaited.push((place, None));
        Ok(Some(Ticket { pipe: self, place }))
    }

    /// Succeeds once the handshake is over and nothing is in flight.
    pub fn try_flush(&self) -> Result<Option<()>> {
        let (was_over, mut sending) = (self.is_over(), self.sending.lock());
        self.reap(&mut sending)?;
        match sending.in_flight() {
            0 if was_over || self.established.load(Acquire) => Ok(Some(())),
            _ => self.pending(&sending, was_over),
        }
    }

    /// Handles the send queue's completions.
    pub(super) fn reap(&self, sending: &mut Sending) -> Result<()> {
        let mut batch = std::mem::take(&mut sending.batch);
        let polled = self.sends.poll_many(&mut batch, sending.depth as usize);
        for completion in batch.drain(..) {
            sending.has_failed |= completion.status() != CompletionStatus::Success;
            match completion.status() {
                CompletionStatus::Success => sending.settle(completion),
                CompletionStatus::Flushed => self.disconnect(),
                status => self.fail(Error::from_status(status)),
            }
        }
        sending.batch = batch;
        polled.map(drop)
    }

    /// The send queue, if a request may be posted to it now.
    #[inline(always)]
    fn room(&self) -> Result<Option<BriefGuard<'_, Sending>>> {
        let mut sending = self.sending.lock();
        if sending.in_flight() == sending.depth {
            self.reap(&mut sending)?;
        }
        if self.is_over() {
            return Err(self.ending());
        }
        // Before that, the peer's queue pair would drop what we send.
        let established = self.established.load(Acquire);
        Ok((established && sending.in_flight() < sending.depth).then_some(sending))
    }

    #[inline(always)]
    fn post(&self, sending: &mut Sending, request: SendRequest<'_>, pooled: bool) -> Result<()> {
        let request = request.id(sending.posted << 1 | u64::from(pooled));
        if let Err((error, buffer)) =
            self.queue_pair.post_send(request).map_err(PostError::into_parts)
        {
            sending.pool.extend(buffer.filter(|_| pooled));
            return Err(error);
        }
        sending.posted += 1;
        Ok(())
    }

    /// For a request that had not succeeded at the last reaping: whether it still can.
    fn pending<T>(&self, sending: &Sending, was_over: bool) -> Result<Option<T>> {
        if was_over || sending.has_failed { Err(self.ending()) } else { Ok(None) }
    }
}

impl Ticket<'_> {
    pub fn try_finish(&self) -> Result<Option<Outcome>> {
        let (was_over, mut sending) = (self.pipe.is_over(), self.pipe.sending.lock());
        if sending.succeeded <= self.place {
            self.pipe.reap(&mut sending)?;
        }
        let slot = sending.awaited.iter_mut().find(|(place, _)| *place == self.place);
        match slot.and_then(|(_, outcome)| outcome.take()) {
            Some(outcome) => Ok(Some(outcome)),
            None => self.pipe.pending(&sending, was_over),
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.pipe.sending.lock().awaited.retain(|(place, _)| *place != self.place);
    }
}
