//! Several processes on one port. Each `Wire` stands for one.

use std::sync::Arc;

use super::{FAMILIES, drain, flow, open, send};
use crate::directory;
use crate::testing::{Lab, eventually};
use crate::udp::Wire;

struct Member {
    wire: Arc<Wire>,
    block: u32,
}

fn join(lab: &Lab, block: u32) -> Member {
    let wire = open(lab);
    wire.adopt_block(block as u16);
    Member { wire, block }
}

/// Sends one packet, and returns the block of the member that got it.
fn taker(sender: &Wire, members: &[Member], family: usize, qp: u32, payload: &[u8]) -> Option<u32> {
    assert!(send(sender, &flow(FAMILIES[family]), qp, payload));
    // A socket that has been closed lives on for a moment if another test has just forked.
    (0..100).find_map(|_| {
        let takers = members.iter().filter(|member| !drain(&member.wire, true).is_empty());
        takers.map(|member| member.block).max().or_else(|| {
            std::thread::sleep(std::time::Duration::from_millis(5));
            None
        })
    })
}

/// Whether each member gets its own packets. One that does not is told, as the engine would.
fn is_steered(sender: &Wire, members: &[Member]) -> bool {
    let cases = members.iter().flat_map(|member| [(member, 0), (member, 1)]);
    let missed = cases.filter(|&(member, family)| {
        taker(sender, members, family, member.block << 12 | 5, b"") != Some(member.block)
    });
    missed.inspect(|(member, _)| member.wire.handle_misdelivery()).count() == 0
}

#[test]
fn packets_reach_their_owners_as_processes_come_and_go() {
    let (here, there) = Lab::pair(1500);
    let sender = open(&here);
    let mut members: Vec<_> = [0x001, 0x7f0, 0xffe, 0x009, 0x123].map(|it| join(&there, it)).into();
    eventually(|| is_steered(&sender, &members));
    for (leaving, arriving) in [(1, 0x200), (0, 0x300), (2, 0x400)] {
        members.remove(leaving);
        eventually(|| is_steered(&sender, &members));
        members.remove(0);
        members.extend([join(&there, arriving), join(&there, arriving + 1)]);
        eventually(|| is_steered(&sender, &members));
    }
    assert!(members.iter().all(|member| member.wire.counters().malformed == 0));
}

#[test]
fn a_newcomer_needs_no_help_from_a_stopped_process() {
    let (here, there) = Lab::pair(1500);
    let (sender, _stopped) = (open(&here), join(&there, 1));
    let newcomer = [join(&there, 2)];
    eventually(|| {
        drain(&newcomer[0].wire, true);
        directory::claimed_names(&there, "steer/4791/").unwrap().len() == 4
    });
    assert!(is_steered(&sender, &newcomer));
}

#[test]
fn replies_reach_the_owner_of_their_id_and_requests_their_listener() {
    let (here, there) = Lab::pair(1500);
    let (sender, members) = (open(&here), [0x11, 0x22, 0x33].map(|block| join(&there, block)));
    eventually(|| is_steered(&sender, &members));
    let send_mad = |attribute: u8, offset: usize, block: u32| {
        let mut mad = [0; 256];
        mad[17] = attribute;
        mad[offset..][..4].copy_from_slice(&(block << 20 | 0xabcde).to_be_bytes());
        taker(&sender, &members, 0, 1, &mad)
    };
    for &Member { block, .. } in &members {
        assert_eq!(send_mad(0x13, 28, block), Some(block), "a REP");
        assert_eq!(send_mad(0x18, 24, block), Some(block), "a SIDR_REP");
    }
    for Member { wire, block } in &members {
        let _port = wire.adopt_service(7000 + *block as u16);
        for attribute in [0x10, 0x17] {
            let mut mad = [0; 256];
            mad[17] = attribute;
            mad[38..40].copy_from_slice(&(7000 + *block as u16).to_be_bytes());
            assert_eq!(taker(&sender, &members, 0, 1, &mad), Some(*block), "a request");
        }
    }
}

#[test]
fn a_lone_process_sends_no_beacon() {
    let lab = Lab::new();
    let member = join(&lab, 1);
    member.wire.handle_misdelivery();
    assert!(!member.wire.receive(true, |_| ()));
}
