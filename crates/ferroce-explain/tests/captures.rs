//! Linux's own captures, in every format, whole and damaged.

use std::path::PathBuf;
use std::process::Command;

use ferroce_explain::{FileError, Summary};

/// Each capture, with the start of each of its verdicts.
const VERDICTS: &[(&str, &[&str])] = &[
    ("atomics", &["ok: 3 messages of 24 bytes in all, then the client disconnected"]),
    ("immediate", &["ok: 5 messages of 18028 bytes in all, then the client disconnected"]),
    ("iser-login", &["slow: the server took 2.0 s to accept"]),
    ("mra-slow-accept", &["slow: the server took 11.9 s to accept"]),
    ("multi-packet-send", &["ok: 2 messages of 20002 bytes in all, then the server disconnected"]),
    (
        "multi-packet-write-read",
        &["ok: 6 messages of 20066 bytes in all, then the client disconnected"],
    ),
    ("multicast-mckey", &["ok: 3 multicast datagrams of 300 bytes in all"]),
    (
        "nak-remote-access",
        &["failed: the WRITE with PSN 2176696, 16 bytes at 0x555555559120, rkey 0x147d was \
             refused (remote access error)"],
    ),
    ("private-data", &["ok: 0 messages of 0 bytes in all, then the client disconnected"]),
    ("rej-consumer", &["rejected: the server refused, private data \"go away\""]),
    ("rej-no-listener", &["rejected: nobody listens on TCP port 7999"]),
    ("req-retransmit", &["no answer: 16 requests for TCP port 7174 in 72.0 s"]),
    ("rnr-nak", &["slow: no receive was posted for 2.0 s"]),
    (
        "rnr-retry-exceeded",
        &["failed: no receive was posted for 1.4 s (3 RNR NAKs), and the sender gave up"],
    ),
    ("rping-ipv4", &["ok: 12 messages of 384 bytes in all, then the client disconnected"]),
    ("rping-ipv6", &["ok: 12 messages of 384 bytes in all, then the client disconnected"]),
    ("rstream", &["ok: 12 messages of 664 bytes in all, then the client disconnected"]),
    ("sidr-no-listener", &["rejected: nobody listens on UDP port 7174"]),
    (
        "sidr-udaddy",
        &[
            "found: UDP port 7174 is QP 0x1c, Q_Key 0x1234567",
            "ok: 4 datagrams of 400 bytes in all",
        ],
    ),
    (
        "uc-pingpong",
        &[
            "ok: 2 unreliable messages of 5000 bytes in all",
            "ok: 2 unreliable messages of 5000 bytes in all",
        ],
    ),
];

fn path(name: &str) -> PathBuf {
    format!("{}/../ferroce-wire/tests/captures/{name}.pcap", env!("CARGO_MANIFEST_DIR")).into()
}

fn explain(capture: &[u8]) -> (String, Summary) {
    let mut text = Vec::new();
    let summary = ferroce_explain::explain(capture, 4791, &mut text).unwrap();
    (String::from_utf8(text).unwrap(), summary)
}

fn verdicts(text: &str) -> Vec<&str> {
    text.lines().filter_map(|line| line.strip_prefix("verdict: ")).collect()
}

/// Has Wireshark's converter rewrite a capture.
fn convert(name: &str, options: &[&str]) -> Vec<u8> {
    let output = Command::new("editcap").args(options).arg(path(name)).arg("-").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

/// The time and the bytes of each frame of a little-endian pcap file.
fn frames(capture: &[u8]) -> Vec<(&[u8], &[u8])> {
    let (mut rest, mut frames) = (&capture[24..], Vec::new());
    while let Some(header) = rest.split_off(..16) {
        let length = u32::from_le_bytes(header[8..12].try_into().unwrap());
        frames.push((&header[..8], rest.split_off(..length as usize).unwrap()));
    }
    frames
}

/// A big-endian pcap file.
fn assemble<'a>(link: u32, frames: impl Iterator<Item = (&'a [u8], Vec<u8>)>) -> Vec<u8> {
    let mut file = [0xa1b2_c3d4, 0x0002_0004, 0, 0, 65535, link].map(u32::to_be_bytes).concat();
    for (time, frame) in frames {
        file.extend(time.chunks(4).flat_map(|word| word.iter().rev()));
        file.extend([(frame.len() as u32).to_be_bytes(); 2].concat());
        file.extend(frame);
    }
    file
}

#[test]
fn each_capture_has_its_verdict_as_pcap_and_as_pcapng() {
    let files = std::fs::read_dir(path("any").parent().unwrap()).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    assert_eq!(names.filter(|name| name.ends_with(".pcap")).count(), VERDICTS.len());
    for (name, expected) in VERDICTS {
        let (text, summary) = explain(&std::fs::read(path(name)).unwrap());
        assert!(summary.error.is_none() && summary.packets == summary.frames, "{summary:?}");
        let found = verdicts(&text);
        assert_eq!(found.len(), expected.len(), "{name}:\n{text}");
        assert!(found.iter().zip(*expected).all(|(it, start)| it.starts_with(start)), "{text}");
        assert_eq!(explain(&convert(name, &["-F", "pcapng"])).0, text);
    }
}

#[test]
fn every_link_type_and_clock_tells_the_same_story() {
    for name in ["rping-ipv4", "rping-ipv6"] {
        let capture = std::fs::read(path(name)).unwrap();
        let expected = explain(&capture).0;
        let tags = [[0; 12].as_slice(), &[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2]].concat();
        // The link type, and what comes before and after the Ethernet type.
        for (link, before, after) in [(1, tags, 0), (113, vec![0; 14], 0), (276, vec![], 18)] {
            let wrap =
                |frame: &[u8]| [&before, &frame[12..14], &vec![0; after], &frame[14..]].concat();
            let frames = frames(&capture).into_iter().map(|(time, frame)| (time, wrap(frame)));
            assert_eq!(explain(&assemble(link, frames)).0, expected, "link type {link}");
        }
        assert_eq!(explain(&convert(name, &["-C", "14", "-T", "rawip"])).0, expected);
        assert_eq!(explain(&convert(name, &["-F", "nsecpcap"])).0, expected);
        assert_eq!(explain(&convert(name, &["-T", "fddi"])).1.unknown_link, Some(10));
    }
}

/// One round of `rping` within a host, as the first release of `--capture` wrote it.
#[test]
fn our_own_first_captures_stay_readable() {
    let (text, summary) = explain(include_bytes!("version-1.pcapng"));
    assert!(summary.error.is_none() && summary.packets == summary.frames, "{summary:?}");
    let verdict = "ok: 6 messages of 192 bytes in all, then the client disconnected";
    assert_eq!(verdicts(&text), [verdict]);
}

#[test]
fn payloads_need_not_be_captured() {
    let whole = explain(&std::fs::read(path("immediate")).unwrap()).0;
    assert_eq!(explain(&convert("immediate", &["-s", "400"])).0, whole);
}

#[test]
fn responses_find_their_requests_without_a_handshake() {
    let capture = std::fs::read(path("nak-remote-access")).unwrap();
    let data = frames(&capture).into_iter().skip(3).map(|(time, frame)| (time, frame.to_vec()));
    let text = explain(&assemble(1, data)).0;
    assert!(verdicts(&text).iter().any(|it| it.starts_with("failed: the WRITE")), "{text}");
}

#[test]
fn a_cut_off_capture_is_explained_as_far_as_it_goes() {
    for capture in [std::fs::read(path("private-data")).unwrap(), convert("private-data", &[])] {
        let (text, summary) = explain(&capture[..capture.len() - 400]);
        assert_eq!(
            verdicts(&text),
            ["ok: 0 messages of 0 bytes in all, and still connected at the end"]
        );
        let Some(FileError::Truncated(offset)) = summary.error else { panic!("{summary:?}") };
        assert!(explain(&capture[..offset as usize]).1.error.is_none());
    }
}

#[test]
fn damage_anywhere_is_survived_and_never_reaches_the_terminal() {
    for capture in [std::fs::read(path("atomics")).unwrap(), convert("rej-consumer", &[])] {
        for (at, byte) in (0..capture.len()).flat_map(|at| [(at, 0x1b), (at, 0xff)]) {
            let mut damaged = capture.clone();
            damaged[at] = byte;
            let text = explain(&damaged).0;
            assert!(text.chars().all(|it| it == '\n' || (' '..='~').contains(&it)), "{text}");
        }
    }
    let mut capture = std::fs::read(path("atomics")).unwrap();
    capture[24 + 11] = 0xff;
    assert!(matches!(explain(&capture).1.error, Some(FileError::Damaged(24, _))));
    assert!(matches!(explain(b"GIF89a").1.error, Some(FileError::NotACapture)));
}
