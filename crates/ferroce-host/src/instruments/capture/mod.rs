//! Records packets in a pcapng file that any number of processes share.

mod file;

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use ferroce_engine::{Flow, Recorder};
use ferroce_types::{Mtu, Result};
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::{Header, grh, packet};
use rustix::fs::OFlags;

use self::file::SharedFile;
use crate::lock;

const ENHANCED_PACKET: u32 = 6;
const IPV4_HEADER_LENGTH: usize = 20;
const UDP_HEADER_LENGTH: usize = 8;

/// An open capture file.
pub struct Capture {
    /// `None` once a write has failed.
    file: Mutex<Option<SharedFile>>,
    path: PathBuf,
    identity: u64,
}

impl Capture {
    /// Opens a capture to add to it, and makes it if it is missing or empty. Cuts off a block
    /// that a killed writer left unfinished, and fails if any writer could not record.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, OFlags::empty())
    }

    /// Starts an empty capture, in place of whatever the file held.
    pub fn create(path: &Path) -> Result<Self> {
        Self::open_with(path, OFlags::TRUNC)
    }

    fn open_with(path: &Path, more: OFlags) -> Result<Self> {
        let file = SharedFile::open(path, more)?;
        let identity = rustc_hash::FxBuildHasher.hash_one(file.identity) | 1;
        Ok(Self { file: Mutex::new(Some(file)), path: path.into(), identity })
    }

    /// The same in every process that writes this file, and never 0.
    pub(super) fn identity(&self) -> u64 {
        self.identity
    }
}

impl Recorder for Capture {
    fn record(&self, flow: &Flow, burst: &Header, mtu: Option<Mtu>, payload: &[u8]) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let mtu = mtu.unwrap_or(Mtu::Bytes4096);
        let count = mtu.packets(payload.len() as u32);
        let (mut parts, mut blocks) = (payload.chunks(mtu.bytes() as usize), Vec::new());
        for index in 0..count {
            let frame = frame(flow, &packet::cut(burst, index, count), parts.next().unwrap_or(&[]));
            // A packet's size is a multiple of four, so it needs no padding.
            let (size, length) = (frame.len() as u32, frame.len() as u32 + 32);
            let words = [ENHANCED_PACKET, length, 0, (time >> 32) as u32, time as u32, size, size];
            blocks.extend_from_slice(words.map(u32::to_le_bytes).as_flattened());
            blocks.extend_from_slice(&frame);
            blocks.extend_from_slice(&length.to_le_bytes());
        }
        let mut shared = lock(&self.file);
        if let Some(Err(cause)) = shared.as_mut().map(|file| file.append(&blocks)) {
            let _ = shared.take().map(|file| file.mark_incomplete(cause));
            let (id, name) = (std::process::id(), self.path.display());
            let line = format!("ferroce[{id}] capture: {name} ends here: {cause}\n");
            let _ = rustix::io::write(std::io::stderr(), line.as_bytes());
        }
    }
}

/// The IP packet that carries one RoCEv2 packet.
fn frame(flow: &Flow, header: &Header, payload: &[u8]) -> Vec<u8> {
    let Flow { traffic_class, flow_label, hop_limit, .. } = *flow;
    let (source, destination) = (flow.source.to_canonical(), flow.destination.to_canonical());
    let size = payload.len();
    let ip =
        grh::route_header(source, destination, traffic_class, flow_label, hop_limit, header, size);
    let is_ipv4 = source.is_ipv4() && destination.is_ipv4();

    let (from, to) = (grh::source_port(flow_label), packet::UDP_PORT);
    let mut packet = packet::emit(header, payload);
    PseudoHeader::new(
        SocketAddr::new(source, from),
        SocketAddr::new(destination, to),
        packet.len(),
    )
    .seal(0, &mut packet);
    let length = (UDP_HEADER_LENGTH + packet.len()) as u16;
    // Only IPv6 needs a checksum. It covers the addresses, the length and the protocol too.
    let fields = [from, to, length, length, libc::IPPROTO_UDP as u16].map(u16::to_be_bytes);
    let sum = if is_ipv4 { 0 } else { checksum(&[&ip[8..], fields.as_flattened(), &packet]) };
    let udp = [from, to, length, sum].map(u16::to_be_bytes);
    let ip = &ip[if is_ipv4 { grh::LENGTH - IPV4_HEADER_LENGTH } else { 0 }..];
    [ip, udp.as_flattened(), &packet].concat()
}

/// UDP's checksum over parts of even length, which is never 0.
fn checksum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.as_chunks().0);
    let sum: u64 = words.map(|word| u64::from(u16::from_be_bytes(*word))).sum();
    !((sum % 0xffff) as u16)
}
