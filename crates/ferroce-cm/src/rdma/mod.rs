//! The RDMA CM. Only its interface so far: every call gives `ENOSYS`.
#![allow(unused_variables, dead_code)]

use std::time::Duration;

use ferroce_types::cm::{Address, ConnectionParameters, Ece, PathRecord, PortSpace};
use ferroce_types::{AsyncEventKind, Gid, Instant, QpAttributes, QpMask, QpState, QpType, Result};

use crate::{Environment, Event, Incoming};

/// Names an id. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u64);

/// A setting of an id (`rdma_set_option`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdOption {
    /// The traffic class of its packets.
    TypeOfService(u8),
    /// Whether it may share its address with ids that do not listen.
    ReuseAddress(bool),
    /// Whether it leaves the other address family alone.
    FamilyOnly(bool),
    /// The exponent of its queue pair's acknowledgement timeout.
    AckTimeout(u8),
    /// Its path, in place of route resolution.
    Path(PathRecord),
}

/// What one end sends when it connects or accepts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer<'a> {
    /// Its queue pair and depths: see [`Manager::complete_parameters`].
    pub parameters: ConnectionParameters,
    /// Bytes for the peer's program.
    pub private_data: &'a [u8],
    /// Its vendor options.
    pub ece: Ece,
}

/// Where an id stands (`rdma_addr`, and its device).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    /// Its own address, once it has one.
    pub source: Option<Address>,
    /// Its peer's.
    pub destination: Option<Address>,
    /// Its device's interface.
    pub interface: Option<u32>,
    /// Its own GID, or zeros.
    pub source_gid: Gid,
    /// Its peer's GID, or zeros.
    pub destination_gid: Gid,
    /// The partition key of its address, which is 0 on RoCE.
    pub pkey: u16,
}

/// An id's place in a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership {
    /// The address that was joined.
    pub address: Address,
    /// The group's GID.
    pub gid: Gid,
    /// Whether the id only sends.
    pub send_only: bool,
    /// What its events carry.
    pub token: u64,
}

/// The ids of one process in one network namespace.
#[derive(Debug, Default)]
pub struct Manager {}

fn absent<T>() -> Result<T> {
    ferroce_types::bail!(ENOSYS, "the connection manager is not there yet")
}

impl Manager {
    /// Makes an id. `qp_type` counts only in the IB port space.
    pub fn create_id(&mut self, space: PortSpace, qp_type: QpType) -> Result<Id> {
        absent()
    }
    /// Destroys an id, and tells its peer. Returns the ids of a listener's unread requests, which
    /// go with it: the driver discards their events.
    pub fn destroy_id(&mut self, environment: &mut dyn Environment, id: Id) -> Result<Vec<Id>> {
        absent()
    }
    /// Changes a setting.
    pub fn set_option(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        option: IdOption,
    ) -> Result<()> {
        absent()
    }
    /// Gives an id its address and port.
    pub fn bind(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        address: Address,
    ) -> Result<()> {
        absent()
    }
    /// Starts to take requests.
    pub fn listen(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        backlog: i32,
    ) -> Result<()> {
        absent()
    }
    /// Finds the device and source address for `destination`. An event follows.
    pub fn resolve_address(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        source: Option<Address>,
        destination: Address,
    ) -> Result<()> {
        absent()
    }
    /// Finds the path. An event follows.
    pub fn resolve_route(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        timeout: Duration,
    ) -> Result<()> {
        absent()
    }
    /// Checks the depths that a program gave to connect or accept, and fills in the defaults for
    /// `None` and for depths of 0xFF. The driver then adds its queue pair's number.
    pub fn complete_parameters(
        &self,
        id: Id,
        given: Option<ConnectionParameters>,
    ) -> Result<ConnectionParameters> {
        absent()
    }
    /// Sends a REQ, or for datagrams a SIDR_REQ.
    pub fn connect(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        offer: &Offer<'_>,
    ) -> Result<()> {
        absent()
    }
    /// Answers a request. The driver first takes a connected queue pair through INIT, RTR and RTS.
    pub fn accept(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        offer: &Offer<'_>,
    ) -> Result<()> {
        absent()
    }
    /// Sends the RTU, after a connection response. No event follows.
    pub fn establish(&mut self, environment: &mut dyn Environment, id: Id) -> Result<()> {
        absent()
    }
    /// Refuses a request or response. `reason` is 28, 35, or 0 for 28.
    pub fn reject(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        reason: u16,
        private_data: &[u8],
    ) -> Result<()> {
        absent()
    }
    /// Sends a DREQ, or the DREP that is owed. The driver puts the queue pair in error.
    pub fn disconnect(&mut self, environment: &mut dyn Environment, id: Id) -> Result<()> {
        absent()
    }
    /// Passes on an event of the id's queue pair.
    pub fn notify(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        event: AsyncEventKind,
    ) -> Result<()> {
        absent()
    }
    /// Joins a multicast group. An event with `token` follows; the driver attaches the queue pair.
    pub fn join(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        address: Address,
        send_only: bool,
        token: u64,
    ) -> Result<()> {
        absent()
    }
    /// Leaves the group last joined at `address`. The driver detaches, and discards its events.
    pub fn leave(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        address: Address,
    ) -> Result<Membership> {
        absent()
    }

    /// The attributes that take the id's queue pair to `state`.
    pub fn qp_attributes(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        state: QpState,
    ) -> Result<(QpAttributes, QpMask)> {
        absent()
    }
    /// The id's queue pair type. A request's comes from the peer.
    pub fn qp_type(&self, id: Id) -> Result<QpType> {
        absent()
    }
    /// The id's addresses and device.
    pub fn addresses(&self, id: Id) -> Result<Addresses> {
        absent()
    }
    /// The id's paths: none, the primary, or that and the alternate.
    pub fn paths(&self, id: Id) -> Result<Vec<PathRecord>> {
        absent()
    }

    /// Takes a MAD. An error says why it was dropped.
    pub fn handle_mad(
        &mut self,
        environment: &mut dyn Environment,
        incoming: &Incoming<'_>,
    ) -> Result<()> {
        absent()
    }
    /// Does what is due by now.
    pub fn handle_timeout(&mut self, environment: &mut dyn Environment) {}
    /// Notes that the program has read the connection request that made `id`. That makes room in
    /// the backlog, and the id now outlives its listener.
    pub fn handle_request_read(&mut self, id: Id) {}
    /// Ends the connections with a process of this host that has died, which had these blocks.
    pub fn handle_peer_death(&mut self, environment: &mut dyn Environment, blocks: &[u16]) {}
    /// Ends one id's connection, as if its peer's process had died.
    pub fn handle_peer_loss(&mut self, environment: &mut dyn Environment, id: Id) {}
    /// Tears down the ids of a device that is gone. Each can then only be destroyed.
    pub fn handle_device_removal(&mut self, environment: &mut dyn Environment, interface: u32) {}
    /// Destroys every id, as at exit.
    pub fn shutdown(&mut self, environment: &mut dyn Environment) {}

    /// The oldest event that has not been taken.
    pub fn poll_event(&mut self) -> Option<Event> {
        None
    }
    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn poll_timeout(&self) -> Option<Instant> {
        None
    }
}
