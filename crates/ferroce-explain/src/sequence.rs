//! Which sequence numbers of a stream have been seen in requests.

use std::collections::VecDeque;

use ferroce_wire::{Header, Operation, Psn};

use crate::packet::SMALLEST_MTU;

const MOST_HOLES: usize = 64;
/// A PSN that is further than this from the latest is another stream's.
const NEAR: i64 = 1 << 18;

/// A request packet. A READ covers the PSN of each of its responses.
#[derive(Clone, Copy)]
pub struct Span {
    /// Widened, so that it does not wrap.
    pub psn: i64,
    /// The bytes that it reads.
    read: u32,
}

impl Span {
    fn single(psn: i64) -> Self {
        Self { psn, read: 0 }
    }

    fn end(self, mtu: u32) -> i64 {
        self.psn + i64::from(self.read.div_ceil(mtu).max(1))
    }
}

/// The numbers after a request and before `end`.
#[derive(Clone, Copy)]
struct Hole {
    after: Span,
    end: i64,
}

pub struct Sequence {
    /// The lowest PSN that was seen. Those before it are no hole: the capture may have begun late.
    lowest: i64,
    pub latest: Span,
    /// Where `latest` reads.
    address: u64,
    holes: VecDeque<Hole>,
    /// The packets of the holes that there was no room for.
    forgotten: u64,
    /// The path MTU is at least this.
    mtu: u32,
}

impl Sequence {
    /// One in which `next` is expected.
    pub fn new(next: Psn) -> Self {
        let lowest = next.value().into();
        let (latest, holes) = (Span::single(lowest - 1), VecDeque::new());
        Self { lowest, latest, address: 0, holes, forgotten: 0, mtu: SMALLEST_MTU }
    }

    pub fn widen(&self, psn: Psn) -> i64 {
        self.latest.psn + i64::from(psn.since(Psn::new(self.latest.psn as u32)))
    }

    pub fn span(&self, request: &Header) -> Span {
        let is_read = request.operation == Operation::ReadRequest;
        Span { psn: self.widen(request.psn), read: if is_read { request.dma_length } else { 0 } }
    }

    /// The PSN after a request's, or a later one while the MTU is not known.
    pub fn end_of(&self, span: Span) -> i64 {
        span.end(self.mtu)
    }

    /// Learns from the size of a payload.
    pub fn fit(&mut self, payload: u32) {
        self.mtu = self.mtu.max(payload.next_power_of_two());
    }

    /// How far `psn` lies outside all that was seen, and from the latest request, if it is near.
    pub fn distance(&self, psn: Psn) -> Option<(i64, i64)> {
        let (psn, last) = (self.widen(psn), self.end_of(self.latest) - 1);
        let outside = (self.lowest - psn).max(psn - last).max(0);
        let behind = self.latest.psn - psn;
        (outside < NEAR && behind < NEAR).then_some((outside, behind.abs()))
    }

    /// Whether `request` comes after all that were seen, and is not the rest of the latest READ.
    pub fn is_ahead(&self, request: &Header) -> bool {
        let ahead = self.widen(request.psn) - self.latest.psn;
        let offset = request.remote.address.wrapping_sub(self.address);
        let resumes = request.operation == Operation::ReadRequest
            && offset < self.latest.read.into()
            && (self.mtu.ilog2()..=12).any(|bits| offset as i64 == ahead << bits);
        ahead > 0 && !resumes
    }

    /// How many numbers lie between the latest request and `psn`.
    pub fn gap_before(&self, psn: i64) -> u64 {
        (psn - self.end_of(self.latest)).max(0) as u64
    }

    /// Takes a request that [is ahead](Self::is_ahead).
    pub fn advance(&mut self, request: &Header) {
        let span = self.span(request);
        self.add_hole(Hole { after: self.latest, end: span.psn });
        (self.latest, self.address) = (span, request.remote.address);
    }

    /// Notes that the requests before `end` were sent, and whether they count as `seen`.
    pub fn skip_to(&mut self, end: i64, seen: bool) {
        if !seen {
            self.add_hole(Hole { after: self.latest, end });
        }
        self.latest = Span::single(end - 1);
    }

    /// Takes a request that is not ahead. Returns whether it is new all the same.
    pub fn fill(&mut self, request: &Header) -> bool {
        let span = self.span(request);
        if span.psn < self.lowest {
            let end = std::mem::replace(&mut self.lowest, span.psn);
            self.add_hole(Hole { after: span, end });
            return true;
        }
        let index = self.holes.partition_point(|hole| hole.end <= span.psn);
        let hole = self.holes.get(index).filter(|hole| self.end_of(hole.after) <= span.psn);
        let Some(&Hole { after, end }) = hole else { return false };
        self.holes.remove(index);
        self.add_hole(Hole { after, end: span.psn });
        self.add_hole(Hole { after: span, end });
        true
    }

    /// How many packets were sent and never seen.
    pub fn missing(&self) -> u64 {
        self.forgotten + self.holes.iter().map(|&hole| self.size(hole)).sum::<u64>()
    }

    fn size(&self, hole: Hole) -> u64 {
        (hole.end - self.end_of(hole.after)).max(0) as u64
    }

    fn add_hole(&mut self, hole: Hole) {
        if self.size(hole) > 0 {
            self.holes.insert(self.holes.partition_point(|it| it.end < hole.end), hole);
        }
        if self.holes.len() > MOST_HOLES
            && let Some(oldest) = self.holes.pop_front()
        {
            self.forgotten += self.size(oldest);
        }
    }
}
