//! The `r*` functions: Debian's unmodified programs, and the cases of `c/rsockets`.

use std::fs;

use ferroce_tests::{
    Capture, Host, Linux, c_program, reserve_cores, scratch_directory, wait_until,
};

use crate::programs::Ends;

const PRELOAD: &str = "rsocket/librspreload.so";

/// Runs the test in each place.
macro_rules! everywhere {
    ($($test:ident)*) => {$(
        mod $test {
            use super::*;

            #[test]
            fn on_one_host() {
                let (_cores, host) = (reserve_cores(), Host::new());
                $test(&Ends::ipv4(&host, &host));
            }

            #[test]
            fn between_hosts() {
                let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
                $test(&Ends::ipv4(&server, &client));
            }
        }
    )*};
}

everywhere!(rstream rstream_forking riostream rcopy udpong);

/// These programs exit with 0 after some failures, so the row of results counts too.
fn stream(ends: &Ends, program: &str, options: &str) {
    let line = |flag| format!("{program} {flag} @ {options}");
    let printed = ends.run(&line("-b"), &line("-s"));
    assert!(printed.contains("\ncustom"), "{program} {options}:\n{printed}");
}

fn rstream(ends: &Ends) {
    for mode in ["-T n", "-T b", "-T a", "-T a -T b", "-T r -k 60"] {
        stream(ends, "rstream", &format!("-T v -I 2 -C 3 -S 300001 {mode}"));
        stream(ends, "rstream", &format!("-T v -I 2 -C 1000 -S 33 {mode}"));
    }
    stream(ends, "rstream", "-T v -T b -I 1 -C 4 -S 100000 -B 2500");
}

/// This mode uses plain sockets, which librspreload turns into rsockets after the fork.
fn rstream_forking(ends: &Ends) {
    let preload = format!("/usr/lib/{}-linux-gnu/{PRELOAD}", std::env::consts::ARCH);
    let job = |host: &'_ Host, flag| {
        // librspreload takes a named semaphore, which must not outlive the test.
        host.root("mount -t tmpfs shm /dev/shm").succeeds();
        let line = format!("rstream {flag} {} -T f -T v -T b -I 2 -C 5 -S 70000", ends.address);
        let job = host.rdma(line).env("LD_PRELOAD", &preload).env("RDMAV_FORK_SAFE", "1");
        let job = job.env("FERROCE_LOG", "debug");
        if flag == "-b" { job.serve() } else { job.spawn() }
    };
    let server = job(ends.server, "-b");
    for output in [job(ends.client, "-s").succeeds(), server.succeeds()] {
        assert!(output.stdout.contains("\ncustom"), "{output}");
        assert!(output.stderr.contains("a stream is open"), "it fell back to TCP: {output}");
    }
}

fn riostream(ends: &Ends) {
    for mode in ["-T n", "-T b", "-T a"] {
        stream(ends, "riostream", &format!("-I 3 -C 5 -S 200000 {mode}"));
    }
    stream(ends, "riostream", "-T v -I 10 -C 1 -S 200000");
}

fn rcopy(ends: &Ends) {
    let (original, copy) = ("/usr/bin/bash", scratch_directory().join("copy"));
    let _server = ends.server.rdma("rcopy -p 7427").serve();
    let line = format!("rcopy {original} {}:{} -p 7427", ends.address, copy.display());
    ends.client.rdma(line).succeeds();
    assert!(fs::read(copy).unwrap() == fs::read(original).unwrap());
}

fn udpong(ends: &Ends) {
    let _server = ends.server.rdma(format!("udpong -b {} -T b", ends.address)).spawn();
    wait_until("udpong has its port", || {
        !ends.server.root("ss -Hlun sport = 7174").succeeds().stdout.is_empty()
    });
    for options in ["-S 100 -T e", "-S 1500 -T e -T b", "-S 100 -T a"] {
        let line = format!("udpong -s {} -C 200 {options}", ends.address);
        let output = ends.client.rdma(line).succeeds();
        assert!(output.stdout.contains("\ncustom") && output.stderr.is_empty(), "{output}");
    }
}

#[test]
fn datagrams_move_from_udp_to_queue_pairs() {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
    server.disable_offloads();
    client.disable_offloads();
    let capture = Capture::start(&server);
    udpong(&Ends::ipv6(&server, &client));
    assert!(capture.finish().count("infiniband.deth.q_key == 0x01234567") > 200);
}

#[test]
fn streams_survive_lost_packets_on_ipv6() {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
    for host in [&server, &client] {
        host.disable_offloads();
        host.lose_packets(2);
    }
    stream(&Ends::ipv6(&server, &client), "rstream", "-T v -T b -I 2 -C 4 -S 200000 -B 50000");
    assert!(server.lost_packets() > 0 && client.lost_packets() > 0);
}

fn with_linux(ends: &Ends) {
    stream(ends, "rstream", "-T v -T b -I 2 -C 3 -S 100001 -B 40000");
    stream(ends, "rstream", "-T v -I 1 -C 900 -S 33");
    stream(ends, "riostream", "-T v -T b -I 2 -C 1 -S 50000");
}

#[test]
fn with_linux_as_the_server() {
    let linux = Linux::shared();
    with_linux(&Ends::ipv4(&linux.guest, &linux.host));
}

#[test]
fn with_linux_as_the_client() {
    let linux = Linux::shared();
    with_linux(&Ends::ipv4(&linux.host, &linux.guest));
}

#[test]
fn calls_behave_as_on_sockets() {
    let host = Host::loopback_only();
    let output = host.rdma(c_program("rsockets")).succeeds();
    assert!(output.stdout.ends_with("all passed\n") && output.stderr.is_empty(), "{output}");
}

fn end_streams_at_random(server: &Host, arguments: &str) {
    let line = format!("{} {} {arguments}", c_program("rsocket_endings"), server.ipv4());
    let output = server.rdma(line).as_user(0).succeeds();
    assert!(output.stdout.contains("whole") && output.stdout.contains("cut short"), "{output}");
}

#[test]
fn no_stream_ends_cleanly_but_short_on_one_host() {
    let (_cores, host) = (reserve_cores(), Host::new());
    end_streams_at_random(&host, "1 80 4");
}

#[test]
fn no_stream_ends_cleanly_but_short_between_hosts() {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
    end_streams_at_random(&server, &format!("1 16 8 {}", client.namespace_path()));
}
