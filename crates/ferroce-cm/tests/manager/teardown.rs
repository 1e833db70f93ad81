//! Ending a connection: reject, disconnect, destroy, a dead peer, a lost device.

use ferroce_types::Errno;
use ferroce_types::cm::EventKind::{
    DeviceRemoval, Disconnected, Rejected, TimewaitExit, Unreachable,
};
use ferroce_types::cm::PortSpace::{Tcp, Udp};
use ferroce_wire::mad::CmMad;

use crate::call;
use crate::host::ETHERNET;
use crate::world::{SERVER, World, errno, offer};

#[test]
fn the_drep_waits_for_the_program_and_timewait_follows() {
    let mut world = World::new().listening();
    let (client, server) = world.establish(SERVER);
    call!(world.client, disconnect(client)).unwrap();
    assert_eq!(world.deliver(), ["DREQ"]);
    world.server.expect(Disconnected, 0);
    assert_eq!(world.step(), ["DREQ"]);
    world.client.expect_nothing();
    call!(world.server, disconnect(server)).unwrap();
    assert_eq!(world.deliver(), ["DREP"]);
    world.client.expect(Disconnected, 0);
    call!(world.client, disconnect(client)).unwrap();
    assert!(world.step().is_empty());
    assert_eq!(world.milliseconds(), 4608 + 512);
    for side in [&mut world.client, &mut world.server] {
        side.expect(TimewaitExit, 0);
        side.expect_nothing();
    }
}

#[test]
fn crossing_dreqs_give_each_side_one_event() {
    let mut world = World::new().listening();
    let (client, server) = world.establish(SERVER);
    call!(world.client, disconnect(client)).unwrap();
    call!(world.server, disconnect(server)).unwrap();
    world.settle();
    for side in [&mut world.client, &mut world.server] {
        side.expect(Disconnected, 0);
        side.expect_nothing();
    }
}

#[test]
fn a_rejection_carries_its_reason_and_data_and_has_no_timewait() {
    for (given, seen) in [(0, 28), (28, 28), (35, 35)] {
        let mut world = World::new().listening();
        let (_, server) = world.request(Tcp, SERVER);
        assert_eq!(errno(call!(world.server, reject(server, 8, &[]))), Errno::EINVAL);
        assert_eq!(errno(call!(world.server, reject(server, given, &[0; 149]))), Errno::EINVAL);
        call!(world.server, reject(server, given, b"go away")).unwrap();
        world.settle();
        assert!(world.client.expect(Rejected, seen).private_data.starts_with(b"go away\0"));
        world.client.expect_nothing();
        assert_eq!(errno(world.server.accept(server)), Errno::EINVAL);
    }
}

#[test]
fn a_failed_accept_rejects() {
    let mut world = World::new().listening();
    let (_, server) = world.request(Tcp, SERVER);
    assert_eq!(errno(call!(world.server, accept(server, &offer(1, &[0; 197])))), Errno::EINVAL);
    world.deliver();
    world.client.expect(Rejected, 28);
}

#[test]
fn a_withdrawn_request_is_silent_until_it_is_accepted() {
    let mut world = World::new().listening();
    let (client, server) = world.request(Tcp, SERVER);
    call!(world.client, destroy_id(client)).unwrap();
    assert_eq!(world.deliver(), ["REJ"]);
    world.server.expect_nothing();
    assert_eq!(errno(world.server.accept(server)), Errno::EINVAL);

    let (client, server) = world.request(Tcp, SERVER);
    world.server.accept(server).unwrap();
    call!(world.client, destroy_id(client)).unwrap();
    world.deliver();
    world.server.expect(Rejected, 4);
    assert_eq!(world.deadline(), None);
}

#[test]
fn destroying_during_the_handshake_rejects() {
    let mut world = World::new().listening();
    let (_, server) = world.request(Tcp, SERVER);
    call!(world.server, destroy_id(server)).unwrap();
    world.deliver();
    world.client.expect(Rejected, 28);

    let (_, server) = world.respond(SERVER);
    call!(world.server, destroy_id(server)).unwrap();
    world.settle();
    world.client.expect(Rejected, 28);
    world.client.expect_nothing();

    let (client, _) = world.respond(SERVER);
    call!(world.client, destroy_id(client)).unwrap();
    world.deliver();
    world.server.expect(Rejected, 28);
}

#[test]
fn destroying_a_connection_sends_one_dreq_or_the_drep() {
    let mut world = World::new().listening();
    let (client, _) = world.establish(SERVER);
    call!(world.client, destroy_id(client)).unwrap();
    assert_eq!((world.deliver(), world.deadline()), (vec!["DREQ"], None));
    world.server.expect(Disconnected, 0);

    let (client, server) = world.establish(SERVER);
    call!(world.client, disconnect(client)).unwrap();
    world.deliver();
    call!(world.server, destroy_id(server)).unwrap();
    assert_eq!(world.deliver(), ["DREP"]);
    world.client.expect(Disconnected, 0);
    call!(world.client, destroy_id(client)).unwrap();
    assert_eq!((world.deliver(), world.deadline()), (vec![], None));
}

#[test]
fn shutdown_tells_every_peer_and_frees_every_port() {
    let mut world = World::new().listening();
    world.establish(SERVER);
    world.client.connect(Tcp, SERVER);
    world.deliver();
    call!(world.server, shutdown());
    assert_eq!(world.deliver(), ["REJ", "DREQ"]);
    assert_eq!(world.server.host.claims, []);
    world.server.expect_nothing();
}

#[test]
fn a_dead_server_ends_each_connection_as_its_kernel_would() {
    let mut world = World::on_one_host().listening();
    world.server.listen(Udp, SERVER, 0);
    let (asking, _) = world.request(Tcp, SERVER);
    let (looking, _) = world.request(Udp, SERVER);
    let (answered, _) = world.respond(SERVER);
    let (connected, _) = world.establish(SERVER);
    let (leaving, _) = world.establish(SERVER);
    call!(world.client, disconnect(leaving)).unwrap();
    world.client.sent();

    call!(world.client, handle_peer_death(&[7]));
    world.client.expect_nothing();
    call!(world.client, handle_peer_death(&[7, 2]));
    let events = std::iter::from_fn(|| world.client.manager.poll_event());
    let mut events: Vec<_> = events.map(|event| (event.id, event.kind, event.status)).collect();
    events.sort_by_key(|&(id, ..)| id);
    let expected = [
        (asking, Rejected, 28),
        (looking, Unreachable, 2),
        (answered, Rejected, 28),
        (connected, Disconnected, 0),
        (leaving, Disconnected, 0),
    ];
    assert_eq!(events, expected);
    call!(world.client, disconnect(connected)).unwrap();
    assert!(world.client.host.outbox.is_empty() && world.client.host.recorded.is_empty());
}

#[test]
fn the_reply_to_a_client_that_disconnected_and_ended_is_recorded_but_not_sent() {
    let mut world = World::on_one_host().listening();
    let (client, server) = world.establish(SERVER);
    call!(world.client, disconnect(client)).unwrap();
    assert_eq!(world.deliver(), ["DREQ"]);
    world.server.expect(Disconnected, 0);
    call!(world.server, handle_peer_death(&[3]));
    call!(world.server, disconnect(server)).unwrap();
    call!(world.server, destroy_id(server)).unwrap();
    assert!(world.server.host.outbox.is_empty());
    let [reply] = &world.server.host.recorded[..] else { panic!("not one MAD") };
    assert_eq!(CmMad::parse(reply).unwrap().message.name(), "DREP");
}

#[test]
fn a_dead_clients_queue_pair_number_can_be_used_again() {
    let mut world = World::on_one_host().listening();
    let (_, waiting) = world.request(Tcp, SERVER);
    world.establish(SERVER);
    call!(world.server, handle_peer_death(&[3]));
    world.server.expect(Disconnected, 0);
    world.server.expect_nothing();
    assert_eq!(errno(world.server.accept(waiting)), Errno::EINVAL);
    world.client = World::on_one_host().client;
    world.establish(SERVER);
    world.establish(SERVER);
}

#[test]
fn a_peer_on_another_host_ends_only_by_id() {
    let mut world = World::new().listening();
    let (client, _) = world.establish(SERVER);
    call!(world.client, handle_peer_death(&[2]));
    world.client.expect_nothing();
    call!(world.client, handle_peer_loss(client));
    assert!(world.client.expect(Disconnected, 0).cause.is_some());
}

#[test]
fn a_lost_device_takes_its_ids_but_not_wildcard_listeners() {
    let mut world = World::new().listening();
    let bound = world.server.listen(Tcp, "198.18.0.2:7000", 0);
    let (_, server) = world.establish(SERVER);
    call!(world.server, handle_device_removal(ETHERNET));
    assert_eq!(world.server.expect(DeviceRemoval, 0).id, bound);
    assert_eq!(world.server.expect(DeviceRemoval, 0).id, server);
    world.server.expect_nothing();
    assert_eq!(world.server.host.claims.len(), 1);
    assert_eq!(errno(call!(world.server, disconnect(server))), Errno::ENXIO);
    world.deliver();
    world.client.expect(Disconnected, 0);
    for id in [bound, server] {
        call!(world.server, destroy_id(id)).unwrap();
    }
    world.establish(SERVER);
}

/// A client that is still connected to a server whose listener has gone, and asks once more.
fn asking_a_server_that_stopped_listening() -> World {
    let mut world = World::new();
    let listener = world.server.listen(Tcp, SERVER, 0);
    world.establish(SERVER);
    call!(world.server, destroy_id(listener)).unwrap();
    world.client.connect(Tcp, SERVER);
    assert_eq!(world.deliver(), ["REQ", "REJ"]);
    world.client.expect_nothing();
    world
}

#[test]
fn a_connected_server_may_listen_again_a_little_late() {
    let mut world = asking_a_server_that_stopped_listening();
    world.server.listen(Tcp, SERVER, 0);
    assert_eq!(world.step(), ["REQ"]);
    assert_eq!(world.milliseconds(), 2);
    world.server.request();
}

#[test]
fn a_listener_that_stays_away_is_reported_after_half_a_second() {
    let mut world = asking_a_server_that_stopped_listening();
    world.settle();
    assert_eq!(world.milliseconds(), 510);
    world.client.expect(Rejected, 8);
}
