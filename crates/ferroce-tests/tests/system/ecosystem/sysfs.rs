//! `/sys/class/infiniband`, `/dev/infiniband`, and machines without a PCI bus.

use ferroce_tests::{Host, reserve_cores};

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
