//! Listeners, and the requests that wait for the program to read them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};

use ferroce_types::Result;
use ferroce_types::cm::PortSpace;
use ferroce_wire::mad::RejectReason;
use rustc_hash::FxHashMap;

use super::endpoint::State;
use super::{Id, Manager};
use crate::{Binding, BindingMode, Environment, Event};

const MAX_BACKLOG: usize = 1024;
/// Requests beyond their backlogs that one process holds. Their senders repeat the rest.
const MAX_HELD: usize = 16_384;

#[derive(Debug)]
struct Backlog {
    limit: usize,
    /// Requests whose events have been raised.
    unread: BTreeSet<Id>,
    /// Requests that found the backlog full. Ids rise, so the first is the oldest.
    held: BTreeMap<Id, Event>,
}

#[derive(Debug, Default)]
pub(super) struct Listeners {
    by_port: FxHashMap<(PortSpace, u16), Vec<Id>>,
    backlogs: FxHashMap<Id, Backlog>,
    held: usize,
}

impl Listeners {
    pub(super) fn on_port(&self, space: PortSpace, port: u16) -> &[Id] {
        self.by_port.get(&(space, port)).map_or(&[], Vec::as_slice)
    }

    pub(super) fn has_room(&self, listener: Id) -> bool {
        self.backlogs.get(&listener).is_some_and(|backlog| backlog.unread.len() < backlog.limit)
    }

    pub(super) fn can_hold(&self) -> bool {
        self.held < MAX_HELD
    }

    /// Forgets a listener that has stopped, and returns its unread requests.
    pub(super) fn remove(&mut self, listener: Id) -> Vec<Id> {
        self.backlogs
            .remove(&listener)
            .map_or_else(Vec::new, |backlog| Vec::from_iter(backlog.unread))
    }
}

impl Manager {
    /// Starts to take requests. An idle id is bound to 0.0.0.0 and an ephemeral port.
    /// As `rdma_listen`, with the backlog of `ucma_listen`.
    pub fn listen(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        backlog: i32,
    ) -> Result<()> {
        if self.endpoints.live(id)?.state == State::Idle {
            self.bind_idle(environment, id, SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)), None)?;
        }
        let endpoint = self.endpoints.live(id)?;
        endpoint.expect(&[State::Bound])?;
        if let Some(lease) = &mut endpoint.lease {
            let binding = Binding { mode: BindingMode::Listening, ..lease.binding };
            self.ports.amend(environment, lease, binding)?;
            let key = (binding.space, binding.address.port());
            self.listeners.by_port.entry(key).or_default().push(id);
        }
        endpoint.state = State::Listening;
        let limit = match usize::try_from(backlog) {
            Ok(limit @ 1..=MAX_BACKLOG) => limit,
            _ => MAX_BACKLOG,
        };
        let backlog = Backlog { limit, unread: BTreeSet::new(), held: BTreeMap::new() };
        self.listeners.backlogs.insert(id, backlog);
        Ok(())
    }

    /// Notes that the program has read the connection request that made `id`. That makes room in
    /// the backlog, and the id now outlives its listener.
    pub fn handle_request_read(&mut self, id: Id) {
        self.leave_backlog(id);
    }

    /// Raises a request's event, or holds it until the backlog has room.
    pub(super) fn enter_backlog(&mut self, listener: Id, event: Event) {
        let Some(backlog) = self.listeners.backlogs.get_mut(&listener) else { return };
        if backlog.unread.len() < backlog.limit {
            tracing::debug!("id {}: ConnectRequest on listener {}", event.id.0, listener.0);
            backlog.unread.insert(event.id);
            self.events.push_back(event);
        } else {
            backlog.held.insert(event.id, event);
            self.listeners.held += 1;
        }
    }

    pub(super) fn leave_backlog(&mut self, id: Id) {
        let endpoint = self.endpoints.all.get_mut(&id);
        let Some(listener) = endpoint.and_then(|endpoint| endpoint.listener.take()) else { return };
        let Some(backlog) = self.listeners.backlogs.get_mut(&listener) else { return };
        if backlog.held.remove(&id).is_some() {
            self.listeners.held -= 1;
        } else if backlog.unread.remove(&id)
            && let Some((_, event)) = backlog.held.pop_first()
        {
            self.listeners.held -= 1;
            self.enter_backlog(listener, event);
        }
    }

    /// Whether `id` is a request that the driver has not been told of.
    pub(super) fn is_held(&self, id: Id) -> bool {
        let listener = self.endpoints.any(id).ok().and_then(|endpoint| endpoint.listener);
        let backlog = listener.and_then(|listener| self.listeners.backlogs.get(&listener));
        backlog.is_some_and(|backlog| backlog.held.contains_key(&id))
    }

    /// Takes no more requests, and refuses the held ones as their next retry would be.
    pub(super) fn stop_listening(&mut self, environment: &mut dyn Environment, id: Id) {
        let Some(backlog) = self.listeners.backlogs.get(&id) else { return };
        for request in backlog.held.keys().copied().collect::<Vec<_>>() {
            if let Ok(connection) = self.endpoints.any(request).and_then(|held| held.connection()) {
                let reason = RejectReason::INVALID_SERVICE_ID;
                _ = self.connections.reject(environment, connection, reason, &[]);
            }
            _ = self.destroy_id(environment, request);
        }
        let lease = self.endpoints.any(id).ok().and_then(|endpoint| endpoint.lease.as_ref());
        let Some(key) = lease.map(|lease| (lease.binding.space, lease.binding.address.port()))
        else {
            return;
        };
        if let Some(listeners) = self.listeners.by_port.get_mut(&key) {
            listeners.retain(|&listener| listener != id);
            if listeners.is_empty() {
                self.listeners.by_port.remove(&key);
            }
        }
    }
}
