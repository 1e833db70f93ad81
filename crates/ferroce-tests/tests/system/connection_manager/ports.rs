//! Ports that several processes of one host want.

use std::collections::BTreeSet;

use ferroce_tests::{Host, Signal};

use super::{assert_has, connect, hold, port_after, release, run, steps};

const SECOND: &str = "198.18.0.77";

fn add_second_address(host: &Host) {
    host.root(format!("ip address add {SECOND}/24 dev eth0")).succeeds();
}

fn ephemeral_ports(host: &Host, first: u16, last: u16) {
    let script = format!("echo {first} {last} >/proc/sys/net/ipv4/ip_local_port_range");
    host.root("sh -c").arg(script).succeeds();
}

#[test]
fn conflicts_between_processes_get_linuxs_errors() {
    let host = Host::new();
    add_second_address(&host);
    let own = host.ipv4();
    let _holder = hold(&host, format!("id tcp bind {own} 5001 id tcp bind 0.0.0.0 5002"));
    for (space, address, port, result) in [
        ("tcp", own.to_string().as_str(), 5001, "EADDRINUSE"),
        ("tcp", "0.0.0.0", 5001, "EADDRNOTAVAIL"),
        ("tcp", "::", 5001, "EADDRNOTAVAIL"),
        ("tcp", SECOND, 5001, "ok"),
        ("tcp", SECOND, 5002, "EADDRNOTAVAIL"),
        ("tcp", "0.0.0.0", 5002, "EADDRNOTAVAIL"),
        ("tcp", &host.ipv6().to_string(), 5002, "EADDRNOTAVAIL"),
        ("sctp", "0.0.0.0", 5002, "ok"),
        ("tcp", SECOND, 80, "EACCES"),
    ] {
        assert_has(
            &run(&host, format!("id {space} bind {address} {port}")),
            format!("bind {result}"),
        );
    }
}

#[test]
fn reuse_lets_processes_share_a_port_until_one_listens() {
    let host = Host::new();
    let bind = format!("bind {} 5001", host.ipv4());
    let sharer = hold(&host, format!("id tcp reuse {bind}"));
    let shared = run(&host, format!("id tcp reuse {bind} listen"));
    assert_eq!(shared, "bind ok, port 5001\nlisten EADDRINUSE\n");
    assert_has(&run(&host, format!("id tcp {bind}")), "bind EADDRINUSE");
    drop(sharer);

    let listener = hold(&host, format!("id tcp reuse {bind} listen"));
    assert_has(&listener.stdout(), "listen ok");
    assert_has(&run(&host, format!("id tcp reuse {bind}")), "bind EADDRINUSE");
    listener.signal(Signal::KILL);
    listener.wait();
    assert_has(&run(&host, format!("id tcp reuse {bind} listen")), "listen ok");
}

#[test]
fn of_processes_that_race_for_a_port_exactly_one_wins() {
    let host = Host::new();
    let mut racers = ["0.0.0.0", "::", "0.0.0.0", "198.18.0.1"].map(|address| {
        let binds = (5000..5100).map(|port| format!("id tcp bind {address} {port} "));
        steps(&host, format!("await start {} await never", binds.collect::<String>())).spawn()
    });
    racers.iter_mut().for_each(|racer| racer.wait_for_output("awaiting start"));
    release(&host, "start");
    racers.iter_mut().for_each(|racer| racer.wait_for_output("awaiting never"));
    let output = racers.map(|racer| (racer.stdout(), racer));
    let won = output.iter().flat_map(|(text, _)| text.lines()).filter(|line| line.contains(" ok"));
    let mut won: Vec<_> = won.map(|line| port_after(line, "bind")).collect();
    won.sort_unstable();
    assert_eq!(won, Vec::from_iter(5000..5100));
}

#[test]
fn two_processes_listen_on_one_port_at_two_addresses() {
    let (host, other) = Host::pair(1500);
    add_second_address(&host);
    let addresses = [host.ipv4().to_string(), SECOND.to_owned()];
    let servers = addresses.clone().map(|address| {
        steps(&host, format!("id tcp bind {address} 5001 listen {}", "serve ".repeat(4))).serve()
    });
    assert_eq!(connect(&other, host.ipv6(), 5001), "REJECTED 28");
    assert_eq!(connect(&host, host.ipv6(), 5001), "REJECTED 28");
    assert_eq!(connect(&other, SECOND, 5002), "REJECTED 8");
    assert_eq!(connect(&host, SECOND, 5002), "REJECTED 8");
    for client in [&other, &host, &host, &other] {
        for address in &addresses {
            assert_eq!(connect(client, address, 5001), "ESTABLISHED 0");
        }
    }
    for (server, address) in servers.into_iter().zip(addresses) {
        let output = server.succeeds().stdout;
        assert_eq!(output.matches(&format!(" to {address} on ")).count(), 4, "{output}");
    }
}

#[test]
fn a_client_follows_a_port_from_one_process_to_the_next() {
    let host = Host::loopback_only();
    let listen = "id tcp bind 127.0.0.1 5001 listen";
    let line = format!("{listen} await leave destroy await never");
    let mut first = steps(&host, line).serve();
    // The first process lives on, so the client's memory of it is stale but not dead.
    let mut second = steps(&host, format!("await take {listen} serve")).spawn();
    let line = "id tcp connect 127.0.0.1 5001 await again id tcp connect 127.0.0.1 5001";
    let mut client = steps(&host, line).spawn();
    client.wait_for_output("connect ok");
    release(&host, "leave");
    first.wait_for_output("destroy ok");
    release(&host, "take");
    second.wait_for_output("listen ok");
    release(&host, "again");
    assert_has(&client.succeeds().stdout, "id 2: ESTABLISHED 0");
    second.succeeds();
}

#[test]
fn processes_get_different_ephemeral_ports_until_none_is_left() {
    let host = Host::loopback_only();
    ephemeral_ports(&host, 40000, 40047);
    let binds = "id tcp bind 127.0.0.1 0 ".repeat(16);
    let holders = [(); 3].map(|()| hold(&host, &binds));
    let output = holders.each_ref().map(|holder| holder.stdout()).concat();
    let ports = output.lines().filter(|line| line.starts_with("bind ok"));
    let ports: BTreeSet<_> = ports.map(|line| port_after(line, "bind")).collect();
    assert_eq!(ports, (40000..=40047).collect());
    assert_has(&run(&host, "id tcp bind 127.0.0.1 0"), "bind EADDRNOTAVAIL");
}

#[test]
fn an_unused_port_in_another_processs_block_can_be_bound() {
    let host = Host::loopback_only();
    ephemeral_ports(&host, 40000, 40001);
    let bind = "id tcp bind 127.0.0.1 0";
    let mut owner = steps(&host, format!("{bind} listen await more {bind}")).spawn();
    owner.wait_for_output("awaiting more");
    let used = port_after(&owner.stdout(), "bind ok");
    assert_has(&run(&host, format!("id tcp bind 127.0.0.1 {used}")), "bind EADDRINUSE");
    let holder = hold(&host, format!("id tcp bind 127.0.0.1 {}", used ^ 1));
    assert_has(&holder.stdout(), "bind ok");
    release(&host, "more");
    assert_has(&owner.succeeds().stdout, "bind EADDRNOTAVAIL");
}

#[test]
fn a_request_for_an_ephemeral_port_that_never_listens_is_refused_in_the_end() {
    let (one, two) = Host::pair(1500);
    let owner = hold(&one, "id tcp bind 0.0.0.0 0");
    let port = port_after(&owner.stdout(), "bind ok");
    for client in [&one, &two] {
        assert_eq!(super::connect(client, one.ipv4(), port), "REJECTED 8");
    }
}
