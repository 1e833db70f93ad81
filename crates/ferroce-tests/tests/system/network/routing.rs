//! The device, source address, MTU and GUID of a connection.

use ferroce_tests::{Host, c_program, wait_until};

use super::{ping, shell};

/// Adds a second cable, `eth1` at both ends.
fn add_cable(one: &Host, two: &Host) {
    shell(one, format!("ip link add eth1 up type veth peer name eth1 netns {}", two.id()));
    shell(two, "ip link set eth1 up; sysctl -qw net.ipv4.conf.{all,eth0,eth1}.rp_filter=0");
    shell(one, "sysctl -qw net.ipv4.conf.{all,eth0,eth1}.rp_filter=0");
    wait_until("eth1 is up", || {
        [one, two].iter().all(|it| shell(it, "ip link show eth1").contains("state UP"))
    });
}

#[test]
fn both_rails_in_one_subnet_answer() {
    let (switch, server) = Host::pair(1500);
    add_cable(&switch, &server);
    shell(
        &switch,
        "ip link add br0 up type bridge; ip address flush eth0; ip address add 198.18.0.1/24 dev br0
         ip link set eth0 master br0; ip link set eth1 master br0",
    );
    shell(
        &server,
        "ip address add 198.18.0.3/24 dev eth1; sysctl -qw net.ipv4.conf.all.arp_{ignore=1,announce=2}",
    );
    ping(&server, &switch, "198.18.0.2", "");
    ping(&server, &switch, "198.18.0.3", "");
    ping(&switch, &server, "198.18.0.1", "-I 198.18.0.3");
}

#[test]
fn an_address_answers_through_another_interface() {
    let (client, server) = Host::pair(1500);
    shell(&server, "ip link add br0 up type bridge; ip address add 198.18.5.1/24 dev br0");
    shell(&client, "ip route add 198.18.5.0/24 via 198.18.0.2");
    ping(&server, &client, "198.18.5.1", "");
    ping(&client, &server, "198.18.0.1", "-I 198.18.5.1");
}

#[test]
fn an_address_on_loopback_works_in_both_roles() {
    let (one, two) = Host::pair(1500);
    shell(
        &one,
        "ip address add 198.18.7.1/32 dev lo; ip route add 198.18.0.2 dev eth0 src 198.18.7.1",
    );
    shell(&two, "ip route add 198.18.7.1 via 198.18.0.1");
    ping(&one, &two, "198.18.7.1", "");
    ping(&two, &one, "198.18.0.2", "");
}

#[test]
fn the_narrower_direction_sets_the_mtu() {
    let (one, two) = Host::pair(9000);
    shell(&one, "ip route add 198.18.0.2 dev eth0 mtu 1500");
    ping(&one, &two, one.ipv4(), "");
    ping(&two, &one, two.ipv4(), "");
    shell(&one, "ip link set eth0 mtu 1400");
    ping(&one, &two, one.ipv6(), "");
}

#[test]
fn hosts_with_one_hardware_address_have_their_own_guids() {
    let (one, two) = Host::pair(1500);
    let guid = |host: &Host| {
        shell(host, "ip link set eth0 address 00:16:3e:00:aa:01");
        host.rdma("cat /sys/class/infiniband/fe_eth0/node_guid").succeeds().stdout
    };
    assert_ne!(guid(&one), guid(&two));
    assert_eq!(guid(&one), guid(&one));
}

#[test]
fn rules_by_interface_and_by_source_are_followed() {
    for rule in ["oif eth0", "from 198.18.0.1"] {
        let (ruled, other) = Host::pair(1500);
        shell(
            &ruled,
            format!(
                "ip route delete 198.18.0.0/24; ip route add 198.18.0.0/24 dev eth0 table 100
                 ip rule add {rule} lookup 100; sysctl -qw net.ipv4.conf.{{all,eth0}}.rp_filter=0"
            ),
        );
        ping(&other, &ruled, other.ipv4(), "-I 198.18.0.1");
        ping(&ruled, &other, ruled.ipv4(), "");
    }
}

#[test]
fn more_addresses_answer_than_the_gid_table_holds() {
    let (server, client) = Host::pair(1500);
    shell(&server, "printf 'address add 198.19.%s/16 dev eth0\\n' {0,1}.{1..200} | ip -batch -");
    shell(&client, "ip route add 198.19.0.0/16 dev eth0");
    ping(&server, &client, "198.19.0.200", "");
    ping(&server, &client, "198.19.1.200", "");
    ping(&client, &server, client.ipv4(), "-I 198.19.1.199");
}

#[test]
fn it_connects_where_netlink_is_forbidden_or_partial() {
    let (one, two) = Host::pair(1500);
    shell(&one, "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0");
    for denied in ["socket", "groups"] {
        let confined =
            |line: String| one.rdma(line).under(format!("{} {denied}", c_program("no_netlink")));
        let list = confined("ibv_devinfo -l".into()).succeeds().stdout;
        assert_eq!(list.split_whitespace().collect::<Vec<_>>(), ["1", "HCA", "found:", "fe_eth0"]);
        for (peer, address) in [
            (&two, one.ipv4().to_string()),
            (&two, one.ipv6().to_string()),
            (&one, "127.0.0.1".into()),
        ] {
            let server = confined(format!("rping -s -a {address} -C 2 -S 20000 -V")).serve();
            peer.rdma(format!("rping -c -a {address} -C 2 -S 20000 -V")).succeeds();
            server.succeeds();
        }
        let server = two.rdma("rping -s -a 0.0.0.0 -C 2 -V").serve();
        confined(format!("rping -c -a {} -C 2 -V", two.ipv4())).succeeds();
        server.succeeds();
    }
}
