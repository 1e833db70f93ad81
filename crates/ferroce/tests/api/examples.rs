//! The examples, and the README's.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use ferroce_tests::{Host, Job, Process, repository, scratch_directory, stage};

/// Cargo, without the variables that would make it build this package's dependencies again.
fn cargo(directory: &Path, arguments: &str) {
    let mut cargo = Command::new(env!("CARGO"));
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|it| name.to_string_lossy().starts_with(it))
        {
            cargo.env_remove(name);
        }
    }
    run(cargo.args(arguments.split(' ')).current_dir(directory));
}

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// The path of an example. They are built already where the `ferroce` command is.
pub fn example(name: &'static str) -> String {
    static STAGED: Mutex<BTreeMap<&str, String>> = Mutex::new(BTreeMap::new());
    let mut staged = STAGED.lock().unwrap();
    if staged.is_empty() && std::env::var_os("FERROCE_TEST_BINARY").is_none() {
        let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
        cargo(repository(), &format!("build --package ferroce --examples --profile {profile}"));
    }
    let this = std::env::current_exe().unwrap();
    let profile = this.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap();
    staged.entry(name).or_insert_with(|| stage(profile.join("examples").join(name))).clone()
}

/// Starts a server, and gives the address that it says it listens at.
pub fn start(server: Job<'_>) -> (Process, String) {
    let mut server = server.spawn();
    server.wait_until("it listens", |server| server.stdout().ends_with('\n'));
    let address = server.stdout().trim().strip_prefix("listening at ").unwrap().to_owned();
    (server, address)
}

fn job<'a>(host: &'a Host, name: &'static str, arguments: &str) -> Job<'a> {
    host.user(format!("{} {arguments}", example(name))).env("FERROCE_BACKEND", "software")
}

#[test]
fn echo() {
    let host = Host::loopback_only();
    for name in ["echo_server", "tokio_echo_server"] {
        let (server, address) = start(job(&host, name, "127.0.0.1:0"));
        let output = job(&host, "echo_client", &format!("{address} hello world")).succeeds();
        assert_eq!((&output.stdout[..], &server.stderr()[..]), ("hello\nworld\n", ""));
    }
    for name in ["echo_server", "tokio_echo_server", "echo_client"] {
        let source = repository().join(format!("crates/ferroce/examples/{name}.rs"));
        assert!(fs::read_to_string(source).unwrap().lines().count() < 30);
    }
}

#[test]
fn copy() {
    let ((server, client), directory) = (Host::pair(9000), scratch_directory());
    let (from, to) = (directory.join("from"), directory.join("to"));
    for size in [0, 2_500_001u32] {
        fs::write(&from, Vec::from_iter((0..size).map(|index| (index % 251) as u8))).unwrap();
        let (serving, address) =
            start(job(&server, "copy", &format!("serve {}:0 {}", server.ipv4(), from.display())));
        let output = job(&client, "copy", &format!("fetch {address} {}", to.display())).succeeds();
        assert_eq!(output.stdout, format!("copied {size} bytes\n"));
        assert!(fs::read(&from).unwrap() == fs::read(&to).unwrap());
        serving.succeeds();
    }
}

#[test]
fn key_value() {
    let host = Host::loopback_only();
    let (_server, address) = start(job(&host, "key_value", "serve 127.0.0.1:0"));
    let ask = |verb, words: &str| job(&host, "key_value", &format!("{verb} {address} {words}"));
    for entry in ["colour turquoise", "shape round", "colour green"] {
        ask("put", entry).succeeds();
    }
    assert_eq!(ask("get", "colour").succeeds().stdout, "green\n");
    assert_eq!(ask("get", "shape").succeeds().stdout, "round\n");
    assert!(ask("get", "size").output().stderr.contains("no such key"));
    assert!(ask("put", &format!("size {}", "x".repeat(200))).output().stderr.contains("too long"));
}

#[test]
fn multicast() {
    let (near, far) = Host::pair(1500);
    let members = [&near, &far, &far].map(|host| {
        let mut member = job(host, "multicast", &format!("{} 239.1.1.1", host.ipv4())).spawn();
        member.wait_for_output("joined");
        member
    });
    let sender = near.ipv4();
    job(&near, "multicast", &format!("{sender} 239.1.1.1 hello bye")).succeeds();
    for member in members {
        assert_eq!(
            member.succeeds().stdout,
            format!("joined 239.1.1.1\n{sender}: hello\n{sender}: bye\n")
        );
    }
}

#[test]
fn a_new_crate_builds_and_runs_the_readmes_example_from_a_git_url() {
    // A repository of the working tree, so that what is not committed is tested too.
    let (origin, project) = (scratch_directory(), scratch_directory());
    run(Command::new("cp")
        .args(["-r", "Cargo.toml", "crates"])
        .arg(&origin)
        .current_dir(repository()));
    for line in ["init -q", "add .", "-c user.name=test -c user.email=test@invalid commit -qm test"]
    {
        run(Command::new("git").args(line.split(' ')).current_dir(&origin));
    }

    let readme = fs::read_to_string(repository().join("README.md")).unwrap();
    let section = readme.split_once("From Rust\n").unwrap().1;
    let code = section.split_once("```rust\n").unwrap().1.split_once("```").unwrap().0;
    let manifest = format!(
        "[package]\nname = 'newcomer'\nedition = '2024'\n[profile.dev]\ndebug = false\n\
         [dependencies]\nferroce = {{ git = 'file://{}' }}\n",
        origin.display()
    );
    fs::create_dir(project.join("src")).unwrap();
    fs::write(project.join("src/main.rs"), code).unwrap();
    fs::write(project.join("Cargo.toml"), manifest).unwrap();
    cargo(&project, "build --target-dir target");

    let host = Host::loopback_only();
    let program = host.user(stage(project.join("target/debug/newcomer")));
    assert_eq!(program.env("FERROCE_BACKEND", "software").succeeds().stdout, "hello\n");
}
