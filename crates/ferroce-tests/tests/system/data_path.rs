//! The cases of `c/data_path`, on each kind of link.

use std::net::IpAddr;

use ferroce_tests::{Host, Linux, UNPRIVILEGED_USER, c_program, reserve_cores};

fn run(target: &Host, requester: &Host, address: impl Into<IpAddr>, options: &str) {
    run_as(UNPRIVILEGED_USER, target, requester, address.into(), options);
}

fn run_as(target_user: u32, target: &Host, requester: &Host, address: IpAddr, options: &str) {
    let line = |role| format!("{} {role} {address} {options}", c_program("data_path"));
    let target = target.rdma(line("target")).as_user(target_user).limit_seconds(240).serve();
    requester.rdma(line("requester")).limit_seconds(240).succeeds();
    target.succeeds();
}

#[test]
fn on_one_host() {
    let _cores = reserve_cores();
    let host = Host::new();
    run(&host, &host, host.ipv4(), "");
}

/// Neither process may read the other's memory, so large messages go through the ring too.
#[test]
fn between_two_users_of_one_host() {
    let _cores = reserve_cores();
    let host = Host::loopback_only();
    run_as(UNPRIVILEGED_USER - 1, &host, &host, [127, 0, 0, 1].into(), "");
}

#[test]
fn between_hosts() {
    let _cores = reserve_cores();
    let (target, requester) = Host::pair(1500);
    run(&target, &requester, target.ipv4(), "");
}

#[test]
fn between_hosts_on_ipv6_with_large_packets() {
    let _cores = reserve_cores();
    let (target, requester) = Host::pair(9000);
    run(&target, &requester, target.ipv6(), "");
}

#[test]
fn transfers_survive_lost_packets() {
    let _cores = reserve_cores();
    let (target, requester) = Host::pair(1500);
    for host in [&target, &requester] {
        host.disable_offloads();
        host.lose_packets(2);
    }
    for case in
        ["send_sizes", "write_sizes", "read_sizes", "atomics", "placement", "mixed_operations"]
    {
        run(&target, &requester, target.ipv4(), case);
    }
    assert!(target.lost_packets() > 0 && requester.lost_packets() > 0);
}

#[test]
fn with_linux_as_the_target() {
    let linux = Linux::shared();
    run(&linux.guest, &linux.host, linux.guest.ipv4(), "--soft-roce");
    // The guest's kernel has FLUSH, though its libibverbs cannot post one.
    run(&linux.guest, &linux.host, linux.guest.ipv4(), "placement_flush");
}

#[test]
fn with_linux_as_the_requester() {
    let linux = Linux::shared();
    run(&linux.host, &linux.guest, linux.host.ipv4(), "--soft-roce");
}
