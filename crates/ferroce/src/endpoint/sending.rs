//! A pipe's send queue: messages, and what two ferroce ends tell each other.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferroce_transport::SendOperation;
use ferroce_types::{SendFlags, Tag};

use super::operations::Awaited;
use super::terms::{CREDITS, Kind, SPARE, Trailer};
use super::{Pipe, Statistics};
use crate::error::require;
use crate::sync::check_birth;
use crate::verbs::{CompletionStatus, Local, RegionSlice, SendQueue, SendRequest};
use crate::{Batch, Buffer, Error, Result};

pub(super) struct Sending {
    pub queue: SendQueue<Note>,
    /// The buffers that messages are copied to. They are made when the first is needed.
    pub pool: Option<Vec<Buffer>>,
    /// Messages of a pumped pipe that have been accepted, and not posted to their end.
    pub backlog: VecDeque<Unsent>,
    credits_used: u32,
    /// The program's requests that have not succeeded, and how many of those take a receive.
    unfinished: usize,
    pub messages: usize,
    pub has_failed: bool,
    /// The last word that the program has asked for, and the last that was posted.
    pub wanted: Option<Kind>,
    said: Option<Kind>,
    pub awaited: Awaited,
    pub statistics: Statistics,
}

/// What is to happen when a request ends.
#[derive(Clone, Copy, Default)]
pub(super) struct Note {
    /// The claim on its buffer, or 0.
    pub ticket: u64,
    /// Whether it is the ticket's last request.
    pub is_last: bool,
    pub is_pooled: bool,
    pub takes_receive: bool,
    pub is_control: bool,
}

pub(super) struct Unsent {
    pub body: Body,
    pub sent: usize,
    /// For its last piece.
    pub operation: SendOperation,
    pub flags: SendFlags,
    pub ticket: u64,
}

pub(super) enum Body {
    Copied(Vec<u8>),
    Lent(RegionSlice),
}

impl Sending {
    pub fn new(queue: SendQueue<Note>) -> Self {
        Self {
            queue,
            pool: None,
            backlog: VecDeque::new(),
            credits_used: 0,
            unfinished: 0,
            messages: 0,
            has_failed: false,
            wanted: None,
            said: None,
            awaited: Awaited::default(),
            statistics: Statistics::default(),
        }
    }

    /// Whether the program may post so many requests, and leave the pipe the room that it needs.
    #[inline]
    pub fn has_room(&self, requests: usize) -> bool {
        self.queue.room() >= requests + SPARE as usize
    }

    /// Counts one of the program's requests, which has been posted.
    #[inline(always)]
    pub fn count(&mut self, note: Note) {
        self.unfinished += 1;
        self.messages += usize::from(note.takes_receive);
        self.credits_used = self.credits_used.wrapping_add(note.takes_receive.into());
    }

    /// Posts the first `count` requests of a batch, and gives back the rest.
    #[inline(always)]
    pub fn start_list<'a, B: Batch<'a>>(
        &mut self,
        batch: B,
        count: usize,
        ticket: u64,
    ) -> Result<B::IntoIter> {
        if count == 0 {
            return Ok(batch.into_iter());
        }
        let mut statistics = self.statistics;
        for request in &batch.as_ref()[..count] {
            statistics.count(request.operation, request.local.length());
        }
        let rest = self.queue.post_list(batch, count, |is_last| {
            self.unfinished += 1;
            Note { ticket, is_last, ..Note::default() }
        })?;
        self.statistics = statistics;
        Ok(rest)
    }
}

impl Pipe {
    /// Succeeds once the handshake is over and none of the program's requests is unfinished.
    pub fn try_flush(&self) -> Result<Option<()>> {
        self.try_settling(|sending, was_over| {
            let is_done = sending.unfinished == 0 && sending.backlog.is_empty();
            (is_done && (was_over || self.established.load(Acquire))).then_some(())
        })
    }

    /// Succeeds once the peer has the last word.
    pub fn try_last_word(&self) -> Result<Option<()>> {
        self.try_settling(|sending, _| {
            let has_arrived = sending.said == sending.wanted && sending.queue.len() == 0;
            (self.peer.is_none() || has_arrived).then_some(())
        })
    }

    /// Accepts no more messages, and tells a ferroce peer after those that it has accepted.
    pub(super) fn say(&self, word: Kind) -> Result<()> {
        check_birth(self.birth)?;
        let mut sending = self.sending.lock();
        sending.wanted = sending.wanted.max(Some(word));
        self.advance(&mut sending).unwrap_or_else(|error| self.fail(error));
        Ok(())
    }

    /// Makes an attempt to post, and another after catching up if that finds no room.
    #[inline(always)]
    pub(super) fn try_posting<T>(
        &self,
        has_message: bool,
        mut attempt: impl FnMut(&mut Sending) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        for is_retry in [false, true] {
            if is_retry && self.peer.is_some() {
                self.collect(&mut self.receiving.lock())?;
            }
            let mut sending = self.sending.lock();
            if is_retry {
                self.advance(&mut sending)?;
            }
            if self.is_over() || self.peer_has_closed.load(Acquire) {
                self.reap(&mut sending)?;
                return Err(self.ending());
            }
            let is_shut = sending.wanted.is_some_and(|word| has_message || word == Kind::Close);
            require!(!is_shut, Disconnected, "this end has finished sending");
            // Before that, the peer's queue pair would drop what we send.
            if self.established.load(Acquire)
                && let Some(done) = attempt(&mut sending)?
            {
                return Ok(Some(done));
            }
        }
        Ok(None)
    }

    /// Catches up, and looks whether requests have ended. Fails if they no longer can.
    #[inline]
    pub(super) fn try_settling<T>(
        &self,
        look: impl FnOnce(&mut Sending, bool) -> Option<T>,
    ) -> Result<Option<T>> {
        let was_over = self.is_over();
        if self.peer.is_some() && (self.is_pumped || !self.established.load(Acquire)) {
            self.collect(&mut self.receiving.lock())?;
        }
        let mut sending = self.sending.lock();
        // Also if they have: a program that seldom polls has the progress thread in its way.
        self.advance(&mut sending).unwrap_or_else(|error| self.fail(error));
        match look(&mut sending, was_over) {
            None if was_over || sending.has_failed => Err(self.ending()),
            outcome => Ok(outcome),
        }
    }

    #[inline]
    pub(super) fn check_length(&self, length: usize) -> Result<()> {
        let most = self.max_message;
        require!(
            length <= most,
            MessageTooLarge,
            "a message of {length} bytes exceeds the limit of {most}: split it{}",
            match self.events {
                Some(_) if most < self.own.max_message =>
                    ", or raise Options::max_message at the peer",
                Some(_) => ", or raise Options::max_message at both ends",
                None => "",
            }
        );
        Ok(())
    }

    /// Whether a message of this length can go now, as one request.
    #[inline(always)]
    pub(super) fn may_post_message(&self, sending: &Sending, length: usize) -> bool {
        match self.peer {
            Some(_) if self.is_pumped && (!sending.backlog.is_empty() || length > self.piece()) => {
                false
            }
            Some(_) => self.has_credit(sending),
            None => sending.messages < self.depth as usize,
        }
    }

    #[inline]
    pub(super) fn may_defer(&self, sending: &Sending) -> bool {
        self.is_pumped && self.peer.is_some() && sending.backlog.len() < self.depth as usize
    }

    /// Handles completions, and posts what was waiting for them or for credits.
    pub(super) fn advance(&self, sending: &mut Sending) -> Result<()> {
        self.reap(sending)?;
        if self.peer.is_none() || self.is_over() || !self.established.load(Acquire) {
            return Ok(());
        }
        while !sending.backlog.is_empty() && self.post_piece(sending)? {}
        let word = sending.wanted.filter(|_| sending.wanted > sending.said);
        let word = word.filter(|_| sending.backlog.is_empty());
        // After either end's close, credits are of no use.
        let is_open = sending.said != Some(Kind::Close) && !self.peer_has_closed.load(Acquire);
        let kind = word.or((is_open && self.are_credits_due()).then_some(Kind::Credit));
        if let Some(kind) = kind.filter(|_| sending.queue.room() > 0) {
            let (trailer, note) =
                (self.trailer(kind), Note { is_control: true, ..Note::default() });
            let send = |local| SendRequest::new(SendOperation::Send(Tag::None), local, u64::MAX);
            match self.queue_pair.capacity().inline_bytes as usize >= Trailer::BYTES {
                true => sending.queue.post(send(Local::Inline(&trailer)), None, note),
                false => sending.queue.post(send(Local::Raw(&[])), Some(trailer), note),
            }?;
            sending.said = sending.said.max(word);
        }
        Ok(())
    }

    /// Handles the send queue's completions.
    pub(super) fn reap(&self, sending: &mut Sending) -> Result<()> {
        let Sending { queue, pool, unfinished, messages, has_failed, awaited, .. } = sending;
        queue.reap(|status, mut buffer, note| {
            let mut word = 0;
            if let (Some(pool), Some(buffer)) = (&mut *pool, buffer.take_if(|_| note.is_pooled)) {
                word = buffer.first_chunk().copied().map_or(0, u64::from_ne_bytes);
                pool.push(buffer);
            }
            *has_failed |= status != CompletionStatus::Success;
            match status {
                CompletionStatus::Success => {
                    *unfinished -= usize::from(!note.is_control);
                    *messages -= usize::from(note.takes_receive);
                    if note.ticket != 0 {
                        awaited.settle(note, buffer, word);
                    }
                }
                CompletionStatus::Flushed => self.cut(),
                status => self.fail(Error::from_status(status)),
            }
        })
    }

    /// Posts one of the program's requests. A SEND that needs a trailer has its `kind`.
    #[inline(always)]
    pub(super) fn post(
        &self,
        sending: &mut Sending,
        request: SendRequest<'_>,
        trailer: Option<Kind>,
        note: Note,
    ) -> Result<()> {
        let trailer = trailer.filter(|_| self.peer.is_some()).map(|kind| self.trailer(kind));
        self.post_framed(sending, request, trailer, note)
    }

    #[inline(always)]
    pub(super) fn post_framed(
        &self,
        sending: &mut Sending,
        request: SendRequest<'_>,
        trailer: Option<[u8; Trailer::BYTES]>,
        note: Note,
    ) -> Result<()> {
        if let Err(refused) = sending.queue.post(request, trailer, note) {
            let (error, buffer) = refused.into_parts();
            sending
                .pool
                .iter_mut()
                .zip(buffer.filter(|_| note.is_pooled))
                .for_each(|(pool, it)| pool.push(it));
            if note.takes_receive && self.peer.is_some() && !self.is_over() {
                // Its credits count as told.
                self.fail(error.clone());
            }
            return Err(error);
        }
        sending.count(note);
        Ok(())
    }

    /// Posts the next piece of the backlog, if it can.
    fn post_piece(&self, sending: &mut Sending) -> Result<bool> {
        let may_post = self.has_credit(sending) && sending.has_room(1);
        let Some(mut unsent) = sending.backlog.pop_front_if(|_| may_post) else { return Ok(false) };
        let length = match &unsent.body {
            Body::Copied(bytes) => bytes.len(),
            Body::Lent(slice) => slice.len(),
        };
        let range = unsent.sent..length.min(unsent.sent + self.piece());
        let (operation, kind, ticket) = match range.end == length {
            true => (unsent.operation, Kind::Message, unsent.ticket),
            false => (SendOperation::Send(Tag::None), Kind::Piece, 0),
        };
        let posted = match &unsent.body {
            Body::Copied(bytes) => {
                let how = (operation, unsent.flags, kind);
                self.post_copy(sending, &[&bytes[range.clone()]], how, None, ticket)
            }
            Body::Lent(slice) => {
                let mut request = SendRequest::send(slice.part(range.clone()));
                (request.operation, request.flags) = (operation, unsent.flags);
                let note = Note { ticket, is_last: true, takes_receive: true, ..Note::default() };
                self.post(sending, request, Some(kind), note).map(|()| true)
            }
        };
        let is_posted = matches!(posted, Ok(true));
        if !is_posted || kind == Kind::Piece {
            unsent.sent = if is_posted { range.end } else { range.start };
            sending.backlog.push_front(unsent);
        }
        posted.inspect_err(|error| self.fail(error.clone()))
    }

    /// The most bytes of a message that one SEND to a ferroce peer carries.
    fn piece(&self) -> usize {
        self.own.payload().min(self.peer.unwrap_or(self.own).payload())
    }

    #[inline]
    pub(super) fn has_credit(&self, sending: &Sending) -> bool {
        !self
            .credits
            .granted
            .load(Acquire)
            .wrapping_sub(sending.credits_used)
            .is_multiple_of(CREDITS)
    }

    /// A trailer with all the credits that there are.
    #[inline]
    pub(super) fn trailer(&self, kind: Kind) -> [u8; Trailer::BYTES] {
        let credits = self.credits.freed.load(Acquire);
        self.credits.told.store(credits, Release);
        Trailer { kind, credits }.emit()
    }
}
