//! IP addresses in partitions, and the broadcast group's Q_Key.

use ferroce_types::cm::{EventKind, PortSpace};
use ferroce_types::{Errno, QpState};
use ferroce_wire::mad::Message;

use super::datagram;
use crate::call;
use crate::world::{ANY, SERVER, TIMED_OUT, World, address, errno};

/// Only the server is in the first partition, so the second has another index on each port.
const PARTITIONS: &str = r#"
[[partition]]
pkey = 1
full = "198.18.0.2"

[[partition]]
pkey = 2
ipoib = "198.18.1.0/24"
"#;
const BROADCAST: &str = "[[partition]]\npkey = 0x7fff\nqkey = 0x5151";

#[test]
fn the_pkey_index_is_that_on_each_ends_own_port() {
    let mut world = World::on_subnet(PARTITIONS).listening();
    let client = world.client.bound(PortSpace::Tcp, "198.18.1.3:0");
    assert_eq!(world.client.attributes(client, QpState::Init).0.pkey_index, 1);
    world.client.resolve(client, "198.18.1.2:7471");
    let offer = world.client.offer();
    call!(world.client, connect(client, &offer)).unwrap();
    world.deliver();
    let server = world.server.request().id;
    assert_eq!(world.server.manager.addresses(server).unwrap().pkey, 0x8002);
    assert_eq!(world.server.attributes(server, QpState::Init).0.pkey_index, 2);
}

#[test]
fn a_neighbour_in_another_partition_or_as_limited_is_not_found() {
    let limited = "[[partition]]\npkey = 0x7fff\nlimited = '198.18.0.0/24'";
    for (file, to) in [(PARTITIONS, "198.18.1.2:7471"), (limited, SERVER)] {
        let client = &mut World::on_subnet(file).client;
        let id = client.id(PortSpace::Tcp);
        call!(client, resolve_address(id, None, address(to))).unwrap();
        client.expect(EventKind::AddressError, TIMED_OUT);
    }
}

#[test]
fn a_request_must_have_the_pkey_of_its_address() {
    for (pkey, reason) in [(0x8002, 28), (0x8009, 12)] {
        let mut world = World::on_subnet(PARTITIONS).listening();
        world.client.connect(PortSpace::Tcp, SERVER);
        let request = world.client.sent().edit(|message| {
            let Message::Request(request) = message else { panic!("not a REQ") };
            request.pkey = pkey;
        });
        world.server.receive(&request).unwrap();
        world.deliver();
        world.client.expect(EventKind::Rejected, reason);
        world.server.expect_nothing();
    }
}

#[test]
fn the_port_space_and_the_setting_decide_the_qkey() {
    for (setting, space, qkey) in [
        ("", PortSpace::Ipoib, 0x5151),
        ("", PortSpace::Udp, 0x0123_4567),
        ("udp_uses_broadcast_qkey = true", PortSpace::Udp, 0x5151),
    ] {
        let mut world = World::on_subnet(&format!("{setting}\n{BROADCAST}"));
        world.server.listen(space, ANY, 0);
        let (client, server) = world.request(space, SERVER);
        // Both have it by now, and need not ask again.
        (world.client.host.administrator, world.server.host.administrator) = (None, None);
        assert_eq!(world.client.attributes(client, QpState::Init).0.qkey, qkey);
        assert_eq!(world.server.attributes(server, QpState::Init).0.qkey, qkey);
        world.server.accept(server).unwrap();
        world.deliver();
        let service = datagram(&world.client.expect(EventKind::Established, 0));
        assert_eq!((service.qkey, service.address.destination_lid), (qkey, 2));
    }
}

#[test]
fn a_service_with_another_qkey_is_an_address_error() {
    let mut world = World::on_subnet("");
    world.server.use_subnet(BROADCAST);
    world.server.listen(PortSpace::Ipoib, ANY, 0);
    let (_, server) = world.request(PortSpace::Ipoib, SERVER);
    world.server.accept(server).unwrap();
    world.deliver();
    world.client.expect(EventKind::AddressError, -Errno::EINVAL.0);
}

#[test]
fn a_failed_lookup_of_the_qkey_is_an_error_on_either_side() {
    let mut world = World::on_subnet("");
    world.server.listen(PortSpace::Ipoib, ANY, 0);
    let administrator = world.client.host.administrator.take();
    let id = world.client.id(PortSpace::Ipoib);
    call!(world.client, resolve_address(id, None, address(SERVER))).unwrap();
    world.settle();
    world.client.expect(EventKind::AddressError, -Errno::EADDRNOTAVAIL.0);
    world.client.expect_nothing();

    (world.client.host.administrator, world.server.host.administrator) = (administrator, None);
    let (_, server) = world.request(PortSpace::Ipoib, SERVER);
    assert_eq!(
        errno(call!(world.server, qp_attributes(server, QpState::Init))),
        Errno::EADDRNOTAVAIL
    );
    assert_eq!(errno(world.server.accept(server)), Errno::EADDRNOTAVAIL);
    world.deliver();
    world.client.expect(EventKind::Unreachable, 2);
}
