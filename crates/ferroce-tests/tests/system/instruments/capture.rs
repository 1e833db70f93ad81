//! `ferroce run --capture`, as read by tshark and by `ferroce explain`.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use ferroce_tests::{Host, Packets, ferroce_binary, repository, stage};
use ferroce_wire::icrc::Envelope;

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
    let bytes = fs::read(&file).unwrap();
    let number = |bytes: &[u8]| u32::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    let (mut blocks, size) = (&bytes[64..], if address.is_ipv4() { 4 } else { 16 });
    while !blocks.is_empty() {
        let block = blocks.split_off(..number(&blocks[4..])).unwrap();
        let (ip, udp) = block[28..block.len() - 4].split_at(if size == 4 { 20 } else { 40 });
        let end = |index: usize| {
            let octets = &ip[ip.len() - (2 - index) * size..][..size];
            let ipv4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
            let address = ipv4.or(<[u8; 16]>::try_from(octets).map(IpAddr::from)).unwrap();
            SocketAddr::new(address, u16::from_be_bytes([udp[2 * index], udp[2 * index + 1]]))
        };
        assert_eq!(Envelope::new(end(0), end(1), udp.len() - 8).check(0, &udp[8..]), Some(0));
    }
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
    let mut dump = client.root("dumpcap -q -i eth0 -w -").spawn();
    dump.wait_for_output("Capturing on");
    let file = format!("/proc/{}/fd/1", dump.id());
    let listener = server.rdma(format!("{RPING} -s -a {} -P", server.ipv4())).serve();
    dump.wait_until("a whole connection is recorded", |_| {
        client.rdma(format!("{RPING} -c -a {}", server.ipv4())).succeeds();
        let story = client.ferroce(format!("explain {file}")).as_user(0).output().stdout;
        story.contains("12 messages of 40132 bytes in all")
    });
    drop(listener);
}
