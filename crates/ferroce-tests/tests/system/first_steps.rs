//! `ferroce ping` and `ferroce devices`, on both back ends.

use ferroce_tests::{Host, Job, Linux, Process, ferroce_binary};

const VERIFIED: &str = "5 of 5 verified";

/// The machine that runs the tests may have adapters, which its namespaces would see.
fn software<'a>(host: &'a Host, line: &str) -> Job<'a> {
    host.ferroce(line).env("FERROCE_BACKEND", "software")
}

fn listening(server: Job<'_>) -> Process {
    let mut server = server.spawn();
    server.wait_for_output("Listening at");
    server
}

/// Requires status 1 and one line that holds `words`.
#[track_caller]
fn complains(job: Job<'_>, words: &str) {
    let output = job.output();
    let is_one_line = output.stderr.lines().count() == 1 && output.stderr.contains(words);
    assert!(output.status.code() == Some(1) && is_one_line, "{output}");
}

#[test]
fn ping_starts_its_own_server_and_leaves_none() {
    let host = Host::loopback_only();
    let output = software(&host, "ping").succeeds();
    for words in
        ["on the software back end", "address resolved", "route resolved", "established", VERIFIED]
    {
        assert!(output.stdout.contains(words) && output.stderr.is_empty(), "{output}");
    }
    let server = output.stdout.split_once("process ").unwrap().1.split_once('.').unwrap().0;
    assert!(!std::fs::exists(format!("/proc/{server}")).unwrap());
}

#[test]
fn ping_reaches_a_listener_on_another_host() {
    let (server, client) = Host::pair(1500);
    let mut listener = listening(software(&server, "ping --listen"));
    let (ipv4, ipv6) = (server.ipv4(), server.ipv6());
    for address in
        [format!("{ipv4}"), format!("{ipv4}:7470"), format!("{ipv6}"), format!("[{ipv6}]:7470")]
    {
        let output =
            software(&client, &format!("ping {address} --count 3 --size 65536")).succeeds();
        assert!(output.stdout.contains("MTU 1024") && output.stdout.contains("3 of 3"), "{output}");
    }
    listener
        .wait_until("it reports all", |it| it.stdout().matches("echoed 3 messages").count() == 4);
    complains(software(&client, &format!("ping {ipv4}:7471")), "nothing listens on that port");
    complains(software(&server, "ping --listen"), "cannot bind");
}

#[test]
fn ping_says_what_is_wrong() {
    let (silent, host) = Host::pair(1500);
    complains(software(&host, "ping 127.0.0.1"), "run `ferroce ping --listen` there");
    complains(software(&host, &format!("ping {}", silent.ipv4())), "nothing listens on that port");
    silent.lose_packets(100);
    complains(software(&host, &format!("ping {} --timeout 1", silent.ipv4())), "UDP port 4791");
    complains(software(&host, "ping 203.0.113.1"), "unreachable");
    complains(software(&host, "ping 127.0.0.1:http"), "cannot use");
    complains(host.ferroce("ping").env("FERROCE_BACKEND", "verbs"), "choose software or kernel");
    let output = host.ferroce("ping --backend verbs").output();
    assert!(
        output.status.code() == Some(2) && output.stderr.contains("software or kernel"),
        "{output}"
    );

    let _stranger = host.rdma(format!("rdma_server -s {} -p 7470", host.ipv4())).serve();
    complains(software(&host, &format!("ping {}", host.ipv4())), "is not `ferroce ping --listen`");
    silent.root("ip link set lo down").succeeds();
    complains(software(&silent, "ping"), "ip link set lo up");
}

#[test]
fn devices_lists_each_interface() {
    let host = Host::new();
    let table = software(&host, "devices").succeeds().stdout;
    let row = |name| table.lines().find(|line| line.starts_with(name)).unwrap_or_default();
    assert!(table.starts_with("Devices of the software back end"), "{table}");
    assert!(row("fe_eth0").contains(&format!("{}, {}", host.ipv4(), host.ipv6())), "{table}");
    assert!(
        row("fe_eth0").contains("active") && table.ends_with("with --devices: lo\n"),
        "{table}"
    );

    let json = software(&host, "devices --json").succeeds().stdout;
    let read = "import json, sys; it = json.loads(sys.argv[1]); port = it['devices'][0]['ports'][0]; \
                print(it['backend'], len(it['devices']), port['mtu'], port['gids'][0]['type'])";
    assert_eq!(
        host.user("python3 -c").arg(read).arg(json).succeeds().stdout,
        "software 1 1024 roce-v2\n"
    );
}

#[test]
fn on_linux_the_kernel_is_the_default_except_under_run() {
    let linux = Linux::shared();
    let (guest, ferroce) = (&linux.guest, ferroce_binary());
    let printed = |line: &str| guest.root(format!("{ferroce} {line}")).succeeds().stdout;
    let table = printed("devices");
    assert!(table.contains("kernel back end") && table.contains("rxe0"), "{table}");
    assert!(table.contains(&guest.ipv4().to_string()), "{table}");
    let ping = printed("ping");
    assert!(ping.contains("server on the kernel back end") && ping.contains(VERIFIED), "{ping}");
    assert!(printed("devices --backend software").contains("fe_eth0"));
    assert!(printed(&format!("run -- {ferroce} devices")).contains("software back end"));
    complains(
        guest.root(format!("{ferroce} run -- {ferroce} devices --backend kernel")),
        "without `ferroce run`",
    );

    let _listener = listening(guest.root(format!("{ferroce} ping --listen")));
    let ping = software(&linux.host, &format!("ping {}", guest.ipv4())).succeeds().stdout;
    assert!(ping.contains("server on the kernel back end") && ping.contains(VERIFIED), "{ping}");
}
