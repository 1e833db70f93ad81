//! A sender's private account of the records whose consumption means something to a queue pair.

use ferroce_transport::Fifo;
use ferroce_wire::Psn;

/// The number of no entry.
const NONE: u64 = u64::MAX;

/// A record that implies an ACK, or holds a loan.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub position: u64,
    /// The number of its queue pair's next entry.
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

/// The entries of one lane, oldest first.
#[derive(Debug, Default)]
pub struct Ledger(Fifo<Entry>);

/// The numbers of one queue pair's oldest and newest entries.
#[derive(Debug)]
pub struct Chain {
    oldest: u64,
    newest: u64,
}

impl Default for Chain {
    fn default() -> Self {
        Self { oldest: NONE, newest: NONE }
    }
}

impl Chain {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.oldest == NONE
    }
}

impl Ledger {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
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
        let number = self.0.end();
        if chain.is_empty() {
            chain.oldest = number;
        } else if let Some(newest) = self.0.numbered_mut(chain.newest) {
            newest.next = number;
        }
        chain.newest = number;
        self.0.push(Entry { position, next: NONE, qp, end, loan });
    }

    /// Removes a queue pair's entries before `position`, and returns what they acknowledge.
    #[inline(always)]
    pub fn take(&mut self, chain: &mut Chain, position: u64) -> Option<Psn> {
        let mut end = None;
        while let Some(entry) =
            self.0.numbered_mut(chain.oldest).filter(|it| it.position < position)
        {
            (end, entry.qp, chain.oldest) = (entry.end.or(end), 0, entry.next);
        }
        end
    }

    /// The position and the queue pair of the oldest entry.
    #[inline(always)]
    pub fn oldest(&mut self) -> Option<(u64, u32)> {
        loop {
            match *self.0.front()? {
                Entry { qp: 0, .. } => self.0.discard(1),
                Entry { position, qp, .. } => return Some((position, qp)),
            }
        }
    }

    /// A queue pair's entries.
    pub fn of(&self, chain: &Chain) -> impl Iterator<Item = &Entry> {
        std::iter::successors(self.0.numbered(chain.oldest), |entry| self.0.numbered(entry.next))
    }

    /// Has the entries from `start` up to `end` acknowledge nothing, if their record `is_void`.
    pub fn void(&mut self, start: u64, end: u64, is_void: impl Fn(u64) -> bool) {
        let [first, last] =
            [start, end].map(|it| self.0.partition_point(|entry| entry.position < it));
        for index in first..last {
            let entry = &mut self.0[index];
            entry.end.take_if(|_| is_void(entry.position));
        }
    }
}
