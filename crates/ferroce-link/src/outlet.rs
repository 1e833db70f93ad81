//! The sending end of a lane. It never waits for the peer.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use ferroce_engine::BriefGuard;
use ferroce_transport::{Fault, Gather, Message, Outlet, Piece};
use ferroce_types::{Mtu, Tag};
use ferroce_wire::{Header, Operation, Psn, Service};
use rustc_hash::FxHashSet;

use crate::invitation::Guest;
use crate::ledger::{Chain, Ledger, Lent};
use crate::loan::{self, Loan};
use crate::peer::Lane;
use crate::record::{self, Kind, MOST_HEADER_BYTES, Record, is_one_sided, whole_lines};
use crate::ring::{Consumed, LINE, Rings, Wake};
use crate::{Peer, Segment, Socket, System, Words};

/// How far ahead of its records a sender takes the cache lines, so that its fence waits for none.
const PREFETCH: u64 = 4 * LINE as u64;

#[derive(Default)]
pub struct Outbound {
    /// The peer's position when last looked at. The ring is free up to there.
    pub seen: u64,
    pub ledger: Ledger,
    /// The queue pairs that found no room, in the order that they did.
    waiting: VecDeque<u32>,
    is_waiting: FxHashSet<u32>,
}

impl Outbound {
    /// Takes in the peer's position. Voids are noted now, since their stamps may be overwritten.
    #[inline(always)]
    pub fn see(&mut self, rings: &Rings<impl Words>, consumed: Consumed) {
        let position = consumed.position().min(rings.produced());
        if position > self.seen {
            if consumed.has_void() {
                self.note_voids(rings, position);
            }
            self.seen = position;
        }
    }

    #[cold]
    fn note_voids(&mut self, rings: &Rings<impl Words>, position: u64) {
        self.ledger.void(self.seen, position, |position| rings.is_void(position));
    }

    /// Shows the rounds whose turn it is to hear of the peer's position.
    #[inline(always)]
    pub fn show_oldest<S: System>(&mut self, lane: &Lane<S>) {
        let (position, qp) = self.ledger.oldest().unwrap_or((u64::MAX, 0));
        lane.oldest.0.store(position, Relaxed);
        lane.oldest.1.store(qp, Relaxed);
    }
}

/// The locked sending end. Dropping it wakes the peer if that sleeps.
pub struct Producer<'a, S: System> {
    pub peer: &'a Peer<S>,
    pub lane: &'a Lane<S>,
    pub index: usize,
    pub outbound: BriefGuard<'a, Outbound>,
    /// Whether anything has been published, and whether only the invited program need see it.
    is_invited: Option<bool>,
    guest: Option<&'a Guest<S>>,
    has_claimed: bool,
}

impl<'a, S: System> Producer<'a, S> {
    #[inline(always)]
    pub fn new(peer: &'a Peer<S>, index: usize) -> Self {
        let lane = &peer.lanes[index];
        let outbound = lane.outbound.lock();
        Self { peer, lane, index, outbound, is_invited: None, guest: None, has_claimed: false }
    }

    /// Data leaves this much of the ring to answers and MADs.
    #[inline(always)]
    fn reserve(&self) -> usize {
        self.lane.rings.shared().ring_bytes() / 16
    }

    /// Whether a record with `body` bytes after its header fits, with `reserve` bytes to spare.
    #[inline(always)]
    pub fn fits(&mut self, body: usize, reserve: usize) -> bool {
        let rings = &self.lane.rings;
        // It may have to skip the end of the ring, which is shorter than itself.
        let end = rings.produced() + (2 * (MOST_HEADER_BYTES + LINE + body) + reserve) as u64;
        let needed = end.saturating_sub(rings.shared().ring_bytes() as u64);
        self.outbound.seen >= needed || self.has_reached(needed)
    }

    /// Whether the peer has by now consumed all before `position`.
    #[inline(never)]
    fn has_reached(&mut self, position: u64) -> bool {
        let rings = &self.lane.rings;
        self.outbound.see(rings, Consumed(self.lane.heard.load(Acquire)));
        if self.outbound.seen < position {
            self.outbound.see(rings, rings.peer_consumed());
        }
        self.outbound.seen >= position
    }

    /// Writes the header of a record that fits with `body` bytes. Returns the size of the header.
    #[inline(always)]
    fn begin(&mut self, record: &Record, header: &Header, body: usize) -> usize {
        let (rings, header_bytes) = (&self.lane.rings, record.header_bytes(header));
        if header_bytes + body > rings.before_end(rings.produced()) {
            self.skip();
        }
        let start = rings.outgoing_offset(rings.produced());
        let line = rings.shared().line(start);
        record.encode(header, rings.consumed(), |index, word| {
            line.get(index)
                .unwrap_or_else(|| rings.shared().word(start + 8 * index))
                .store(word, Relaxed);
        });
        header_bytes
    }

    #[cold]
    fn skip(&mut self) {
        let (rings, position) = (&self.lane.rings, self.lane.rings.produced());
        let line = rings.shared().line(rings.outgoing_offset(position));
        let put = |index: usize, word| line[index].store(word, Relaxed);
        Record::notice(Kind::Skip).encode(&Header::default(), rings.consumed(), put);
        rings.publish(position + rings.before_end(position) as u64);
        self.is_invited.get_or_insert(true);
    }

    /// Writes a record that fits, with its payload. Returns where it ends.
    #[inline(always)]
    pub fn write(
        &mut self,
        record: &Record,
        header: &Header,
        payload: impl Gather<S::Memory>,
    ) -> Result<u64, Fault> {
        let header_bytes = self.begin(record, header, record.length as usize);
        let rings = &self.lane.rings;
        let mut next = rings.outgoing_offset(rings.produced()) + header_bytes;
        payload.for_each(
            #[inline(always)]
            |piece| {
                rings.shared().write(next, &piece)?;
                next += piece.length();
                Ok(())
            },
        )?;
        Ok(rings.produced() + whole_lines(header_bytes + record.length as usize) as u64)
    }

    /// Publishes the record that has been written. One that `completes` a receive may claim an
    /// invitation.
    #[inline(always)]
    pub fn publish(&mut self, end: u64, is_one_sided: bool, completes: bool) {
        let rings = &self.lane.rings;
        match self.guest.filter(|_| completes) {
            Some(guest) => {
                self.is_invited.get_or_insert(true);
                // Only once, since it rings once, though the peer may arm again meanwhile.
                self.has_claimed = self.has_claimed
                    || rings.control.peer_wake() == Wake::UnlessInvited && guest.claim();
            }
            None => self.is_invited = Some(false),
        }
        if is_one_sided {
            self.lane.one_sided_end.store(end, Relaxed);
        }
        rings.publish(end);
    }

    /// The next queue pair that waits for room, if half of the ring is free.
    pub fn next_waiting(&mut self) -> Option<u32> {
        let (rings, half) = (&self.lane.rings, self.lane.rings.shared().ring_bytes() as u64 / 2);
        if self.outbound.waiting.is_empty() {
            self.lane.blocked.store(false, SeqCst);
            return None;
        }
        if !self.has_reached(rings.produced().saturating_sub(half)) {
            rings.await_all();
            self.has_reached(rings.produced().saturating_sub(half)).then_some(())?;
        }
        let qp = self.outbound.waiting.pop_front()?;
        self.outbound.is_waiting.remove(&qp);
        Some(qp)
    }

    /// How many queue pairs wait for room.
    pub fn waiting(&self) -> usize {
        self.outbound.waiting.len()
    }
}

impl<S: System> Drop for Producer<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(is_invited) = self.is_invited {
            let wake = self.lane.rings.announce();
            if wake != Wake::Never || self.has_claimed {
                let may_spare = is_invited && wake == Wake::UnlessInvited;
                wake_peer(self.peer, self.guest, self.has_claimed, may_spare);
            }
        }
    }
}

/// Wakes the peer's program if that was claimed, and its progress thread unless the program will do.
#[inline(never)]
fn wake_peer<S: System>(
    peer: &Peer<S>,
    guest: Option<&Guest<S>>,
    has_claimed: bool,
    may_spare: bool,
) {
    let is_spared = may_spare && guest.is_some_and(Guest::is_expected);
    if let Some(guest) = guest.filter(|_| has_claimed) {
        guest.ring();
    }
    if !is_spared && peer.control().take_wake() {
        peer.socket().ring();
    }
}

/// What a queue pair remembers of the records that it has sent on its lane.
#[derive(Debug, Default)]
pub struct Account {
    pub chain: Chain,
    /// Where the last of its records ends that is not in the ledger.
    pub end: u64,
    /// Where the last ends whose acknowledgement it waits for.
    pub awaited: u64,
    /// Where its last lent answer to a READ ends.
    pub answer_end: u64,
    /// Whether it wants each ACK as a packet.
    pub is_explicit: bool,
}

/// The sending end of a lane, for one queue pair.
pub struct LocalOutlet<'a, S: System> {
    producer: Producer<'a, S>,
    account: &'a mut Account,
    source_qp: u32,
    /// Past this position it waits its turn, so that no call holds its locks for long.
    limit: u64,
    lending: bool,
}

impl<'a, S: System> LocalOutlet<'a, S> {
    #[inline(always)]
    pub(crate) fn new(
        mut producer: Producer<'a, S>,
        account: &'a mut Account,
        guest: Option<&'a Guest<S>>,
        source_qp: u32,
    ) -> Self {
        producer.guest = guest;
        let rings = &producer.lane.rings;
        let limit = rings.produced() + rings.shared().ring_bytes() as u64;
        Self { producer, account, source_qp, limit, lending: false }
    }

    /// Enters the record that has been written in the ledger.
    #[inline(always)]
    fn enter(&mut self, end: u64, last: Option<Psn>, loan: Option<Lent>, is_awaited: bool) {
        let (Producer { lane, outbound, .. }, account) = (&mut self.producer, &mut *self.account);
        let position = lane.rings.produced();
        if outbound.ledger.is_empty() {
            lane.oldest.0.store(position, Relaxed);
            lane.oldest.1.store(self.source_qp, Relaxed);
        }
        outbound.ledger.push(&mut account.chain, self.source_qp, position, last, loan);
        if is_awaited {
            account.awaited = end;
            lane.rings.await_up_to(end);
        }
    }

    /// Whether the queue pair can send `body` bytes, and the peer has consumed all before `behind`.
    fn has_room(&mut self, body: usize, behind: u64) -> bool {
        // One that waits is resumed once there is much room, and does not look for each line.
        let Outbound { is_waiting, .. } = &*self.producer.outbound;
        (is_waiting.is_empty() || !is_waiting.contains(&self.source_qp))
            && (self.has_room_now(body, behind) || self.wait_for_room(body, behind))
    }

    fn has_room_now(&mut self, body: usize, behind: u64) -> bool {
        let producer = &mut self.producer;
        let produced = producer.lane.rings.produced();
        let behind = if produced > self.limit { produced } else { behind };
        producer.peer.backlog.is_empty()
            && producer.fits(body, producer.reserve())
            && (producer.outbound.seen >= behind || producer.has_reached(behind))
    }

    #[cold]
    fn wait_for_room(&mut self, body: usize, behind: u64) -> bool {
        self.producer.lane.blocked.store(true, SeqCst);
        self.producer.lane.rings.await_all();
        let has_room = self.has_room_now(body, behind);
        let outbound = &mut *self.producer.outbound;
        if !has_room && outbound.is_waiting.insert(self.source_qp) {
            outbound.waiting.push_back(self.source_qp);
        }
        has_room
    }

    #[inline(always)]
    fn room_to_copy(&mut self, wanted: u32, behind: u64) -> Option<u32> {
        let length = wanted.min(self.producer.lane.rings.shared().shape().most_copied);
        self.lending = false;
        self.has_room(length as usize, behind).then_some(length)
    }

    fn room_for_loan(&mut self, wanted: u32) -> Option<u32> {
        self.lending = self.has_room(loan::size(loan::MOST_PIECES), 0);
        self.lending.then(|| wanted.min(self.producer.lane.rings.shared().shape().most_lent))
    }

    fn is_worth_lending(&self, wanted: u32) -> bool {
        wanted >= self.producer.lane.rings.shared().shape().least_lent
    }

    fn can_lend(&self) -> bool {
        self.producer.peer.control().peer_borrows() && self.producer.peer.socket().is_trusted()
    }

    /// Writes a record with the addresses of its payload. Returns where it ends.
    #[inline(never)]
    fn lend(
        &mut self,
        record: &Record,
        header: &Header,
        payload: impl Gather<S::Memory>,
    ) -> Result<(u64, Lent), Fault> {
        let record = Record { kind: Kind::Lent, ..*record };
        let header_bytes = self.producer.begin(&record, header, loan::size(loan::MOST_PIECES));
        let rings = &self.producer.lane.rings;
        let position = rings.produced();
        let offset = rings.outgoing_offset(position) + header_bytes;
        let (size, key) =
            Loan::<S> { rings, position, offset }.describe(self.producer.peer.socket(), payload)?;
        let end = position + whole_lines(header_bytes + size) as u64;
        if header.operation == Operation::ReadResponse {
            self.account.answer_end = end;
        }
        Ok((end, Lent { description: offset as u32, key }))
    }
}

impl<S: System> Outlet<S::Memory> for LocalOutlet<'_, S> {
    #[inline(always)]
    fn room(&mut self, wanted: u32) -> Option<u32> {
        self.room_to_copy(wanted, 0)
    }

    #[inline]
    fn room_to_lend(&mut self, wanted: u32) -> Option<u32> {
        if self.is_worth_lending(wanted) && self.can_lend() {
            return self.room_for_loan(wanted);
        }
        self.room(wanted)
    }

    /// A lent answer takes its data when it is pulled, so the next is lent too, or waits for that.
    fn room_to_answer(&mut self, wanted: u32, may_lend: bool) -> Option<u32> {
        let behind = self.account.answer_end;
        if may_lend
            && self.can_lend()
            && (self.is_worth_lending(wanted) || !self.producer.has_reached(behind))
        {
            return self.room_for_loan(wanted);
        }
        self.room_to_copy(wanted, behind)
    }

    #[inline(always)]
    fn send_message(&mut self, message: &Message, payload: Piece<'_, S::Memory>) -> bool {
        let Producer { peer, lane, .. } = self.producer;
        let (rings, length) = (&lane.rings, payload.length());
        let header_bytes = record::message_bytes(message, length as u32);
        let (position, size) = (rings.produced(), whole_lines(header_bytes + length));
        let (shared, end) = (rings.shared(), position + size as u64);
        let most = shared.ring_bytes() - self.producer.reserve();
        let has_room = length <= shared.shape().most_copied as usize
            && size <= rings.before_end(position)
            && end - self.producer.outbound.seen <= most as u64
            && peer.backlog.is_empty();
        let start = rings.outgoing_offset(position);
        if !has_room || shared.write(start + header_bytes, &payload).is_err() {
            return false;
        }
        let line = shared.line(start);
        record::encode_message(message, length as u32, rings.consumed(), |index, word| {
            line[index].store(word, Relaxed)
        });
        let last = message.psn.after(message.mtu.packets(length as u32));
        self.enter(end, Some(last), None, message.ack_request);
        let completes = message.remote.is_none() || message.immediate.is_some();
        self.producer.publish(end, !completes, completes);
        shared.prefetch(rings.outgoing_offset(end + PREFETCH));
        true
    }

    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<S::Memory>,
    ) -> Result<(), Fault> {
        let is_store = matches!(header.operation, Operation::Send | Operation::Write);
        let implies_ack = is_store && header.service != Service::Uc && !self.account.is_explicit;
        let record =
            Record { length, burst_mtu: Some(mtu), implies_ack, ..Record::notice(Kind::Copied) };
        if length == 0 && !implies_ack {
            // No room was asked for, so where it will end may not be known.
            let peer = self.producer.peer;
            peer.backlog.send(&mut self.producer, &record, header, &[]);
            let is_kept = !peer.backlog.is_empty();
            self.account.end = if is_kept { u64::MAX } else { self.producer.lane.rings.produced() };
            return Ok(());
        }
        let (end, loan) = match std::mem::take(&mut self.lending) {
            true => self.lend(&record, header, payload).map(|(end, loan)| (end, Some(loan)))?,
            false => (self.producer.write(&record, header, payload)?, None),
        };
        if implies_ack || loan.is_some() {
            let last = implies_ack.then(|| header.psn.after(mtu.packets(length)));
            self.enter(end, last, loan, implies_ack && header.ack_request);
        } else {
            self.account.end = end;
        }
        let completes =
            header.last && (header.operation == Operation::Send || header.tag != Tag::None);
        self.producer.publish(end, is_one_sided(header), completes && loan.is_none());
        Ok(())
    }
}
