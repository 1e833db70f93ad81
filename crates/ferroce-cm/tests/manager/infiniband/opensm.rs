//! The manager as a client of a real OpenSM, on a fabric that ibsim simulates.

use std::fs;

use ferroce_tests::{Host, c_program};
use ferroce_types::cm::{EventKind, PortSpace};
use ferroce_types::{Errno, Mtu, QpState};
use ferroce_wire::mad::sa::{SaMad, SaStatus};

use super::native::native;
use super::{datagram, gid};
use crate::call;
use crate::world::{Process, SERVER, World, address};

const FABRIC: &str = r#"Switch 8 "sw"
[1] "a"[1]
[2] "b"[1]

Hca 1 "a"
[1] "sw"[1]

Hca 1 "b"
[1] "sw"[2]
"#;
/// The GUIDs that ibsim gives the two adapters. The LIDs come from OpenSM.
const SUBNET: &str = r#"port = [
    { address = "198.18.0.3", guid = 0x100001 },
    { address = "198.18.0.2", guid = 0x100003 },
]"#;
/// Gives the broadcast group a Q_Key that our own administrator would not.
const PARTITIONS: &str = "Default=0x7fff, ipoib, Q_Key=0x5151 : ALL=full;\n";

/// Carries the client's questions to OpenSM and the answers back, and returns their statuses.
fn relay(host: &Host, client: &mut Process) -> Vec<SaStatus> {
    let mut statuses = Vec::new();
    while !client.host.questions.is_empty() {
        let question: String =
            client.host.questions.remove(0).iter().map(|byte| format!("{byte:02x}")).collect();
        let exchange = host.user(format!("ibsim-run {} {question}", c_program("sa_exchange")));
        let printed = exchange.env("SIM_HOST", "a").succeeds().stdout;
        let answer: Vec<_> =
            printed.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
        call!(client, handle_administrator(&answer)).unwrap();
        statuses.push(SaMad::parse(&answer).unwrap().status);
    }
    statuses
}

#[test]
fn opensm_gives_paths_and_groups() {
    let host = Host::loopback_only();
    let home = host.home().display().to_string();
    fs::write(host.home().join("fabric.net"), FABRIC).unwrap();
    fs::write(host.home().join("partitions"), PARTITIONS).unwrap();
    let mut simulator = host.user("stdbuf -oL ibsim -s -n fabric.net").spawn();
    simulator.wait_for_output("simulator ready");
    let opensm = host.user(format!("ibsim-run opensm -f {home}/log -P {home}/partitions -e -d2"));
    let opensm = opensm.env("SIM_HOST", "sw").env("OSM_TMP_DIR", &home).env("OSM_CACHE_DIR", &home);
    let mut opensm = opensm.spawn();
    let log = || fs::read_to_string(host.home().join("log")).unwrap_or_default();
    opensm.wait_until("the subnet is up", |_| log().contains("SUBNET UP"));

    let client = &mut World::on_subnet(SUBNET).client;
    client.host.administrator = None;

    // The broadcast group's Q_Key, then a path with the component mask for IPv4.
    let id = client.id(PortSpace::Ipoib);
    call!(client, resolve_address(id, None, address(SERVER))).unwrap();
    relay(&host, client);
    client.expect(EventKind::AddressResolved, 0);
    assert_eq!(client.attributes(id, QpState::Init).0.qkey, 0x5151);
    call!(client, resolve_route(id, std::time::Duration::from_secs(2))).unwrap();
    relay(&host, client);
    client.expect(EventKind::RouteResolved, 0);
    let path = client.manager.paths(id).unwrap()[0];
    assert_eq!((path.source, path.destination), (gid("fe80::10:1"), gid("fe80::10:3")));
    assert_eq!((path.source_lid, path.destination_lid, path.pkey), (2, 3, 0xffff));
    assert_eq!((path.mtu, path.rate, path.packet_lifetime), (Mtu::Bytes2048, 3, 18));

    for (to, kind, status) in [
        ("fe80::10:3", EventKind::RouteResolved, 0),
        ("fe80::2fe:c00:c612:9", EventKind::RouteError, -Errno::EINVAL.0),
    ] {
        client.seek(PortSpace::Ib, native(to, 0xffff, 0x013f_1d2f, !0));
        relay(&host, client);
        client.expect(kind, status);
    }

    // Creating, joining and leaving, in each port space and for a group that OpenSM names.
    for (space, group, start, qkey) in [
        (PortSpace::Udp, "239.1.2.3:0", "ff12:4001:ffff::f01:203", 0x0123_4567),
        (PortSpace::Ipoib, "239.1.2.3:0", "ff12:401b:ffff::f01:203", 0x5151),
        (PortSpace::Udp, "0.0.0.0:0", "ff12:a01b:", 0x0123_4567),
    ] {
        let id = client.join(space, "198.18.0.3:0", address(group));
        relay(&host, client);
        let joined = datagram(&client.expect(EventKind::MulticastJoin, 0));
        let mgid = joined.address.global.unwrap().destination.to_string();
        assert!(mgid.starts_with(start) && joined.address.destination_lid > 0xc000, "{joined:?}");
        assert_eq!(joined.qkey, qkey);
        call!(client, leave(id, address(group))).unwrap();
        assert_eq!(relay(&host, client), [SaStatus::SUCCESS]);
    }

    let broadcast = native("ff12:401b:ffff::ffff:ffff", 0, 0, 0);
    client.join(PortSpace::Udp, "198.18.0.3:0", broadcast);
    assert_eq!(relay(&host, client), [SaStatus::INVALID]);
    client.expect(EventKind::MulticastError, -Errno::EINVAL.0);
    assert_eq!(client.manager.poll_timeout(), None);
}
