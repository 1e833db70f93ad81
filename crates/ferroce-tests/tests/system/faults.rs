//! Real processes that are killed, starved, forbidden things, flooded, or on a bad network.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;
use std::{env, fs};

use ferroce_tests::{Host, Job, Linux, Output, c_program, reserve_cores, scratch_directory};
use ferroce_wire::mad::{CmMad, Request};
use ferroce_wire::{Header, MANAGEMENT_QKEY, MANAGEMENT_QP, Service, icrc, packet};

/// A run of `c/faults`.
fn case(host: &Host, line: impl AsRef<str>) -> Job<'_> {
    host.rdma(format!("{} {}", c_program("faults"), line.as_ref())).limit_seconds(900)
}

/// `usual`, or `long` when `scripts/soak` runs the test.
fn amount(usual: u32, long: u32) -> u32 {
    if env::var_os("FERROCE_TEST_SOAK").is_some() { long } else { usual }
}

/// Has each side verify `rounds` WRITEs, READs and SENDs. `adapt` sees the server's job, then the
/// client's.
fn transfer<'a>(
    [server, client]: [&'a Host; 2],
    rounds: u32,
    mut adapt: impl FnMut(Job<'a>) -> Job<'a>,
) -> [Output; 2] {
    let done = scratch_directory().join("done");
    let mut job = |host, peer: &str| {
        adapt(case(host, format!("transfer {peer} {rounds} {}", done.display())))
    };
    let mut ends = [job(server, "listen").serve(), job(client, &server.ipv4().to_string()).spawn()];
    ends.iter_mut().for_each(|end| end.wait_for_output("verified"));
    fs::write(&done, "").unwrap();
    ends.map(|end| end.succeeds())
}

fn denying<'a>(what: &str, job: Job<'a>) -> Job<'a> {
    job.under(format!("{} deny {what}", c_program("faults"))).env("FERROCE_LOG", "info")
}

#[test]
fn peers_are_stopped_forked_and_killed_under_traffic() {
    let kills = amount(60, 1000);
    print!("{}", case(&Host::loopback_only(), format!("kills {kills}")).succeeds().stdout);
}

#[test]
fn peers_on_another_host_are_killed_under_traffic() {
    let (own, other) = Host::pair(1500);
    let (kills, namespace) = (amount(2, 10), other.namespace_path());
    let line = format!("kills {kills} {namespace} {} {}", own.ipv4(), other.ipv4());
    print!("{}", case(&own, line).as_user(0).succeeds().stdout);
}

#[test]
fn eight_threads_connect_post_poll_and_destroy_at_once() {
    let (_cores, seconds) = (reserve_cores(), amount(5, 60));
    print!("{}", case(&Host::loopback_only(), format!("threads {seconds}")).succeeds().stdout);
}

#[test]
fn edge_triggered_epoll_loses_no_wake_up() {
    let (_cores, completions) = (reserve_cores(), amount(100_000, 1_000_000));
    print!("{}", case(&Host::loopback_only(), format!("epoll {completions}")).succeeds().stdout);
}

#[test]
fn the_last_message_arrives_and_is_acknowledged_when_a_peer_leaves_at_once() {
    let _cores = reserve_cores();
    let (own, other) = Host::pair(1500);
    for how in ["exit", "disconnect"].repeat(3) {
        let line = format!("farewell {how} {} {}", other.namespace_path(), other.ipv4());
        case(&own, line).as_user(0).succeeds();
    }
    for how in ["exit", "disconnect"].repeat(10) {
        case(&Host::loopback_only(), format!("farewell {how}")).succeeds();
    }
}

#[test]
fn transfers_finish_with_a_tenth_of_the_packets_lost_each_way() {
    let (server, client) = Host::pair(1500);
    for host in [&server, &client] {
        host.disable_offloads();
        host.lose_packets(10);
    }
    transfer([&server, &client], amount(40, 400), |job| job);
    assert!(server.lost_packets() > 0 && client.lost_packets() > 0);
}

#[test]
fn transfers_finish_when_packets_overtake_each_other() {
    let (server, client) = Host::pair(1500);
    for host in [&server, &client] {
        host.disable_offloads();
        // A tenth of the packets take a slow lane.
        let script = "tc qdisc add dev eth0 root handle 1: htb \
            && tc class add dev eth0 parent 1: classid 1:1 htb rate 4mbit burst 1 cburst 1 \
            && nft 'add table inet lanes; \
                add chain inet lanes out { type filter hook output priority 0; }; \
                add rule inet lanes out numgen random mod 10 == 0 meta priority set 1:1'";
        host.root("sh -c").arg(script).succeeds();
    }
    transfer([&server, &client], amount(40, 400), |job| job);
    let lane = client.root("tc -s class show dev eth0").succeeds().stdout;
    assert!(lane.contains("overlimits") && !lane.contains("overlimits 0"), "{lane}");
}

#[test]
fn transfers_with_linux_finish_with_two_percent_lost_in_both_roles() {
    let linux = Linux::shared();
    let rules = "add table inet drops; \
        add chain inet drops in { type filter hook input priority 0; }; \
        add chain inet drops out { type filter hook output priority 0; }; \
        add rule inet drops in udp dport 4791 numgen random mod 50 == 0 counter drop; \
        add rule inet drops out udp dport 4791 numgen random mod 50 == 0 counter drop";
    linux.host.root("nft").arg(rules).succeeds();
    let outcome = std::panic::catch_unwind(|| {
        transfer([&linux.host, &linux.guest], amount(20, 100), |job| job);
        transfer([&linux.guest, &linux.host], amount(20, 100), |job| job);
    });
    let counters = linux.host.root("nft list table inet drops").succeeds().stdout;
    linux.host.root("nft delete table inet drops").succeeds();
    assert!(outcome.is_ok() && counters.matches("packets 0 ").count() < 2, "{counters}");
}

#[test]
fn too_few_descriptors_give_emfile() {
    let host = Host::loopback_only();
    let Output { stdout, stderr, .. } = case(&host, "scarce descriptors").succeeds();
    let refusals: Vec<_> = stderr.lines().collect();
    assert!(refusals.len() > 5, "{stdout}");
    assert!(refusals.iter().all(|line| line.ends_with(": EMFILE")), "{stderr}");
}

#[test]
fn too_little_address_space_gives_an_error() {
    let host = Host::loopback_only();
    let Output { stdout, stderr, .. } = case(&host, "scarce memory").succeeds();
    assert!(stderr.lines().count() > 5, "{stdout}");
    assert!(
        stderr.lines().all(|it| it.ends_with(": ENOMEM") || it.ends_with(": EAGAIN")),
        "{stderr}"
    );
}

#[test]
fn a_thread_that_saw_an_event_gets_it_before_its_id_is_destroyed() {
    case(&Host::loopback_only(), "watcher").succeeds();
}

#[test]
fn packets_from_another_host_wake_an_event_loop_directly() {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
    let _listener = case(&server, "event_loop listen").serve();
    case(&client, format!("event_loop {}", server.ipv4())).succeeds();
}

#[test]
fn a_listener_with_no_descriptor_free_answers_once_it_has_one() {
    let host = Host::loopback_only();
    let mut server = case(&host, "starved").env("FERROCE_LOG", "warn").spawn();
    server.wait_for_output("must wait to be answered");
    fs::write(host.home().join("fed"), "").unwrap();
    server.succeeds();
}

#[test]
fn where_process_vm_readv_is_forbidden_data_goes_through_the_ring() {
    let host = Host::new();
    for end in transfer([&host; 2], 40, |job| denying("process_vm_readv", job)) {
        assert!(end.stderr.contains("copied twice"), "{end}");
    }
}

#[test]
fn another_user_connects_and_neither_reads_the_others_memory() {
    let (host, mut users) = (Host::new(), [0, 65534].into_iter());
    let adapt = |job| Job::as_user(job, users.next().unwrap()).env("FERROCE_LOG", "info");
    for end in transfer([&host; 2], 40, adapt) {
        assert!(end.stderr.contains("copied twice"), "{end}");
    }
}

#[test]
fn a_kernel_without_ipv6_reaches_other_hosts() {
    let (server, client) = Host::pair(1500);
    transfer([&server, &client], 10, |job| denying("ipv6", job));
}

#[test]
fn a_program_runs_under_valgrind() {
    let host = Host::loopback_only();
    let run = host.rdma(format!("valgrind --quiet {} epoll 100", c_program("faults")));
    let output = run.limit_seconds(300).succeeds();
    assert!(!output.stderr.contains("Invalid"), "{output}");
}

#[test]
fn a_flood_of_requests_takes_bounded_memory() {
    let (server, client) = Host::pair(1500);
    let steps = format!("{} id tcp bind 0.0.0.0 7471 listen await never", c_program("cm_steps"));
    let listener = server.rdma(steps).limit_seconds(300).serve();
    let ends = [&client, &server].map(|host| (IpAddr::from(host.ipv4()), packet::UDP_PORT).into());
    let socket = client.enter(|| UdpSocket::bind(ends[0])).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let header = Header {
        service: Service::Ud,
        first: true,
        last: true,
        pkey: 0xffff,
        destination_qp: MANAGEMENT_QP,
        source_qp: MANAGEMENT_QP,
        qkey: MANAGEMENT_QKEY,
        ..Header::default()
    };
    let mut request = Request { pkey: 0xffff, mtu: 3, ..Request::default() };
    (request.primary.local_gid, request.primary.remote_gid) =
        ends.map(|end: std::net::SocketAddr| end.ip().into()).into();
    request.private_data[1] = 0x40;
    request.private_data[16..20].copy_from_slice(&client.ipv4().octets());
    request.private_data[32..36].copy_from_slice(&server.ipv4().octets());

    // Returns the listener's resident memory in KiB.
    let mut flood = |count| {
        for _ in 0..count {
            request.local_id += 1;
            request.qp_number += 1;
            // Every 50th asks for a closed port, and its rejection shows that the rest were read.
            let is_marker = request.local_id.is_multiple_of(50);
            request.service_id = 0x0106_0000 + 7471 + u64::from(is_marker);
            let mad = CmMad { transaction: 1, modifier: 0, message: request.clone().into() }.emit();
            let mut bytes = packet::emit(&header, &mad);
            icrc::PseudoHeader::new(ends[0], ends[1], bytes.len()).seal(0, &mut bytes);
            socket.send_to(&bytes, ends[1]).unwrap();
            if is_marker {
                socket.recv(&mut [0; 512]).unwrap();
            }
        }
        let statistics = fs::read_to_string(format!("/proc/{}/statm", listener.id())).unwrap();
        4 * statistics.split(' ').nth(1).unwrap().parse::<u64>().unwrap()
    };
    let [idle, full, later] = [50, 20_000, 20_000].map(&mut flood);
    println!("resident: {idle} KiB, then {full} KiB, then {later} KiB");
    assert!(full > idle + 4096 && full < idle + (64 << 10) && later < full + 1024);
}
