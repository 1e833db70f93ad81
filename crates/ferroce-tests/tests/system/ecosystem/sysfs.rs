//! `/sys/class/infiniband`, `/dev/infiniband`, and machines without a PCI bus.

use ferroce_tests::{Host, c_program, reserve_cores};

use super::first_device;

fn shell(host: &Host, script: &str) -> String {
    let output = host.rdma("bash -ec").arg(script).env("FERROCE_LOG", "off").succeeds();
    assert_eq!(output.stderr, "");
    output.stdout
}

#[test]
fn ordinary_tools_read_a_device_as_the_kernel_shows_it() {
    let host = Host::new();
    let folder = format!("/sys/class/infiniband/{}", first_device(&host));
    let script = format!(
        "cd {folder}/ports/1; cat state link_layer pkeys/0 gid_attrs/{{types,ndevs}}/0
         ls {folder}/device/net/; ls -l {folder} >/dev/null
         test -c /dev/infiniband/$(ls {folder}/device/infiniband_verbs)
         find /sys/class/infiniband -name node_guid | wc -l"
    );
    assert_eq!(shell(&host, &script), "4: ACTIVE\nEthernet\n0xffff\nRoCE v2\neth0\neth0\n1\n");
}

#[test]
fn the_files_follow_the_addresses() {
    let host = Host::new();
    let gids = || shell(&host, "cat /sys/class/infiniband/*/ports/1/gids/*");
    let added = "0000:0000:0000:0000:0000:ffff:c612:0707";
    assert!(!gids().contains(added));
    host.root("ip address add 198.18.7.7/24 dev eth0").succeeds();
    assert!(gids().contains(added));
}

#[test]
fn other_paths_are_left_alone() {
    let host = Host::new();
    let script = "ls /sys/class/net /sys/class/infiniband_mad /sys/bus/pci 2>&1 || true
        umask 027; rm -f new; touch new; stat -c %a new; readlink /proc/self/root";
    assert_eq!(shell(&host, script), host.user("bash -ec").arg(script).succeeds().stdout);
}

#[test]
fn perftest_starts_on_a_machine_with_no_pci_bus() {
    let _turn = reserve_cores();
    let host = Host::new();
    host.root("sh -c")
        .arg("mount -t tmpfs none /sys/bus && mount -t tmpfs none /proc/bus")
        .succeeds();
    let unaided = host.user("ls /sys/bus/pci").output();
    assert!(!unaided.status.success(), "{unaided}");
    let server = host.rdma("ib_write_bw -F -n 10").serve();
    host.rdma("ib_write_bw -F -n 10 127.0.0.1").succeeds();
    server.succeeds();
}

#[test]
fn every_way_of_walking_finds_the_device() {
    let host = Host::new();
    let script = "cd /sys/class; cat infiniband/fe_eth0/ports/1/state
        cat /sys//class/./net/../infiniband/*/ports/*/link_layer
        ls /sys/class/net/eth0/device/infiniband; cat net/eth0/device/infiniband/*/parent";
    assert_eq!(shell(&host, script), "4: ACTIVE\nEthernet\nfe_eth0\neth0\n");
    host.rdma(c_program("sysfs_walk")).succeeds();
}

#[test]
fn a_look_up_does_not_build_the_tree_again() {
    let host = Host::new();
    let script = "for _ in {1..100}; do test -e /sys/class/infiniband/fe_eth0; done";
    let calls = host
        .rdma("bash -ec")
        .arg(script)
        .under("strace -e trace=utimensat,mkdir")
        .succeeds()
        .stderr;
    assert!(calls.matches("utimensat").count() < 10, "{calls}");
}

#[test]
fn counters_add_up_processes_that_run_and_that_have_ended() {
    let (host, other) = Host::pair(1500);
    let read = || -> Vec<u64> {
        let script = "cd /sys/class/infiniband/fe_eth0/ports/1; cat hw_counters/{sent,rcvd}_bytes counters/port_xmit_data";
        shell(&host, script).lines().map(|count| count.parse().unwrap()).collect()
    };
    assert_eq!(read(), [0; 3]);
    let mut server = host.rdma("rping -s -P -a 0.0.0.0 -S 10000").serve();
    let mut before = 0;
    for client in [&other, &host] {
        client.rdma(format!("rping -c -a {} -C 10 -S 10000", host.ipv4())).succeeds();
        let counts = read();
        assert!(counts[0] >= before + 100_000 && counts[1] >= before + 100_000, "{counts:?}");
        assert_eq!(counts[2], counts[0] / 4);
        before += 100_000;
    }
    assert!(server.is_running() && read()[0] >= 300_000);
}
