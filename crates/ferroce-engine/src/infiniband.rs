//! InfiniBand's addresses on links that carry IP: from LIDs and GIDs to flows, and back.
//!
//! Packets are RoCEv2 whatever the link layer. Only a datagram's receiver can tell whether it was
//! addressed with a global route header, and the time to live says that.

use std::net::IpAddr;

use ferroce_subnet::{Subnet, mgid};
use ferroce_transport::Datagram;
use ferroce_types::{AddressVector, Gid, Result, bail, ensure};
use ferroce_wire::grh::{self, FLOW_LABEL_MASK};

use crate::address::{Destination, Reach};
use crate::{Device, Engine, Flow, Platform};

/// The most that a packet with a global route header starts with.
const MOST_GLOBAL_HOPS: u8 = 127;
/// What a packet with none starts with.
const LOCAL_ROUTE_HOPS: u8 = u8::MAX;

impl<P: Platform> Engine<P> {
    pub(crate) fn resolve_on_subnet(
        &self,
        subnet: &Subnet,
        device: &Device,
        vector: &AddressVector,
    ) -> Result<Destination> {
        let (name, port) = (device.name(), device.port());
        let route = vector.global.unwrap_or_default();
        let own = |index| port.gid(index).and_then(|gid| subnet.address(gid));
        let (Some(first), Some(source)) = (own(0), own(route.source_index)) else {
            bail!(ENODATA, "GID index {} of {name} is empty", route.source_index);
        };
        let mut flow = Flow {
            source,
            destination: source,
            interface: device.index(),
            flow_label: route.flow_label & FLOW_LABEL_MASK,
            hop_limit: route.hop_limit.clamp(1, MOST_GLOBAL_HOPS),
            traffic_class: route.traffic_class,
        };
        if mgid::is_group(route.destination) {
            flow.source = if source.is_ipv4() { source } else { first };
            flow.destination = mgid::carrier(route.destination);
            return Ok(Destination { flow, reach: Reach::Group });
        }

        let (gid, lid) = (route.destination, vector.destination_lid);
        let found = match vector.global {
            Some(_) => subnet.address(gid),
            None => subnet.address_at(&device.interface(), lid),
        };
        // An adapter takes any address, and the switches then drop its packets.
        let Some(destination) = found.filter(|found| found.is_ipv4() == source.is_ipv4()) else {
            match vector.global {
                Some(_) => tracing::warn!("{name} reaches no port with GID {gid}"),
                None => tracing::warn!("{name} reaches no port with LID {lid:#x}"),
            }
            return Ok(Destination { flow, reach: Reach::Nowhere });
        };
        flow.destination = destination;
        let mut reach = Reach::ThisHost;
        if !self.is_local_to(device, destination) {
            let found = self.route(Some(source), destination, device.index())?;
            if !found.local {
                (reach, flow.hop_limit) = (Reach::OtherHost, found.hop_limit.min(MOST_GLOBAL_HOPS));
            }
        }
        if vector.global.is_none() {
            flow.hop_limit = LOCAL_ROUTE_HOPS;
        }
        Ok(Destination { flow, reach })
    }
}

impl Device {
    /// The IP group that carries the datagrams of `group`.
    pub(crate) fn carrier(&self, group: Gid) -> Result<IpAddr> {
        let (is_group, carrier) = match self.subnet() {
            Some(_) => (mgid::is_group(group), mgid::carrier(group)),
            None => (group.is_multicast(), group.to_ip()),
        };
        ensure!(is_group, EINVAL, "{group} is not a multicast GID");
        Ok(carrier)
    }
}

/// What an InfiniBand port tells of a datagram for one of its addresses, or for `group`.
pub(crate) fn describe_datagram(
    subnet: &Subnet,
    device: &Device,
    flow: &Flow,
    group: Option<Gid>,
    packet_length: usize,
) -> Datagram {
    let interface = device.interface();
    // An answer by LID would come from the port's first address, so any other needs the header.
    let first = interface.addresses.iter().map(|(own, _)| *own).find(IpAddr::is_ipv4);
    let global = flow.hop_limit <= MOST_GLOBAL_HOPS || first != Some(flow.destination);
    let gid = |address| subnet.gid(address).unwrap_or_default();
    let route_header = global.then(|| {
        let (source, destination) =
            (gid(flow.source), group.unwrap_or_else(|| gid(flow.destination)));
        let Flow { traffic_class, flow_label, hop_limit, .. } = *flow;
        grh::native_header(source, destination, traffic_class, flow_label, hop_limit, packet_length)
    });
    Datagram {
        route_header,
        source_lid: subnet.lid(&interface, flow.source).unwrap_or(0),
        service_level: 0,
    }
}
