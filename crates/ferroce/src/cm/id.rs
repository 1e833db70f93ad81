//! Ids: their addresses, options and groups.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use ferroce_cm::IdOption;

use super::{ConnectionParameters, EventChannel, PathRecord, PortSpace};
use crate::backend::{Addresses, Raw, on};
use crate::macros::debug_by;
use crate::sync::{Birth, PerProcess, check_birth, lock};
use crate::verbs::{Context, Device, Gid, QpType, QueuePair};
use crate::{Address, Backend, Error, ErrorKind, Result};

/// Every id, by the key that its events carry.
static IDS: PerProcess<Mutex<BTreeMap<u64, Weak<Inner>>>> = PerProcess::new();

/// One end of a connection, a listener, or a user of datagrams (`rdma_cm_id`).
///
/// A clone is another handle to the same id, and equal to it. Dropping the last one ends the
/// connection, or refuses the request, and discards the events that were not read.
#[derive(Clone)]
pub struct Id(pub(super) Arc<Inner>);

pub(super) struct Inner {
    raw: Raw!(Id),
    /// After `raw`, which uses it.
    pub queue_pair: Mutex<Option<QueuePair>>,
    pub request: OnceLock<ConnectionParameters>,
    context: Mutex<Option<Context>>,
    backend: Backend,
    pub birth: Birth,
    key: u64,
    token: AtomicUsize,
    space: PortSpace,
    qp_type: QpType,
}

impl Drop for Inner {
    fn drop(&mut self) {
        lock(IDS.get_or_init(Default::default)).remove(&self.key);
    }
}

/// How an id takes part in a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Membership {
    /// It sends and receives.
    Full,
    /// It only sends.
    SendOnly,
}

impl Id {
    pub(super) fn new_key() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        NEXT.fetch_add(1, Relaxed)
    }

    pub(super) fn new(
        raw: Raw!(Id),
        key: u64,
        channel: &EventChannel,
        space: PortSpace,
        qp_type: QpType,
    ) -> Self {
        let inner = Arc::new(Inner {
            raw,
            queue_pair: Mutex::default(),
            request: OnceLock::new(),
            context: Mutex::default(),
            backend: channel.backend().clone(),
            birth: Birth::now(),
            key,
            token: AtomicUsize::new(0),
            space,
            qp_type,
        });
        lock(IDS.get_or_init(Default::default)).insert(key, Arc::downgrade(&inner));
        Self(inner)
    }

    pub(super) fn find(key: u64) -> Option<Self> {
        lock(IDS.get_or_init(Default::default)).get(&key).and_then(Weak::upgrade).map(Self)
    }

    pub(super) fn raw(&self) -> Result<&Raw!(Id)> {
        check_birth(self.0.birth).map(|()| &self.0.raw)
    }

    /// The back end that it belongs to.
    pub fn backend(&self) -> &Backend {
        &self.0.backend
    }

    /// Its port space.
    pub fn port_space(&self) -> PortSpace {
        self.0.space
    }

    /// The type that its queue pair must have.
    pub fn qp_type(&self) -> QpType {
        self.0.qp_type
    }

    /// What [`set_token`](Self::set_token) stored; 0 at first.
    pub fn token(&self) -> usize {
        self.0.token.load(Relaxed)
    }

    /// Stores a number of the caller's, by which to find its own state from an event.
    pub fn set_token(&self, token: usize) {
        self.0.token.store(token, Relaxed);
    }

    /// Gives it an address and a port. Port 0 picks a free one; a specific address, a device.
    pub fn bind(&self, address: impl Into<Address>) -> Result<()> {
        let address = address.into();
        on!(self.raw()?, |id| id.bind(address.raw())).map_err(|error| {
            let error = Error::from(error).during(format_args!("cannot bind to {address}"));
            match error.kind() {
                ErrorKind::AddressInUse => error.advise("choose another port"),
                ErrorKind::AddressUnavailable => {
                    error.advise("the address must be this host's, and the port free")
                }
                ErrorKind::NoDevice => error.advise("use an address of an RDMA device"),
                _ => error,
            }
        })
    }

    /// Starts to take requests, of which `backlog` may wait unread; 0 means the most.
    pub fn listen(&self, backlog: u32) -> Result<()> {
        Ok(on!(self.raw()?, |id| id.listen(backlog.min(i32::MAX as u32)))?)
    }

    /// Finds the device and the source address for `destination`. An event follows.
    pub fn resolve_address(
        &self,
        source: Option<Address>,
        destination: impl Into<Address>,
        timeout: Duration,
    ) -> Result<()> {
        let (source, destination) = (source.map(Address::raw), destination.into().raw());
        Ok(on!(self.raw()?, |id| id.resolve_address(source, destination, timeout))?)
    }

    /// Finds the path, once the address is resolved. An event follows.
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        Ok(on!(self.raw()?, |id| id.resolve_route(timeout))?)
    }

    /// Gives the path, in place of [`resolve_route`](Self::resolve_route). An event follows.
    pub fn set_path(&self, path: &PathRecord) -> Result<()> {
        self.set(IdOption::Path(*path))
    }

    /// Sets the IP type of service of its packets.
    pub fn set_type_of_service(&self, service: u8) -> Result<()> {
        self.set(IdOption::TypeOfService(service))
    }

    /// Lets it share its address with other ids that set this, as long as none listens.
    pub fn set_reuse_address(&self, reuse: bool) -> Result<()> {
        self.set(IdOption::ReuseAddress(reuse))
    }

    /// Says whether a wildcard address leaves the other IP version alone.
    pub fn set_family_only(&self, only: bool) -> Result<()> {
        self.set(IdOption::FamilyOnly(only))
    }

    /// Sets its queue pair's acknowledgement timeout to 4.096 µs times 2 to the `exponent`.
    pub fn set_ack_timeout(&self, exponent: u8) -> Result<()> {
        self.set(IdOption::AckTimeout(exponent))
    }

    /// Moves it, and its unread events, to another channel.
    pub fn migrate(&self, channel: &EventChannel) -> Result<()> {
        Ok(on!(self.raw()?, |id, _wrap, peel| id.migrate(peel(&channel.raw)?))?)
    }

    /// Joins a multicast group. An event follows, and reading it attaches the id's queue pair.
    pub fn join_multicast(&self, group: impl Into<Address>, membership: Membership) -> Result<()> {
        let (group, send_only) = (group.into().raw(), membership == Membership::SendOnly);
        Ok(on!(self.raw()?, |id| id.join(group, send_only))?)
    }

    /// Leaves a multicast group, and detaches the id's queue pair.
    pub fn leave_multicast(&self, group: impl Into<Address>) -> Result<()> {
        let group = group.into().raw();
        Ok(on!(self.raw()?, |id| id.leave(group))?)
    }

    /// Its own address, once it is bound or resolved.
    pub fn local_address(&self) -> Result<Address> {
        let address = self.addresses()?.local.map(Address::from_raw);
        address.ok_or_else(|| Error::invalid("the id has no address yet: bind or resolve it first"))
    }

    /// Its peer's address, once it is resolved or has come from a request.
    pub fn peer_address(&self) -> Result<Address> {
        let address = self.addresses()?.peer.map(Address::from_raw);
        address.ok_or_else(|| Error::invalid("the id has no peer: resolve an address first"))
    }

    /// The device that it is on.
    pub fn device(&self) -> Result<Device> {
        let raw = on!(self.raw()?, |id, wrap| id.device()?.map(wrap));
        Ok(Device::new(self.backend(), raw.ok_or_else(no_device)?))
    }

    /// A context on its device, which all ids on that device share.
    pub fn context(&self) -> Result<Context> {
        let context = Context::for_ids(&self.device()?)?;
        *lock(&self.0.context) = Some(context.clone());
        Ok(context)
    }

    /// The port of the device that it is on.
    pub fn device_port(&self) -> Result<u8> {
        self.addresses()?.port.ok_or_else(no_device)
    }

    /// The GID of its port, and that of its peer's or zeros.
    pub fn gids(&self) -> Result<(Gid, Gid)> {
        on!(self.raw()?, |id| id.gids())?.ok_or_else(no_device)
    }

    /// Its paths: none before the route is resolved, then the primary and perhaps an alternate.
    pub fn paths(&self) -> Result<Vec<PathRecord>> {
        Ok(on!(self.raw()?, |id| id.paths())?)
    }

    fn set(&self, option: IdOption) -> Result<()> {
        Ok(on!(self.raw()?, |id| id.set(option))?)
    }

    fn addresses(&self) -> Result<Addresses> {
        Ok(on!(self.raw()?, |id| id.addresses())?)
    }
}

impl PartialEq for Id {
    fn eq(&self, other: &Self) -> bool {
        self.0.key == other.0.key
    }
}

impl Eq for Id {}

debug_by!(Id: port_space, token);

fn no_device() -> Error {
    let message = "the id has no device: bind it to a specific address, or resolve one, first";
    Error::new(ErrorKind::NoDevice, message)
}
