//! iproute2's `rdma`, which asks through RDMA netlink.

use ferroce_tests::{Host, c_program};

#[track_caller]
fn assert_shows(host: &Host, command: &str, parts: &[&str]) {
    let output = host.rdma(format!("rdma {command}")).succeeds();
    assert!(
        parts.iter().all(|part| output.stdout.contains(part)) && output.stderr.is_empty(),
        "{output}"
    );
    let json = host.rdma(format!("rdma -j {command}")).succeeds().stdout;
    host.user("python3 -c")
        .arg("import json, sys; assert json.loads(sys.argv[1])")
        .arg(json)
        .succeeds();
}

#[test]
fn it_shows_devices_and_links_and_changes_none() {
    let host = Host::new();
    assert_shows(
        &host,
        "link",
        &["link fe_eth0/1 state ACTIVE physical_state LINK_UP netdev eth0"],
    );
    assert_shows(
        &host,
        "-d dev show fe_eth0",
        &["fe_eth0: node_type ca", "node_guid", "MEM_WINDOW"],
    );
    assert_shows(&host, "statistic show", &["link fe_eth0/1 sent_bytes 0 rcvd_bytes 0"]);
    let refused = host.rdma("rdma link delete fe_eth0").output();
    assert!(!refused.status.success() && refused.stderr.contains("not supported"), "{refused}");
}

#[test]
fn it_shows_the_objects_of_running_processes() {
    let (host, other) = Host::pair(1500);
    let steps = c_program("cm_steps");
    let mut server =
        host.rdma(format!("{steps} id tcp bind 0.0.0.0 5001 listen serve await never")).serve();
    let _client =
        other.rdma(format!("{steps} id tcp connect {} 5001 await never", host.ipv4())).spawn();
    server.wait_for_output("ESTABLISHED");
    let owner = format!("pid {} comm cm_steps", server.id());
    assert_shows(&host, "resource", &["fe_eth0: pd 1 cq 2 qp 1 cm_id 2 mr 0 ctx 1 srq 0"]);
    assert_shows(&host, "resource show qp", &["type RC state RTS", &owner]);
    assert_shows(
        &host,
        "resource show cm_id",
        &["state LISTEN ps TCP", "src-addr 198.18.0.1:5001 dst-addr 198.18.0.2:"],
    );
    for kind in ["pd", "cq", "ctx"] {
        assert_shows(&host, &format!("resource show {kind}"), &[&owner]);
    }
}

#[test]
fn a_list_may_be_longer_than_the_socket_holds() {
    let host = Host::new();
    let hoard = "import signal; from pyverbs import device, mr, pd
domain = pd.PD(device.Context(name='fe_eth0')); held = [mr.MR(domain, 8, 0) for _ in range(9000)]
print('holding', flush=True); signal.pause()";
    let mut holder = host.rdma("/usr/bin/python3 -c").arg(hoard).spawn();
    holder.wait_for_output("holding");
    assert_eq!(
        host.rdma("rdma resource show mr").succeeds().stdout.matches("mrlen 8 ").count(),
        9000
    );
}
