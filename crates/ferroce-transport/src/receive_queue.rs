//! Receives that wait for a message, on one queue pair or shared among many.

use ferroce_types::{Result, Sge, ensure};

use crate::Fifo;

/// A receive that has left its queue to be filled.
#[derive(Debug, Default)]
pub struct Receive {
    pub(crate) id: u64,
    pub(crate) domain: u32,
    /// Its scatter list: the first entry, which may be empty, and the rest.
    pub(crate) first: Sge,
    rest: Vec<Sge>,
}

impl Receive {
    pub(crate) fn list(&self) -> impl Iterator<Item = Sge> {
        [self.first].into_iter().chain(self.rest.iter().copied())
    }
}

/// Posted receives, oldest first. It grows to its limit only as it is used.
#[derive(Debug)]
pub struct ReceiveQueue {
    domain: u32,
    most_requests: u32,
    most_sges: u32,
    /// Each one's id and first scatter entry, and how many more it has in `sges`.
    requests: Fifo<(u64, Sge, usize)>,
    sges: Fifo<Sge>,
}

impl ReceiveQueue {
    /// An empty queue whose receives use the keys of `domain`.
    pub fn new(domain: u32, most_requests: u32, most_sges: u32) -> Self {
        Self { domain, most_requests, most_sges, requests: Fifo::default(), sges: Fifo::default() }
    }

    /// How many receives wait.
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.requests.len() as u32
    }

    /// The most receives that may wait, and the most entries that each may have.
    pub fn limits(&self) -> (u32, u32) {
        (self.most_requests, self.most_sges)
    }

    /// Changes how many receives may wait.
    pub fn resize(&mut self, most_requests: u32) -> Result<()> {
        let waiting = self.waiting();
        ensure!(most_requests >= waiting, EINVAL, "{waiting} receives are already posted");
        self.most_requests = most_requests;
        Ok(())
    }

    /// Adds a receive.
    #[inline(always)]
    pub fn post(&mut self, id: u64, sges: &[Sge]) -> Result<()> {
        let (count, most) = (sges.len(), self.most_sges);
        ensure!(
            count <= most as usize,
            EINVAL,
            "{count} scatter entries, where {most} are allowed"
        );
        let most = self.most_requests;
        ensure!(self.waiting() < most, ENOMEM, "the receive queue is full, with {most} requests");
        match sges {
            [only] => _ = self.requests.push((id, *only, 0)),
            _ => self.push_list(id, sges),
        }
        Ok(())
    }

    #[inline(never)]
    fn push_list(&mut self, id: u64, sges: &[Sge]) {
        let (first, rest) = sges.split_first().map_or_else(Default::default, |(a, b)| (*a, b));
        self.requests.push((id, first, rest.len()));
        rest.iter().for_each(|sge| _ = self.sges.push(*sge));
    }

    /// Moves the oldest receive to `into`, if there is one.
    #[inline(always)]
    pub fn take(&mut self, into: &mut Receive) -> bool {
        let Some(&(id, first, more)) = self.requests.pop() else { return false };
        (into.id, into.domain, into.first) = (id, self.domain, first);
        into.rest.clear();
        if more > 0 {
            self.take_rest(more, into);
        }
        true
    }

    #[inline(never)]
    fn take_rest(&mut self, count: usize, into: &mut Receive) {
        into.rest.extend((0..count).map_while(|_| self.sges.pop().copied()));
    }

    pub(crate) fn clear(&mut self) {
        (self.requests, self.sges) = Default::default();
    }
}
