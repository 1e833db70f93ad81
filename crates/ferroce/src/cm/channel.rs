//! Event channels.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::{Event, Id, PortSpace};
use crate::backend::{Raw, on};
use crate::macros::debug_by;
use crate::sync::{Deadline, wait_for};
use crate::verbs::QpType;
use crate::{Backend, Result};

/// Where the events of some ids arrive (`rdma_event_channel`).
///
/// Its descriptor is readable while it has an event. A clone is another handle to the same channel.
#[derive(Clone)]
pub struct EventChannel {
    pub(super) raw: Raw!(EventChannel),
    backend: Backend,
}

impl EventChannel {
    /// Makes a channel.
    pub fn new(backend: &Backend) -> Result<Self> {
        let raw = on!(&backend.0, |backend, wrap| wrap(backend.create_event_channel()?));
        Ok(Self { raw, backend: backend.clone() })
    }

    /// The back end that it belongs to.
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// Makes an id: for datagrams in the UDP and IPoIB spaces, otherwise for a reliable connection.
    pub fn create_id(&self, space: PortSpace) -> Result<Id> {
        self.create_typed_id(space, QpType::Rc)
    }

    /// Makes an id for this type of queue pair, which only [`PortSpace::Ib`] leaves open.
    pub fn create_typed_id(&self, space: PortSpace, qp_type: QpType) -> Result<Id> {
        let qp_type = match space {
            PortSpace::Ib => qp_type,
            PortSpace::Udp | PortSpace::Ipoib => QpType::Ud,
            _ => QpType::Rc,
        };
        let key = Id::new_key();
        let raw = on!(&self.raw, |channel, wrap| wrap(channel.create_id(space, qp_type, key)?));
        Ok(Id::new(raw, key, self, space, qp_type))
    }

    /// The next event, if there is one.
    ///
    /// Reading an event acts on it: the peer's reply takes the id's queue pair to RTS, and a join
    /// attaches it to the group.
    pub fn poll(&self) -> Result<Option<Event>> {
        loop {
            let key = Id::new_key();
            let (id, digested) = on!(&self.raw, |channel, wrap, peel| {
                let Some(pending) = channel.poll()? else { return Ok(None) };
                let Some(id) = Id::find(pending.token()) else { continue };
                let digested = peel(id.raw()?)?.digest(pending, key);
                (id, digested.map(|(report, request)| (report, request.map(wrap))))
            });
            let Some((report, request)) = digested else { continue };
            let request = request.map(|raw| Id::new(raw, key, self, id.port_space(), id.qp_type()));
            if let Some(event) = Event::new(id, report, request) {
                ferroce_host::exit::hold_back();
                return Ok(Some(event));
            }
        }
    }

    /// Waits for the next event, for at most `timeout`.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Event> {
        wait_for(self.as_fd(), Deadline::after(timeout), "a connection event", || self.poll())
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        on!(&self.raw, |channel| channel.descriptor())
    }
}

debug_by!(EventChannel: backend);
