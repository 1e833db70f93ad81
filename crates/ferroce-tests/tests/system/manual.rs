//! Runs the commands of the README and the manual, as they are written.
//!
//! Each `sh` block, and the `$` lines of each `console` block, is one script for a user on a host of
//! its own. A line that ends in `# on 192.0.2.1` is a server on the neighbouring host.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, panic};

use ferroce_tests::{Host, example, ferroce_binary, repository, scratch_directory};

use crate::packages::PACKAGES;

const ON_THE_NEIGHBOUR: &str = "# on 192.0.2.1";

/// A command with one of these words is not run here, for the reason beside it.
const ELSEWHERE: [(&str, &str); 7] = [
    ("cargo ", "it compiles: scripts/check-install and the crates' own tests do"),
    ("scripts/", "these are the tests themselves, and only their existence is checked"),
    ("/tmp/cm_trace", "the differential suite does it"),
    ("mpicc ", "the tests of MPI do it"),
    ("mpirun ", "the tests of MPI do it, with a stand-in for ssh"),
    ("valkey-", "it must be compiled: scripts/applications runs it"),
    ("docker ", "it needs an image registry: sandboxes runs the containers"),
];

fn pages() -> Vec<(String, String)> {
    let manual = fs::read_dir(repository().join("docs")).unwrap().map(|it| it.unwrap().path());
    let paths = manual.chain([repository().join("README.md")]);
    let read = |path: PathBuf| (path.display().to_string(), fs::read_to_string(path).unwrap());
    paths.filter(|path| path.extension().is_some_and(|it| it == "md")).map(read).collect()
}

/// The commands of each block.
fn blocks(page: &str) -> Vec<Vec<String>> {
    let commands = |block: &str| {
        let (language, text) = block.split_once('\n')?;
        let prompt = [("sh", ""), ("console", "$ ")].into_iter().find(|it| it.0 == language)?.1;
        let text = text.replace("\\\n", "");
        Some(text.lines().filter_map(|line| line.strip_prefix(prompt)).map(Into::into).collect())
    };
    page.split("```").skip(1).step_by(2).filter_map(commands).collect()
}

fn runs_here(command: &str) -> bool {
    for script in command.split_whitespace().filter(|word| word.starts_with("scripts/")) {
        assert!(repository().join(script).exists(), "{command}");
    }
    let command = command.split('#').next().unwrap_or_default();
    !command.trim().is_empty() && !ELSEWHERE.iter().any(|(word, _)| command.contains(word))
}

/// The files of a checkout that the commands name, where the reader can reach them.
fn checkout() -> String {
    let folder = scratch_directory().display().to_string();
    let script = format!(
        "cd \"$0\" && cp -r --parents crates/ferroce-wire/tests/captures {folder} \
         && cp crates/ferroce-tests/manual/reader.sh {folder} \
         && install -D -t {folder}/target/debug/examples {} && chmod -R a+rX {folder}",
        example("ferroce-socket", "grpc")
    );
    let host = Host::loopback_only();
    host.root("sh -c").arg(script).arg(repository().display().to_string()).succeeds();
    folder
}

fn run(commands: &[String], checkout: &str) {
    let (neighbour, host) = Host::pair(1500);
    for (host, number) in [(&neighbour, 1), (&host, 2)] {
        let script = format!(
            "ip -4 address flush dev eth0 && ip address add 192.0.2.{number}/24 dev eth0 \
             && ip link add eth1 up type veth peer name far && ip link set far up \
             && ip address add 198.51.100.{number}/24 dev eth1"
        );
        host.root("sh -c").arg(script).succeeds();
    }
    let job = |host, script: &str| {
        let job =
            Host::user(host, "bash -c").arg(format!(". $CHECKOUT/reader.sh; set -x\n{script}"));
        let job = job.env("COMMAND", ferroce_binary().trim_end_matches("/ferroce"));
        job.env("CHECKOUT", checkout).env("PACKAGES", &*PACKAGES).env("FERROCE_BACKEND", "software")
    };
    let (theirs, own): (Vec<_>, Vec<_>) =
        commands.iter().map(String::as_str).partition(|line| line.ends_with(ON_THE_NEIGHBOUR));
    let _server = job(&neighbour, theirs.first().unwrap_or(&"ferroce ping --listen")).serve();
    job(&host, &own.join("\n")).limit_seconds(180).succeeds();
}

#[test]
fn its_commands_succeed() {
    let (checkout, mut count, mut failures) = (checkout(), 0, Vec::new());
    for (name, page) in pages() {
        for mut commands in blocks(&page) {
            commands.retain(|command| runs_here(command));
            if !commands.is_empty() {
                count += commands.len();
                if panic::catch_unwind(|| run(&commands, &checkout)).is_err() {
                    failures.push((name.clone(), commands));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    assert!(count >= 30, "only {count} commands were found");
}

#[test]
fn each_subcommand_and_flag_that_it_mentions_exists() {
    let (host, mut helps) = (Host::loopback_only(), BTreeMap::new());
    for (name, page) in pages() {
        for mention in page.split("`ferroce ").skip(1).filter_map(|rest| rest.split('`').next()) {
            let mut words = mention.split_whitespace().take_while(|word| *word != "--");
            let is_subcommand = |word: &&str| word.bytes().all(|byte| byte.is_ascii_lowercase());
            let Some(subcommand) = words.next().filter(is_subcommand) else { continue };
            let ask = || host.ferroce(format!("help {subcommand}")).succeeds().stdout;
            let help = helps.entry(subcommand.to_owned()).or_insert_with(ask);
            for flag in words.filter(|word| word.starts_with("--")) {
                let flag = flag.split('=').next().unwrap_or(flag);
                assert!(
                    help.split_whitespace().any(|word| word.split(['=', '[']).next() == Some(flag)),
                    "{name}: ferroce {mention}"
                );
            }
        }
    }
    assert!(helps.len() >= 8);
}
