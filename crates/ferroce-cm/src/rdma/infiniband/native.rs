//! `AF_IB`: ids that are addressed by GID, P_Key and service ID.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ferroce_subnet::{mgid, same_partition};
use ferroce_types::cm::{Address, IbAddress, PathRecord, PortSpace};
use ferroce_types::{Gid, Port, PortState, Result, bail, error};
use ferroce_wire::private_data::service_id;

use super::{IbEnds, port_address};
use crate::Environment;
use crate::rdma::address::{gid_of, interface_with, ip_of};
use crate::rdma::endpoint::State;
use crate::rdma::{Id, Manager};

/// The bits of a service ID that name its port space.
const SPACE_BITS: u64 = !0xffff;
const WILDCARD: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// Linux takes the loopback GID for the wildcard too.
pub(in crate::rdma) fn is_wildcard(gid: Gid) -> bool {
    gid == Gid::ZERO || gid.0 == Ipv6Addr::LOCALHOST.octets()
}

/// The port space that a service ID lies in, of those that an id of `space` may use.
fn space_of(space: PortSpace, address: &IbAddress) -> Result<PortSpace> {
    let fits = |candidate: &PortSpace| {
        (space == PortSpace::Ib || space == *candidate)
            && (address.service_id ^ service_id(*candidate, 0)) & address.service_mask & SPACE_BITS
                == 0
    };
    [PortSpace::Ib, PortSpace::Tcp, PortSpace::Udp].into_iter().find(fits).ok_or_else(|| {
        let service = address.service_id;
        error!(EPROTONOSUPPORT, "service ID {service:#x} is in no port space of a {space:?} id")
    })
}

impl Manager {
    pub(in crate::rdma) fn bind_native(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        mut address: IbAddress,
    ) -> Result<()> {
        let (mut ip, mut interface) = (WILDCARD, None);
        if !is_wildcard(address.gid) {
            let own = ip_of(environment, address.gid).ok();
            let found = own.and_then(|own| Some((own, interface_with(environment, own, 0)?)));
            let Some(found) = found else { bail!(ENODEV, "no port has GID {}", address.gid) };
            (ip, interface) = (found.0, Some(found.1));
        }
        let endpoint = self.endpoints.live(id)?;
        let space = space_of(endpoint.space, &address)?;
        let family_only = endpoint.family_only.unwrap_or(false);
        let at = SocketAddr::new(ip, (address.service_id & address.service_mask) as u16);
        let port = self.take_port(environment, id, space, at, family_only, None)?;
        (address.service_id, address.service_mask) = (service_id(space, port), u64::MAX);
        let endpoint = self.endpoints.live(id)?;
        endpoint.interface = interface;
        endpoint.ib = Some(Box::new(IbEnds { source: address, destination: None, native: true }));
        Ok(())
    }

    pub(in crate::rdma) fn resolve_native(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        source: Option<Address>,
        mut destination: IbAddress,
    ) -> Result<()> {
        if self.endpoints.live(id)?.state == State::Idle {
            let source = match source {
                None => port_address(Gid::ZERO, destination.pkey),
                Some(Address::Ib(source)) => source,
                Some(Address::Ip(source)) => {
                    bail!(EINVAL, "{source} cannot reach an AF_IB address")
                }
            };
            self.bind_native(environment, id, source)?;
        }
        let endpoint = self.endpoints.live(id)?;
        let ends = endpoint.ib.as_deref().filter(|ends| ends.native);
        let mut source =
            ends.ok_or_else(|| error!(EINVAL, "the id is bound to an IP address"))?.source;
        if is_wildcard(destination.gid) {
            let loopback = gid_of(environment, Ipv4Addr::LOCALHOST.into());
            destination.gid = if endpoint.interface.is_some() { source.gid } else { loopback };
        }
        let interface = match endpoint.interface {
            Some(interface) => interface,
            None => {
                let (interface, gid) = choose_port(environment, &destination)?;
                (source.gid, source.pkey) = (gid, destination.pkey);
                interface
            }
        };
        let own = ip_of(environment, source.gid)?;
        // Whether anybody has the GID is for the administrator to say, when it is asked the way.
        let peer = ip_of(environment, destination.gid).unwrap_or(WILDCARD);
        let routable = !peer.is_unspecified() && own.is_ipv4() == peer.is_ipv4();
        endpoint.local = routable && environment.route(Some(own), peer, 0)?.local;
        endpoint.interface = Some(interface);
        endpoint.source = Some(SocketAddr::new(own, source.service_id as u16));
        endpoint.destination = Some(SocketAddr::new(peer, destination.service_id as u16));
        endpoint.ib =
            Some(Box::new(IbEnds { source, destination: Some(destination), native: true }));
        self.resolve_on_subnet(environment, id);
        Ok(())
    }
}

/// The interface and GID to reach `destination` from: an active port with its P_Key and its subnet
/// prefix, and of those the one that the IP route to it leaves through.
fn choose_port(environment: &mut dyn Environment, destination: &IbAddress) -> Result<(u32, Gid)> {
    let IbAddress { gid, pkey, .. } = *destination;
    let usable = |port: &Port| {
        port.state == PortState::Active && port.pkeys.iter().any(|own| same_partition(*own, pkey))
    };
    let peer = ip_of(environment, gid).ok();
    let routed = peer.and_then(|peer| environment.route(None, peer, 0).ok()).and_then(|route| {
        let interface = interface_with(environment, route.source, route.interface)?;
        Some((interface, gid_of(environment, route.source), environment.device(interface)?.port))
    });
    let found = match routed {
        // No other port leads there, whatever its P_Keys.
        Some((interface, own, port)) => usable(&port).then_some((interface, own)),
        None => environment.interfaces().into_iter().find_map(|interface| {
            let port = environment.device(interface)?.port;
            let mut own = port.gids.iter().map(|entry| entry.gid);
            let own = own.find(|own| own.0[..8] == gid.0[..8] || mgid::is_group(gid))?;
            usable(&port).then_some((interface, own))
        }),
    };
    found.ok_or_else(|| error!(ENODEV, "no active port has P_Key {pkey:#06x} and leads to {gid}"))
}

impl IbEnds {
    /// The addresses of the id that a request along `path` makes.
    pub(in crate::rdma) fn of_request(path: &PathRecord, native: bool) -> Self {
        let end = |gid| IbAddress { flow_info: path.flow_label, ..port_address(gid, path.pkey) };
        let source =
            IbAddress { service_id: path.service_id, service_mask: u64::MAX, ..end(path.source) };
        Self { source, destination: Some(end(path.destination)), native }
    }
}
