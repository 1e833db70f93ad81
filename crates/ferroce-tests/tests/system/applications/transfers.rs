//! Libraries that move memory: UCX, NIXL and Mooncake.

use ferroce_tests::{repository, stage};

use super::{INSTALLED, on_one_host_and_two};

const MOVED: u64 = 64 << 20;

fn write_and_read_back(driver: &str, least: [u64; 2]) {
    let driver = stage(repository().join("crates/ferroce-tests/applications").join(driver));
    on_one_host_and_two(least, |server, client| {
        let card = server.home().join("card").display().to_string();
        let line = |role, address| {
            format!("{INSTALLED}/python/bin/python3 {driver} {role} {address} {card}")
        };
        let mut target = server.rdma(line("target", server.ipv4())).spawn();
        target.wait_for_output("ready");
        let output = client
            .rdma(line("initiator", client.ipv4()))
            .env("FERROCE_LOG", "warn")
            .limit_seconds(300)
            .succeeds();
        assert!(!output.stderr.contains("ferroce["), "{output}");
    });
}

#[test]
#[ignore = "scripts/applications runs it"]
fn nixl_writes_and_reads() {
    // UCX stripes a large write over every way that it has, and gives TCP about a fifth.
    write_and_read_back("nixl.py", [0, MOVED * 3 / 4]);
}

#[test]
#[ignore = "scripts/applications runs it"]
fn mooncake_writes_and_reads() {
    write_and_read_back("mooncake.py", [MOVED; 2]);
}

#[test]
#[ignore = "needs micromamba; scripts/test includes it where that is installed"]
fn conda_ucx_chooses_the_device_and_has_no_complaint() {
    on_one_host_and_two([0, 10_000_000], |server, client| {
        let perftest = format!("{INSTALLED}/conda/bin/ucx_perftest");
        let listener = server.rdma(&perftest).serve();
        let line = format!("{perftest} {} -t tag_bw -s 100000 -n 100 -w 2", server.ipv4());
        let output = client.rdma(line).env("FERROCE_LOG", "warn").succeeds();
        listener.succeeds();
        assert!(output.stderr.is_empty() && !output.stdout.contains("ERROR"), "{output}");
    });
}
