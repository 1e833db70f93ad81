//! Unreliable datagrams, to one queue pair and to a group.

use std::net::IpAddr;

use ferroce_engine::{DropCause, Target};
use ferroce_sim::{QKEY, Tuning};
use ferroce_types::CompletionStatus::{LocalLength, Success};
use ferroce_types::{Errno, QpType, SendFlags};
use ferroce_wire::MULTICAST_QP;

use crate::pair::{MOMENT, OPEN, Pair, SEND, WAYS, only, pattern, post, statuses};

fn send(pair: &mut Pair, to: IpAddr, qp_number: u32, qkey: u32, length: usize) {
    let (address, source) =
        (pair.client.address_handle(to), pair.client.register(pattern(length), OPEN));
    let target = Target::Datagram { address: &address, qp_number, qkey };
    post(&pair.client, SEND, &[source.whole()], SendFlags::SIGNALED, target).unwrap();
    pair.simulation.run(MOMENT);
    assert_eq!(statuses(&pair.client), [Success]);
}

#[test]
fn a_datagram_comes_behind_its_route_header() {
    for (way, ipv6) in WAYS.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let mut pair = Pair::new(way, QpType::Ud, &Tuning::default());
        let (to, number) = (pair.processes[1].address(ipv6), pair.server.qp.number());
        let receive = pair.expect(40 + 1024);
        // The top bit stands for the sender's own Q_Key.
        send(&mut pair, to, number, 1 << 31, 1024);
        let got = only(&pair.server);
        assert_eq!((got.length, got.source_qp), (40 + 1024, pair.client.qp.number()));
        let bytes = receive.buffer.to_vec();
        assert!(got.has_route_header && bytes[40..] == pattern(1024));
        match pair.processes[0].address(ipv6) {
            IpAddr::V4(source) => assert_eq!(bytes[32..36], source.octets()),
            IpAddr::V6(source) => assert_eq!(bytes[8..24], source.octets()),
        }
    }
}

#[test]
fn a_datagram_that_cannot_be_delivered_is_a_counted_drop() {
    for way in WAYS {
        let mut pair = Pair::new(way, QpType::Ud, &Tuning::default());
        let (to, number) = (pair.processes[1].address(false), pair.server.qp.number());
        send(&mut pair, to, number, QKEY, 8);
        pair.expect(40 + 7);
        send(&mut pair, to, number, QKEY + 1, 7);
        send(&mut pair, to, number + 1, QKEY, 7);
        send(&mut pair, to, number, QKEY, 1025);
        assert_eq!(pair.server.poll(), []);
        let [sender, receiver] = pair.processes.each_ref().map(|process| process.engine.drops());
        let causes = [DropCause::NoReceive, DropCause::WrongQkey, DropCause::UnknownQueuePair];
        assert_eq!(causes.map(|cause| receiver.total(cause)), [1; 3]);
        assert_eq!(sender.total(DropCause::TooLong), 1);
        send(&mut pair, to, number, QKEY, 8);
        assert_eq!(statuses(&pair.server), [LocalLength]);
    }
}

#[test]
fn a_group_reaches_its_members_once_while_they_are_attached() {
    for way in WAYS {
        let mut pair = Pair::new(way, QpType::Ud, &Tuning::default());
        let group = IpAddr::from([239, 1, 2, 3]);
        (0..3).for_each(|_| _ = pair.expect(48));
        send(&mut pair, group, MULTICAST_QP, QKEY, 8);
        (0..2).for_each(|_| pair.server.qp.attach(group.into()).unwrap());
        assert_eq!(pair.server.qp.destroy().unwrap_err().errno(), Errno::EBUSY);
        send(&mut pair, group, MULTICAST_QP, QKEY, 8);
        pair.server.qp.detach(group.into()).unwrap();
        send(&mut pair, group, MULTICAST_QP, QKEY, 8);
        assert_eq!(statuses(&pair.server), [Success]);
    }
}
