//! A pipe's receive queue.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Pipe;
use crate::macros::debug_by;
use crate::verbs::{AsyncEventKind, Completion, CompletionStatus};
use crate::{Error, ErrorKind, Result};

/// The bytes of a received message, in the buffer that they landed in.
///
/// Dropping it frees that buffer for another message. There are
/// [`queue_depth`](super::Options::queue_depth) of them: while the program holds them all, nothing
/// more arrives.
pub struct Message<'a> {
    pipe: &'a Pipe,
    /// `None` only while it is dropped.
    pub(super) completion: Option<Completion>,
}

impl Message<'_> {
    /// With a datagram's route header.
    #[inline]
    pub(super) fn whole(&self) -> &[u8] {
        self.completion.as_ref().and_then(Completion::buffer).map_or(&[], |buffer| buffer)
    }
}

impl Deref for Message<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.whole().get(self.pipe.header()..).unwrap_or_default()
    }
}

impl AsRef<[u8]> for Message<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Message<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(buffer) = self.completion.take().and_then(Completion::into_buffer)
            && !self.pipe.is_over()
            && let Err(refused) = self.pipe.queue_pair.post_receive(0, buffer)
        {
            self.pipe.fail(refused.into());
        }
    }
}

debug_by!(Message<'_>: len);

impl Pipe {
    /// Gives the next message or, after the last one, the end of the connection.
    #[inline(always)]
    pub fn try_receive(&self) -> Result<Option<Option<Message<'_>>>> {
        // Read first: what arrived before the end is in the queue by then.
        let was_over = self.is_over();
        match self.receives.poll()? {
            Some(completion) if completion.status() == CompletionStatus::Success => {
                if !self.established.load(Relaxed) {
                    self.note_traffic();
                }
                Ok(Some(Some(Message { pipe: self, completion: Some(completion) })))
            }
            Some(failed) => self.end(failed.status()).map(|()| Some(None)),
            None if was_over => self.end(CompletionStatus::Flushed).map(|()| Some(None)),
            None => Ok(None),
        }
    }

    /// A message proves that the peer is ready, even if the handshake's last packet was lost.
    #[cold]
    fn note_traffic(&self) {
        if let Err(error) = self.id.notify(AsyncEventKind::CommunicationEstablished) {
            tracing::trace!("the handshake needed no help: {error}");
        }
        self.established.store(true, Release);
    }

    /// Succeeds if the connection ended in good order.
    #[cold]
    fn end(&self, status: CompletionStatus) -> Result<()> {
        match status {
            // If a send failed, that is the cause.
            CompletionStatus::Flushed => {
                // A device that goes flushes the queues too, and its event may be unread.
                if self.domain().context().port(1).is_err() {
                    self.fail(Error::new(ErrorKind::NoDevice, "the connection's device is gone"));
                }
                self.reap(&mut self.sending.lock())?;
            }
            // Soft-RoCE reports a message that is too long as an operation error.
            CompletionStatus::LocalLength | CompletionStatus::LocalOperation => {
                let advice = format!("Options::max_message is {} here", self.max_message);
                self.fail(Error::from_status(CompletionStatus::LocalLength).advise(&advice));
            }
            status => self.fail(Error::from_status(status)),
        }
        self.disconnect();
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
