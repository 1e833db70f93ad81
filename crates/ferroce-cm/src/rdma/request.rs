//! From a REQ or SIDR_REQ to its listener, and to a new id.

use std::fmt::Display;
use std::net::SocketAddr;

use ferroce_types::cm::{Ece, EventKind, PathRecord, PortSpace};
use ferroce_types::{Error, Mtu, QpType, Result, ensure};
use ferroce_wire::mad::{CmMad, Path, RejectReason, Request, SidrRequest, SidrStatus};
use ferroce_wire::private_data::{Endpoints, service_port};

use super::address::{gid_of, scoped};
use super::arrival::Arrival;
use super::connect::random_psn;
use super::endpoint::{Endpoint, State};
use super::infiniband::IbEnds;
use super::{Id, Manager};
use crate::ib::{self, Proposal, ResolvedPath};
use crate::{Environment, Event, EventDetail, Flow, Incoming};

/// Why a request gets no id.
struct Refusal {
    reason: RejectReason,
    cause: String,
    /// The largest MTU that would have been taken.
    mtu: Option<Mtu>,
}

impl Refusal {
    fn new(reason: RejectReason, cause: impl Display) -> Self {
        Self { reason, cause: cause.to_string(), mtu: None }
    }

    /// The port has a listener, and the request does not suit it.
    fn mismatch(cause: impl Display) -> Self {
        Self::new(RejectReason::CONSUMER, cause)
    }

    fn log(&self, incoming: &Incoming<'_>) {
        let (source, cause) = (incoming.flow.source, &self.cause);
        match self.mtu {
            Some(_) => tracing::info!("asking {source} to try again: {cause}"),
            None => tracing::warn!("refusing a request from {source}: {cause}"),
        }
    }
}

/// A request that has found its listener.
pub(super) struct Match<'a> {
    listener: Id,
    pub(super) space: PortSpace,
    /// The local end.
    pub(super) source: SocketAddr,
    pub(super) destination: SocketAddr,
    /// Whether the listener is `AF_IB`. The addresses are then the path's.
    pub(super) native: bool,
    private_data: &'a [u8],
}

impl Manager {
    pub(super) fn handle_request(
        &mut self,
        environment: &mut dyn Environment,
        incoming: &Incoming<'_>,
        mad: &CmMad,
        request: &Request,
    ) -> Result<()> {
        let arrival = Arrival::of(environment, incoming)?;
        if !self.connections.screen_request(environment, incoming, mad.transaction, request)? {
            return Ok(());
        }
        let (found, proposal, paths) = match self.examine(environment, &arrival, request) {
            Ok(examined) => examined,
            Err(refusal) => {
                refusal.log(incoming);
                let Refusal { reason, mtu, .. } = refusal;
                let gid = gid_of(environment, incoming.flow.destination).0;
                let information: &[u8] = match reason {
                    RejectReason::INVALID_GID | RejectReason::INVALID_ALTERNATE_GID => &gid,
                    RejectReason::INVALID_MTU => &[mtu.map_or(0, Mtu::raw) << 4],
                    _ => &[],
                };
                ib::refuse(environment, incoming, mad.transaction, request, reason, information);
                return Ok(());
            }
        };
        let room = self.listeners.has_room(found.listener) || self.listeners.can_hold();
        ensure!(room, ENOBUFS, "the backlog of {} is full", found.source);
        let connection =
            self.connections.admit(environment, &proposal, mad.transaction, request)?;
        let event = Event {
            detail: EventDetail::Connection(ib::request_parameters(request)),
            ece: Ece { vendor_id: request.vendor_id, options: mad.modifier },
            ..self.create_request_id(environment, &found, &proposal, connection, paths)
        };
        self.enter_backlog(found.listener, event);
        Ok(())
    }

    pub(super) fn handle_sidr_request(
        &mut self,
        environment: &mut dyn Environment,
        incoming: &Incoming<'_>,
        transaction: u64,
        request: &SidrRequest,
    ) -> Result<()> {
        let arrival = Arrival::of(environment, incoming)?;
        if self.connections.is_open_sidr_request(incoming, request) {
            return Ok(());
        }
        match self.examine_sidr_request(environment, incoming, &arrival, request) {
            Ok((found, proposal)) => {
                let connection = self.connections.admit_sidr_request(
                    environment,
                    &proposal,
                    transaction,
                    request,
                )?;
                let event =
                    self.create_request_id(environment, &found, &proposal, connection, Vec::new());
                // If this fails, so does accepting, with the cause.
                _ = self.fix_broadcast_qkey(environment, event.id);
                self.enter_backlog(found.listener, event);
            }
            Err(refusal) => {
                refusal.log(incoming);
                let status = match refusal.reason {
                    RejectReason::INVALID_SERVICE_ID => SidrStatus::UNSUPPORTED,
                    _ => SidrStatus::REJECTED,
                };
                ib::refuse_sidr_request(environment, incoming, transaction, request, status);
            }
        }
        Ok(())
    }

    fn examine<'a>(
        &self,
        environment: &mut dyn Environment,
        arrival: &Arrival,
        request: &'a Request,
    ) -> Result<(Match<'a>, Proposal, Vec<PathRecord>), Refusal> {
        let (space, port) = self.find_service(environment, arrival, request.service_id)?;
        let mtu = Mtu::from_raw(request.mtu).ok_or_else(|| {
            Refusal::new(RejectReason::INVALID_MTU, format!("MTU code {} is unknown", request.mtu))
        })?;
        let mut usable = |path: &Path, reason| {
            arrival
                .adopt(environment, ib::path_of(request, path, mtu))
                .map_err(|error| Refusal::new(reason, error.cause()))
        };
        let (primary, largest) = usable(&request.primary, RejectReason::INVALID_GID)?;
        let alternate = (request.alternate.local_lid != 0)
            .then(|| usable(&request.alternate, RejectReason::INVALID_ALTERNATE_GID))
            .transpose()?
            .map(|(alternate, _)| alternate);
        let qp_type =
            request.qp_type().ok_or_else(|| Refusal::mismatch("its transport is unknown"))?;
        let found =
            self.find_listener(arrival, &primary, space, port, qp_type, &request.private_data)?;
        arrival.check_ends(environment, &found, &primary.record).map_err(mismatch)?;
        // Large messages would be lost. Only ferroce, which marks its requests, then tries less.
        if mtu > largest && request.qkey != 0 {
            let cause = format!("the way back carries packets of only {} bytes", largest.bytes());
            return Err(Refusal {
                mtu: Some(largest),
                ..Refusal::new(RejectReason::INVALID_MTU, cause)
            });
        }

        let proposal = Proposal {
            alternate,
            psn: random_psn(environment),
            ..arrival.proposal(self.endpoints.next_id(), qp_type, primary)
        };
        let paths =
            std::iter::once(primary).chain(alternate).map(|resolved| resolved.record).collect();
        Ok((found, proposal, paths))
    }

    fn examine_sidr_request<'a>(
        &self,
        environment: &mut dyn Environment,
        incoming: &Incoming<'_>,
        arrival: &Arrival,
        request: &'a SidrRequest,
    ) -> Result<(Match<'a>, Proposal), Refusal> {
        let (space, port) = self.find_service(environment, arrival, request.service_id)?;

        // A lookup names no path, so the answer retraces its packet's.
        let path = PathRecord {
            service_id: request.service_id,
            destination: gid_of(environment, incoming.flow.source),
            source: gid_of(environment, incoming.flow.destination),
            flow_label: incoming.flow.flow_label,
            hop_limit: incoming.flow.hop_limit,
            traffic_class: incoming.flow.traffic_class,
            pkey: request.pkey,
            ..PathRecord::default()
        };
        let (primary, _) = arrival.adopt(environment, path).map_err(mismatch)?;
        let found =
            self.find_listener(arrival, &primary, space, port, QpType::Ud, &request.private_data)?;
        arrival.check_ends(environment, &found, &path).map_err(mismatch)?;
        if !self.listeners.has_room(found.listener) {
            return Err(Refusal::mismatch(format!("the backlog of {} is full", found.source)));
        }
        Ok((found, arrival.proposal(self.endpoints.next_id(), QpType::Ud, primary)))
    }

    /// The port of a service ID, if anything listens on it for the device.
    fn find_service(
        &self,
        environment: &mut dyn Environment,
        arrival: &Arrival,
        service_id: u64,
    ) -> Result<(PortSpace, u16), Refusal> {
        let nobody = |cause| Refusal::new(RejectReason::INVALID_SERVICE_ID, cause);
        let (space, port) = service_port(service_id)
            .ok_or_else(|| nobody(format!("service ID {service_id:#x} is in no port space")))?;
        if self.listeners_for(arrival, space, port).next().is_some() {
            Ok((space, port))
        } else if environment.has_listener(space, port, arrival.interface) {
            Err(Refusal::mismatch(format!("{space:?} port {port} is served at another address")))
        } else {
            Err(nobody(format!("nothing listens on {space:?} port {port} on that interface")))
        }
    }

    fn listeners_for(
        &self,
        arrival: &Arrival,
        space: PortSpace,
        port: u16,
    ) -> impl Iterator<Item = (Id, &Endpoint)> {
        let on_port = self.listeners.on_port(space, port).iter();
        on_port
            .filter_map(|&id| Some((id, self.endpoints.any(id).ok()?)))
            .filter(|(_, listener)| listener.interface.is_none_or(|own| own == arrival.interface))
    }

    /// As `cma_match_private_data` and `cma_ib_check_req_qp_type`.
    fn find_listener<'a>(
        &self,
        arrival: &Arrival,
        resolved: &ResolvedPath,
        space: PortSpace,
        port: u16,
        qp_type: QpType,
        private_data: &'a [u8],
    ) -> Result<Match<'a>, Refusal> {
        // An AF_IB listener takes whatever reaches its GID, and is handed all the private data.
        // On RoCE nothing does.
        let Flow { source: own, destination: peer, .. } = resolved.mad_path.flow;
        let native = self.listeners_for(arrival, space, port).find(|(_, listener)| {
            arrival.is_infiniband
                && listener.is_native()
                && listener.listens_at(SocketAddr::new(own, port))
        });
        let (ends, private_data) = if native.is_some() {
            (Endpoints { source: peer, source_port: 0, destination: own }, private_data)
        } else {
            Endpoints::parse(space, private_data).map_err(Refusal::mismatch)?
        };
        let source = scoped(ends.destination, port, arrival.interface);
        let destination = scoped(ends.source, ends.source_port, arrival.interface);
        let (listener, endpoint) = native
            .or_else(|| {
                self.listeners_for(arrival, space, port)
                    .find(|(_, listener)| !listener.is_native() && listener.listens_at(source))
            })
            .ok_or_else(|| Refusal::mismatch(format!("no listener on its port takes {source}")))?;
        if endpoint.qp_type != qp_type {
            let served = endpoint.qp_type;
            return Err(Refusal::mismatch(format!("{source} serves {served:?}, not {qp_type:?}")));
        }
        let (space, native) = (endpoint.space, native.is_some());
        Ok(Match { listener, space, source, destination, native, private_data })
    }

    /// Makes the id that `proposal` names, and returns its event.
    fn create_request_id(
        &mut self,
        environment: &dyn Environment,
        found: &Match<'_>,
        proposal: &Proposal,
        connection: u32,
        mut paths: Vec<PathRecord>,
    ) -> Event {
        paths.shrink_to_fit();
        let ResolvedPath { record, mad_path, .. } = &proposal.primary;
        let id = self.endpoints.insert(Endpoint {
            state: State::Connecting,
            source: Some(found.source),
            destination: Some(found.destination),
            ib: environment.subnet().map(|_| Box::new(IbEnds::of_request(record, found.native))),
            interface: Some(mad_path.flow.interface),
            local: mad_path.local,
            paths,
            connection: Some(connection),
            listener: Some(found.listener),
            unaccepted: true,
            ..Endpoint::new(found.space, proposal.qp_type)
        });
        Event {
            listener: Some(found.listener),
            private_data: found.private_data.to_vec(),
            ..Event::new(id, EventKind::ConnectRequest)
        }
    }
}

fn mismatch(error: Error) -> Refusal {
    Refusal::mismatch(error.cause())
}
