//! The receiving end of a local link.

use std::sync::atomic::Ordering;
use std::sync::{Arc, TryLockError};

use ferroce_engine::{Arrival, Dispatch, DropCause, Engine, Inbox};
use ferroce_transport::{Fault, Payload};
use ferroce_wire::Header;

use super::Peer;
use super::loan::{self, Loan};
use super::outbound::{MOST_COPIED, MOST_LENT};
use super::record::{Kind, Record};
use super::ring::{LINE, RING_BYTES, Rings};
use crate::progress::{Round, Watched};
use crate::{Host, Region, lock};

/// A round ends after this much, so that acknowledgements flow and other links get their turn.
const ROUND_BYTES: usize = 64 << 10;
const COST_OF_A_RECORD: usize = 1 << 10;

#[derive(Default)]
pub struct Inbound {
    dispatch: Dispatch<Host>,
    /// Whether the peer's memory can be read; unknown until it has been heard from.
    borrows: Option<bool>,
    bounced: Vec<u32>,
    corrupt: bool,
}

impl Peer {
    /// Handles one round of what has arrived. Unless `insist`, it leaves that to another thread
    /// that is already at it.
    #[inline]
    pub fn receive(&self, engine: &Arc<Engine<Host>>, insist: bool) -> Round {
        let mut guard = match self.inbound.try_lock() {
            Ok(inbound) => inbound,
            Err(TryLockError::WouldBlock) if !insist => return Round::default(),
            Err(TryLockError::WouldBlock) => lock(&self.inbound),
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        };
        let Inbound { dispatch, borrows, bounced, corrupt } = &mut *guard;
        if *corrupt {
            return Round::default();
        }
        if borrows.is_none() && self.rings.has_record() {
            *borrows = Some(self.try_borrowing());
        }
        let start = self.rings.consumed();
        let mut inbox = RingInbox::new(self, *borrows == Some(true), bounced);
        let mut watched = Watched::new(&mut inbox);
        engine.receive(dispatch, &mut watched);
        let mut round = watched.round;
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
        for qp_number in bounced.drain(..) {
            engine.handle_bounce(qp_number);
        }
        round.worked = self.rings.consumed() != start;
        drop(guard);

        if round.worked && self.rings.take_room_request() {
            self.announce_room();
        }
        if self.blocked.load(Ordering::Relaxed) {
            let before = self.rings.produced();
            self.unblock().into_iter().for_each(|qp_number| engine.resume(qp_number));
            round.worked |= self.rings.produced() != before;
            round.serving = self.blocked.load(Ordering::Relaxed) && round.worked;
        }
        round
    }

    #[cold]
    fn try_borrowing(&self) -> bool {
        let process = self.credentials.process;
        // A payload that is to be recorded must be in the ring.
        if self.rings.captures()[0] != 0 {
            return false;
        }
        let borrows = self.credentials.is_same_user() && loan::can_borrow(&self.rings, process);
        if !borrows {
            tracing::info!(
                "the memory of process {process} cannot be read, so its data is copied twice"
            );
        }
        self.rings.set_borrows(borrows);
        borrows
    }
}

/// The records of one round.
pub(super) struct RingInbox<'a> {
    peer: &'a Peer,
    borrows: bool,
    bounced: &'a mut Vec<u32>,
    budget: usize,
    record: Record,
    header: Header,
    /// Set while `record` is the oldest.
    place: Option<Place>,
    pub(super) corrupt: bool,
}

#[derive(Clone, Copy)]
struct Place {
    size: usize,
    body: usize,
    pieces: usize,
}

impl<'a> RingInbox<'a> {
    #[inline]
    pub(super) fn new(peer: &'a Peer, borrows: bool, bounced: &'a mut Vec<u32>) -> Self {
        let (record, header) = (Record::notice(Kind::Skip), Header::default());
        Self {
            peer,
            borrows,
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
        while self.budget > 0 && !self.corrupt {
            let start = self.peer.rings.record_at(self.peer.rings.consumed())?;
            self.place = self.parse(start);
            match (self.place, self.record.kind) {
                (None, _) => self.corrupt = true,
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

    /// Reads the record at `start`, unless it is unsound or runs past the end of the ring.
    #[inline]
    fn parse(&mut self, start: usize) -> Option<Place> {
        let rings = &self.peer.rings;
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
        let payload = RingPayload { rings: &self.peer.rings, body, length: *length, lender };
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
            self.peer.rings.consume_to(self.peer.rings.consumed() + size as u64);
            self.budget =
                self.budget.saturating_sub(COST_OF_A_RECORD + self.record.length as usize);
        }
    }

    fn bounce(&mut self, source_qp: u32) {
        self.peer.bounce(source_qp);
    }

    fn is_recorded(&self) -> bool {
        let [own, peers] = self.peer.rings.captures();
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
