use ferroce_types::{Errno, Interface, InterfaceRole, Route};

use super::Network;
use crate::testing::{Lab, ip};

fn named<'a>(interfaces: &'a [Interface], name: &str) -> &'a Interface {
    interfaces.iter().find(|interface| interface.name == name).expect(name)
}

#[test]
fn interfaces_are_listed_with_usable_addresses() {
    let (lab, _peer) = Lab::pair(9000);
    lab.run("ip link add down0 type veth peer name idle0; ip link set idle0 up");
    lab.run("ip address add fd00:9::1/64 dev idle0; ip route add default via 192.0.2.2");
    let interfaces = Network::open(&lab).unwrap().interfaces().unwrap();
    let [loopback, idle, wire] = ["lo", "idle0", "wire0"].map(|name| named(&interfaces, name));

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
    network.interfaces().unwrap();
    let to = |destination| network.route(None, ip(destination), 0).map_err(|error| error.errno());
    let from = |source, hop_limit, local: bool| {
        let mtu = Some(1500).filter(|_| !local);
        Ok(Route { interface: Lab::INTERFACE, source: ip(source), hop_limit, mtu, local })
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
    assert!(named(&network.changes().unwrap().unwrap(), "wire0").has(ip("192.0.2.7")));
    lab.run("ip address delete 192.0.2.7/24 dev wire0");
    assert!(!named(&network.changes().unwrap().unwrap(), "wire0").has(ip("192.0.2.7")));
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
    assert_eq!(network.changes().unwrap(), None);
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

#[test]
fn routes_that_change_wake_nobody() {
    let (lab, _peer) = Lab::pair(1500);
    let network = Network::open(&lab).unwrap();
    assert!(!named(&network.interfaces().unwrap(), "wire0").default_route);
    lab.run("for i in $(seq 250); do echo route add 198.51.100.$i via 192.0.2.2 mtu 900; done | ip -b -");
    lab.run("ip route add default via 192.0.2.2");
    let waiting = rustix::net::recv(network.monitor(), &mut [0; 1], rustix::net::RecvFlags::PEEK);
    assert_eq!(waiting, Err(rustix::io::Errno::AGAIN));
    assert_eq!(network.route(None, ip("198.51.100.250"), 0).unwrap().mtu, Some(900));
    assert!(named(&network.interfaces().unwrap(), "wire0").default_route);
}

#[test]
fn an_interface_with_a_large_message_is_listed_and_followed() {
    let (lab, _peer) = Lab::pair(1500);
    lab.run("seq -f 'link property add wire0 altname %0120g' 400 | ip -b -");
    let network = Network::open(&lab).unwrap();
    assert_eq!(named(&network.interfaces().unwrap(), "wire0").mtu, 1500);
    lab.run("ip link set wire0 mtu 1400");
    assert_eq!(named(&network.interfaces().unwrap(), "wire0").mtu, 1400);
}

#[test]
fn announcements_that_were_lost_are_made_up_for() {
    let lab = Lab::new();
    let network = Network::open(&lab).unwrap();
    network.interfaces().unwrap();
    rustix::net::sockopt::set_socket_recv_buffer_size(network.monitor(), 0).unwrap();
    lab.run("seq -f 'address add 192.0.2.%g/32 dev lo' 200 | ip -b -");
    assert_eq!(network.interfaces().unwrap()[0].addresses.len(), 202);
}

#[test]
fn the_address_that_is_routed_comes_first() {
    let (lab, _peer) = Lab::pair(1500);
    lab.run(
        "ip -4 address flush wire0; ip address add 169.254.0.1/16 dev wire0
         ip address add 10.0.0.1/32 dev wire0; ip address add 192.0.2.1/24 dev wire0
         ip route add default via 192.0.2.2; ip address add 10.7.0.1/32 dev lo",
    );
    let interfaces = Network::open(&lab).unwrap().interfaces().unwrap();
    let order: Vec<_> = named(&interfaces, "wire0").addresses.iter().map(|it| it.0).collect();
    assert_eq!(order, ["192.0.2.1", "10.0.0.1", "fd00::1", "169.254.0.1", "fe80::1"].map(ip));
    let loopback = named(&interfaces, "lo");
    assert_eq!((loopback.addresses[0].0, loopback.mtu), (ip("10.7.0.1"), 1500));
}

#[test]
fn a_bridge_is_a_link_only_if_a_port_may_lead_to_other_hosts() {
    let (lab, _peer) = Lab::pair(1500);
    lab.run(
        "for name in br0 br1 docker0 empty0; do ip link add $name type bridge; done
         ip link set wire0 master br0
         ip link add veth1a2b3c4 master br1 type veth; ip link add c0 master docker0 type veth",
    );
    let network = Network::open(&lab).unwrap();
    let role = |name| named(&network.interfaces().unwrap(), name).role;
    assert_eq!(role("br0"), InterfaceRole::Link);
    assert_eq!(["br1", "docker0", "empty0", "wire0"].map(role), [InterfaceRole::Inner; 4]);
    lab.run("ip link set wire0 nomaster");
    assert_eq!(["br0", "wire0"].map(role), [InterfaceRole::Inner, InterfaceRole::Link]);
}

#[test]
fn seeded_messages_are_refused_or_harmless() {
    for mut state in 1..=2000_u64 {
        let words = (0..100).map(|_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            // Short lengths, or hardly any message would get far.
            (state ^ state >> 29) & !0x4_ffff_fff0
        });
        super::fuzz(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>());
    }
}
