//! The program's part in making and ending a connection.

use ferroce_types::cm::{ConnectionParameters, PathRecord, PortSpace};
use ferroce_types::{AsyncEventKind, QpType, Result, bail, ensure, error, limits};
use ferroce_wire::mad::RejectReason;
use ferroce_wire::private_data::Endpoints;

use super::endpoint::State;
use super::{Id, Manager, Offer};
use crate::Environment;
use crate::ib::{Proposal, ResolvedPath};

/// Asks for as deep a queue of READs and atomics as there can be.
const MAX_DEPTH: u8 = 0xff;
const REQUEST_DATA: usize = 92;
const SIDR_REQUEST_DATA: usize = 216;

impl Manager {
    /// Checks the depths that a program gave to connect or accept, and fills in the defaults for
    /// `None` and for depths of 0xFF. The driver then adds its queue pair's number.
    pub fn complete_parameters(
        &self,
        id: Id,
        given: Option<ConnectionParameters>,
    ) -> Result<ConnectionParameters> {
        let endpoint = self.endpoints.any(id)?;
        let mut parameters = given.unwrap_or(ConnectionParameters {
            responder_resources: MAX_DEPTH,
            initiator_depth: MAX_DEPTH,
            retry_count: 7,
            rnr_retry_count: 7,
            ..ConnectionParameters::default()
        });
        let asked = endpoint.connection.map(|connection| self.connections.depths(connection));
        let (resources, depth) = asked.unwrap_or((MAX_DEPTH, MAX_DEPTH));
        for (name, value, asked) in [
            ("responder_resources", &mut parameters.responder_resources, resources),
            ("initiator_depth", &mut parameters.initiator_depth, depth),
        ] {
            if *value == MAX_DEPTH {
                *value = asked.min(limits::READ_DEPTH);
            }
            ensure!(
                *value <= limits::READ_DEPTH || endpoint.space != PortSpace::Tcp,
                EINVAL,
                "{name} is {value}, and the device allows {}",
                limits::READ_DEPTH
            );
        }
        Ok(parameters)
    }

    /// Sends a REQ, or for datagrams a SIDR_REQ. After a failure the id can connect again.
    pub fn connect(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        offer: &Offer<'_>,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        endpoint.expect(&[State::RouteResolved])?;
        let (source, destination) = endpoint.ends()?;
        let (interface, device) = endpoint.device(environment)?;
        let (space, qp_type) = (endpoint.space, endpoint.qp_type);

        let ends = Endpoints {
            source: source.ip(),
            source_port: source.port(),
            destination: destination.ip(),
        };
        let private_data = if endpoint.is_native() {
            // The program writes any IP header itself, all but its version.
            let mut data = offer.private_data.to_vec();
            data.iter_mut().take(1).for_each(|version| *version = 0);
            data
        } else {
            ends.emit(space, offer.private_data).map_err(|reason| error!(EINVAL, "{reason}"))?
        };
        let field = if qp_type == QpType::Ud { SIDR_REQUEST_DATA } else { REQUEST_DATA };
        let (length, header) =
            (offer.private_data.len(), private_data.len() - offer.private_data.len());
        let room = field - header;
        ensure!(
            length <= room,
            EINVAL,
            "a request holds {room} bytes of private data, not {length}"
        );

        let service_id = endpoint.service_id()?;
        let resolved = |path: &PathRecord| {
            ResolvedPath::new(
                environment,
                &device.port,
                PathRecord { service_id, ..*path },
                interface,
                endpoint.local,
            )
        };
        let (primary, alternate) =
            (resolved(&endpoint.paths[0])?, endpoint.paths.get(1).map(resolved).transpose()?);
        let proposal = Proposal {
            owner: id,
            qp_type,
            guid: device.guid,
            psn: random_psn(environment),
            primary,
            alternate,
        };
        endpoint.connection = Some(if qp_type == QpType::Ud {
            self.connections.send_sidr_request(environment, &proposal, &private_data)?
        } else {
            let offer = Offer { private_data: &private_data, ..*offer };
            self.connections.connect(environment, &proposal, &offer)?
        });
        endpoint.state = State::Connecting;
        Ok(())
    }

    /// Answers a request. The driver first takes a connected queue pair through INIT, RTR and RTS.
    ///
    /// A failure also rejects the connection. The REP repeats the requester's ECE vendor.
    /// As `rdma_accept`.
    pub fn accept(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        offer: &Offer<'_>,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        endpoint.expect(&[State::Connecting])?;
        let connection = endpoint.connection()?;
        let result = if endpoint.qp_type == QpType::Ud {
            self.fix_qkey(environment, id).and_then(|qkey| {
                self.connections.accept_sidr_request(environment, connection, offer, qkey)
            })
        } else {
            self.connections.accept(environment, connection, offer)
        };
        match result {
            Ok(()) => self.endpoints.live(id)?.unaccepted = false,
            Err(_) => self.abandon(environment, connection),
        }
        result
    }

    /// Sends the RTU, after a connection response. No event follows. A failure also rejects the
    /// connection.
    pub fn establish(&mut self, environment: &mut dyn Environment, id: Id) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        endpoint.expect(&[State::Connecting])?;
        let connection = endpoint.connection()?;
        let result = self.connections.establish(environment, connection);
        result.inspect_err(|_| self.abandon(environment, connection))
    }

    /// Rejects a connection, unless its handshake is over.
    pub(super) fn abandon(&mut self, environment: &mut dyn Environment, connection: u32) {
        _ = self.connections.reject(environment, connection, RejectReason::CONSUMER, &[]);
    }

    /// Refuses a request or response. `reason` is 28, 35, or 0 for 28. As `ucma_reject`.
    pub fn reject(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        reason: u16,
        private_data: &[u8],
    ) -> Result<()> {
        let reason = match RejectReason(reason) {
            RejectReason(0) | RejectReason::CONSUMER => RejectReason::CONSUMER,
            RejectReason::VENDOR_OPTION => RejectReason::VENDOR_OPTION,
            _ => bail!(EINVAL, "a program may give reject reason 28 or 35, not {reason}"),
        };
        let connection = self.endpoints.live(id)?.connection()?;
        self.connections.reject(environment, connection, reason, private_data)
    }

    /// Sends a DREQ, or the DREP that is owed. The driver puts the queue pair in error.
    /// As `rdma_disconnect`.
    pub fn disconnect(&mut self, environment: &mut dyn Environment, id: Id) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        // Linux does nothing, successfully, for a listener that has a device.
        if endpoint.state == State::Listening && endpoint.interface.is_some() {
            return Ok(());
        }
        let connection = endpoint.connection()?;
        self.connections.disconnect(environment, connection);
        Ok(())
    }

    /// Passes on an event of the id's queue pair.
    pub fn notify(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        event: AsyncEventKind,
    ) -> Result<()> {
        let connection = self.endpoints.live(id)?.connection()?;
        self.connections.notify(connection, event)?;
        self.take_notices(environment);
        Ok(())
    }
}

pub(super) fn random_psn(environment: &mut dyn Environment) -> u32 {
    environment.random() as u32 & 0xff_ffff
}
