//! `AF_IB` addresses.

use std::time::Duration;

use ferroce_cm::{Id, Offer};
use ferroce_types::cm::{Address, EventKind, IbAddress, PortSpace};
use ferroce_types::{Errno, QpState};

use super::{CLIENT_GID, SERVER_GID, datagram, gid};
use crate::call;
use crate::world::{Process, SERVER, World, errno};

pub fn native(text: &str, pkey: u16, service_id: u64, service_mask: u64) -> Address {
    Address::Ib(IbAddress {
        gid: gid(text),
        pkey,
        service_id,
        service_mask,
        ..IbAddress::default()
    })
}

impl Process {
    fn listen_natively(&mut self, space: PortSpace, text: &str, service_id: u64) {
        let id = self.id(space);
        call!(self, bind(id, native(text, 0xffff, service_id, !0))).unwrap();
        call!(self, listen(id, 0)).unwrap();
    }

    pub(super) fn seek(&mut self, space: PortSpace, to: Address) -> Id {
        let id = self.id(space);
        call!(self, resolve_address(id, None, to)).unwrap();
        self.expect(EventKind::AddressResolved, 0);
        call!(self, resolve_route(id, Duration::from_secs(2))).unwrap();
        id
    }
}

#[test]
fn the_service_id_and_its_mask_choose_the_port_space_and_the_port() {
    let server = &mut World::on_subnet("").server;
    for (space, service_id, mask, expected) in [
        (PortSpace::Ib, 0x013f_1234, !0, Ok(0x013f_1234)),
        (PortSpace::Ib, 0x0111_1234, !0, Ok(0x0111_1234)),
        (PortSpace::Ib, 0xdead_1235, 0xffff, Ok(0x013f_1235)),
        (PortSpace::Tcp, 0x1234, 0xffff, Ok(0x0106_1234)),
        (PortSpace::Ib, 0x0106_1234, !0, Err(Errno::EADDRINUSE)),
        (PortSpace::Tcp, 0x013f_1234, !0, Err(Errno::EPROTONOSUPPORT)),
        (PortSpace::Ipoib, 0, 0, Err(Errno::EPROTONOSUPPORT)),
    ] {
        let id = server.id(space);
        let bound = call!(server, bind(id, native(SERVER_GID, 0xffff, service_id, mask)));
        let bound = bound.map(|()| server.manager.addresses(id).unwrap().source.unwrap());
        let expected = expected.map(|service_id| native(SERVER_GID, 0xffff, service_id, !0));
        assert_eq!(bound.map_err(|error| error.errno()), expected, "{service_id:#x}");
    }
    let id = server.id(PortSpace::Ib);
    assert_eq!(errno(call!(server, bind(id, native(CLIENT_GID, 0xffff, 0, 0)))), Errno::ENODEV);
    call!(server, bind(id, native("::", 0xffff, 0x013f_0001, !0xffff))).unwrap();
    let Some(Address::Ib(own)) = server.manager.addresses(id).unwrap().source else {
        panic!("not AF_IB")
    };
    assert!((0x013f_8000..=0x013f_ffff).contains(&own.service_id), "{own:?}");
}

#[test]
fn a_request_carries_92_bytes_of_which_the_first_is_zeroed() {
    for listener in ["::", SERVER_GID] {
        let mut world = World::on_subnet("");
        world.server.listen_natively(PortSpace::Ib, listener, 0x013f_1d2f);
        let service = native(SERVER_GID, 0xffff, 0x013f_1d2f, !0);
        let id = world.client.seek(PortSpace::Ib, service);
        world.client.expect(EventKind::RouteResolved, 0);
        let offer = world.client.offer();
        let with = |private_data| Offer { private_data, ..offer };
        assert_eq!(errno(call!(world.client, connect(id, &with(&[7; 93])))), Errno::EINVAL);
        call!(world.client, connect(id, &with(&[7; 92]))).unwrap();
        world.deliver();
        let request = world.server.request();
        assert_eq!(request.private_data, [&[0][..], &[7; 91]].concat());
        let addresses = world.server.manager.addresses(request.id).unwrap();
        assert_eq!(addresses.source, Some(service));
        assert_eq!(addresses.destination, Some(native(CLIENT_GID, 0xffff, 0, 0)));
        assert_eq!(world.client.manager.addresses(id).unwrap().destination, Some(service));
    }
}

#[test]
fn a_datagram_service_is_found_by_gid() {
    let mut world = World::on_subnet("");
    world.server.listen_natively(PortSpace::Udp, "::", 0x0111_1d2f);
    let id = world.client.seek(PortSpace::Udp, native(SERVER_GID, 0xffff, 0x0111_1d2f, !0));
    world.client.expect(EventKind::RouteResolved, 0);
    call!(world.client, connect(id, &Offer::default())).unwrap();
    world.deliver();
    let request = world.server.request();
    assert_eq!(request.private_data.len(), 216);
    assert_eq!(world.server.attributes(request.id, QpState::Init).0.qkey, 0x0123_4567);
    world.server.accept(request.id).unwrap();
    world.deliver();
    assert_eq!(
        datagram(&world.client.expect(EventKind::Established, 0)).address.destination_lid,
        2
    );
}

#[test]
fn a_native_listener_takes_ip_requests_and_not_the_reverse() {
    let mut world = World::on_subnet("");
    world.server.listen_natively(PortSpace::Tcp, "::", 0x0106_1d2f);
    world.client.connect(PortSpace::Tcp, SERVER);
    world.deliver();
    assert_eq!(world.server.request().private_data[..2], [0, 0x40]);

    let mut world = World::on_subnet("").listening();
    let id = world.client.seek(PortSpace::Tcp, native(SERVER_GID, 0xffff, 0x0106_1d2f, !0));
    world.client.expect(EventKind::RouteResolved, 0);
    let offer = world.client.offer();
    call!(world.client, connect(id, &offer)).unwrap();
    world.deliver();
    world.client.expect(EventKind::Rejected, 28);
}

#[test]
fn an_unknown_gid_or_a_foreign_partition_fails_as_on_linux() {
    let client = &mut World::on_subnet("[[partition]]\npkey = 1\nfull = '198.18.0.3'").client;
    for to in [native("fe80::dead", 0xffff, 1, !0), native(SERVER_GID, 0x8001, 1, !0)] {
        client.seek(PortSpace::Ib, to);
        client.expect(EventKind::RouteError, -Errno::EINVAL.0);
    }
    for to in [native("2001:db8::1", 0xffff, 1, !0), native(SERVER_GID, 0x8002, 1, !0)] {
        let id = client.id(PortSpace::Ib);
        assert_eq!(errno(call!(client, resolve_address(id, None, to))), Errno::ENODEV);
    }
}
