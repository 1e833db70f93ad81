//! The harness itself: a test that passes on a broken rig proves nothing.

use std::net::UdpSocket;
use std::path::Path;
use std::time::Duration;

use ferroce_tests::{Capture, Host, Linux, wait_until};

#[test]
fn jobs_are_unprivileged_and_see_only_their_host() {
    let host = Host::new();
    assert_eq!(host.user("id -u").succeeds().stdout, "65534\n");
    assert_eq!(host.user("ls /sys/class/net").succeeds().stdout, "eth0\nlo\n");
}

#[test]
fn a_host_takes_its_processes_with_it() {
    let host = Host::loopback_only();
    let orphan = host.user("sh -c").arg("sleep 600 & echo $!").succeeds().stdout;
    let namespace = format!("/proc/{}/ns/net", orphan.trim());
    assert!(Path::new(&namespace).exists());
    drop(host);
    wait_until("the orphan has ended", || !Path::new(&namespace).exists());
}

#[test]
#[should_panic(expected = "timed out")]
fn a_job_that_hangs_fails_its_test() {
    Host::loopback_only().user("sleep 600").limit_seconds(0).succeeds();
}

#[test]
fn lost_packets_are_counted() {
    let (one, two) = Host::pair(1500);
    let sender = one.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let receiver = two.enter(|| UdpSocket::bind("0.0.0.0:4791")).unwrap();
    receiver.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    two.lose_packets(100);
    sender.send_to(b"lost", (two.ipv4(), 4791)).unwrap();
    wait_until("the packet is lost", || two.lost_packets() == 1);
    two.lose_packets(0);
    sender.send_to(b"kept", (two.ipv4(), 4791)).unwrap();
    let mut received = [0; 4];
    receiver.recv(&mut received).unwrap();
    assert_eq!(&received, b"kept");
}

#[test]
#[should_panic(expected = "tshark objects")]
fn a_malformed_packet_fails_a_capture() {
    let (one, two) = Host::pair(1500);
    one.disable_offloads();
    let capture = Capture::start(&one);
    let sender = one.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    // A WRITE that ends in the middle of its extension header.
    let packet = [10, 0, 0xff, 0xff, 0, 0, 0, 9, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6];
    sender.send_to(&packet, (two.ipv4(), 4791)).unwrap();
    capture.finish().assert_well_formed();
}

#[test]
fn the_guest_has_a_working_rdma_stack() {
    let linux = Linux::shared();
    let address = linux.guest.ipv4();
    let server = linux.guest.rdma(format!("rping -s -a {address} -C 3 -V")).serve();
    linux.guest.rdma(format!("rping -c -a {address} -C 3 -V")).succeeds();
    server.succeeds();
    let route = linux.host.user(format!("ip route get {address}")).succeeds();
    assert!(route.stdout.contains("tap0"), "{route}");
}
