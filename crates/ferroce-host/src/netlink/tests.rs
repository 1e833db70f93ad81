use ferroce_types::{Errno, Route};

use super::Network;
use crate::testing::{Lab, ip};

#[test]
fn interfaces_that_are_up_are_listed_with_usable_addresses() {
    let (lab, _peer) = Lab::pair(9000);
    lab.run("ip link add down0 type veth peer name idle0; ip link set idle0 up");
    lab.run("ip address add fd00:9::1/64 dev idle0; ip route add default via 192.0.2.2");
    let interfaces = Network::open(&lab).unwrap().interfaces().unwrap();
    let [loopback, idle, wire] = &interfaces[..] else { panic!("{interfaces:?}") };

    assert!(loopback.loopback && loopback.running && !loopback.default_route);
    assert_eq!(loopback.addresses, [(ip("127.0.0.1"), 8), (ip("::1"), 128)]);
    assert_eq!((wire.name.as_str(), wire.mtu, wire.index), ("wire0", 9000, Lab::INTERFACE));
    assert!(wire.running && wire.default_route && wire.hardware_address != [0; 6]);
    assert_eq!(wire.addresses[..2], [(ip("192.0.2.1"), 24), (ip("fd00::1"), 64)]);
    assert!(!idle.running && idle.addresses.is_empty(), "{idle:?}");
}

#[test]
fn routes_come_from_the_routing_table() {
    let (lab, _peer) = Lab::pair(1500);
    lab.run("ip route add 198.51.100.0/24 via 192.0.2.2 hoplimit 9");
    lab.run("ip route add unreachable 203.0.113.0/24");
    lab.run("echo 33 >/proc/sys/net/ipv4/ip_default_ttl");
    lab.run("echo 44 >/proc/sys/net/ipv6/conf/wire0/hop_limit");
    let network = Network::open(&lab).unwrap();
    let to = |destination| network.route(None, ip(destination), 0).map_err(|error| error.errno());
    let from = |source, hop_limit, local| {
        Ok(Route { interface: Lab::INTERFACE, source: ip(source), hop_limit, local })
    };

    assert_eq!(to("192.0.2.2"), from("192.0.2.1", 33, false));
    assert_eq!(to("::ffff:192.0.2.2"), from("192.0.2.1", 33, false));
    assert_eq!(to("198.51.100.7"), from("192.0.2.1", 9, false));
    assert_eq!(to("192.0.2.1"), from("192.0.2.1", 33, true));
    assert_eq!(to("fd00::2"), from("fd00::1", 44, false));
    assert_eq!(to("fd00::1"), from("fd00::1", 64, true));
    for loopback in ["127.0.0.1", "127.0.0.9", "::1"] {
        assert_eq!(to(loopback).map(|route| (route.interface, route.local)), Ok((1, true)));
    }
    assert_eq!(to("10.0.0.1"), Err(Errno::ENETUNREACH));
    assert_eq!(to("fd01::1"), Err(Errno::ENETUNREACH));
    assert_eq!(to("203.0.113.1"), Err(Errno::EHOSTUNREACH));
    let mixed = network.route(Some(ip("fd00::1")), ip("192.0.2.2"), 0);
    assert_eq!(mixed.unwrap_err().errno(), Errno::EINVAL);
}

#[test]
fn a_change_shows_at_once_and_is_announced() {
    let (lab, _peer) = Lab::pair(1500);
    let network = Network::open(&lab).unwrap();
    let is_local = || network.route(None, ip("192.0.2.7"), 0).unwrap().local;
    assert!(!is_local());
    lab.run("ip address add 192.0.2.7/24 dev wire0");
    assert!(is_local());
    lab.run("ip address delete 192.0.2.7/24 dev wire0");
    assert!(network.drain_changes());
    assert!(!is_local());
}

#[test]
fn a_host_without_ipv6_has_interfaces_and_routes() {
    let lab = Lab::new();
    lab.run("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6");
    let network = Network::open(&lab).unwrap();
    assert_eq!(network.interfaces().unwrap()[0].addresses, [(ip("127.0.0.1"), 8)]);
    assert!(network.route(None, ip("127.0.0.1"), 0).unwrap().local);
    assert!(network.route(None, ip("::1"), 0).is_err());
    assert!(!network.drain_changes());
}

#[test]
fn the_port_policy_follows_the_namespace() {
    let lab = Lab::new();
    let network = Network::open(&lab).unwrap();
    assert!(!network.port_policy().ipv6_only);
    lab.run("echo 5000 5009 >/proc/sys/net/ipv4/ip_local_port_range");
    lab.run("echo 1 >/proc/sys/net/ipv6/bindv6only");
    let policy = network.port_policy();
    assert_eq!((policy.ephemeral, policy.ipv6_only), (5000..=5009, true));
}
