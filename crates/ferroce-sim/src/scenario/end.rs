//! One end of a connection, with the history that the checks need.

use std::collections::VecDeque;
use std::sync::Arc;

use ferroce_engine::cm::Id;
use ferroce_engine::{AddressHandle, MemoryWindow, SendOperation};
use ferroce_types::{QpState, QpType, Sge};

use crate::{Endpoint, Registered, Sim};

/// Bytes on each side of a remote target that must never change.
pub const MARGIN: usize = 8;
/// What memory holds until the device writes it.
pub const BLANK: u8 = 0xa5;

/// Where an end stands, as its program knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    ResolvingAddress,
    ResolvingRoute,
    Connecting,
    /// A request that the program has not answered yet.
    Requested,
    Accepted,
    Established,
    Disconnecting,
    Disconnected,
    /// No event but the device's removal may follow.
    Over,
    /// No event may follow.
    Removed,
}

pub struct End {
    pub process: usize,
    /// The process that it is meant to reach.
    pub other_process: usize,
    pub is_local: bool,
    pub qp_type: QpType,
    pub id: Option<Arc<Id<Sim>>>,
    pub phase: Phase,
    /// Whether the program takes the queue pair through its states itself.
    pub drives_queue_pair: bool,
    pub endpoint: Option<Endpoint>,
    pub window: Option<Arc<MemoryWindow<Sim>>>,
    pub address: Option<Arc<AddressHandle<Sim>>>,
    pub peer: Option<usize>,
    pub is_disturbed: bool,
    /// Whether the network may have kept its peer's messages from it.
    pub was_cut_off: bool,
    pub requests: Vec<Request>,
    /// How many of `requests` have ended.
    pub ended: usize,
    /// How many of the peer's requests are known to have been carried out here.
    pub served: usize,
    pub has_failed: bool,
    /// Atomics posted, which is what the next one must find.
    pub atomics: u64,
    /// What the peer's atomics count in.
    pub counter: Option<Registered>,
    /// Memory that the peer's requests name.
    pub targets: Vec<Arc<Registered>>,
    pub receives: VecDeque<(u64, Scattered)>,
    pub receives_posted: u64,
}

/// A send request.
pub struct Request {
    pub operation: SendOperation,
    pub is_signalled: bool,
    /// What must arrive: at the peer, or for a READ or atomic here.
    pub data: Vec<u8>,
    pub local: Option<Scattered>,
    pub target: Option<Arc<Registered>>,
    /// Whether it breaks a rule, and so must have no effect.
    pub is_forbidden: bool,
    pub has_succeeded: bool,
}

/// Local memory in two pieces, of which the second lies before the first.
pub struct Scattered {
    pub memory: Registered,
    pub cut: usize,
}

impl Scattered {
    pub fn sges(&self) -> Vec<Sge> {
        let (cut, length) = (self.cut as u32, self.memory.whole().length);
        let both = [self.memory.part(length - cut, cut), self.memory.part(0, length - cut)];
        both[usize::from(cut == 0)..].to_vec()
    }

    /// What it holds, in the order of its pieces.
    pub fn gather(&self) -> Vec<u8> {
        self.memory.buffer.with(|bytes| {
            let (second, first) = bytes.split_at(bytes.len() - self.cut);
            [first, second].concat()
        })
    }
}

impl Request {
    pub fn consumes_receive(&self) -> bool {
        matches!(self.operation, SendOperation::Send(_) | SendOperation::Write(_, Some(_)))
    }

    /// Whether a WRITE's data is in its target.
    pub fn has_landed(&self) -> bool {
        let holds = |bytes: &mut [u8]| bytes[MARGIN..][..self.data.len()] == self.data;
        self.target.as_ref().is_none_or(|target| target.buffer.with(holds))
    }
}

impl End {
    pub fn new(process: usize, other_process: usize, is_local: bool, phase: Phase) -> Self {
        Self {
            process,
            other_process,
            is_local,
            qp_type: QpType::Rc,
            id: None,
            phase,
            drives_queue_pair: false,
            endpoint: None,
            window: None,
            address: None,
            peer: None,
            is_disturbed: false,
            was_cut_off: false,
            requests: Vec::new(),
            ended: 0,
            served: 0,
            has_failed: false,
            atomics: 0,
            counter: None,
            targets: Vec::new(),
            receives: VecDeque::new(),
            receives_posted: 0,
        }
    }

    pub fn is_open(&self) -> bool {
        self.id.is_some() || self.endpoint.is_some()
    }

    /// The endpoint, unless it is destroyed or its device is gone.
    pub fn usable(&self) -> Option<&Endpoint> {
        self.endpoint.as_ref().filter(|endpoint| !endpoint.context.device().is_removed())
    }

    pub fn state(&self) -> QpState {
        self.endpoint.as_ref().map_or(QpState::Reset, |endpoint| endpoint.qp.state())
    }

    pub fn can_send(&self) -> bool {
        matches!(self.phase, Phase::Established | Phase::Disconnecting | Phase::Disconnected)
            && self.peer.is_some()
            && self.usable().is_some()
            && self.state() != QpState::Reset
    }
}
