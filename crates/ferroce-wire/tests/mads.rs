//! CM MADs and their private data, against what Linux sent and against noise.

mod support;

use std::collections::BTreeSet;
use std::net::IpAddr;

use ferroce_types::QpType;
use ferroce_types::cm::PortSpace;
use ferroce_wire::mad::{
    CmMad, MadError, Message, Path, RejectReason, Reply, Request, SidrStatus, Subject,
};
use ferroce_wire::private_data::{Endpoints, HeaderError, service_id, service_port};
use ferroce_wire::{MANAGEMENT_QP, packet};
use support::{Noise, capture, capture_names};

fn mads(name: &str) -> Vec<Vec<u8>> {
    let packets = capture(name);
    let parsed = packets.iter().map(|captured| packet::parse(&captured.bytes).unwrap());
    let managed = parsed.filter(|(header, _)| header.destination_qp == MANAGEMENT_QP);
    managed.map(|(_, payload)| payload.to_vec()).collect()
}

fn message(name: &str, index: usize) -> Message {
    CmMad::parse(&mads(name)[index]).unwrap().message
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn every_captured_mad_is_emitted_again_byte_for_byte() {
    let mut kinds = BTreeSet::new();
    for name in capture_names() {
        for bytes in mads(&name) {
            let mad = CmMad::parse(&bytes).unwrap();
            assert_eq!(mad.emit(), *bytes, "{} in {name}", mad.message.name());
            kinds.insert(mad.message.name());
        }
    }
    assert_eq!(kinds.len(), 9, "{kinds:?}");
}

#[test]
fn a_request_and_its_reply_read_as_linux_meant_them() {
    let Message::Request(request) = message("private-data", 0) else { panic!() };
    assert_eq!(service_port(request.service_id), Some((PortSpace::Tcp, 7471)));
    assert_eq!((request.qp_number, request.qp_type()), (0x15, Some(QpType::Rc)));
    assert_eq!((request.local_response_timeout, request.remote_response_timeout), (20, 20));
    assert_eq!((request.retry_count, request.rnr_retry_count, request.max_retries), (7, 7, 15));
    assert_eq!((request.starting_psn, request.mtu, request.pkey), (0x96_0d3f, 5, 0xffff));
    let primary = Path {
        local_lid: 0xffff,
        remote_lid: 0xffff,
        local_gid: ip("198.18.0.3").into(),
        remote_gid: ip("198.18.0.2").into(),
        flow_label: 0x6_91bf,
        hop_limit: 64,
        ack_timeout: 17,
        ..Path::default()
    };
    assert_eq!((request.primary, request.alternate), (primary, Path::default()));

    let Message::Reply(reply) = message("private-data", 1) else { panic!() };
    assert_eq!((reply.remote_id, reply.qp_number), (request.local_id, 0x16));
    assert_eq!((reply.ack_delay, reply.rnr_retry_count, reply.starting_psn), (15, 7, 0xe8_27fd));
}

#[test]
fn refusals_and_receipts_read_as_linux_meant_them() {
    let Message::Reject(reject) = message("rej-consumer", 1) else { panic!() };
    assert_eq!((reject.reason, reject.subject), (RejectReason::CONSUMER, Subject::REQUEST));
    assert!(reject.private_data.starts_with(b"go away\0"));
    let Message::MessageReceipt(receipt) = message("mra-slow-accept", 2) else { panic!() };
    assert_eq!((receipt.subject, receipt.service_timeout), (Subject::REQUEST, 24));
    let Message::SidrReply(reply) = message("sidr-udaddy", 1) else { panic!() };
    assert_eq!(
        (reply.status, reply.qp_number, reply.qkey),
        (SidrStatus::SUCCESS, 0x1c, 0x0123_4567)
    );
    let Message::SidrReply(reply) = message("sidr-no-listener", 1) else { panic!() };
    assert_eq!(reply.status, SidrStatus::UNSUPPORTED);
}

#[test]
fn captured_ip_headers_are_emitted_again() {
    for (name, source, destination) in
        [("private-data", "198.18.0.3", "198.18.0.2"), ("rping-ipv6", "fd00:18::3", "fd00:18::2")]
    {
        let Message::Request(request) = message(name, 0) else { panic!() };
        let (ends, rest) = Endpoints::parse(PortSpace::Tcp, &request.private_data).unwrap();
        assert_eq!((ends.source, ends.destination, rest.len()), (ip(source), ip(destination), 56));
        assert_eq!(ends.emit(PortSpace::Tcp, rest).unwrap(), request.private_data);
    }
}

#[test]
fn the_ece_vendor_and_the_alternate_path_lie_where_linux_reads_them() {
    let emit = |message: Message| CmMad { transaction: 0, modifier: 0xa1a2_a3a4, message }.emit();
    let alternate = Path { local_lid: 0x0102, ack_timeout: 31, ..Path::default() };
    let bytes = emit(Request { vendor_id: 0x11_2233, alternate, ..Request::default() }.into());
    assert_eq!(bytes[20..32], [0xa1, 0xa2, 0xa3, 0xa4, 0, 0, 0, 0, 0, 0x11, 0x22, 0x33]);
    assert_eq!([bytes[24 + 96], bytes[24 + 97], bytes[24 + 139]], [1, 2, 0xf8]);

    let mut reply = Reply::default();
    reply.set_vendor_id(0x11_2233);
    assert_eq!(reply.vendor_id(), 0x11_2233);
    let bytes = emit(reply.into());
    assert_eq!([bytes[24 + 15], bytes[24 + 19], bytes[24 + 23]], [0x11, 0x22, 0x33]);
}

#[test]
fn a_malformed_mad_gives_its_reason() {
    let good = mads("rping-ipv4").remove(0);
    assert_eq!(CmMad::parse(&good[..255]), Err(MadError::Length(255)));
    for (at, value, reason) in [
        (0, 2, MadError::BaseVersion(2)),
        (1, 3, MadError::Class(3)),
        (2, 1, MadError::ClassVersion(1)),
        (3, 0x81, MadError::Method(0x81)),
        (17, 0x19, MadError::Attribute(0x19)),
    ] {
        let mut bytes = good.clone();
        bytes[at] = value;
        assert_eq!(CmMad::parse(&bytes), Err(reason));
    }
}

#[test]
fn noise_survives_a_round_trip() {
    let mut noise = Noise(7);
    for attribute in (0x10..=0x18).cycle().take(2000) {
        let mut bytes = noise.bytes(256);
        bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
        bytes[16..18].copy_from_slice(&[0, attribute]);
        let mad = CmMad::parse(&bytes).unwrap();
        let emitted = mad.emit();
        assert!(emitted.iter().zip(&bytes).all(|(ours, theirs)| ours & !theirs == 0));
        assert_eq!(CmMad::parse(&emitted), Ok(mad));
    }
}

#[test]
fn service_ids_outside_the_port_spaces_name_no_port() {
    assert_eq!(service_id(PortSpace::Tcp, 7471), 0x0106_1d2f);
    assert_eq!(service_port(0x0184_1d2f), None);
    assert_eq!(service_port(0x1_0106_1d2f), None);
}

#[test]
fn a_bad_header_gives_its_reason() {
    let parse = |space, data: &[u8]| Endpoints::parse(space, data).unwrap_err();
    assert_eq!(parse(PortSpace::Tcp, &[0; 35]), HeaderError::Short { length: 35, needed: 36 });
    assert_eq!(parse(PortSpace::Tcp, &[0x10; 36]), HeaderError::Version(0x10));
    assert_eq!(parse(PortSpace::Tcp, &[0; 36]), HeaderError::IpVersion(0));
    assert_eq!(parse(PortSpace::Sdp, &[0x22; 48]), HeaderError::Short { length: 48, needed: 64 });
    assert_eq!(parse(PortSpace::Sdp, &[0x12; 64]), HeaderError::SdpVersion(1));
}
