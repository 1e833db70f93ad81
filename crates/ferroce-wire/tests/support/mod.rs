//! Reads the captures, and makes repeatable noise.
#![allow(dead_code, reason = "each test program uses a part")]

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

/// One captured RoCEv2 packet.
#[derive(Clone, Debug)]
pub struct Captured {
    /// Its IP header.
    pub ip_header: Vec<u8>,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// Its IPv4 ID, or 0.
    pub id: u16,
    /// The UDP payload: from the base transport header to the ICRC.
    pub bytes: Vec<u8>,
}

fn directory() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/captures")
}

/// The names of all captures, without `.pcap`.
pub fn capture_names() -> Vec<String> {
    let files = fs::read_dir(directory()).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> =
        files.filter_map(|file| Some(file.to_str()?.strip_suffix(".pcap")?.to_owned())).collect();
    names.sort();
    names
}

/// The packets of a classic little-endian pcap file of Ethernet frames.
pub fn capture(name: &str) -> Vec<Captured> {
    let file = fs::read(directory().join(format!("{name}.pcap"))).unwrap();
    assert_eq!(file[..4], 0xa1b2_c3d4_u32.to_le_bytes(), "{name} is not a classic pcap file");
    let mut rest = &file[24..];
    let mut packets = Vec::new();
    while !rest.is_empty() {
        let length = u32::from_le_bytes(array(&rest[8..])) as usize;
        packets.push(dissect(&rest[16..][..length]));
        rest = &rest[16 + length..];
    }
    packets
}

fn dissect(frame: &[u8]) -> Captured {
    let word = |bytes: &[u8]| u16::from_be_bytes(array(bytes));
    let ip = &frame[14..];
    let (header_length, id, source, destination): (_, _, IpAddr, IpAddr) = match ip[0] >> 4 {
        4 => (20, word(&ip[4..]), array::<4>(&ip[12..]).into(), array::<4>(&ip[16..]).into()),
        _ => (40, 0, array::<16>(&ip[8..]).into(), array::<16>(&ip[24..]).into()),
    };
    let (ip_header, udp) = ip.split_at(header_length);
    Captured {
        ip_header: ip_header.to_vec(),
        source: SocketAddr::new(source, word(udp)),
        destination: SocketAddr::new(destination, word(&udp[2..])),
        id,
        bytes: udp[8..usize::from(word(&udp[4..]))].to_vec(),
    }
}

fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().unwrap()
}

/// A seeded generator (xorshift).
pub struct Noise(pub u64);

impl Noise {
    pub fn word(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.word() >> 11) as usize % limit
    }

    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        (0..length).map(|_| (self.word() >> 24) as u8).collect()
    }
}
