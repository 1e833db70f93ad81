//! Reads, makes and explains captures.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use etherparse::PacketBuilder;
use ferroce_explain::Summary;
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::{Header, packet};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};

pub const ETHERNET: u32 = 1;
pub const MILLISECOND: Duration = Duration::from_millis(1);

/// When a frame was seen, and its bytes.
pub type Frame = (Duration, Vec<u8>);

pub fn path(name: &str) -> PathBuf {
    format!("{}/../ferroce-wire/tests/captures/{name}.pcap", env!("CARGO_MANIFEST_DIR")).into()
}

pub fn read(name: &str) -> Vec<u8> {
    std::fs::read(path(name)).unwrap()
}

pub fn frames(name: &str) -> Vec<Frame> {
    let mut frames = Vec::new();
    let take = |frame: &ferroce_explain::file::Frame<'_>| {
        frames.push((frame.time, frame.bytes.to_vec()));
        true
    };
    ferroce_explain::file::read(&read(name)[..], take).unwrap();
    frames
}

/// A big-endian pcap file, whose frames are cut after `snap` bytes.
pub fn assemble(link: u32, frames: &[Frame], snap: usize) -> Vec<u8> {
    let (datalink, endianness) = (link.into(), pcap_file::Endianness::Big);
    let header = PcapHeader { datalink, endianness, snaplen: 1 << 18, ..PcapHeader::default() };
    let mut writer = PcapWriter::with_header(Vec::new(), header).unwrap();
    for (time, bytes) in frames {
        let packet = PcapPacket::new(*time, bytes.len() as u32, &bytes[..snap.min(bytes.len())]);
        writer.write_packet(&packet.unwrap()).unwrap();
    }
    writer.into_inner()
}

pub fn explain(capture: &[u8]) -> (String, Summary) {
    let mut text = Vec::new();
    let summary = ferroce_explain::explain(capture, 4791, &mut text).unwrap();
    (String::from_utf8(text).unwrap(), summary)
}

/// The story of whole Ethernet frames.
pub fn story(frames: &[Frame]) -> String {
    explain(&assemble(ETHERNET, frames, usize::MAX)).0
}

pub fn verdicts(text: &str) -> Vec<&str> {
    text.lines().filter_map(|line| line.strip_prefix("verdict: ")).collect()
}

/// Requires one verdict, which starts so.
#[track_caller]
pub fn assert_verdict(text: &str, start: &str) {
    assert!(matches!(verdicts(text)[..], [it] if it.starts_with(start)), "not {start}:\n{text}");
}

/// What a program makes of `input`.
pub fn pipe(line: &str, input: &[u8]) -> Vec<u8> {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input).unwrap());
        child.wait_with_output().unwrap()
    });
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The frame in which a UDP socket of host `from`, 1 or 2, sends a batch of packets to the other.
pub fn batch(from: u8, packets: &[(Header, &[u8])]) -> Vec<u8> {
    let [source, destination] = [from, 3 - from].map(|host| [198, 18, 0, host]);
    let mut payload = Vec::new();
    for (id, (header, data)) in (0..).zip(packets) {
        let mut bytes = packet::emit(header, data);
        let (source, destination) = ((source, 49152).into(), (destination, 4791).into());
        PseudoHeader::new(source, destination, bytes.len()).seal(id, &mut bytes);
        payload.extend(bytes);
    }
    let builder = PacketBuilder::ethernet2([from; 6], [3 - from; 6]);
    let mut frame = Vec::new();
    builder.ipv4(source, destination, 64).udp(49152, 4791).write(&mut frame, &payload).unwrap();
    frame
}

/// These frames, a millisecond apart.
pub fn paced(frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<Frame> {
    (0..).map(|index| index * MILLISECOND).zip(frames).collect()
}
