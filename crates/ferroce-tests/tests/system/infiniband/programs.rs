//! Debian's programs with no subnet file and no GID option, on one host and between two.

use ferroce_tests::{Host, reserve_cores};

use super::Node;

const ADDRESS: &str = "198.18.0.1";
const GID: &str = "fe80::2fe:c00:c612:1";

macro_rules! everywhere {
    ($($program:ident)*) => {$(
        mod $program {
            use super::{Host, Node, reserve_cores};

            #[test]
            fn on_one_host() {
                let (_cores, host) = (reserve_cores(), Host::new());
                super::$program(&Node::plain(&host), &Node::plain(&host));
            }

            #[test]
            fn between_hosts() {
                let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
                super::$program(&Node::plain(&server), &Node::plain(&client));
            }
        }
    )*};
}

everywhere!(pingpong perftest rping ucmatose udaddy mckey);

fn pingpong(server: &Node, client: &Node) {
    for program in ["ibv_rc_pingpong", "ibv_ud_pingpong -s 1024", "ibv_ud_pingpong -s 1024 -g 0"] {
        let line = format!("{program} -n 200 -c -e");
        let printed = server.serve(&line, client, &format!("{line} {ADDRESS}"));
        assert!(printed.contains("remote address: LID 0x0001"), "{printed}");
        assert!(printed.contains("200 iters in") && !printed.contains("invalid data"), "{printed}");
    }
}

fn perftest(server: &Node, client: &Node) {
    for test in [
        "send_lat",
        "write_lat",
        "read_lat",
        "atomic_lat",
        "send_bw",
        "write_bw",
        "read_bw",
        "atomic_bw",
        "send_lat -c UD",
        "write_bw -R",
    ] {
        let line = format!("ib_{test} -F -n 100");
        let printed = server.serve(&line, client, &format!("{line} {ADDRESS}"));
        let mut table = printed.lines().skip_while(|line| !line.contains("#iterations"));
        let iterations = table.nth(1).and_then(|row| row.split_whitespace().nth(1));
        assert_eq!(iterations, Some("100"), "{printed}");
        assert!(printed.contains("Link type       : IB") && !printed.contains("GID:"), "{printed}");
    }
}

fn rping(server: &Node, client: &Node) {
    for address in [ADDRESS, "fd00:18::1"] {
        let line = |role| format!("rping {role} -a {address} -C 10 -V");
        let printed = server.serve(&line("-s"), client, &line("-c -v"));
        assert_eq!(printed.matches("ping data: rdma-ping-").count(), 10, "{printed}");
    }
}

fn ucmatose(server: &Node, client: &Node) {
    for own in [GID, "::"] {
        let line = |flag, gid| format!("ucmatose -f gid -P ib -c 3 {flag} {gid}");
        let printed = server.serve(&line("-b", own), client, &line("-s", GID));
        assert!(printed.contains("data transfers complete"), "{printed}");
    }
}

fn udaddy(server: &Node, client: &Node) {
    for (options, address) in [("-p 2", ADDRESS), ("", ADDRESS), ("-f gid", GID)] {
        let line = |flag| format!("udaddy {options} {flag} {address}");
        let printed = server.serve(&line("-b"), client, &line("-s"));
        assert!(printed.contains("data transfers complete"), "{printed}");
    }
}

/// Each sender waits three seconds after joining, so the groups run side by side.
fn mckey(server: &Node, client: &Node) {
    let groups = [
        ("-p 2 -m 239.1.2.3", "ff12:401b:ffff::f01:203"),
        ("-m 239.1.2.3", "ff12:4001:ffff::f01:203"),
        ("-M ff15::1234", "ff15::1234"),
    ];
    let start = |node: &Node, options: &str, mgid| {
        let mut process =
            node.job(format!("stdbuf -oL mckey -C 3 -b {} {options}", node.host.ipv4())).spawn();
        process.wait_for_output(&format!("joined dgid: {mgid}"));
        process
    };
    let receivers = groups.map(|(options, mgid)| start(server, options, mgid));
    let senders = groups.map(|(options, mgid)| start(client, &format!("{options} -s"), mgid));
    for process in senders.into_iter().chain(receivers) {
        assert!(process.succeeds().stdout.contains("data transfers complete"));
    }
}

#[test]
fn loopback_is_enough_and_comes_before_ports_with_no_lid() {
    let (_cores, host) = (reserve_cores(), Host::loopback_only());
    let bare = "ip link add name one up type veth peer name two && ip link set two up \
                && ip address add fe80::1/64 dev one nodad";
    host.root("sh -c").arg(bare).succeeds();
    let node = Node::plain(&host);
    node.serve("ibv_rc_pingpong -e -n 10", &node, "ibv_rc_pingpong -e -n 10 127.0.0.1");
    assert!(
        node.serve("rdma_server -s 127.0.0.1", &node, "rdma_client -s 127.0.0.1").contains("end 0")
    );
}
