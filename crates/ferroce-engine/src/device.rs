//! A software device: one network interface, seen as an adapter with one port.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use ferroce_check::Adapter;
use ferroce_subnet::Subnet;
use ferroce_transport::Traffic;
use ferroce_types::{
    AsyncEventKind, Gid, GidEntry, Interface, LinkLayer, Mtu, Port, PortState, is_routable, limits,
};

use crate::{lid, read, write};

/// The last entries of a full GID table, which addresses that did not fit take in turn.
const SPARE_GIDS: usize = 32;

/// A software device.
#[derive(Debug)]
pub struct Device {
    name: String,
    guid: u64,
    index: u32,
    adapter: Adapter,
    subnet: Option<Arc<Subnet>>,
    now: RwLock<(Arc<Interface>, Arc<Port>)>,
    removed: AtomicBool,
    spares_taken: AtomicUsize,
    /// What its destroyed queue pairs carried.
    pub(crate) past_traffic: Mutex<Traffic>,
}

impl Device {
    pub(crate) fn new(interface: Interface, subnet: Option<Arc<Subnet>>, adapter: Adapter) -> Self {
        let port = Arc::new(port_of(&interface, &[], subnet.as_deref(), &adapter));
        Self {
            name: format!("fe_{}", interface.name),
            guid: guid_of(&interface),
            index: interface.index,
            adapter,
            subnet,
            now: RwLock::new((Arc::new(interface), port)),
            removed: false.into(),
            spares_taken: 0.into(),
            past_traffic: Mutex::default(),
        }
    }

    /// Its name: `fe_` and the interface's.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its node GUID, in host order. Never 0.
    pub fn guid(&self) -> u64 {
        self.guid
    }

    /// The index of its interface.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Its limits: the software device's own, or under checks an adapter's.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// The InfiniBand subnet that its port is on. `None` for RoCE.
    pub fn subnet(&self) -> Option<&Subnet> {
        self.subnet.as_deref()
    }

    /// Its interface as it is now.
    pub fn interface(&self) -> Arc<Interface> {
        Arc::clone(&read(&self.now).0)
    }

    /// Its port as it is now.
    pub fn port(&self) -> Arc<Port> {
        Arc::clone(&read(&self.now).1)
    }

    /// Whether its interface has gone.
    pub fn is_removed(&self) -> bool {
        self.removed.load(Ordering::Relaxed)
    }

    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        read(&self.now).0.has(address)
    }

    /// Whether it is the loopback interface's, and that has been brought up.
    pub fn is_loopback(&self) -> bool {
        let interface = &read(&self.now).0;
        interface.loopback && interface.running
    }

    /// Gives one of its addresses a GID, if it has more of them than its table holds.
    pub(crate) fn admit(&self, address: IpAddr) {
        let (port, gid) = (self.port(), address.into());
        if self.subnet.is_none()
            && !address.is_loopback()
            && port.gids.len() == limits::GID_TABLE
            && port.gid_index(gid).is_none()
        {
            let spare = self.spares_taken.fetch_add(1, Ordering::Relaxed) % SPARE_GIDS;
            if let Some(entry) =
                Arc::make_mut(&mut write(&self.now).1).gids.iter_mut().nth_back(spare)
            {
                (entry.gid, entry.roce_v1) = (gid, false);
            }
        }
    }

    pub(crate) fn remove(&self) {
        self.removed.store(true, Ordering::Relaxed);
    }

    /// Follows a change of the interface, and returns the events that it causes.
    pub(crate) fn update(
        &self,
        interface: Interface,
    ) -> impl Iterator<Item = AsyncEventKind> + use<> {
        let mut now = write(&self.now);
        let port = match *now.0 == interface {
            true => Arc::clone(&now.1),
            false => Arc::new(port_of(&interface, &now.1.gids, self.subnet(), &self.adapter)),
        };
        let state = match port.state {
            PortState::Active => AsyncEventKind::PortActive,
            _ => AsyncEventKind::PortError,
        };
        let events = [
            (port.state != now.1.state).then_some(state),
            (port.gids != now.1.gids).then_some(AsyncEventKind::GidChange),
            (port.lid != now.1.lid).then_some(AsyncEventKind::LidChange),
            (port.pkeys != now.1.pkeys).then_some(AsyncEventKind::PkeyChange),
        ];
        *now = (Arc::new(interface), port);
        events.into_iter().flatten()
    }
}

fn port_of(
    interface: &Interface,
    before: &[GidEntry],
    subnet: Option<&Subnet>,
    adapter: &Adapter,
) -> Port {
    if let Some(subnet) = subnet {
        let port = subnet.port(interface);
        return Port { active_mtu: port.active_mtu.min(adapter.mtu), ..port };
    }
    let addresses = interface.addresses.iter().map(|(address, _)| *address);
    let imitated = adapter.gid_table(guid_of(interface), addresses, before);
    let gids = imitated.unwrap_or_else(|| gid_table(interface, before));
    Port {
        state: if interface.running { PortState::Active } else { PortState::Down },
        link_layer: LinkLayer::Ethernet,
        active_mtu: Mtu::for_interface(interface.mtu).min(adapter.mtu),
        lid: lid::of(interface, gids.first().map(|entry| entry.gid)),
        gids,
        pkeys: vec![0xffff],
    }
}

/// Programs default to index 0 or 1, so both get the interface's best address, as adapters with
/// two RoCE versions list each address twice. An address keeps its index for as long as it lasts,
/// but one that cannot cross a router gives those two up to one that can.
fn gid_table(interface: &Interface, before: &[GidEntry]) -> Vec<GidEntry> {
    let gids: Vec<Gid> =
        interface.addresses.iter().map(|(address, _)| Gid::from(*address)).collect();
    let mut table: Vec<_> =
        before.iter().copied().filter(|entry| gids.contains(&entry.gid)).collect();
    if gids.first().is_some_and(|best| is_routable(best.to_ip())) {
        table.retain(|entry| entry.index >= 2 || is_routable(entry.gid.to_ip()));
    }
    for index in 0..=(limits::GID_TABLE - 1) as u8 {
        if table.iter().all(|entry| entry.index != index) {
            let wanted = |gid: &&Gid| index < 2 || table.iter().all(|entry| entry.gid != **gid);
            let Some(&gid) = gids.iter().find(wanted) else { break };
            table.push(GidEntry { index, gid, roce_v1: false });
        }
    }
    table.sort_by_key(|entry| entry.index);
    table
}

/// The modified EUI-64 of the Ethernet address, as on Linux, unless other hosts may share that.
fn guid_of(interface: &Interface) -> u64 {
    let [a, b, c, d, e, f] = interface.hardware_address;
    u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]) ^ (interface.salt << 8 >> 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(addresses: &[&str]) -> Interface {
        let addresses = addresses.iter().map(|text| (text.parse().unwrap(), 24)).collect();
        Interface { addresses, running: true, ..Interface::default() }
    }

    fn table(device: &Device) -> Vec<String> {
        let port = device.port();
        port.gids.iter().map(|entry| format!("{} {}", entry.index, entry.gid.to_ip())).collect()
    }

    #[test]
    fn addresses_keep_their_indexes_and_the_first_two_are_always_used() {
        let device =
            Device::new(interface(&["10.0.0.1", "fd00::1", "fe80::1"]), None, Adapter::SOFTWARE);
        assert_eq!(table(&device), ["0 10.0.0.1", "1 10.0.0.1", "2 fd00::1", "3 fe80::1"]);

        let events: Vec<_> = device.update(interface(&["10.0.0.1", "fe80::1"])).collect();
        assert_eq!(events, [AsyncEventKind::GidChange]);
        assert_eq!(table(&device), ["0 10.0.0.1", "1 10.0.0.1", "3 fe80::1"]);

        assert_eq!(device.update(interface(&["10.0.0.2", "fe80::1"])).count(), 2);
        assert_eq!(table(&device), ["0 10.0.0.2", "1 10.0.0.2", "3 fe80::1"]);
    }

    #[test]
    fn an_address_that_is_routed_displaces_a_link_local_one() {
        let device = Device::new(interface(&["fe80::1"]), None, Adapter::SOFTWARE);
        device.update(interface(&["10.0.0.1", "fe80::1"])).for_each(drop);
        assert_eq!(table(&device), ["0 10.0.0.1", "1 10.0.0.1", "2 fe80::1"]);
    }
}
