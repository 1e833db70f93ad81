//! Files that an unprivileged user and the guest can reach, wherever the checkout is.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, process};

use crate::janitor::Janitor;

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// A new directory that everyone may write, removed when the test binary ends. It is under `/tmp`,
/// which the guest shares, and has no space in its name.
pub fn scratch_directory() -> PathBuf {
    static ROOT: OnceLock<(String, Janitor)> = OnceLock::new();
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let (root, _) = ROOT.get_or_init(|| {
        let root = format!("/tmp/ferroce-tests.{}", process::id());
        let set_up = r#"rm -rf "$1" && mkdir -m 755 "$1""#;
        let janitor = Janitor::start(&[], set_up, r#"rm -rf "$1""#, &[&root]);
        (root, janitor)
    });
    let directory = Path::new(root).join(NEXT.fetch_add(1, Ordering::Relaxed).to_string());
    fs::create_dir(&directory).unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o1777)).unwrap();
    directory
}

/// Copies a file to where everyone can read and run it, and returns the copy's path.
pub fn stage(file: impl AsRef<Path>) -> String {
    let file = file.as_ref();
    let copy = scratch_directory().join(file.file_name().unwrap());
    // Written by another process: a child forked by one of our threads would otherwise hold the
    // file open for writing, and running it would fail with ETXTBSY.
    build(Command::new("install").args(["-m", "755"]).arg(file).arg(&copy));
    copy.display().to_string()
}

/// The `ferroce` command: `FERROCE_TEST_BINARY` if that is set, or else freshly built.
pub fn ferroce_binary() -> &'static str {
    static BINARY: OnceLock<String> = OnceLock::new();
    BINARY.get_or_init(|| {
        if let Some(path) = env::var_os("FERROCE_TEST_BINARY") {
            return install(path);
        }
        install(cargo_build(&["--package", "ferroce-cli"]).join("ferroce"))
    })
}

/// An example of one of the crates. With `FERROCE_TEST_BINARY`, it must have been built already.
pub fn example(package: &str, name: &str) -> String {
    let profile = match env::var_os("FERROCE_TEST_BINARY") {
        Some(_) => profile_directory(),
        None => cargo_build(&["--package", package, "--all-features", "--example", name]),
    };
    stage(profile.join("examples").join(name))
}

/// Builds in the test's own profile, and gives that profile's directory.
fn cargo_build(arguments: &[&str]) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet"]).args(arguments).current_dir(repository());
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    // Build scripts that watch this package's variables would make cargo build again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    build(&mut cargo);
    profile_directory()
}

fn profile_directory() -> PathBuf {
    let this = env::current_exe().unwrap();
    this.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap().to_owned()
}

/// Stages the command with its library beside it, as the packages have it, so that no host has to
/// unpack its own.
fn install(command: impl AsRef<Path>) -> String {
    let command = stage(command);
    let libraries = Path::new(&command).ancestors().nth(2).unwrap().join("lib");
    let script = r#"umask 022 && "$0" env"#;
    build(Command::new("sh").args(["-c", script, &command]).env("XDG_CACHE_HOME", libraries));
    command
}

/// Compiles `c/NAME.c`, or all of `c/NAME/*.c`, of this crate, and returns the program's path.
pub fn c_program(name: &str) -> String {
    c_program_with(name, "")
}

/// As [`c_program`], with more options for the compiler.
pub fn c_program_with(name: &str, options: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("c").join(name);
    compile(&if path.is_dir() { path } else { path.with_extension("c") }, options)
}

/// Compiles a C file, or a directory of them, against the system's RDMA libraries, once.
pub fn compile_c(source: &Path) -> String {
    compile(source, "")
}

fn compile(source: &Path, options: &str) -> String {
    static PROGRAMS: Mutex<BTreeMap<(PathBuf, String), String>> = Mutex::new(BTreeMap::new());
    let mut programs = PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
    let compile = || {
        let mut sources = match fs::read_dir(source) {
            Ok(entries) => entries.map(|entry| entry.unwrap().path()).collect(),
            Err(_) => vec![source.to_owned()],
        };
        sources.retain(|path| path.extension().is_some_and(|extension| extension == "c"));
        sources.sort();
        let program = scratch_directory().join(source.file_stem().unwrap());
        build(
            Command::new("cc")
                .args(["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-pthread"])
                .args(options.split_whitespace())
                .args(sources)
                .args(["-Wl,--as-needed", "-lrdmacm", "-libverbs", "-libumad", "-o"])
                .arg(&program),
        );
        fs::set_permissions(&program, Permissions::from_mode(0o755)).unwrap();
        program.display().to_string()
    };
    programs.entry((source.to_owned(), options.to_owned())).or_insert_with(compile).clone()
}

fn build(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed:\n{errors}");
}
