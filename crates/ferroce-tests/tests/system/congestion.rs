//! Traffic between hosts over slow links, with congestion marks, and to peers that are not there.

use ferroce_tests::{Host, Process, Signal, c_program, reserve_cores, wait_until};

/// Starts a perftest program on both hosts, the server first.
fn start(server: &Host, client: &Host, line: &str) -> [Process; 2] {
    [server.rdma(line).serve(), client.rdma(format!("{line} {}", server.ipv4())).spawn()]
}

fn finish(ends: [Process; 2]) {
    ends.into_iter().rev().for_each(|end| drop(end.succeeds()));
}

/// Counts the packets that pass each `(hook, rule)` of `host`.
fn count(host: &Host, rules: &[(&str, &str)]) {
    for (index, (hook, rule)) in rules.iter().enumerate() {
        let script = format!(
            "add table ip seen; add counter ip seen c{index}; \
             add chain ip seen r{index} {{ type filter hook {hook} priority {index}; }}; \
             add rule ip seen r{index} {rule} counter name c{index}"
        );
        host.root("nft").arg(script).succeeds();
    }
}

fn counted(host: &Host, index: usize) -> u64 {
    let shown = host.root(format!("nft list counter ip seen c{index}")).succeeds().stdout;
    shown.split_whitespace().skip_while(|word| *word != "packets").nth(1).unwrap().parse().unwrap()
}

#[test]
fn many_queue_pairs_read_over_a_slow_link_with_a_shallow_queue() {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
    server.root("tc qdisc add dev eth0 root tbf rate 400mbit burst 32k latency 2ms").succeeds();
    finish(start(&server, &client, "ib_read_bw -F -q 128 -n 5 -t 2 -s 32768"));
}

#[test]
fn unreliable_messages_wait_for_a_slow_interface() {
    let _cores = reserve_cores();
    // More than any socket holds. The server ends only if every message arrives.
    for options in ["-c UC -s 65536 -n 300 -r 512", "-c UD -s 1024 -n 12000 -r 16000"] {
        let (server, client) = Host::pair(1500);
        // A veth pair delivers on the core that sends, so a queue that two cores serve reorders packets.
        server.root("sh -c").arg("echo 1 >/sys/class/net/eth0/queues/rx-0/rps_cpus").succeeds();
        // Slow enough for a debug build that shares its core, since nothing waits for a receiver.
        client.root("tc qdisc add dev eth0 root tbf rate 30mbit burst 64k limit 100m").succeeds();
        finish(start(&server, &client, &format!("ib_send_bw -F {options}")));
    }
}

#[test]
fn a_mark_is_answered_with_a_cnp_and_never_sent_back() {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
    server.disable_offloads();
    let mark = ("prerouting", "udp dport 4791 ip ecn ect0 ip ecn set ce");
    count(&server, &[mark, ("output", "udp dport 4791 ip ecn ce")]);
    count(&client, &[("input", "udp dport 4791 @th,64,8 0x81")]);
    // The traffic class has both ECN bits set.
    finish(start(&server, &client, "ib_write_bw -F -R -T 107 -n 20"));
    assert!(counted(&server, 0) > 0 && counted(&client, 0) > 0);
    assert_eq!(counted(&server, 1), 0);
}

#[test]
fn requests_wait_for_a_peer_that_is_stopped_for_longer_than_all_retries() {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
    client.root("tc qdisc add dev eth0 root tbf rate 200mbit burst 64k latency 20ms").succeeds();
    count(&server, &[("input", "udp dport 4791"), ("input", "tcp dport > 61439 tcp flags syn")]);
    let ends = start(&server, &client, "ib_write_bw -F -n 600");
    wait_until("data flows", || counted(&server, 0) > 10);
    ends[0].signal(Signal::STOP);
    // The retries last half a second, and the last of these knocks comes after more than one.
    let before = counted(&server, 1);
    wait_until("the client has kept asking", || counted(&server, 1) >= before + 7);
    ends[0].signal(Signal::CONT);
    finish(ends);
}

#[test]
fn datagrams_for_hosts_that_are_off_cost_none_for_one_that_is_on() {
    let (sender, live) = Host::pair(1500);
    count(&live, &[("input", "udp dport 4791 udp length > 1000")]);
    live.disable_offloads();
    sender.disable_offloads();
    // Number 0x11 is no ferroce process's, so those datagrams wait for ARP in the kernel.
    for (round, qp_number) in [(1, "0x11"), (2, "0x5001")] {
        sender.rdma(format!("{} {qp_number}", c_program("absent_hosts"))).succeeds();
        wait_until("all have arrived", || counted(&live, 0) == 100 * round);
    }
}
