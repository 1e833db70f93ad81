//! A software device: one network interface, seen as an adapter with one port.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock};

use ferroce_subnet::Subnet;
use ferroce_types::{
    AsyncEventKind, Gid, GidEntry, Interface, LinkLayer, Mtu, Port, PortState, limits,
};

use crate::{lid, read, write};

/// A software device.
#[derive(Debug)]
pub struct Device {
    name: String,
    guid: u64,
    index: u32,
    subnet: Option<Arc<Subnet>>,
    now: RwLock<(Arc<Interface>, Arc<Port>)>,
    removed: AtomicBool,
}

impl Device {
    pub(crate) fn new(interface: Interface, subnet: Option<Arc<Subnet>>) -> Self {
        let port = Arc::new(port_of(&interface, &[], subnet.as_deref()));
        Self {
            name: format!("fe_{}", interface.name),
            guid: guid_of(&interface),
            index: interface.index,
            subnet,
            now: RwLock::new((Arc::new(interface), port)),
            removed: false.into(),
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

    /// Whether its interface has gone, or gone down.
    pub fn is_removed(&self) -> bool {
        self.removed.load(Ordering::Relaxed)
    }

    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        read(&self.now).0.addresses.iter().any(|(own, _)| *own == address)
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
        let port = port_of(&interface, &now.1.gids, self.subnet());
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
        *now = (Arc::new(interface), Arc::new(port));
        events.into_iter().flatten()
    }
}

fn port_of(interface: &Interface, before: &[GidEntry], subnet: Option<&Subnet>) -> Port {
    if let Some(subnet) = subnet {
        return subnet.port(interface);
    }
    let gids = gid_table(interface, before);
    Port {
        state: if interface.running { PortState::Active } else { PortState::Down },
        link_layer: LinkLayer::Ethernet,
        active_mtu: Mtu::for_interface(interface.mtu),
        lid: lid::of(interface, gids.first().map(|entry| entry.gid)),
        gids,
        pkeys: vec![0xffff],
    }
}

/// Programs default to index 0 or 1, so both get the interface's best address, as adapters with
/// two RoCE versions list each address twice. An address keeps its index for as long as it lasts.
fn gid_table(interface: &Interface, before: &[GidEntry]) -> Vec<GidEntry> {
    let mut addresses: Vec<_> = interface.addresses.iter().map(|(address, _)| *address).collect();
    addresses.sort_by_key(|address| match address {
        IpAddr::V4(_) => 0,
        IpAddr::V6(address) => 1 + u8::from(address.is_unicast_link_local()),
    });
    let gids: Vec<Gid> = addresses.into_iter().map(Gid::from).collect();
    let mut table: Vec<_> =
        before.iter().copied().filter(|entry| gids.contains(&entry.gid)).collect();
    for index in 0..limits::GID_TABLE as u8 {
        if table.iter().all(|entry| entry.index != index) {
            let wanted = |gid: &&Gid| index < 2 || table.iter().all(|entry| entry.gid != **gid);
            let Some(&gid) = gids.iter().find(wanted) else { break };
            table.push(GidEntry { index, gid });
        }
    }
    table.sort_by_key(|entry| entry.index);
    table
}

/// The modified EUI-64 of the Ethernet address. An interface with none gets one from its address.
fn guid_of(interface: &Interface) -> u64 {
    let [a, b, c, d, e, f] = interface.hardware_address;
    if interface.hardware_address != [0; 6] {
        return u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    }
    let address = interface
        .addresses
        .first()
        .map_or(0, |(address, _)| u128::from_be_bytes(Gid::from(*address).0) as u32);
    u64::from(limits::VENDOR_ID) << 40 | u64::from(interface.index as u8) << 32 | u64::from(address)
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
        let device = Device::new(interface(&["fe80::1", "fd00::1", "10.0.0.1"]), None);
        assert_eq!(table(&device), ["0 10.0.0.1", "1 10.0.0.1", "2 fd00::1", "3 fe80::1"]);

        let events: Vec<_> = device.update(interface(&["fe80::1", "10.0.0.1"])).collect();
        assert_eq!(events, [AsyncEventKind::GidChange]);
        assert_eq!(table(&device), ["0 10.0.0.1", "1 10.0.0.1", "3 fe80::1"]);

        assert_eq!(device.update(interface(&["fe80::1", "10.0.0.2"])).count(), 2);
        assert_eq!(table(&device), ["0 10.0.0.2", "1 10.0.0.2", "3 fe80::1"]);
    }
}
