//! Which listener gets a request, and the backlog.

use ferroce_cm::{Binding, BindingMode, IdOption};
use ferroce_types::cm::EventKind::{ConnectRequest, Rejected};
use ferroce_types::cm::PortSpace::{Ib, Tcp};
use ferroce_types::{Errno, QpType};
use ferroce_wire::mad::Message;

use crate::call;
use crate::host::LOOPBACK;
use crate::world::{ANY, SERVER, World, address, errno, ip};

#[test]
fn the_reason_tells_no_listener_from_the_wrong_one() {
    let mut world = World::new();
    world.server.bind(&[], SERVER).unwrap();
    world.server.listen(Tcp, "127.0.0.1:7471", 0);
    world.expect_rejection(Tcp, SERVER, 8);
    world.server.listen(Tcp, "198.18.1.2:7471", 0);
    world.expect_rejection(Tcp, SERVER, 28);

    let address = "198.18.1.2:9000".parse().unwrap();
    let mode = BindingMode::Listening;
    world.server.host.foreign.push(Binding { space: Tcp, address, family_only: true, mode });
    world.expect_rejection(Tcp, "198.18.0.2:9000", 28);

    let unreliable = world.server.manager.create_id(Ib, QpType::Uc).unwrap();
    world.server.listen_on(unreliable, ANY, 0);
    world.expect_rejection(Ib, SERVER, 28);
}

#[test]
fn an_ipv6_wildcard_takes_ipv4_unless_told_not_to() {
    let mut world = World::new();
    world.server.listen(Tcp, "[::]:7471", 0);
    let (_, server) = world.request(Tcp, SERVER);
    assert_eq!(world.server.source(server), SERVER.parse().unwrap());

    let only = world.server.bind(&[IdOption::FamilyOnly(true)], "[::]:7000").unwrap();
    call!(world.server, listen(only, 0)).unwrap();
    world.expect_rejection(Tcp, "198.18.0.2:7000", 28);
    world.server.host.ipv6_only = true;
    world.server.listen(Tcp, "[::]:7001", 0);
    world.expect_rejection(Tcp, "198.18.0.2:7001", 28);
    world.server.listen(Tcp, "0.0.0.0:7002", 0);
    world.expect_rejection(Tcp, "[fd00:18::2]:7002", 28);
}

#[test]
fn link_local_addresses_keep_their_scope() {
    let mut world = World::new();
    world.server.listen(Tcp, "[fe80::2%2]:7471", 0);
    let (client, server) = world.establish("[fe80::2%2]:7471");
    let peer = ip(world.server.manager.addresses(server).unwrap().destination);
    assert_eq!(peer, world.client.source(client));
    assert!(peer.to_string().starts_with("[fe80::3%2]"));
}

#[test]
fn loopback_connects_and_its_listeners_take_nothing_else() {
    let mut world = World::on_one_host();
    world.server.listen(Tcp, "127.0.0.1:7000", 0);
    world.server.listen(Tcp, "[::]:7471", 0);
    for to in ["127.0.0.1:7000", "0.0.0.0:7000", "127.0.1.1:7471", "[::1]:7471", "[::]:7471"] {
        let (_, server) = world.establish(to);
        assert_eq!(world.server.manager.addresses(server).unwrap().interface, Some(LOOPBACK));
    }
    world.establish(SERVER);
    world.expect_rejection(Tcp, "198.18.0.2:7000", 8);
}

#[test]
fn a_header_whose_addresses_do_not_fit_the_interface_is_refused() {
    let (source, destination) = (16, 32);
    for (at, octets) in [
        (source, [127, 0, 0, 1]),
        (source, [0; 4]),
        (source, [224, 0, 0, 1]),
        (source, [192, 0, 2, 3]),
        (destination, [127, 0, 0, 1]),
        (destination, [255; 4]),
        (destination, [10, 0, 0, 2]),
    ] {
        let mut world = World::new().listening();
        world.client.connect(Tcp, SERVER);
        let request = world.client.sent().edit(|message| {
            let Message::Request(request) = message else { panic!() };
            request.private_data[at..][..4].copy_from_slice(&octets);
        });
        world.server.receive(&request).unwrap();
        world.deliver();
        world.client.expect(Rejected, 28);
    }
}

#[test]
fn held_requests_come_in_order_as_the_program_reads() {
    let mut world = World::new();
    world.server.listen(Tcp, ANY, 2);
    let clients = [(); 5].map(|()| world.client.connect(Tcp, SERVER));
    world.deliver();
    let first = world.server.expect(ConnectRequest, 0).id;
    let second = world.server.expect(ConnectRequest, 0).id;
    world.server.expect_nothing();
    call!(world.client, destroy_id(clients[2])).unwrap();
    world.deliver();
    for (read, next) in [(first, clients[3]), (second, clients[4])] {
        world.server.manager.handle_request_read(read);
        let id = world.server.expect(ConnectRequest, 0).id;
        let peer = world.server.manager.addresses(id).unwrap().destination;
        assert_eq!(ip(peer), world.client.source(next));
        world.server.expect_nothing();
    }
}

#[test]
fn requests_beyond_the_held_ones_are_left_to_their_retry() {
    let mut world = World::on_one_host();
    world.server.listen(Tcp, ANY, -1);
    for _ in 0..1024 + 16_384 {
        world.client.connect(Tcp, SERVER);
        world.server.receive(&world.client.sent()).unwrap();
    }
    world.client.connect(Tcp, SERVER);
    let late = world.client.sent();
    assert_eq!(errno(world.server.receive(&late)), Errno::ENOBUFS);
    assert!(world.server.host.outbox.is_empty());
    let unread: Vec<_> = std::iter::from_fn(|| world.server.manager.poll_event()).collect();
    assert_eq!(unread.len(), 1024);
    world.server.manager.handle_request_read(unread[0].id);
    world.server.receive(&late).unwrap();
}

#[test]
fn a_burst_to_another_host_is_paced_even_if_nothing_is_accepted() {
    let mut world = World::new().listening();
    let clients: Vec<_> = (0..300).map(|_| world.client.connect(Tcp, SERVER)).collect();
    assert_eq!(world.deliver().len(), 128);
    assert_eq!((world.step().len(), world.milliseconds()), (128, 20));

    let request = world.server.request().id;
    world.server.accept(request).unwrap();
    assert_eq!(world.deliver(), ["REP", "REQ"]);
    call!(world.client, destroy_id(clients[299])).unwrap();
    world.deliver();
    assert_eq!(world.step(), ["REQ"; 42]);
}

#[test]
fn a_listener_takes_only_its_unread_requests_with_it() {
    let mut world = World::new();
    let listener = world.server.listen(Tcp, ANY, 1);
    let (_, read) = world.request(Tcp, SERVER);
    let [waiting, held] = [(); 2].map(|()| world.client.connect(Tcp, SERVER));
    world.deliver();
    let unread = world.server.expect(ConnectRequest, 0);
    assert_eq!(unread.listener, Some(listener));
    assert_eq!(call!(world.server, destroy_id(listener)), Ok(vec![unread.id]));
    world.deliver();
    assert_eq!(world.client.expect(Rejected, 8).id, held);
    assert_eq!(world.client.expect(Rejected, 28).id, waiting);
    world.server.accept(read).unwrap();
    let next = world.server.id(Tcp);
    call!(world.server, bind(next, address(ANY))).unwrap();
}
