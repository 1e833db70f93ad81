//! Linux's own captures, as they are.

use crate::support::{explain, path, read, verdicts};

/// Each capture, with the start of each of its verdicts.
pub const VERDICTS: &[(&str, &[&str])] = &[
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

#[test]
fn each_capture_has_its_verdict() {
    let files = std::fs::read_dir(path("any").parent().unwrap()).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    assert_eq!(names.filter(|name| name.ends_with(".pcap")).count(), VERDICTS.len());
    for (name, expected) in VERDICTS {
        let (text, summary) = explain(&read(name));
        assert!(summary.error.is_none() && summary.packets == summary.frames, "{summary:?}");
        let found = verdicts(&text);
        assert_eq!((found.len(), summary.copies), (expected.len(), 0), "{name}:\n{text}");
        assert!(found.iter().zip(*expected).all(|(it, start)| it.starts_with(start)), "{text}");
    }
}
