//! The local link, with both ends in one process.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferroce_engine::{Flow, Inbox, Origin, Parcel, Poller};
use ferroce_transport::{Fault, Gather, Memory, Outlet, Payload, Piece};
use ferroce_types::{Mtu, RemoteAddress, Tag};
use ferroce_wire::{Acknowledgement, Header, MANAGEMENT_QP, Operation, Psn, Service};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::inbound::RingInbox;
use super::{Credentials, Greeting, LocalLink, Manner, Peer, Wake};
use crate::Region;
use crate::descriptor::Descriptor;
use crate::testing::ip;

const QP: u32 = 0x1234;
const KEY: u32 = 77;

fn sockets() -> (Descriptor, Descriptor) {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let pair = rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None);
    pair.map(|(one, other)| (one.into(), other.into())).unwrap()
}

fn pair() -> (Peer, Peer) {
    let (caller, callee) = sockets();
    let credentials = Credentials::of(&caller).unwrap();
    let sender = Peer::greet(caller, credentials, 0x5eed_5eed_5eed).unwrap();
    let Ok(Greeting::Link(receiver)) = Peer::welcome(callee) else { panic!("no link") };
    (sender, *receiver)
}

type Copied = Result<Vec<u8>, Fault>;

/// The oldest packet, with what copying its payload gave.
fn take(peer: &Peer) -> Option<(Header, Option<Flow>, Copied)> {
    take_from(peer, 0, Manner::Quick)
}

fn take_from(peer: &Peer, lane: usize, manner: Manner) -> Option<(Header, Option<Flow>, Copied)> {
    let mut bounced = Vec::new();
    let mut inbox = RingInbox::new(peer, &peer.lanes[lane], true, manner, &mut bounced);
    let arrival = inbox.peek()?;
    let length = arrival.payload.length();
    let (region, mut bytes) = (Region::owned(length as usize).unwrap(), vec![0; length as usize]);
    let copied = arrival.payload.copy_to(0, length, &region, 0);
    let bytes = copied.and_then(|()| region.read(0, &mut bytes)).map(|()| bytes);
    let taken = (*arrival.header, arrival.flow.copied(), bytes);
    inbox.advance();
    Some(taken)
}

fn numbered(psn: u32) -> Header {
    Header { psn: Psn::new(psn), destination_qp: QP, ..Header::default() }
}

fn pattern(length: usize, seed: usize) -> Vec<u8> {
    (0..length).map(|index| (index * 7 + index / 251 + seed) as u8).collect()
}

struct Whole<'a>(&'a Region);

impl Gather<Region> for Whole<'_> {
    fn for_each(
        self,
        mut sink: impl FnMut(Piece<'_, Region>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        sink(Piece::Memory { memory: self.0, offset: 0, length: self.0.length() as u32, key: KEY })
    }
}

#[test]
fn every_field_of_a_packet_arrives() {
    let (sender, receiver) = pair();
    let header = Header {
        service: Service::Xrc,
        operation: Operation::CompareSwap,
        last: true,
        solicited: true,
        migrated: true,
        pkey: 0x8001,
        destination_qp: 0xff_ffff,
        source_qp: 0xab_cdef,
        psn: Psn::new(0xff_fffe),
        tag: Tag::Invalidate(0xdead_beef),
        remote: RemoteAddress { address: u64::MAX, key: 1 },
        remote_length: 2,
        operand: 3,
        compare: 4,
        qkey: 5,
        shared_queue: 6,
        ..Header::default()
    };
    let flow = Flow {
        source: ip("192.0.2.1"),
        destination: ip("fd00::2"),
        interface: 7,
        flow_label: 0xf_ffff,
        hop_limit: 8,
        traffic_class: 9,
    };
    assert!(sender.send_packet(&Parcel {
        header: &header,
        flow: &flow,
        payload: b"hello",
        origin: Origin::Local
    }));
    assert_eq!(take(&receiver), Some((header, Some(flow), Ok(b"hello".to_vec()))));
    assert_eq!(take(&receiver), None);
}

#[test]
fn payloads_of_all_sizes_survive_many_laps() {
    let (sender, receiver) = pair();
    for round in 0..2000 {
        let bytes = pattern(1 + round * 37 % 16000, round);
        let mut outlet = sender.open(&sender.lanes[0], QP);
        let length = outlet.room(bytes.len() as u32).unwrap();
        outlet.transmit(&numbered(round as u32), Mtu::Bytes1024, length, &*bytes).unwrap();
        drop(outlet);
        assert_eq!(take(&receiver), Some((numbered(round as u32), None, Ok(bytes))));
    }
}

#[test]
fn a_full_ring_refuses_data_and_keeps_acknowledgements_in_order() {
    let (sender, receiver) = pair();
    let mut outlet = sender.open(&sender.lanes[0], QP);
    let mut sent = 0;
    while let Some(length) = outlet.room(1000) {
        outlet.transmit(&numbered(sent), Mtu::Bytes1024, length, &*pattern(1000, 0)).unwrap();
        sent += 1;
    }
    for _ in 0..5000 {
        outlet.transmit(&numbered(sent), Mtu::Bytes1024, 0, [].as_slice()).unwrap();
        sent += 1;
    }
    drop(outlet);

    let mut resumed = Vec::new();
    for expected in 0..sent {
        if !receiver.first_rings().has_record() {
            assert!(receiver.first_rings().take_room_request());
            resumed.extend(sender.unblock(&sender.lanes[0]));
        }
        assert_eq!(take(&receiver).unwrap().0, numbered(expected));
    }
    assert_eq!(resumed, [QP]);
}

#[test]
fn the_doorbell_rings_once_and_only_for_what_was_asked() {
    let (sender, receiver) = pair();
    let rang_for = |operation| {
        let header = Header { operation, ..numbered(0) };
        sender
            .open(&sender.lanes[0], QP)
            .transmit(&header, Mtu::Bytes1024, 0, [].as_slice())
            .unwrap();
        rustix::io::read(&receiver, &mut [0]) == Ok(1)
    };
    assert!(rang_for(Operation::Send));
    assert!(!rang_for(Operation::Write));
    receiver.request_wake(Wake::OneSided);
    assert!(!rang_for(Operation::Send));
    assert!(rang_for(Operation::Write));
}

fn acknowledge_expecting_an_answer(peer: &Peer, psn: u32) -> Header {
    let header = Header {
        operation: Operation::Acknowledge,
        acknowledgement: Acknowledgement::PLAIN,
        first: true,
        last: true,
        pkey: 0x8001,
        source_qp: 0xab_cdef,
        message_count: psn + 1,
        ..numbered(psn)
    };
    let mut outlet = peer.open(&peer.lanes[0], QP);
    outlet.expect_answer();
    outlet.transmit(&header, Mtu::Bytes1024, 0, [].as_slice()).unwrap();
    header
}

#[test]
fn a_parked_acknowledgement_arrives_once_and_in_order() {
    let (sender, receiver) = pair();
    let next = |manner| take_from(&receiver, 0, manner).map(|(header, ..)| header);
    let for_a_sleeper = acknowledge_expecting_an_answer(&sender, 7);
    assert_eq!([next(Manner::Quick), next(Manner::Thorough)], [Some(for_a_sleeper), None]);

    // Enough rounds that some answers meet the end of the ring.
    for psn in 0..3000 {
        let acknowledgement = acknowledge_expecting_an_answer(&sender, psn);
        assert_eq!(next(Manner::Quick), None);
        let is_fetched = psn % 3 == 0;
        if is_fetched {
            assert_eq!([(); 2].map(|()| next(Manner::Thorough)), [Some(acknowledgement), None]);
        }
        let (bytes, mut outlet) = (pattern(1 + psn as usize, 0), sender.open(&sender.lanes[0], QP));
        outlet.transmit(&numbered(psn), Mtu::Bytes4096, psn + 1, &*bytes).unwrap();
        if !is_fetched {
            assert_eq!(next(Manner::Quick), Some(acknowledgement));
        }
        assert_eq!(take(&receiver), Some((numbered(psn), None, Ok(bytes))));
        assert_eq!(next(Manner::Thorough), None);
    }
}

#[test]
fn a_queue_pair_changes_lane_only_once_its_records_are_read() {
    let (sender, receiver) = pair();
    let mut link = LocalLink::new(Arc::new(sender));
    let mut send = |poller, psn| {
        link.follow(Poller(poller));
        link.open(QP).transmit(&numbered(psn), Mtu::Bytes1024, 0, [].as_slice()).unwrap();
    };
    let next =
        |lane| take_from(&receiver, lane, Manner::Quick).map(|(header, ..)| header.psn.value());
    send(2, 1);
    assert!(receiver.answer_doorbell());
    assert_eq!((receiver.lanes().len(), next(0)), (3, None));

    send(0, 2);
    assert_eq!([next(0), next(2), next(2)], [None, Some(1), Some(2)]);
    send(0, 3);
    assert_eq!([next(2), next(0)], [None, Some(3)]);
}

#[test]
fn a_mad_waits_for_the_other_lanes() {
    let (sender, receiver) = pair();
    let mad = Header { destination_qp: MANAGEMENT_QP, ..Header::default() };
    sender.open(&sender.lanes[0], 0).transmit(&mad, Mtu::Bytes1024, 0, [].as_slice()).unwrap();
    sender.open_lanes(2);
    assert!(receiver.first_rings().has_record());
    assert_eq!(take(&receiver), None);
}

#[test]
fn a_loan_is_pulled_whole_unless_it_was_revoked() {
    let (sender, receiver) = pair();
    let bytes = pattern(1_000_001, 3);
    let region = Region::owned(bytes.len()).unwrap();
    region.write(0, &bytes).unwrap();
    receiver.first_rings().set_borrows(true);
    let lend = || {
        let mut outlet = sender.open(&sender.lanes[0], QP);
        assert_eq!(outlet.room_to_lend(1_000_001), Some(1_000_001));
        outlet.transmit(&numbered(0), Mtu::Bytes1024, 1_000_001, Whole(&region)).unwrap();
    };

    lend();
    sender.lanes[0].revoke(QP + 1, None);
    sender.lanes[0].revoke(QP, Some(KEY + 1));
    assert_eq!(take(&receiver).unwrap().2, Ok(bytes));
    lend();
    sender.lanes[0].revoke(QP, Some(KEY));
    assert_eq!(take(&receiver).unwrap().2, Err(Fault::Withdrawn));
}

#[test]
fn random_words_in_the_ring_are_refused_or_harmless() {
    let mut state = 0x2545_f491_4f6c_dd1d_u64;
    let mut random = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    };
    let (sender, receiver) = pair();
    let (mut refused, mut accepted) = (0, 0);
    for _ in 0..50_000 {
        let position = random() % (1 << 20) * 64;
        let start = sender.first_rings().outgoing_offset(position);
        receiver.first_rings().consume_to(position);
        for offset in (start + 8..start + 64).step_by(8) {
            // Short lengths and few pieces, or hardly any record would get far.
            sender
                .first_rings()
                .shared
                .word(offset)
                .store(random() & !0xffff_c0f0, Ordering::Relaxed);
        }
        sender
            .first_rings()
            .shared
            .word(start)
            .store(sender.first_rings().salt ^ position, Ordering::Release);
        *if take(&receiver).is_some() { &mut accepted } else { &mut refused } += 1;
        sender.first_rings().shared.word(start).store(0, Ordering::Relaxed);
    }
    assert!(refused > 1000 && accepted > 100, "{refused} refused, {accepted} accepted");
}

#[test]
fn a_greeting_of_another_release_is_refused_by_name() {
    let (caller, callee) = sockets();
    let Ok(Greeting::Silent(callee)) = Peer::welcome(callee) else { panic!("it has not spoken") };
    rustix::io::write(&caller, b"ferroce link 0").unwrap();
    let error = Peer::welcome(callee).err().unwrap();
    assert!(error.cause().contains("another release"), "{error}");
}
