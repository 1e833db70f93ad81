//! An engine's devices: how they follow the interfaces, and which of them a packet takes.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use ferroce_cm::Addresses;
use ferroce_types::cm::Address;
use ferroce_types::{AsyncEventKind, Interface, InterfaceRole, QpType, Result, Route, ensure};
use rustc_hash::FxHashMap;

use crate::{Device, Engine, Flow, Offer, Platform, lock, read, write};

#[derive(Default)]
pub(crate) struct Devices {
    offer: Offer,
    /// One for each interface that has had an address, those that are listed first.
    all: Vec<Arc<Device>>,
    /// How many are listed.
    listed: usize,
    /// How often the interfaces have changed.
    changes: u64,
    /// What connections over loopback use while its own device is not listed.
    stand_in: Option<Arc<Device>>,
}

impl<P: Platform> Engine<P> {
    /// Chooses which devices a new engine lists.
    pub fn with_offer(self, offer: Offer) -> Self {
        write(&self.devices).offer = offer;
        self
    }

    /// The devices that programs are shown, the best first.
    pub fn devices(&self) -> Vec<Arc<Device>> {
        let devices = read(&self.devices);
        devices.all[..devices.listed].to_vec()
    }

    /// A number that stays the same while the devices do.
    pub fn device_changes(&self) -> u64 {
        read(&self.devices).changes
    }

    /// Those, and then the devices that are reached only through their addresses.
    pub fn all_devices(&self) -> Vec<Arc<Device>> {
        read(&self.devices).all.clone()
    }

    /// The device of the interface with this index.
    pub fn device_on(&self, interface: u32) -> Option<Arc<Device>> {
        self.find_device(|device| device.index() == interface)
    }

    pub(crate) fn find_device(&self, wanted: impl Fn(&Device) -> bool) -> Option<Arc<Device>> {
        read(&self.devices).all.iter().find(|device| wanted(device)).cloned()
    }

    /// The device of an id. Programs expect one that is listed, so connections over loopback take
    /// the first, as on Linux.
    pub fn device_for_id(&self, addresses: &Addresses, qp_type: QpType) -> Option<Arc<Device>> {
        let interface = addresses.interface?;
        let device = self.device_on(interface)?;
        let loops = matches!(addresses.source, Some(Address::Ip(own)) if own.ip().is_loopback());
        if !loops || qp_type == QpType::Ud || self.subnet().is_some() {
            return Some(device);
        }
        let Devices { all, listed, stand_in, .. } = &mut *write(&self.devices);
        let listed = &all[..*listed];
        // The choice is made once, so that a listener and its requests agree.
        let first = listed.iter().find(|it| it.index() == interface).or(listed.first());
        Some(Arc::clone(stand_in.get_or_insert_with(|| first.cloned().unwrap_or(device))))
    }

    /// Whether `address` belongs to this host.
    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.find_device(|device| device.has_address(address)).is_some()
    }

    /// Whether `address` means this host to `device`. Each VRF and each link has its own names.
    pub(crate) fn is_local_to(&self, device: &Device, address: IpAddr) -> bool {
        if is_scoped(address) {
            return device.has_address(address);
        }
        let vrf = device.interface().vrf;
        let has_it = |other: &Device| other.has_address(address) && other.interface().vrf == vrf;
        address.is_loopback() || self.find_device(has_it).is_some()
    }

    /// Looks `destination` up for the device on `interface`, or with 0 for any. As on Linux, the
    /// packets of a link's address leave through that link. Where it has no route, any other will do.
    pub fn route(
        &self,
        source: Option<IpAddr>,
        destination: IpAddr,
        interface: u32,
    ) -> Result<Route> {
        self.route_and_exit(source, destination, interface).map(|(route, _)| route)
    }

    fn route_and_exit(
        &self,
        source: Option<IpAddr>,
        destination: IpAddr,
        interface: u32,
    ) -> Result<(Route, u32)> {
        // The kernel keeps its routes to loopback while that is down.
        let is_cut = destination.is_loopback() && self.find_device(Device::is_loopback).is_none();
        ensure!(!is_cut, ENETUNREACH, "the loopback interface is down");
        let through = |exit| Ok((self.platform().route(source, destination, exit)?, exit));
        let routed = !destination.is_multicast() && !is_scoped(destination);
        let Some(device) = self.device_on(interface).filter(|_| routed) else {
            return through(interface);
        };
        let own = device.interface();
        if own.role == InterfaceRole::Anchor || self.is_local_to(&device, destination) {
            return through(own.vrf);
        }
        through(interface).or_else(|_| through(own.vrf))
    }

    /// `flow`, with the interface that it must leave through, or 0 if the routing table chooses.
    pub fn outbound(&self, flow: &Flow) -> Flow {
        let owner =
            self.owner_of(flow.source, flow.interface).or_else(|| self.owner_of(flow.source, 0));
        let interface = owner.map_or(flow.interface, |device| device.index());
        let found = self.route_and_exit(Some(flow.source), flow.destination, interface);
        Flow { interface: found.map_or(interface, |(_, exit)| exit), ..*flow }
    }

    /// The device that has `address`. `scope` is the only interface to consider, or 0 for any.
    pub(crate) fn owner_of(&self, address: IpAddr, scope: u32) -> Option<Arc<Device>> {
        self.find_device(|device| {
            (scope == 0 || device.index() == scope)
                && (device.has_address(address) || address.is_loopback() && device.is_loopback())
        })
    }

    /// Adds, changes and removes devices to match the interfaces.
    pub fn set_interfaces(self: &Arc<Self>, mut interfaces: Vec<Interface>) {
        self.apply_outages(&mut interfaces);
        let mut events = Vec::new();
        let mut devices = write(&self.devices);
        let listed: Vec<_> = devices.all[..devices.listed].iter().map(|it| it.index()).collect();
        // An InfiniBand port with no LID is of no more use than one that is down.
        let has_lid = |it: &Interface| self.subnet().is_none_or(|subnet| subnet.port(it).lid != 0);
        let judge = |it: &Interface| Interface { running: it.running && has_lid(it), ..it.clone() };
        let listed = devices.offer.choose(&Vec::from_iter(interfaces.iter().map(judge)), &listed);
        let place = |index| listed.iter().position(|it| *it == index).unwrap_or(usize::MAX);
        interfaces.sort_by_cached_key(|it| (place(it.index), !it.running));

        let mut gone: FxHashMap<_, _> = devices.all.drain(..).map(|it| (it.index(), it)).collect();
        let mut added = false;
        for (place, interface) in interfaces.into_iter().enumerate() {
            if let Some(device) = gone.remove(&interface.index) {
                events.extend(device.update(interface).map(|kind| (Arc::clone(&device), kind)));
                devices.all.push(device);
            } else if place < listed.len() || !interface.addresses.is_empty() {
                added = true;
                devices.all.push(Arc::new(Device::new(
                    interface,
                    self.subnet().cloned(),
                    self.adapter(),
                )));
            }
        }
        devices.listed = listed.len();
        devices.changes += 1;
        let lost_stand_in = devices.stand_in.take_if(|it| gone.contains_key(&it.index())).is_some();
        drop(devices);

        for device in gone.into_values() {
            tracing::info!("device {} is gone with its interface", device.name());
            device.remove();
            events.push((device, AsyncEventKind::DeviceFatal));
        }
        let contexts: Vec<_> = lock(&self.contexts).iter().filter_map(Weak::upgrade).collect();
        for (device, kind) in &events {
            for context in contexts.iter().filter(|open| Arc::ptr_eq(open.device(), device)) {
                context.raise(*kind, None);
            }
        }
        if added || !events.is_empty() {
            let loopback = self.find_device(|it| lost_stand_in && it.interface().loopback);
            self.cm.handle_devices(self, loopback.map(|device| device.index()));
        }
        if events.iter().any(|(_, kind)| *kind == AsyncEventKind::DeviceFatal) {
            let orphans = self.all_queue_pairs().into_iter();
            orphans.filter(|qp| qp.context().device().is_removed()).for_each(|qp| qp.fail());
        }
    }
}

fn is_scoped(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
