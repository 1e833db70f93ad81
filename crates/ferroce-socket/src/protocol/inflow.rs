//! The receiving direction: what is in the ring, and when the peer may send more.

use std::ops::Range;

use super::{Span, Violation};

/// Offers the ring to the peer half by half. Bytes arrive in order with no gaps, so three counts
/// say all about it.
#[derive(Debug)]
pub struct Inflow {
    ring: Span,
    received: u64,
    consumed: u64,
    halves_offered: u64,
    credits: u16,
    /// Messages that have come since the peer was last granted more.
    unreturned: u16,
    limit: u16,
}

/// More room for the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub limit: u16,
    /// A target, and its number.
    pub target: Option<(Span, u64)>,
}

impl Inflow {
    /// For an end whose greeting offered `credits`, and the first half of its ring.
    pub fn new(first_half: Span, credits: u16) -> Self {
        let ring = first_half.part(0, first_half.length * 2);
        let limit = credits;
        Self { ring, received: 0, consumed: 0, halves_offered: 1, credits, unreturned: 0, limit }
    }

    pub fn handle_data(&mut self, length: u32) -> Result<(), Violation> {
        let received = self.received + u64::from(length);
        if received > self.halves_offered * self.half() {
            return Err(Violation("it sent more bytes than it was given room for"));
        }
        self.received = received;
        self.count_message();
        Ok(())
    }

    /// Notes a message that cost the peer a credit.
    pub fn count_message(&mut self) {
        self.unreturned = self.unreturned.saturating_add(1);
    }

    /// The bytes that have arrived in all.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The bytes that wait to be read.
    pub fn unread(&self) -> usize {
        (self.received - self.consumed) as usize
    }

    /// Where in the ring up to `most` unread bytes lie, after the first `skip`.
    pub fn locate(&self, skip: usize, most: usize) -> [Range<usize>; 2] {
        let length = self.unread().saturating_sub(skip).min(most);
        let start = ((self.consumed + skip as u64) % u64::from(self.ring.length)) as usize;
        let before_end = length.min(self.ring.length as usize - start);
        [start..start + before_end, 0..length - before_end]
    }

    pub fn consume(&mut self, length: usize) {
        self.consumed += length.min(self.unread()) as u64;
    }

    /// What the peer is to be told now, if anything.
    pub fn poll_grant(&mut self) -> Option<Grant> {
        let number = self.halves_offered;
        let half_is_free = self.consumed >= (number - 1) * self.half();
        if !half_is_free && self.unreturned < self.credits.div_ceil(2) {
            return None;
        }
        self.limit = self.limit.wrapping_add(std::mem::take(&mut self.unreturned));
        self.halves_offered += u64::from(half_is_free);
        let half = self.ring.part(number % 2 * self.half(), self.half() as u32);
        Some(Grant { limit: self.limit, target: half_is_free.then_some((half, number)) })
    }

    fn half(&self) -> u64 {
        u64::from(self.ring.length / 2)
    }
}
