//! What a subnet file changes: ports, partitions, Q_Keys and alternate paths.

use ferroce_tests::{Capture, Host, c_program, reserve_cores};

use super::Node;

fn add_address(host: &Host, address: &str) {
    host.root(format!("ip address add {address}/24 dev eth0")).succeeds();
}

#[test]
fn a_port_reports_what_the_file_says() {
    let host = Host::new();
    let file = "\u{feff}mtu = 512\r\nrate = 100\r\n[[partition]]\r\npkey = 0XAb\r\n\
                [[port]]\r\naddress = '198.18.0.1'\r\nlid = 77\r\nguid = 0x100001\r\n";
    let shown = Node::with_file(&host, file).job("ibv_devinfo -v -d fe_eth0").succeeds().stdout;
    let shown = shown.split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in [
        "link_layer: InfiniBand",
        "port_lid: 77",
        "active_mtu: 512",
        "pkey_tbl_len: 2",
        "25.0 Gbps",
        "fe80:0000:0000:0000:0000:0000:0010:0001",
        "AUTO_PATH_MIG",
    ] {
        assert!(shown.contains(fact), "no {fact}: {shown}");
    }
}

#[test]
fn a_mistake_stops_the_program_from_starting() {
    let host = Host::loopback_only();
    let broken = Node::with_file(&host, "mtu = 1024\n\n[[partition]]\npkey = 1\nqky = 2\n");
    for (job, cause) in [
        (broken.job("echo started"), "subnet.toml, line 5: unknown key `qky`"),
        (host.ferroce("run --subnet absent.toml -- echo started"), "absent.toml"),
        (host.ferroce("run --link roce --subnet x -- echo started"), "needs the link infiniband"),
        (host.rdma("echo started").env("FERROCE_LINK", "ib"), "not roce or infiniband"),
    ] {
        let output = job.output();
        assert_eq!((output.status.code(), &*output.stdout), (Some(125), ""), "{output}");
        assert!(output.stderr.contains(cause), "{output}");
    }
}

#[test]
fn ip_addresses_reach_only_their_own_partition() {
    let (_cores, (one, two)) = (reserve_cores(), Host::pair(1500));
    for network in [1, 2] {
        add_address(&one, &format!("198.18.{network}.1"));
        add_address(&two, &format!("198.18.{network}.2"));
    }
    let file = "partition = [{ pkey = 1, ipoib = '198.18.1.0/24' }, { pkey = 2, ipoib = '198.18.2.0/24' }]";
    let (server, client) = (Node::with_file(&one, file), Node::with_file(&two, file));
    one.disable_offloads();
    two.disable_offloads();
    let capture = Capture::start(&one);
    for network in [1, 2] {
        let line = |role| format!("rping {role} -a 198.18.{network}.1 -C 3 -V");
        server.serve(&line("-s"), &client, &line("-c"));
    }
    let packets = capture.finish();
    let mut keys =
        packets.fields("infiniband.bth.destqp != 1", &["ip.dst", "infiniband.bth.p_key"]);
    keys.sort();
    keys.dedup();
    let expected = [
        ["198.18.1.1", "32769"],
        ["198.18.1.2", "32769"],
        ["198.18.2.1", "32770"],
        ["198.18.2.2", "32770"],
    ];
    assert_eq!(keys, expected);

    let _listener = server.job("ucmatose").serve();
    let across = client.job("ucmatose -b 198.18.1.2 -s 198.18.2.1").output();
    assert!(across.stdout.contains("RDMA_CM_EVENT_ADDR_ERROR, error: -110"), "{across}");
}

/// Each side has a file of its own, so that on one host too their second P_Keys differ.
#[test]
fn queue_pairs_hear_only_their_partition_and_need_a_full_member() {
    let (_cores, (one, two)) = (reserve_cores(), Host::pair(1500));
    let (full, limited, other) =
        ("pkey = 1", "pkey = 1\nlimited = '0.0.0.0/0'\nfull = []", "pkey = 2");
    for client_host in [&one, &two] {
        for (ours, theirs, works) in
            [(full, limited, true), (limited, limited, false), (full, other, false)]
        {
            let node =
                |host, partition| Node::with_file(host, &format!("[[partition]]\n{partition}"));
            let line = "ib_write_bw -F -n 5 -s 64 -u 10 --pkey_index=1";
            let server = node(&one, ours).job(line).serve();
            let output = node(client_host, theirs).job(format!("{line} {}", one.ipv4())).output();
            assert_eq!(output.status.success(), works, "{ours} with {theirs}: {output}");
            assert_eq!(output.stderr.contains("Failed status 12"), !works, "{output}");
            server.wait();
        }
    }
}

#[test]
fn the_broadcast_groups_qkey_is_used_end_to_end() {
    let (_cores, (one, two)) = (reserve_cores(), Host::pair(1500));
    one.disable_offloads();
    two.disable_offloads();
    let file = "udp_uses_broadcast_qkey = true\n[[partition]]\npkey = 0x7fff\nqkey = 0x5151";
    let (server, client) = (Node::with_file(&one, file), Node::with_file(&two, file));
    let capture = Capture::start(&one);
    for space in ["0x0002", "0x0111"] {
        let line = |flag| format!("udaddy -p {space} -C 5 {flag} {}", one.ipv4());
        server.serve(&line("-b"), &client, &line("-s"));
    }
    let packets = capture.finish();
    packets.assert_well_formed();
    // A process itself has the first number of its block, where peers ask who is there.
    assert_eq!(packets.count("infiniband.bth.destqp & 0xfff && infiniband.bth.destqp != 1"), 20);
    assert_eq!(packets.count("infiniband.deth.q_key == 0x5151"), 20);

    let _server = server.job("udaddy -p 2").serve();
    let output = Node::plain(&two).job(format!("udaddy -p 2 -s {}", one.ipv4())).output();
    assert!(output.stdout.contains("RDMA_CM_EVENT_ADDR_ERROR, error: -22"), "{output}");
}

#[test]
fn an_unknown_gid_has_no_route() {
    let host = Host::new();
    let output = Node::plain(&host).job("ucmatose -f gid -P ib -s fe80::dead").output();
    assert!(output.stdout.contains("RDMA_CM_EVENT_ROUTE_ERROR, error: -22"), "{output}");
}

#[test]
fn a_queue_pair_for_an_unknown_lid_runs_out_of_retries() {
    let (_cores, host) = (reserve_cores(), Host::new());
    let (node, line) = (Node::plain(&host), "ib_write_bw -F -n 5 -s 64 -u 10");
    let _server = node.job(line).serve();
    let output = node.job(format!("{line} --dlid 4000 {}", host.ipv4())).output();
    assert!(output.stderr.contains("Failed status 12"), "{output}");
}

#[test]
fn a_migration_under_traffic_loses_no_message() {
    // Messages go on arriving with no acknowledgement, so the alternate path brings them again.
    let cut = "add table inet cut; add chain inet cut input { type filter hook input priority 0; }; \
               add rule inet cut input ip daddr 198.18.0.2 udp dport 4791 drop";
    migrate("send", |host| drop(host.root("nft").arg(cut).succeeds()));
}

#[test]
fn the_peer_follows_a_migration_that_a_program_forces() {
    migrate("force", |_| ());
}

/// Calls `meanwhile` with the sender's host, once messages flow.
fn migrate(role: &str, meanwhile: impl FnOnce(&Host)) {
    let (_cores, (one, two)) = (reserve_cores(), Host::pair(1500));
    add_address(&one, "198.18.0.101");
    add_address(&two, "198.18.0.102");
    // The migration takes longer than the silence after which a peer counts as dead.
    let file = r#"
        packet_lifetime = 17
        port = [
            { address = "198.18.0.1", alternate = "198.18.0.101" },
            { address = "198.18.0.2", alternate = "198.18.0.102" },
        ]"#;
    let line = |role| format!("{} {role} 198.18.0.1", c_program("migration"));
    let receiver = Node::with_file(&one, file).job(line("receive")).serve();
    let mut sender = Node::with_file(&two, file).job(line(role)).spawn();
    sender.wait_for_output("flowing");
    meanwhile(&two);

    let (sent, received) = (sender.succeeds().stdout, receiver.succeeds().stdout);
    let count = sent.lines().last().unwrap();
    let story = |primary, alternate, middle| {
        format!(
            "path to LID {primary}\npath to LID {alternate}\narmed, to LID {primary}\n{middle}\
             migrated, to LID {alternate}\n{count}\n"
        )
    };
    assert_eq!(sent, story(1, 101, "flowing\n"));
    assert_eq!(received, story(2, 102, ""));
}
