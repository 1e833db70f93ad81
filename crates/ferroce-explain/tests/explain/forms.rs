//! However a capture was taken, wrapped and cut, it has the same verdicts.

use std::time::Duration;

use etherparse::PacketBuilder;

use crate::linux::VERDICTS;
use crate::support::{ETHERNET, Frame, assemble, explain, frames, pipe, story, verdicts};

const COOKED: u32 = 113;
const COOKED_2: u32 = 276;
const RAW_IP: u32 = 101;
const ERF: u32 = 197;

/// A name, a link type, and what becomes of an Ethernet frame.
type Wrapping = (&'static str, u32, fn(&[u8]) -> Vec<u8>);

const WRAPPINGS: &[Wrapping] = &[
    ("plain", ETHERNET, <[u8]>::to_vec),
    ("two VLANs", ETHERNET, |it| {
        [&it[..12], &[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2], &it[12..]].concat()
    }),
    ("IPv6 extensions", ETHERNET, extended),
    ("VXLAN", ETHERNET, |it| udp(4789, &[&[8, 0, 0, 0, 0, 0, 7, 0], it].concat())),
    ("Geneve", ETHERNET, |it| {
        udp(6081, &[&[1, 0, 0x65, 0x58, 0, 0, 7, 0, 1, 8, 1, 0], it].concat())
    }),
    ("GRE", ETHERNET, |it| gre(&[0x20, 0, 0x65, 0x58, 0, 0, 0, 7], it)),
    ("ERSPAN I", ETHERNET, |it| gre(&[0, 0, 0x88, 0xbe], it)),
    ("ERSPAN II", ETHERNET, |it| gre(b"\x10\0\x88\xbe\0\0\0\x01\x10\0\0\x05\0\0\0\x09", it)),
    ("ERSPAN III", ETHERNET, |it| {
        gre(b"\x10\0\x22\xeb\0\0\0\x01\x20\0\0\x05\0\0\0\0\0\0\x80\x01\x0c\0\0\0\0\0\0\0", it)
    }),
    ("RoCEv1", ETHERNET, |it| {
        [&it[..12], &[0x89, 0x15], &global_route(it), transport(it)].concat()
    }),
    ("cooked", COOKED, |it| [&[0, 0, 0, 1, 0, 6], &it[6..12], &[0, 0], &it[12..]].concat()),
    ("cooked 2", COOKED_2, |it| {
        [&it[12..14], &[0, 0, 0, 0, 0, 2, 0, 1, 0, 6], &it[6..12], &[0, 0], &it[14..]].concat()
    }),
    ("raw IP", RAW_IP, |it| it[14..].to_vec()),
    ("ERF Ethernet", ERF, |it| erf(2, &[0, 0], it)),
    ("ibdump", ERF, |it| erf(21, &[], &local_route(it, &[]))),
    ("ibdump with GIDs", ERF, |it| erf(0x80 | 21, &[1; 8], &local_route(it, &global_route(it)))),
];

fn is_ipv6(frame: &[u8]) -> bool {
    frame[12] == 0x86
}

fn transport(frame: &[u8]) -> &[u8] {
    &frame[if is_ipv6(frame) { 62 } else { 42 }..]
}

fn gids(frame: &[u8]) -> Vec<u8> {
    let mapped = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];
    if is_ipv6(frame) {
        return frame[22..54].to_vec();
    }
    [&mapped, &frame[26..30], &mapped, &frame[30..34]].concat()
}

fn be(number: usize) -> [u8; 2] {
    (number as u16).to_be_bytes()
}

fn extended(frame: &[u8]) -> Vec<u8> {
    if !is_ipv6(frame) {
        return frame.to_vec();
    }
    let (hop_by_hop, destination) = ([60, 0, 1, 4, 0, 0, 0, 0], [17, 0, 1, 4, 0, 0, 0, 0]);
    let length = be(frame.len() - 54 + 16);
    [&frame[..18], &length, &[0], &frame[21..54], &hop_by_hop, &destination, &frame[54..]].concat()
}

fn udp(port: u16, payload: &[u8]) -> Vec<u8> {
    let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
    let mut frame = Vec::new();
    builder.udp(50_000, port).write(&mut frame, payload).unwrap();
    frame
}

fn gre(header: &[u8], inner: &[u8]) -> Vec<u8> {
    let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
    let mut frame = Vec::new();
    builder.write(&mut frame, etherparse::IpNumber::GRE, &[header, inner].concat()).unwrap();
    frame
}

fn erf(kind: u8, more: &[u8], inner: &[u8]) -> Vec<u8> {
    let (record, wire) = (be(16 + more.len() + inner.len()), be(inner.len()));
    [&[0; 8][..], &[kind, 4], &record, &[0, 0], &wire, more, inner].concat()
}

fn global_route(frame: &[u8]) -> Vec<u8> {
    [&[0x60, 0, 0, 0][..], &be(transport(frame).len()), &[0x1b, 1], &gids(frame)].concat()
}

fn local_route(frame: &[u8], global: &[u8]) -> Vec<u8> {
    let (gids, next) = (gids(frame), if global.is_empty() { 2 } else { 3 });
    let group = if gids[28] == 239 { 0xc0 } else { 0 };
    let words = be((8 + global.len() + transport(frame).len()) / 4);
    [&[0, next, group, gids[31]][..], &words, &[0, gids[15]], global, transport(frame), &[0, 0]]
        .concat()
}

/// A name, and for each further point its delay in microseconds and what it changes.
type Points = (&'static str, &'static [(u64, fn(&mut Vec<u8>))]);

const POINTS: &[Points] = &[
    ("one point", &[]),
    ("a bond", &[(2, |_| ())]),
    ("a bond under a VLAN", &[(2, |_| ()), (5, |it| drop(it.splice(12..12, [0x81, 0, 0, 9])))]),
    ("both ends", &[(130, |_| ())]),
    ("both ends, whose clocks differ", &[(400_000, |_| ())]),
    ("both ends and a switch", &[(700, |_| ()), (3000, |_| ())]),
    ("both sides of a router", &[(90_000, |it| it[5] ^= 1)]),
];

fn seen_at(points: &Points, frames: &[Frame], wrap: fn(&[u8]) -> Vec<u8>) -> Vec<Frame> {
    let mut all: Vec<_> = frames.iter().map(|(time, bytes)| (*time, wrap(bytes))).collect();
    for (delay, change) in points.1 {
        all.extend(frames.iter().map(|(time, bytes)| {
            let mut bytes = bytes.clone();
            change(&mut bytes);
            // Only some forms have room for a tag.
            let is_tagged = bytes[12] == 0x81;
            if is_tagged && wrap(&frames[0].1) != frames[0].1 {
                bytes.drain(12..16);
            }
            (*time + Duration::from_micros(*delay), wrap(&bytes))
        }));
    }
    all.sort_by_key(|(time, _)| *time);
    all
}

#[test]
fn every_capture_has_the_same_verdicts_in_every_form() {
    for (name, _) in VERDICTS {
        let original = frames(name);
        let whole = story(&original);
        for (form, link, wrap) in WRAPPINGS {
            // A snap length of 128, on the frame that was wrapped.
            let first = &original[0].1;
            let ends =
                wrap(first).windows(12).position(|it| *it == transport(first)[..12]).unwrap();
            let least = ends + 128 - (first.len() - transport(first).len());
            for (points, snap) in POINTS.iter().flat_map(|it| [(it, usize::MAX), (it, least)]) {
                let seen = seen_at(points, &original, *wrap);
                let (text, summary) = explain(&assemble(*link, &seen, snap));
                let context = format!("{name}, {form}, {}, snap length {snap}:\n{text}", points.0);
                assert_eq!(summary.packets - summary.copies, original.len() as u64, "{context}");
                let (found, expected) = (verdicts(&text), verdicts(&whole));
                if snap == usize::MAX {
                    assert_eq!(found, expected, "{context}");
                    assert_eq!(summary.warnings(), [""; 0]);
                } else {
                    let uncut =
                        expected.iter().map(|it| it.split(", private data").next().unwrap());
                    assert_eq!(found, uncut.collect::<Vec<_>>(), "{context}");
                    assert!(summary.warnings()[0].contains("snap length"), "{context}");
                }
            }
        }
    }
}

#[test]
fn tshark_finds_the_same_packets_in_those_forms() {
    let original = [frames("rping-ipv4"), frames("rping-ipv6")].concat();
    let fields = "tshark -r - -T fields -e infiniband.bth.opcode -e infiniband.bth.psn";
    let mut expected = None;
    for link in [ETHERNET, COOKED, COOKED_2, RAW_IP, ERF] {
        let forms: Vec<_> = WRAPPINGS.iter().filter(|it| it.1 == link).collect();
        let wrapped = forms.iter().flat_map(|it| seen_at(&POINTS[0], &original, it.2));
        let capture = assemble(link, &wrapped.collect::<Vec<_>>(), usize::MAX);
        let text = String::from_utf8(pipe(fields, &capture)).unwrap();
        let rows: Vec<_> = text.lines().map(String::from).collect();
        assert!(rows.len() == forms.len() * original.len() && !rows[0].starts_with('\t'));
        for (form, rows) in forms.iter().zip(rows.chunks(original.len())) {
            assert_eq!(rows, *expected.get_or_insert(rows.to_vec()), "{}", form.0);
        }
    }
}

#[test]
fn tunnels_without_end_are_refused() {
    let (time, frame) = frames("atomics").remove(0);
    for (depth, packets) in [(5, 1), (6, 0), (1000, 0)] {
        let nested = (0..depth).fold(frame.clone(), |it, _| gre(&[0, 0, 0x65, 0x58], &it));
        let summary = explain(&assemble(ETHERNET, &[(time, nested)], usize::MAX)).1;
        assert_eq!((summary.packets, summary.too_deep), (packets, 1 - packets), "{depth}");
    }
}
