//! The records of one round on one lane, as the engine reads them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use ferroce_engine::{Arrival, Identity, Inbox, Origin};
use ferroce_transport::{Fault, Message, Payload};
use ferroce_wire::{Header, MANAGEMENT_QP};

use crate::loan::{self, Loan};
use crate::peer::Lane;
use crate::record::{CARRIED, Kind, Label, Record, is_one_sided, message_bytes, whole_lines};
use crate::{LINE, Peer, Round, Segment, Socket, System, Words};

/// A round ends after this much, so that acknowledgements flow and other links get their turn.
const ROUND_BYTES: usize = 64 << 10;
const COST_OF_A_RECORD: usize = 1 << 10;

/// Why a round has stopped before the ring was empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Halt {
    /// A MAD is next, and has not been [admitted](RingInbox::admit_mad).
    Mad,
    Corrupt,
}

pub struct RingInbox<'a, S: System> {
    peer: &'a Peer<S>,
    lane: &'a Lane<S>,
    /// What the slow paths need, which outlasts a round so that none has to set it up.
    scratch: &'a mut Scratch,
    position: u64,
    budget: usize,
    /// The oldest record's first line, once it has been found. Then `start` and `label` are its.
    line: Option<&'a [AtomicU64; LINE / 8]>,
    start: usize,
    label: Label,
    /// Its size, once that is known.
    size: usize,
    is_parsed: bool,
    admits_mad: bool,
    pub halt: Option<Halt>,
    pub round: Round,
}

#[derive(Default)]
pub struct Scratch {
    parsed: Option<Parsed>,
    /// The queue pairs that the peer has bounced.
    pub bounced: Vec<u32>,
}

struct Parsed {
    record: Record,
    header: Header,
    body: usize,
    pieces: Option<usize>,
}

impl<'a, S: System> RingInbox<'a, S> {
    #[inline(always)]
    pub fn new(peer: &'a Peer<S>, lane: &'a Lane<S>, scratch: &'a mut Scratch) -> Self {
        Self {
            peer,
            lane,
            scratch,
            position: lane.rings.consumed().position(),
            budget: ROUND_BYTES,
            line: None,
            start: 0,
            label: Label::default(),
            size: 0,
            is_parsed: false,
            admits_mad: false,
            halt: None,
            round: Round::default(),
        }
    }

    /// Lets the MAD through that it has halted at.
    pub fn admit_mad(&mut self) {
        (self.halt, self.admits_mad) = (None, true);
    }

    /// Handles a record that is not for a queue pair. Returns false if it is for the engine.
    #[cold]
    fn handle_notice(&mut self) -> bool {
        match self.label.kind() {
            Kind::Skip => self.size = self.lane.rings.before_end(self.position),
            Kind::Bounce => {
                self.size = LINE;
                self.scratch.bounced.push(self.label.destination_qp());
            }
            _ if std::mem::take(&mut self.admits_mad) => return false,
            _ => {
                self.halt = Some(Halt::Mad);
                return true;
            }
        }
        self.step();
        true
    }

    /// Reads the oldest record, unless it is unsound or runs past the end of the ring.
    #[inline(never)]
    fn parse(&mut self) -> Option<Parsed> {
        let (rings, start) = (&self.lane.rings, self.start);
        let (room, shape) = (rings.before_end(self.position), rings.shared().shape());
        let word = |index: usize| match 8 * index {
            offset if offset < room => rings.shared().word(start + offset).load(Relaxed),
            _ => 0,
        };
        let (record, header, header_bytes) = self.label.decode(word)?;
        let body = start + header_bytes;
        let (body_bytes, pieces) = match record.kind {
            Kind::Copied if record.length <= shape.most_copied => (record.length as usize, None),
            Kind::Lent if record.length <= shape.most_lent && header_bytes < room => {
                let pieces = Loan::<S> { rings, position: self.position, offset: body }.pieces();
                let is_sound = pieces <= loan::MOST_PIECES && self.peer.borrows();
                (is_sound.then(|| loan::size(pieces))?, Some(pieces))
            }
            _ => return None,
        };
        self.size = whole_lines(header_bytes + body_bytes);
        self.round.one_sided |= is_one_sided(&header);
        self.round.misdelivered |=
            record.origin == Origin::RelayedWire && header.destination_qp != MANAGEMENT_QP;
        (self.size <= room).then_some(Parsed { record, header, body, pieces })
    }

    #[inline(always)]
    fn step(&mut self) {
        self.position += self.size as u64;
        self.budget = self.budget.saturating_sub(COST_OF_A_RECORD + self.label.length() as usize);
        (self.line, self.is_parsed) = (None, false);
    }

    #[inline(always)]
    fn payload(&self, body: usize, pieces: Option<usize>) -> RingPayload<'a, S> {
        let (peer, lane, position) = (self.peer, self.lane, self.position);
        RingPayload { peer, lane, position, body, length: self.label.length(), pieces }
    }
}

impl<'a, S: System> Inbox<S::Memory> for RingInbox<'a, S> {
    type Payload<'b>
        = RingPayload<'b, S>
    where
        Self: 'b;

    #[inline(always)]
    fn destination(&mut self) -> Option<u32> {
        while self.line.is_none() {
            let rings = &self.lane.rings;
            if self.budget == 0 || self.halt.is_some() {
                return None;
            }
            self.start = rings.record_at(self.position)?;
            let line = rings.shared().line(self.start);
            self.label = Label { flags: line[1].load(Relaxed), numbers: line[2].load(Relaxed) };
            let carried = line[CARRIED].load(Relaxed);
            if carried > self.lane.heard.load(Relaxed) {
                self.lane.heard.store(carried, Release);
            }
            let is_packet = matches!(self.label.kind(), Kind::Copied | Kind::Lent);
            if is_packet && self.label.destination_qp() != MANAGEMENT_QP || !self.handle_notice() {
                self.line = Some(line);
            }
        }
        Some(self.label.destination_qp())
    }

    #[inline(always)]
    fn message(&mut self) -> Option<(Message, RingPayload<'_, S>)> {
        let (line, rings, length) = (self.line?, &self.lane.rings, self.label.length());
        let message = self.label.message(|index| line[index].load(Relaxed))?;
        let header_bytes = message_bytes(&message, length);
        self.size = whole_lines(header_bytes + length as usize);
        self.round.one_sided |= message.remote.is_some() && message.immediate.is_none();
        if !self.round.one_sided {
            rings.look_ahead(self.position + self.size as u64);
        }
        let fits = self.size <= rings.before_end(self.position);
        fits.then(|| (message, self.payload(self.start + header_bytes, None)))
    }

    #[inline]
    fn peek(&mut self) -> Option<Arrival<'_, RingPayload<'_, S>>> {
        self.destination()?;
        if !std::mem::replace(&mut self.is_parsed, true) {
            self.scratch.parsed = self.parse();
        }
        let Some(Parsed { record, header, body, pieces }) = &self.scratch.parsed else {
            (self.line, self.halt) = (None, Some(Halt::Corrupt));
            return None;
        };
        let Record { flow, burst_mtu, origin, .. } = record;
        let payload = self.payload(*body, *pieces);
        Some(Arrival {
            header,
            flow: flow.as_ref(),
            burst_mtu: *burst_mtu,
            origin: *origin,
            payload,
        })
    }

    #[inline]
    fn advance(&mut self) {
        if self.label.implies_ack() {
            self.lane.rings.void(self.position);
        }
        self.step();
    }

    #[inline(always)]
    fn can_acknowledge(&self) -> bool {
        self.label.implies_ack()
    }

    #[inline(always)]
    fn acknowledge(&mut self) {
        self.step();
    }

    #[inline(always)]
    fn publish(&mut self) {
        if self.position != self.lane.rings.consumed().position() {
            self.lane.rings.consume_to(self.position);
        }
    }

    fn bounce(&mut self, source_qp: u32) {
        crate::link::bounce(self.peer, source_qp);
    }

    #[inline(always)]
    fn stranger(&self) -> Option<Identity> {
        (!self.peer.socket().is_trusted()).then(|| self.peer.identity())
    }

    fn is_recorded(&self) -> bool {
        let [own, peers] = self.peer.control().captures();
        own == peers
    }
}

/// A payload in the ring, or in the memory of the process that lent it.
pub struct RingPayload<'a, S: System> {
    peer: &'a Peer<S>,
    lane: &'a Lane<S>,
    position: u64,
    body: usize,
    length: u32,
    /// How many pieces it has, if it is lent.
    pieces: Option<usize>,
}

impl<S: System> Payload<S::Memory> for RingPayload<'_, S> {
    #[inline(always)]
    fn length(&self) -> u32 {
        self.length
    }

    #[inline(always)]
    fn copy_to(&self, start: u32, length: u32, memory: &S::Memory, at: u64) -> Result<(), Fault> {
        let rings = &self.lane.rings;
        match self.pieces {
            _ if start.checked_add(length).is_none_or(|end| end > self.length) => {
                Err(Fault::Withdrawn)
            }
            None => rings.shared().copy_to(self.body + start as usize, length as usize, memory, at),
            Some(pieces) => Loan::<S> { rings, position: self.position, offset: self.body }
                .copy_to(self.peer.socket(), pieces, (start, length), memory, at),
        }
    }

    fn read(&self, into: &mut [u8]) -> Result<(), Fault> {
        if self.pieces.is_some() || into.len() != self.length as usize {
            return Err(Fault::Withdrawn);
        }
        self.lane.rings.shared().read(self.body, into);
        Ok(())
    }
}
