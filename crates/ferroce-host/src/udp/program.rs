//! The classic BPF program that picks a socket of the shared port for each packet.
//!
//! It sees the UDP payload, and returns the socket's place in the kernel's list. A packet that is
//! too short goes to place 0, and a place that does not exist to a socket picked by hash.

use ferroce_engine::{SERVICE_PORTS, port_of_block, port_of_service};
use libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_H, BPF_JA, BPF_JEQ, BPF_JMP, BPF_LD, BPF_MOD,
    BPF_RET, BPF_RSH, BPF_W, sock_filter,
};

/// Keeps the program within the memory that any kernel allows a socket.
const MAX_ENTRIES: usize = 512;
/// Offsets in a packet: its destination, and four fields of a connection manager's MAD.
const DESTINATION_QP: u32 = 4;
const ATTRIBUTE: u32 = 36;
const SIDR_REQUEST_ID: u32 = 44;
const REMOTE_COMMUNICATION_ID: u32 = 48;
const SERVICE_PORT: u32 = 58;
/// Attributes of the connection manager.
const REQ: u32 = 0x10;
const SIDR_REQ: u32 = 0x17;
const SIDR_REP: u32 = 0x18;

/// A datagram that goes to the socket at a given place, so that its sender can find its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Beacon {
    pub place: u32,
    /// Tells the sender's present round from all others.
    pub token: u64,
}

impl Beacon {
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

/// The program that works out which own port a packet could have gone to, and looks that up among
/// these ports and their places. All else goes to place 0.
pub fn build(places: impl Iterator<Item = (u32, u32)>) -> Vec<sock_filter> {
    let step = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset);
    // Skips `jt` instructions if the value is `k`, and `jf` otherwise.
    let branch = |k, jt, jf| sock_filter { jt, jf, ..step(BPF_JMP | BPF_JEQ, k) };
    let skip = |count| step(BPF_JMP | BPF_JA, count);
    let return_value = step(BPF_RET | BPF_A, 0);

    let mut program = vec![
        load(0),
        branch(u32::from_be_bytes(Beacon::MAGIC), 0, 2),
        load(4),
        return_value,
        // The block of an ordinary packet is the top of its queue pair number.
        load(DESTINATION_QP),
        step(BPF_ALU | BPF_AND, 0xff_ffff),
        branch(ferroce_wire::MANAGEMENT_QP, 2, 0),
        step(BPF_ALU | BPF_RSH, 12),
        skip(12),
        // A request is for a listener.
        step(BPF_LD | BPF_H | BPF_ABS, ATTRIBUTE),
        branch(REQ, 1, 0),
        branch(SIDR_REQ, 0, 4),
        step(BPF_LD | BPF_H | BPF_ABS, SERVICE_PORT),
        step(BPF_ALU | BPF_MOD, SERVICE_PORTS.into()),
        step(BPF_ALU | BPF_ADD, port_of_service(0).into()),
        skip(6),
        // The block of any other MAD is the top of the ID that its receiver chose.
        branch(SIDR_REP, 0, 2),
        load(SIDR_REQUEST_ID),
        skip(1),
        load(REMOTE_COMMUNICATION_ID),
        step(BPF_ALU | BPF_RSH, 20),
        step(BPF_ALU | BPF_ADD, port_of_block(0).into()),
    ];
    for (port, place) in places.filter(|&(_, place)| place != 0).take(MAX_ENTRIES) {
        program.extend([branch(port, 0, 1), step(BPF_RET, place)]);
    }
    program.push(step(BPF_RET, 0));
    program
}
