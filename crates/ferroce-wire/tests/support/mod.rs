//! Reads the captures, and makes repeatable noise.
#![allow(dead_code, reason = "each test program uses a part")]

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;

use ferroce_explain::file;
use ferroce_explain::frame::{self, Address, Content, Datagram};
use ferroce_wire::packet;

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

/// The packets of a capture.
pub fn capture(name: &str) -> Vec<Captured> {
    let (file, mut packets) = (File::open(directory().join(format!("{name}.pcap"))), Vec::new());
    let take = |frame: &file::Frame<'_>| {
        let Content::Datagram(Datagram {
            source: Address::Ip(source),
            destination: Address::Ip(destination),
            udp: Some(udp),
            captured,
            ..
        }) = frame::dissect(frame, packet::UDP_PORT)
        else {
            panic!("{name} holds more than RoCEv2")
        };
        packets.push(Captured {
            ip_header: udp.ip_header.to_vec(),
            source: SocketAddr::new(source, udp.header.source_port()),
            destination: SocketAddr::new(destination, udp.header.destination_port()),
            id: udp.id.unwrap_or(0),
            bytes: captured.to_vec(),
        });
        true
    };
    file::read(file.unwrap(), take).unwrap();
    packets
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
