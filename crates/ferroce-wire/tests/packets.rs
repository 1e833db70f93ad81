//! Packets, ICRCs and route headers, against what Linux sent and against noise.

mod support;

use std::net::SocketAddr;

use ferroce_types::{RemoteAddress, Tag};
use ferroce_wire::icrc::{PseudoHeader, Senders};
use ferroce_wire::packet::{self, Malformed};
use ferroce_wire::{Acknowledgement, Header, Nak, Operation, Psn, Service, grh};
use support::{Captured, Noise, capture, capture_names};

fn pseudo_header(captured: &Captured) -> PseudoHeader {
    PseudoHeader::new(captured.source, captured.destination, captured.bytes.len())
}

fn headers(name: &str) -> Vec<Header> {
    capture(name).iter().map(|captured| packet::parse(&captured.bytes).unwrap().0).collect()
}

#[test]
fn every_captured_packet_is_emitted_again_byte_for_byte() {
    assert_eq!(capture_names().len(), 20);
    for name in capture_names() {
        let packets = capture(&name);
        assert!(!packets.is_empty(), "{name}");
        for (index, captured) in packets.iter().enumerate() {
            let (header, payload) = packet::parse(&captured.bytes).unwrap();
            let mut emitted = packet::emit(&header, payload);
            pseudo_header(captured).seal(captured.id, &mut emitted);
            assert_eq!(emitted, captured.bytes, "{name}, packet {index}");
        }
    }
}

#[test]
fn the_id_of_every_captured_packet_is_recovered() {
    for captured in capture_names().iter().flat_map(|name| capture(name)) {
        assert_eq!(pseudo_header(&captured).check(0, &captured.bytes), Some(captured.id));
        assert_eq!(pseudo_header(&captured).check(captured.id, &captured.bytes), Some(captured.id));
    }
}

#[test]
fn the_id_is_recovered_at_every_length() {
    let mut noise = Noise(1);
    let address: SocketAddr = "192.0.2.1:4791".parse().unwrap();
    let mut bytes = noise.bytes(packet::MAX_LENGTH);
    for length in (16..=packet::MAX_LENGTH).step_by(4) {
        let (pseudo_header, id) =
            (PseudoHeader::new(address, address, length), noise.word() as u16);
        pseudo_header.seal(id, &mut bytes[..length]);
        assert_eq!(pseudo_header.check(noise.word() as u16, &bytes[..length]), Some(id));
    }
}

#[test]
fn a_flipped_bit_is_caught_unless_it_is_a_congestion_bit() {
    for name in ["rping-ipv4", "rping-ipv6"] {
        let captured = &capture(name)[0];
        for bit in 0..captured.bytes.len() * 8 {
            let mut damaged = captured.bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let passes = pseudo_header(captured).check(captured.id, &damaged).is_some();
            assert_eq!(passes, bit / 8 == 4, "{name}, bit {bit}");
        }
    }
}

#[test]
fn captured_fields_have_the_values_that_the_programs_used() {
    let atomics = headers("atomics");
    let find = |operation| atomics.iter().find(|header| header.operation == operation).unwrap();
    assert_eq!(find(Operation::FetchAdd).operand, 1);
    assert_eq!(find(Operation::AtomicAcknowledge).operand, 0x0102_0304_0506_0708);
    assert_eq!(find(Operation::CompareSwap).compare, 0x0102_0304_0506_0709);

    let immediate = headers("immediate");
    assert_eq!(immediate.iter().filter(|it| it.tag == Tag::Immediate(0x1122_3344)).count(), 5);
    assert!(immediate.iter().any(|it| it.dma_length == 9001 && it.first && !it.last));

    let refusal = Acknowledgement::Nak(Nak::RemoteAccess);
    assert!(headers("nak-remote-access").iter().any(|it| it.acknowledgement == refusal));

    let request = headers("rping-ipv4")[0];
    assert_eq!((request.service, request.destination_qp, request.source_qp), (Service::Ud, 1, 1));
    assert_eq!((request.qkey, request.pkey), (ferroce_wire::MANAGEMENT_QKEY, 0xffff));
}

#[test]
fn a_congestion_notification_has_the_standard_layout() {
    let header = Header {
        operation: Operation::CongestionNotification,
        first: true,
        last: true,
        pkey: 0xffff,
        destination_qp: 0x12_3456,
        ..Header::default()
    };
    let bytes = packet::emit(&header, &[]);
    assert_eq!(bytes[..8], [0x81, 0, 0xff, 0xff, 0x40, 0x12, 0x34, 0x56]);
    assert_eq!(bytes[8..], [0; 4 + 16 + 4]);
    assert_eq!(packet::parse(&bytes), Ok((header, [].as_slice())));
}

#[test]
fn each_service_has_its_opcodes_with_their_header_lengths() {
    let lengths = |service: Service| -> Vec<(u8, usize)> {
        let shortest = |code: u8| {
            let mut bytes = [0; 64];
            bytes[0] = service.raw() << 5 | code;
            let length = (0..64).find(|&length| packet::parse(&bytes[..length]).is_ok())?;
            Some((code, length - 16))
        };
        (0..32).filter_map(shortest).collect()
    };
    let extensions = [0, 0, 0, 4, 0, 4, 16, 0, 0, 4, 16, 20, 16, 4, 0, 4, 4, 4, 12, 28, 28];
    let reliable: Vec<_> = (0..).zip(extensions).chain([(0x16, 4), (0x17, 4)]).collect();
    assert_eq!(lengths(Service::Rc), [&reliable[..], &[(0x1c, 20), (0x1d, 24)]].concat());
    assert_eq!(lengths(Service::Uc), reliable[..12]);
    assert_eq!(lengths(Service::Ud), [(4, 8), (5, 12)]);
    let extend = |&(code, length)| (code, length + if (13..=18).contains(&code) { 0 } else { 4 });
    assert_eq!(lengths(Service::Xrc), reliable.iter().map(extend).collect::<Vec<_>>());
}

#[test]
fn a_burst_is_cut_as_linux_cuts_it() {
    let writes: Vec<_> = headers("immediate")
        .into_iter()
        .filter(|header| header.operation == Operation::Write && !(header.first && header.last))
        .collect();
    let [first, _, last] = writes[..] else { panic!("{writes:?}") };
    let burst = Header {
        last: true,
        tag: last.tag,
        ack_request: last.ack_request,
        solicited: last.solicited,
        ..first
    };
    assert_eq!([0, 1, 2].map(|index| packet::cut(&burst, index, 3)), writes[..]);

    let remote = RemoteAddress::default();
    let inner = Header { first: false, psn: Psn::new(0xff_ffff), remote, ..first };
    let second = packet::cut(&inner, 1, 2);
    assert_eq!((second.first, second.last, second.psn), (false, false, Psn::new(0)));
}

#[test]
fn malformed_packets_say_what_is_wrong() {
    let with = |start: &[u8], length: usize| {
        let mut bytes = start.to_vec();
        bytes.resize(length, 0);
        packet::parse(&bytes).unwrap_err()
    };
    assert_eq!(with(&[], 0), Malformed::Truncated);
    assert_eq!(with(&[0x0a], 28), Malformed::Truncated);
    assert_eq!(with(&[0x04, 0x10], 16), Malformed::Truncated);
    assert_eq!(with(&[0x04], 19), Malformed::Unaligned(19));
    assert_eq!(with(&[0x04, 0x01], 16), Malformed::Version(1));
    assert_eq!(with(&[0x82], 32), Malformed::Opcode(0x82));
    assert_eq!(with(&[0x11, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x40], 20), Malformed::Syndrome(0x40));
    assert_eq!(with(&[0x11], 24), Malformed::Payload { opcode: 0x11, length: 4 });
    assert_eq!(with(&[0x04], 4116), Malformed::Payload { opcode: 0x04, length: 4100 });
}

#[test]
fn noise_is_refused_or_survives_a_round_trip() {
    let mut noise = Noise(2);
    let address: SocketAddr = "192.0.2.1:4791".parse().unwrap();
    let mut accepted = 0;
    for _ in 0..50_000 {
        let length = noise.below(64);
        let mut bytes = noise.bytes(length);
        if length > 1 && noise.below(8) != 0 {
            bytes[1] &= 0xf0;
        }
        PseudoHeader::new(address, address, length).check(0, &bytes);
        let Ok((header, payload)) = packet::parse(&bytes) else { continue };
        let emitted = packet::emit(&header, payload);
        assert_eq!(packet::parse(&emitted), Ok((header, payload)));
        assert_eq!((emitted[0], emitted.len()), (bytes[0], length));
        accepted += 1;
    }
    assert!(accepted > 500, "{accepted}");
}

#[test]
fn route_headers_are_the_ip_headers_that_linux_sent() {
    for name in ["sidr-udaddy", "rping-ipv6"] {
        let captured = &capture(name)[0];
        let (header, payload) = packet::parse(&captured.bytes).unwrap();
        let mut sent = [0; 40];
        sent[40 - captured.ip_header.len()..].copy_from_slice(&captured.ip_header);
        let route = grh::parse_route_header(&sent).unwrap();
        assert_eq!(route.source, captured.source.ip());
        assert_eq!(route.destination, captured.destination.ip());

        let grh::RouteHeader { source, destination, traffic_class, flow_label, hop_limit } = route;
        let mut made = grh::route_header(
            source,
            destination,
            traffic_class,
            flow_label,
            hop_limit,
            &header,
            payload.len(),
        );
        if source.is_ipv4() {
            // Only a right checksum tells it from an IPv6 header.
            made[0] = 0x60;
            assert_eq!(grh::parse_route_header(&made), Some(route));
            for own in [0..1, 24..26, 30..32] {
                sent[own.clone()].copy_from_slice(&made[own]);
            }
        }
        assert_eq!(made, sent, "{name}");
    }
    assert_eq!(grh::parse_route_header(&[0; 40]), None);
}

#[test]
fn source_ports_follow_flow_labels() {
    assert_eq!(grh::source_port(0xf_ffff), 0xffc0);
    assert_eq!(grh::flow_label_of_queue_pairs(0x10_0000, 0x11), 0x11);
}

#[test]
fn only_the_ids_that_a_sender_is_likely_to_use_are_admitted() {
    let (mut senders, source) = (Senders::default(), "192.0.2.1:50000".parse().unwrap());
    let (first, middle) = (Header { first: true, ..Header::default() }, Header::default());
    let mut admitted = |history: &[u16], header: &Header| {
        let is_admitted = |&id: &u16| {
            // An unlikely ID has the sender forgotten, and so does another sender in its place.
            senders.admit("192.0.2.1:50256".parse().unwrap(), &first, 0);
            history.iter().for_each(|&id| assert!(senders.admit(source, &first, id)));
            senders.admit(source, header, id)
        };
        (0..=u16::MAX).step_by(16).filter(is_admitted).count() * 16
    };
    assert_eq!(admitted(&[], &middle), 65_536);
    assert_eq!(admitted(&[0; 8], &first), 64);
    assert_eq!(admitted(&[30_000], &first), 65_536);
    assert!(admitted(&[30_000], &middle) < 2200);
    assert!((0..=u16::MAX).all(|id| senders.admit(source, &middle, id)), "a counter wraps");
}
