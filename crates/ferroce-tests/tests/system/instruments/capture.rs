//! `ferroce run --capture`, as read by tshark and by `ferroce explain`.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::ExitStatusExt;

use ferroce_explain::file::{self, Frame};
use ferroce_explain::frame::{self, Address, Content, Datagram};
use ferroce_tests::{Host, Packets, Signal, ferroce_binary, repository, stage};
use ferroce_wire::icrc::PseudoHeader;

use super::run;

const RPING: &str = "rping -C 2 -S 10001 -V";
/// REQ, REP, RTU, DREQ and DREP.
const HANDSHAKE: [&str; 5] = ["0x0010", "0x0013", "0x0014", "0x0015", "0x0016"];

/// Requires the whole of one `RPING`, with each packet once.
#[track_caller]
fn check(host: &Host, address: IpAddr) {
    let file = host.home().join("out.pcapng").display().to_string();
    let packets = Packets::open(host, &file);
    packets.assert_well_formed();
    let mut steps = packets.fields("infiniband.mad", &["infiniband.mad.attributeid"]).concat();
    // Both sides disconnect, and their messages may cross.
    steps.dedup();
    assert_eq!(steps[..4], HANDSHAKE[..4]);
    assert!(steps[4..].contains(&HANDSHAKE[4].to_owned()), "{steps:?}");

    let story = host.ferroce(format!("explain {file}")).succeeds().stdout;
    assert_eq!(story.matches("verdict").count(), 1, "{story}");
    assert!(story.contains("12 messages of 40132 bytes in all"), "{story}");
    assert_eq!(story.matches(" REP ").count(), 1, "{story}");

    // tshark does not check ICRCs.
    let check_icrc = |frame: &Frame<'_>| {
        let Content::Datagram(Datagram { udp: Some(udp), captured, source, destination, .. }) =
            frame::dissect(frame, 0)
        else {
            panic!("{frame:?}")
        };
        let end = |ip: Address, port| SocketAddr::new(ip.to_string().parse().unwrap(), port);
        let source = end(source, udp.header.source_port());
        let destination = end(destination, udp.header.destination_port());
        assert_eq!(
            PseudoHeader::new(source, destination, captured.len()).check(0, captured),
            Some(0)
        );
        true
    };
    file::read(fs::File::open(&file).unwrap(), check_icrc).unwrap();
    let checked = format!("tshark -o udp.check_checksum:TRUE -r {file} -Y udp.checksum.status==0");
    assert_eq!(host.user(checked).succeeds().stdout, "");
    if address == host.ipv4() || address.is_loopback() {
        assert!(!story.contains("again"), "{story}");
    }
}

#[test]
fn the_children_of_a_shell_share_one_capture() {
    let host = Host::loopback_only();
    let script = format!(
        "cd /; {RPING} -s -a 127.0.0.1 &
         until {} status | grep -q listening; do sleep 0.05; done
         {RPING} -c -a 127.0.0.1 && wait $!",
        ferroce_binary()
    );
    host.user("sh -c").arg("echo stale >out.pcapng").succeeds();
    run(&host, "--capture out.pcapng", "sh -c").arg(script).succeeds();
    check(&host, [127, 0, 0, 1].into());
}

#[test]
fn a_connection_over_loopback_keeps_its_data_where_another_device_stands_in() {
    let host = Host::new();
    host.ferroce("ping").env("FERROCE_CAPTURE", "out.pcapng").succeeds();
    let story = host.ferroce("explain out.pcapng").succeeds().stdout;
    assert!(story.contains("verdict: ok: 10 messages"), "{story}");
    assert_eq!(story.matches("verdict:").count(), 1, "{story}");
}

#[test]
fn one_side_alone_records_both_ways() {
    let (one, two) = Host::pair(1500);
    for (client, address) in [(&one, IpAddr::from(one.ipv4())), (&two, one.ipv6().into())] {
        let line = format!("{RPING} -s -a {address}");
        let server = run(&one, "--capture out.pcapng", &line).serve();
        client.rdma(format!("{RPING} -c -a {address}")).succeeds();
        server.succeeds();
        check(&one, address);
    }
}

#[test]
fn a_capture_of_the_first_release_is_added_to() {
    let host = Host::loopback_only();
    let old = stage(repository().join("crates/ferroce-explain/tests/version-1.pcapng"));
    host.user(format!("cp {old} old.pcapng")).succeeds();
    host.rdma("rping -c -a 127.0.0.1 -p 7999").env("FERROCE_CAPTURE", "old.pcapng").output();
    let story = host.ferroce("explain old.pcapng").succeeds().stdout;
    assert!(story.contains("ok: 6 messages") && story.contains("nobody listens"), "{story}");
}

#[test]
fn a_file_that_cannot_be_written_stops_the_run() {
    let host = Host::loopback_only();
    let output = run(&host, "--capture no/such/folder", "echo started").output();
    assert!(output.stdout.is_empty() && output.stderr.contains("no/such/folder"), "{output}");

    host.user("sh -c").arg("echo precious >notes").succeeds();
    let output = host.rdma("echo started").env("FERROCE_CAPTURE", "notes").output();
    assert!(output.stdout.is_empty() && output.stderr.contains("not a capture"), "{output}");
    assert_eq!(fs::read(host.home().join("notes")).unwrap(), b"precious\n");
}

/// Beside UDP offloads, the kernel shows a batch of packets as one datagram.
#[test]
fn explain_takes_apart_the_batches_in_a_capture_of_the_interface() {
    let (server, client) = Host::pair(1500);
    let listener = server.rdma(format!("{RPING} -s -a {} -P", server.ipv4())).serve();
    for options in ["-i eth0", "-i eth0 -s 1500", "-i eth0 -s 128", "-i eth0 -i any"] {
        let mut dump = client.root(format!("dumpcap -q {options} -w -")).spawn();
        dump.wait_for_output("Capturing on");
        let file = format!("/proc/{}/fd/1", dump.id());
        dump.wait_until("a whole connection is recorded", |_| {
            client.rdma(format!("{RPING} -c -a {}", server.ipv4())).succeeds();
            let story = client.ferroce(format!("explain {file}")).as_user(0).output().stdout;
            // Where a batch was cut, the padding of its last packet counts as payload.
            let bytes = if options.contains("-s") { "401" } else { "40132 " };
            story.contains(&format!("12 messages of {bytes}"))
        });
    }
    drop(listener);
}

/// Requires that tshark reads all of a capture, and returns what `explain` makes of it.
#[track_caller]
fn read_whole(host: &Host, file: &str) -> ferroce_tests::Output {
    host.user(format!("capinfos -c {file}")).succeeds();
    host.ferroce(format!("explain {file}")).output()
}

#[test]
fn a_block_that_a_killed_writer_tore_is_cut_off() {
    let host = Host::loopback_only();
    let ping = format!("{} ping", ferroce_binary());
    // First the next writer mends the file, and then the command that waited for the last.
    let script = format!("for i in 1 2; do {ping} && truncate -s -$((i * 22)) out.pcapng; done");
    run(&host, "--capture out.pcapng", "sh -c").arg(script).succeeds();
    let story = read_whole(&host, "out.pcapng");
    assert!(
        story.stdout.matches(": 10 messages").count() == 2 && story.stderr.is_empty(),
        "{story}"
    );
}

#[test]
fn writers_that_are_killed_or_stopped_leave_the_capture_to_the_others() {
    let host = Host::loopback_only();
    let file = host.home().join("out.pcapng");
    for signal in [Signal::KILL, Signal::STOP].repeat(2) {
        _ = fs::remove_file(&file);
        let shared = |line| host.ferroce(line).env("FERROCE_CAPTURE", "out.pcapng");
        let mut writer = shared("perf --test write --duration 5").spawn();
        writer.wait_until("it writes", |_| file.metadata().is_ok_and(|it| it.len() > 3_000_000));
        writer.signal(signal);
        shared("ping").succeeds();
        drop(writer);
        host.rdma("true").env("FERROCE_CAPTURE", "out.pcapng").succeeds();
        let story = read_whole(&host, "out.pcapng");
        assert!(story.stdout.contains(": 10 messages"), "{story}");
    }
}

#[test]
fn a_run_that_could_not_record_says_so_and_fails() {
    let host = Host::loopback_only();
    let script = format!(
        "mkdir small && mount -t tmpfs -o size=64k none small || exit
         {0} run --capture small/out.pcapng -- sh -c '{0} ping --size 30000; true'
         echo status $?
         cp small/out.pcapng . && chmod a+r out.pcapng && rm small/*
         FERROCE_CAPTURE=small/own.pcapng {0} ping --size 30000; echo own $?",
        ferroce_binary()
    );
    let script = format!("cd {}; {script}", host.home().display());
    let output = host.root("unshare --mount sh -c").arg(script).succeeds();
    assert!(output.stdout.contains("status 125") && output.stdout.contains("own 1"), "{output}");
    assert!(output.stderr.contains("could not record them: No space left"), "{output}");
    let story = read_whole(&host, "out.pcapng");
    assert!(story.stdout.contains("REQ") && story.stderr.contains("could not record"), "{story}");
}

#[test]
fn a_run_with_a_capture_passes_on_signals_and_statuses() {
    let host = Host::loopback_only();
    let start = |script| {
        let mut process = run(&host, "--capture out.pcapng", "sh -c").arg(script).spawn();
        process.wait_for_output("ready");
        process.signal(Signal::TERM);
        process.wait().status
    };
    let caught = start("trap 'exit 7' TERM; echo ready; while sleep 0.05; do :; done");
    assert_eq!(caught.code(), Some(7));
    assert_eq!(start("echo ready; exec sleep 50").signal(), Some(Signal::TERM.as_raw()));
}
