//! Files: converted, compressed, cut off and damaged.

use ferroce_explain::FileError;

use crate::support::{assert_verdict, explain, pipe, read};

fn convert(name: &str, options: &str) -> Vec<u8> {
    pipe(&format!("editcap {options} - -"), &read(name))
}

#[test]
fn every_format_and_clock_tells_the_same_story() {
    let (plain, blocks) = (read("immediate"), convert("immediate", "-F pcapng"));
    let (start, end) = blocks.split_at(1001);
    let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0..".to_vec();
    for (form, capture) in [
        ("nanoseconds", convert("immediate", "-F nsecpcap")),
        ("gzip", pipe("gzip", &plain)),
        ("zstd", pipe("zstd", &plain)),
        ("gzip in parts", [pipe("gzip", start), pipe("gzip", end)].concat()),
        ("zstd in parts", [skippable, pipe("zstd", start), pipe("zstd -19", end)].concat()),
        ("comments", convert("immediate", "-F pcapng -a 2:look --capture-comment hello")),
    ] {
        let (text, summary) = explain(&capture);
        assert!(summary.error.is_none(), "{form}: {summary:?}");
        assert_eq!(text, explain(&plain).0, "{form}");
    }
    assert_eq!(explain(&convert("immediate", "-T fddi")).1.unknown_link, Some(10));
}

/// One round of `rping` within a host, as the first release of `--capture` wrote it.
#[test]
fn our_own_first_captures_stay_readable() {
    let (text, summary) = explain(include_bytes!("../version-1.pcapng"));
    assert!(summary.error.is_none() && summary.packets == summary.frames, "{summary:?}");
    assert_verdict(&text, "ok: 6 messages of 192 bytes in all, then the client disconnected");
}

#[test]
fn a_cut_off_capture_is_explained_as_far_as_it_goes() {
    for capture in [read("private-data"), convert("private-data", "-F pcapng")] {
        let (text, summary) = explain(&capture[..capture.len() - 400]);
        assert_verdict(&text, "ok: 0 messages of 0 bytes in all, and still connected at the end");
        let Some(FileError::Truncated(offset)) = summary.error else { panic!("{summary:?}") };
        assert!(explain(&capture[..offset as usize]).1.error.is_none());
    }
    for packed in ["gzip", "zstd"].map(|program| pipe(program, &read("rping-ipv4"))) {
        let summary = explain(&packed[..packed.len() - 20]).1;
        assert!(matches!(summary.error, Some(FileError::Truncated(_))), "{summary:?}");
    }
}

#[test]
fn damage_anywhere_is_survived_and_never_reaches_the_terminal() {
    let packed = ["gzip", "zstd"].map(|program| pipe(program, &read("rej-consumer")));
    for capture in [read("atomics"), convert("rej-consumer", "-F pcapng")].iter().chain(&packed) {
        for (at, byte) in (0..capture.len()).flat_map(|at| [(at, 0x1b), (at, 0xff)]) {
            let mut damaged = capture.clone();
            damaged[at] = byte;
            let text = explain(&damaged).0;
            assert!(text.chars().all(|it| it == '\n' || (' '..='~').contains(&it)), "{text}");
        }
    }
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    let mut huge = read("atomics");
    huge[24 + 11] = 0xff;
    let mut sum = pipe("zstd", &read("atomics"));
    *sum.last_mut().unwrap() ^= 1;
    for (capture, cause) in [
        (&huge[..], "offset 24 is damaged: it claims more than 16 MiB"),
        (&sum, "checksum"),
        (b"\x28\xb5\x2f\xfd\0\xf8....", "window"),
        (b"GIF89a", "not a capture"),
        (b"", "not a capture"),
        (&pipe("gzip", &pipe("gzip", &read("atomics"))), "not a capture"),
        (b"\xfd7zXZ\0", "`xz -dc`"),
    ] {
        let error = explain(capture).1.error.unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
