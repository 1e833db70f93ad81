//! Interfaces and addresses that come and go.

use ferroce_tests::{Host, wait_until};

use super::{assert_has, connect, release, steps};

fn shell(host: &Host, script: &str) {
    host.root("sh -c").arg(script).succeeds();
}

/// The listener's process hears of a change a moment after the command that made it returns.
fn connect_once_known(host: &Host, address: &str) {
    wait_until("the listener has the address", || connect(host, address, 5001) == "ESTABLISHED 0");
}

#[test]
fn a_wildcard_listener_takes_new_devices_and_addresses() {
    let host = Host::loopback_only();
    let server = steps(&host, "devices id tcp bind :: 5001 listen serve serve devices").serve();
    shell(
        &host,
        "ip link add new0 type veth peer name new1 && ip link set new0 up && ip link set new1 up \
         && ip address add 198.19.0.1/24 dev new0",
    );
    connect_once_known(&host, "198.19.0.1");
    shell(&host, "ip address add fd00:19::1/64 dev new0 nodad");
    connect_once_known(&host, "fd00:19::1");
    let output = server.succeeds().stdout;
    assert!(output.starts_with("devices: fe_lo\n"), "{output}");
    assert_has(&output, "to 198.19.0.1 on fe_new0");
    assert_has(&output, "to fd00:19::1 on fe_new0");
    assert_has(output.lines().last().unwrap(), " fe_new0");
}

#[test]
fn removing_an_interface_ends_its_ids_and_spares_wildcard_listeners() {
    let (host, other) = Host::pair(1500);
    let address = host.ipv4();
    let line = format!(
        "id tcp bind 0.0.0.0 5001 listen id tcp bind {address} 5002 listen serve \
         await removed event event listen async destroy devices serve"
    );
    let mut server = steps(&host, line).spawn();
    server.wait_until("both listen", |server| server.stdout().matches("listen ok").count() == 2);
    let _client = super::hold(&other, format!("id tcp connect {address} 5002"));
    server.wait_for_output("awaiting removed");
    shell(&host, "ip link delete eth0");
    release(&host, "removed");
    server.wait_for_output("devices:");
    assert_eq!(connect(&host, "127.0.0.1", 5001), "ESTABLISHED 0");
    let output = server.succeeds().stdout;
    assert_has(&output, "id 2: DEVICE_REMOVAL 0\nid 2: DEVICE_REMOVAL 0\nlisten ENXIO\nasync: ");
    assert_has(&output, "destroy ok\ndevices: fe_lo\nid 1: CONNECT_REQUEST");
}

#[test]
fn addresses_and_carriers_raise_port_events() {
    let (host, other) = Host::pair(1500);
    let line = format!("id tcp bind {} 5001 await added async async async async", host.ipv4());
    let mut watcher = steps(&host, line).spawn();
    watcher.wait_for_output("awaiting added");
    release(&host, "added");
    for (place, change, count, event) in [
        (&host, "ip address add 198.18.0.77/24 dev eth0", 1, "GID table change"),
        (&host, "ip address delete 198.18.0.77/24 dev eth0", 2, "GID table change"),
        (&other, "ip link set eth0 down", 1, "port error"),
        (&other, "ip link set eth0 up", 1, "port active"),
    ] {
        shell(place, change);
        watcher.wait_until(change, |watcher| watcher.stdout().matches(event).count() == count);
    }
    watcher.succeeds();
    assert_has(&super::run(&host, "id tcp bind 198.18.0.77 5001"), "bind EADDRNOTAVAIL");
}
