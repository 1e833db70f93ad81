//! What can be seen of a queue pair from outside: its traffic, and the data that it has to send.

use std::hash::Hasher;

use super::QueuePair;
use crate::{Environment, Gather, Memory, SendOperation};

/// What a queue pair has carried since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Bytes of payload sent, repeats included.
    pub sent_bytes: u64,
    /// Bytes of payload that reached it, repeats included.
    pub received_bytes: u64,
    /// Request packets that were sent again.
    pub retransmitted_packets: u64,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, more: Self) {
        self.sent_bytes += more.sent_bytes;
        self.received_bytes += more.received_bytes;
        self.retransmitted_packets += more.retransmitted_packets;
    }
}

/// A SEND or WRITE that has not completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfinished {
    /// The program's identifier for it.
    pub id: u64,
    /// The sequence number after its last packet's, widened so that it never wraps.
    pub end: u64,
}

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// What it has carried.
    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// The oldest unfinished SEND or WRITE that ends after `psn`.
    pub fn unfinished_after(&self, psn: u64) -> Option<Unfinished> {
        let works = &self.sends.works;
        let mut later =
            (works.partition_point(|work| work.end_psn <= psn)..).map_while(|it| works.get(it));
        let work = later.find(|work| {
            matches!(work.operation, SendOperation::Send(_) | SendOperation::Write(..))
        })?;
        Some(Unfinished { id: work.id, end: work.end_psn })
    }

    /// A hash of the request's data as it is now, if it is still unfinished and can be read.
    pub fn digest(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        request: Unfinished,
    ) -> Option<u64> {
        const STEP: usize = 4096;
        let works = &self.sends.works;
        let work = works.get(works.partition_point(|work| work.end_psn < request.end));
        let work = work.filter(|work| (work.id, work.end_psn) == (request.id, request.end))?;
        let (mut hasher, mut buffer) = (std::hash::DefaultHasher::new(), [0; STEP]);
        let keys = self.keys.within(environment.keys(), self.setup.domain);
        let hashed = self.sends.payload(work.data, 0, work.length, keys).for_each(|piece| {
            (0..piece.length()).step_by(STEP).try_for_each(|start| {
                let part = &mut buffer[..STEP.min(piece.length() - start)];
                piece.read_at(start, part).map(|()| hasher.write(part))
            })
        });
        hashed.ok().map(|()| hasher.finish())
    }
}
