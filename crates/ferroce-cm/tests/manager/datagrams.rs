//! Service lookups and multicast groups.

use ferroce_cm::EventDetail;
use ferroce_types::Errno;
use ferroce_types::cm::EventKind::{ConnectRequest, Established, Unreachable};
use ferroce_types::cm::PortSpace::{Tcp, Udp};

use crate::call;
use crate::world::{ANY, Process, SERVER, World, address, errno, offer};

#[test]
fn a_lookup_gives_the_queue_pair_and_the_way_to_it() {
    let mut world = World::new();
    world.server.listen(Udp, ANY, 0);
    let client = world.client.resolved(Udp, SERVER);
    call!(world.client, connect(client, &offer(1, b"who"))).unwrap();
    world.deliver();
    assert_eq!(world.step(), ["SIDR_REQ"], "a repeat draws no MRA");
    let request = world.server.request();
    assert_eq!((request.private_data.len(), &request.private_data[..3]), (180, &b"who"[..]));
    assert_eq!(world.server.manager.paths(request.id), Ok(vec![]));
    call!(world.server, accept(request.id, &offer(0x1c, b"me"))).unwrap();
    world.deliver();
    world.server.expect_nothing();

    let event = world.client.expect(Established, 0);
    assert_eq!((event.private_data.len(), &event.private_data[..2]), (136, &b"me"[..]));
    let EventDetail::Datagram(found) = event.detail else { panic!() };
    assert_eq!((found.qp_number, found.qkey), (0x1c, 0x0123_4567));
    assert_eq!(found.address.global.unwrap().destination.to_string(), "::ffff:198.18.0.2");
    call!(world.client, disconnect(client)).unwrap();
    assert_eq!((world.deliver(), world.deadline()), (vec![], None));
}

#[test]
fn a_repeated_lookup_is_new_once_answered() {
    let mut world = World::new();
    world.server.listen(Udp, ANY, 0);
    let (_, server) = world.request(Udp, SERVER);
    world.server.accept(server).unwrap();
    world.server.sent();
    world.step();
    assert_ne!(world.server.request().id, server);
}

#[test]
fn failed_lookups_give_their_status() {
    let mut world = World::new();
    let ask = |world: &mut World, to, status| {
        world.client.connect(Udp, to);
        world.deliver();
        assert_eq!(world.client.expect(Unreachable, status).private_data.len(), 136);
    };
    ask(&mut world, SERVER, 1);
    world.server.listen(Udp, SERVER, 1);
    ask(&mut world, "198.18.1.2:7471", 2);

    let (_, server) = world.request(Udp, SERVER);
    call!(world.server, reject(server, 0, b"no")).unwrap();
    world.deliver();
    assert!(world.client.expect(Unreachable, 2).private_data.starts_with(b"no"));

    world.client.connect(Udp, SERVER);
    ask(&mut world, SERVER, 2);
    let unread = world.server.expect(ConnectRequest, 0).id;
    call!(world.server, destroy_id(unread)).unwrap();
    world.deliver();
    world.client.expect(Unreachable, 2);
}

#[test]
fn only_a_datagram_id_with_a_device_joins_and_it_leaves_what_it_joined() {
    let mut side = Process::new(2, 2);
    let group = address("239.1.1.1:0");
    let (idle, connected) = (side.id(Udp), side.bind(&[], SERVER).unwrap());
    let (wildcard, routed) = (side.id(Udp), side.resolved(Udp, "198.18.0.3:1"));
    call!(side, bind(wildcard, address(ANY))).unwrap();
    for id in [idle, connected, wildcard, routed] {
        assert_eq!(errno(call!(side, join(id, group, false, 0))), Errno::EINVAL);
    }
    assert!(side.manager.poll_event().is_none());

    let id = side.id(Tcp);
    assert_eq!(errno(call!(side, leave(id, group))), Errno::EADDRNOTAVAIL);
    call!(side, resolve_address(idle, None, group)).unwrap();
    call!(side, join(idle, group, true, 5)).unwrap();
    let membership = call!(side, leave(idle, group)).unwrap();
    assert_eq!((membership.token, membership.send_only), (5, true));
    assert_eq!(errno(call!(side, leave(idle, group))), Errno::EADDRNOTAVAIL);
}
