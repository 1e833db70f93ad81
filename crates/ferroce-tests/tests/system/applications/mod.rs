//! Today's applications with their default settings. `scripts/applications` installs and runs those
//! that are ignored here.

mod ceph;
mod mpi;
mod transfers;
mod valkey;

use ferroce_tests::{Host, reserve_cores};

/// Where `scripts/install-applications` puts them.
const INSTALLED: &str = "/var/cache/ferroce";

/// Two machines, which each have a bridge for containers with the same address.
fn cluster() -> (Host, Host) {
    let (one, two) = Host::pair(1500);
    for (host, name) in [(&one, "one"), (&two, "two")] {
        host.become_a_machine(name);
        let bridge = "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
            ip link add veth0a1b2c3 up master docker0 type veth peer name inside; ip link set inside up";
        host.root("sh -ec").arg(bridge).succeeds();
    }
    (one, two)
}

/// How many bytes have passed the host's device, in either direction.
fn carried(host: &Host) -> u64 {
    let folder = "/sys/class/infiniband/fe_eth0/ports/1/hw_counters";
    let counts =
        host.rdma(format!("cat {folder}/sent_bytes {folder}/rcvd_bytes")).succeeds().stdout;
    counts.lines().map(|count| count.parse::<u64>().unwrap()).sum()
}

/// Runs `work(server, client)` on one host, then between two. At least so many bytes must pass the
/// client's device in each run. Programs that have shared memory of their own need none on one host.
fn on_one_host_and_two(least: [u64; 2], work: impl Fn(&Host, &Host)) {
    let _turn = reserve_cores();
    let (one, two) = cluster();
    for (client, least) in [&one, &two].into_iter().zip(least) {
        let before = carried(client);
        work(&one, client);
        let bytes = carried(client) - before;
        assert!(bytes >= least, "only {bytes} bytes went over ferroce, of {least}");
    }
}
