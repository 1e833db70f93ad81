use std::net::SocketAddr;

use ferroce_types::cm::{Address, IbAddress, PathRecord, PortSpace};
use ferroce_types::{AsyncEventKind, Gid, Mtu, QpState, QpType};

use super::*;

fn ip() -> SocketAddr {
    "192.0.2.1:7471".parse().unwrap()
}

fn ib() -> Address {
    let (gid, service_id) = (Gid([7; 16]), 0x013f_1d2f);
    Address::Ib(IbAddress { gid, pkey: 0xffff, service_id, service_mask: !0, ..Default::default() })
}

fn path() -> PathRecord {
    PathRecord {
        service_id: 0x0106_1d2f,
        destination: Gid([1; 16]),
        source: Gid([2; 16]),
        destination_lid: 3,
        source_lid: 4,
        flow_label: 0xabcde,
        hop_limit: 64,
        traffic_class: 5,
        reversible: true,
        pkey: 0x8001,
        service_level: 6,
        mtu: Mtu::Bytes2048,
        rate: 7,
        packet_lifetime: 18,
    }
}

fn address_reply(source: Address, size: Option<u16>) -> [u8; 280] {
    let (mut reply, source) = (AddressReply::BLANK, address::emit(Some(source)));
    reply[7] = 1;
    reply[12..14].copy_from_slice(&size.unwrap_or(source.len() as u16).to_ne_bytes());
    reply[16..16 + source.len()].copy_from_slice(&source);
    reply
}

#[test]
fn commands_have_the_numbers_and_sizes_of_the_kernels_structs() {
    let (id, uid, timeout_ms, offer) = (1, 2, 3, Offer::default());
    let commands = [
        (0, 24, Command::CreateId { uid, space: PortSpace::Tcp, qp_type: QpType::Rc }),
        (1, 16, Command::DestroyId { id }),
        (2, 40, Command::BindIp { id, address: ip() }),
        (3, 64, Command::ResolveIp { id, source: None, destination: ip(), timeout_ms }),
        (4, 8, Command::ResolveRoute { id, timeout_ms }),
        (5, 16, Command::QueryRoute { id }),
        (6, 288, Command::Connect { id, offer }),
        (7, 8, Command::Listen { id, backlog: 0 }),
        (8, 296, Command::Accept { id, uid, offer: Some(offer) }),
        (8, 296, Command::Accept { id, uid, offer: None }),
        (9, 264, Command::Reject { id, reason: 0, private_data: b"no" }),
        (10, 4, Command::Disconnect { id }),
        (11, 16, Command::InitQpAttributes { id, state: QpState::Init }),
        (12, 8, Command::GetEvent),
        (14, 24, Command::SetOption { id, option: IdOption::TypeOfService, value: &[0] }),
        (15, 8, Command::Notify { id, event: AsyncEventKind::CommunicationEstablished }),
        (16, 48, Command::JoinIpMulticast { id, uid, group: ip() }),
        (17, 16, Command::LeaveMulticast { membership: id }),
        (18, 16, Command::MigrateId { id, old_descriptor: 3 }),
        (19, 16, Command::Query { id, query: Query::Gid }),
        (20, 136, Command::Bind { id, address: ib() }),
        (21, 272, Command::ResolveAddress { id, source: None, destination: ib(), timeout_ms }),
        (22, 152, Command::JoinMulticast { id, uid, group: ib(), send_only: true }),
        (23, 88, Command::ResolveIbService { id, service_id: Some(1), name: None }),
        (24, 320, Command::WriteEvent { id, event: 18, status: 0, argument: 0 }),
    ];
    for (number, size, command) in commands {
        let bytes = command.emit(0x1000, 4).unwrap();
        let header = [&u32::to_ne_bytes(number)[..], &u16::to_ne_bytes(size), &4u16.to_ne_bytes()];
        assert_eq!(bytes[..8], header.concat(), "{command:?}");
        assert_eq!(bytes.len(), 8 + usize::from(size), "{command:?}");
    }
}

#[test]
fn private_data_beyond_its_length_field_is_refused() {
    let offer = Offer { private_data: &[0; 256], ..Offer::default() };
    assert_eq!(Command::Connect { id: 1, offer }.emit(0, 0), Err(Error::PrivateData(256)));
}

#[test]
fn addresses_of_every_family_come_back() {
    for address in [Address::Ip(ip()), Address::Ip("[fe80::1%3]:9".parse().unwrap()), ib()] {
        let reply = AddressReply::parse(&address_reply(address, None)).unwrap();
        assert_eq!((reply.source, reply.destination), (Some(address), None));
        assert_eq!((reply.node_guid, reply.device_index), (1, None));
    }
}

#[test]
fn an_address_size_that_is_not_the_familys_is_refused() {
    for size in [0, 15, 28, 48, 129, u16::MAX] {
        let parsed = AddressReply::parse(&address_reply(Address::Ip(ip()), Some(size)));
        assert_eq!(parsed, Err(Error::AddressSize { family: 2, size: size.into() }));
    }
}

#[test]
fn the_old_reply_has_no_room_for_native_addresses_or_three_paths() {
    let mut reply = RouteReply::BLANK;
    reply[136..138].copy_from_slice(&27u16.to_ne_bytes());
    assert_eq!(RouteReply::parse(&reply), Err(Error::AddressSize { family: 27, size: 48 }));
    let mut reply = RouteReply::BLANK;
    reply[192..196].copy_from_slice(&3u32.to_ne_bytes());
    assert_eq!(RouteReply::parse(&reply), Err(Error::PathCount(3)));
}

#[test]
fn paths_come_back_and_their_count_is_checked() {
    let reply = |count: u32| [&count.to_ne_bytes()[..], &[0; 4], &emit_path(&path())].concat();
    assert_eq!(parse_paths(&reply(1)), Ok(vec![path()]));
    assert_eq!(parse_paths(&reply(0)), Ok(vec![]));
    assert_eq!(parse_paths(&reply(2)), Err(Error::PathCount(2)));
    assert_eq!(parse_paths(&reply(u32::MAX)), Err(Error::PathCount(u32::MAX)));
}

#[test]
fn private_data_lies_elsewhere_in_a_datagram_event() {
    let mut reply = EventReply::BLANK;
    (reply[28], reply[284], reply[60], reply[316]) = (b'c', 1, b'd', 1);
    let event = EventReply::parse(&reply);
    assert!(matches!(event.detail(false), (EventDetail::Connection(_), b"c")));
    assert!(matches!(event.detail(true), (EventDetail::Datagram(_), b"d")));
}
