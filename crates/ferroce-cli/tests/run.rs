//! `ferroce run` and `ferroce env` as a launcher: no test here starts an engine.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, SystemTime};

/// A scratch folder that stands for the home folder and for the temporary one.
struct Scratch(PathBuf);

impl Scratch {
    fn new(name: &str) -> Self {
        let root = std::env::temp_dir().join(format!("ferroce-{name}-{}", std::process::id()));
        for folder in [&root, &root.join("home"), &root.join("tmp")] {
            fs::create_dir(folder).unwrap();
            fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
        }
        Self(root.canonicalize().unwrap())
    }

    fn ferroce(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferroce"));
        command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin");
        command.env("HOME", self.0.join("home")).env("TMPDIR", self.0.join("tmp"));
        command
    }

    fn shell(&self, script: &str) -> Output {
        self.ferroce(&["run", "--", "sh", "-c", script]).output().unwrap()
    }

    fn library(&self) -> PathBuf {
        text(&self.shell("printf %s $LD_LIBRARY_PATH/libibverbs.so.1").stdout).into()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[test]
fn the_status_and_signals_pass_through() {
    let scratch = Scratch::new("status");
    let output = scratch.shell("exit 42");
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(42), ""));
    assert_eq!(scratch.shell("kill -TERM $$").status.signal(), Some(15));
}

#[test]
fn a_program_that_cannot_start_gives_one_line_and_the_shells_status() {
    let scratch = Scratch::new("missing");
    for (program, status) in [("no-such-program", 127), ("/etc/passwd", 126)] {
        let output = scratch.ferroce(&["run", "--", program]).output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert_eq!(text(&output.stderr).lines().count(), 1);
        assert!(text(&output.stderr).contains(program));
    }
}

#[test]
fn flags_become_variables_and_the_programs_own_flags_are_left_alone() {
    let scratch = Scratch::new("flags");
    let script = "echo $FERROCE_LOG $FERROCE_UDP_PORT $0";
    let flags = ["run", "--log", "warn", "--udp-port", "4792", "sh", "-c", script, "--log"];
    assert_eq!(text(&scratch.ferroce(&flags).output().unwrap().stdout), "warn 4792 --log\n");
    let refused = scratch.ferroce(&["run", "--udp-port", "0", "--", "true"]).output().unwrap();
    assert_eq!(refused.status.code(), Some(2));
}

#[test]
fn the_library_is_unpacked_once_and_mended_if_damaged() {
    let scratch = Scratch::new("once");
    let library = scratch.library();
    assert!(library.starts_with(scratch.0.join("home/.cache/ferroce")));
    let first = library.metadata().unwrap();
    assert_eq!(
        scratch.library().metadata().unwrap().modified().unwrap(),
        first.modified().unwrap()
    );
    fs::write(&library, "short").unwrap();
    assert_eq!(scratch.library().metadata().unwrap().len(), first.len());
    // As a power cut may leave a file.
    fs::write(&library, vec![0; first.len() as usize]).unwrap();
    assert!(fs::read(scratch.library()).unwrap().starts_with(b"\x7fELF"));
}

#[test]
fn old_builds_are_removed_unless_they_are_in_use() {
    let scratch = Scratch::new("sweep");
    let cache = scratch.0.join("home/.cache/ferroce");
    let names = [0, 1, 2, 3, 4, 5].map(|days| (format!("{days:020}"), days));
    for (name, days) in names.iter().chain([&("notes".to_owned(), 9)]) {
        fs::create_dir_all(cache.join(name)).unwrap();
        let mut copy = Command::new("install");
        assert!(copy.arg("/bin/cat").arg(cache.join(name)).status().unwrap().success());
        let time = SystemTime::now() - Duration::from_secs(days * 86400);
        fs::File::open(cache.join(name)).unwrap().set_modified(time).unwrap();
    }
    let mut user = Command::new(cache.join(&names[5].0).join("cat"));
    let mut user = user.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    user.stdin.as_ref().unwrap().write_all(b"x").unwrap();
    user.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert!(scratch.library().starts_with(&cache));
    user.wait().unwrap();
    assert_eq!(
        names.map(|(name, _)| cache.join(name).exists()),
        [true, true, true, false, false, true]
    );
    assert!(cache.join("notes").exists());
}

#[test]
fn a_limit_on_file_size_stays_and_never_kills_the_command() {
    let scratch = Scratch::new("limit");
    let under = |limit| {
        let mut command = Command::new("prlimit");
        command.args([limit, env!("CARGO_BIN_EXE_ferroce"), "run", "sh", "-c", "ulimit -f"]);
        command.env_clear().env("HOME", scratch.0.join("home")).output().unwrap()
    };
    let refused = under("--fsize=1024:1024");
    assert_eq!(refused.status.code(), Some(125));
    assert!(text(&refused.stderr).contains("RLIMIT_FSIZE"));
    assert_eq!(text(&under("--fsize=1024:").stdout), "2\n");
    assert_eq!(text(&under("--fsize=0:0").stdout), "0\n");
}

#[test]
fn an_unusable_or_unsafe_home_is_passed_over() {
    let scratch = Scratch::new("fallback");
    let home = scratch.0.join("home");
    fs::set_permissions(&home, Permissions::from_mode(0o777)).unwrap();
    assert!(scratch.library().starts_with(scratch.0.join("tmp")));
    assert!(!home.join(".cache").exists());

    fs::set_permissions(&home, Permissions::from_mode(0o755)).unwrap();
    fs::write(home.join(".cache"), "not a folder").unwrap();
    assert!(scratch.library().starts_with(scratch.0.join("tmp")));
}

#[test]
fn env_prints_what_run_sets_and_keeps_what_was_there() {
    let scratch = Scratch::new("env");
    let library = scratch.library();
    let folder = library.parent().and_then(Path::to_str).unwrap();
    let print = |format| {
        let mut command = scratch.ferroce(&["env", "--format", format]);
        let output = command.env("LD_LIBRARY_PATH", format!("/it's:{folder}")).output().unwrap();
        text(&output.stdout).lines().next().unwrap().to_owned()
    };
    assert_eq!(print("plain"), format!("LD_LIBRARY_PATH={folder}:/it's"));
    assert_eq!(print("shell"), format!(r"export LD_LIBRARY_PATH='{folder}:/it'\''s'"));
}

#[test]
fn loading_the_library_starts_no_thread_and_opens_nothing() {
    let scratch = Scratch::new("quiet");
    let script = "ls /proc/$$/fd; ls /proc/$$/task | wc -l";
    let plain = Command::new("sh").args(["-c", script]).output().unwrap();
    assert_eq!(text(&scratch.shell(script).stdout), text(&plain.stdout));
}
