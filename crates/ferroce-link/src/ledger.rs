//! A sender's private account of the records whose consumption means something to a queue pair.

use std::collections::VecDeque;

use ferroce_wire::Psn;

/// A record that implies an ACK, or holds a loan.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub position: u64,
    /// The number of its queue pair's next entry, or 0.
    next: u64,
    /// 0 once its queue pair has no more use for it.
    qp: u32,
    /// The sequence number after its last packet's, unless it implies no ACK or was voided.
    pub end: Option<Psn>,
    pub loan: Option<Lent>,
}

/// What it takes to revoke a loan.
#[derive(Clone, Copy, Debug)]
pub struct Lent {
    /// Where its description lies in the segment.
    pub description: u32,
    /// The key of all its pieces, or 0 if they differ.
    pub key: u32,
}

/// The entries of one lane, oldest first. They are numbered from 1.
#[derive(Debug, Default)]
pub struct Ledger {
    entries: VecDeque<Entry>,
    popped: u64,
}

/// The numbers of one queue pair's oldest and newest entries. The oldest is 0 if it has none.
#[derive(Debug, Default)]
pub struct Chain {
    oldest: u64,
    newest: u64,
}

impl Chain {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.oldest == 0
    }
}

impl Ledger {
    /// The position and the queue pair of the oldest entry.
    #[inline(always)]
    pub fn oldest(&self) -> Option<(u64, u32)> {
        self.entries.front().map(|entry| (entry.position, entry.qp))
    }

    #[inline(always)]
    pub fn push(
        &mut self,
        chain: &mut Chain,
        qp: u32,
        position: u64,
        end: Option<Psn>,
        loan: Option<Lent>,
    ) {
        let number = self.popped + self.entries.len() as u64 + 1;
        if chain.is_empty() {
            chain.oldest = number;
        } else if let Some(newest) = self.get(chain.newest) {
            newest.next = number;
        }
        chain.newest = number;
        self.entries.push_back(Entry { position, next: 0, qp, end, loan });
    }

    /// Removes a queue pair's entries before `position`, and returns what they acknowledge.
    #[inline(always)]
    pub fn take(&mut self, chain: &mut Chain, position: u64) -> Option<Psn> {
        let mut end = None;
        while let Some(entry) = self.get(chain.oldest).filter(|entry| entry.position < position) {
            (end, entry.qp, chain.oldest) = (entry.end.or(end), 0, entry.next);
        }
        while self.entries.pop_front_if(|entry| entry.qp == 0).is_some() {
            self.popped += 1;
        }
        end
    }

    /// A queue pair's entries.
    pub fn of(&self, chain: &Chain) -> impl Iterator<Item = &Entry> {
        let get = |number: u64| self.entries.get(number.wrapping_sub(self.popped + 1) as usize);
        std::iter::successors(get(chain.oldest), move |entry| get(entry.next))
    }

    /// The entries from `start` up to `end`.
    pub fn between(&mut self, start: u64, end: u64) -> impl Iterator<Item = &mut Entry> {
        let first = self.entries.partition_point(|entry| entry.position < start);
        self.entries.range_mut(first..).take_while(move |entry| entry.position < end)
    }

    #[inline(always)]
    fn get(&mut self, number: u64) -> Option<&mut Entry> {
        self.entries.get_mut(number.wrapping_sub(self.popped + 1) as usize)
    }
}
