//! Who can reach a listener.

use std::net::UdpSocket;

use ferroce_tests::Host;

use super::{assert_has, connect, hold, steps};

#[test]
fn one_process_listens_on_one_port_in_two_namespaces() {
    let (one, one_peer) = Host::pair(1500);
    let (two, two_peer) = Host::pair(1500);
    let listen = "id tcp bind 0.0.0.0 5001 listen";
    let line = format!("{listen} enter {} {listen} {}", two.namespace_path(), "serve ".repeat(4));
    let mut server = steps(&one, line).as_user(0).spawn();
    server.wait_until("both listen", |server| server.stdout().matches("listen ok").count() == 2);
    // Both links have the same addresses, so only the namespace tells the requests apart.
    for client in [&two_peer, &one_peer, &one, &two] {
        assert_eq!(connect(client, one.ipv4(), 5001), "ESTABLISHED 0");
    }
    let output = server.succeeds().stdout;
    let requests = output.lines().filter(|line| line.contains("CONNECT_REQUEST"));
    let expected = [(2, 2), (1, 2), (1, 1), (2, 1)].map(|(id, peer)| {
        format!("id {id}: CONNECT_REQUEST 0 from 198.18.0.{peer} to 198.18.0.1 on fe_eth0")
    });
    assert_eq!(requests.collect::<Vec<_>>(), expected);
}

#[test]
fn unconnected_namespaces_cannot_reach_each_other() {
    let (server, client, isolated) = (Host::new(), Host::new(), Host::loopback_only());
    let _listener = hold(&server, "id tcp bind 0.0.0.0 5001 listen");
    assert_eq!(connect(&client, server.ipv4(), 5001), "REJECTED 8");
    assert_eq!(connect(&client, "127.0.0.1", 5001), "REJECTED 8");
    assert_eq!(connect(&isolated, server.ipv4(), 5001), "resolve ENETUNREACH");
}

#[test]
fn a_loopback_listener_stays_off_the_network() {
    let (server, client) = Host::pair(1500);
    let listener = steps(&server, "id tcp bind 127.0.0.1 5001 listen serve").serve();
    drop(server.enter(|| UdpSocket::bind("0.0.0.0:4791")).expect("the RoCE port is closed"));
    // Even when another process receives from the network for it.
    let _other = hold(&server, "id tcp bind 0.0.0.0 5002 listen");
    assert_eq!(connect(&client, server.ipv4(), 5001), "REJECTED 8");
    assert_eq!(connect(&server, "127.0.0.1", 5001), "ESTABLISHED 0");
    assert_has(&listener.succeeds().stdout, "from 127.0.0.1 to 127.0.0.1 on fe_eth0");
}

#[test]
fn a_link_local_listener_is_reached_through_its_scope() {
    let (server, client) = Host::pair(1500);
    server.root("ip address add fe80::18/64 dev eth0 nodad").succeeds();
    let listener = steps(&server, "id tcp bind fe80::18%eth0 5001 listen serve serve").serve();
    assert_eq!(connect(&client, "fe80::18%eth0", 5001), "ESTABLISHED 0");
    assert_eq!(connect(&server, "fe80::18%eth0", 5001), "ESTABLISHED 0");
    assert_eq!(listener.succeeds().stdout.matches("to fe80::18%eth0 on fe_eth0").count(), 2);
}
