//! A peer that writes what it likes into the shared memory: the body of a fuzz target.

use std::sync::atomic::Ordering;

use ferroce_engine::Inbox;
use ferroce_transport::{Outlet, Payload};
use ferroce_types::Mtu;
use ferroce_wire::Header;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::inbound::RingInbox;
use super::ring::{LINE, RING_BYTES};
use super::{Credentials, Greeting, Manner, Peer};
use crate::Region;

const CONTROL_WORDS: usize = 128;
const REGION_BYTES: u32 = 16 << 10;

/// Reads `bytes` as a starting place, changes to the control words, and then the ring's contents.
/// Returns how many packets the receiver took.
pub fn ring(bytes: &[u8]) -> usize {
    let Some((&[place, changes], rest)) = bytes.split_first_chunk() else { return 0 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (caller, callee) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap();
    let caller = caller.into();
    let credentials = Credentials::of(&caller).unwrap();
    let writer = Peer::greet(caller, credentials, 0x5eed).unwrap();
    let Ok(Greeting::Link(reader)) = Peer::welcome(callee.into()) else { panic!("no link") };

    let put =
        |offset, word| writer.first_rings().shared.word(offset).store(word, Ordering::Release);
    let mut words = rest.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    for word in words.by_ref().take(usize::from(changes % 4)) {
        put(word as usize % CONTROL_WORDS * 8, word >> 8);
    }
    // Near the end, so that records meet it.
    let start = (RING_BYTES - LINE * usize::from(place)) as u64;
    reader.first_rings().consume_to(start);
    for (position, word) in (start..).step_by(8).zip(words) {
        let is_stamp = position.is_multiple_of(LINE as u64) && word % 4 != 3;
        let word = if is_stamp { writer.first_rings().salt ^ position } else { word };
        put(writer.first_rings().outgoing_offset(position), word);
    }

    let (region, mut bounced, mut taken) =
        (Region::owned(REGION_BYTES as usize).unwrap(), Vec::new(), 0);
    let mut inbox = RingInbox::new(&reader, &reader.lanes[0], true, Manner::Thorough, &mut bounced);
    while let Some(arrival) = inbox.peek() {
        let length = arrival.payload.length().min(REGION_BYTES);
        _ = arrival.payload.copy_to(0, length, &region, (REGION_BYTES - length).into());
        _ = arrival.payload.copy_to(length / 2, length, &region, 0);
        _ = arrival.payload.read(&mut vec![0; length as usize]);
        inbox.advance();
        taken += 1;
    }
    // The sending side trusts the control words no more than that.
    let mut outlet = reader.open(&reader.lanes[0], 1);
    for _ in 0..changes / 8 {
        if let Some(length) = outlet.room(REGION_BYTES) {
            let payload = vec![0; length as usize];
            outlet
                .transmit(&Header::default(), Mtu::default(), length, payload.as_slice())
                .unwrap();
        }
    }
    taken
}

#[cfg(test)]
mod tests {
    #[test]
    fn seeded_contents_are_refused_or_harmless() {
        let mut taken = 0;
        for seed in 1..=2000_u64 {
            let mut state = seed;
            let words = (0..100).map(|_| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                // Short lengths and few kinds, or hardly any record would get far.
                (state ^ state >> 29) & !0x4_ffff_fff0
            });
            let start = [seed as u8 % 16, (seed >> 2) as u8];
            let bytes: Vec<u8> =
                start.into_iter().chain(words.flat_map(u64::to_le_bytes)).collect();
            taken += super::ring(&bytes);
            crate::netlink::fuzz(&bytes);
        }
        assert!(taken > 20, "only {taken} packets were taken");
    }
}
