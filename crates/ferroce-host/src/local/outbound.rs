//! The sending end of a local link. It never waits for the peer.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use ferroce_engine::{BriefGuard, Origin, Parcel};
use ferroce_transport::{Fault, Gather, Outlet, Piece};
use ferroce_types::Mtu;
use ferroce_wire::{Header, MANAGEMENT_QP};
use rustc_hash::FxHashSet;

use super::record::{self, Kind, MOST_HEADER_BYTES, Record};
use super::ring::{LINE, Parked, RING_BYTES, Rings};
use super::{Lane, Peer, loan};
use crate::Region;
use crate::progress::is_one_sided;

/// The largest payload in one record: small enough that both sides copy at once.
pub const MOST_COPIED: u32 = 16 << 10;
/// From this size on, one copy by the kernel beats two through the ring.
const LEAST_LENT: u32 = 64 << 10;
/// A pull holds the receiver's queue pair, so it is kept to a fraction of a millisecond.
pub const MOST_LENT: u32 = 1 << 20;
/// Data leaves this much of the ring to acknowledgements and management datagrams.
const RESERVE: usize = 16 << 10;
/// How far ahead of a stream the cache lines are taken.
const PREFETCH: u64 = 4 * LINE as u64;
/// Datagrams are dropped once this much waits for a peer that does not read; answers at twice that.
const MOST_BACKLOG_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Outbound {
    /// The peer's position when last read, which is seldom.
    peer_consumed: u64,
    /// Records that cannot be refused and did not fit.
    backlog: VecDeque<Kept>,
    backlog_bytes: usize,
    /// The queue pairs that found no room, in the order that they did.
    waiting: Vec<u32>,
    is_waiting: FxHashSet<u32>,
    lent: VecDeque<Lent>,
    /// Where the last one-sided request ends.
    one_sided_end: u64,
    /// The peer's position when it was last nudged.
    nudged_at: Option<u64>,
    /// The acknowledgement that the next record carries.
    parked: Option<Parked>,
}

type Kept = (Record, Header, Box<[u8]>);

/// A piece of memory that a record in the ring refers to.
struct Lent {
    position: u64,
    description: usize,
    source_qp: u32,
    key: u32,
}

/// The locked sending end. Dropping it wakes the peer if that sleeps.
pub struct LocalOutlet<'a> {
    peer: &'a Peer,
    lane: &'a Lane,
    outbound: BriefGuard<'a, Outbound>,
    source_qp: u32,
    lending: bool,
    streaming: bool,
    expects_answer: bool,
    start: u64,
    /// Where to note how far it has written.
    end: Option<&'a AtomicU64>,
}

impl Peer {
    #[inline]
    pub fn open<'a>(&'a self, lane: &'a Lane, source_qp: u32) -> LocalOutlet<'a> {
        let outbound = lane.outbound.lock();
        LocalOutlet {
            peer: self,
            lane,
            outbound,
            source_qp,
            lending: false,
            streaming: false,
            expects_answer: false,
            start: lane.rings.produced(),
            end: None,
        }
    }

    pub fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        let Parcel { header, flow, payload, origin } = *parcel;
        if header.destination_qp == MANAGEMENT_QP {
            self.lanes()[1..].iter().for_each(|lane| lane.rings.mark_before_mad());
        }
        let length = payload.len() as u32;
        let record = Record {
            kind: Kind::Copied,
            length,
            burst_mtu: None,
            origin,
            flow: Some(*flow),
            streaming: false,
        };
        !self.is_dead()
            && self.open(&self.lanes[0], 0).send_or_keep(
                &record,
                header,
                payload,
                MOST_BACKLOG_BYTES,
            )
    }

    pub fn bounce(&self, destination_qp: u32) {
        self.open(&self.lanes[0], 0).send_or_keep(
            &Record::notice(Kind::Bounce),
            &Header { destination_qp, ..Header::default() },
            &[],
            2 * MOST_BACKLOG_BYTES,
        );
    }

    /// Wakes a peer that seemed to be polling, but leaves records unread. Unless `impatient`, only
    /// for one-sided requests, which its program may never poll for.
    pub fn nudge(&self, lane: &Lane, impatient: bool) {
        let Some(mut outbound) = lane.outbound.try_lock() else { return };
        let awaited = if impatient { lane.rings.produced() } else { outbound.one_sided_end };
        if outbound.peer_consumed < awaited {
            let before = outbound.peer_consumed;
            outbound.refresh(&lane.rings);
            let now = outbound.peer_consumed;
            let stuck = now < awaited && (now == before || !impatient);
            if stuck
                && !lane.rings.peer_is_pulling()
                && outbound.nudged_at.replace(now) != Some(now)
            {
                drop(outbound);
                self.ring_doorbell();
            }
        }
    }

    /// Tells the peer that its ring has room. If ours is full, the peer has cause to look anyway.
    pub(super) fn announce_room(&self, lane: &Lane) {
        let _ = self.open(lane, 0).write(
            &Record::notice(Kind::Room),
            &Header::default(),
            [].as_slice(),
            0,
        );
    }

    /// Sends what was kept back, and returns the queue pairs that may try again.
    pub(super) fn unblock(&self, lane: &Lane) -> Vec<u32> {
        let mut outlet = self.open(lane, 0);
        if !outlet.outbound.backlog.is_empty() {
            outlet.block();
            outlet.flush_backlog();
            if !outlet.outbound.backlog.is_empty() {
                return Vec::new();
            }
        }
        lane.blocked.store(false, Ordering::Relaxed);
        outlet.outbound.is_waiting.clear();
        // The first gets the most room, so they take turns at being first.
        let mut waiting = std::mem::take(&mut outlet.outbound.waiting);
        let first = waiting.len().min(1);
        waiting.rotate_left(first);
        waiting
    }
}

impl Lane {
    /// Takes back what `source_qp` has lent: under `key`, or all of it.
    pub fn revoke(&self, source_qp: u32, key: Option<u32>) {
        let mut outbound = self.outbound.lock();
        if outbound.lent.is_empty() {
            return;
        }
        outbound.refresh(&self.rings);
        for lent in &outbound.lent {
            if lent.source_qp == source_qp && key.is_none_or(|key| key == lent.key) {
                self.rings
                    .shared
                    .word(lent.description + loan::REVOKED)
                    .store(1, Ordering::Relaxed);
            }
        }
        // The receiver looks again after it has pulled, so it sees this before any reuse.
        fence(Ordering::SeqCst);
    }
}

impl Outbound {
    fn refresh(&mut self, rings: &Rings) {
        self.peer_consumed = self.peer_consumed.max(rings.peer_consumed());
        while self.lent.pop_front_if(|lent| lent.position < self.peer_consumed).is_some() {}
    }
}

impl<'a> LocalOutlet<'a> {
    #[inline]
    pub(super) fn noting_end(mut self, end: &'a AtomicU64) -> Self {
        self.end = Some(end);
        self
    }

    /// Leaves an ACK for the program's answer to carry, which saves the peer a cache miss. A peer
    /// that tires of waiting, goes to sleep or outlives this process fetches it.
    #[inline]
    fn park(&mut self, header: &Header) -> bool {
        let outbound = &mut *self.outbound;
        let is_free = outbound.parked.is_none() && outbound.backlog.is_empty();
        let Some(parked) = record::park(header).filter(|_| is_free) else { return false };
        outbound.parked = self.lane.rings.park(parked).then_some(parked);
        outbound.parked.is_some()
    }

    /// Whether a record of `size` bytes fits, with `reserve` bytes to spare.
    #[inline(always)]
    fn fits(&mut self, size: usize, reserve: usize) -> bool {
        let rings = &self.lane.rings;
        let position = rings.produced();
        let before_end = RING_BYTES - position as usize % RING_BYTES;
        let needed = size + reserve + if size > before_end { before_end } else { 0 };
        let fits = |consumed: u64| (position - consumed) as usize + needed <= RING_BYTES;
        fits(self.outbound.peer_consumed) || {
            self.outbound.refresh(rings);
            fits(self.outbound.peer_consumed)
        }
    }

    /// Writes a record's header, if it fits with `body` bytes after it. Returns the offsets of the
    /// record and of its body.
    #[inline(always)]
    fn begin(
        &mut self,
        record: &Record,
        header: &Header,
        body: usize,
        reserve: usize,
    ) -> Option<(usize, usize)> {
        let carries = self.outbound.parked.is_some();
        let size = (record.header_bytes(header, carries) + body).next_multiple_of(LINE);
        if !self.fits(size, reserve) {
            return None;
        }
        let rings = &self.lane.rings;
        let before_end = RING_BYTES - rings.produced() as usize % RING_BYTES;
        if size > before_end {
            write_header(
                rings,
                &Record::notice(Kind::Skip),
                &Header::default(),
                self.outbound.parked.take(),
            );
            rings.publish(before_end);
        }
        Some(write_header(rings, record, header, self.outbound.parked))
    }

    #[inline(always)]
    fn publish(&mut self, header: &Header, start: usize, end: usize) {
        let rings = &self.lane.rings;
        rings.publish((end - start).next_multiple_of(LINE));
        self.outbound.parked = None;
        if is_one_sided(header) {
            self.outbound.one_sided_end = rings.produced();
        }
    }

    /// Writes a record with its payload. Returns false if it does not fit.
    #[inline(always)]
    fn write(
        &mut self,
        record: &Record,
        header: &Header,
        payload: impl Gather<Region>,
        reserve: usize,
    ) -> Result<bool, Fault> {
        let Some((start, body)) = self.begin(record, header, record.length as usize, reserve)
        else {
            return Ok(false);
        };
        let shared = &self.lane.rings.shared;
        let mut end = body;
        payload.for_each(|piece| {
            shared.write(end, &piece)?;
            end += piece.length();
            Ok(())
        })?;
        self.publish(header, start, end);
        Ok(true)
    }

    fn lend(
        &mut self,
        record: &Record,
        header: &Header,
        payload: impl Gather<Region>,
    ) -> Result<(), Fault> {
        let most = loan::size(loan::MOST_PIECES);
        let (start, description) = self.begin(record, header, most, 0).ok_or(Fault::Local)?;
        let rings = &self.lane.rings;
        let put =
            |offset, value| rings.shared.word(description + offset).store(value, Ordering::Relaxed);
        let (position, source_qp) = (rings.produced(), self.source_qp);
        let lent = &mut self.outbound.lent;
        let (lent_before, mut pieces) = (lent.len(), 0);
        let gathered = payload.for_each(|piece| {
            let Piece::Memory { memory, offset, length, key } = piece else {
                return Err(Fault::Local);
            };
            put(loan::size(pieces), memory.lend(offset, length as usize)?);
            put(loan::size(pieces) + 8, length.into());
            pieces += 1;
            lent.push_back(Lent { position, description, source_qp, key });
            Ok(())
        });
        gathered.inspect_err(|_| lent.truncate(lent_before))?;
        put(loan::REVOKED, 0);
        put(loan::PIECE_COUNT, pieces as u64);
        self.publish(header, start, description + loan::size(pieces));
        self.lane.lent_until.store(self.lane.rings.produced(), Ordering::Relaxed);
        Ok(())
    }

    /// Sends a record now, or once there is room. Returns false if too much waits already.
    #[inline]
    fn send_or_keep(
        &mut self,
        record: &Record,
        header: &Header,
        payload: &[u8],
        most_backlog: usize,
    ) -> bool {
        self.outbound.backlog.is_empty() && self.write(record, header, payload, 0) == Ok(true)
            || self.keep(record, header, payload, most_backlog)
    }

    #[cold]
    fn keep(
        &mut self,
        record: &Record,
        header: &Header,
        payload: &[u8],
        most_backlog: usize,
    ) -> bool {
        let kept = self.outbound.backlog_bytes < most_backlog;
        if kept {
            self.outbound.backlog_bytes += size_of::<Kept>() + payload.len();
            self.outbound.backlog.push_back((*record, *header, payload.into()));
        }
        self.block();
        self.flush_backlog();
        kept
    }

    fn flush_backlog(&mut self) {
        while let Some((record, header, payload)) = self.outbound.backlog.pop_front() {
            if self.write(&record, &header, &*payload, 0) != Ok(true) {
                return self.outbound.backlog.push_front((record, header, payload));
            }
            self.outbound.backlog_bytes -= size_of::<Kept>() + payload.len();
        }
        self.outbound.backlog.shrink_to(64);
    }

    /// Asks to hear of room. The caller must then look once more.
    fn block(&mut self) {
        self.lane.blocked.store(true, Ordering::Relaxed);
        self.lane.rings.request_room();
    }

    #[inline]
    fn has_room_for(&mut self, body: usize) -> bool {
        let size = (MOST_HEADER_BYTES + body).next_multiple_of(LINE);
        self.outbound.backlog.is_empty() && self.fits(size, RESERVE) || self.wait_for_room(size)
    }

    #[cold]
    fn wait_for_room(&mut self, size: usize) -> bool {
        self.block();
        self.flush_backlog();
        let room = self.outbound.backlog.is_empty() && self.fits(size, RESERVE);
        if !room && self.outbound.is_waiting.insert(self.source_qp) {
            self.outbound.waiting.push(self.source_qp);
        }
        room
    }
}

#[inline(always)]
fn write_header(
    rings: &Rings,
    record: &Record,
    header: &Header,
    parked: Option<Parked>,
) -> (usize, usize) {
    let start = rings.outgoing_offset(rings.produced());
    let mut next = start + 8;
    record.encode(header, parked, |word| {
        rings.shared.word(next).store(word, Ordering::Relaxed);
        next += 8;
    });
    (start, next)
}

impl Outlet<Region> for LocalOutlet<'_> {
    #[inline]
    fn room(&mut self, wanted: u32) -> Option<u32> {
        let length = wanted.min(MOST_COPIED);
        self.lending = false;
        self.has_room_for(length as usize).then_some(length)
    }

    #[inline]
    fn room_to_lend(&mut self, wanted: u32) -> Option<u32> {
        if wanted < LEAST_LENT || !self.lane.rings.peer_borrows() {
            return self.room(wanted);
        }
        self.lending = self.has_room_for(loan::size(loan::MOST_PIECES));
        self.lending.then_some(wanted.min(MOST_LENT))
    }

    #[inline]
    fn expect_more(&mut self) {
        self.streaming = true;
    }

    #[inline]
    fn expect_answer(&mut self) {
        self.expects_answer = true;
    }

    #[inline(always)]
    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<Region>,
    ) -> Result<(), Fault> {
        let kind = if std::mem::take(&mut self.lending) { Kind::Lent } else { Kind::Copied };
        let record = Record {
            kind,
            length,
            burst_mtu: Some(mtu),
            origin: Origin::Local,
            flow: None,
            streaming: self.streaming,
        };
        if kind == Kind::Lent {
            self.lend(&record, header, payload)
        } else if length == 0 {
            if !(self.expects_answer && self.park(header)) {
                self.send_or_keep(&record, header, &[], 2 * MOST_BACKLOG_BYTES);
            }
            Ok(())
        } else {
            // `room` has said that it fits.
            self.write(&record, header, payload, 0)?.then_some(()).ok_or(Fault::Local)
        }
    }
}

impl Drop for LocalOutlet<'_> {
    #[inline]
    fn drop(&mut self) {
        let rings = &self.lane.rings;
        if let Some(end) = self.end {
            // Where a record in the backlog will end is not known.
            let waiting = if self.outbound.backlog.is_empty() { 0 } else { u64::MAX };
            end.store(rings.produced() | waiting, Ordering::Relaxed);
        }
        if rings.produced() != self.start {
            if rings.take_wake(self.outbound.one_sided_end > self.start) {
                self.peer.ring_doorbell();
            }
            // A lone message must not do this: the peer would miss its cache on the line after it.
            if self.streaming {
                for ahead in (0..PREFETCH).step_by(LINE) {
                    rings
                        .shared
                        .prefetch_for_writing(rings.outgoing_offset(rings.produced() + ahead));
                }
            }
        }
    }
}
