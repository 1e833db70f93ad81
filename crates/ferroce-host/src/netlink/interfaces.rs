//! From the kernel's links and addresses to interfaces: what each is for, and its best address.

use std::net::IpAddr;

use ferroce_types::{Interface, InterfaceRole, is_routable};
use rustc_hash::FxHashSet;

use super::route::Exits;
use super::table::{Address, Link, Table};

/// How container engines and hypervisors start the names of the bridges that they make.
const PRIVATE_BRIDGES: [&str; 9] =
    ["docker", "podman", "cni", "virbr", "lxcbr", "lxdbr", "incusbr", "mpqemubr", "nerdctl"];
/// They name the host's end of a container's cable `veth` and at least this many random letters.
const RANDOM_LETTERS: usize = 6;

/// The interfaces, by index. `identity` tells this host from all others.
pub fn describe(table: &Table, exits: &Exits, identity: u64) -> Vec<Interface> {
    let leads_out =
        |port: &&Link| table.links.get(&port.master).is_some_and(|it| is_uplink(it, port));
    let with_uplinks: FxHashSet<_> =
        table.links.values().filter(leads_out).map(|port| port.master).collect();
    let describe = |(&index, link): (&u32, &Link)| {
        let role = match link.kind.as_str() {
            kind if link.loopback || matches!(kind, "dummy" | "vrf") => InterfaceRole::Anchor,
            "bridge" if !with_uplinks.contains(&index) => InterfaceRole::Inner,
            _ if link.master != 0 && vrf_of(table, index) == 0 => InterfaceRole::Inner,
            _ => InterfaceRole::Link,
        };
        let mut addresses = table.addresses.get(&index).cloned().unwrap_or_default();
        addresses.sort_by_key(|address| rank(address, &exits.sources));
        let is_source = addresses.iter().any(|address| exits.sources.contains(&address.ip));
        let [first, ..] = link.hardware_address;
        let is_unique = link.kind.is_empty() && first & 2 == 0 && link.hardware_address != [0; 6];
        Interface {
            index,
            name: link.name.clone(),
            hardware_address: link.hardware_address,
            salt: if is_unique { 0 } else { mix(identity, &index.to_le_bytes()) },
            mtu: link.mtu,
            running: link.running,
            loopback: link.loopback,
            role,
            vrf: vrf_of(table, index),
            default_route: is_source || exits.interfaces.contains(&index),
            addresses: addresses.iter().map(|it| (it.ip, it.prefix_length)).collect(),
        }
    };
    let mut interfaces: Vec<_> = table.links.iter().map(describe).collect();

    // An anchor's packets to other hosts must fit through the links.
    let links = interfaces.iter().filter(|it| it.role == InterfaceRole::Link && it.running);
    let narrowest = links.min_by_key(|it| (!it.default_route, it.mtu)).map(|it| it.mtu);
    for anchor in &mut interfaces {
        if anchor.role == InterfaceRole::Anchor && anchor.is_numbered() {
            anchor.mtu = narrowest.unwrap_or(anchor.mtu);
        }
    }
    interfaces
}

/// Whether a port of a bridge may lead to other hosts.
fn is_uplink(bridge: &Link, port: &Link) -> bool {
    match port.kind.as_str() {
        "tun" | "dummy" | "netkit" => false,
        "veth" => {
            let random = |name: &str, start| {
                name.strip_prefix(start).is_some_and(|rest| rest.len() >= RANDOM_LETTERS)
            };
            let dockers = bridge.name.strip_prefix("br-").is_some_and(|id| {
                id.len() == 12 && id.bytes().all(|digit| digit.is_ascii_hexdigit())
            });
            let private = PRIVATE_BRIDGES.iter().any(|start| bridge.name.starts_with(start));
            !(private || dockers || random(&port.name, "veth"))
        }
        _ => true,
    }
}

fn vrf_of(table: &Table, index: u32) -> u32 {
    let master = table.links.get(&index).map_or(0, |link| link.master);
    let is_vrf = |index: &u32| table.links.get(index).is_some_and(|link| link.kind == "vrf");
    [index, master].into_iter().find(is_vrf).unwrap_or(0)
}

/// Puts first the addresses that other hosts are likeliest to reach.
fn rank(address: &Address, default_sources: &[IpAddr]) -> impl Ord + use<> {
    let Address { ip, avoided, secondary, .. } = *address;
    (!is_routable(ip), avoided, ip.is_ipv6(), !default_sources.contains(&ip), secondary)
}

/// Adds `bytes` to a 64-bit FNV-1a hash, which all releases compute alike.
pub fn mix(hash: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(hash, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}
