//! Making a connection: the messages, the events and the queue pairs' attributes.

use std::time::Duration;

use ferroce_cm::{EventDetail, Id, IdOption, Offer, Recipient, recipient};
use ferroce_types::AsyncEventKind::{CommunicationEstablished, PortActive};
use ferroce_types::QpState::{Init, ReadyToReceive, ReadyToSend};
use ferroce_types::cm::EventKind::{
    ConnectError, ConnectResponse, Disconnected, Established, Rejected, RouteResolved,
};
use ferroce_types::cm::PortSpace::{Ib, Tcp};
use ferroce_types::cm::{ConnectionParameters, Ece};
use ferroce_types::{Errno, Mtu, QpMask, QpType};
use ferroce_wire::mad::Message;

use crate::call;
use crate::world::{ANY, SERVER, World, address, errno, ip, offer};

/// The bodies of the REQ and REP in `private-data.pcap`, less their trailing zeros.
const LINUX_REQUEST: &str = "f6fa057f 00000000 00000000 01061d2f 000000ff fe000003 00000000 \
    00000000 00001501 00000001 000000a0 960d3fa7 ffff57f0 ffffffff 00000000 00000000 0000ffff \
    c6120003 00000000 00000000 0000ffff c6120002 691bf000 00400088 00000000 00000000 00000000 \
    00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 0040b970 00000000 \
    00000000 00000000 c6120003 00000000 00000000 00000000 c6120002 68656c6c 6f207365 72766572";
const LINUX_REPLY: &str = "f9f48c5c f6fa057f 00000000 00001600 00000000 e827fd00 010178e0 \
    000000ff fe000002";

fn body(words: &str) -> Vec<u8> {
    let words = words.split_whitespace().map(|word| u32::from_str_radix(word, 16).unwrap());
    words.flat_map(u32::to_be_bytes).chain([0; 232]).take(232).collect()
}

#[test]
fn the_request_and_reply_are_linuxs_but_for_their_random_fields() {
    let mut world = World::new().listening();
    let client = world.client.bind(&[], "0.0.0.0:47472").unwrap();
    world.client.resolve(client, SERVER);
    call!(world.client, connect(client, &offer(0x15, b"hello server"))).unwrap();
    let request = world.client.sent().edit(|message| {
        let Message::Request(request) = message else { panic!() };
        (request.local_id, request.starting_psn) = (0xf6fa_057f, 0x96_0d3f);
    });
    assert_eq!(request.mad[24..], body(LINUX_REQUEST));

    world.server.receive(&request).unwrap();
    let server = world.server.request().id;
    call!(world.server, accept(server, &offer(0x16, &[]))).unwrap();
    let reply = world.server.sent().edit(|message| {
        let Message::Reply(reply) = message else { panic!() };
        assert_eq!(reply.local_id >> 20, 2);
        (reply.local_id, reply.starting_psn) = (0xf9f4_8c5c, 0xe8_27fd);
    });
    assert_eq!(reply.mad[24..], body(LINUX_REPLY));
    assert_eq!(reply.mad[8..16], request.mad[8..16], "the transaction ID");
}

#[test]
fn each_side_gets_the_others_view() {
    let mut world = World::new().listening();
    let parameters =
        |responder_resources, initiator_depth, retry_count, rnr_retry_count, qp_number| {
            ConnectionParameters {
                responder_resources,
                initiator_depth,
                retry_count,
                rnr_retry_count,
                qp_number,
                ..ConnectionParameters::default()
            }
        };
    let client = world.client.resolved(Tcp, SERVER);
    let asked = Offer { parameters: parameters(3, 5, 200, 2, 0x11), ..offer(0, b"ping") };
    call!(world.client, connect(client, &asked)).unwrap();
    world.deliver();
    let request = world.server.request();
    let server = request.id;
    assert_eq!(request.detail, EventDetail::Connection(parameters(5, 3, 7, 2, 0x11)));
    assert_eq!((request.private_data.len(), &request.private_data[..5]), (56, &b"ping\0"[..]));
    let defaults = world.server.manager.complete_parameters(server, None).unwrap();
    assert_eq!(defaults, parameters(5, 3, 7, 7, 0));
    let ends = world.server.manager.addresses(server).unwrap();
    assert_eq!(ends.source, Some(address(SERVER)));
    assert_eq!(ip(ends.destination), world.client.source(client));
    assert_eq!(world.server.manager.paths(server).unwrap()[0].destination, ends.destination_gid);

    let given = Offer { parameters: parameters(4, 2, 0, 6, 0x22), ..offer(0, b"pong") };
    call!(world.server, accept(server, &given)).unwrap();
    world.deliver();
    let response = world.client.expect(ConnectResponse, 0);
    assert_eq!(response.detail, EventDetail::Connection(parameters(2, 4, 0, 6, 0x22)));
    assert_eq!((response.private_data.len(), &response.private_data[..4]), (196, &b"pong"[..]));

    for (side, id, peer, resources, depth, rnr_retry) in
        [(&mut world.client, client, 0x22, 2, 4, 6), (&mut world.server, server, 0x11, 4, 2, 2)]
    {
        let (receive, send) =
            (side.attributes(id, ReadyToReceive).0, side.attributes(id, ReadyToSend).0);
        assert_eq!((receive.destination_qp, receive.responder_resources), (peer, resources));
        assert_eq!(
            (receive.path_mtu, receive.path.global.unwrap().source_index),
            (Mtu::Bytes4096, 1)
        );
        assert_eq!((send.initiator_depth, send.rnr_retry), (depth, rnr_retry));
        assert_eq!((send.retry_count, send.timeout), (7, 17));
    }
    call!(world.client, establish(client)).unwrap();
    assert_eq!(world.deliver(), ["RTU"]);
    assert!(world.server.expect(Established, 0).private_data.is_empty());
    world.client.expect_nothing();
    assert_eq!(world.deadline(), None);
}

#[test]
fn depths_beyond_the_device_are_refused() {
    let mut world = World::new();
    let id = world.client.resolved(Tcp, SERVER);
    let depth =
        |initiator_depth| Some(ConnectionParameters { initiator_depth, ..Default::default() });
    assert_eq!(errno(world.client.manager.complete_parameters(id, depth(129))), Errno::EINVAL);
    assert_eq!(
        world.client.manager.complete_parameters(id, depth(255)).unwrap().initiator_depth,
        128
    );
}

#[test]
fn unreliable_and_extended_connections_have_their_own_attributes() {
    let receive = QpMask::STATE | QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
    let respond = receive | QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER;
    let send = QpMask::STATE | QpMask::SQ_PSN;
    let timed = send | QpMask::TIMEOUT;
    let request = timed | QpMask::RETRY_CNT | QpMask::RNR_RETRY | QpMask::MAX_QP_RD_ATOMIC;
    for (active, passive, masks, goodbye) in [
        (QpType::Rc, QpType::Rc, [respond, request, respond, request], 1),
        (QpType::Uc, QpType::Uc, [receive, send, receive, send], 1),
        (QpType::XrcSend, QpType::XrcReceive, [receive, request, respond, timed], 0),
    ] {
        let mut world = World::new();
        let listener = world.server.manager.create_id(Ib, passive).unwrap();
        world.server.listen_on(listener, ANY, 0);
        let client = world.client.manager.create_id(Ib, active).unwrap();
        world.client.resolve(client, SERVER);
        call!(world.client, connect(client, &offer(0x11, &[]))).unwrap();
        world.deliver();
        let server = world.server.request().id;
        assert_eq!(world.server.manager.qp_type(server), Ok(passive));
        call!(world.server, accept(server, &offer(0x22, &[]))).unwrap();
        world.deliver();
        let found = [
            world.client.attributes(client, ReadyToReceive),
            world.client.attributes(client, ReadyToSend),
            world.server.attributes(server, ReadyToReceive),
            world.server.attributes(server, ReadyToSend),
        ];
        assert_eq!(found.map(|(_, mask)| mask), masks);
        assert_eq!((found[0].0.destination_qp, found[2].0.destination_qp), (0x22, 0x11));
        call!(world.client, establish(client)).unwrap();
        world.deliver();
        call!(world.server, destroy_id(server)).unwrap();
        assert_eq!(world.server.host.outbox.len(), goodbye);
    }
}

#[test]
fn options_reach_the_path() {
    let mut world = World::new().listening();
    let options = [IdOption::TypeOfService(0x68), IdOption::AckTimeout(12)];
    let client = world.client.bind(&options, "0.0.0.0:0").unwrap();
    world.client.resolve(client, SERVER);
    assert_eq!(world.client.manager.paths(client).unwrap()[0].packet_lifetime, 11);
    call!(world.client, connect(client, &offer(1, &[]))).unwrap();
    world.deliver();
    let server = world.server.request().id;
    let path = world.server.attributes(server, ReadyToReceive).0.path;
    assert_eq!(path.global.unwrap().traffic_class, 0x68);
    assert_eq!(world.server.attributes(server, ReadyToSend).0.timeout, 15, "the device's delay");
    world.server.accept(server).unwrap();
    world.deliver();
    assert_eq!(world.client.attributes(client, ReadyToSend).0.timeout, 12);
}

#[test]
fn a_path_can_be_given() {
    let mut world = World::new().listening();
    let model = world.client.resolved(Tcp, SERVER);
    let mut path = world.client.manager.paths(model).unwrap()[0];
    path.mtu = Mtu::Bytes512;
    let id = world.client.id(Tcp);
    assert_eq!(errno(call!(world.client, set_option(id, IdOption::Path(path)))), Errno::EINVAL);
    call!(world.client, resolve_address(id, None, address(SERVER))).unwrap();
    world.client.manager.poll_event();
    call!(world.client, set_option(id, IdOption::Path(path))).unwrap();
    world.client.expect(RouteResolved, 0);
    call!(world.client, connect(id, &offer(1, &[]))).unwrap();
    world.deliver();
    let server = world.server.request().id;
    assert_eq!(world.server.attributes(server, ReadyToReceive).0.path_mtu, Mtu::Bytes512);
}

#[test]
fn an_alternate_path_is_kept_and_unusable_paths_are_refused() {
    for (primary, alternate, reason) in [(2, 2, None), (9, 2, Some(12)), (2, 9, Some(18))] {
        let mut world = World::new().listening();
        world.client.connect(Tcp, SERVER);
        let request = world.client.sent().edit(|message| {
            let Message::Request(request) = message else { panic!() };
            request.alternate = request.primary.clone();
            request.primary.remote_gid.0[15] = primary;
            request.alternate.remote_gid.0[14..].copy_from_slice(&[1, alternate]);
        });
        world.server.receive(&request).unwrap();
        world.deliver();
        if let Some(reason) = reason {
            world.client.expect(Rejected, reason);
            continue;
        }
        let server = world.server.request().id;
        assert_eq!(world.server.manager.paths(server).unwrap().len(), 2);
        let (attributes, mask) = world.server.attributes(server, ReadyToReceive);
        assert!(mask.contains(QpMask::ALT_PATH));
        assert_eq!(attributes.alternate_path.global.unwrap().source_index, 2);
    }
}

#[test]
fn ece_travels_both_ways_and_the_vendor_must_match() {
    for (vendor, kind, status) in [(0x11_2233, ConnectResponse, 0), (0x44, ConnectError, -22)] {
        let mut world = World::new().listening();
        let client = world.client.resolved(Tcp, SERVER);
        let ece = Ece { vendor_id: 0x11_2233, options: 0xf0 };
        call!(world.client, connect(client, &Offer { ece, ..offer(1, &[]) })).unwrap();
        world.deliver();
        let request = world.server.request();
        assert_eq!(request.ece, ece);
        let ece = Ece { vendor_id: 0, options: 0x30 };
        call!(world.server, accept(request.id, &Offer { ece, ..offer(2, &[]) })).unwrap();
        let reply = world.server.sent().edit(|message| {
            let Message::Reply(reply) = message else { panic!() };
            assert_eq!(reply.vendor_id(), 0x11_2233);
            reply.set_vendor_id(vendor);
        });
        world.client.receive(&reply).unwrap();
        assert_eq!(world.client.expect(kind, status).ece, Ece { vendor_id: vendor, options: 0x30 });
    }
}

#[test]
fn the_first_packet_can_stand_in_for_the_rtu() {
    let mut world = World::new().listening();
    let (client, server) = world.respond(SERVER);
    assert_eq!(errno(call!(world.client, notify(client, CommunicationEstablished))), Errno::EINVAL);
    assert_eq!(errno(call!(world.server, notify(server, PortActive))), Errno::EINVAL);
    call!(world.server, notify(server, CommunicationEstablished)).unwrap();
    world.server.expect(Established, 0);
    assert_eq!(
        errno(call!(world.server, notify(server, CommunicationEstablished))),
        Errno::EISCONN
    );
    assert_eq!(world.deadline(), None);
}

#[test]
fn a_dreq_in_place_of_the_rtu_disconnects() {
    let mut world = World::new().listening();
    let (client, _) = world.respond(SERVER);
    call!(world.client, establish(client)).unwrap();
    world.client.sent();
    call!(world.client, disconnect(client)).unwrap();
    world.deliver();
    world.server.expect(Disconnected, 0);
}

#[test]
fn calls_in_the_wrong_state_fail_and_change_nothing() {
    let mut world = World::new().listening();
    let side = &mut world.client;
    let (id, second) = (side.id(Tcp), Duration::from_secs(1));
    assert_eq!(errno(call!(side, qp_attributes(id, Init))), Errno::EINVAL);
    assert_eq!(errno(call!(side, resolve_route(id, second))), Errno::EINVAL);
    call!(side, resolve_address(id, None, address(SERVER))).unwrap();
    for result in [
        call!(side, bind(id, address(ANY))),
        call!(side, listen(id, 0)),
        call!(side, resolve_address(id, None, address(SERVER))),
        call!(side, resolve_route(id, Duration::ZERO)),
        call!(side, connect(id, &offer(1, &[]))),
        call!(side, accept(id, &offer(1, &[]))),
        call!(side, establish(id)),
        call!(side, reject(id, 0, &[])),
        call!(side, disconnect(id)),
        call!(side, notify(id, CommunicationEstablished)),
        call!(side, set_option(id, IdOption::FamilyOnly(true))),
        call!(side, set_option(id, IdOption::ReuseAddress(false))),
    ] {
        assert_eq!(errno(result), Errno::EINVAL);
    }
    call!(side, resolve_route(id, second)).unwrap();
    call!(side, connect(id, &offer(1, &[]))).unwrap();
    assert_eq!(errno(call!(side, connect(id, &offer(1, &[])))), Errno::EINVAL);
    assert_eq!(errno(call!(side, qp_attributes(id, ReadyToReceive))), Errno::EINVAL);
    call!(side, disconnect(id)).unwrap();
    assert_eq!(errno(call!(side, disconnect(Id(99)))), Errno::ENOENT);
    assert_eq!(world.deliver(), ["REQ"]);
}

#[test]
fn mads_say_whom_they_are_for() {
    let mut world = World::new().listening();
    let client = world.client.connect(Tcp, SERVER);
    let request = world.client.sent();
    let Message::Request(sent) = request.message() else { panic!() };
    let (destination, sender) = ("198.18.0.2".parse().unwrap(), sent.local_id);
    let service = Recipient::Service { space: Tcp, port: 7471, destination, sender };
    assert_eq!((request.recipient, recipient(&request.mad).map(|it| it.0)), (service, Ok(service)));

    world.server.receive(&request).unwrap();
    let server = world.server.request().id;
    world.server.accept(server).unwrap();
    let (reply, owner) = (world.server.sent(), Recipient::Communication(sender));
    assert_eq!((reply.recipient, recipient(&reply.mad).map(|it| it.0)), (owner, Ok(owner)));

    call!(world.client, destroy_id(client)).unwrap();
    let withdrawal = world.client.sent();
    assert_eq!(withdrawal.recipient, service);
    assert_eq!(
        recipient(&withdrawal.mad).map(|it| it.0),
        Ok(Recipient::HolderOfRequest { sender })
    );
    assert_eq!(errno(recipient(&[0; 256])), Errno::EPROTO);
}
