//! The kernel back end, in the Linux guest, and both back ends against other programs.

use std::path::Path;
use std::process::Command;

use ferroce::{Backend, Connection, ErrorKind};
use ferroce_tests::{Host, Job, Linux, scratch_directory};

use crate::examples::{example, start};
use crate::processes::{BINARY, part};
use crate::suite::ADDRESS;

/// Linux's default limit on locked memory.
const LIMITED: &str = "prlimit --memlock=8388608";

/// The guest runs this very binary, as a user with the default limit.
fn suite<'a>(guest: &'a Host, filters: &str) -> Job<'a> {
    guest.root("chmod -R a+rw /dev/infiniband").succeeds();
    let job = guest.user(format!("{} --test-threads 1 {filters}", *BINARY)).under(LIMITED);
    job.env(ADDRESS, guest.ipv4().to_string()).limit_seconds(600)
}

/// Another interface of the guest, with a device of this type on it until this is dropped.
struct Adapter<'a>(&'a Host);

impl<'a> Adapter<'a> {
    const ADDRESS: &'static str = "198.18.9.2";

    fn add(guest: &'a Host, kind: &str) -> Self {
        let script = format!(
            "ip link add spare0 up type dummy && ip address add {}/24 dev spare0 && \
             rdma link add spare type {kind} netdev spare0",
            Self::ADDRESS
        );
        guest.root("sh -c").arg(script).succeeds();
        Self(guest)
    }
}

impl Drop for Adapter<'_> {
    fn drop(&mut self) {
        self.0.root("sh -c").arg("rdma link delete spare; ip link delete spare0").output();
    }
}

fn old_kernel() -> String {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/api/old_kernel.c");
    let library = scratch_directory().join("old_kernel.so");
    let mut compiler = Command::new("cc");
    compiler
        .args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o"])
        .arg(&library)
        .arg(source);
    assert!(compiler.status().unwrap().success());
    library.display().to_string()
}

#[test]
fn the_suite_passes_on_the_kernel() {
    let linux = Linux::shared();
    let output = suite(&linux.guest, "suite::").succeeds();
    for module in
        ["asynchronous", "cancellation", "connections", "datagrams", "endings", "requests", "verbs"]
    {
        assert!(output.stdout.contains(&format!("test suite::{module}::")), "{output}");
    }
}

#[test]
fn the_suite_passes_on_software_iwarp() {
    // iWARP has no datagrams, paths or waiting for receives. It has only TCP's ports, and only its
    // CM connects queue pairs.
    const LACKING: &str = "datagrams verbs:: ids:: object_levels plain_peer port_space \
        cancellation::send_and_flush cancellation::operations cancellation::close";
    let linux = Linux::shared();
    let _adapter = Adapter::add(&linux.guest, "siw");
    let filters = format!("suite:: --skip {}", LACKING.replace(' ', " --skip "));
    let output = suite(&linux.guest, &filters).env(ADDRESS, Adapter::ADDRESS).succeeds();
    assert!(output.stdout.contains("endings::an_idle_receiver"), "{output}");
}

#[test]
fn a_hundred_connections_fit_the_default_limit_and_a_child_leaves_them_alone() {
    let linux = Linux::shared();
    let guest = &linux.guest;
    guest.root("chmod -R a+rw /dev/infiniband").succeeds();
    for name in ["hundred_connections", "forker"] {
        part(guest, name, guest.ipv4()).under(LIMITED).limit_seconds(300).succeeds();
    }
}

#[test]
fn the_address_chooses_the_back_end_and_an_adapter_that_cannot_be_used_is_named() {
    let linux = Linux::shared();
    let guest = &linux.guest;
    let choose = |address: &str, kinds: &str, warning: &str| {
        let output = part(guest, "chooser", address).env("FERROCE_LOG", "warn").succeeds();
        assert!(output.stdout.contains(kinds) && output.stderr.contains(warning), "{output}");
    };
    guest.root("chmod -R o-rw /dev/infiniband").succeeds();
    choose("127.0.0.1", "software and software", "rxe0 cannot be used");
    guest.root("chmod -R a+rw /dev/infiniband").succeeds();
    choose("127.0.0.1", "kernel and software", "");
    choose(&guest.ipv4().to_string(), "kernel and kernel", "");

    let _adapter = Adapter::add(guest, "rxe");
    guest.root("ip link set spare0 down").succeeds();
    guest.root("rdma link delete rxe0").succeeds();
    let chosen = part(guest, "chooser", "127.0.0.1").env("FERROCE_LOG", "warn").output();
    guest.root("rdma link add rxe0 type rxe netdev eth0").succeeds();
    assert!(chosen.stdout.contains("software and software"), "{chosen}");
    assert!(chosen.stderr.contains("spare has no active port"), "{chosen}");
}

#[test]
fn a_kernel_without_query_is_spoken_to_in_the_old_commands() {
    let linux = Linux::shared();
    let tests = "suite::ids::an_id_tells suite::ids::joining suite::connections::messages_of";
    let output = suite(&linux.guest, tests).env("LD_PRELOAD", old_kernel()).succeeds();
    assert!(output.stdout.contains("3 passed"), "{output}");
    let output =
        suite(&linux.guest, "suite::ids::a_native").env("LD_PRELOAD", old_kernel()).output();
    assert!(output.stdout.contains("too old for InfiniBand addresses"), "{output}");
}

#[test]
fn a_size_from_the_kernel_is_not_trusted() {
    let linux = Linux::shared();
    let server = linux.guest.root(format!("{} {}:0", example("echo_server"), linux.guest.ipv4()));
    let server = server.env("FERROCE_BACKEND", "kernel");
    let output = server.env("LD_PRELOAD", old_kernel()).env("KERNEL_LIES", "1").output();
    assert!(output.stderr.contains("family 2 cannot have 65535 bytes"), "{output}");
}

#[test]
fn the_back_ends_talk_to_each_other() {
    let linux = Linux::shared();
    let ends = [(&linux.host, "software"), (&linux.guest, "kernel")];
    for [(server, its), (client, ours)] in [ends, [ends[1], ends[0]]] {
        for (name, address) in [
            ("echo_server", format!("{}:0", server.ipv4())),
            ("tokio_echo_server", format!("[{}]:0", server.ipv6())),
        ] {
            let (_server, address) = start(
                server.root(format!("{} {address}", example(name))).env("FERROCE_BACKEND", its),
            );
            let words = format!("short {}", "long".repeat(5000));
            let client = client.root(format!("{} {address} {words}", example("echo_client")));
            assert_eq!(
                client.env("FERROCE_BACKEND", ours).succeeds().stdout,
                words.replace(' ', "\n") + "\n"
            );
        }
    }
}

/// Debian's pair sends 16 bytes each way.
fn against_debian(theirs: &Host, ours: &Host, backend: &str) {
    let port = 7400 + u16::from(backend == "kernel") * 2 + u16::from(std::ptr::eq(theirs, ours));
    let server = theirs.rdma(format!("rdma_server -s {} -p {port}", theirs.ipv4())).serve();
    let client =
        ours.user(format!("{} {}:{port} 0123456789abcdef", example("echo_client"), theirs.ipv4()));
    let client = if backend == "kernel" { client.as_user(0) } else { client };
    assert_eq!(client.env("FERROCE_BACKEND", backend).succeeds().stdout, "\0".repeat(16) + "\n");
    assert!(server.succeeds().stdout.contains("end 0"));

    let server = ours.user(format!("{} {}:{port}", example("echo_server"), ours.ipv4()));
    let server = if backend == "kernel" { server.as_user(0) } else { server };
    let (_server, _) = start(server.env("FERROCE_BACKEND", backend));
    let client = theirs.rdma(format!("rdma_client -s {} -p {port}", ours.ipv4())).succeeds();
    assert!(client.stdout.contains("end 0"), "{client}");
}

#[test]
fn each_back_end_talks_to_debians_programs_on_linux() {
    let linux = Linux::shared();
    against_debian(&linux.guest, &linux.guest, "kernel");
    against_debian(&linux.guest, &linux.host, "software");
}

#[test]
fn the_software_back_end_talks_to_debians_programs_on_the_drop_in() {
    let host = Host::new();
    against_debian(&host, &host, "software");
}

#[test]
fn no_such_back_end_and_no_device() {
    let host = Host::loopback_only();
    let client = |backend| {
        let job = host.user(format!("{} 127.0.0.1:9", example("echo_client")));
        job.env("FERROCE_BACKEND", backend).output().stderr
    };
    assert!(client("verbs").contains("UnknownBackend: FERROCE_BACKEND: there is no back end"));
    // A machine that has adapters gets further, and finds none on this host's route.
    let refusal = client("kernel");
    assert!(refusal.contains("NoDevice"), "{refusal}");

    host.root("ip link set lo down").succeeds();
    host.enter(|| {
        let backend = Backend::software().unwrap();
        assert_eq!(backend.devices().unwrap(), []);
        let options = ferroce::Options::new().backend(backend);
        let error = Connection::connect_with("127.0.0.1:9", &options).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::NoDevice | ErrorKind::Unreachable), "{error:?}");
    });
}

#[test]
fn a_peer_that_is_killed_ends_the_connection() {
    let host = Host::new();
    let (server, address) =
        start(host.root(format!("{} {}:0", example("echo_server"), host.ipv4())));
    host.enter(|| {
        let options = ferroce::Options::new().backend(Backend::software().unwrap());
        let connection = Connection::connect_with(address, &options).unwrap();
        connection.set_receive_timeout(Some(std::time::Duration::from_secs(30)));
        connection.send(b"alive").unwrap();
        assert_eq!(&connection.receive().unwrap().unwrap()[..], b"alive");
        drop(server);
        assert_eq!(connection.receive().unwrap_err().kind(), ErrorKind::Disconnected);
    });
}
