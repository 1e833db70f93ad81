//! From an address vector to a link: address handles, and the paths of connected queue pairs.

use std::net::Ipv4Addr;
use std::sync::Arc;

use ferroce_check::{Kind, Object};
use ferroce_types::{AddressVector, Gid, GlobalRoute, Result, bail, ensure, limits};
use ferroce_wire::Header;

use crate::blocks::block_of;
use crate::lifetime::Lifetime;
use crate::{
    Device, DropCause, Engine, Flow, Origin, Parcel, Platform, ProtectionDomain, lid, multicast,
};

/// Where an address vector leads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Destination {
    pub(crate) flow: Flow,
    pub(crate) reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    ThisHost,
    OtherHost,
    Group,
    /// An InfiniBand address that no port has.
    Nowhere,
}

/// The destination of datagrams.
pub struct AddressHandle<P: Platform> {
    domain: Arc<ProtectionDomain<P>>,
    vector: AddressVector,
    destination: Destination,
    most_bytes: usize,
    lifetime: Lifetime,
}

impl<P: Platform> ProtectionDomain<P> {
    /// Makes the handle of a port or a multicast group.
    pub fn create_address_handle(
        self: &Arc<Self>,
        vector: &AddressVector,
    ) -> Result<Arc<AddressHandle<P>>> {
        let retained = self.retain()?;
        let context = self.context();
        let counted = context.address_handles.take(limits::ADDRESS_HANDLES, "address handles")?;
        let destination = self.engine().resolve(context.device(), vector)?;
        if destination.reach == Reach::OtherHost {
            self.engine().platform().open_wire()?;
        }
        retained.keep();
        counted.keep();
        let handle = Arc::new(AddressHandle {
            domain: Arc::clone(self),
            vector: *vector,
            destination,
            most_bytes: context.device().port().active_mtu.bytes() as usize,
            lifetime: Lifetime::default(),
        });
        self.engine().check(|it| it.add(Object::of(&*handle), Kind::AddressHandle, self.lineage()));
        Ok(handle)
    }
}

impl<P: Platform> AddressHandle<P> {
    /// The protection domain that it is in.
    pub fn domain(&self) -> &Arc<ProtectionDomain<P>> {
        &self.domain
    }

    /// What it was made from.
    pub fn vector(&self) -> &AddressVector {
        &self.vector
    }

    /// Destroys it. Datagrams that were posted with it still go out.
    pub fn destroy(&self) -> Result<()> {
        let engine = self.domain.engine();
        if !engine.platform().is_inherited()
            && engine.ended(self, self.lifetime.end("address handle"))?
        {
            engine.check(|checker| checker.work.remove_address(|it| std::ptr::eq(&**it, self)));
            self.domain.context().address_handles.release();
            self.domain.lifetime.release();
        }
        Ok(())
    }

    /// Returns false if the link is full. The queue pair is then resumed later.
    pub(crate) fn send(&self, header: &Header, payload: &[u8]) -> bool {
        let engine = self.domain.engine();
        if payload.len() > self.most_bytes {
            engine.drops().count(DropCause::TooLong);
            return true;
        }
        let on_subnet = self.destination.reach == Reach::Group && engine.subnet().is_some();
        let group = self.vector.global.filter(|_| on_subnet);
        let tagged = group.map(|route| multicast::tagged(header, route.destination));
        let header = tagged.as_ref().unwrap_or(header);
        let parcel =
            Parcel { header, flow: &self.destination.flow, payload, origin: Origin::Local };
        let leaves_host = match self.destination.reach {
            Reach::Group => engine.group_leads_off_host(parcel.flow),
            reach => reach == Reach::OtherHost,
        };
        if leaves_host && !engine.send_on_wire(&parcel) {
            return false;
        }
        engine.record(&parcel);
        match self.destination.reach {
            Reach::OtherHost => {}
            Reach::Nowhere => engine.drops().count(DropCause::Unreachable),
            Reach::Group => engine.send_to_group(&parcel),
            Reach::ThisHost => match engine.block_link(block_of(header.destination_qp)) {
                Ok(Some(link)) => engine.send_on(&link, &parcel),
                Ok(None) => engine.drops().count(DropCause::UnknownQueuePair),
                Err(error) => {
                    tracing::warn!("cannot reach QP {:#x}: {error}", header.destination_qp);
                    engine.drops().count(DropCause::Unreachable);
                }
            },
        }
        true
    }
}

impl<P: Platform> Engine<P> {
    pub(crate) fn resolve(&self, device: &Device, vector: &AddressVector) -> Result<Destination> {
        let (name, port) = (device.name(), device.port());
        ensure!(vector.port == limits::PORT, EINVAL, "{name} has no port {}", vector.port);
        if let Some(subnet) = self.subnet() {
            return self.resolve_on_subnet(subnet, device, vector);
        }
        self.admit(|limits| limits.address(vector, &port))?;
        // Adapters refuse a bare LID on RoCE, but many programs default to one.
        let route = match vector.global {
            Some(route) => route,
            None => match lid::locate(device, &self.all_devices(), vector.destination_lid)? {
                Some(peer) => GlobalRoute { destination: peer, ..GlobalRoute::default() },
                None => return Ok(this_host(device)),
            },
        };

        // Every device reaches the loopback addresses, though only one has their GIDs.
        if route.destination.to_ip().is_loopback() && !device.interface().loopback {
            return Ok(this_host(device));
        }

        let index = route.source_index;
        ensure!(usize::from(index) < limits::GID_TABLE, EINVAL, "{name} has no GID index {index}");
        let Some(source) = port.gid(index).map(Gid::to_ip) else {
            bail!(ENODATA, "GID index {index} of {name} is empty; 0 and 1 hold its address");
        };
        let destination = route.destination.to_ip();
        ensure!(!destination.is_unspecified(), EINVAL, "the destination GID is zero");
        let mut flow = Flow {
            source,
            destination,
            interface: device.index(),
            flow_label: route.flow_label & 0xf_ffff,
            hop_limit: route.hop_limit.max(1),
            traffic_class: route.traffic_class,
        };
        if destination.is_multicast() {
            return Ok(Destination { flow, reach: Reach::Group });
        }
        ensure!(
            source.is_ipv4() == destination.is_ipv4(),
            EINVAL,
            "GID index {index} of {name} is {source}, which cannot reach {destination}"
        );
        if destination == source || self.is_local_to(device, destination) {
            return Ok(Destination { flow, reach: Reach::ThisHost });
        }
        let found = self.route(Some(source), destination, device.index())?;
        flow.hop_limit = found.hop_limit;
        let reach = if found.local { Reach::ThisHost } else { Reach::OtherHost };
        Ok(Destination { flow, reach })
    }
}

fn this_host(device: &Device) -> Destination {
    let address = device.port().gid(0).map_or(Ipv4Addr::LOCALHOST.into(), Gid::to_ip);
    let flow = Flow {
        source: address,
        destination: address,
        interface: device.index(),
        flow_label: 0,
        hop_limit: 64,
        traffic_class: 0,
    };
    Destination { flow, reach: Reach::ThisHost }
}
