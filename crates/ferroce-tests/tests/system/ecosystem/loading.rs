//! The shared object as the loader sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use ferroce_tests::{Host, c_program, repository};

use super::first_device;

fn library(host: &Host) -> String {
    format!("{}/libibverbs.so.1", host.rdma("printenv LD_LIBRARY_PATH").succeeds().stdout.trim())
}

/// Each exported name with its default version, which may be empty.
fn exports(host: &Host, library: &str) -> BTreeMap<String, String> {
    let table = host.root(format!("nm -D --defined-only {library}")).succeeds().stdout;
    let names = table.lines().filter(|line| !line.contains(" A "));
    let names = names.filter_map(|line| line.split_whitespace().last());
    names
        .map(|name| name.split_once("@@").unwrap_or((name, "")))
        .filter(|(name, _)| !name.contains('@'))
        .map(|(name, version)| (name.to_owned(), version.to_owned()))
        .collect()
}

fn system_exports(host: &Host, name: &str) -> BTreeMap<String, String> {
    exports(host, host.user(format!("cc -print-file-name={name}")).succeeds().stdout.trim())
}

#[test]
fn every_symbol_of_the_real_libraries_has_its_version() {
    let host = Host::loopback_only();
    let ours = exports(&host, &library(&host));
    for real in ["libibverbs.so.1", "librdmacm.so.1"] {
        let theirs = system_exports(&host, real);
        assert!(theirs.len() > 50);
        for (name, version) in theirs {
            let expected = if version.contains("PRIVATE") { "" } else { &version };
            assert_eq!(ours.get(&name).map(String::as_str), Some(expected), "{name}");
        }
    }
}

#[test]
fn everything_in_the_version_script_is_exported_and_nothing_stray() {
    let host = Host::loopback_only();
    let ours = exports(&host, &library(&host));
    let script = fs::read_to_string(repository().join("crates/ferroce-capi/link/exports.map"));
    let script = script.unwrap();
    let lists = script.lines().filter(|line| line.starts_with("    ") && !line.contains('*'));
    let listed: BTreeSet<_> =
        lists.flat_map(|line| line.split([' ', ';'])).filter(|name| !name.is_empty()).collect();
    let versioned = ours.iter().filter(|(_, version)| !version.is_empty());
    assert_eq!(versioned.map(|(name, _)| name.as_str()).collect::<BTreeSet<_>>(), listed);

    let c_library = system_exports(&host, "libc.so.6");
    for (name, _) in ours.iter().filter(|(_, version)| version.is_empty()) {
        let private = ["ibv_", "verbs_", "ioctl"].iter().any(|part| name.contains(part));
        assert!(private || c_library.contains_key(name), "{name} leaks out");
    }
}

#[test]
fn programs_that_dlopen_the_libraries_get_ours() {
    let host = Host::new();
    let (device, program) = (first_device(&host), c_program("dlopen"));
    let expected = format!("{device} {device}\n").repeat(2);
    // With and without the preload, which some launchers drop.
    for launcher in ["", "env -u LD_PRELOAD"] {
        for names in ["libibverbs.so.1 librdmacm.so.1", "libibverbs.so librdmacm.so"] {
            let output = host.rdma(format!("{launcher} {program} {names}")).succeeds();
            assert_eq!(output.stdout, expected);
        }
    }
}
