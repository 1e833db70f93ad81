//! Connections between hosts that have other processes, other users, or a firewall.

use ferroce_tests::{Host, Process, Signal};

use super::{assert_has, connect, hold, steps};

const USERS: [u32; 2] = [65534, 61002];

fn rping_server(host: &Host, user: u32, port: u16) -> Process {
    host.rdma(format!("rping -s -a 0.0.0.0 -p {port} -C 20 -S 5000 -V")).as_user(user).serve()
}

fn rping(client: &Host, user: u32, (server, port): (&Host, u16)) {
    let line = format!("rping -c -a {} -p {port} -C 20 -S 5000 -V", server.ipv4());
    client.rdma(line).as_user(user).succeeds();
}

#[test]
fn a_host_that_runs_no_rdma_program_refuses() {
    let (empty, client) = Host::pair(1500);
    assert_eq!(connect(&client, empty.ipv4(), 5001), "REJECTED 8");
    assert_eq!(connect(&client, empty.ipv6(), 5001), "REJECTED 8");
}

#[test]
fn stopped_and_departing_siblings_hold_up_no_connection() {
    for has_firewall in [false, true] {
        let (server, client) = Host::pair(1500);
        let [stopped, leaving] =
            [5001, 5002].map(|port| hold(&server, format!("id tcp bind 0.0.0.0 {port} listen")));
        let listener = rping_server(&server, USERS[0], 5003);
        stopped.signal(Signal::STOP);
        if has_firewall {
            [&server, &client].into_iter().for_each(Host::pass_only_roce);
        } else {
            drop(leaving);
        }
        rping(&client, USERS[0], (&server, 5003));
        listener.succeeds();
    }
}

#[test]
fn each_user_of_a_host_is_reached_while_the_first_is_stopped() {
    let (one, two) = Host::pair(1500);
    let firsts = [&one, &two].map(|host| hold(host, "id tcp bind 0.0.0.0 5001 listen"));
    firsts.iter().for_each(|first| first.signal(Signal::STOP));
    for (server_user, client_user) in [(1, 1), (1, 0), (0, 1)] {
        let listener = rping_server(&one, USERS[server_user], 5002);
        rping(&two, USERS[client_user], (&one, 5002));
        listener.succeeds();
    }
}

#[test]
fn behind_a_firewall_a_second_user_is_told_which_ports_to_open() {
    let (server, client) = Host::pair(1500);
    [&server, &client].into_iter().for_each(Host::pass_only_roce);
    let _holders = [&server, &client].map(|host| hold(host, "id tcp bind 0.0.0.0 5001 listen"));
    let second = steps(&client, format!("id tcp connect {} 5001", server.ipv4())).as_user(USERS[1]);
    let output = second.env("FERROCE_LOG", "warn").succeeds();
    assert_has(&output.stdout, "UNREACHABLE");
    assert_has(&output.stderr, "61000 to 65535");
}

#[test]
fn a_killed_peer_is_found_out_with_or_without_a_sibling() {
    for has_sibling in [false, true] {
        let (server, client) = Host::pair(1500);
        let sibling = has_sibling.then(|| hold(&server, "id tcp bind 0.0.0.0 5002 listen"));
        sibling.iter().for_each(|sibling| sibling.signal(Signal::STOP));
        let mut listener =
            steps(&server, "id tcp bind 0.0.0.0 5001 listen serve await never").serve();
        let survivor =
            steps(&client, format!("id tcp connect {} 5001 event", server.ipv4())).spawn();
        listener.wait_for_output("awaiting never");
        listener.signal(Signal::KILL);
        assert_has(&survivor.succeeds().stdout, "id 1: DISCONNECTED 0");
    }
}
