//! Many connections, together and one after another.

use ferroce_tests::{Host, c_program, reserve_cores};

/// What the server and the client of `c/cm_many.c` print.
fn run(server: &Host, client: &Host, connections: u32, rounds: u32) -> [String; 2] {
    let _cores = reserve_cores();
    let (program, address) = (c_program("cm_many"), server.ipv4());
    let job = |role| format!("{program} {role} {address} {connections} {rounds}");
    let [server, client] = [(server, "server"), (client, "client")]
        .map(|(host, role)| host.rdma(job(role)).under("prlimit --nofile=1024").limit_seconds(300));
    let server = server.serve();
    let client = client.succeeds();
    [server.succeeds().stdout, client.stdout]
}

fn figure(output: &str, name: &str) -> u32 {
    output.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).expect(name)
}

#[test]
fn ten_thousand_connections_fit_under_the_usual_descriptor_limit() {
    let host = Host::new();
    for output in run(&host, &host, 10_000, 1) {
        assert_eq!(figure(&output, "most"), 10_000);
    }
}

#[test]
fn ten_thousand_connections_reach_another_host() {
    let (server, client) = Host::pair(1500);
    let [_, client] = run(&server, &client, 10_000, 1);
    assert_eq!(figure(&client, "most"), 10_000);
}

#[test]
fn a_hundred_thousand_connections_leave_nothing_behind() {
    // Ended connections are remembered for half a second, so their share varies with the pace.
    const TIMEWAIT_KIB: u32 = 4096;
    let host = Host::new();
    for output in run(&host, &host, 20, 5_000) {
        let growth = |what| {
            let at = |when| figure(&output, &format!("{when}_{what}"));
            at("last").saturating_sub(at("middle"))
        };
        assert!(growth("descriptors") <= 2 && growth("kib") <= TIMEWAIT_KIB, "{output}");
    }
}
