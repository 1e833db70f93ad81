//! `ferroce run` around real programs: loading, signals, statuses and the log.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use ferroce_tests::{Host, Signal};

/// The packages of `scripts/packages.txt`, and their libraries, that link to rdma-core.
const PACKAGES: &str = "rdmacm-utils ibverbs-utils perftest qperf fio libfabric1 libucx0 \
    libopenmpi3 tgt qemu-system-x86 python3-pyverbs libgloo0 ibverbs-providers";

/// Whether this is an ELF file that imports a versioned symbol of libibverbs or librdmacm.
fn uses_rdma(path: &str) -> bool {
    let is_plain_file = fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_file());
    let may_be_code = path.contains("bin/") || path.contains(".so");
    is_plain_file && may_be_code && {
        let bytes = fs::read(path).unwrap();
        // The dynamic linker's strings come early in the file.
        let start = String::from_utf8_lossy(&bytes[..bytes.len().min(4 << 20)]);
        start.starts_with("\x7fELF")
            && (start.contains("\0IBVERBS_") || start.contains("\0RDMACM_"))
    }
}

#[test]
fn every_debian_binary_links_with_no_loader_warning() {
    let host = Host::loopback_only();
    for package in PACKAGES.split_whitespace() {
        let files = host.user(format!("dpkg-query --listfiles {package}")).succeeds().stdout;
        // rdma-core loads its own providers; programs link only to the vendors' public libraries.
        let linked = files.lines().filter(|path| !path.contains("-rdmav") && uses_rdma(path));
        let linked: Vec<_> = linked.collect();
        assert!(!linked.is_empty(), "nothing in {package} uses RDMA");
        for path in linked {
            let report = host.rdma(format!("ldd -r {path}")).succeeds();
            let text = format!("{}{}", report.stdout, report.stderr);
            // Plug-ins leave their host program's symbols open, and those have no version.
            let is_open =
                |line: &&str| line.starts_with("undefined symbol") && !line.contains("version");
            let complaints = ["undefined symbol", "not found", "no version information", "ERROR"];
            let systems = ["linux-gnu/libibverbs.so", "linux-gnu/librdmacm.so"];
            for line in text.lines().filter(|line| !is_open(line)) {
                assert!(!complaints.iter().any(|word| line.contains(word)), "{path}: {line}");
                let is_the_systems = systems.iter().any(|word| line.contains(word));
                assert!(!is_the_systems || line.contains("/ferroce/"), "{path}: {line}");
            }
            assert!(text.contains("ferroce"), "{path}: {report}");
        }
    }
}

#[test]
fn programs_that_only_link_to_rdma_start_quietly() {
    let host = Host::loopback_only();
    let versions = ["fio", "qperf", "fi_info", "tgtd", "qemu-system-x86_64"];
    for line in versions.map(|program| format!("{program} --version")) {
        let (plain, ours) = (host.user(&line).output(), host.rdma(&line).output());
        assert!(!plain.stdout.is_empty(), "{line}: {plain}");
        assert_eq!(
            (ours.status, ours.stdout, ours.stderr),
            (plain.status, plain.stdout, plain.stderr)
        );
    }
    let import =
        host.rdma("/usr/bin/python3 -c").arg("import pyverbs.device, pyverbs.cmid, pyverbs.qp");
    assert_eq!(import.succeeds().stderr, "");
}

#[test]
fn signals_end_a_program_that_waits_in_the_library() {
    let host = Host::loopback_only();
    for signal in [Signal::TERM, Signal::USR1, Signal::KILL] {
        // The same port each time: it is free again as soon as its owner is gone.
        let server = host.rdma("rping -s -a 127.0.0.1").serve();
        server.signal(signal);
        assert_eq!(server.wait().status.signal(), Some(signal.as_raw()));
    }
}

#[test]
fn the_exit_status_passes_through() {
    let status = Host::loopback_only().rdma("sh -c").arg("ibv_devices && exit 42").output().status;
    assert_eq!(status.code(), Some(42));
}

#[test]
fn a_missing_program_gives_one_line_and_127() {
    let output = Host::loopback_only().rdma("no-such-program").output();
    assert_eq!(output.status.code(), Some(127));
    assert_eq!((output.stdout.as_str(), output.stderr.lines().count()), ("", 1), "{output}");
    assert!(output.stderr.contains("no-such-program"), "{output}");
}

#[test]
fn the_log_says_why_a_call_failed_and_is_otherwise_silent() {
    let host = Host::loopback_only();
    let program = ferroce_tests::c_program("incomplete_transition");
    let quiet = host.rdma(&program).env("FERROCE_LOG", "").succeeds();
    assert_eq!(quiet.stderr, "");
    let logged = host.rdma(&program).env("FERROCE_LOG", "warn").succeeds();
    let line = logged.stderr.lines().find(|line| line.contains("modify_qp"));
    assert!(line.is_some_and(|line| line.contains("RTR") && line.contains("DEST_QPN")), "{logged}");
}

#[test]
fn the_log_traces_a_handshake() {
    let host = Host::loopback_only();
    let server = host.rdma("rping -s -a 127.0.0.1 -C 1").serve();
    let client = host.rdma("rping -c -a 127.0.0.1 -C 1").env("FERROCE_LOG", "debug").succeeds();
    server.succeeds();
    for step in ["REQ", "REP", "RTU"] {
        assert!(client.stderr.contains(step), "no {step}: {client}");
    }
}
