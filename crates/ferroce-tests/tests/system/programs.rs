//! Debian's unmodified programs: on one host, between hosts, and against Linux in both roles.

use std::net::IpAddr;

use ferroce_tests::{Host, Linux, reserve_cores};

/// Where a server and its client run.
pub struct Ends<'a> {
    pub server: &'a Host,
    pub client: &'a Host,
    /// The server's address.
    pub address: IpAddr,
}

impl<'a> Ends<'a> {
    pub fn ipv4(server: &'a Host, client: &'a Host) -> Self {
        Self { server, client, address: server.ipv4().into() }
    }

    pub fn ipv6(server: &'a Host, client: &'a Host) -> Self {
        Self { server, client, address: server.ipv6().into() }
    }

    /// Runs both commands to a good end, with the server's address in place of `@`.
    /// Returns what the client printed.
    pub fn run(&self, server: &str, client: &str) -> String {
        let server = self.server.rdma(self.fill(server)).serve();
        let printed = self.client.rdma(self.fill(client)).succeeds().stdout;
        server.succeeds();
        printed
    }

    /// For the programs whose client is the server's command with an address after it.
    fn run_twins(&self, command: &str) -> String {
        self.run(command, &format!("{command} @"))
    }

    fn fill(&self, line: &str) -> String {
        line.replace('@', &self.address.to_string())
    }
}

/// Makes a module with a test for each of these programs in each of these places.
macro_rules! matrix {
    ($($program:ident: $($place:ident)*;)*) => {$(
        mod $program {$(
            #[test]
            fn $place() {
                super::$place(super::$program);
            }
        )*}
    )*};
}

matrix! {
    rping: loopback interface mtu_1500 mtu_9000 linux_server linux_client
        loopback_ipv6 mtu_1500_ipv6 linux_server_ipv6 linux_client_ipv6;
    rping_own_qp: loopback interface mtu_1500 linux_server linux_client;
    ucmatose: loopback interface mtu_1500 mtu_9000 linux_server linux_client;
    cmtime: loopback interface mtu_1500 mtu_9000 linux_server linux_client;
    udaddy: loopback interface mtu_1500 mtu_1500_ipv6 linux_server linux_client;
    mckey: interface mtu_1500 linux_server linux_client;
    rdma_server: loopback loopback_ipv6 interface mtu_1500 linux_server linux_client;
    rdma_xserver: loopback interface mtu_1500 linux_server linux_client;
    rc_pingpong: loopback interface mtu_1500 mtu_9000 linux_server linux_client;
    ud_pingpong: loopback interface mtu_1500 linux_server linux_client;
    srq_pingpong: loopback interface mtu_1500 linux_server linux_client;
    pingpong_by_first_gid: loopback interface mtu_1500;
    pingpong_by_lid: loopback interface;
    perftest: loopback interface mtu_1500 mtu_9000;
    perftest_with_cm: loopback interface mtu_1500 mtu_9000;
    perftest_bandwidth_with_cm: linux_server linux_client;
    several_pairs: loopback interface mtu_1500 mtu_9000;
    devinfo: loopback interface mtu_1500 mtu_9000;
}

type Program = fn(&Ends);

fn loopback(program: Program) {
    on_loopback("127.0.0.1", program);
}

fn loopback_ipv6(program: Program) {
    on_loopback("::1", program);
}

fn on_loopback(address: &str, program: Program) {
    let (_cores, host) = (reserve_cores(), Host::loopback_only());
    program(&Ends { server: &host, client: &host, address: address.parse().unwrap() });
}

fn interface(program: Program) {
    let (_cores, host) = (reserve_cores(), Host::new());
    program(&Ends::ipv4(&host, &host));
}

fn mtu_1500(program: Program) {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
    program(&Ends::ipv4(&server, &client));
}

fn mtu_1500_ipv6(program: Program) {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(1500));
    program(&Ends::ipv6(&server, &client));
}

fn mtu_9000(program: Program) {
    let (_cores, (server, client)) = (reserve_cores(), Host::pair(9000));
    program(&Ends::ipv4(&server, &client));
}

fn linux_server(program: Program) {
    let linux = Linux::shared();
    program(&Ends::ipv4(&linux.guest, &linux.host));
}

fn linux_client(program: Program) {
    let linux = Linux::shared();
    program(&Ends::ipv4(&linux.host, &linux.guest));
}

fn linux_server_ipv6(program: Program) {
    let linux = Linux::shared();
    program(&Ends::ipv6(&linux.guest, &linux.host));
}

fn linux_client_ipv6(program: Program) {
    let linux = Linux::shared();
    program(&Ends::ipv6(&linux.host, &linux.guest));
}

/// rping's status does not tell that every round trip was made, so count them.
pub fn rping_with(ends: &Ends, count: usize, options: &str) {
    let line = |role| format!("rping {role} -a @ -C {count} -V {options}");
    let printed = ends.run(&line("-s"), &line("-c -v"));
    assert_eq!(printed.matches("ping data: rdma-ping-").count(), count, "{printed}");
}

fn rping(ends: &Ends) {
    rping_with(ends, 10, "");
    rping_with(ends, 5, "-S 60000");
}

fn rping_own_qp(ends: &Ends) {
    rping_with(ends, 10, "-q");
}

pub fn ucmatose(ends: &Ends) {
    for options in ["-c 4", "-m"] {
        let printed =
            ends.run(&format!("ucmatose -b @ {options}"), &format!("ucmatose -s @ {options}"));
        assert!(printed.contains("data transfers complete"), "{printed}");
    }
}

/// The server never ends, and the client reports failures only in words.
fn cmtime(ends: &Ends) {
    let mut server = ends.server.rdma(ends.fill("cmtime -b @ -c 100")).serve();
    let client = ends.client.rdma(ends.fill("cmtime -s @ -c 100")).succeeds();
    assert!(client.stdout.contains("us / conn") && !client.stdout.contains("error"), "{client}");
    assert!(client.stderr.is_empty() && server.is_running(), "{client}");
}

pub fn udaddy(ends: &Ends) {
    let printed = ends.run("udaddy -b @", "udaddy -s @");
    assert!(printed.contains("data transfers complete"), "{printed}");
}

/// The sender waits three seconds after joining. It ends without waiting for its completions, and on
/// Soft-RoCE its packets may then never leave, so there it gets further tries.
fn mckey(ends: &Ends) {
    let line = |host: &Host| format!("stdbuf -oL mckey -m 239.1.1.1 -C 3 -b {}", host.ipv4());
    let mut receiver = ends.server.rdma(line(ends.server)).spawn();
    receiver.wait_for_output("joined dgid");
    for _ in 0..if ends.client.is_guest() { 6 } else { 1 } {
        if receiver.is_running() {
            ends.client.rdma(line(ends.client)).arg("-s").succeeds();
        }
    }
    assert!(receiver.succeeds().stdout.contains("data transfers complete"));
}

fn rdma_server(ends: &Ends) {
    assert!(ends.run("rdma_server -s @", "rdma_client -s @").contains("end 0"));
}

fn rdma_xserver(ends: &Ends) {
    assert!(ends.run("rdma_xserver -c r", "rdma_xclient -s @ -c r").contains("end 0"));
}

fn pingpong(ends: &Ends, command: &str) {
    let printed = ends.run_twins(&format!("{command} -n 600 -c"));
    assert!(printed.contains("600 iters in") && !printed.contains("invalid data"), "{printed}");
}

fn rc_pingpong(ends: &Ends) {
    pingpong(ends, "ibv_rc_pingpong -g 1");
    pingpong(ends, "ibv_rc_pingpong -g 1 -e");
}

/// Not against Linux, whose first GID is link-local.
fn pingpong_by_first_gid(ends: &Ends) {
    pingpong(ends, "ibv_rc_pingpong -g 0");
}

fn ud_pingpong(ends: &Ends) {
    pingpong(ends, "ibv_ud_pingpong -g 1 -s 1024");
}

fn srq_pingpong(ends: &Ends) {
    pingpong(ends, "ibv_srq_pingpong -g 1");
}

fn pingpong_by_lid(ends: &Ends) {
    pingpong(ends, "ibv_rc_pingpong");
}

const LATENCY: [&str; 4] = ["send_lat", "write_lat", "read_lat", "atomic_lat"];
const BANDWIDTH: [&str; 4] = ["send_bw", "write_bw", "read_bw", "atomic_bw"];

pub fn perftest_with(ends: &Ends, test: &str, options: &str) {
    let printed = ends.run_twins(&format!("ib_{test} -F -n 100 {options}"));
    let mut table = printed.lines().skip_while(|line| !line.contains("#iterations"));
    let iterations = table.nth(1).and_then(|row| row.split_whitespace().nth(1));
    assert_eq!(iterations, Some("100"), "{printed}");
}

fn perftest(ends: &Ends) {
    LATENCY.iter().chain(&BANDWIDTH).for_each(|test| perftest_with(ends, test, ""));
}

fn perftest_with_cm(ends: &Ends) {
    LATENCY.iter().chain(&BANDWIDTH).for_each(|test| perftest_with(ends, test, "-R"));
}

fn perftest_bandwidth_with_cm(ends: &Ends) {
    BANDWIDTH.iter().for_each(|test| perftest_with(ends, test, "-R"));
}

/// Six processes on each side share one address, and between hosts one UDP port.
fn several_pairs(ends: &Ends) {
    let rping = |port| {
        let line = |role| format!("rping {role} -a @ -p {port} -C 300 -S 9000 -V");
        (line("-s"), line("-c"))
    };
    let perftest = |line: &str| (line.to_owned(), format!("{line} @"));
    let mut pairs: Vec<_> = (7001..7005).map(rping).collect();
    pairs.push(perftest("ib_write_bw -F -n 200 -p 7005 -R"));
    pairs.push(perftest("ib_send_bw -F -n 200 -p 7006"));
    let mut running: Vec<_> =
        pairs.iter().map(|(server, _)| ends.server.rdma(ends.fill(server)).serve()).collect();
    running.extend(pairs.iter().map(|(_, client)| ends.client.rdma(ends.fill(client)).spawn()));
    for process in running {
        let output = process.succeeds();
        assert!(!output.stderr.contains("mismatch"), "{output}");
    }
}

fn devinfo(ends: &Ends) {
    let shown = ends.server.rdma("ibv_devinfo -v").succeeds();
    for fact in ["PORT_ACTIVE", "Ethernet", "RoCE v2", &format!("::ffff:{}", ends.address)] {
        assert!(shown.stdout.contains(fact), "no {fact}: {shown}");
    }
    assert_eq!(shown.stderr, "");
}
