//! The link between processes of one host: it keeps order, loses nothing, and can be full.

use std::collections::VecDeque;
use std::time::Duration;

use ferroce_engine::{Arrival, Flow, Inbox, Origin, Parcel};
use ferroce_transport::{Fault, Gather, Memory, Payload, Piece};
use ferroce_types::Mtu;
use ferroce_wire::Header;

use crate::world::{Event, Shared, World};
use crate::{Buffer, lock};

const HEADER_BYTES: u32 = 64;

/// The sizes of the local link. Small ones make its rare paths common.
#[derive(Clone, Copy, Debug)]
pub struct RingShape {
    /// The bytes that may wait in one direction: more than `most_copied`.
    pub capacity: u32,
    /// The largest payload in one record: a multiple of 4096.
    pub most_copied: u32,
    /// From this size on the receiver pulls a payload from the sender's memory.
    pub least_lent: u32,
    /// The largest payload in one loan: a multiple of 4096.
    pub most_lent: u32,
    /// The longest that a process takes to notice a record.
    pub latency: Duration,
}

impl Default for RingShape {
    fn default() -> Self {
        let latency = Duration::from_micros(5);
        Self {
            capacity: 12 << 10,
            most_copied: 4096,
            least_lent: 16 << 10,
            most_lent: 8192,
            latency,
        }
    }
}

#[derive(Default)]
pub struct Ring {
    records: VecDeque<Record>,
    used: u32,
    /// The queue pairs that found no room.
    pub waiting: Vec<u32>,
    /// Whether the receiver is already due to look.
    announced: bool,
    /// Whether the sender knows that the receiver has ended.
    pub is_dead: bool,
}

pub struct Record {
    header: Header,
    flow: Option<Flow>,
    burst_mtu: Option<Mtu>,
    origin: Origin,
    body: Body,
}

pub enum Body {
    Copied(Vec<u8>),
    Lent { pieces: Vec<Lent>, revoked: bool },
    Bounce,
}

pub struct Lent {
    memory: Buffer,
    offset: u64,
    length: u32,
    key: u32,
}

impl Body {
    pub fn lend(payload: impl Gather<Buffer>) -> Result<Self, Fault> {
        let mut pieces = Vec::new();
        payload.for_each(|piece| {
            let Piece::Memory { memory, offset, length, key } = piece else {
                unreachable!("inline data is too small to be lent");
            };
            memory.read(offset, &mut [0])?;
            pieces.push(Lent { memory: memory.clone(), offset, length, key });
            Ok(())
        })?;
        Ok(Self::Lent { pieces, revoked: false })
    }
}

impl Record {
    pub fn parcel(parcel: &Parcel<'_>) -> Self {
        let Parcel { header, flow, payload, origin } = *parcel;
        let body = Body::Copied(payload.into());
        Self { header: *header, flow: Some(*flow), burst_mtu: None, origin, body }
    }

    pub fn burst(header: &Header, mtu: Mtu, body: Body) -> Self {
        Self { header: *header, flow: None, burst_mtu: Some(mtu), origin: Origin::Local, body }
    }

    pub fn bounce(destination_qp: u32) -> Self {
        Self::burst(&Header { destination_qp, ..Header::default() }, Mtu::default(), Body::Bounce)
    }

    fn size(&self) -> u32 {
        HEADER_BYTES + if let Body::Copied(bytes) = &self.body { bytes.len() as u32 } else { 0 }
    }
}

impl Ring {
    /// Whether `length` more bytes fit. If not, `source_qp` is resumed once they may.
    pub fn reserve(&mut self, source_qp: u32, length: u32, shape: RingShape) -> bool {
        let fits = self.used + HEADER_BYTES + length <= shape.capacity;
        if !fits && !self.waiting.contains(&source_qp) {
            self.waiting.push(source_qp);
        }
        fits
    }

    pub fn revoke(&mut self, source_qp: u32, key: Option<u32>) {
        for record in self.records.iter_mut().filter(|it| it.header.source_qp == source_qp) {
            if let Body::Lent { pieces, revoked } = &mut record.body {
                *revoked |= pieces.iter().any(|piece| key.is_none_or(|key| key == piece.key));
            }
        }
    }
}

impl World {
    pub fn ring(&mut self, from: usize, to: usize) -> &mut Ring {
        self.rings.get_mut(&(from, to)).expect("a link has a ring each way")
    }

    pub fn write_record(&mut self, from: usize, to: usize, record: Record) {
        if !self.processes[from].is_dead {
            let ring = self.ring(from, to);
            ring.used += record.size();
            ring.records.push_back(record);
            self.announce(from, to);
        }
    }

    fn announce(&mut self, from: usize, to: usize) {
        if !std::mem::replace(&mut self.ring(from, to).announced, true) {
            let delay = self.random.up_to(self.ring_shape.latency);
            self.schedule(delay, to, Event::Records(from));
        }
    }
}

/// The records of one round. Each stays in the ring, where it can be revoked, until its turn.
pub struct RingInbox<'a> {
    world: &'a Shared,
    from: usize,
    to: usize,
    budget: usize,
    record: Option<Record>,
    pub bounced: Vec<u32>,
}

impl<'a> RingInbox<'a> {
    pub fn new(world: &'a Shared, from: usize, to: usize, budget: usize) -> Self {
        Self { world, from, to, budget, record: None, bounced: Vec::new() }
    }

    fn load(&mut self) -> Option<Record> {
        let mut world = lock(self.world);
        loop {
            self.budget = self.budget.checked_sub(1)?;
            let ring = world.ring(self.from, self.to);
            let mut record = ring.records.pop_front()?;
            ring.used -= record.size();
            match &mut record.body {
                Body::Bounce => {
                    self.bounced.push(record.header.destination_qp);
                    continue;
                }
                Body::Lent { revoked, .. } => *revoked |= world.processes[self.from].is_dead,
                Body::Copied(_) => {}
            }
            tracing::trace!("ring {} to {}: {:?}", self.from, self.to, record.header);
            return Some(record);
        }
    }
}

impl Drop for RingInbox<'_> {
    fn drop(&mut self) {
        let mut world = lock(self.world);
        let ring = world.ring(self.from, self.to);
        ring.announced = false;
        let (has_more, is_awaited) = (!ring.records.is_empty(), !ring.waiting.is_empty());
        if has_more {
            world.announce(self.from, self.to);
        }
        if is_awaited {
            let latency = world.ring_shape.latency;
            let delay = world.random.up_to(latency);
            world.schedule(delay, self.from, Event::Room(self.to));
        }
    }
}

impl Inbox<Buffer> for RingInbox<'_> {
    type Payload<'b>
        = &'b Body
    where
        Self: 'b;

    fn peek(&mut self) -> Option<Arrival<'_, &Body>> {
        if self.record.is_none() {
            self.record = self.load();
        }
        let Record { header, flow, burst_mtu, origin, body } = self.record.as_ref()?;
        let (flow, burst_mtu, origin) = (flow.as_ref(), *burst_mtu, *origin);
        Some(Arrival { header, flow, burst_mtu, origin, payload: body })
    }

    fn advance(&mut self) {
        self.record = None;
    }

    fn bounce(&mut self, source_qp: u32) {
        lock(self.world).write_record(self.to, self.from, Record::bounce(source_qp));
    }
}

impl Payload<Buffer> for &Body {
    fn length(&self) -> u32 {
        match self {
            Body::Copied(bytes) => bytes.len() as u32,
            Body::Lent { pieces, .. } => pieces.iter().map(|piece| piece.length).sum(),
            Body::Bounce => 0,
        }
    }

    fn copy_to(&self, start: u32, length: u32, memory: &Buffer, offset: u64) -> Result<(), Fault> {
        match self {
            Body::Copied(bytes) => bytes.as_slice().copy_to(start, length, memory, offset),
            Body::Lent { pieces, revoked: false } => {
                let mut bytes = Vec::new();
                for piece in pieces {
                    let filled = bytes.len();
                    bytes.resize(filled + piece.length as usize, 0);
                    piece.memory.read(piece.offset, &mut bytes[filled..])?;
                }
                bytes.as_slice().copy_to(start, length, memory, offset)
            }
            _ => Err(Fault::Withdrawn),
        }
    }

    fn read(&self, into: &mut [u8]) -> Result<(), Fault> {
        let Body::Copied(bytes) = self else { return Err(Fault::Withdrawn) };
        Payload::<Buffer>::read(&bytes.as_slice(), into)
    }
}
