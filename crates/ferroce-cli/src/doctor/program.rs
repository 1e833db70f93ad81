//! The check of a program: whether `ferroce run` can give it RDMA.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use elf::endian::AnyEndian;
use elf::{ElfBytes, abi};

use super::Finding;
use crate::backend::Outcome;
use crate::library;

const SUBJECT: &str = "program";
const REBUILD: &str = "use a build that links glibc and rdma-core dynamically";
/// Linux follows this many `#!` lines.
const MOST_INTERPRETERS: usize = 4;
/// Every copy of libibverbs holds this message.
const MARK_OF_LIBIBVERBS: &str = "libibverbs: Warning: RLIMIT_MEMLOCK";

/// The file that a shell would run for `name`.
pub(super) fn find(name: &str) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0);
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(name)).find(is_program)
}

pub(super) fn check(path: &Path) -> Outcome<Vec<Finding>> {
    let (mut path, mut findings) = (path.to_owned(), Vec::new());
    for _ in 0..=MOST_INTERPRETERS {
        let bytes = read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        let Some(next) = interpreter(&bytes) else {
            findings.push(executable(&path, &bytes)?);
            return Ok(findings);
        };
        let fact = format!("{} is a script: check the programs that it starts too", path.display());
        findings.push(Finding::fine(SUBJECT, fact));
        path = next;
    }
    Err(format!("{}: scripts start each other without end", path.display()).into())
}

fn read(path: &Path) -> Outcome<Vec<u8>> {
    if path.metadata()?.is_file() { Ok(fs::read(path)?) } else { Err("not a program".into()) }
}

fn interpreter(script: &[u8]) -> Option<PathBuf> {
    let line = script.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words = str::from_utf8(line).ok()?.split_whitespace();
    let first = words.next()?;
    let named = words.find(|word| !word.starts_with('-')).filter(|_| first.ends_with("/env"));
    Some(named.and_then(find).unwrap_or(first.into()))
}

fn executable(path: &Path, bytes: &[u8]) -> Outcome<Finding> {
    let name = path.display();
    let file = ElfBytes::<AnyEndian>::minimal_parse(bytes)
        .map_err(|_| format!("{name}: neither an ELF program nor a script"))?;
    let segment = file.segments().into_iter().flatten().find(|it| it.p_type == abi::PT_INTERP);
    let loader = segment.map(|it| file.segment_data(&it)).transpose()?.map(String::from_utf8_lossy);
    let own_machine = if cfg!(target_arch = "aarch64") { abi::EM_AARCH64 } else { abi::EM_X86_64 };
    let (cause, remedy) = match loader {
        _ if file.ehdr.e_machine != own_machine => ("is for another architecture", REBUILD),
        None => ("is linked statically, so it loads no library", REBUILD),
        Some(loader) if loader.contains("musl") => ("uses musl, and the library glibc", REBUILD),
        _ if gains_privilege(path)? => (
            "is set-ID or has file capabilities, so its loader ignores ferroce's variables",
            "run a plain copy of it",
        ),
        _ if String::from_utf8_lossy(bytes).contains(MARK_OF_LIBIBVERBS) => {
            ("has a copy of libibverbs linked in", REBUILD)
        }
        _ => return load(path),
    };
    Ok(Finding::broken(SUBJECT, format_args!("{name} gets no RDMA: it {cause}"), remedy))
}

fn gains_privilege(path: &Path) -> Outcome<bool> {
    let (facts, user) = (path.metadata()?, rustix::process::getuid());
    let has_capabilities = rustix::fs::getxattr(path, "security.capability", &mut [0; 64]).is_ok();
    Ok(facts.mode() & libc::S_ISUID != 0 && facts.uid() != user.as_raw()
        || facts.mode() & libc::S_ISGID != 0 && facts.gid() != rustix::process::getgid().as_raw()
        || has_capabilities && !user.is_root())
}

/// Has the loader bind it to the library, without running it.
fn load(path: &Path) -> Outcome<Finding> {
    let list = |command: &mut Command| -> Outcome<String> {
        let output = command.arg("--").arg(path).env("LC_ALL", "C").output();
        let output = output.map_err(|error| format!("cannot run ldd: {error}"))?;
        Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    };
    let (name, bound) =
        (path.display(), list(Command::new("ldd").arg("-r").envs(library::variables()?))?);
    let complaints = ["not found", "undefined symbol", "ERROR", "not a dynamic executable"];
    if let Some(line) = bound.lines().find(|line| complaints.iter().any(|it| line.contains(it))) {
        let fact = format!("{name} does not load: {}", line.trim());
        return Ok(Finding::broken(SUBJECT, fact, "`ferroce run -- ldd -r PROGRAM` shows more"));
    }
    let plain = list(Command::new("ldd").env_remove("LD_PRELOAD"))?;
    let fact = match plain.contains("libibverbs.so") || plain.contains("librdmacm.so") {
        true => "loads, with ferroce in place of rdma-core",
        false => "loads, and links no RDMA library: it gets ferroce if it opens one",
    };
    Ok(Finding::fine(SUBJECT, format_args!("{name} {fact}")))
}
