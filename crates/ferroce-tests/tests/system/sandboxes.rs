//! ferroce starts wherever a TCP program does: in containers, under filters and limits.

use std::fs;

use ferroce_tests::{Host, Job, c_program, ferroce_binary, scratch_directory, stage};
use serde_json::{Value, json};

/// Runs both ends in one sandbox. The client tries until the server listens.
const RPING: &str = "rping -s -a 127.0.0.1 -C 3 -V -S 60000 & \
    until rping -c -a 127.0.0.1 -C 3 -V -S 60000 -v; do \
    kill -0 $! && [ $((tries += 1)) -lt 30 ] || exit; done; wait $!";

#[track_caller]
fn pings(job: Job<'_>) {
    let output = job.succeeds();
    assert_eq!(output.stdout.matches("ping data").count(), 3, "{}", output.stderr);
}

/// The command with no library beside it, as cargo and pip install it.
fn lone_command() -> String {
    let folder = scratch_directory().join("bin");
    fs::create_dir(&folder).unwrap();
    fs::hard_link(ferroce_binary(), folder.join("ferroce")).unwrap();
    folder.join("ferroce").display().to_string()
}

/// The profile that Podman and CRI-O give a container with no capabilities.
fn standard_seccomp_profile() -> Value {
    let text = fs::read_to_string("/usr/share/containers/seccomp.json").unwrap();
    let mut profile: Value = serde_json::from_str(&text).unwrap();
    let architecture = json!(if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" });
    profile["syscalls"].as_array_mut().unwrap().retain(|rule| {
        let needs = &rule["includes"];
        needs["caps"].is_null()
            && needs["arches"].as_array().is_none_or(|list| list.contains(&architecture))
    });
    profile
}

/// A container with a read-only root, no capabilities, a `noexec` `/dev/shm`, and a `/tmp` as
/// Kubernetes makes an `emptyDir`. It has a network of its own, with only `lo`.
fn hardened_pod<'a>(host: &'a Host, runtime: &str, script: &str) -> Job<'a> {
    let (bundle, command) = (scratch_directory(), lone_command());
    for folder in ["usr", "etc", "proc", "dev", "tmp", "opt"] {
        fs::create_dir_all(bundle.join("root").join(folder)).unwrap();
    }
    for link in ["bin", "lib", "lib64"] {
        std::os::unix::fs::symlink(format!("usr/{link}"), bundle.join("root").join(link)).unwrap();
    }
    let bind = |source: &str, to| json!({ "destination": to, "type": "bind", "source": source, "options": ["bind", "ro"] });
    let memory = |to, options: &[&str]| json!({ "destination": to, "type": "tmpfs", "source": "tmpfs", "options": options });
    let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({ "type": kind }));
    let configuration = json!({
        "ociVersion": "1.0.2",
        "root": { "path": "root", "readonly": true },
        "process": {
            "user": { "uid": 1000, "gid": 1000 },
            "args": ["ferroce", "run", "--", "sh", "-c", script],
            "env": ["PATH=/opt:/usr/bin", "HOME=/"],
            "cwd": "/",
            "capabilities": {},
            "noNewPrivileges": true,
        },
        "mounts": [
            { "destination": "/proc", "type": "proc", "source": "proc" },
            bind("/usr", "/usr"),
            bind(command.trim_end_matches("/ferroce"), "/opt"),
            memory("/dev", &["mode=755"]),
            memory("/dev/shm", &["mode=1777", "noexec"]),
            memory("/tmp", &["mode=777"]),
        ],
        "linux": { "namespaces": namespaces, "seccomp": standard_seccomp_profile() },
    });
    fs::write(bundle.join("config.json"), configuration.to_string()).unwrap();
    let bundle = bundle.display();
    // The runtime's children leave its process group, but end with its PID namespace.
    let job = host.root(format!("{runtime} --root {bundle}/state run --bundle {bundle} pod"));
    job.under("unshare --pid --fork --kill-child --mount-proc")
}

#[test]
fn rping_passes_in_a_hardened_pod() {
    let host = Host::loopback_only();
    // The runtime only looks at the version.
    host.root("mount -t cgroup2 none /sys/fs/cgroup").succeeds();
    pings(hardened_pod(
        &host,
        "crun --cgroup-manager disabled",
        &format!("ibv_devices && {{ {RPING}; }}"),
    ));
}

#[test]
fn rping_passes_under_gvisor() {
    let host = Host::loopback_only();
    pings(hardened_pod(&host, "runsc --ignore-cgroups --network none", RPING).limit_seconds(180));
}

#[test]
fn rping_passes_under_filters_and_limits() {
    let (host, filtered) = (Host::loopback_only(), c_program("filtered"));
    let rules = ["service", "memfd_create", "fstatfs", "msync", "process_vm_readv", "statx"];
    let launchers = rules.map(|rule| format!("{filtered} {rule}"));
    for launcher in launchers.iter().map(String::as_str).chain(["prlimit --fsize=0"]) {
        // The limit would apply to the file that takes the output.
        let line = format!("{launcher} {} run -- sh -c '{RPING}' 2>&1 | cat", ferroce_binary());
        pings(host.user("bash -o pipefail -c").arg(line));
    }
}

#[test]
fn a_process_that_can_make_no_file_reaches_another_user_and_leaves_nothing() {
    let (host, filter) = (Host::loopback_only(), c_program("filtered") + " memfd_create");
    let server = host.rdma("rping -s -a 127.0.0.1 -C 3 -V").as_user(1000).under(&filter).serve();
    let client = host.rdma("rping -c -a 127.0.0.1 -C 3 -V -v").under(&filter).spawn();
    let id = client.id().to_string();
    assert_eq!(client.succeeds().stdout.matches("ping data").count(), 3);
    server.succeeds();
    let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    assert!(segments.lines().all(|line| line.split_whitespace().nth(4) != Some(&id)), "{segments}");
}

#[test]
fn a_filtered_service_reaches_another_host() {
    let ((server, client), filter) = (Host::pair(1500), c_program("filtered") + " service");
    let line = |role| format!("rping {role} -a {} -C 3 -V -v", server.ipv4());
    let listener = server.rdma(line("-s")).under(&filter).serve();
    pings(client.rdma(line("-c")).under(&filter));
    listener.succeeds();
}

#[test]
fn programs_that_can_have_no_rdma_still_run_and_doctor_says_why() {
    let host = Host::loopback_only();
    fs::write(host.home().join("plain.c"), "int main(void) { return 42; }").unwrap();
    let script = "musl-gcc plain.c -o musl && cc -static plain.c -o static && cc plain.c -o set-id \
        && chmod u+s set-id && cc plain.c -o embedded -u ibv_get_device_list -l:libibverbs.a \
        -lnl-route-3 -lnl-3 && echo '#!./musl' >script && chmod +x script";
    host.root("sh -c").arg(script).succeeds();
    for (program, cause) in [
        ("musl", "uses musl"),
        ("script", "uses musl"),
        ("static", "linked statically"),
        ("set-id", "set-ID"),
        ("embedded", "copy of libibverbs"),
    ] {
        let output = host.rdma("sh -c").arg(format!("./{program}")).output();
        assert_eq!((output.status.code(), &*output.stderr), (Some(42), ""), "{program}");
        let report = host.ferroce(format!("doctor ./{program}")).output();
        assert!(report.status.code() == Some(1) && report.stdout.contains(cause), "{report}");
    }
    for program in ["rping", &stage("/usr/bin/rping")] {
        let report = host.ferroce(format!("doctor {program}")).succeeds().stdout;
        assert!(report.contains("ferroce in place of rdma-core"), "{report}");
    }
}
