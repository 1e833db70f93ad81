//! What crosses the network: our packets as tshark sees them, lost packets, and malformed ones.

use std::net::UdpSocket;

use ferroce_tests::{Capture, Host, reserve_cores};

use crate::programs::{Ends, perftest_with, rping_with, ucmatose, udaddy};

fn hosts_without_offloads() -> (Host, Host) {
    let (server, client) = Host::pair(1500);
    server.disable_offloads();
    client.disable_offloads();
    (server, client)
}

#[test]
fn tshark_finds_nothing_malformed() {
    let _cores = reserve_cores();
    let (server, client) = hosts_without_offloads();
    let capture = Capture::start(&server);
    let ends = Ends::ipv4(&server, &client);
    rping_with(&ends, 3, "-S 5001");
    rping_with(&Ends::ipv6(&server, &client), 3, "-S 100");
    ucmatose(&ends);
    udaddy(&ends);
    perftest_with(&ends, "send_bw", "-R -s 3000");
    perftest_with(&ends, "atomic_lat", "-R");
    // With no process at all on the host, nothing would be there to refuse the request.
    let _bystander = server.rdma(format!("rping -s -a {} -p 7000", server.ipv4())).serve();
    client.rdma(format!("rping -c -a {} -p 7001", server.ipv4())).output();
    let packets = capture.finish();
    packets.assert_well_formed();

    let seen = |field| packets.fields(field, &[field]).concat();
    let opcodes = seen("infiniband.bth.opcode");
    // Every part of a SEND, WRITE and READ, both acknowledgements, FETCH_ADD, and a UD SEND.
    for opcode in [0, 1, 2, 4, 6, 7, 8, 10, 12, 13, 14, 15, 16, 17, 18, 20, 100] {
        assert!(opcodes.contains(&opcode.to_string()), "no packet has opcode {opcode}");
    }
    let attributes = seen("infiniband.mad.attributeid");
    // REQ, REJ, REP, RTU, DREQ, DREP, SIDR_REQ and SIDR_REP.
    for attribute in [0x10, 0x12, 0x13, 0x14, 0x15, 0x16, 0x17, 0x18] {
        let attribute = format!("{attribute:#06x}");
        assert!(attributes.contains(&attribute), "no MAD has attribute {attribute}");
    }
    let fields = ["sip4", "dip4"].map(|field| format!("infiniband.cm.req.ip_cm.{field}"));
    let requests = packets.fields(&fields[0], &[&fields[0], &fields[1]]);
    assert_eq!(requests[0], [client.ipv4().to_string(), server.ipv4().to_string()]);
}

#[test]
fn rping_finishes_with_two_percent_of_packets_lost() {
    let (server, client) = hosts_without_offloads();
    server.lose_packets(2);
    client.lose_packets(2);
    // The client ends once it has its last reply, whose acknowledgement may be lost: then the
    // server fails, on Linux too. So only the client's verdict counts.
    let line = |role| format!("rping {role} -a {} -C 200 -S 8000 -V", server.ipv4());
    let _listener = server.rdma(line("-s")).limit_seconds(240).serve();
    let pings = client.rdma(line("-c -v")).limit_seconds(240).succeeds();
    assert_eq!(pings.stdout.matches("ping data: rdma-ping-").count(), 200);
    assert!(server.lost_packets() > 0 && client.lost_packets() > 0);
}

#[test]
fn malformed_packets_are_dropped_and_counted() {
    const COUNT: usize = 8;
    let (server, client) = Host::pair(1500);
    let line = |role| format!("rping {role} -a {} -C 3 -V", server.ipv4());
    let mut listener = server.rdma(line("-s")).env("FERROCE_LOG", "info").serve();
    let socket = client.enter(|| UdpSocket::bind((client.ipv4(), 0))).unwrap();
    socket.connect((server.ipv4(), 4791)).unwrap();
    for number in 1..=COUNT {
        // Too short for any header. The log reports each power of two.
        socket.send(&[0xa5; 11][..number % 12]).unwrap();
        if number.is_power_of_two() {
            listener.wait_for_output(&format!("total={number}\n"));
        }
    }
    for opcode in 0..=u8::MAX {
        // For QP 1, cut off at many lengths, and with no valid ICRC.
        let mut packet = vec![opcode, 0, 0xff, 0xff, 0, 0, 0, 1];
        packet.resize(12 + usize::from(opcode) * 7 % 300, 0xa5);
        socket.send(&packet).unwrap();
    }
    listener.wait_for_output("its ICRC is wrong");
    client.rdma(line("-c")).succeeds();
    listener.succeeds();
}
