//! The sending direction: where in the peer's ring the next bytes go, and whether they may.

use std::collections::VecDeque;

use super::{Hello, Span, TARGETS, Violation};

/// Works from its own copies of the targets, since the peer can write the table at any time.
#[derive(Debug)]
pub struct Outflow {
    targets: VecDeque<Span>,
    next_entry: usize,
    sent: u16,
    limit: u16,
    credits: u16,
}

impl Outflow {
    pub fn new(peer: &Hello) -> Self {
        let targets = VecDeque::from([peer.target]);
        Self { targets, next_entry: 1, sent: 0, limit: peer.credits, credits: peer.credits }
    }

    /// The most bytes that the next message may have.
    pub fn room(&self) -> usize {
        let target = self.targets.front().filter(|_| self.sent != self.limit);
        target.map_or(0, |target| target.length as usize)
    }

    /// Spends a credit and `length` bytes of the [room](Self::room), and says where they go.
    pub fn take(&mut self, length: u32) -> Option<Span> {
        let target = self.targets.front_mut()?;
        let taken = target.part(0, length);
        *target = target.part(length.into(), target.length.checked_sub(length)?);
        self.targets.pop_front_if(|target| target.length == 0);
        self.sent = self.sent.wrapping_add(1);
        Some(taken)
    }

    pub fn handle_credit(&mut self, limit: u16) {
        // librdmacm never returns the credit for a mapping, so none is spent on one. A peer that
        // does return it must not widen the window by that.
        let window = limit.wrapping_sub(self.sent).min(self.credits);
        (self.sent, self.limit) = (limit.wrapping_sub(window), limit);
    }

    /// The entry of the list in which the peer puts its next target.
    pub fn next_entry(&self) -> usize {
        self.next_entry
    }

    pub fn handle_target(&mut self, target: Span) -> Result<(), Violation> {
        if target.length == 0 || self.targets.len() == TARGETS {
            return Err(Violation("it offered an empty buffer, or more than the list holds"));
        }
        self.targets.push_back(target);
        self.next_entry = (self.next_entry + 1) % TARGETS;
        Ok(())
    }
}
