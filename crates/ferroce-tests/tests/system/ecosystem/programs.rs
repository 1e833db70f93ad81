//! UCX, libfabric, qperf, fio and the remaining pingpongs, on one host and between two.

use ferroce_tests::{Host, Output};

use super::{first_device, on_one_host_and_two};

/// Runs `line` as a server, then with the server's address as a client, and gives the client's output.
#[track_caller]
pub fn pair(server: &Host, client: &Host, line: &str) -> Output {
    let listener = server.rdma(line).serve();
    let output = client.rdma(format!("{line} {}", server.ipv4())).succeeds();
    listener.succeeds();
    output
}

fn ucx(transport: &str) {
    on_one_host_and_two(|server, client| {
        let device = format!("{}:1", first_device(server));
        let direct = format!("ucx_perftest -n 200 -w 10 -d {device} -x {transport}");
        // Connecting over RC takes UD too.
        let layered = format!(
            "env UCX_TLS={transport},ud_verbs:aux UCX_NET_DEVICES={device} ucx_perftest -n 20 -w 2"
        );
        for line in [
            format!("{direct} -t am_lat"),
            format!("{direct} -t am_bw -D zcopy -s 512"),
            format!("{layered} -t tag_lat"),
            format!("{layered} -t tag_lat -E sleep"),
            format!("{layered} -t tag_bw -s 1000000"),
        ] {
            let output = pair(server, client, &line);
            assert!(
                output.stdout.contains("Final:") && !output.stdout.contains("ERROR"),
                "{output}"
            );
        }
    });
}

#[test]
fn ucx_perftest_runs_over_rc_verbs() {
    ucx("rc_verbs");
}

#[test]
fn ucx_perftest_runs_over_ud_verbs() {
    ucx("ud_verbs");
}

fn libfabric(provider: &str, endpoint: &str) {
    on_one_host_and_two(|server, client| {
        let device = first_device(server);
        for size in [64, 262_144] {
            let line =
                format!("fi_pingpong -p {provider} -e {endpoint} -d {device} -c -I 20 -S {size}");
            let output = pair(server, client, &line);
            assert!(output.stdout.contains("=20"), "{output}");
        }
    });
}

#[test]
fn fi_pingpong_runs_on_message_endpoints() {
    libfabric("verbs", "msg");
}

#[test]
fn fi_pingpong_runs_on_reliable_datagrams_through_rxm() {
    libfabric("verbs;ofi_rxm", "rdm");
}

/// qperf gives a test a whole second at least, so each kind of queue pair gets only a few.
fn qperf(server: &Host, client: &Host, options: &str, tests: &[&str]) {
    let listener = server.rdma("qperf").serve();
    let line = format!("qperf {} -t 1 {options} {} quit", server.ipv4(), tests.join(" "));
    let output = client.rdma(line).succeeds();
    listener.succeeds();
    assert!(tests.iter().all(|test| output.stdout.contains(&format!("{test}:\n"))), "{output}");
    // Unreliable tests print what was sent and what arrived.
    let figures = output.stdout.lines().filter_map(|line| line.split_once('='));
    let figures: Vec<f64> =
        figures.map(|(_, rest)| rest.split_whitespace().next().unwrap().parse().unwrap()).collect();
    assert!(figures.len() >= tests.len() && figures.iter().all(|figure| *figure > 0.0), "{output}");
}

#[test]
fn qperf_runs_its_rc_tests_through_the_connection_manager() {
    let tests = ["rc_lat", "rc_bw", "rc_rdma_read_bw", "ver_rc_fetch_add"];
    on_one_host_and_two(|server, client| qperf(server, client, "-cm1", &tests));
}

#[test]
fn qperf_runs_its_rc_uc_and_ud_tests_with_lids() {
    let tests = ["rc_lat", "rc_rdma_write_poll_lat", "uc_lat", "uc_bw", "ud_lat", "ud_bw"];
    on_one_host_and_two(|server, client| qperf(server, client, "-mt 1024 -m 1024", &tests));
}

#[test]
fn fio_runs_its_rdma_engine() {
    on_one_host_and_two(|server, client| {
        let job = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=4m";
        for verb in ["write", "read", "send"] {
            // fio allows no RNR retry, so every receive has to be posted in advance.
            let listener = server.rdma(format!("{job} --rw=read --iodepth=64")).serve();
            let line =
                format!("{job} --rw=write --iodepth=4 --verb={verb} --hostname={}", server.ipv4());
            let output = client.rdma(line).succeeds();
            assert!(output.stdout.contains("io=4096KiB"), "{output}");
            listener.succeeds();
        }
    });
}

#[test]
fn the_uc_and_srq_pingpongs_run() {
    on_one_host_and_two(|server, client| {
        for program in ["ibv_uc_pingpong", "ibv_srq_pingpong"] {
            let output = pair(server, client, &format!("{program} -g 1 -n 100 -c"));
            assert!(
                output.stdout.contains("100 iters") && !output.stdout.contains("invalid"),
                "{output}"
            );
        }
    });
}

#[test]
fn the_xrc_pingpong_runs() {
    on_one_host_and_two(|server, client| {
        let output = pair(server, client, "ibv_xsrq_pingpong -g 1 -n 100");
        assert!(output.stdout.contains("success"), "{output}");
    });
}

#[test]
fn the_rc_pingpong_runs_with_each_extension() {
    on_one_host_and_two(|server, client| {
        // On-demand, implicit, prefetched; timestamps; device memory; ibv_wr_*.
        for options in ["-o -O -P", "-t", "-j", "-N"] {
            let output = pair(server, client, &format!("ibv_rc_pingpong -g 1 -n 100 -c {options}"));
            assert!(
                output.stdout.contains("100 iters") && !output.stdout.contains("invalid"),
                "{output}"
            );
        }
    });
}
