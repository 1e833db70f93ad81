//! A receive queue with one user. Receives end in order, so no ledger is needed.

use std::collections::VecDeque;

use ferroce_engine::BriefLock;
use ferroce_types::Completion;

use super::ledger::classify;
use super::{
    Buffer, CompletionChannel, CompletionOpcode, CompletionQueue, CompletionStatus, QueuePair,
};
use crate::backend::on;
use crate::{Error, ErrorKind, Result};

/// A buffer for one message, and how the last one ended in it.
pub(crate) struct Receive {
    pub buffer: Buffer,
    pub completion: Completion,
}

impl Receive {
    pub fn new(buffer: Buffer) -> Box<Self> {
        Box::new(Self { buffer, completion: Completion::default() })
    }
}

/// The buffers that are posted to a queue pair.
pub(crate) struct ReceiveQueue {
    queue_pair: QueuePair,
    completions: CompletionQueue,
    /// Oldest first. The device knows each by its address.
    posted: BriefLock<VecDeque<Box<Receive>>>,
}

impl ReceiveQueue {
    /// Nothing else may receive on `queue_pair` or complete on `completions`, which is as large.
    pub fn new(queue_pair: &QueuePair, completions: CompletionQueue) -> Self {
        Self { queue_pair: queue_pair.clone(), completions, posted: BriefLock::default() }
    }

    pub fn channel(&self) -> &CompletionChannel {
        self.completions.channel()
    }

    pub fn arm(&self) -> Result<()> {
        self.completions.arm()
    }

    /// Offers all of its buffer for one message.
    #[inline(always)]
    pub fn post(&self, receive: Box<Receive>) -> Result<()> {
        let (raw, entry) = (self.queue_pair.raw()?, receive.buffer.whole_entry());
        let mut posted = self.posted.lock();
        // SAFETY: the buffer is kept until its completion, or for as long as the queue pair.
        unsafe { on!(raw, |it| it.post_receive(entry.address, &[entry])) }.map_err(classify)?;
        posted.push_back(receive);
        Ok(())
    }

    /// The next receive that has ended. One thread at a time may ask.
    #[inline(always)]
    pub fn poll(&self) -> Result<Option<Box<Receive>>> {
        let mut found = None;
        on!(self.completions.raw()?, |queue| queue.poll(1, |it| found = Some(it)))?;
        let Some(completion) = &found else { return Ok(None) };
        let is_it = |it: &mut Box<Receive>| it.buffer.whole_entry().address == completion.id;
        let Some(mut receive) = self.posted.lock().pop_front_if(is_it) else {
            return Err(Error::new(ErrorKind::Other, "the device completed a receive out of turn"));
        };
        let is_filled = completion.status == CompletionStatus::Success
            && completion.opcode == CompletionOpcode::Receive;
        receive.buffer.settle(if is_filled { completion.length } else { 0 });
        receive.completion = *completion;
        Ok(Some(receive))
    }
}

impl Drop for ReceiveQueue {
    fn drop(&mut self) {
        self.queue_pair.keep(std::mem::take(&mut *self.posted.lock()));
    }
}
