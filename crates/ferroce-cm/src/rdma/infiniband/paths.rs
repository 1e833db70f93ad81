//! Route resolution: asks the administrator for the primary path, and then for any alternate.

use std::net::SocketAddr;
use std::time::Duration;

use ferroce_types::cm::{EventKind, PathRecord};
use ferroce_types::{Gid, Mtu, QpType, Result, bail, error};
use ferroce_wire::mad::sa::{Path, Record, SaMethod};

use super::Purpose;
use crate::rdma::endpoint::{Endpoint, State};
use crate::rdma::{Id, Manager};
use crate::sa::Question;
use crate::{Environment, Event};

const COMPONENTS: u64 = Path::SERVICE_ID
    | Path::DESTINATION
    | Path::SOURCE
    | Path::REVERSIBLE
    | Path::COUNT
    | Path::PKEY;

impl Manager {
    pub(in crate::rdma) fn ask_for_route(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        timeout: Duration,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        let (_, ends) = endpoint.on_subnet()?;
        let destination = ends.destination.unwrap_or_default();
        let question = endpoint.path_question(ends.source.gid, destination.gid)?;
        endpoint.state = State::Asking;
        let purpose = Purpose::PrimaryPath(id, timeout);
        self.administration.client.ask(environment, question, timeout, purpose);
        self.take_answers(environment);
        Ok(())
    }

    pub(super) fn take_primary_path(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        timeout: Duration,
        answer: Result<Record>,
    ) {
        let Ok(endpoint) = self.endpoints.live(id) else { return };
        let path = answer.and_then(path_of);
        if let Ok(path) = path
            && let Some(question) = endpoint.alternate_question(environment, &path)
        {
            endpoint.paths = vec![path];
            let purpose = Purpose::AlternatePath(id);
            return self.administration.client.ask(environment, question, timeout, purpose);
        }
        endpoint.state = State::AddressResolved;
        self.finish_route(id, path);
    }

    /// A connection can do without its alternate path, so the route is resolved either way.
    pub(super) fn take_alternate_path(&mut self, id: Id, answer: Result<Record>) {
        let Ok(endpoint) = self.endpoints.live(id) else { return };
        match answer.and_then(path_of) {
            Ok(path) => endpoint.paths.push(path),
            Err(error) => tracing::warn!("id {}: no alternate path: {}", id.0, error.cause()),
        }
        endpoint.state = State::RouteResolved;
        self.emit(Event::new(id, EventKind::RouteResolved));
    }
}

impl Endpoint {
    fn path_question(&self, source: Gid, destination: Gid) -> Result<Question> {
        let (interface, ends) = self.on_subnet()?;
        let mut path = Path {
            service_id: self.service_id()?,
            destination,
            source,
            reversible: true,
            count: 1,
            pkey: ends.source.pkey,
            ..Path::default()
        };
        let flow_info = match self.source {
            _ if ends.native => Some(ends.source.flow_info),
            Some(SocketAddr::V6(source)) => Some(source.flowinfo()),
            _ => None,
        };
        let class = match flow_info {
            Some(flow_info) => {
                path.traffic_class = (flow_info >> 20) as u8;
                Path::TRAFFIC_CLASS
            }
            None => {
                path.service_class = self.type_of_service.into();
                Path::SERVICE_CLASS
            }
        };
        let (components, record) = (COMPONENTS | class, Record::Path(path));
        Ok(Question { interface, method: SaMethod::GET, components, record })
    }

    /// There is an alternate path if both ends have an alternate, and this port has its own.
    fn alternate_question(
        &self,
        environment: &dyn Environment,
        primary: &PathRecord,
    ) -> Option<Question> {
        let subnet = environment.subnet().filter(|_| self.qp_type != QpType::Ud)?;
        let (source, destination) =
            (subnet.alternate(primary.source)?, subnet.alternate(primary.destination)?);
        if self.device(environment).ok()?.1.port.gid_index(source).is_none() {
            tracing::warn!("no alternate path: the port of {} lacks {source}", primary.source);
            return None;
        }
        self.path_question(source, destination).ok()
    }
}

fn path_of(record: Record) -> Result<PathRecord> {
    let Record::Path(path) = record else { bail!(EPROTO, "the answer about a path is a group") };
    Ok(PathRecord {
        service_id: path.service_id,
        destination: path.destination,
        source: path.source,
        destination_lid: path.destination_lid,
        source_lid: path.source_lid,
        flow_label: path.flow_label,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: path.reversible,
        pkey: path.pkey,
        service_level: path.service_level,
        mtu: Mtu::from_raw(path.mtu)
            .ok_or_else(|| error!(EINVAL, "the path's MTU code {} is unknown", path.mtu))?,
        rate: path.rate,
        packet_lifetime: path.packet_lifetime,
    })
}
