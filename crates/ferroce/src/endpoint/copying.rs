//! Messages that are copied as they are accepted: inline, to a pipe's buffer, or to its backlog.

use std::ops::Deref;
use std::sync::atomic::Ordering::Acquire;

use ferroce_transport::SendOperation;
use ferroce_types::{SendFlags, Tag};

use super::Pipe;
use super::pipe::INLINE_BYTES;
use super::sending::{Body, Note, Sending, Unsent};
use super::terms::{Kind, Trailer};
use crate::verbs::{Destination, Local, Owned, SendRequest};
use crate::{Buffer, ErrorKind, Result};

/// With so many requests in flight, a send looks for their completions.
const REAP_FROM: usize = 8;

impl Pipe {
    /// Sends a small message to a ferroce peer, if nothing is in its way. Returns false, with nothing
    /// changed, if it is a case for [`try_send`](Self::try_send).
    #[inline(always)]
    pub fn send_inline(&self, message: &[u8]) -> Result<bool> {
        const MOST: usize = INLINE_BYTES[1] as usize;
        let length = message.len() + Trailer::BYTES;
        let fits = length <= MOST
            && length <= self.queue_pair.capacity().inline_bytes as usize
            && message.len() <= self.max_message;
        if !fits || self.peer.is_none() || self.is_pumped || self.birth.is_inherited() {
            return Ok(false);
        }
        let sending = &mut *self.sending.lock();
        let is_clear = sending.wanted.is_none()
            && self.established.load(Acquire)
            && !self.is_over()
            && !self.peer_has_closed.load(Acquire)
            && self.has_credit(sending)
            && sending.has_room(1);
        if is_clear {
            let bytes = &mut [0; MOST][..length];
            self.frame(&[message], Kind::Message, bytes);
            let note = Note { is_last: true, takes_receive: true, ..Note::default() };
            // Its credits count as told.
            sending.queue.post_inline(bytes, note).inspect_err(|error| self.fail(error.clone()))?;
            sending.count(note);
            self.note_message(sending, message.len());
        }
        Ok(is_clear)
    }

    /// Copies a message from its parts and starts it on its way, unless it has to wait.
    #[inline(always)]
    pub fn try_send(
        &self,
        parts: &[impl Deref<Target = [u8]>],
        to: Option<&Destination>,
    ) -> Result<Option<()>> {
        let length = parts.iter().fold(0, |sum: usize, part| sum.saturating_add(part.len()));
        self.check_length(length)?;
        self.try_posting(true, |sending| {
            let (operation, flags) = (SendOperation::Send(Tag::None), SendFlags::empty());
            let is_sent = self.may_post_message(sending, length)
                && sending.has_room(1)
                && self.post_copy(sending, parts, (operation, flags, Kind::Message), to, 0)?;
            if !is_sent {
                if !self.may_defer(sending) {
                    return Ok(None);
                }
                let mut bytes = Vec::with_capacity(length);
                parts.iter().for_each(|part| bytes.extend_from_slice(part));
                let body = Body::Copied(bytes);
                sending.backlog.push_back(Unsent { body, sent: 0, operation, flags, ticket: 0 });
            }
            self.note_message(sending, length);
            Ok(Some(()))
        })
    }

    #[inline(always)]
    fn note_message(&self, sending: &mut Sending, length: usize) {
        sending.statistics.count_message(length);
        // Done now, this is off the next message's path.
        if !sending.backlog.is_empty() || sending.queue.len() >= REAP_FROM {
            self.advance(sending).unwrap_or_else(|error| self.fail(error));
        }
    }

    /// Posts a copy of `parts` as one SEND. False if there is no buffer for it yet.
    #[inline(always)]
    pub(super) fn post_copy(
        &self,
        sending: &mut Sending,
        parts: &[impl Deref<Target = [u8]>],
        (operation, flags, kind): (SendOperation, SendFlags, Kind),
        to: Option<&Destination>,
        ticket: u64,
    ) -> Result<bool> {
        let framing = if self.peer.is_some() { Trailer::BYTES } else { 0 };
        let length = parts.iter().map(|part| part.len()).sum::<usize>() + framing;
        let mut note = Note { ticket, is_last: true, takes_receive: true, ..Note::default() };
        let request = |local| {
            let mut request = SendRequest::new(operation, local, u64::MAX);
            request.flags = flags;
            if let Some(destination) = to { request.to(destination) } else { request }
        };
        if length <= self.queue_pair.capacity().inline_bytes.min(INLINE_BYTES[0]) as usize {
            let bytes = &mut [0; INLINE_BYTES[0] as usize][..length];
            self.frame(parts, kind, bytes);
            self.post_framed(sending, request(Local::Inline(bytes)), None, note)?;
            return Ok(true);
        }
        note.is_pooled = length <= self.send_buffer_bytes();
        let buffer = match note.is_pooled {
            true => self.borrow(sending, length)?,
            false => self.register_for_one(sending, length)?,
        };
        let Some(mut buffer) = buffer else { return Ok(false) };
        self.frame(parts, kind, &mut buffer);
        self.post_framed(sending, request(Local::Owned(Owned::Buffer(buffer))), None, note)?;
        Ok(true)
    }

    /// Fills `rest` with `parts` and, if there is room left, a trailer.
    #[inline(always)]
    fn frame(&self, parts: &[impl Deref<Target = [u8]>], kind: Kind, mut rest: &mut [u8]) {
        for part in parts {
            let into;
            (into, rest) = rest.split_at_mut(part.len());
            into.copy_from_slice(part);
        }
        if let Some(rest) = rest.first_chunk_mut() {
            *rest = self.trailer(kind);
        }
    }

    /// One of the pool's buffers, if one is free.
    #[inline]
    pub(super) fn borrow(&self, sending: &mut Sending, length: usize) -> Result<Option<Buffer>> {
        let pool = match &mut sending.pool {
            Some(pool) => pool,
            none => {
                let count = if self.own.is_lean() { self.own.depth() } else { self.depth };
                none.insert(self.domain().create_buffers(count as usize, self.send_buffer_bytes())?)
            }
        };
        let Some(mut buffer) = pool.pop() else { return Ok(None) };
        buffer.resize(length).map(|()| Some(buffer))
    }

    /// A lean end cannot send a plain peer pieces. At the limit, it waits for earlier messages.
    #[cold]
    fn register_for_one(&self, sending: &Sending, length: usize) -> Result<Option<Buffer>> {
        match self.domain().create_buffer(length) {
            Err(error) if error.kind() == ErrorKind::OutOfResources && sending.messages > 0 => {
                Ok(None)
            }
            made => made.map(Some),
        }
    }

    #[inline]
    fn send_buffer_bytes(&self) -> usize {
        self.own.buffer_bytes().max(size_of::<u64>())
    }
}
