//! An established stream: the protocol's state, applied to its queues.

use std::mem;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Poll;

use ferroce::verbs::{Completion, CompletionStatus, MemoryRegion, QpAttributes, QpState};

use super::queues::{Queues, RECEIVE};
use super::ring::span_of;
use super::{Error, Readiness, Result, Waiters, Watch, failure};
use crate::protocol::{
    Exports, Hello, Imports, Inflow, Mapping, Message, Outflow, Span, Violation,
};

/// The most bytes in one WRITE, so that the peer copies one out while the next is copied in.
/// On one host this much travels in the link's ring, where it outlives the writer's process.
const MOST_PER_WRITE: usize = 32 << 10;

/// What a read does with the bytes that it copies.
#[derive(Clone, Copy, Debug)]
pub enum Reading {
    /// Takes them out of the stream.
    Consume,
    /// Leaves them there, and starts after this many.
    Peek(usize),
}

/// The two directions of one end.
#[derive(Clone, Copy, Default)]
struct Shut {
    reading: bool,
    writing: bool,
}

pub struct Session {
    pub queues: Queues,
    peer: Hello,
    inflow: Inflow,
    outflow: Outflow,
    imports: Imports,
    exports: Exports<MemoryRegion>,
    /// Buffers that were mapped with no rights for the peer.
    private: Vec<MemoryRegion>,
    here: Shut,
    there: Shut,
    /// Why the connection carries nothing any more.
    broken: Option<Error>,
    /// Whether the last receive has completed. A send may fail before the receives that preceded it.
    is_flushed: bool,
    /// Whether the process is exiting. Its other threads then find no room, and no error.
    is_leaving: bool,
    /// Whether the program has closed it. Its other threads must not take that for the peer's end.
    is_closed: bool,
    batch: Vec<Completion>,
    waiters: Arc<Waiters>,
}

impl Session {
    pub fn new(queues: Queues, peer: Hello, waiters: Arc<Waiters>) -> Self {
        let own = queues.hello();
        let mut session = Self {
            queues,
            peer,
            inflow: Inflow::new(own.target, own.credits),
            outflow: Outflow::new(&peer),
            imports: Imports::default(),
            exports: Exports::new(peer.mappings),
            private: Vec::new(),
            here: Shut::default(),
            there: Shut::default(),
            broken: None,
            is_flushed: false,
            is_leaving: false,
            is_closed: false,
            batch: Vec::new(),
            waiters,
        };
        session.send_notices();
        session
    }

    /// Copies what has arrived. Gives 0 at the end of the stream.
    pub fn read(
        &mut self,
        into: &mut [u8],
        reading: Reading,
        watch: &mut Watch<'_>,
    ) -> Poll<Result<usize>> {
        self.check_open()?;
        let skip = if let Reading::Peek(skip) = reading { skip } else { 0 };
        let ready = |session: &Self| session.inflow.unread() > skip || session.has_last_byte();
        if !into.is_empty() && !self.wait(watch, ready) {
            return Poll::Pending;
        }
        let mut length = 0;
        for range in self.inflow.locate(skip, into.len()) {
            let start = length;
            length += range.len();
            self.queues.incoming.read(range.start, &mut into[start..length])?;
        }
        if let Reading::Consume = reading {
            self.inflow.consume(length);
            self.send_notices();
        }
        let is_cut_short =
            length == 0 && !into.is_empty() && !self.there.writing && !self.here.reading;
        Poll::Ready(self.broken.as_ref().filter(|_| is_cut_short).cloned().map_or(Ok(length), Err))
    }

    /// Sends as much as there is room for: into the stream, or to an `offset` that the peer mapped.
    /// Gives 0 if nothing is mapped there.
    pub fn write(
        &mut self,
        from: &[u8],
        offset: Option<u64>,
        watch: &mut Watch<'_>,
    ) -> Poll<Result<usize>> {
        self.check_open()?;
        let is_direct = offset.is_some();
        if is_direct {
            self.advance();
        }
        let ready = |session: &Self| session.room(is_direct) > 0 || !session.can_write();
        if !from.is_empty() && !self.wait(watch, ready) {
            return Poll::Pending;
        }
        let mut written = 0;
        while self.can_write() {
            let length = self.room(is_direct).min(from.len() - written).min(MOST_PER_WRITE) as u32;
            let place = match offset {
                _ if length == 0 => None,
                None => self.outflow.take(length),
                Some(offset) => self.imports.find(offset.saturating_add(written as u64)),
            };
            let Some(place) = place else { break };
            let bytes = &from[written..][..length.min(place.length) as usize];
            self.post(bytes, place, (!is_direct).then_some(Message::Data(length)));
            written += if self.broken.is_none() { bytes.len() } else { 0 };
        }
        let outcome = match &self.broken {
            _ if written > 0 || self.can_write() => Ok(written),
            _ if self.here.writing => Err(failure!(EPIPE, "the socket is shut down for writing")),
            Some(error) if !self.there.reading => Err(error.clone()),
            _ => Err(failure!(ECONNRESET, "the peer has closed the connection")),
        };
        self.advance();
        Poll::Ready(outcome)
    }

    pub fn readiness(&mut self, interest: Readiness, watch: &mut Watch<'_>) -> Readiness {
        self.advance();
        self.wait(watch, |session| !session.state().reported(interest).is_empty());
        self.state().reported(interest)
    }

    /// A count that grows with each arrival. `watch` ends at the next change.
    pub fn arrivals(&mut self, watch: &mut Watch<'_>) -> u64 {
        self.wait(watch, |_| false);
        self.inflow.received() + u64::from(self.has_last_byte())
    }

    pub fn shutdown(&mut self, how: Shutdown) {
        self.advance();
        let (before, was_heard) = (self.here, self.is_heard());
        self.here.reading |= how != Shutdown::Write;
        self.here.writing |= how != Shutdown::Read;
        if was_heard && self.here.writing && (self.here.reading || !before.writing) {
            // Once the peer has finished too, the end of writing is the end of the connection.
            self.here.reading |= self.there.writing;
            let message = if self.here.reading { Message::Disconnect } else { Message::Shutdown };
            self.post(&[], Span::default(), Some(message));
        }
        self.waiters.wake_all();
    }

    /// Finishes when the peer has all that was sent. Fails if some of it may never arrive, unless
    /// the peer has closed.
    pub fn settle(&mut self, watch: &mut Watch<'_>) -> Poll<Result<()>> {
        if !self.wait(watch, |session| session.owed() == 0) {
            return Poll::Pending;
        }
        let is_lost = !self.queues.staging.is_delivered() && !self.there.reading;
        Poll::Ready(self.broken.as_ref().filter(|_| is_lost).cloned().map_or(Ok(()), Err))
    }

    /// The requests that [`settle`](Self::settle) waits for.
    pub fn owed(&self) -> u32 {
        if self.is_flushed || self.there.reading { 0 } else { self.queues.staging.owed() }
    }

    /// The process is exiting. If `ends`, the peer is told that the stream is whole.
    pub fn leave(&mut self, ends: bool) {
        self.advance();
        if !mem::replace(&mut self.is_leaving, true) && ends && self.can_write() {
            self.post(&[], Span::default(), Some(Message::Shutdown));
        }
    }

    /// Ends the connection at once. What is on its way may be lost, and the peer reads an error.
    pub fn abort(&mut self) {
        self.is_closed = true;
        self.break_off(failure!(ECONNRESET, "this end has reset the stream"));
    }

    /// Ends both directions, and gives the program's buffers back.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.shutdown(Shutdown::Both);
        (self.exports, self.private) = (Exports::new(0), Vec::new());
    }

    /// Lets the peer write `region` at `offset`. With none, only keeps it.
    pub fn map(&mut self, region: MemoryRegion, offset: Option<u64>) -> Result<()> {
        let Some(offset) = offset else {
            self.private.push(region);
            return Ok(());
        };
        if !self.exports.insert(Mapping { offset, span: span_of(&region) }, region) {
            let most = self.peer.mappings;
            return Err(failure!(
                ENOMEM,
                "the peer takes {most} mappings: raise its RDMA_IOMAPSIZE"
            ));
        }
        self.send_notices();
        Ok(())
    }

    pub fn unmap(&mut self, address: u64, length: u64) -> Result<()> {
        let is_it = |region: &mut MemoryRegion| {
            (region.remote().address(), region.remote().len()) == (address, length)
        };
        let region = self.exports.remove(address, length);
        let region = region.or_else(|| self.private.extract_if(.., is_it).next());
        drop(
            region
                .ok_or_else(|| failure!(EINVAL, "{length} bytes at {address:#x} are not mapped"))?,
        );
        self.send_notices();
        Ok(())
    }

    /// The connection manager has ended the connection, and the queue pair is flushed.
    pub fn handle_end(&mut self, cause: Error) {
        self.advance();
        self.break_off(cause);
    }

    /// What broke the connection, unless that was just the peer going away.
    pub fn fault(&self) -> Option<&Error> {
        let is_fault = |error: &&Error| error.errno() != ferroce_types::Errno::ECONNRESET;
        self.broken.as_ref().filter(is_fault).filter(|_| !self.there.reading)
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        if self.is_closed { Err(failure!(EBADF, "it was closed during the call")) } else { Ok(()) }
    }

    fn has_last_byte(&self) -> bool {
        self.there.writing || self.here.reading || self.is_flushed
    }

    /// Whether the peer still takes messages from this end.
    fn is_heard(&self) -> bool {
        self.broken.is_none() && !self.there.reading && !(self.here.reading && self.here.writing)
    }

    fn can_write(&self) -> bool {
        self.is_heard() && !self.here.writing
    }

    /// Data waits for mappings, so that the peer knows of them by the time that it reads it.
    fn room(&self, is_direct: bool) -> usize {
        let is_held = self.exports.has_changes() || self.is_leaving;
        let room = if is_held { 0 } else { self.queues.staging.room() };
        if is_direct { room } else { room.min(self.outflow.room()) }
    }

    fn state(&self) -> Readiness {
        let (is_drained, mut state) = (self.inflow.unread() == 0, Readiness::empty());
        state.set(Readiness::READ, !is_drained || self.has_last_byte());
        state.set(Readiness::WRITE, self.room(false) > 0 || !self.can_write());
        state.set(Readiness::FINISHED, self.has_last_byte());
        state.set(Readiness::HUNG_UP, is_drained && self.has_last_byte() && !self.can_write());
        state.set(Readiness::FAILED, is_drained && self.fault().is_some());
        state
    }

    /// Whether `ready` holds. If it does not, `watch` ends at the next change.
    #[inline]
    fn wait(&mut self, watch: &mut Watch<'_>, ready: impl Fn(&Self) -> bool) -> bool {
        // Only a poll that finds nothing waiting has the device look for more.
        if ready(self) || self.advance() && (ready(self) || self.advance() && ready(self)) {
            return true;
        }
        if watch.will_sleep() {
            if let Err(error) = super::wait::rearm(&self.queues.completions) {
                self.fail(error);
                self.is_flushed = true;
            }
            self.advance();
            if ready(self) {
                return true;
            }
            watch.join(&self.waiters);
            watch.add_readable(self.queues.completions.channel().as_fd());
        }
        ready(self)
    }

    /// Acts on all completions that are there, and says whether anything changed.
    fn advance(&mut self) -> bool {
        let polled = self.queues.completions.poll_many(&mut self.batch, usize::MAX >> 1);
        if matches!(polled, Ok(0)) {
            return false;
        }
        let mut batch = mem::take(&mut self.batch);
        for completion in batch.drain(..) {
            if let Err(error) = self.handle_completion(&completion) {
                self.fail(error);
                self.is_flushed |= completion.id() == RECEIVE;
            }
        }
        self.batch = batch;
        if let Err(error) = polled {
            self.fail(error.into());
            self.is_flushed = true;
        }
        self.send_notices();
        self.waiters.wake_all();
        true
    }

    fn handle_completion(&mut self, completion: &Completion) -> Result<()> {
        if self.is_flushed && completion.id() == RECEIVE {
            return Ok(());
        }
        if completion.status() == CompletionStatus::Flushed {
            return Err(vanished());
        }
        completion.result()?;
        if completion.id() != RECEIVE {
            self.queues.staging.complete(completion.id());
            return Ok(());
        }
        let immediate = completion.immediate().ok_or(Violation("it sent no immediate data"))?;
        match Message::parse(immediate)? {
            Message::Data(length) if length as usize == completion.len() && !self.there.writing => {
                self.inflow.handle_data(length)?;
            }
            Message::Data(_) => Err(Violation("its data is late, or not of the stated size"))?,
            Message::Credit(limit) => {
                self.outflow.handle_credit(limit);
                if completion.len() > 0 {
                    self.outflow.handle_target(self.queues.target(self.outflow.next_entry())?)?;
                }
            }
            Message::Mapping(index) if index < self.queues.settings.mappings => {
                self.inflow.count_message();
                self.imports.handle_change(index, self.queues.mapping(index)?);
            }
            Message::Mapping(_) => Err(Violation("it mapped more buffers than the table holds"))?,
            Message::Shutdown => self.there.writing = true,
            Message::Disconnect => self.there = Shut { reading: true, writing: true },
            Message::Keepalive => {}
        }
        if self.broken.is_none()
            && let Err(error) = self.queues.post_receive()
        {
            self.fail(error);
        }
        Ok(())
    }

    /// Tells the peer of new room and mappings, as far as the send queue allows.
    fn send_notices(&mut self) {
        while self.is_heard()
            && self.queues.staging.has_room_for_grant()
            && let Some(grant) = self.inflow.poll_grant()
        {
            let message = Some(Message::Credit(grant.limit));
            match grant.target {
                Some((target, number)) => {
                    self.post(
                        &target.emit(self.peer.order),
                        self.peer.target_entry(number),
                        message,
                    );
                }
                None => self.post(&[], Span::default(), message),
            }
        }
        while self.exports.has_changes()
            && self.is_heard()
            && self.queues.staging.room() > 0
            && let Some((index, mapping)) = self.exports.poll_change()
        {
            let message = Some(Message::Mapping(index.into()));
            self.post(&mapping.emit(self.peer.order), self.peer.mapping_entry(index), message);
        }
    }

    #[inline]
    fn post(&mut self, bytes: &[u8], to: Span, message: Option<Message>) {
        if let Err(error) = self.queues.post(bytes, to, message) {
            self.fail(error);
        }
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        if self.broken.is_some() {
            return;
        }
        self.broken = Some(error);
        if let Some(error) = self.fault() {
            tracing::warn!("a stream has failed: {error}");
        }
        // This flushes the receives. The peer can write no more, and finds out when it tries.
        let flush = self.queues.queue_pair.modify(&QpAttributes::new().with_state(QpState::Error));
        self.is_flushed |= flush.is_err();
        self.waiters.wake_all();
    }

    fn break_off(&mut self, cause: Error) {
        self.broken.get_or_insert(cause);
        self.is_flushed = true;
        self.waiters.wake_all();
    }
}

pub fn vanished() -> Error {
    failure!(ECONNRESET, "the peer went away without closing the stream")
}
