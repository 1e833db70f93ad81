//! The port spaces that cannot be compared with Soft-RoCE.

use ferroce_tests::{Capture, Host};

use super::{assert_has, connect, port_after, run, steps};

#[test]
fn tshark_reads_the_addresses_and_port_of_an_sdp_hello() {
    let (server, client) = Host::pair(1500);
    server.disable_offloads();
    client.disable_offloads();
    let capture = Capture::start(&client);
    let listener = steps(&server, "hello 0x22 id sdp bind :: 5001 listen serve serve").serve();
    let ends = [
        ("0x04", client.ipv4().to_string(), server.ipv4().to_string()),
        ("0x06", client.ipv6().to_string(), server.ipv6().to_string()),
    ];
    let expected = ends.map(|(version, source, destination)| {
        let output = run(&client, format!("hello 0x21 id sdp connect {destination} 5001"));
        assert_has(&output, "ESTABLISHED 0");
        let padding = if version == "0x04" { "::" } else { "" };
        let port = port_after(&output, "connect ok").to_string();
        [version.to_owned(), port, format!("{padding}{source}"), format!("{padding}{destination}")]
    });
    assert_eq!(listener.succeeds().stdout.matches("with 92 bytes, version 0x21").count(), 2);

    let fields = ["ipv", "localport", "src_ip", "dst_ip"].map(|f| format!("infiniband_sdp.hh.{f}"));
    let fields = fields.each_ref().map(String::as_str);
    assert_eq!(capture.finish().in_two_passes().fields("infiniband.cm.req", &fields), expected);
}

#[test]
fn an_sdp_hello_needs_major_version_two_in_both_directions() {
    let host = Host::loopback_only();
    let server = steps(&host, "hello 0x32 id sdp bind 127.0.0.1 5001 listen serve").serve();
    let connect = "id sdp connect 127.0.0.1 5001";
    assert_has(&run(&host, connect), "connect EINVAL");
    assert_has(&run(&host, format!("hello 0x12 {connect}")), "connect EINVAL");
    assert_has(&run(&host, format!("hello 0x22 {connect}")), "CONNECT_ERROR -22");
    assert_has(&server.succeeds().stdout, "REJECTED 28");
}

#[test]
fn the_sctp_space_has_its_own_ports() {
    let host = Host::loopback_only();
    let server = steps(&host, "id sctp bind 127.0.0.1 5001 listen serve").serve();
    assert_eq!(connect(&host, "127.0.0.1", 5001), "REJECTED 8");
    assert_has(&run(&host, "id sctp connect 127.0.0.1 5001"), "ESTABLISHED 0");
    server.succeeds();
}

#[test]
fn xrc_connects_in_the_ib_space() {
    let (host, other) = Host::pair(1500);
    for client in [&host, &other] {
        let server = host.rdma("rdma_xserver -c x").serve();
        client.rdma(format!("rdma_xclient -s {} -c x", host.ipv4())).succeeds();
        assert_has(&server.succeeds().stdout, "end 0");
    }
}
