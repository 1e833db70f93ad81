//! Takes single samples, each on hosts of its own.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use ferroce_tests::{Host, Job, Linux, compile_c, ferroce_binary, repository, stage};

/// Where the two ends run, and on which RDMA stack.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    OneHost,
    /// One host, where no process may read another's memory.
    OneHostNoCma,
    /// Two namespaces, on a veth pair with this MTU.
    Link(u32),
    /// As `Link` with MTU 1500, where packets travel one by one and this percentage is lost each way.
    Lossy(u32),
    /// As `OneHost` and `Link`, with the InfiniBand link layer.
    OneHostIb,
    LinkIb(u32),
    /// Both ends in the guest, on ferroce.
    Guest,
    /// Both ends in the guest, on Soft-RoCE.
    GuestKernel,
}

impl Place {
    /// Calls `work` with the server's host and the client's.
    fn with_hosts<T>(self, work: impl FnOnce(&Host, &Host) -> T) -> T {
        match self {
            Self::OneHost | Self::OneHostNoCma | Self::OneHostIb => {
                let host = Host::new();
                work(&host, &host)
            }
            Self::Link(mtu) | Self::LinkIb(mtu) => {
                let (server, client) = Host::pair(mtu);
                work(&server, &client)
            }
            Self::Lossy(percent) => {
                let (server, client) = Host::pair(1500);
                for host in [&server, &client] {
                    host.disable_offloads();
                    if percent > 0 {
                        host.lose_packets(percent);
                    }
                }
                work(&server, &client)
            }
            Self::Guest | Self::GuestKernel => {
                // One processor for each end, since both spin.
                let linux = Linux::with_processors(2);
                work(&linux.guest, &linux.guest)
            }
        }
    }

    fn job<'a>(self, host: &'a Host, line: &str) -> Job<'a> {
        match self {
            Self::GuestKernel => host.user(line),
            Self::OneHostNoCma => host.ferroce(format!("run -- {} {line}", program("no_cma.c"))),
            Self::OneHostIb | Self::LinkIb(_) => {
                host.ferroce(format!("run --link infiniband -- {line}"))
            }
            _ => host.ferroce(format!("run -- {line}")),
        }
    }
}

/// The mean one-way time in µs, as the peers report theirs.
pub fn latency(place: Place, operation: &str, iterations: u32) -> f64 {
    perftest(place, &format!("ib_{operation}_lat -F -s 8 -n {iterations}"))[5]
}

/// In GB/s.
pub fn bandwidth(place: Place, operation: &str, size: u32, iterations: u32) -> f64 {
    let line = format!("ib_{operation}_bw -F -N -s {size} -n {iterations}");
    perftest(place, &line)[3] * f64::from(1 << 20) / 1e9
}

/// In GB/s, of writes of 64 KiB that are spread over `count` queue pairs.
pub fn spread_bandwidth(place: Place, count: u32, writes: u32) -> f64 {
    let line = format!("ib_write_bw -F -N -s 65536 -q {count} -n {}", writes / count);
    perftest(place, &line)[3] * f64::from(1 << 20) / 1e9
}

/// In millions of 8-byte messages a second.
pub fn message_rate(place: Place, iterations: u32) -> f64 {
    perftest(place, &format!("ib_send_bw -F -N -s 8 -n {iterations}"))[4]
}

/// In millions of 8-byte WRITEs a second, posted in lists of `batch`.
pub fn write_rate(place: Place, batch: u32, iterations: u32) -> f64 {
    perftest(place, &format!("ib_write_bw -F -N -s 8 -l {batch} -Q {batch} -n {iterations}"))[4]
}

/// The numbers in the client's table.
fn perftest(place: Place, line: &str) -> Vec<f64> {
    let printed = place.with_hosts(|server, client| {
        let listener = place.job(server, line).serve();
        let output = place.job(client, line).arg(server.ipv4().to_string()).succeeds();
        listener.succeeds();
        output.stdout
    });
    let row = printed.lines().skip_while(|line| !line.contains("#iterations")).nth(1);
    row.unwrap_or_else(|| panic!("no table in:\n{printed}"))
        .split_whitespace()
        .map(number)
        .collect()
}

/// Rounds a second, the client's start included. Each is four SENDs, a READ and a WRITE.
pub fn rping(place: Place, rounds: u32) -> f64 {
    place.with_hosts(|server, client| {
        let line = |role| format!("rping {role} -a {} -C {rounds} -V", server.ipv4());
        let listener = place.job(server, &line("-s")).serve();
        let start = std::time::Instant::now();
        place.job(client, &line("-c")).succeeds();
        let seconds = start.elapsed().as_secs_f64();
        listener.succeeds();
        f64::from(rounds) / seconds
    })
}

/// Whole connections a second: every step from making the id to destroying it.
pub fn cmtime(place: Place, connections: u32) -> f64 {
    let output = place.with_hosts(|server, client| {
        let line = |flag| format!("cmtime {flag} {} -c {connections}", server.ipv4());
        let _listener = place.job(server, &line("-b")).serve();
        place.job(client, &line("-s")).succeeds()
    });
    // cmtime reports a failed connection only in words.
    assert!(output.stderr.is_empty() && !output.stdout.contains("error"), "cmtime: {output}");
    let steps = output.stdout.lines().skip_while(|line| !line.contains("total ms")).skip(1);
    let totals = steps.filter_map(|step| step.split_once(':')?.1.split_whitespace().next());
    let milliseconds: f64 = totals.map(number).sum();
    assert!(milliseconds > 0.0, "cmtime: {output}");
    f64::from(connections) / milliseconds * 1e3
}

/// GB/s, and the one-way time of a transfer in µs. With `-T s` it uses the kernel's TCP.
pub fn rstream(options: &str) -> (f64, f64) {
    let host = Host::new();
    let job = |flag| host.rdma(format!("rstream {flag} {} {options}", host.ipv4()));
    let listener = job("-b").serve();
    let printed = job("-s").succeeds().stdout;
    listener.succeeds();
    match printed.split_whitespace().collect::<Vec<_>>()[..] {
        [.., gigabits, microseconds] => (number(gigabits) / 8.0, number(microseconds)),
        _ => panic!("no table in:\n{printed}"),
    }
}

/// In GB/s.
pub fn ucx_bandwidth(place: Place, size: u32, iterations: u32) -> f64 {
    ucx(place, "tag_bw", size, iterations, "overall_mr") * f64::from(size) / 1e9
}

/// A column of `ucx_perftest`, over shared memory and, where the place allows, cross-memory attach.
pub fn ucx(place: Place, test: &str, size: u32, iterations: u32, column: &str) -> f64 {
    let host = Host::new();
    let transports =
        if place == Place::OneHostNoCma { "posix,sysv,self" } else { "posix,sysv,cma,self" };
    let job = |line: &str| host.user(line).env("UCX_TLS", transports);
    let listener = job("ucx_perftest").serve();
    let warm_up = iterations / 20;
    let line =
        format!("ucx_perftest 127.0.0.1 -f -v -t {test} -s {size} -n {iterations} -w {warm_up}");
    let printed = job(&line).succeeds().stdout;
    listener.succeeds();
    let mut table = printed.lines().skip_while(|line| !line.starts_with("iterations"));
    let mut cells = || table.next().unwrap_or_default().split(',');
    let found = cells().zip(cells()).find(|(name, _)| *name == column);
    number(found.unwrap_or_else(|| panic!("no {column} in:\n{printed}")).1)
}

/// A figure of `c/limits.c`: what the machine does with no RDMA code in the way.
pub fn limit(place: Place, figure: &str) -> f64 {
    place.with_hosts(|server, client| {
        let (namespace, far, near) = (server.namespace_path(), server.ipv4(), client.ipv4());
        let line = format!("{} {figure} {near} {far} {namespace}", program("limits.c"));
        number(&client.root(line).succeeds().stdout)
    })
}

/// A figure that `c/scale` prints, on one host and with the usual limit on descriptors.
pub fn scale(arguments: &str, figure: &str) -> f64 {
    let host = Host::new();
    let job = host.rdma(format!("{} {} {arguments}", program("scale"), host.ipv4()));
    let printed = job.under("prlimit --nofile=1024").limit_seconds(180).succeeds().stdout;
    let found = printed.lines().find_map(|line| line.strip_prefix(figure)?.strip_prefix(' '));
    number(found.unwrap_or_else(|| panic!("no {figure} in:\n{printed}")))
}

/// What callgrind counts for each piece of `work` of `c/scale`, the program's own included.
pub fn instructions(work: &str) -> f64 {
    const COUNT: u32 = 100_000;
    let host = Host::new();
    let line = format!("{} {} {work} {COUNT}", program("scale"), host.ipv4());
    let callgrind = "valgrind --tool=callgrind --callgrind-out-file=/dev/null";
    let printed = host.rdma(format!("{callgrind} --toggle-collect=counted* {line}")).succeeds();
    let found = printed.stderr.lines().find_map(|line| Some(line.split_once("Collected :")?.1));
    number(found.unwrap_or_else(|| panic!("no count in:\n{printed}"))) / f64::from(COUNT)
}

/// GETs a second that `valkey-benchmark` gets from a server, over RDMA or else over TCP.
pub fn valkey(place: Place, clients: u32, requests: u32, over_rdma: bool) -> f64 {
    static TREE: LazyLock<String> = LazyLock::new(|| {
        let installer = Command::new(repository().join("scripts/install-valkey"))
            .stderr(Stdio::inherit())
            .output();
        String::from_utf8(installer.unwrap().stdout).unwrap().trim().to_owned()
    });
    let printed = place.with_hosts(|server, client| {
        let (tree, address) = (&*TREE, server.ipv4());
        let job =
            |host, line: String| if over_rdma { place.job(host, &line) } else { host.user(line) };
        let (options, flag) = match over_rdma {
            true => (format!("--port 0 --rdma-port 6379 --rdma-bind {address}"), "--rdma"),
            false => (format!("--bind {address}"), ""),
        };
        let line = format!("{tree}/src/valkey-server --protected-mode no {options} --save");
        let mut listener = job(server, line).arg("").spawn();
        listener.wait_for_output("Ready to accept connections");
        let load = format!("-h {address} -n {requests} -c {clients} -t get --csv");
        job(client, format!("{tree}/src/valkey-benchmark {flag} {load}")).succeeds().stdout
    });
    let rate = printed.lines().find_map(|line| line.strip_prefix("\"GET\",\"")?.split('"').next());
    number(rate.unwrap_or_else(|| panic!("no rate in:\n{printed}")))
}

/// In GB/s, of Mooncake's writes and reads of 64 MiB over the transport named `protocol`.
pub fn mooncake(place: Place, protocol: &str) -> f64 {
    static DRIVER: LazyLock<String> = LazyLock::new(|| {
        let mut installer = Command::new(repository().join("scripts/install-applications"));
        assert!(installer.arg("python").stdout(std::io::stderr()).status().unwrap().success());
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("python/transfer_rate.py");
        format!("/var/cache/ferroce/python/bin/python3 {}", stage(script))
    });
    place.with_hosts(|server, client| {
        let job = |host: &'_ Host, peer: &str| {
            let line = format!("{} {protocol} {} {peer}", *DRIVER, host.ipv4());
            if protocol == "rdma" {
                place.job(host, &line).spawn()
            } else {
                host.user(line).spawn()
            }
        };
        let mut target = job(server, "");
        target.wait_for_output(" ready\n");
        let printed = target.stdout();
        let card = printed.lines().find_map(|line| line.strip_suffix(" ready")).unwrap();
        number(job(client, card).succeeds().stdout.lines().last().unwrap_or_default())
    })
}

/// In ms. The first start, which unpacks the library, is left out.
pub fn start_up() -> f64 {
    const STARTS: u32 = 100;
    let host = Host::loopback_only();
    let seconds = |command: &str| {
        let script = format!(
            "set -e; TIMEFORMAT=%R; {command}; time for _ in {{1..{STARTS}}}; do {command}; done"
        );
        number(&host.user("bash -c").arg(script).succeeds().stderr)
    };
    let added = seconds(&format!("{} run -- /bin/true", ferroce_binary())) - seconds("/bin/true");
    added / f64::from(STARTS) * 1e3
}

/// Processor seconds of a script that never uses RDMA, under `ferroce run` or not. It must succeed.
pub fn bystander(script: &str, under_ferroce: bool) -> f64 {
    let host = Host::loopback_only();
    let (original, sources) =
        (repository().join("crates/ferroce-tests/c/cm_trace"), host.home().join("sources"));
    host.root("cp -r").arg(original.to_string_lossy()).arg(sources.to_string_lossy()).succeeds();
    let job = if under_ferroce { host.rdma("bash -c") } else { host.user("bash -c") };
    let job = job.arg(format!("TIMEFORMAT='%U %S'; time {{ ({script}) >log 2>&1; }}"));
    let job =
        job.env("SOURCES", sources.to_string_lossy()).env("ALLOCATIONS", program("allocations.c"));
    job.limit_seconds(300).succeeds().stderr.split(' ').map(number).sum()
}

fn program(source: &str) -> String {
    compile_c(&Path::new(env!("CARGO_MANIFEST_DIR")).join("c").join(source))
}

fn number(text: &str) -> f64 {
    text.trim().parse().unwrap_or_else(|_| panic!("{text:?} is not a number"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_c_programs_compile_cleanly() {
        for source in ["allocations.c", "limits.c", "no_cma.c", "scale"] {
            assert!(std::fs::exists(super::program(source)).unwrap());
        }
    }
}
