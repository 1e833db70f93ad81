//! Completion queues and their channels.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::ledger::{self, Ledger};
use super::local::Owned;
use super::{Completion, CompletionOpcode, CompletionStatus, Context};
use crate::Result;
use crate::backend::{Raw, on};
use crate::error::require;
use crate::macros::debug_by;
use crate::sync::{Deadline, check_birth, wait_for};

/// Tells which [armed](CompletionQueue::arm) queues have a new completion (`ibv_comp_channel`).
///
/// Its descriptor is readable while it has such news, which needs no acknowledgement.
#[derive(Clone)]
pub struct CompletionChannel(Arc<(Raw!(Channel), Context)>);

impl CompletionChannel {
    pub(super) fn new(context: &Context, raw: Raw!(Channel)) -> Self {
        Self(Arc::new((raw, context.clone())))
    }

    /// The context that it was made on.
    pub fn context(&self) -> &Context {
        &self.0.1
    }

    /// Makes a queue for at least `capacity` completions, which events name by `token`.
    pub fn create_completion_queue(&self, capacity: u32, token: usize) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity, token, false)
    }

    /// The same, for completions that have a [timestamp](Completion::timestamp).
    pub fn create_timestamped_queue(&self, capacity: u32, token: usize) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity, token, true)
    }

    /// The token of a queue that has fired, if one has. That queue is no longer armed.
    pub fn poll(&self) -> Result<Option<usize>> {
        Ok(on!(&self.0.0, |channel| channel.poll(false))?)
    }

    /// Waits for a queue to fire, for at most `timeout`, and gives its token.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<usize> {
        let poll = || Ok(on!(&self.0.0, |channel| channel.poll(true))?);
        wait_for(self.as_fd(), Deadline::after(timeout), "a completion", poll)
    }

    pub(crate) fn drain(&self) -> Result<()> {
        while self.poll()?.is_some() {}
        Ok(())
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        on!(&self.0.0, |channel| channel.descriptor())
    }
}

debug_by!(CompletionChannel: context);

/// Where requests report their end (`ibv_cq`).
///
/// A request whose completion might not fit is refused with
/// [`QueueFull`](crate::ErrorKind::QueueFull). Leave room besides for the receives of a shared
/// queue, and for unsignaled requests, which complete if they fail: an overrun breaks it for good.
pub struct CompletionQueue {
    pub(super) inner: Arc<Inner>,
    has_own_channel: bool,
}

pub(super) struct Inner {
    pub raw: Raw!(CompletionQueue),
    pub ledger: Ledger,
    pub channel: CompletionChannel,
}

impl CompletionQueue {
    fn new(
        channel: &CompletionChannel,
        capacity: u32,
        token: usize,
        timestamps: bool,
    ) -> Result<Self> {
        let raw = on!(&channel.0.0, |channel, wrap| wrap(
            channel.create_queue(capacity, token, timestamps)?
        ));
        let ledger = Ledger::new(on!(&raw, |queue| queue.capacity()));
        let inner = Arc::new(Inner { raw, ledger, channel: channel.clone() });
        Ok(Self { inner, has_own_channel: false })
    }

    pub(super) fn owning_its_channel(self) -> Self {
        Self { has_own_channel: true, ..self }
    }

    /// The channel that it fires on.
    pub fn channel(&self) -> &CompletionChannel {
        &self.inner.channel
    }

    /// How many completions it holds.
    pub fn capacity(&self) -> u32 {
        on!(&self.inner.raw, |queue| queue.capacity())
    }

    /// Makes it hold at least `capacity` completions, and all that are outstanding.
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        let resized = on!(self.raw()?, |queue| queue.resize(capacity.max(self.inner.ledger.len())));
        self.inner.ledger.resize(self.capacity());
        Ok(resized?)
    }

    /// The next completion, if there is one.
    ///
    /// On the software back end, polling also does the device's work, with no system call.
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        loop {
            let mut found = None;
            on!(self.raw()?, |queue| queue.poll(1, |raw| found = Some(raw)))?;
            let Some(raw) = found else { return Ok(None) };
            let mut completion = Completion { raw, buffer: None };
            if self.claim(&mut completion) {
                return Ok(Some(completion));
            }
        }
    }

    /// Appends up to `most` completions to `into`, and says how many. Fewer means that it is empty.
    #[inline]
    pub fn poll_many(&self, into: &mut Vec<Completion>, most: usize) -> Result<usize> {
        let before = into.len();
        loop {
            let (start, room) = (into.len(), most - (into.len() - before));
            let push = |raw| into.push(Completion { raw, buffer: None });
            let outcome = on!(self.raw()?, |queue| queue.poll(room, push));
            let stale = into.extract_if(start.., |completion| !self.claim(completion)).count();
            outcome?;
            if stale == 0 {
                return Ok(into.len() - before);
            }
        }
    }

    /// Asks for the channel to fire, once, at the next completion.
    ///
    /// One that is here already does not count, so poll again before going to sleep.
    pub fn arm(&self) -> Result<()> {
        Ok(on!(self.raw()?, |queue| queue.arm(false))?)
    }

    /// Like [`arm`](Self::arm), for the next failure or
    /// [solicited](super::SendRequest::solicited) message only.
    pub fn arm_solicited(&self) -> Result<()> {
        Ok(on!(self.raw()?, |queue| queue.arm(true))?)
    }

    /// Sleeps until there is a completion, for at most `timeout`.
    ///
    /// This is for a queue with a channel of its own. For others, wait on the channel.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Completion> {
        let (descriptor, deadline) = (self.own_channel()?.as_fd(), Deadline::after(timeout));
        wait_for(descriptor, deadline, "a completion", || self.poll_or_arm())
    }

    #[inline]
    pub(super) fn raw(&self) -> Result<&Raw!(CompletionQueue)> {
        check_birth(self.inner.ledger.birth).map(|()| &self.inner.raw)
    }

    pub(crate) fn own_channel(&self) -> Result<&CompletionChannel> {
        require!(self.has_own_channel, "the queue shares its channel: wait on that instead");
        Ok(self.channel())
    }

    /// After `None`, the channel is empty and fires at the next completion.
    pub(crate) fn poll_or_arm(&self) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        self.channel().drain()?;
        self.arm()?;
        self.poll()
    }

    /// Gives a completion what its request owned. False if its queue pair was reset or dropped.
    #[inline(always)]
    fn claim(&self, completion: &mut Completion) -> bool {
        let raw = &mut completion.raw;
        if !ledger::is_ticket(raw.id) {
            return true;
        }
        let ledger = match ledger::is_shared(raw.id) {
            true => &self.channel().context().0.shared_receives,
            false => &self.inner.ledger,
        };
        let Some(entry) = ledger.claim(raw.id) else { return false };
        raw.id = entry.id;
        completion.buffer = entry.memory.and_then(Owned::into_buffer);
        if let Some(buffer) = completion.buffer.as_mut().filter(|_| entry.is_receive) {
            let filled =
                raw.status == CompletionStatus::Success && raw.opcode == CompletionOpcode::Receive;
            buffer.settle(if filled { raw.length } else { 0 });
        }
        true
    }
}

debug_by!(CompletionQueue: capacity);
