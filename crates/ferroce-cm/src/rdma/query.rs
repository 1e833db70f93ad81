//! What a program can ask about an id.

use std::net::SocketAddr;

use ferroce_types::cm::{Address, PathRecord};
use ferroce_types::{Gid, QpAttributes, QpMask, QpState, QpType, Result, limits};

use super::address::listed;
use super::endpoint::State;
use super::{Addresses, Id, Manager};
use crate::Environment;

impl Manager {
    /// The attributes that take the id's queue pair to `state`.
    ///
    /// For datagrams, and before there is a connection, they are INIT's whatever `state` is.
    pub fn qp_attributes(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        state: QpState,
    ) -> Result<(QpAttributes, QpMask)> {
        let endpoint = self.endpoints.live(id)?;
        let (_, device) = endpoint.device(environment)?;
        if let Some(connection) = endpoint.connection.filter(|_| endpoint.qp_type != QpType::Ud) {
            let (mut attributes, mask) = self.connections.qp_attributes(connection, state)?;
            if let Some(timeout) = endpoint.ack_timeout.filter(|_| mask.contains(QpMask::TIMEOUT)) {
                attributes.timeout = timeout;
            }
            return Ok((attributes, mask));
        }
        let pkey_index = endpoint.pkey_index(&device.port)?;
        let mut attributes =
            QpAttributes { state, pkey_index, port: limits::PORT, ..QpAttributes::default() };
        let mask = QpMask::STATE | QpMask::PKEY_INDEX | QpMask::PORT;
        if endpoint.qp_type == QpType::Ud {
            attributes.qkey = self.fix_qkey(environment, id)?;
            return Ok((attributes, mask | QpMask::QKEY));
        }
        Ok((attributes, mask | QpMask::ACCESS_FLAGS))
    }

    /// The id's queue pair type. A request's comes from the peer.
    pub fn qp_type(&self, id: Id) -> Result<QpType> {
        Ok(self.endpoints.any(id)?.qp_type)
    }

    /// The id's addresses and device.
    pub fn addresses(&self, id: Id) -> Result<Addresses> {
        let endpoint = self.endpoints.any(id)?;
        let gid = |address: Option<SocketAddr>, known: bool| {
            address.filter(|_| known).map_or(Gid::ZERO, |address| listed(address.ip()).into())
        };
        let resolved = !matches!(endpoint.state, State::Idle | State::Bound | State::Listening);
        let mut addresses = Addresses {
            source: endpoint.source.map(Address::Ip),
            destination: endpoint.destination.map(Address::Ip),
            interface: endpoint.interface,
            source_gid: gid(endpoint.source, endpoint.interface.is_some()),
            destination_gid: gid(endpoint.destination, resolved),
            pkey: 0,
        };
        if let Some(ends) = &endpoint.ib {
            if endpoint.interface.is_some() {
                (addresses.source_gid, addresses.pkey) = (ends.source.gid, ends.source.pkey);
            }
            addresses.destination_gid = ends.destination.map_or(Gid::ZERO, |peer| peer.gid);
            if ends.native {
                addresses.source = Some(Address::Ib(ends.source));
                addresses.destination = ends.destination.map(Address::Ib);
            }
        }
        Ok(addresses)
    }

    /// The id's paths: none, the primary, or that and the alternate.
    pub fn paths(&self, id: Id) -> Result<Vec<PathRecord>> {
        Ok(self.endpoints.any(id)?.paths.clone())
    }
}
