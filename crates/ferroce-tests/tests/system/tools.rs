//! `ferroce perf`, `doctor` and `man`.

use ferroce_tests::{Host, Linux, Signal, reserve_cores, wait_until};

const TESTS: [&str; 5] = ["latency", "rate", "write", "read", "connect"];

#[test]
fn perf_measures_everything_against_its_own_server() {
    let _cores = reserve_cores();
    let table = Host::loopback_only().ferroce("perf --duration 0.05").succeeds().stdout;
    assert!(table.contains("on the software back end"), "{table}");
    for test in TESTS {
        let row = table.lines().find(|line| line.starts_with(test)).unwrap();
        let per_second: f64 = row.split_whitespace().nth(2).unwrap().parse().unwrap();
        assert!(per_second > 0.0, "{table}");
    }
}

#[test]
fn perf_gives_json_between_hosts_and_serves_the_next_client_too() {
    let _cores = reserve_cores();
    let (server, client) = Host::pair(1500);
    let _listener = server.ferroce("perf --listen").serve();
    for tests in ["connect,latency", "read"] {
        let line = format!("perf {} --json -d 0.05 -s 3000 -t {tests}", server.ipv4());
        let json = client.ferroce(line).succeeds().stdout;
        assert_eq!(json.matches("\"operations_per_second\"").count(), tests.split(',').count());
        assert!(json.contains("\"bytes\": 3000") && json.contains("\"p999\""), "{json}");
    }
}

#[test]
fn a_stopped_client_of_perf_keeps_no_other_out() {
    let (_cores, host) = (reserve_cores(), Host::loopback_only());
    let _listener = host.ferroce("perf --listen").serve();
    let stopped = host.ferroce("perf 127.0.0.1 -t write -d 50").spawn();
    wait_until("its test has begun", || {
        host.ferroce("status").succeeds().stdout.matches(" RTS ").count() == 4
    });
    stopped.signal(Signal::STOP);
    host.ferroce("perf 127.0.0.1 -t latency -d 0.01").succeeds();
}

#[test]
fn perf_runs_between_the_two_back_ends() {
    let linux = Linux::shared();
    let _listener = linux.host.ferroce("perf --listen").serve();
    let line = format!("perf {} --backend kernel -d 0.05 -s 4096", linux.host.ipv4());
    let table = linux.guest.ferroce(line).as_user(0).limit_seconds(180).succeeds().stdout;
    assert!(table.contains("on the kernel back end"), "{table}");
    assert!(TESTS.iter().all(|test| table.contains(test)), "{table}");
}

#[test]
fn perf_says_what_to_do_when_nothing_listens() {
    let output = Host::loopback_only().ferroce("perf 127.0.0.1").output();
    assert_eq!(output.status.code(), Some(1));
    assert!(output.stderr.contains("`ferroce perf --listen`"), "{output}");
}

#[test]
fn doctor_passes_a_healthy_pair_and_suggests_a_larger_mtu() {
    let (server, client) = Host::pair(1500);
    let _listener = server.ferroce("ping --listen").serve();
    let report = client.ferroce(format!("doctor {}", server.ipv4())).succeeds().stdout;
    for expected in ["ok    UDP port", "ip link set eth0 mtu 4200", "accepts a connection"] {
        assert!(report.contains(expected), "{report}");
    }
}

#[test]
fn doctor_names_a_taken_port_a_silent_peer_and_a_missing_route() {
    let (server, client) = Host::pair(1500);
    let fails_with = |host: &Host, line: &str, expected: &str| {
        let output = host.ferroce(line).output();
        assert!(!output.status.success() && output.stdout.contains(expected), "{output}");
    };
    server.lose_packets(100);
    fails_with(&client, &format!("doctor {}", server.ipv4()), "does not answer");
    fails_with(&client, "doctor 198.19.0.1", "FAIL  route");
    let _squatter = server.enter(|| std::net::UdpSocket::bind("0.0.0.0:4791").unwrap());
    assert!(server.ferroce("doctor").succeeds().stdout.contains("61000 to 65535"));
}

#[test]
fn the_manual_page_and_the_completions_cover_the_flags() {
    let host = Host::loopback_only();
    let page = host.ferroce("man").succeeds().stdout;
    assert!(page.contains("FERROCE RUN") && page.contains(r"\-\-udp\-port"), "{page}");
    assert!(host.ferroce("completions bash").succeeds().stdout.contains("--udp-port"));
}
