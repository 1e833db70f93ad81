//! A receive queue as the program knows it.

use std::collections::VecDeque;

use ferroce_types::Sge;

use crate::regions::Span;
use crate::{Object, Site};

/// A receive whose completion has not been polled.
pub(crate) struct Receive {
    pub id: u64,
    pub site: Site,
    /// Its first entry, and the addresses from its lowest byte to its highest.
    pub first: Sge,
    pub span: Span,
    /// What the start of `first` held when it was posted, if it is watched.
    pub snapshot: Option<Box<[u8]>>,
}

pub(crate) struct ReceiveQueue {
    pub domain: Option<Object>,
    pub posted: VecDeque<Receive>,
    pub was_used: bool,
}

impl ReceiveQueue {
    pub fn new(domain: Option<Object>) -> Self {
        Self { domain, posted: VecDeque::new(), was_used: false }
    }

    pub fn retire(&mut self, id: u64) -> Option<Receive> {
        self.posted.remove(self.posted.iter().position(|receive| receive.id == id)?)
    }

    /// The queue pairs of a shared queue complete its receives in any order. So where several have
    /// one identifier, nothing tells whose buffer a completion is for, and none is watched.
    pub fn retire_shared(&mut self, id: u64) -> Option<Receive> {
        let mut receive = self.retire(id)?;
        if receive.snapshot.is_some() {
            for twin in self.posted.iter_mut().filter(|other| other.id == id) {
                (twin.snapshot, receive.snapshot) = (None, None);
            }
        }
        Some(receive)
    }
}
