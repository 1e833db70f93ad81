//! The state behind one id.

use std::net::SocketAddr;

use ferroce_subnet::same_partition;
use ferroce_types::cm::{PathRecord, PortSpace};
use ferroce_types::{Mtu, Port, QpType, Result, Route, ensure, error};
use ferroce_wire::private_data::service_id;

use super::address::{device_with, interface_with};
use super::infiniband::IbEnds;
use super::ports::Lease;
use super::{Id, Membership};
use crate::{Device, Environment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    Bound,
    Listening,
    /// Resolving its address or its route, on InfiniBand.
    Asking,
    AddressResolved,
    RouteResolved,
    /// From a request, sent or received, until DISCONNECTED. The connection has the details.
    Connecting,
    Disconnected,
    Removed,
}

impl State {
    /// Completes "the id ...".
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Idle => "is not bound",
            Self::Bound => "is bound, and has no destination",
            Self::Listening => "is listening",
            Self::Asking => "waits for the subnet administrator",
            Self::AddressResolved => "has a destination, and no route",
            Self::RouteResolved => "has a route, and no connection",
            Self::Connecting => "has made or received a request",
            Self::Disconnected => "is disconnected",
            Self::Removed => "has lost its device",
        }
    }
}

#[derive(Debug)]
pub(super) struct Endpoint {
    pub(super) space: PortSpace,
    pub(super) qp_type: QpType,
    pub(super) state: State,
    pub(super) source: Option<SocketAddr>,
    pub(super) destination: Option<SocketAddr>,
    /// Set on InfiniBand, once it has a device or an `AF_IB` address.
    pub(super) ib: Option<Box<IbEnds>>,
    /// Its device's interface.
    pub(super) interface: Option<u32>,
    /// Whether the destination is this host.
    pub(super) local: bool,
    pub(super) hop_limit: u8,
    /// The largest that its route carries.
    pub(super) mtu: Mtu,
    pub(super) lease: Option<Lease>,
    /// The primary path, then any alternate.
    pub(super) paths: Vec<PathRecord>,
    /// Its connection's local communication ID.
    pub(super) connection: Option<u32>,
    /// The listener whose backlog it waits in.
    pub(super) listener: Option<Id>,
    /// Whether it came from a request and has not been accepted. It then raises no events.
    pub(super) unaccepted: bool,
    /// Fixed when it is first needed.
    pub(super) qkey: Option<u32>,
    pub(super) groups: Vec<Membership>,
    pub(super) reuse_address: bool,
    pub(super) family_only: Option<bool>,
    pub(super) type_of_service: u8,
    pub(super) ack_timeout: Option<u8>,
}

impl Endpoint {
    pub(super) fn new(space: PortSpace, qp_type: QpType) -> Self {
        Self {
            space,
            qp_type,
            state: State::Idle,
            source: None,
            destination: None,
            ib: None,
            interface: None,
            local: false,
            hop_limit: 0,
            mtu: Mtu::Bytes4096,
            lease: None,
            paths: Vec::new(),
            connection: None,
            listener: None,
            unaccepted: false,
            qkey: None,
            groups: Vec::new(),
            reuse_address: false,
            family_only: None,
            type_of_service: 0,
            ack_timeout: None,
        }
    }

    pub(super) fn expect(&self, states: &[State]) -> Result<()> {
        ensure!(states.contains(&self.state), EINVAL, "the id {}", self.state.describe());
        Ok(())
    }

    pub(super) fn connection(&self) -> Result<u32> {
        self.connection.ok_or_else(|| error!(EINVAL, "the id {}", self.state.describe()))
    }

    /// Its source and destination.
    pub(super) fn ends(&self) -> Result<(SocketAddr, SocketAddr)> {
        let ends = self.source.zip(self.destination);
        ends.ok_or_else(|| error!(EINVAL, "the id {}", self.state.describe()))
    }

    /// Its interface, and the device on it.
    pub(super) fn device(&self, environment: &dyn Environment) -> Result<(u32, Device)> {
        let interface = self.interface.ok_or_else(|| {
            error!(EINVAL, "the id has no device: bind it to an address, or resolve a destination")
        })?;
        let device = environment.device(interface);
        Ok((interface, device.ok_or_else(|| error!(ENODEV, "the id's device is gone"))?))
    }

    /// The service that it asks its peer for.
    pub(super) fn service_id(&self) -> Result<u64> {
        match self.ib.as_deref() {
            Some(IbEnds { native: true, destination: Some(peer), .. }) => Ok(peer.service_id),
            _ => Ok(service_id(self.space, self.ends()?.1.port())),
        }
    }

    pub(super) fn listens_at(&self, address: SocketAddr) -> bool {
        let Some(lease) = &self.lease else { return false };
        let own = lease.binding.address;
        if own.ip().is_unspecified() {
            !lease.binding.family_only || own.is_ipv4() == address.is_ipv4()
        } else {
            own == address
        }
    }

    /// The interface of the device that the id uses on `route`.
    pub(super) fn device_for(&self, environment: &dyn Environment, route: &Route) -> Result<u32> {
        if let Some(interface) = self.interface {
            return Ok(interface);
        }
        let interface = interface_with(environment, route.source, route.interface);
        let interface = interface.unwrap_or(route.interface);
        device_with(environment, interface, route.source, self.space).map(|_| interface)
    }

    pub(super) fn is_native(&self) -> bool {
        self.ib.as_ref().is_some_and(|ends| ends.native)
    }

    /// The index of the id's P_Key on its port. A RoCE port has only one.
    pub(super) fn pkey_index(&self, port: &Port) -> Result<u16> {
        let Some(pkey) = self.ib.as_ref().map(|ends| ends.source.pkey) else { return Ok(0) };
        let index = port.pkeys.iter().position(|own| same_partition(*own, pkey));
        Ok(index.ok_or_else(|| error!(ENOENT, "the id's port lacks P_Key {pkey:#06x}"))? as u16)
    }

    /// Its interface and InfiniBand addresses.
    pub(super) fn on_subnet(&self) -> Result<(u32, IbEnds)> {
        let found = self.interface.zip(self.ib.as_deref().copied());
        found.ok_or_else(|| error!(EINVAL, "the id has no InfiniBand port"))
    }
}
