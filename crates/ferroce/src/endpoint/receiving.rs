//! A pipe's receive queue.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};

use super::message::{Content, Message};
use super::terms::{Kind, Trailer};
use super::{Pipe, Statistics};
use crate::verbs::{AsyncEventKind, CompletionOpcode, CompletionStatus, Receive};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Receiving {
    /// What was found while looking for credits, or has no room in `assembled`.
    landed: VecDeque<(Box<Receive>, Kind)>,
    /// A pumped pipe's messages, and the pieces so far of the next.
    assembled: VecDeque<Content>,
    pieces: Vec<u8>,
    peer_has_finished: bool,
    /// Whether a receive has failed, after which none succeeds.
    has_failed: bool,
    messages: u64,
    bytes: u64,
}

impl Receiving {
    pub fn count(&self, statistics: Statistics) -> Statistics {
        Statistics { messages_received: self.messages, bytes_received: self.bytes, ..statistics }
    }
}

impl Pipe {
    /// Gives the next message or, after the last one, the end of the connection.
    #[inline(always)]
    pub fn try_receive(&self) -> Result<Option<Option<Message<'_>>>> {
        // Read first: what arrived before the end is in the queue by then.
        let (was_over, mut receiving) = (self.is_over(), self.receiving.lock());
        let content = if self.is_pumped {
            self.next_assembled(&mut receiving)?
        } else if let Some((receive, _)) = receiving.landed.pop_front() {
            Some(Content::Landed(receive))
        } else {
            self.poll_landed(&mut receiving)?.map(|(receive, _)| Content::Landed(receive))
        };
        if let Some(content) = content {
            receiving.messages += 1;
            receiving.bytes += content.bytes().len() as u64;
            return Ok(Some(Some(Message::new(self, content))));
        }
        if receiving.peer_has_finished {
            return Ok(Some(None));
        }
        if was_over || receiving.has_failed {
            self.cut();
            return self.verdict().map(|()| Some(None));
        }
        self.tell_credits();
        Ok(None)
    }

    /// Takes in all that has arrived, and with it the peer's credits and last words.
    pub(super) fn collect(&self, receiving: &mut Receiving) -> Result<()> {
        self.take_in(receiving)?;
        if receiving.has_failed {
            self.cut();
        }
        Ok(())
    }

    /// The same, but a queue pair that has stopped stays connected. If it has refused a request, a
    /// prompt disconnect could overtake the answer that tells the peer why.
    pub(super) fn take_in(&self, receiving: &mut Receiving) -> Result<()> {
        while let Some(landed) = self.poll_landed(receiving)? {
            receiving.landed.push_back(landed);
        }
        while self.is_pumped
            && receiving.assembled.len() < 2 * self.depth as usize
            && let Some((receive, kind)) = receiving.landed.pop_front()
        {
            if receiving.pieces.len() + receive.buffer.len() > self.own.max_message {
                self.stop_receiving(receiving, self.too_large());
                receiving.landed.clear();
                break;
            }
            receiving.pieces.extend_from_slice(&receive.buffer);
            if kind == Kind::Message {
                let whole = Box::new((std::mem::take(&mut receiving.pieces), receive.completion));
                receiving.assembled.push_back(Content::Assembled(whole));
            }
            self.free(receive);
        }
        Ok(())
    }

    /// Posts a receive in place of one that a message took, and gives the peer its credit.
    pub(super) fn free(&self, receive: Box<Receive>) {
        self.repost(receive);
        if self.peer.is_some() {
            self.credits.freed.fetch_add(1, AcqRel);
            self.tell_credits();
        }
    }

    #[inline]
    pub(super) fn are_credits_due(&self) -> bool {
        // In this order, `told` is never ahead.
        let told = self.credits.told.load(std::sync::atomic::Ordering::Acquire);
        self.credits.freed.load(Relaxed).wrapping_sub(told) >= self.own.threshold()
    }

    #[inline]
    fn tell_credits(&self) {
        if self.are_credits_due() {
            self.advance(&mut self.sending.lock()).unwrap_or_else(|error| self.fail(error));
        }
    }

    #[inline(always)]
    fn repost(&self, receive: Box<Receive>) {
        if !self.is_over()
            && let Err(error) = self.receives.post(receive)
        {
            self.fail(error);
        }
    }

    #[inline(never)]
    fn next_assembled(&self, receiving: &mut Receiving) -> Result<Option<Content>> {
        if receiving.assembled.is_empty() {
            self.collect(receiving)?;
        }
        // With none, nothing more is taken in: the caller would see an end before its messages.
        let Some(content) = receiving.assembled.pop_front() else { return Ok(None) };
        // It has made room for the next.
        self.collect(receiving)?;
        Ok(Some(content))
    }

    /// The next message or piece in the completion queue, without its trailer.
    #[inline(always)]
    fn poll_landed(&self, receiving: &mut Receiving) -> Result<Option<(Box<Receive>, Kind)>> {
        while let Some(mut receive) = self.receives.poll()? {
            let Receive { buffer, completion } = &mut *receive;
            if completion.status != CompletionStatus::Success || receiving.has_failed {
                self.note_failure(receiving, completion.status);
                continue;
            }
            if !self.established.load(Relaxed) {
                self.note_traffic();
            }
            let has_trailer = self.peer.is_some() && completion.opcode == CompletionOpcode::Receive;
            if !has_trailer {
                if buffer.len() <= self.header() + self.own.max_message {
                    return Ok(Some((receive, Kind::Message)));
                }
                self.stop_receiving(receiving, self.too_large());
                continue;
            }
            let trailer = buffer.last_chunk().copied().and_then(Trailer::parse);
            let Some(Trailer { kind, credits }) =
                trailer.filter(|it| it.kind != Kind::Piece || self.is_pumped)
            else {
                let error = Error::new(ErrorKind::Other, "the peer sent a malformed trailer");
                self.stop_receiving(receiving, error);
                continue;
            };
            buffer.resize(buffer.len() - Trailer::BYTES)?;
            if kind <= Kind::Piece {
                self.credits.granted.store(credits, Release);
                return Ok(Some((receive, kind)));
            }
            // The buffer is back before these credits can bring more such SENDs about.
            self.repost(receive);
            self.credits.granted.store(credits, Release);
            receiving.peer_has_finished |= kind >= Kind::Finish;
            self.peer_has_closed.fetch_or(kind == Kind::Close, Release);
        }
        Ok(None)
    }

    /// A message proves that the peer is ready, even if the handshake's last packet was lost.
    #[cold]
    fn note_traffic(&self) {
        if let Err(error) = self.id.notify(AsyncEventKind::CommunicationEstablished) {
            tracing::trace!("the handshake needed no help: {error}");
        }
        self.established.store(true, Release);
        self.advance(&mut self.sending.lock()).unwrap_or_else(|error| self.fail(error));
    }

    #[cold]
    fn note_failure(&self, receiving: &mut Receiving, status: CompletionStatus) {
        if std::mem::replace(&mut receiving.has_failed, true) {
            return;
        }
        match status {
            // A device that goes flushes the queues too, and its event may be unread.
            CompletionStatus::Flushed if self.domain().context().port(1).is_err() => {
                self.fail(Error::new(ErrorKind::NoDevice, "the connection's device is gone"));
            }
            CompletionStatus::Flushed => {}
            // Soft-RoCE reports a message that is too long as an operation error.
            CompletionStatus::LocalLength | CompletionStatus::LocalOperation => {
                self.fail(self.too_large());
            }
            status => self.fail(Error::from_status(status)),
        }
    }

    #[cold]
    fn stop_receiving(&self, receiving: &mut Receiving, error: Error) {
        (receiving.has_failed, receiving.peer_has_finished) = (true, false);
        self.fail(error);
    }

    #[cold]
    fn too_large(&self) -> Error {
        let advice = format!("Options::max_message is {} here", self.own.max_message);
        Error::from_status(CompletionStatus::LocalLength).advise(&advice)
    }
}
