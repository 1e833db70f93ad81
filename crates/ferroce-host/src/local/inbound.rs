//! The receiving end of a local link.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferroce_engine::{Arrival, Dispatch, DropCause, Engine, Inbox, Poller};
use ferroce_transport::{Fault, Payload};
use ferroce_wire::{Header, MANAGEMENT_QP};

use super::loan::{self, Loan};
use super::outbound::{MOST_COPIED, MOST_LENT};
use super::record::{self, Kind, Record};
use super::ring::{LINE, Parked, RING_BYTES, Rings};
use super::{Lane, Peer};
use crate::progress::{Round, Watched};
use crate::{Host, Region};

/// A round ends after this much, so that acknowledgements flow and other links get their turn.
const ROUND_BYTES: usize = 64 << 10;
const COST_OF_A_RECORD: usize = 1 << 10;
/// After this many rounds for one thread's queue pairs, the other threads leave a lane alone.
const ROUNDS_TO_SETTLE: u32 = 8;

#[derive(Default)]
pub struct Inbound {
    dispatch: Dispatch<Host>,
    bounced: Vec<u32>,
    /// The thread that the last rounds were for, and how many of them.
    streak: (Poller, u32),
    corrupt: bool,
}

/// How hard a round tries.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Manner {
    Quick,
    /// It also fetches a parked acknowledgement.
    Thorough,
    /// It also waits for another thread that is already receiving.
    Insistent,
}

impl Peer {
    /// Handles one round of what has arrived on a lane.
    #[inline]
    pub fn receive(&self, lane: &Lane, engine: &Arc<Engine<Host>>, manner: Manner) -> Round {
        let mut guard = match lane.inbound.try_lock() {
            Some(inbound) => inbound,
            None if manner == Manner::Insistent => lane.inbound.lock(),
            None => return Round::default(),
        };
        let Inbound { dispatch, bounced, streak, corrupt } = &mut *guard;
        if *corrupt {
            return Round::default();
        }
        let borrows = *self.borrows.get_or_init(|| self.try_borrowing());
        let mut inbox = RingInbox::new(self, lane, borrows, manner, bounced);
        let mut round = Round::default();
        loop {
            let mut watched = Watched::new(&mut inbox);
            engine.receive(dispatch, &mut watched);
            round |= watched.round;
            if inbox.turn != Turn::OtherLanes {
                break;
            }
            let others = self.empty_other_lanes(engine);
            if others.worked {
                // The MAD ends this round.
                inbox.budget = 1;
            }
            round |= others;
            inbox.turn = Turn::Management;
        }
        round.worked |= inbox.budget < ROUND_BYTES;
        round.caught_up_with_stream = inbox.record.streaming && inbox.budget > ROUND_BYTES / 2;
        if inbox.corrupt {
            *corrupt = true;
            tracing::error!(
                "process {} corrupted its ring, so its link ends",
                self.credentials.process
            );
            engine.drops().count(DropCause::Malformed);
            self.sever();
        }
        while let Some(qp_number) = bounced.pop() {
            engine.handle_bounce(qp_number);
        }
        let poller = dispatch.poller();
        *streak = (poller, if streak.0 == poller { streak.1.saturating_add(1) } else { 0 });
        lane.set_reader(if streak.1 >= ROUNDS_TO_SETTLE { poller } else { Poller::ANY });
        drop(guard);

        if round.worked && lane.rings.take_room_request() {
            self.announce_room(lane);
        }
        if lane.blocked.load(Ordering::Relaxed) {
            let before = lane.rings.produced();
            self.unblock(lane).into_iter().for_each(|qp_number| engine.resume(qp_number));
            round.worked |= lane.rings.produced() != before;
            round.serving = lane.blocked.load(Ordering::Relaxed) && round.worked;
        }
        round
    }

    /// Delivers what was sent before a MAD, so that no disconnect overtakes a message.
    #[cold]
    fn empty_other_lanes(&self, engine: &Arc<Engine<Host>>) -> Round {
        let mut total = Round::default();
        for lane in &self.lanes()[1..] {
            let end = lane.rings.before_mad();
            while lane.rings.consumed() < end {
                let before = lane.rings.consumed();
                total |= self.receive(lane, engine, Manner::Insistent);
                if lane.rings.consumed() == before {
                    break;
                }
            }
            // An acknowledgement may be parked behind those, or carried by the next record.
            if lane.has_work(Poller::ANY) {
                total |= self.receive(lane, engine, Manner::Insistent);
            }
        }
        total
    }

    #[cold]
    fn try_borrowing(&self) -> bool {
        let process = self.credentials.process;
        // A payload that is to be recorded must be in the ring.
        if self.first_rings().captures()[0] != 0 {
            return false;
        }
        let borrows =
            self.credentials.is_same_user() && loan::can_borrow(self.first_rings(), process);
        if !borrows {
            tracing::info!(
                "the memory of process {process} cannot be read, so its data is copied twice"
            );
        }
        self.first_rings().set_borrows(borrows);
        borrows
    }
}

/// The records of one round.
pub(super) struct RingInbox<'a> {
    peer: &'a Peer,
    rings: &'a Rings,
    borrows: bool,
    manner: Manner,
    turn: Turn,
    bounced: &'a mut Vec<u32>,
    budget: usize,
    record: Record,
    header: Header,
    /// Set while `record` is the oldest.
    place: Option<Place>,
    pub(super) corrupt: bool,
}

/// What must be delivered next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Any,
    OtherLanes,
    /// The MAD that waited for the other lanes.
    Management,
}

#[derive(Clone, Copy, Default)]
struct Place {
    /// 0 for an acknowledgement that was parked.
    size: usize,
    body: usize,
    pieces: usize,
}

impl<'a> RingInbox<'a> {
    #[inline]
    pub(super) fn new(
        peer: &'a Peer,
        lane: &'a Lane,
        borrows: bool,
        manner: Manner,
        bounced: &'a mut Vec<u32>,
    ) -> Self {
        let (record, header) = (Record::notice(Kind::Skip), Header::default());
        Self {
            peer,
            rings: &lane.rings,
            borrows,
            manner,
            turn: Turn::Any,
            bounced,
            budget: ROUND_BYTES,
            record,
            header,
            place: None,
            corrupt: false,
        }
    }

    /// Finds the next packet, and handles the notices before it.
    #[inline(never)]
    fn load(&mut self) -> Option<Place> {
        let rings = self.rings;
        while self.budget > 0 && !self.corrupt && self.turn != Turn::OtherLanes {
            let Some(start) = rings.record_at(rings.consumed()) else {
                let parked = (self.manner > Manner::Quick).then(|| rings.parked())??;
                return self.load_parked(parked);
            };
            let word = |index| rings.shared.word(start + 8 * index).load(Ordering::Relaxed);
            if let Some(parked) = record::carried(word).filter(|_| !rings.has_unparked()) {
                return self.load_parked(parked);
            }
            self.place = self.parse(start);
            match (self.place, self.record.kind) {
                (None, _) => self.corrupt = true,
                (_, Kind::Copied)
                    if self.header.destination_qp == MANAGEMENT_QP && self.yields() =>
                {
                    self.place = None;
                }
                (place, Kind::Copied | Kind::Lent) => return place,
                (_, kind) => {
                    if kind == Kind::Bounce {
                        self.bounced.push(self.header.destination_qp);
                    }
                    self.advance();
                }
            }
        }
        None
    }

    #[inline]
    fn load_parked(&mut self, parked: Parked) -> Option<Place> {
        (self.record, self.header) = (Record::notice(Kind::Copied), record::unpark(parked));
        self.place = Some(Place::default());
        self.place
    }

    /// Decides whether a MAD on the first lane waits for the others.
    fn yields(&mut self) -> bool {
        self.peer.follow_lanes();
        let yields = self.turn == Turn::Any
            && std::ptr::eq(self.rings, self.peer.first_rings())
            && self.peer.lanes().len() > 1;
        self.turn = if yields { Turn::OtherLanes } else { Turn::Any };
        yields
    }

    /// Reads the record at `start`, unless it is unsound or runs past the end of the ring.
    #[inline]
    fn parse(&mut self, start: usize) -> Option<Place> {
        let rings = self.rings;
        let end = start + RING_BYTES - rings.consumed() as usize % RING_BYTES;
        let word = |offset| {
            if offset < end { rings.shared.word(offset).load(Ordering::Relaxed) } else { 0 }
        };
        let mut body = start + 8;
        self.record.decode(&mut self.header, || {
            body += 8;
            word(body - 8)
        })?;
        let (mut pieces, length) = (0, self.record.length);
        let body_bytes = match self.record.kind {
            Kind::Skip => end.checked_sub(body)?,
            Kind::Copied if length <= MOST_COPIED => length as usize,
            Kind::Lent if length <= MOST_LENT && self.borrows => {
                pieces = word(body + loan::PIECE_COUNT) as usize;
                (pieces <= loan::MOST_PIECES).then(|| loan::size(pieces))?
            }
            Kind::Bounce | Kind::Room => 0,
            Kind::Copied | Kind::Lent => return None,
        };
        let size = (body + body_bytes - start).next_multiple_of(LINE);
        (start + size <= end).then_some(Place { size, body, pieces })
    }
}

impl Inbox<Region> for RingInbox<'_> {
    type Payload<'b>
        = RingPayload<'b>
    where
        Self: 'b;

    #[inline(always)]
    fn peek(&mut self) -> Option<Arrival<'_, RingPayload<'_>>> {
        let Place { body, pieces, .. } = self.place.or_else(|| self.load())?;
        let Record { kind, length, burst_mtu, origin, flow, .. } = &self.record;
        let lender = (*kind == Kind::Lent).then_some((self.peer.credentials.process, pieces));
        let payload = RingPayload { rings: self.rings, body, length: *length, lender };
        Some(Arrival {
            header: &self.header,
            flow: flow.as_ref(),
            burst_mtu: *burst_mtu,
            origin: *origin,
            payload,
        })
    }

    #[inline]
    fn advance(&mut self) {
        if let Some(Place { size, .. }) = self.place.take() {
            match size {
                0 => self.rings.unpark(),
                _ => self.rings.consume_to(self.rings.consumed() + size as u64),
            }
            self.budget =
                self.budget.saturating_sub(COST_OF_A_RECORD + self.record.length as usize);
        }
    }

    fn bounce(&mut self, source_qp: u32) {
        self.peer.bounce(source_qp);
    }

    fn is_recorded(&self) -> bool {
        let [own, peers] = self.rings.captures();
        own == peers
    }
}

/// A payload in the ring, or in the memory of the process that lent it.
pub(super) struct RingPayload<'a> {
    rings: &'a Rings,
    body: usize,
    length: u32,
    /// The process, and the number of pieces.
    lender: Option<(i32, usize)>,
}

impl Payload<Region> for RingPayload<'_> {
    #[inline]
    fn length(&self) -> u32 {
        self.length
    }

    #[inline]
    fn copy_to(&self, start: u32, length: u32, region: &Region, at: u64) -> Result<(), Fault> {
        let rings = self.rings;
        match self.lender {
            _ if start.checked_add(length).is_none_or(|end| end > self.length) => {
                Err(Fault::Withdrawn)
            }
            None => rings.shared.copy_to(self.body + start as usize, length as usize, region, at),
            Some((process, pieces)) => Loan { rings, process, offset: self.body, pieces }
                .copy_to(start, length, region, at),
        }
    }

    fn read(&self, into: &mut [u8]) -> Result<(), Fault> {
        if self.lender.is_some() || into.len() != self.length as usize {
            return Err(Fault::Withdrawn);
        }
        self.rings.shared.read(self.body, into);
        Ok(())
    }
}
