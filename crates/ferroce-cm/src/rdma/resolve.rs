//! Address and route resolution.
//!
//! Each ends in a `finish_` step that raises its event. On RoCE the answer is at hand, so that
//! step runs before the call returns.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ferroce_types::cm::{Address, EventKind, PathRecord};
use ferroce_types::{Error, Mtu, Result, Route, ensure};

use super::address::{
    DEFAULT_PKEY, gid_of, ip_address, loopback_like, scope_of, scoped, wildcard_like,
};
use super::endpoint::{Endpoint, State};
use super::{Id, Manager};
use crate::{Environment, Event};

/// The exponent of a packet's longest life on RoCE: about a quarter of a second.
/// `CMA_IBOE_PACKET_LIFETIME`.
const PACKET_LIFETIME: u8 = 16;
const FLOW_LABEL_MASK: u32 = 0xf_ffff;

impl Manager {
    /// Finds the device and source address for `destination`. An event follows.
    ///
    /// An idle id is bound first, and stays bound if the rest fails.
    pub fn resolve_address(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        source: Option<Address>,
        destination: Address,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        endpoint.expect(&[State::Idle, State::Bound])?;
        if let (Address::Ib(destination), Some(_)) = (destination, environment.subnet()) {
            return self.resolve_native(environment, id, source, destination);
        }
        ensure!(!endpoint.is_native(), EINVAL, "the id is bound to an AF_IB address");
        let mut destination = ip_address(destination)?;
        let wildcard = SocketAddr::new(wildcard_like(destination.ip()), 0);
        let mut source = match endpoint.source {
            Some(bound) => bound,
            None => source.map_or(Ok(wildcard), ip_address)?,
        };
        let chosen = Some(source.ip()).filter(|ip| !ip.is_unspecified());
        if destination.ip().is_unspecified() && source.is_ipv4() == destination.is_ipv4() {
            let ip = chosen.unwrap_or(loopback_like(destination.ip()));
            destination = scoped(ip, destination.port(), scope_of(source));
        }
        // With no source, the route comes first: an id with an address can share its port.
        if endpoint.state == State::Idle && (chosen.is_some() || source.port() != 0) {
            self.bind_idle(environment, id, source, Some(destination))?;
        }

        let endpoint = self.endpoints.live(id)?;
        let found = look_up(environment, endpoint, source, destination)
            .map(|route| (route, endpoint.device_for(environment, &route)));
        if endpoint.state == State::Idle {
            if let Ok((route, Ok(interface))) = &found {
                source = with_address(source, route.source, *interface);
            }
            self.bind_idle(environment, id, source, Some(destination))?;
        }
        let (route, interface) = found?;
        self.finish_address(
            environment,
            id,
            destination,
            interface.map(|interface| (route, interface)),
        );
        Ok(())
    }

    fn finish_address(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        destination: SocketAddr,
        found: Result<(Route, u32)>,
    ) {
        let Ok(endpoint) = self.endpoints.live(id) else { return };
        endpoint.destination = Some(destination);
        let (route, interface) = match found {
            Ok(found) => found,
            Err(error) => return self.emit(failure(id, EventKind::AddressError, &error)),
        };
        if let Some(source) = endpoint.source.as_mut().filter(|source| source.ip().is_unspecified())
        {
            *source = with_address(*source, route.source, interface);
        }
        endpoint.interface = Some(interface);
        endpoint.local = route.local;
        endpoint.hop_limit = route.hop_limit;
        endpoint.mtu = route.mtu.map_or(Mtu::Bytes4096, Mtu::for_interface);
        if environment.subnet().is_some() {
            return self.resolve_on_subnet(environment, id);
        }
        endpoint.state = State::AddressResolved;
        self.emit(Event::new(id, EventKind::AddressResolved));
    }

    /// Finds the path. An event follows. On RoCE, as `cma_resolve_iboe_route`.
    pub fn resolve_route(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        timeout: Duration,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        ensure!(!timeout.is_zero(), EINVAL, "the timeout is 0");
        endpoint.expect(&[State::AddressResolved])?;
        if endpoint.ib.is_some() {
            return self.ask_for_route(environment, id, timeout);
        }
        let (source, destination) = endpoint.ends()?;
        let (_, device) = endpoint.device(environment)?;
        let path = PathRecord {
            service_id: endpoint.service_id()?,
            destination: gid_of(environment, destination.ip()),
            source: gid_of(environment, source.ip()),
            flow_label: flow_label(source, destination),
            hop_limit: endpoint.hop_limit,
            traffic_class: endpoint.type_of_service,
            reversible: true,
            pkey: DEFAULT_PKEY,
            mtu: device.port.active_mtu,
            packet_lifetime: match endpoint.ack_timeout {
                Some(timeout @ 1..) => timeout - 1,
                _ => PACKET_LIFETIME,
            },
            ..PathRecord::default()
        };
        self.finish_route(id, Ok(path));
        Ok(())
    }

    pub(super) fn finish_route(&mut self, id: Id, found: Result<PathRecord>) {
        let Ok(endpoint) = self.endpoints.live(id) else { return };
        match found {
            Ok(mut path) => {
                path.mtu = path.mtu.min(endpoint.mtu);
                endpoint.paths = vec![path];
                endpoint.state = State::RouteResolved;
                self.emit(Event::new(id, EventKind::RouteResolved));
            }
            Err(error) => self.emit(failure(id, EventKind::RouteError, &error)),
        }
    }
}

fn look_up(
    environment: &mut dyn Environment,
    endpoint: &Endpoint,
    source: SocketAddr,
    destination: SocketAddr,
) -> Result<Route> {
    let (from, to) = (source.ip(), destination.ip());
    ensure!(from.is_ipv4() == to.is_ipv4(), EINVAL, "{from} and {to} are of different families");
    ensure!(to == to.to_canonical(), ENETUNREACH, "{to} is an IPv4 address: give it as AF_INET");
    let scope = match scope_of(destination) {
        0 => endpoint.interface.unwrap_or(scope_of(source)),
        scope => scope,
    };
    environment.route(Some(from).filter(|from| !from.is_unspecified()), to, scope)
}

/// Fills in a wildcard, and keeps its port and flow label.
fn with_address(wildcard: SocketAddr, address: IpAddr, interface: u32) -> SocketAddr {
    let mut filled = scoped(address, wildcard.port(), interface);
    if let (SocketAddr::V6(filled), SocketAddr::V6(wildcard)) = (&mut filled, wildcard) {
        filled.set_flowinfo(wildcard.flowinfo());
    }
    filled
}

/// The source's own label, or one made from the ports. As `cma_get_roce_udp_flow_label`.
fn flow_label(source: SocketAddr, destination: SocketAddr) -> u32 {
    match source {
        SocketAddr::V6(source) if source.flowinfo() & FLOW_LABEL_MASK != 0 => {
            source.flowinfo() & FLOW_LABEL_MASK
        }
        _ => (u32::from(source.port()) * 31 + u32::from(destination.port())) & FLOW_LABEL_MASK,
    }
}

pub(super) fn failure(id: Id, kind: EventKind, error: &Error) -> Event {
    Event::failure(id, kind, -error.errno().0, error.cause())
}
