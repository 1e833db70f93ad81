//! The mistakes of the RDMA CM's early drafts that matter on RoCE, each with today's behaviour.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferroce_cm::EventDetail;
use ferroce_types::QpState::{Init, ReadyToReceive, ReadyToSend};
use ferroce_types::cm::EventKind::{
    AddressError, ConnectError, ConnectResponse, Established, MulticastJoin, Rejected,
};
use ferroce_types::cm::PortSpace::{self, Ib, Ipoib, Sctp, Sdp, Tcp, Udp};
use ferroce_types::{Access, Errno, QpMask, QpType};
use ferroce_wire::mad::{Message, Request};

use crate::call;
use crate::host::ETHERNET;
use crate::world::{ANY, Process, SERVER, World, address, errno, ip, offer};

const DEFAULT_QKEY: u32 = 0x0123_4567;

fn sent_request(side: &mut Process) -> Request {
    let Message::Request(request) = side.host.outbox[0].message() else { panic!() };
    request
}

fn hello(version: u8) -> [u8; 68] {
    let mut hello = [0xee; 68];
    hello[16] = version;
    hello
}

#[test]
fn each_port_space_has_its_own_ports_and_type() {
    let mut world = World::new();
    for (space, qp_type) in
        [(Tcp, QpType::Rc), (Udp, QpType::Ud), (Ib, QpType::Rc), (Sctp, QpType::Rc)]
    {
        let listener = world.server.listen(space, ANY, 0);
        assert_eq!(world.server.manager.qp_type(listener), Ok(qp_type));
        world.client.connect(space, SERVER);
        world.deliver();
        assert_eq!(world.server.request().listener, Some(listener));
    }
    assert_eq!(PortSpace::from_raw(0x0184), None);
}

#[test]
fn the_service_id_has_the_port_in_host_order() {
    for (space, expected) in [(Tcp, 0x0106_1d2f), (Sctp, 0x0183_1d2f), (Ib, 0x013f_1d2f)] {
        let mut side = World::new().client;
        side.connect(space, SERVER);
        assert_eq!(sent_request(&mut side).service_id, expected);
    }
}

#[test]
fn only_header_version_zero_and_ip_versions_four_and_six_are_taken() {
    for (at, value) in [(0, 0x10), (1, 0x50), (1, 0)] {
        let mut world = World::new().listening();
        world.client.connect(Tcp, SERVER);
        let request = world.client.sent().edit(|message| {
            let Message::Request(request) = message else { panic!() };
            assert_eq!(request.private_data[..2], [0, 0x40]);
            assert_eq!(request.private_data[4..16], [0; 12]);
            request.private_data[at] = value;
        });
        world.server.receive(&request).unwrap();
        world.deliver();
        world.client.expect(Rejected, 28);
    }
}

#[test]
fn the_new_id_takes_its_family_from_the_header() {
    let mut world = World::new();
    world.server.listen(Tcp, "[::]:7471", 0);
    for to in [SERVER, "[fd00:18::2]:7471"] {
        let (client, server) = world.request(Tcp, to);
        let ends = world.server.manager.addresses(server).unwrap();
        assert_eq!(
            (ends.source, ip(ends.destination)),
            (Some(address(to)), world.client.source(client))
        );
    }
}

#[test]
fn every_byte_of_an_ipv6_address_counts() {
    let mut world = World::new();
    // Only the third word is set, and the two differ in one high bit.
    let addresses = ["[::1:0:0]:7471", "[::81:0:0]:7471"];
    for (index, at) in (8..).zip(addresses) {
        let ip = ip(Some(address(at))).ip();
        world.server.host.addresses.push((ip, ETHERNET));
        let gids = &mut Arc::make_mut(&mut world.server.host.devices[1].1.port).gids;
        gids.push(ferroce_types::GidEntry { index, gid: ip.into(), roce_v1: false });
    }
    let listeners = addresses.map(|at| world.server.listen(Tcp, at, 0));
    world.expect_rejection(Tcp, "[fd00:18::2]:7471", 28);
    for (listener, last) in listeners.into_iter().zip([0x01, 0x81]) {
        world.client.connect(Tcp, "[fd00:18::2]:7471");
        let request = world.client.sent().edit(|message| {
            let Message::Request(request) = message else { panic!() };
            request.private_data[20..36].fill(0);
            request.private_data[31] = last;
        });
        world.server.receive(&request).unwrap();
        assert_eq!(world.server.request().listener, Some(listener));
    }
}

#[test]
fn the_sdp_hello_is_filled_in_matched_and_handed_over_whole() {
    let mut world = World::new();
    world.server.listen(Sdp, "198.18.1.2:7471", 0);
    let listener = world.server.listen(Sdp, SERVER, 0);
    let client = world.client.resolved(Sdp, SERVER);
    for bad in [&hello(0x22)[..48], &hello(0x12), &[]] {
        assert_eq!(errno(call!(world.client, connect(client, &offer(1, bad)))), Errno::EINVAL);
    }
    call!(world.client, connect(client, &offer(1, &hello(0x21)))).unwrap();
    assert_eq!(sent_request(&mut world.client).service_id, 0x0001_1d2f);
    world.deliver();

    let mut expected = [&hello(0x21)[..], &[0; 24]].concat();
    expected[17] = 0x4e;
    expected[28..30].copy_from_slice(&world.client.source(client).port().to_be_bytes());
    expected[32..64].fill(0);
    expected[44..48].copy_from_slice(&[198, 18, 0, 3]);
    expected[60..64].copy_from_slice(&[198, 18, 0, 2]);
    let request = world.server.request();
    assert_eq!((request.listener, request.private_data), (Some(listener), expected));
}

#[test]
fn the_sdp_reply_needs_major_version_two() {
    for (version, kind, status) in [(0x2f, ConnectResponse, 0), (0x32, ConnectError, -22)] {
        let mut world = World::new();
        world.server.listen(Sdp, ANY, 0);
        let client = world.client.resolved(Sdp, SERVER);
        call!(world.client, connect(client, &offer(1, &hello(0x22)))).unwrap();
        world.deliver();
        let server = world.server.request().id;
        call!(world.server, accept(server, &offer(2, &hello(version)))).unwrap();
        world.deliver();
        world.client.expect(kind, status);
    }
}

#[test]
fn too_much_private_data_is_refused_and_the_id_can_try_again() {
    for (space, limit) in [(Tcp, 56), (Udp, 180), (Sdp, 92)] {
        let mut side = World::new().client;
        let id = side.resolved(space, SERVER);
        for length in [limit + 1, 255] {
            let result = call!(side, connect(id, &offer(1, &vec![0x22; length])));
            assert_eq!(errno(result), Errno::EINVAL);
        }
        call!(side, connect(id, &offer(1, &vec![0x22; limit]))).unwrap();
        side.sent();
    }
}

#[test]
fn the_request_names_the_devices_guid() {
    let mut side = World::new().client;
    side.connect(Tcp, SERVER);
    assert_eq!(sent_request(&mut side).guid, side.host.devices[1].1.guid);
}

#[test]
fn init_has_a_port_and_no_rights_until_there_is_a_connection() {
    let all =
        Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC | Access::FLUSH_GLOBAL;
    for (depth, rights) in [(0, Access::REMOTE_WRITE), (1, all)] {
        let mut world = World::new().listening();
        let client = world.client.resolved(Tcp, SERVER);
        let (attributes, mask) = world.client.attributes(client, Init);
        assert_eq!(mask, QpMask::STATE | QpMask::PKEY_INDEX | QpMask::PORT | QpMask::ACCESS_FLAGS);
        assert_eq!(
            (attributes.access, attributes.port, attributes.pkey_index),
            (Access::empty(), 1, 0)
        );
        assert_eq!(world.client.manager.paths(client).unwrap()[0].pkey, 0xffff);
        assert_eq!(world.client.manager.addresses(client).unwrap().pkey, 0);

        let mut asked = offer(1, &[]);
        asked.parameters.initiator_depth = depth;
        call!(world.client, connect(client, &asked)).unwrap();
        world.deliver();
        let server = world.server.request().id;
        assert_eq!(world.server.attributes(server, Init).0.access, rights);
    }
}

#[test]
fn starting_psns_are_random_and_name_what_each_side_receives() {
    let mut world = World::new().listening();
    let mut psns = BTreeSet::new();
    for _ in 0..8 {
        let (client, server) = world.establish(SERVER);
        let ours = world.client.attributes(client, ReadyToReceive).0.receive_psn;
        let theirs = world.server.attributes(server, ReadyToReceive).0.receive_psn;
        assert_eq!(world.server.attributes(server, ReadyToSend).0.send_psn, ours);
        assert_eq!(world.client.attributes(client, ReadyToSend).0.send_psn, theirs);
        psns.extend([ours, theirs]);
    }
    assert!(psns.len() == 16 && psns.iter().all(|psn| *psn < 1 << 24));
    assert!(psns.iter().any(|psn| psn & 0xf_ffff > 8), "they are not the queue pairs' numbers");
}

#[test]
fn only_datagram_ids_have_a_qkey() {
    let mut side = World::new().client;
    for (space, qp_type, qkey) in [
        (Udp, QpType::Rc, Some(DEFAULT_QKEY)),
        (Ib, QpType::Ud, Some(DEFAULT_QKEY)),
        (Tcp, QpType::Ud, None),
    ] {
        let id = side.manager.create_id(space, qp_type).unwrap();
        side.resolve(id, SERVER);
        let (attributes, mask) = side.attributes(id, Init);
        assert_eq!(mask.contains(QpMask::QKEY).then_some(attributes.qkey), qkey);
    }
}

#[test]
fn the_ipoib_space_is_refused_on_ethernet() {
    let mut side = World::new().server;
    let id = side.id(Ipoib);
    assert_eq!(errno(call!(side, bind(id, address(SERVER)))), Errno::EINVAL);
    call!(side, resolve_address(id, None, address("198.18.0.3:1"))).unwrap();
    side.expect(AddressError, -22);
}

#[test]
fn an_address_error_is_not_overwritten_and_leaves_the_id_bound() {
    let mut side = World::new().client;
    let id = side.id(Udp);
    call!(side, resolve_address(id, None, address("10.0.0.2:1"))).unwrap();
    side.expect(AddressError, -19);
    side.expect_nothing();
    assert_eq!(errno(call!(side, bind(id, address(ANY)))), Errno::EINVAL);
    side.resolve(id, SERVER);
}

#[test]
fn a_qkey_is_adopted_in_host_order_unless_it_is_zero_or_differs() {
    for (has_queue_pair, bytes, adopted) in [
        (true, [0x01, 0x23, 0x45, 0x67], Some(DEFAULT_QKEY)),
        (true, [0, 0, 0x0b, 0x1b], None),
        (false, [0, 0, 0x0b, 0x1b], Some(0x0b1b)),
        (false, [0; 4], None),
    ] {
        let mut world = World::new();
        world.server.listen(Udp, ANY, 0);
        let (client, server) = world.request(Udp, SERVER);
        if has_queue_pair {
            world.client.attributes(client, Init);
        }
        world.server.accept(server).unwrap();
        let mut reply = world.server.sent();
        reply.mad[44..48].copy_from_slice(&bytes);
        world.client.receive(&reply).unwrap();
        let Some(qkey) = adopted else {
            world.client.expect(AddressError, -22);
            continue;
        };
        let EventDetail::Datagram(found) = world.client.expect(Established, 0).detail else {
            panic!()
        };
        assert_eq!((found.qkey, world.client.attributes(client, Init).0.qkey), (qkey, qkey));
    }
}

#[test]
fn a_groups_gid_is_its_ipv4_address() {
    let mut side = World::new().server;
    let id = side.id(Udp);
    call!(side, bind(id, address(SERVER))).unwrap();
    assert_eq!(errno(call!(side, join(id, address("[ff0e::1]:0"), false, 0))), Errno(524));
    assert_eq!(errno(call!(side, join(id, address("0.0.0.0:0"), false, 0))), Errno::EINVAL);
    call!(side, join(id, address("239.1.1.1:0"), false, 9)).unwrap();
    let EventDetail::Multicast { token: 9, parameters } = side.expect(MulticastJoin, 0).detail
    else {
        panic!()
    };
    let route = parameters.address.global.unwrap();
    assert_eq!(route.destination.to_string(), "::ffff:239.1.1.1");
    assert_eq!((route.hop_limit, route.source_index), (64, 1));
    assert_eq!((parameters.qp_number, parameters.qkey), (0xff_ffff, DEFAULT_QKEY));
}

#[test]
fn a_request_to_an_address_with_no_device_is_dropped() {
    let mut world = World::new().listening();
    world.client.connect(Tcp, SERVER);
    world.server.host.devices.pop();
    assert_eq!(errno(world.server.receive(&world.client.sent())), Errno::ENODEV);
    world.server.expect_nothing();
}
