//! A pipe's send queue: messages, and what two ferroce ends tell each other.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferroce_transport::SendOperation;
use ferroce_types::{SendFlags, Tag};

use super::operations::Awaited;
use super::terms::{CREDITS, Kind, SPARE, Trailer};
use super::{Pipe, Statistics};
use crate::error::require;
use crate::sync::check_birth;
use crate::verbs::{
    CompletionStatus, Destination, Local, Owned, RegionSlice, SendQueue, SendRequest,
};
use crate::{Buffer, Error, ErrorKind, Result};

/// With so many requests in flight, a send looks for their completions.
const REAP_FROM: usize = 8;

pub(super) struct Sending {
    pub queue: SendQueue<Note>,
    /// The buffers that messages are copied to. They are made when the first is needed.
    pool: Option<Vec<Buffer>>,
    scratch: Vec<u8>,
    /// Messages of a pumped pipe that have been accepted, and not posted to their end.
    pub backlog: VecDeque<Unsent>,
    credits_used: u32,
    /// The program's requests that have not succeeded, and how many of those take a receive.
    unfinished: usize,
    messages: usize,
    pub has_failed: bool,
    /// The last word that the program has asked for, and the last that was posted.
    wanted: Option<Kind>,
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
            scratch: Vec::new(),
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

    /// Posts the requests of a batch that come before its last.
    #[inline(always)]
    pub fn start_list<'a>(
        &mut self,
        requests: impl Iterator<Item = SendRequest<'a>>,
        ticket: u64,
    ) -> Result<()> {
        let before = self.queue.len();
        let posted = self.queue.post_list(requests, |request| {
            self.statistics.count(request.operation, request.local.length());
            let has_buffer = matches!(request.local, Local::Owned(Owned::Buffer(_)));
            Note { ticket: if has_buffer { ticket } else { 0 }, ..Note::default() }
        });
        self.unfinished += self.queue.len() - before;
        posted
    }
}

impl Pipe {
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
            sending.statistics.count_message(length);
            // Done now, this is off the next message's path.
            if !is_sent || sending.queue.len() >= REAP_FROM {
                self.advance(sending).unwrap_or_else(|error| self.fail(error));
            }
            Ok(Some(()))
        })
    }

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
        mut look: impl FnMut(&mut Sending, bool) -> Option<T>,
    ) -> Result<Option<T>> {
        let was_over = self.is_over();
        if self.peer.is_some() && (self.is_pumped || !self.established.load(Acquire)) {
            self.collect(&mut self.receiving.lock())?;
        }
        let mut sending = self.sending.lock();
        if let Some(done) = look(&mut sending, was_over) {
            return Ok(Some(done));
        }
        self.advance(&mut sending)?;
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
                true => sending.queue.post(send(Local::Inline(&trailer)), true, None, note),
                false => sending.queue.post(send(Local::Raw(&[])), true, Some(trailer), note),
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
        (signaled, trailer): (bool, Option<Kind>),
        note: Note,
    ) -> Result<()> {
        let trailer = trailer.filter(|_| self.peer.is_some()).map(|kind| self.trailer(kind));
        self.post_framed(sending, request, signaled, trailer, note)
    }

    #[inline(always)]
    fn post_framed(
        &self,
        sending: &mut Sending,
        request: SendRequest<'_>,
        signaled: bool,
        trailer: Option<[u8; Trailer::BYTES]>,
        note: Note,
    ) -> Result<()> {
        if let Err(refused) = sending.queue.post(request, signaled, trailer, note) {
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
        sending.unfinished += 1;
        sending.messages += usize::from(note.takes_receive);
        sending.credits_used = sending.credits_used.wrapping_add(note.takes_receive.into());
        Ok(())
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
        let fill = |mut rest: &mut [u8]| {
            for part in parts {
                let into;
                (into, rest) = rest.split_at_mut(part.len());
                into.copy_from_slice(part);
            }
            if let Some(rest) = rest.first_chunk_mut() {
                *rest = self.trailer(kind);
            }
        };
        let mut note = Note { ticket, is_last: true, takes_receive: true, ..Note::default() };
        let mut scratch = std::mem::take(&mut sending.scratch);
        let local = if length <= self.queue_pair.capacity().inline_bytes as usize {
            scratch.resize(scratch.len().max(length), 0);
            fill(&mut scratch[..length]);
            Local::Inline(&scratch[..length])
        } else {
            note.is_pooled = length <= self.send_buffer_bytes();
            let buffer = match note.is_pooled {
                true => self.borrow(sending, length)?,
                false => self.register_for_one(sending, length)?,
            };
            let Some(mut buffer) = buffer else {
                sending.scratch = scratch;
                return Ok(false);
            };
            fill(&mut buffer);
            Local::Owned(Owned::Buffer(buffer))
        };
        let mut request = SendRequest::new(operation, local, u64::MAX);
        request.flags = flags;
        let request = if let Some(destination) = to { request.to(destination) } else { request };
        let posted = self.post_framed(sending, request, true, None, note);
        sending.scratch = scratch;
        posted.map(|()| true)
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
                self.post(sending, request, (true, Some(kind)), note).map(|()| true)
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
    fn send_buffer_bytes(&self) -> usize {
        self.own.buffer_bytes().max(size_of::<u64>())
    }

    #[inline]
    fn has_credit(&self, sending: &Sending) -> bool {
        !self
            .credits
            .granted
            .load(Acquire)
            .wrapping_sub(sending.credits_used)
            .is_multiple_of(CREDITS)
    }

    /// A trailer with all the credits that there are.
    #[inline]
    fn trailer(&self, kind: Kind) -> [u8; Trailer::BYTES] {
        let credits = self.credits.freed.load(Acquire);
        self.credits.told.store(credits, Release);
        Trailer { kind, credits }.emit()
    }
}
