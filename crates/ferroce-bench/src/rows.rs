//! The rows. To add one, give it a function that takes a sample in a second or two.

use crate::echo;
use crate::measure::Place::{
    Guest, GuestKernel, Link, LinkIb, Lossy, OneHost, OneHostIb, OneHostNoCma,
};
use crate::measure::{
    bandwidth, bystander, cmtime, instructions, latency, limit, message_rate, mooncake, rping,
    rstream, scale, spread_bandwidth, start_up, ucx, ucx_bandwidth, valkey,
};
use crate::row::{Row, Unit};

const MICROSECONDS: Unit = Unit::cost("µs");
const KIB: Unit = Unit::cost("KiB");
const MIB: Unit = Unit::cost("MiB");
const DESCRIPTORS: Unit = Unit::cost("fds");
const INSTRUCTIONS: Unit = Unit::cost("");
const GIGABYTES_A_SECOND: Unit = Unit::rate("GB/s");
const MILLIONS_A_SECOND: Unit = Unit::rate("M/s");
const A_SECOND: Unit = Unit::rate("/s");

const LARGE: u32 = 1 << 20;
const MEDIUM: u32 = 64 << 10;

pub fn all() -> Vec<Row> {
    [one_host(), transfers(), two_hosts(), from_rust(), infiniband(), in_the_guest(), growth()]
        .into_iter()
        .flatten()
        .collect()
}

macro_rules! without_rdma {
    ($name:literal, $work:literal, $script:literal) => {
        Row::new($name, $work, Unit::cost("s"), || bystander($script, true))
            .beside("without ferroce run", || bystander($script, false))
            .goal(1.03)
    };
}

#[rustfmt::skip]
fn one_host() -> Vec<Row> {
    vec![
        Row::new("host-valkey-1", "One host: valkey-benchmark, GET, 1 client", A_SECOND, || valkey(OneHost, 1, 30_000, true))
            .beside("TCP", || valkey(OneHost, 1, 30_000, false)).goal(1.1),
        Row::new("host-valkey-20", "One host: valkey-benchmark, GET, 20 clients", A_SECOND, || valkey(OneHost, 20, 100_000, true))
            .beside("TCP", || valkey(OneHost, 20, 100_000, false)).goal(1.1),
        Row::new("instructions-1", "Instructions for an 8 B SEND, its receive and both completions", INSTRUCTIONS, || instructions("send-1"))
            .goal(1500.0),
        Row::new("instructions-64", "The same, from 64 regions in turn", INSTRUCTIONS, || instructions("send-64"))
            .goal(1500.0),
        Row::new("host-send-latency", "One host: ib_send_lat, 8 B", MICROSECONDS, || latency(OneHost, "send", 500_000))
            .beside("UCX tag_lat", || ucx(OneHost, "tag_lat", 8, 500_000, "overall_lat")).goal(1.2),
        Row::new("host-send-rate", "One host: ib_send_bw, 8 B", MILLIONS_A_SECOND, || message_rate(OneHost, 3_000_000))
            .beside("UCX tag_bw", || ucx(OneHost, "tag_bw", 8, 3_000_000, "overall_mr") / 1e6).goal(1.0),
        Row::new("host-write-latency", "One host: ib_write_lat, 8 B", MICROSECONDS, || latency(OneHost, "write", 20_000))
            .beside("a futex wake", || limit(OneHost, "futex_wake")).goal(1.5),
        Row::new("host-rping", "One host: verified rounds of rping, which sleeps on events", A_SECOND, || rping(OneHost, 5000)),
        Row::new("host-connections", "One host: cmtime, 10,000 connections", A_SECOND, || cmtime(OneHost, 10_000))
            .beside("TCP", || limit(OneHost, "tcp_connect")).goal(3.0),
        Row::new("host-rstream-latency", "One host: rstream, 64 B", MICROSECONDS, || rstream("-S 64 -C 1 -I 300000").1)
            .beside("rstream on TCP", || rstream("-S 64 -C 1 -I 100000 -T s").1).goal(1.0),
        Row::new("host-rstream-bandwidth", "One host: rstream, 1 MiB", GIGABYTES_A_SECOND, || rstream("-S 1048576 -C 2000 -I 1").0)
            .beside("rstream on TCP", || rstream("-S 1048576 -C 2000 -I 1 -T s").0).goal(1.0),
    ]
}

/// WRITEs and READs of each size, beside UCX's messages.
fn transfers() -> Vec<Row> {
    macro_rules! rows {
        ($($operation:literal, $label:literal, $size:expr, $count:expr;)*) => {vec![$(
            Row::new(
                concat!("copy-", $operation, "-", $label),
                concat!("One host: ib_", $operation, "_bw, ", $label, "iB"),
                GIGABYTES_A_SECOND,
                || bandwidth(OneHost, $operation, $size, $count),
            )
            .beside("UCX with CMA", || ucx_bandwidth(OneHost, $size, $count))
            .goal(1.0),
            Row::new(
                concat!("no-cma-", $operation, "-", $label),
                concat!("One host, no process_vm_readv: ib_", $operation, "_bw, ", $label, "iB"),
                GIGABYTES_A_SECOND,
                || bandwidth(OneHostNoCma, $operation, $size, $count),
            )
            .beside("UCX without CMA", || ucx_bandwidth(OneHostNoCma, $size, $count))
            .goal(1.0),
        )*]};
    }
    rows! {
        "write", "4K", 4 << 10, 500_000;
        "read", "4K", 4 << 10, 500_000;
        "write", "32K", 32 << 10, 80_000;
        "read", "32K", 32 << 10, 80_000;
        "write", "1M", LARGE, 3000;
        "read", "1M", LARGE, 3000;
    }
}

#[rustfmt::skip]
fn two_hosts() -> Vec<Row> {
    let jumbo = || bandwidth(Link(9000), "write", MEDIUM, 30_000);
    vec![
        Row::new("link-send-latency", "Two hosts: ib_send_lat, 8 B", MICROSECONDS, || latency(Link(1500), "send", 50_000))
            .beside("polled UDP", || limit(Link(1500), "udp_polled")).goal(1.5),
        Row::new("link-send-rate", "Two hosts: ib_send_bw, 8 B", MILLIONS_A_SECOND, || message_rate(Link(1500), 2_000_000))
            .beside("UDP, one datagram a call", || limit(Link(1500), "udp_rate")).goal(8.0),
        Row::new("link-write-9000", "Two hosts, MTU 9000: ib_write_bw, 64 KiB", GIGABYTES_A_SECOND, jumbo)
            .beside("a TCP stream", || limit(Link(9000), "tcp_stream")).goal(1.0),
        Row::new("link-gso-limit", "Two hosts, MTU 9000: ib_write_bw, 64 KiB", GIGABYTES_A_SECOND, jumbo)
            .beside("UDP with GSO", || limit(Link(9000), "udp_gso")),
        Row::new("link-write-1500", "Two hosts, MTU 1500: ib_write_bw, 64 KiB", GIGABYTES_A_SECOND, || bandwidth(Link(1500), "write", MEDIUM, 30_000))
            .beside("a TCP stream", || limit(Link(1500), "tcp_stream")).goal(1.0),
        Row::new("link-write-loopback", "Two hosts, MTU 1500: ib_write_bw, 64 KiB", GIGABYTES_A_SECOND, || bandwidth(Link(1500), "write", MEDIUM, 30_000))
            .beside("a TCP stream on loopback", || limit(OneHost, "tcp_stream")).goal(1.0),
        Row::new("link-write-256", "Two hosts: ib_write_bw, 64 KiB, 256 QPs", GIGABYTES_A_SECOND, || spread_bandwidth(Link(1500), 256, 32_768))
            .beside("one QP", || spread_bandwidth(Link(1500), 1, 32_768)).goal(0.7),
        Row::new("link-valkey", "Two hosts: valkey-benchmark, GET, 20 clients", A_SECOND, || valkey(Link(1500), 20, 100_000, true))
            .beside("TCP", || valkey(Link(1500), 20, 100_000, false)).goal(0.7),
        Row::new("link-mooncake", "Two hosts: Mooncake, 64 MiB written and read", GIGABYTES_A_SECOND, || mooncake(Link(1500), "rdma"))
            .beside("its TCP transport", || mooncake(Link(1500), "tcp")).goal(1.0),
        Row::new("link-write-lossy", "Two hosts, 1% loss each way: ib_write_bw, 64 KiB", GIGABYTES_A_SECOND, || bandwidth(Lossy(1), "write", MEDIUM, 2000))
            .beside("no loss", || bandwidth(Lossy(0), "write", MEDIUM, 2000)).goal(0.25),
        Row::new("link-connections", "Two hosts: cmtime, 10,000 connections", A_SECOND, || cmtime(Link(1500), 10_000))
            .beside("TCP", || limit(Link(1500), "tcp_connect")).goal(1.0),
    ]
}

#[rustfmt::skip]
fn from_rust() -> Vec<Row> {
    vec![
        Row::new("rust-blocking-latency", "One host: blocking Connection, 8 B echo, one way", MICROSECONDS, || echo::latency("blocking", 200_000))
            .beside("ib_send_lat", || latency(OneHost, "send", 500_000)).goal(1.1),
        Row::new("rust-write-rate", "One host: Connection, 8 B WRITEs in batches of 32", MILLIONS_A_SECOND, || echo::one_sided("write", 8, 3_200_000) / 1e6)
            .beside("ib_write_bw -l 32", || crate::measure::write_rate(OneHost, echo::BATCH, 3_200_000)).goal(0.9),
        Row::new("rust-read-bandwidth", "One host: Connection, 1 MiB READs", GIGABYTES_A_SECOND, || echo::one_sided("read", LARGE, 5000) * f64::from(LARGE) / 1e9)
            .beside("ib_read_bw", || bandwidth(OneHost, "read", LARGE, 5000)).goal(0.9),
        Row::new("rust-tokio-latency", "One host: tokio Connection, 8 B echo, one way", MICROSECONDS, || echo::latency("tokio", 100_000))
            .beside("tokio's TCP", || echo::latency("tcp", 30_000)).goal(1.0),
        Row::new("rust-tokio-throughput", "One host: tokio Connection, 64 KiB echo, pipelined", GIGABYTES_A_SECOND, || echo::throughput("tokio", MEDIUM, 30_000))
            .beside("tokio's TCP", || echo::throughput("tcp", MEDIUM, 30_000)).goal(1.0),
    ]
}

#[rustfmt::skip]
fn infiniband() -> Vec<Row> {
    vec![
        Row::new("ib-host-send-latency", "InfiniBand, one host: ib_send_lat, 8 B", MICROSECONDS, || latency(OneHostIb, "send", 500_000))
            .beside("RoCE", || latency(OneHost, "send", 500_000)).goal(1.1),
        Row::new("ib-host-write-bandwidth", "InfiniBand, one host: ib_write_bw, 1 MiB", GIGABYTES_A_SECOND, || bandwidth(OneHostIb, "write", LARGE, 5000))
            .beside("RoCE", || bandwidth(OneHost, "write", LARGE, 5000)).goal(0.9),
        Row::new("ib-host-connections", "InfiniBand, one host: cmtime, 10,000 connections", A_SECOND, || cmtime(OneHostIb, 10_000))
            .beside("RoCE", || cmtime(OneHost, 10_000)).goal(0.9),
        Row::new("ib-link-send-latency", "InfiniBand, two hosts: ib_send_lat, 8 B", MICROSECONDS, || latency(LinkIb(1500), "send", 50_000))
            .beside("RoCE", || latency(Link(1500), "send", 50_000)).goal(1.1),
        Row::new("ib-link-write-9000", "InfiniBand, two hosts, MTU 9000: ib_write_bw, 64 KiB", GIGABYTES_A_SECOND, || bandwidth(LinkIb(9000), "write", MEDIUM, 30_000))
            .beside("RoCE", || bandwidth(Link(9000), "write", MEDIUM, 30_000)).goal(0.9),
        Row::new("ib-link-connections", "InfiniBand, two hosts: cmtime, 10,000 connections", A_SECOND, || cmtime(LinkIb(1500), 10_000))
            .beside("RoCE", || cmtime(Link(1500), 10_000)).goal(0.9),
    ]
}

#[rustfmt::skip]
fn in_the_guest() -> Vec<Row> {
    vec![
        Row::new("guest-connections", "Emulated guest: cmtime, 200 connections", A_SECOND, || cmtime(Guest, 200))
            .beside("Soft-RoCE", || cmtime(GuestKernel, 200)).goal(3.0),
        Row::new("guest-send-latency", "Emulated guest: ib_send_lat, 8 B", MICROSECONDS, || latency(Guest, "send", 1000))
            .beside("Soft-RoCE", || latency(GuestKernel, "send", 1000)).goal(1.0 / 3.0),
        Row::new("guest-write-bandwidth", "Emulated guest: ib_write_bw, 64 KiB", GIGABYTES_A_SECOND, || bandwidth(Guest, "write", MEDIUM, 500))
            .beside("Soft-RoCE", || bandwidth(GuestKernel, "write", MEDIUM, 500)).goal(3.0),
    ]
}

#[rustfmt::skip]
fn growth() -> Vec<Row> {
    vec![
        Row::new("scale-connection-time", "Time for each of 100,000 connections", MICROSECONDS, || scale("hold 100000", "each_us"))
            .beside("each of 1,000", || scale("hold 1000", "each_us")).goal(1.5),
        Row::new("scale-connection-memory", "Memory for each of 100,000 connections, least queues included", KIB, || scale("hold 100000", "each_kib"))
            .goal(4.0),
        Row::new("scale-descriptors", "Descriptors with 10,000 connections, under ulimit -n 1024", DESCRIPTORS, || scale("hold 10000", "descriptors"))
            .goal(1024.0),
        Row::new("scale-idle-qps", "Send latency among 10,000 idle QPs", MICROSECONDS, || scale("latency 10000", "one_way_us"))
            .beside("no idle QP", || scale("latency 0", "one_way_us")).goal(1.1),
        Row::new("scale-all-to-all", "Peak memory of the largest of 64 processes, all to all", MIB, || scale("mesh 64", "peak_mib"))
            .goal(32.0),
        Row::new("scale-threads", "Writes by two threads on QPs of their own", MILLIONS_A_SECOND, || scale("threads 2", "millions"))
            .beside("two processes", || scale("processes 2", "millions")).goal(0.9),
        Row::new("churn-memory", "Growth over 100,000 connect and disconnect cycles", KIB, || scale("churn 100000", "growth_kib"))
            .goal(1024.0),
        Row::new("churn-descriptors", "Growth over 100,000 connect and disconnect cycles", DESCRIPTORS, || scale("churn 100000", "growth_descriptors"))
            .goal(0.0),
        Row::new("idle-cpu", "Processor time of an idle connected process", Unit::cost("µs/s"), || scale("idle 2", "cpu_us_per_s"))
            .goal(100.0),
        Row::new("idle-memory", "Resident memory of an idle connected process", MIB, || scale("idle 1", "resident_mib"))
            .goal(10.0),
        Row::new("start-up", "What ferroce run adds to a program's start", Unit::cost("ms"), start_up)
            .goal(10.0),
        without_rdma!("bystander-build", "No RDMA: a shell loop that compiles C", "for f in $SOURCES/*.c; do cc -O1 -D_GNU_SOURCE -c $f || exit; done"),
        without_rdma!("bystander-python", "No RDMA: Python's test_os, test_mmap and test_subprocess", "/usr/bin/python3 -m test test_os test_mmap test_subprocess"),
        without_rdma!("bystander-malloc", "No RDMA: ten million small allocations", "$ALLOCATIONS"),
    ]
}
