//! The RDMA CM: ids with IP addresses and ports, over the InfiniBand CM's connections.
//!
//! The rules that Linux keeps in its user-space interface (the backlog, and the silence of ids
//! that have not been accepted) are here too.

mod address;
mod arrival;
mod bind;
mod connect;
mod endpoint;
mod ephemeral;
mod infiniband;
mod listen;
mod multicast;
mod notices;
mod ports;
mod query;
mod request;
mod resolve;
mod survey;
mod values;

use std::collections::VecDeque;

pub(crate) use address::ip_of;
use endpoint::{Endpoint, State};
use ferroce_types::cm::{EventKind, PortSpace};
use ferroce_types::{Error, Instant, QpType, Result, ensure, error};
use ferroce_wire::mad::Message;
use infiniband::Administration;
use listen::Listeners;
use ports::Ports;
use rustc_hash::FxHashMap;
pub use survey::IdStatus;
pub use values::{Addresses, Id, IdOption, Membership, Offer};

use crate::ib::Connections;
use crate::{Environment, Event, Incoming, recipient};

/// The ids of one process in one network namespace.
#[derive(Debug, Default)]
pub struct Manager {
    endpoints: Endpoints,
    ports: Ports,
    listeners: Listeners,
    connections: Connections,
    administration: Administration,
    events: VecDeque<Event>,
}

impl Manager {
    /// Makes an id. `qp_type` counts only in the IB port space.
    pub fn create_id(&mut self, space: PortSpace, qp_type: QpType) -> Result<Id> {
        let qp_type = match space {
            PortSpace::Ib => qp_type,
            PortSpace::Udp | PortSpace::Ipoib => QpType::Ud,
            _ => QpType::Rc,
        };
        Ok(self.endpoints.insert(Endpoint::new(space, qp_type)))
    }

    /// Destroys an id, and tells its peer. Returns the ids of a listener's unread requests, which
    /// go with it: the driver discards their events.
    pub fn destroy_id(&mut self, environment: &mut dyn Environment, id: Id) -> Result<Vec<Id>> {
        self.endpoints.any(id)?;
        self.tear_down(environment, id);
        self.leave_backlog(id);
        self.endpoints.all.remove(&id);
        let unread = self.listeners.remove(id);
        for &request in &unread {
            self.destroy_id(environment, request)?;
        }
        Ok(unread)
    }

    /// Takes a MAD. An error says why it was dropped.
    pub fn handle_mad(
        &mut self,
        environment: &mut dyn Environment,
        incoming: &Incoming<'_>,
    ) -> Result<()> {
        let mad = recipient::parse(incoming.mad)?;
        let (name, source) = (mad.message.name(), incoming.flow.source);
        tracing::debug!("received {name} from {source}");
        let result = match &mad.message {
            Message::Request(request) => self.handle_request(environment, incoming, &mad, request),
            Message::SidrRequest(request) => {
                self.handle_sidr_request(environment, incoming, mad.transaction, request)
            }
            _ => self.connections.handle(environment, incoming, &mad),
        };
        self.take_notices(environment);
        result.map_err(|why| {
            Error::new(why.errno(), format!("{name} from {source}: {}", why.cause()))
        })
    }

    /// Does what is due by now.
    pub fn handle_timeout(&mut self, environment: &mut dyn Environment) {
        self.administration.client.handle_timeout(environment);
        self.take_answers(environment);
        self.connections.handle_timeout(environment);
        self.take_notices(environment);
    }

    /// Ends the connections with a process of this host that has died, which had these blocks.
    pub fn handle_peer_death(&mut self, environment: &mut dyn Environment, blocks: &[u16]) {
        for &block in blocks {
            self.connections.handle_peer_death(environment, block);
        }
        self.take_notices(environment);
    }

    /// Whether any connection would be ended by the death of the local process with this block.
    pub fn has_peer(&self, block: u16) -> bool {
        self.connections.has_peer(block)
    }

    /// The other end of an id's connection, if that is on another host.
    pub fn remote_peer(&self, id: Id) -> Option<crate::RemotePeer> {
        self.connections.remote_peer(self.endpoints.any(id).ok()?.connection?)
    }

    /// Ends one id's connection, as if its peer's process had died.
    pub fn handle_peer_loss(&mut self, environment: &mut dyn Environment, id: Id) {
        if let Some(connection) = self.endpoints.any(id).ok().and_then(|found| found.connection) {
            self.connections.lose_peer(environment, connection, "the peer's process has ended");
            self.take_notices(environment);
        }
    }

    /// Ends the wait of the requests to `port` at `host`. They are refused, as nobody listens there,
    /// or else `unreachable` for this cause.
    pub fn end_requests(
        &mut self,
        environment: &mut dyn Environment,
        host: std::net::IpAddr,
        port: u16,
        unreachable: Option<&str>,
    ) {
        self.connections.end_requests(environment, host, port, unreachable);
        self.take_notices(environment);
    }

    /// Tears down the ids of a device that is gone. Each can then only be queried and destroyed.
    pub fn handle_device_removal(&mut self, environment: &mut dyn Environment, interface: u32) {
        for id in self.endpoints.matching(|endpoint| endpoint.interface == Some(interface)) {
            if self.is_held(id) {
                _ = self.destroy_id(environment, id);
                continue;
            }
            let Ok(endpoint) = self.endpoints.live(id) else { continue };
            endpoint.state = State::Removed;
            self.tear_down(environment, id);
            let cause = format!("interface {interface} is gone");
            self.emit(Event::failure(id, EventKind::DeviceRemoval, 0, cause));
        }
    }

    /// Destroys every id, as at exit.
    pub fn shutdown(&mut self, environment: &mut dyn Environment) {
        for id in self.endpoints.matching(|_| true) {
            // Requests may have gone with their listener.
            _ = self.destroy_id(environment, id);
        }
        self.events.clear();
    }

    /// The oldest event that has not been taken.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.connections
            .poll_timeout()
            .into_iter()
            .chain(self.administration.client.poll_timeout())
            .min()
    }

    /// Gives up all that an id holds outside itself.
    fn tear_down(&mut self, environment: &mut dyn Environment, id: Id) {
        self.stop_listening(environment, id);
        let Some(endpoint) = self.endpoints.all.get_mut(&id) else { return };
        let groups = std::mem::take(&mut endpoint.groups);
        if let Some(connection) = endpoint.connection.take() {
            self.connections.destroy(environment, connection);
        }
        if let Some(lease) = endpoint.lease.take() {
            self.ports.release(environment, lease);
        }
        for group in groups {
            self.leave_on_subnet(environment, id, group.token);
        }
    }

    fn emit(&mut self, event: Event) {
        let Event { id: Id(id), kind, .. } = event;
        if self.endpoints.any(event.id).is_ok_and(|endpoint| endpoint.unaccepted) {
            return tracing::debug!("id {id}: {kind:?} is dropped, since it was never accepted");
        }
        match &event.cause {
            Some(cause) => tracing::warn!("id {id}: {kind:?}: {cause}"),
            None => tracing::debug!("id {id}: {kind:?}"),
        }
        self.events.push_back(event);
    }
}

/// The state behind each id.
#[derive(Debug, Default)]
struct Endpoints {
    all: FxHashMap<Id, Box<Endpoint>>,
    last: u64,
}

impl Endpoints {
    fn next_id(&self) -> Id {
        Id(self.last + 1)
    }

    fn insert(&mut self, endpoint: Endpoint) -> Id {
        let id = self.next_id();
        self.last = id.0;
        self.all.insert(id, Box::new(endpoint));
        id
    }

    fn any(&self, id: Id) -> Result<&Endpoint> {
        self.all.get(&id).map(Box::as_ref).ok_or_else(|| unknown(id))
    }

    /// Fails for an id whose device is gone.
    fn live(&mut self, id: Id) -> Result<&mut Endpoint> {
        let endpoint = self.all.get_mut(&id).ok_or_else(|| unknown(id))?;
        ensure!(endpoint.state != State::Removed, ENXIO, "the id's device is gone");
        Ok(endpoint)
    }

    /// Oldest first.
    fn matching(&self, wanted: impl Fn(&Endpoint) -> bool) -> Vec<Id> {
        let found = self.all.iter().filter(|(_, endpoint)| wanted(endpoint));
        let mut ids: Vec<_> = found.map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }
}

fn unknown(Id(id): Id) -> Error {
    error!(ENOENT, "id {id} does not exist")
}
