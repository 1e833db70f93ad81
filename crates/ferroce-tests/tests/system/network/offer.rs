//! Which devices programs are shown, and links that go down.

use ferroce_tests::{Host, c_program};

use super::{ping, shell};

const DOCKER: &str = "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
    ip link add veth0a1b2c3 up master docker0 type veth peer name inside; ip link set inside up";

fn offered(host: &Host, flags: &str) -> Vec<String> {
    let list = host.ferroce(format!("run {flags} -- ibv_devinfo -l")).succeeds().stdout;
    list.split_whitespace().skip(3).map(String::from).collect()
}

#[test]
fn only_what_leads_to_other_hosts_is_offered_and_all_addresses_connect() {
    let host = Host::new();
    shell(&host, DOCKER);
    assert_eq!(offered(&host, ""), ["fe_eth0"]);
    assert_eq!(offered(&host, "--devices fe_docker0,lo,absent0"), ["fe_docker0", "fe_lo"]);
    for address in ["127.0.0.1", "::1", "172.17.0.1"] {
        ping(&host, &host, address, "");
    }
}

#[test]
fn a_host_with_nothing_better_offers_loopback_or_its_bridge() {
    let host = Host::loopback_only();
    assert_eq!(offered(&host, ""), ["fe_lo"]);
    shell(&host, DOCKER);
    assert_eq!(offered(&host, ""), ["fe_docker0"]);
    ping(&host, &host, "127.0.0.1", "");
}

#[test]
fn naming_a_device_that_is_not_offered_says_what_to_do() {
    let host = Host::new();
    let advice = "`ferroce run --devices lo` offers it";
    let by_argument = host.rdma("ibv_devinfo -d fe_lo").output();
    assert!(!by_argument.status.success() && by_argument.stderr.contains(advice), "{by_argument}");
    assert!(host.rdma("true").env("UCX_NET_DEVICES", "fe_lo:1").succeeds().stderr.contains(advice));
    assert_eq!(host.ferroce("run --devices lo -- ibv_devinfo -d fe_lo").succeeds().stderr, "");
    let mistyped = host.ferroce("run --devices eht0 -- true").output();
    assert!(mistyped.stderr.contains("names eht0, but the interfaces are lo, eth0"), "{mistyped}");
}

#[test]
fn a_connection_outlasts_a_link_that_goes_down() {
    let (host, other) = Host::pair(1500);
    let steps = c_program("cm_steps");
    let mut server =
        other.rdma(format!("{steps} id tcp bind 0.0.0.0 5001 listen serve event")).serve();
    let line =
        format!("{steps} id tcp connect {} 5001 async async async async destroy", other.ipv4());
    // Without IPv6 the link keeps all its addresses, so only the port's events remain.
    shell(&host, "sysctl -qw net.ipv6.conf.eth0.disable_ipv6=1");
    let mut client = host.rdma(line).spawn();
    client.wait_for_output("ESTABLISHED");
    for round in 1..=2 {
        for (state, event) in [("down", "port error"), ("up", "port active")] {
            assert!(!server.stdout().contains("DISCONNECTED") && server.is_running());
            shell(&host, format!("ip link set eth0 {state}"));
            client.wait_until(event, |client| client.stdout().matches(event).count() == round);
        }
    }
    assert!(client.succeeds().stdout.ends_with("destroy ok\n"));
    server.wait_for_output("DISCONNECTED 0");
}
