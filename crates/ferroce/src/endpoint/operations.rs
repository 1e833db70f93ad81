//! Requests whose outcome the program waits for: operations on the peer's memory, and batches.

use std::collections::VecDeque;

use ferroce_transport::SendOperation;
use ferroce_types::Tag;

use super::Pipe;
use super::sending::{Body, Note, Sending, Unsent};
use super::terms::Kind;
use crate::error::require;
use crate::verbs::{Local, Owned, SendRequest};
use crate::{Batch, Buffer, Error, Result};

/// The most requests in a batch, which any connection's send queue has room for.
const MOST_REQUESTS: usize = 120;

/// The outcomes that somebody still waits for, in the order of their tickets.
#[derive(Default)]
pub(super) struct Awaited {
    outcomes: VecDeque<(u64, Outcome)>,
    last_ticket: u64,
}

/// What requests give back: their buffers, or the word that an atomic found.
#[derive(Default)]
pub(crate) struct Outcome {
    /// Apart, so that a single operation allocates nothing.
    first: Option<Buffer>,
    rest: Vec<Buffer>,
    /// That of a message which was copied to the backlog, before the other requests ended.
    last: Option<Buffer>,
    pub word: u64,
    is_complete: bool,
}

impl Outcome {
    pub fn into_buffer(self) -> Result<Buffer> {
        self.first.ok_or_else(|| Error::invalid("the operation had no buffer"))
    }

    pub fn into_buffers(mut self) -> Vec<Buffer> {
        self.rest.splice(..0, self.first);
        self.rest.extend(self.last);
        self.rest
    }
}

impl Awaited {
    #[inline]
    pub fn settle(&mut self, note: Note, buffer: Option<Buffer>, word: u64) {
        let Some(index) = self.find(note.ticket) else { return };
        let outcome = &mut self.outcomes[index].1;
        match outcome.first {
            None => outcome.first = buffer,
            Some(_) => outcome.rest.extend(buffer),
        }
        (outcome.word, outcome.is_complete) = (word, note.is_last);
    }

    #[inline]
    fn find(&self, ticket: u64) -> Option<usize> {
        self.outcomes.binary_search_by_key(&ticket, |(ticket, _)| *ticket).ok()
    }

    fn issue(&mut self) -> u64 {
        self.last_ticket += 1;
        self.outcomes.push_back((self.last_ticket, Outcome::default()));
        self.last_ticket
    }

    fn remove(&mut self, ticket: u64) -> Option<Outcome> {
        self.outcomes.remove(self.find(ticket)?).map(|(_, outcome)| outcome)
    }
}

/// A claim on an outcome. Without it, the buffers are dropped when their requests end.
pub(crate) struct Ticket<'a> {
    pub pipe: &'a Pipe,
    /// 0 once the outcome has been taken.
    number: u64,
}

impl Ticket<'_> {
    #[inline]
    pub fn try_finish(&mut self) -> Result<Option<Outcome>> {
        self.pipe.try_settling(|Sending { awaited, .. }, _| {
            let is_complete = awaited.outcomes[awaited.find(self.number)?].1.is_complete;
            is_complete.then(|| awaited.remove(std::mem::take(&mut self.number)))?
        })
    }

    pub fn has_ended(&self) -> bool {
        let look = |Sending { awaited, .. }: &mut Sending, _| {
            awaited.outcomes[awaited.find(self.number)?].1.is_complete.then_some(())
        };
        self.pipe.birth.is_inherited() || !matches!(self.pipe.try_settling(look), Ok(None))
    }
}

impl Drop for Ticket<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.number != 0 && !self.pipe.birth.is_inherited() {
            let _dropped_unlocked = self.pipe.sending.lock().awaited.remove(self.number);
        }
    }
}

fn takes_receive(request: &SendRequest<'_>) -> bool {
    matches!(request.operation, SendOperation::Send(_) | SendOperation::Write(_, Some(_)))
}

impl Pipe {
    /// Takes `batch` and starts all of it, unless it has to wait.
    #[inline]
    pub fn try_start<'a>(&self, batch: &mut Option<impl Batch<'a>>) -> Result<Option<Ticket<'_>>> {
        let requests = batch.as_ref().map_or(&[][..], AsRef::as_ref);
        let (count, message) = (requests.len(), self.check_batch(requests)?);
        let listed = count - usize::from(message.is_some());
        let started = self.try_posting(message.is_some(), |sending| {
            let may_post = message.is_none_or(|(length, _)| self.may_post_message(sending, length));
            let may_defer = message.is_some_and(|(_, is_send)| is_send && self.may_defer(sending));
            if !sending.has_room(count) || !(may_post || may_defer) {
                return Ok(None);
            }
            let Some(batch) = batch.take() else { return Ok(None) };
            let (ticket, before) = (sending.awaited.issue(), sending.queue.len());
            let rest = sending.start_list(batch, listed, ticket);
            let has_begun = sending.queue.len() > before;
            let note = Note { ticket, is_last: true, takes_receive: true, ..Note::default() };
            let start_last = |request| self.start_last(sending, request, note, may_post);
            if let Err(error) = rest.and_then(|mut rest| rest.next().map_or(Ok(()), start_last)) {
                sending.awaited.remove(ticket);
                if has_begun {
                    // Nothing would tell of the end of those before it.
                    self.fail(error.clone());
                }
                return Err(error);
            }
            Ok(Some(Ticket { pipe: self, number: ticket }))
        })?;
        if let Some(batch) = batch {
            // What would be refused does not first wait for room.
            self.sending.lock().queue.check_list(&batch.as_ref()[..listed])?;
        }
        Ok(started)
    }

    /// Starts the atomic that `make` makes of a buffer for its result, unless it has to wait.
    pub fn try_start_atomic(
        &self,
        make: impl Fn(Buffer) -> SendRequest<'static>,
    ) -> Result<Option<Ticket<'_>>> {
        let has_atomics = self.domain().context().attributes().has_atomics;
        require!(has_atomics, Unsupported, "the device has no atomic operations");
        self.try_posting(false, |sending| {
            let word =
                if sending.has_room(1) { self.borrow(sending, size_of::<u64>())? } else { None };
            let Some(word) = word else { return Ok(None) };
            let ticket = sending.awaited.issue();
            let note = Note { ticket, is_last: true, is_pooled: true, ..Note::default() };
            let posted = self.post(sending, make(word), None, note);
            posted.inspect_err(|_| drop(sending.awaited.remove(ticket)))?;
            sending.statistics.atomics += 1;
            Ok(Some(Ticket { pipe: self, number: ticket }))
        })
    }

    /// If the last request takes a receive: the bytes that it needs there, and whether it is a SEND.
    #[inline]
    fn check_batch(&self, requests: &[SendRequest<'_>]) -> Result<Option<(usize, bool)>> {
        let (count, most) = (requests.len(), MOST_REQUESTS);
        let Some((last, rest)) = requests.split_last().filter(|_| count <= most) else {
            return Err(Error::invalid(format!("a batch has 1 to {most} requests, not {count}")));
        };
        require!(!rest.iter().any(takes_receive), "only a batch's last request may be a message");
        if !takes_receive(last) {
            return Ok(None);
        }
        let SendOperation::Send(tag) = last.operation else {
            self.queue_pair.check_send(last)?;
            return self.check_immediate(true).map(|()| Some((0, false)));
        };
        let is_ours = !matches!((tag, &last.local), (Tag::Invalidate(_), _) | (_, Local::Raw(_)));
        require!(is_ours, Unsupported, "raw and invalidating sends are for the object level");
        self.check_immediate(tag != Tag::None)?;
        if !matches!(last.local, Local::Inline(_)) {
            self.queue_pair.check_send(last)?;
        }
        let length = last.local.length() as usize;
        self.check_length(length).map(|()| Some((length, true)))
    }

    #[inline]
    fn check_immediate(&self, has_immediate: bool) -> Result<()> {
        require!(!has_immediate || !self.is_iwarp(), Unsupported, "iWARP has no immediate data");
        Ok(())
    }

    /// Starts a request that takes a receive.
    fn start_last(
        &self,
        sending: &mut Sending,
        request: SendRequest<'_>,
        note: Note,
        may_post: bool,
    ) -> Result<()> {
        let (operation, length) = (request.operation, request.local.length());
        if let SendOperation::Send(_) = operation {
            self.start_message(sending, request, note, may_post)?;
        } else {
            self.post(sending, request, None, note)?;
        }
        sending.statistics.count(operation, length);
        Ok(())
    }

    fn start_message(
        &self,
        sending: &mut Sending,
        mut request: SendRequest<'_>,
        note: Note,
        may_post: bool,
    ) -> Result<()> {
        let (operation, flags) = (request.operation, request.flags);
        if may_post {
            if let Local::Inline(bytes) = request.local {
                let how = (operation, flags, Kind::Message);
                if self.post_copy(sending, &[bytes], how, None, note.ticket)? {
                    return Ok(());
                }
                // The batch has begun, and cannot wait for one of the pipe's buffers.
                let mut buffer = self.domain().create_buffer(bytes.len().max(1))?;
                buffer.assign(bytes)?;
                request.local = Local::Owned(Owned::Slice(buffer.into_slice()));
            }
            return self.post(sending, request, Some(Kind::Message), note);
        }
        let body = match request.local {
            Local::Owned(Owned::Slice(slice)) => Body::Lent(slice),
            Local::Owned(Owned::Buffer(buffer)) => {
                let body = Body::Copied(buffer.to_vec());
                if let Some(index) = sending.awaited.find(note.ticket) {
                    sending.awaited.outcomes[index].1.last = Some(buffer);
                }
                body
            }
            Local::Inline(bytes) => Body::Copied(bytes.to_vec()),
            Local::Raw(_) => Body::Copied(Vec::new()),
        };
        sending.backlog.push_back(Unsent { body, sent: 0, operation, flags, ticket: note.ticket });
        self.advance(sending)
    }
}
