//! The state behind one id.

use std::net::SocketAddr;

use ferroce_types::cm::{PathRecord, PortSpace};
use ferroce_types::{QpType, Result, ensure, error};

use super::ports::Lease;
use super::{Id, Membership};
use crate::{Device, Environment};

/// The Q_Key of the UDP and IB port spaces.
const DEFAULT_QKEY: u32 = 0x0123_4567;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    Bound,
    Listening,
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
    /// Its device's interface.
    pub(super) interface: Option<u32>,
    /// Whether the destination is this host.
    pub(super) local: bool,
    pub(super) hop_limit: u8,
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
            interface: None,
            local: false,
            hop_limit: 0,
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

    pub(super) fn fix_qkey(&mut self) -> u32 {
        *self.qkey.get_or_insert(DEFAULT_QKEY)
    }
}
