use std::collections::VecDeque;
use std::net::SocketAddr;

use super::datagram::{Introduction, Purpose, emit_source, parse_source};
use super::span::field;
use super::*;

fn hello(half: u32, credits: u16) -> Hello {
    let table = Span { address: 0x1000, key: 7, length: TARGETS as u32 };
    let target = Span { address: 0x8000, key: 9, length: half };
    Hello { order: ByteOrder::NATIVE, credits, mappings: 0, table, target }
}

/// The last byte of each packet's IPv4 source, and the packet from its transport header on.
fn captured() -> Vec<(u8, Vec<u8>)> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../ferroce-wire/tests/captures/rstream.pcap");
    let file = std::fs::read(path).unwrap();
    let (mut rest, mut packets) = (&file[24..], Vec::new());
    while let Some((record, after)) = rest.split_first_chunk::<16>() {
        let (frame, after) = after.split_at(u32::from_le_bytes(field(record, 8)) as usize);
        packets.push((frame[29], frame[42..].to_vec()));
        rest = after;
    }
    packets
}

#[test]
fn every_write_of_linuxs_rstream_is_the_one_that_we_would_send() {
    let packets = captured();
    let greetings = [&packets[0].1[220..260], &packets[1].1[80..120]];
    let hellos = greetings.map(|bytes| Hello::parse(bytes).unwrap());
    assert_eq!(hellos.map(|hello| hello.emit().to_vec()), greetings);
    let mut inflows = hellos.map(|hello| Inflow::new(hello.target, hello.credits));
    let mut outflows = [Outflow::new(&hellos[1]), Outflow::new(&hellos[0])];
    let mut seen = [0; 3];
    for (source, packet) in packets.iter().filter(|(_, packet)| packet[0] == 11) {
        let (from, to) = if *source == packets[0].0 { (0, 1) } else { (1, 0) };
        let header: &[u8; 32] = packet.first_chunk().unwrap();
        let written = Span::parse(&field(header, 12), ByteOrder::Big);
        let immediate = u32::from_be_bytes(field(header, 28));
        let message = Message::parse(immediate).unwrap();
        assert_eq!(message.emit(), immediate);
        match message {
            Message::Data(length) => {
                assert_eq!(outflows[from].take(length), Some(written));
                seen[0] += 1;
            }
            Message::Credit(limit) => {
                let grant = inflows[from].poll_grant().unwrap();
                let (target, number) = grant.target.unwrap();
                assert_eq!((grant.limit, hellos[to].target_entry(number)), (limit, written));
                assert_eq!(target.emit(hellos[to].order), packet[32..48]);
                assert_eq!(outflows[to].next_entry() as u64, number);
                outflows[to].handle_target(target).unwrap();
                seen[1] += 1;
            }
            other => {
                assert_eq!((other, written), (Message::Disconnect, Span::default()));
                seen[2] += 1;
            }
        }
    }
    assert_eq!(seen, [8, 2, 2]);
}

#[test]
fn bytes_arrive_in_order_while_the_ring_and_the_counts_wrap() {
    let receiver = hello(50, 5);
    let (mut inflow, mut outflow) = (Inflow::new(receiver.target, 5), Outflow::new(&receiver));
    let (mut ring, mut writes) = ([0; 100], VecDeque::new());
    let (mut written, mut read, mut messages, mut random) = (0_usize, 0, 0, 1_u32);
    for _ in 0..1_000_000 {
        random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let size = (random >> 8) as usize % 40 + 1;
        match random >> 30 {
            0 if outflow.room() > 0 => {
                let length = size.min(outflow.room());
                writes.push_back((outflow.take(length as u32).unwrap(), written));
                assert!(writes.len() <= 5);
                (written, messages) = (written + length, messages + 1);
            }
            1 if let Some((span, first)) = writes.pop_front() => {
                let start = (span.address - receiver.target.address) as usize;
                (0..span.length as usize).for_each(|index| ring[start + index] = first + index);
                inflow.handle_data(span.length).unwrap();
            }
            2 => {
                let places: Vec<_> = inflow.locate(0, size).into_iter().flatten().collect();
                assert!(places.iter().map(|&place| ring[place]).eq(read..read + places.len()));
                inflow.consume(places.len());
                read += places.len();
            }
            3 if let Some(grant) = inflow.poll_grant() => {
                outflow.handle_credit(grant.limit);
                grant.target.inspect(|(target, _)| outflow.handle_target(*target).unwrap());
            }
            _ => {}
        }
    }
    assert!(messages > 1 << 16, "it stalled after {messages} messages");
}

#[test]
fn a_peer_cannot_overrun_the_ring_or_the_list() {
    let greeting = hello(50, 4);
    let mut inflow = Inflow::new(greeting.target, 4);
    assert!(inflow.handle_data(51).is_err());
    inflow.poll_grant().unwrap();
    assert_eq!(inflow.handle_data(100), Ok(()));
    assert!(inflow.handle_data(1).is_err());
    assert_eq!(inflow.locate(99, usize::MAX), [99..100, 0..0]);

    let mut outflow = Outflow::new(&greeting);
    assert!(outflow.handle_target(Span::default()).is_err());
    assert_eq!(outflow.handle_target(greeting.target), Ok(()));
    assert!(outflow.handle_target(greeting.target).is_err());
    outflow.handle_credit(30_000);
    assert_eq!(std::iter::from_fn(|| (outflow.room() > 0).then(|| outflow.take(1))).count(), 4);
    assert!([1, 2, 3, 5].iter().all(|kind| Message::parse(kind << 29).is_err()));
}

#[test]
fn bad_greetings_are_refused() {
    let good = hello(50, 4);
    let one_entry = Hello { table: Span { length: 1, ..good.table }, ..good };
    for bad in [hello(0, 4), hello(50, 0), one_entry] {
        assert!(Hello::parse(&bad.emit()).is_err(), "{bad:?}");
    }
    assert!(Hello::parse(&good.emit()[..39]).is_err() && Hello::parse(&[0; 56]).is_err());
}

#[test]
fn a_greeting_carries_its_byte_order_and_any_rounded_count_of_mappings() {
    for (wanted, mappings) in [(0, 0), (128, 128), (129, 256), (513, 768), (u32::MAX, 32_512)] {
        assert_eq!(Hello::round_mappings(wanted), mappings);
        let greeting = Hello { order: ByteOrder::Big, mappings, ..hello(50, 4) };
        assert_eq!(Hello::parse(&greeting.emit()), Ok(greeting));
    }
    assert_eq!(hello(50, 4).mapping_entry(2), Span { address: 0x1050, key: 7, length: 24 });
}

#[test]
fn staged_bytes_are_kept_until_their_request_completes() {
    let mut staging = Staging::new(8192, 2);
    assert_eq!(staging.fill(5000), 0..5000);
    let first = staging.begin(None);
    assert_eq!((staging.room(), staging.fill(2000)), (3192, 5000..7000));
    let second = staging.begin(None);
    assert!(staging.room() == 0 && staging.has_room_for_grant());
    staging.complete(first);
    assert!(staging.wants(1192) && !staging.wants(1191));
    assert_eq!((staging.room(), staging.fill(1192)), (1192, 7000..8192));
    assert_eq!(staging.room(), 5000);
    staging.complete(second);
    assert!(staging.room() == 7000 && staging.is_delivered());
}

#[test]
fn mappings_reach_the_peer_and_are_withdrawn() {
    let at = |offset, address| Mapping { offset, span: Span { address, key: 1, length: 10 } };
    let (mut exports, mut imports) = (Exports::new(2), Imports::default());
    let mut tell = |exports: &mut Exports<()>| {
        while let Some((index, mapping)) = exports.poll_change() {
            let entry = Mapping::parse(&mapping.emit(ByteOrder::Big), ByteOrder::Big);
            imports.handle_change(index.into(), entry);
        }
        [99, 104, 109, 114, 115]
            .map(|offset| imports.find(offset).map(|it| (it.address, it.length)))
    };
    assert!(exports.insert(at(100, 1000), ()) && exports.insert(at(105, 2000), ()));
    assert!(!exports.insert(at(0, 3000), ()));
    assert_eq!(tell(&mut exports), [None, Some((1004, 6)), Some((2004, 6)), Some((2009, 1)), None]);
    assert_eq!((exports.remove(2000, 9), exports.remove(2000, 10)), (None, Some(())));
    assert_eq!(tell(&mut exports), [None, Some((1004, 6)), Some((1009, 1)), None, None]);
}

#[test]
fn datagram_headers_have_librdmacms_layout() {
    let source: SocketAddr = "198.18.0.2:7174".parse().unwrap();
    let introduction = Introduction { qp_number: 0x01_0203, purpose: Purpose::Data };
    let over_udp = b"UUUU\x04\0\x10\0\0\x01\x02\x03\xc6\x12\0\x02hi";
    assert_eq!(introduction.emit(source.ip(), b"hi"), over_udp);
    assert_eq!(emit_source(source), b"\x04\x08\x1c\x06\xc6\x12\0\x02");

    for source in [source, "[fd00::2]:9".parse().unwrap()] {
        let answer = Introduction { purpose: Purpose::Answer, ..introduction };
        let (first, later) = (answer.emit(source.ip(), &[]), emit_source(source));
        assert_eq!(Introduction::parse(&first), Some((answer, &[][..])));
        assert_eq!(parse_source(&later), Some((source, &[][..])));
        assert!((0..first.len()).all(|cut| Introduction::parse(&first[..cut]).is_none()));
        assert!((0..later.len()).all(|cut| parse_source(&later[..cut]).is_none()));
    }
}
