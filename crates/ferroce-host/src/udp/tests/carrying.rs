//! Packets from one process to another.

use std::net::{SocketAddr, UdpSocket};
use std::num::NonZeroU32;
use std::sync::Arc;

use ferroce_engine::{Arrival, Flow, Gate, Inbox, Origin, Parcel, port_of_block};
use ferroce_transport::{Fault, Gather, Outlet, Payload, Piece};
use ferroce_types::{Errno, Mtu, RemoteAddress, Tag};
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::{Header, Operation, Psn, packet};
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketType};

use super::{Constant, FAMILIES, datagram, drain, expect, flow, open, send};
use crate::descriptor::Descriptor;
use crate::testing::{Lab, eventually, ip};
use crate::udp::{News, WireLink, port_from, system};

/// The first `.1` bytes of some memory, in pieces that do not line up with packets.
struct Pieces<'a>(&'a Constant, u32);

impl Gather<Constant> for Pieces<'_> {
    fn for_each(
        self,
        mut sink: impl FnMut(Piece<'_, Constant>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        (0..self.1).step_by(2999).try_for_each(|start| {
            let length = 2999.min(self.1 - start);
            sink(Piece::Memory { memory: self.0, offset: start.into(), length, key: 0 })
        })
    }
}

fn pattern(length: u32) -> Constant {
    Constant((0..length).map(|index| (index % 251) as u8).collect())
}

fn write(length: u32) -> Header {
    Header {
        operation: Operation::Write,
        first: true,
        last: true,
        ack_request: true,
        destination_qp: 0x5001,
        psn: Psn::new(0xff_fffe),
        tag: Tag::Immediate(9),
        remote: RemoteAddress { address: 0x1000, key: 3 },
        dma_length: length,
        ..Header::default()
    }
}

fn transmit(link: &WireLink, mtu: Mtu, lengths: &[u32]) {
    let mut outlet = link.open(7);
    for &length in lengths {
        outlet.transmit(&write(length), mtu, length, Pieces(&pattern(length), length)).unwrap();
    }
    drop(outlet);
    link.0.sender.end_posting(true);
}

#[test]
fn bursts_arrive_as_the_packets_that_they_stand_for() {
    let (here, there) = Lab::pair(9000);
    let (sender, receiver) = (open(&here), open(&there));
    for addresses in FAMILIES.into_iter().chain([("fe80::1", "fe80::2")]) {
        let link = super::link(&sender, &flow(addresses)).unwrap();
        for mtu in [Mtu::Bytes256, Mtu::Bytes1024, Mtu::Bytes4096] {
            let lengths = [0, 8, 8, 1, 8, mtu.bytes(), mtu.bytes() + 1, 70_001];
            transmit(&link, mtu, &lengths);
            let total: u32 = lengths.iter().map(|&length| mtu.packets(length)).sum();
            let mut packets = expect(&receiver, total as usize).into_iter();
            for length in lengths {
                let (count, mut bytes) = (mtu.packets(length), Vec::new());
                for (index, packet) in (0..count).zip(&mut packets) {
                    assert_eq!(packet.header, packet::cut(&write(length), index, count));
                    let flow_label = packet.flow.flow_label;
                    assert_eq!(packet.flow, Flow { flow_label, ..flow(addresses) });
                    bytes.extend(packet.payload);
                }
                assert!(bytes == pattern(length).0, "{length} bytes at {mtu:?}");
            }
        }
    }
    assert_eq!(sender.counters().sent, receiver.counters().received);
}

/// The IPv4 IDs of a burst of six packets, which must be those that their ICRCs were made for.
fn ids_on_the_wire(prepare: impl FnOnce(&WireLink)) -> Vec<u16> {
    let (here, there) = Lab::pair(1500);
    // The packets are then cut before they cross, as they are for a real cable.
    here.run("ip link set wire0 gso_max_segs 1");
    let udp = Protocol::from_raw(NonZeroU32::new(17).unwrap());
    let tap = there.socket(AddressFamily::INET, SocketType::RAW, Some(udp)).unwrap();
    let link = super::link(&open(&here), &flow(FAMILIES[0])).unwrap();
    prepare(&link);
    transmit(&link, Mtu::Bytes1024, &[5500]);

    let mut ids = Vec::new();
    eventually(|| {
        let mut buffer = [0; 2048];
        if let Ok((length, _)) = rustix::net::recv(&tap, &mut buffer, RecvFlags::empty()) {
            let word = |at: usize| u16::from_be_bytes([buffer[at], buffer[at + 1]]);
            let source = SocketAddr::new(ip("192.0.2.1"), word(20));
            let destination = SocketAddr::new(ip("192.0.2.2"), packet::UDP_PORT);
            let pseudo_header = PseudoHeader::new(source, destination, length - 28);
            assert_eq!(pseudo_header.check(0, &buffer[28..length]), Some(word(4)));
            assert_eq!(word(6), 0x4000, "the flags say not to fragment");
            ids.push(word(4));
        }
        ids.len() == 6
    });
    ids
}

#[test]
fn the_kernel_gives_packets_the_ids_that_their_icrcs_assume() {
    assert_eq!(ids_on_the_wire(|_| ()), [0, 1, 0, 1, 2, 3]);
}

#[test]
fn packets_go_one_by_one_where_segmentation_is_refused() {
    // The kernel does not cut for a socket that sends no checksums.
    let refuse = |link: &WireLink| {
        system::set_number(link.0.socket(), libc::SOL_SOCKET, libc::SO_NO_CHECK, 1).unwrap();
    };
    assert_eq!(ids_on_the_wire(refuse), [0; 6]);
}

#[test]
fn a_burst_whose_payload_fails_sends_nothing() {
    let (here, there) = Lab::pair(1500);
    let (sender, receiver) = (open(&here), open(&there));
    let link = super::link(&sender, &flow(FAMILIES[0])).unwrap();
    let (memory, mut outlet) = (pattern(4000), link.open(7));
    let mut attempt = |length, given| {
        outlet.transmit(&write(length), Mtu::Bytes1024, length, Pieces(&memory, given))
    };
    assert_eq!(attempt(1024, 1024), Ok(()));
    for (length, given) in [(5000, 5000), (3000, 2048), (2048, 3000)] {
        assert_eq!(attempt(length, given), Err(Fault::Local));
    }
    assert_eq!(attempt(7, 7), Ok(()));
    drop(outlet);
    sender.flush();
    let lengths: Vec<_> = expect(&receiver, 2).iter().map(|it| it.payload.len()).collect();
    assert_eq!((lengths, sender.counters().sent), (vec![1024, 7], 2));
}

#[test]
fn bad_packets_are_counted_and_any_id_is_accepted() {
    let (here, there) = Lab::pair(1500);
    let receiver = open(&there);
    let socket = here.enter(|| UdpSocket::bind("192.0.2.1:50000")).unwrap().unwrap();
    let destination: SocketAddr = "192.0.2.2:4791".parse().unwrap();
    let mut good = packet::emit(&datagram(0x5001), b"hello");
    PseudoHeader::new(socket.local_addr().unwrap(), destination, good.len())
        .seal(0xbeef, &mut good);
    let mut damaged = good.clone();
    damaged[20] ^= 1;
    for bytes in [&[][..], &[1, 2, 3], &[0x1f; 40], &damaged, &good] {
        socket.send_to(bytes, destination).unwrap();
    }
    assert_eq!(expect(&receiver, 1)[0].payload, b"hello");
    let counters = receiver.counters();
    assert_eq!((counters.received, counters.malformed, counters.damaged), (1, 3, 1));
}

#[test]
fn what_the_kernel_refuses_is_counted() {
    let (here, _there) = Lab::pair(1500);
    let sender = open(&here);
    for addresses in FAMILIES {
        assert!(!send(&sender, &flow(addresses), 0x5001, &[0; 4096]));
        transmit(&super::link(&sender, &flow(addresses)).unwrap(), Mtu::Bytes4096, &[3 * 4096]);
    }
    assert_eq!((sender.counters().sent, sender.counters().unsent), (0, 8));
    let mixed = super::link(&sender, &flow(("192.0.2.1", "fd00::2")));
    assert_eq!(mixed.unwrap_err().errno(), Errno::EINVAL);
}

#[test]
fn a_groups_packets_reach_its_one_member_among_other_processes() {
    let (here, there) = Lab::pair(1500);
    let (sender, _bystander, member) = (open(&here), open(&there), open(&there));
    // The steering program sends what it does not know to the bystander.
    member.adopt_block(2);
    for (addresses, group) in FAMILIES.into_iter().zip(["239.1.1.1", "ff0e::101"]) {
        let join = |wire| crate::udp::Wire::join_group(wire, ip(group), Lab::INTERFACE).unwrap();
        let (_own, first, second) = (join(&sender), join(&member), join(&member));
        drop(first);
        assert!(send(&sender, &flow((addresses.0, group)), 0xff_ffff, b"all"));
        assert_eq!(expect(&member, 1)[0].flow.destination, ip(group));
        assert!(drain(&sender, true).is_empty());
        drop(second);
        assert!(!there.run("ip maddress show dev wire0").contains(group));
    }
}

#[test]
fn a_process_without_the_standard_port_is_reached_at_its_own_until_it_ends() {
    let (here, there) = Lab::pair(1500);
    let other = there.enter(|| UdpSocket::bind("0.0.0.0:4791")).unwrap().unwrap();
    let (sender, receiver) = (open(&here), open(&there));
    assert!(!receiver.standing().has_standard_port);
    receiver.adopt_block(5);
    let (gate, header) = (Arc::new(Gate::new(port_of_block(5))), &datagram(0x5001));
    gate.set_own(true);
    let send = |flow: &Flow| {
        let parcel = Parcel { header, flow, payload: b"own", origin: Origin::Local };
        sender.link(flow, &gate).unwrap().send_packet(&parcel);
        sender.knock(flow, port_of_block(5));
    };
    let hears = |address: &str, is_open: bool| {
        let (mut knocked, mut refused) = (false, false);
        eventually(|| {
            sender.receive(true, |news| match news {
                News::Knock(from, _, found) => knocked |= (from, found) == (ip(address), is_open),
                News::Closed(from, port) => refused |= (from, port) == (ip(address), gate.port()),
                _ => {}
            });
            knocked && refused != is_open
        });
    };
    for addresses in FAMILIES {
        send(&flow(addresses));
        let arrived = expect(&receiver, 1)[0].flow;
        assert_eq!(Flow { flow_label: 0, ..arrived }, flow(addresses));
        hears(addresses.1, true);
    }
    drop(other);
    eventually(|| receiver.standing().has_standard_port);
    drop(receiver);
    // A socket that has been closed lives on for a moment if another test has just forked.
    eventually(|| !there.run("ss -Hlntu").contains(&port_of_block(5).to_string()));
    for addresses in FAMILIES {
        send(&flow(addresses));
        hears(addresses.1, false);
    }
}

#[test]
fn the_port_setting_is_checked() {
    assert_eq!(port_from("4792".as_ref()), Ok(4792));
    for setting in ["0", "65536", "roce"] {
        assert_eq!(port_from(setting.as_ref()).unwrap_err().errno(), Errno::EINVAL);
    }
}

#[test]
fn what_a_round_causes_leaves_in_one_datagram_and_before_any_completion_is_seen() {
    let (here, there) = Lab::pair(1500);
    let (sender, flow) = (open(&here), flow(FAMILIES[0]));
    let socket = there.enter(|| UdpSocket::bind("0.0.0.0:4791")).unwrap().unwrap();
    let link = super::link(&sender, &flow).unwrap();
    let statistics = || here.run("cat /proc/thread-self/net/snmp");
    let before = statistics();
    link.0.sender.round(|| {
        for number in 1..=20 {
            let header = Header { destination_qp: number, ..write(0) };
            link.open(number).transmit(&header, Mtu::Bytes1024, 0, Pieces(&pattern(0), 0)).unwrap();
        }
        assert_eq!(sender.counters().sent, 0);
        // Another thread takes a completion.
        std::thread::scope(|scope| drop(scope.spawn(|| sender.flush_urgent())));
        assert_eq!(sender.counters().sent, 20);
    });
    (0..20).for_each(|_| assert!(socket.recv(&mut [0; 100]).unwrap() > 0));
    let datagrams = |table: &str| {
        let row = table.lines().rfind(|line| line.starts_with("Udp: ")).unwrap();
        row.split(' ').nth(4).unwrap().parse::<u32>().unwrap()
    };
    assert_eq!(datagrams(&statistics()) - datagrams(&before), 1);
}

#[test]
fn the_packets_of_a_message_are_merged_up_to_a_damaged_one() {
    let (here, there) = Lab::pair(1500);
    let (receiver, data) = (open(&there), pattern(6 * 256));
    let socket = here.enter(|| UdpSocket::bind("192.0.2.1:50000")).unwrap().unwrap();
    let socket = Descriptor::from(std::os::fd::OwnedFd::from(socket));
    system::set_number(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, 256 + 16).unwrap();
    let ends: [SocketAddr; 2] = ["192.0.2.1:50000", "192.0.2.2:4791"].map(|it| it.parse().unwrap());
    let message = Header { operation: Operation::Send, tag: Tag::None, ..write(0) };
    let mut bytes = Vec::new();
    for (index, part) in (0..).zip(data.0.chunks(256)) {
        let mut packet = packet::emit(&packet::cut(&message, index, 6), part);
        PseudoHeader::new(ends[0], ends[1], packet.len()).seal(index as u16, &mut packet);
        packet[100] ^= u8::from(index == 3);
        bytes.extend(packet);
    }
    rustix::net::sendto(&socket, &bytes, SendFlags::empty(), &ends[1]).unwrap();
    let mut bursts = Vec::new();
    eventually(|| {
        receiver.receive(true, |news| {
            let News::Packets(inbox) = news else { return };
            while Inbox::<Constant>::destination(inbox).is_some() {
                Inbox::<Constant>::merge(inbox);
                let Arrival { header, payload, .. } = Inbox::<Constant>::peek(inbox).unwrap();
                let mut read = vec![0; payload.length() as usize];
                Payload::<Constant>::read(&payload, &mut read).unwrap();
                bursts.push((header.first, header.last, read));
                Inbox::<Constant>::advance(inbox);
            }
        })
    });
    let expected = [(true, false, data.0[..768].to_vec()), (false, true, data.0[1024..].to_vec())];
    assert!(bursts == expected && receiver.counters().damaged == 1);
}
