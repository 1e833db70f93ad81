//! Paths: the administrator's answers, its silence, and alternates.

use std::time::Duration;

use ferroce_cm::{Id, IdOption};
use ferroce_types::cm::{EventKind, PathRecord, PortSpace};
use ferroce_types::{AsyncEventKind, Errno, MigrationState, QpMask, QpState};
use ferroce_wire::mad::Message;
use ferroce_wire::mad::sa::{SaMad, SaStatus};

use super::{CLIENT_GID, SERVER_GID, gid};
use crate::call;
use crate::host::ETHERNET;
use crate::world::{Process, SERVER, TIMED_OUT, World, address, errno};

fn addressed(client: &mut Process) -> Id {
    let id = client.id(PortSpace::Tcp);
    call!(client, resolve_address(id, None, address(SERVER))).unwrap();
    client.expect(EventKind::AddressResolved, 0);
    id
}

#[test]
fn a_connection_goes_by_lid() {
    let mut world = World::on_subnet("").listening();
    let (client, server) = world.establish(SERVER);
    let addresses = world.client.manager.addresses(client).unwrap();
    let ends = (addresses.source_gid, addresses.destination_gid, addresses.pkey);
    assert_eq!(ends, (gid(CLIENT_GID), gid(SERVER_GID), 0xffff));
    for (side, id, peer_lid) in [(&mut world.client, client, 2), (&mut world.server, server, 3)] {
        let path = side.attributes(id, QpState::ReadyToReceive).0.path;
        assert_eq!((path.destination_lid, path.global), (peer_lid, None));
    }
}

#[test]
fn beyond_the_ip_subnet_and_with_ipv6_a_connection_goes_by_gid() {
    for (to, peer) in
        [("198.18.1.2:7471", "fe80::2fe:c00:c612:102"), ("[fd00:18::2]:7471", "fd00:18::2")]
    {
        let mut world = World::on_subnet("");
        world.server.listen(PortSpace::Tcp, to, 0);
        let (client, _) = world.establish(to);
        let path = world.client.attributes(client, QpState::ReadyToReceive).0.path;
        assert_eq!(path.global.unwrap().destination, gid(peer));
    }
}

#[test]
fn a_silent_administrator_is_asked_eleven_times() {
    let mut world = World::on_subnet("");
    world.client.host.administrator = None;
    let id = addressed(&mut world.client);
    call!(world.client, resolve_route(id, Duration::from_secs(2))).unwrap();
    assert_eq!(
        errno(call!(world.client, resolve_route(id, Duration::from_secs(2)))),
        Errno::EINVAL
    );
    world.settle();
    assert_eq!((world.client.host.questions.len(), world.milliseconds()), (11, 2200));
    world.client.expect(EventKind::RouteError, TIMED_OUT);

    world.client.use_subnet("");
    call!(world.client, resolve_route(id, Duration::from_secs(2))).unwrap();
    world.client.expect(EventKind::RouteResolved, 0);
}

#[test]
fn a_late_answer_counts_once_and_a_busy_one_not_at_all() {
    let mut world = World::on_subnet("");
    let mut administrator = world.client.host.administrator.take().unwrap();
    let id = addressed(&mut world.client);
    call!(world.client, resolve_route(id, Duration::from_secs(2))).unwrap();
    world.step();
    let client = &mut world.client;
    let answer =
        administrator.answer(&client.host.interface(ETHERNET), &client.host.questions[0]).unwrap();
    let busy = SaMad { status: SaStatus::BUSY, ..SaMad::parse(&answer).unwrap() }.emit();
    assert_eq!(errno(call!(client, handle_administrator(&busy))), Errno::EBUSY);
    call!(client, handle_administrator(&answer)).unwrap();
    assert_eq!(errno(call!(client, handle_administrator(&answer))), Errno::ENOENT);
    client.expect(EventKind::RouteResolved, 0);
    client.expect_nothing();
    assert_eq!(client.manager.poll_timeout(), None);
}

#[test]
fn a_path_set_by_option_is_used_without_asking() {
    let mut world = World::on_subnet("").listening();
    let id = addressed(&mut world.client);
    let path = PathRecord {
        source: gid(CLIENT_GID),
        destination: gid(SERVER_GID),
        source_lid: 3,
        destination_lid: 2,
        pkey: 0xffff,
        service_level: 5,
        ..PathRecord::default()
    };
    call!(world.client, set_option(id, IdOption::Path(path))).unwrap();
    world.client.expect(EventKind::RouteResolved, 0);
    let offer = world.client.offer();
    call!(world.client, connect(id, &offer)).unwrap();
    world.deliver();
    let request = world.server.request().id;
    assert_eq!(world.server.manager.paths(request).unwrap()[0].service_level, 5);
    assert!(world.client.host.questions.is_empty());
}

const ALTERNATES: &str = r#"port = [
    { address = "198.18.0.2", alternate = "198.18.1.2" },
    { address = "198.18.0.3", alternate = "198.18.1.3" },
]"#;

#[test]
fn both_ends_get_the_alternate_path_and_mads_follow_a_migration() {
    let mut world = World::on_subnet(ALTERNATES).listening();
    let (client, server) = world.establish(SERVER);
    for (side, id, peer) in [
        (&mut world.client, client, gid("fe80::2fe:c00:c612:102")),
        (&mut world.server, server, gid("fe80::2fe:c00:c612:103")),
    ] {
        let paths = side.manager.paths(id).unwrap();
        assert_eq!((paths.len(), paths[1].destination), (2, peer));
        let (attributes, mask) = side.attributes(id, QpState::ReadyToReceive);
        assert!(mask.contains(QpMask::ALT_PATH));
        assert_eq!(attributes.alternate_path.global.unwrap().destination, peer);
        assert_eq!(side.attributes(id, QpState::ReadyToSend).0.migration, MigrationState::Rearm);
    }
    call!(world.client, notify(client, AsyncEventKind::PathMigrated)).unwrap();
    call!(world.client, disconnect(client)).unwrap();
    assert_eq!(world.client.sent().flow.destination.to_string(), "198.18.1.2");
}

#[test]
fn an_alternate_path_to_another_port_is_refused() {
    let mut world = World::on_subnet(ALTERNATES).listening();
    world.client.connect(PortSpace::Tcp, SERVER);
    let request = world.client.sent().edit(|message| {
        let Message::Request(request) = message else { panic!("not a REQ") };
        request.alternate.remote_gid = gid("fe80::2fe:c00:c612:109");
    });
    world.server.receive(&request).unwrap();
    world.deliver();
    world.client.expect(EventKind::Rejected, 18);
}
