//! The engine's channels and ids.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_cm::Driving;
use ferroce_engine::Engine;
use ferroce_engine::cm::{self, EventDetail, IdOption};
use ferroce_host::Host;
use ferroce_host::instruments::failures;
use ferroce_types::cm::{Address, PathRecord, PortSpace};
use ferroce_types::{AsyncEventKind, Gid, QpAttributes, QpMask, QpState, QpType, Result, limits};
use ferroce_wire::ucma::Offer;

use super::{Device, QueuePair, owner};
use crate::backend::{Addresses, Report};
use crate::sync::lock;

#[derive(Clone)]
pub struct EventChannel {
    pub(super) engine: Arc<Engine<Host>>,
    pub(super) channel: Arc<cm::Channel<Host>>,
}

impl EventChannel {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.signal().as_fd()
    }

    pub fn create_id(&self, space: PortSpace, qp_type: QpType, token: u64) -> Result<Id> {
        failures::check("rdma_create_id")?;
        let id = cm::Id::new(&self.engine, &self.channel, space, qp_type)?;
        id.set_token(token);
        Ok(Id::new(id))
    }

    /// The event is acknowledged before this returns.
    pub fn poll(&self) -> Result<Option<Pending>> {
        let Some(event) = self.channel.try_next()? else { return Ok(None) };
        let mut report = Report::new(event.kind, event.status);
        (report.private_data, report.cause) = (event.private_data, event.cause);
        let mut group = None;
        match event.detail {
            EventDetail::None => {}
            EventDetail::Connection(parameters) => {
                report.connection = parameters;
                report.ece = event.ece;
            }
            EventDetail::Datagram(parameters) => report.datagram = Some(parameters),
            EventDetail::Multicast { token, parameters } => {
                (group, report.datagram) = (Some(token), Some(parameters));
            }
        }
        let token = event.listener.as_ref().unwrap_or(&event.id).token();
        let request = event.listener.map(|_| Id::new(event.id));
        Ok(Some(Pending { token, report, group, request }))
    }
}

/// An event whose id has not seen it yet.
pub struct Pending {
    token: u64,
    report: Report,
    group: Option<u64>,
    request: Option<Id>,
}

impl Pending {
    pub fn token(&self) -> u64 {
        self.token
    }
}

owner! {
    Owned(cm::Id<Host>);
}

pub struct Id {
    owned: Owned,
    /// Every group that it has joined. A membership's token is its place here.
    groups: Mutex<Vec<Address>>,
}

impl Id {
    fn new(id: Arc<cm::Id<Host>>) -> Self {
        Self { owned: Owned(id), groups: Mutex::default() }
    }

    fn id(&self) -> &cm::Id<Host> {
        &self.owned.0
    }

    /// Gives what the program should see of the event, and the new id of a request.
    pub fn digest(&self, pending: Pending, new_token: u64) -> Option<(Report, Option<Id>)> {
        let Pending { mut report, group, request, .. } = pending;
        if let Some(place) = group {
            report.group = Some(*lock(&self.groups).get(place as usize)?);
        }
        Some((report, request.inspect(|request| request.id().set_token(new_token))))
    }

    pub fn bind(&self, address: Address) -> Result<()> {
        failures::check("rdma_bind_addr")?;
        self.id().bind(address)
    }

    pub fn listen(&self, backlog: u32) -> Result<()> {
        failures::check("rdma_listen")?;
        self.id().listen(backlog as i32)
    }

    pub fn resolve_address(&self, source: Option<Address>, to: Address, _: Duration) -> Result<()> {
        failures::check("rdma_resolve_addr")?;
        self.id().resolve_address(source, to)
    }

    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        failures::check("rdma_resolve_route")?;
        self.id().resolve_route(timeout)
    }

    pub fn set(&self, option: IdOption) -> Result<()> {
        self.id().set_option(option)
    }

    pub fn notify(&self, event: AsyncEventKind) -> Result<()> {
        self.id().notify(event)
    }

    pub fn migrate(&self, to: &EventChannel) -> Result<()> {
        self.id().migrate(&to.channel)
    }

    pub fn join(&self, group: Address, send_only: bool) -> Result<()> {
        let mut groups = lock(&self.groups);
        let place = groups.iter().position(|known| *known == group).unwrap_or(groups.len());
        self.id().join(group, send_only, place as u64)?;
        if place == groups.len() {
            groups.push(group);
        }
        Ok(())
    }

    pub fn leave(&self, group: Address) -> Result<()> {
        self.id().leave(group)
    }

    pub fn addresses(&self) -> Result<Addresses> {
        let found = self.id().location()?.addresses;
        let port = found.interface.map(|_| limits::PORT);
        Ok(Addresses { local: found.source, peer: found.destination, port })
    }

    pub fn gids(&self) -> Result<Option<(Gid, Gid)>> {
        let found = self.id().location()?.addresses;
        Ok(found.interface.map(|_| (found.source_gid, found.destination_gid)))
    }

    pub fn paths(&self) -> Result<Vec<PathRecord>> {
        Ok(self.id().location()?.paths)
    }

    pub fn device(&self) -> Result<Option<Device>> {
        Ok(self.id().location()?.device.map(|device| Device(self.id().engine().clone(), device)))
    }

    pub fn queue_pair_attributes(&self, state: QpState) -> Result<(QpAttributes, QpMask)> {
        self.id().qp_attributes(state)
    }

    pub fn attach(&self, queue_pair: &QueuePair, driving: Driving) -> Result<()> {
        self.id().adopt_queue_pair(&queue_pair.0, driving)
    }

    pub fn connect(&self, offer: Offer<'_>) -> Result<()> {
        failures::check("rdma_connect")?;
        self.set_ece(&offer)?;
        self.id().connect(Some(offer.parameters), offer.private_data)
    }

    pub fn accept(&self, offer: Offer<'_>) -> Result<()> {
        failures::check("rdma_accept")?;
        self.set_ece(&offer)?;
        self.id().accept(Some(offer.parameters), offer.private_data)
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.id().reject(private_data)
    }

    pub fn establish(&self) -> Result<()> {
        self.id().establish()
    }

    pub fn disconnect(&self) -> Result<()> {
        self.id().disconnect()
    }

    fn set_ece(&self, offer: &Offer<'_>) -> Result<()> {
        if offer.ece.vendor_id == 0 { Ok(()) } else { self.id().set_local_ece(offer.ece) }
    }
}
