//! A list of the ids, for those who look on.

use ferroce_types::QpType;
use ferroce_types::cm::PortSpace;

use super::endpoint::State;
use super::{Addresses, Id, Manager};

/// One id as it is now.
#[derive(Clone, Copy, Debug)]
pub struct IdStatus {
    /// Which one.
    pub id: Id,
    /// Its port space.
    pub space: PortSpace,
    /// The type of its queue pair.
    pub qp_type: QpType,
    /// Its state, in one word that is part of a public format.
    pub state: &'static str,
    /// Its addresses and device.
    pub addresses: Addresses,
}

impl Manager {
    /// Every id, oldest first.
    pub fn survey(&self) -> Vec<IdStatus> {
        let status = |id| {
            let endpoint = self.endpoints.any(id).ok()?;
            let state = match endpoint.state {
                State::Idle => "idle",
                State::Bound => "bound",
                State::Listening => "listening",
                State::Asking | State::AddressResolved => "resolving",
                State::RouteResolved => "resolved",
                State::Connecting => {
                    endpoint.connection.map_or("disconnected", |it| self.connections.stage(it))
                }
                State::Disconnected => "disconnected",
                State::Removed => "removed",
            };
            Some(IdStatus {
                id,
                space: endpoint.space,
                qp_type: endpoint.qp_type,
                state,
                addresses: self.addresses(id).ok()?,
            })
        };
        self.endpoints.matching(|_| true).into_iter().filter_map(status).collect()
    }
}
