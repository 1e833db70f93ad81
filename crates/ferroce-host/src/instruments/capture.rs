//! Appends packets to a pcapng file that any number of processes share.
//!
//! The file has one section and one interface, of raw IP with times in nanoseconds. Each burst is
//! one appending write, so that blocks never mix.

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use ferroce_engine::{Flow, Recorder};
use ferroce_types::{Error, Mtu, Result, ensure};
use ferroce_wire::icrc::Envelope;
use ferroce_wire::{Header, grh, packet};
use rustix::fs::{FileType, FlockOperation, Mode, OFlags};

use crate::descriptor::Descriptor;

/// The section's header and the interface's description, as little-endian words.
const PREAMBLE: [[u32; 8]; 2] = [
    // Type, length, byte-order mark, version 1.0, unknown size, no options, length.
    [0x0a0d_0d0a, 32, 0x1a2b_3c4d, 1, u32::MAX, u32::MAX, 0, 32],
    // Type, length, raw IP, no snapshot length, a resolution of 10^-9, no more options, length.
    [1, 32, 101, 0, 0x0001_0009, 9, 0, 32],
];
const ENHANCED_PACKET: u32 = 6;
const IPV4_HEADER_LENGTH: usize = 20;
const UDP_HEADER_LENGTH: usize = 8;

/// An open capture file.
pub struct Capture {
    file: Descriptor,
    identity: u64,
    failed: AtomicBool,
}

impl Capture {
    /// Opens a capture to add to it, and makes it if it is missing or empty.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, OFlags::empty())
    }

    /// Starts an empty capture, in place of whatever the file held.
    pub fn create(path: &Path) -> Result<Self> {
        Self::open_with(path, OFlags::TRUNC)
    }

    fn open_with(path: &Path, more: OFlags) -> Result<Self> {
        let system = |error| Error::system(format_args!("capturing to {}", path.display()), error);
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | more;
        let open = || rustix::fs::open(path, flags | OFlags::NONBLOCK, Mode::from(0o666));
        let file = Descriptor::open(open).map_err(system)?;
        let status = rustix::fs::fstat(&file).map_err(system)?;
        let is_plain = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
        ensure!(is_plain, EINVAL, "cannot capture to {}: it is not a plain file", path.display());

        let preamble: Vec<_> = PREAMBLE.iter().flatten().flat_map(|it| it.to_le_bytes()).collect();
        let mut found = vec![0; preamble.len()];
        let is_empty = |found: &mut [u8]| rustix::io::pread(&file, found, 0).map(|size| size == 0);
        if is_empty(&mut found).map_err(system)? {
            // Without locks the preamble may be written twice, which makes a second section.
            let _ = rustix::fs::flock(&file, FlockOperation::LockExclusive);
            if is_empty(&mut found).map_err(system)? {
                append(&file, &preamble).map_err(system)?;
                found.clone_from(&preamble);
            }
            let _ = rustix::fs::flock(&file, FlockOperation::Unlock);
        }
        let name = path.display();
        ensure!(
            found == preamble,
            EINVAL,
            "cannot add to {name}: it is not a capture of ferroce's"
        );
        let identity = rustc_hash::FxBuildHasher.hash_one((status.st_dev, status.st_ino)) | 1;
        Ok(Self { file, identity, failed: false.into() })
    }

    /// The same in every process that writes this file, and never 0.
    pub(super) fn identity(&self) -> u64 {
        self.identity
    }
}

impl Recorder for Capture {
    fn record(&self, flow: &Flow, burst: &Header, mtu: Option<Mtu>, payload: &[u8]) {
        if self.failed.load(Ordering::Relaxed) {
            return;
        }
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
        if let Err(error) = append(&self.file, &blocks) {
            self.failed.store(true, Ordering::Relaxed);
            tracing::error!("the capture ends here: {error}");
        }
    }
}

fn append(file: impl AsFd, bytes: &[u8]) -> rustix::io::Result<()> {
    let whole = rustix::io::write(file, bytes)? == bytes.len();
    whole.then_some(()).ok_or(rustix::io::Errno::NOSPC)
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
    Envelope::new(SocketAddr::new(source, from), SocketAddr::new(destination, to), packet.len())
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
