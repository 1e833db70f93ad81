//! `ferroce explain` on bad files and on a huge one.

use std::fs;
use std::io::Write;
use std::process::{Command, Output, Stdio};

const CAPTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ferroce-wire/tests/captures");

fn explain(file: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferroce"));
    command.args(["explain", file]).stdin(Stdio::piped());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn explain_bytes(bytes: &[u8]) -> (Option<i32>, String, String) {
    let mut child = explain("-").spawn().unwrap();
    child.stdin.take().unwrap().write_all(bytes).unwrap();
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn a_file_that_is_no_capture_is_refused_by_name() {
    for (name, cause) in [("README.md", "not a capture"), ("absent", "No such file")] {
        let output = explain(&format!("{CAPTURES}/{name}")).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), error.lines().count()), (Some(1), 1), "{error}");
        assert!(error.contains(name) && error.contains(cause), "{error}");
    }
}

#[test]
fn a_cut_off_capture_draws_a_warning_and_a_damaged_one_an_error() {
    let mut capture = fs::read(format!("{CAPTURES}/rej-no-listener.pcap")).unwrap();
    let (status, story, warning) = explain_bytes(&capture[..500]);
    assert!(status == Some(0) && story.contains("REQ"), "{story}");
    assert!(warning.contains("warning") && warning.contains("offset 362"), "{warning}");

    capture[362 + 11] = 0xff;
    let (status, story, error) = explain_bytes(&capture);
    assert!(status == Some(1) && story.contains("REQ"), "{story}");
    assert!(error.contains("offset 362 is damaged"), "{error}");
}

/// Both ways to be big: one endless connection, and more connections than are kept at once.
#[test]
fn a_gigabyte_takes_under_100_mebibytes() {
    const RECORD_HEADER: usize = 16;
    const ADDRESSES: [usize; 2] = [26, 30];
    let capture = fs::read(format!("{CAPTURES}/multi-packet-write-read.pcap")).unwrap();
    let (header, mut records) = (&capture[..24], capture[24..].to_vec());
    let mut child = explain("-").stdout(Stdio::null()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    input.write_all(header).unwrap();
    for round in 0..=1_000_000_000 / records.len() as u32 {
        // Every other round moves the connection to a network of its own.
        let network = if round % 2 == 0 { 0 } else { round };
        let mut at = 0;
        while let Some(length) = records.get(at + 8..at + 12) {
            let length = u32::from_le_bytes(length.try_into().unwrap()) as usize;
            for address in ADDRESSES.map(|offset| at + RECORD_HEADER + offset) {
                records[address..][..3].copy_from_slice(&network.to_be_bytes()[1..]);
            }
            at += RECORD_HEADER + length;
        }
        input.write_all(&records).unwrap();
    }
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    drop(input);
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let mut words = status.split_whitespace().skip_while(|word| *word != "VmHWM:");
    let kibibytes: u32 = words.nth(1).unwrap().parse().unwrap();
    println!("the peak was {kibibytes} KiB");
    assert!(kibibytes < 100 << 10);
}
