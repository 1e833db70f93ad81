//! Peers that end without disconnecting.

use ferroce_tests::{Host, Signal};

use super::{assert_has, hold, run, steps};

const LISTEN: &str = "id tcp bind 0.0.0.0 5001 listen";

#[test]
fn killing_a_local_server_disconnects_its_client() {
    let host = Host::loopback_only();
    let mut server = steps(&host, format!("{LISTEN} serve await never")).serve();
    let client = steps(&host, "id tcp connect 127.0.0.1 5001 event destroy").spawn();
    server.wait_for_output("awaiting never");
    server.signal(Signal::KILL);
    assert_has(&client.succeeds().stdout, "ESTABLISHED 0\nid 1: DISCONNECTED 0\ndestroy ok");
}

#[test]
fn killing_a_local_client_disconnects_its_server() {
    let host = Host::loopback_only();
    let mut server = steps(&host, format!("{LISTEN} serve event destroy")).serve();
    let client = hold(&host, "id tcp connect 127.0.0.1 5001");
    server.wait_for_output("ESTABLISHED");
    client.signal(Signal::KILL);
    assert_has(&server.succeeds().stdout, "ESTABLISHED 0\nid 1: DISCONNECTED 0\ndestroy ok");
}

#[test]
fn killing_a_server_that_has_not_answered_refuses_the_request() {
    let host = Host::loopback_only();
    let mut server = steps(&host, format!("{LISTEN} event await never")).serve();
    let client = steps(&host, "id tcp connect 127.0.0.1 5001").spawn();
    server.wait_for_output("awaiting never");
    server.signal(Signal::KILL);
    assert_has(&client.succeeds().stdout, "id 1: REJECTED 28");
}

#[test]
fn a_process_that_exits_disconnects_from_other_hosts() {
    let (host, other) = Host::pair(1500);
    let server = steps(&host, format!("{LISTEN} serve event")).serve();
    run(&other, format!("id tcp connect {} 5001", host.ipv4()));
    assert_has(&server.succeeds().stdout, "id 1: DISCONNECTED 0");
}
