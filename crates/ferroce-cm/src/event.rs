//! What the manager tells the program.

use ferroce_types::cm::{ConnectionParameters, DatagramParameters, Ece, EventKind};

use crate::Id;

/// Something that happened to an id (`rdma_cm_event`).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The id. In a connection request it is new.
    pub id: Id,
    /// The listener that a connection request came to.
    pub listener: Option<Id>,
    /// What happened.
    pub kind: EventKind,
    /// 0, a negated errno, a reject reason or a SIDR status.
    pub status: i32,
    /// The peer's or the group's parameters.
    pub detail: EventDetail,
    /// The peer's private data, at its field's full size. Empty if the event has none.
    pub private_data: Vec<u8>,
    /// The peer's ECE, in a connection request or response.
    pub ece: Ece,
    /// What went wrong, in plain words, if something did.
    pub cause: Option<String>,
}

/// The parameters that come with an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventDetail {
    /// None.
    None,
    /// A connection's, with the depths swapped to this side's view.
    Connection(ConnectionParameters),
    /// A resolved datagram service's.
    Datagram(DatagramParameters),
    /// A multicast group's.
    Multicast {
        /// What was passed to [`join`](crate::Manager::join).
        token: u64,
        /// Where to send.
        parameters: DatagramParameters,
    },
}

impl Event {
    pub(crate) fn new(id: Id, kind: EventKind) -> Self {
        Self {
            id,
            listener: None,
            kind,
            status: 0,
            detail: EventDetail::None,
            private_data: Vec::new(),
            ece: Ece::default(),
            cause: None,
        }
    }

    pub(crate) fn failure(id: Id, kind: EventKind, status: i32, cause: impl Into<String>) -> Self {
        Self { status, cause: Some(cause.into()), ..Self::new(id, kind) }
    }
}
