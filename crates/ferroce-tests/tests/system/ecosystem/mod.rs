//! The wider ecosystem, unmodified. `docs/compatibility.md` lists what these tests show.

mod conda;
mod iser;
mod loading;
mod netlink;
mod programs;
mod python_suite;
mod sysfs;
mod verbs;

use std::fs;

use ferroce_tests::{Host, reserve_cores};

/// The name of the host's first device. A test host has no RDMA devices but ours.
fn first_device(host: &Host) -> String {
    let list = host.rdma("ibv_devinfo -l").succeeds().stdout;
    list.lines().nth(1).expect("there is a device").trim().to_owned()
}

/// How many UDP datagrams the host has received.
fn datagrams(host: &Host) -> u64 {
    let counters = fs::read_to_string(format!("/proc/{}/net/snmp", host.id())).unwrap();
    let count = |table: &str, label| {
        table
            .lines()
            .find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
    };
    let counters6 = fs::read_to_string(format!("/proc/{}/net/snmp6", host.id())).unwrap();
    count(&counters, "Udp:").unwrap_or(0) + count(&counters6, "Udp6InDatagrams").unwrap_or(0)
}

/// Runs `work(server, client)` on one host, then between two, where RoCEv2 must carry it.
fn on_one_host_and_two(work: impl Fn(&Host, &Host)) {
    let _turn = reserve_cores();
    let (one, two) = Host::pair(1500);
    work(&one, &one);
    let before = datagrams(&one);
    work(&one, &two);
    assert!(datagrams(&one) > before, "nothing crossed the link as RoCEv2");
}
