//! The classic BPF program that picks a socket of the shared port for each packet.
//!
//! It sees the UDP payload, and returns the socket's place in the kernel's list. A packet that is
//! too short goes to place 0, and a place that does not exist to a socket picked by hash.

use libc::{
    BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_H, BPF_JA, BPF_JEQ, BPF_JMP, BPF_LD, BPF_MOD, BPF_RET,
    BPF_RSH, BPF_W, sock_filter,
};

/// Keeps the program within the memory that any kernel allows a socket.
const MAX_BLOCKS: usize = 512;
/// Offsets in a packet: its destination, and three fields of a connection manager's MAD.
const DESTINATION_QP: u32 = 4;
const ATTRIBUTE: u32 = 36;
const SIDR_REQUEST_ID: u32 = 44;
const REMOTE_COMMUNICATION_ID: u32 = 48;
/// Attributes of the connection manager.
const REQ: u32 = 0x10;
const SIDR_REQ: u32 = 0x17;
const SIDR_REP: u32 = 0x18;

/// A datagram that goes to the socket at a given place, so that its sender can find its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub place: u32,
    /// Tells the sender's present round from all others.
    pub token: u64,
}

impl Probe {
    /// No RoCE packet starts so.
    const MAGIC: [u8; 4] = *b"\xffFRC";

    pub fn emit(self) -> Vec<u8> {
        [&Self::MAGIC[..], &self.place.to_be_bytes(), &self.token.to_be_bytes()].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (place, token) = bytes.strip_prefix(&Self::MAGIC)?.split_first_chunk()?;
        let token = u64::from_be_bytes(token.try_into().ok()?);
        Some(Self { place: u32::from_be_bytes(*place), token })
    }
}

/// The program for `members` sockets, given blocks and their places. Other blocks go to place 0.
pub fn build(members: u32, places: impl Iterator<Item = (u32, u32)>) -> Vec<sock_filter> {
    let step = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset);
    // Skips `jt` instructions if the value is `k`, and `jf` otherwise.
    let branch = |k, jt, jf| sock_filter { jt, jf, ..step(BPF_JMP | BPF_JEQ, k) };
    let skip = |count| step(BPF_JMP | BPF_JA, count);
    let return_value = step(BPF_RET | BPF_A, 0);

    let mut program = vec![
        load(0),
        branch(u32::from_be_bytes(Probe::MAGIC), 0, 2),
        load(4),
        return_value,
        // The block of an ordinary packet is the top of its queue pair number.
        load(DESTINATION_QP),
        step(BPF_ALU | BPF_AND, 0xff_ffff),
        branch(ferroce_wire::MANAGEMENT_QP, 2, 0),
        step(BPF_ALU | BPF_RSH, 12),
        skip(11),
        // A request has no block. Chance picks, so that a retry gets past a stopped process.
        step(BPF_LD | BPF_H | BPF_ABS, ATTRIBUTE),
        branch(REQ, 1, 0),
        branch(SIDR_REQ, 0, 3),
        load((libc::SKF_AD_OFF + libc::SKF_AD_RANDOM) as u32),
        step(BPF_ALU | BPF_MOD, members.max(1)),
        return_value,
        // The block of any other MAD is the top of the ID that its receiver chose.
        branch(SIDR_REP, 0, 2),
        load(SIDR_REQUEST_ID),
        skip(1),
        load(REMOTE_COMMUNICATION_ID),
        step(BPF_ALU | BPF_RSH, 20),
    ];
    for (block, place) in places.filter(|&(_, place)| place != 0).take(MAX_BLOCKS) {
        program.extend([branch(block, 0, 1), step(BPF_RET, place)]);
    }
    program.push(step(BPF_RET, 0));
    program
}
