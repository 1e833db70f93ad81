//! The wheel, the tarball, the Debian package and the GitHub Action. `scripts/check-install` does the
//! same with release builds.

use std::fs;
use std::sync::LazyLock;

use ferroce_tests::{Host, ferroce_binary, repository, scratch_directory, stage};

/// A folder with the three packages.
pub static PACKAGES: LazyLock<String> = LazyLock::new(|| {
    let (script, folder) = (repository().join("scripts/package"), scratch_directory());
    let (host, folder) = (Host::loopback_only(), folder.display().to_string());
    let build = host.root("bash").arg(script.display().to_string()).arg(&folder);
    // There is less to compress.
    host.root(format!("strip {} -o stripped", ferroce_binary())).succeeds();
    build.env("FERROCE_BINARY", "./stripped").limit_seconds(300).succeeds();
    folder
});

fn rping(host: &Host, launcher: &str) {
    let end =
        |role| host.user("bash -ec").arg(format!("{launcher} rping {role} -a 127.0.0.1 -C 3 -V"));
    let server = end("-s").serve();
    end("-c").succeeds();
    server.succeeds();
}

#[test]
fn each_package_runs_rping() {
    let (host, folder) = (Host::loopback_only(), &*PACKAGES);
    let install = format!(
        "mkdir tar && tar xf {folder}/*.tar.gz --strip-components=1 -C tar && dpkg -x {folder}/*.deb deb \
         && /usr/bin/python3 -m pip install --no-index --target wheel {folder}/*.whl"
    );
    host.user("sh -c").arg(install).succeeds();
    for prefix in ["tar", "deb/usr", "wheel"] {
        for file in ["man/man1/ferroce.1.gz", "bash-completion/completions/ferroce"] {
            assert!(host.home().join(prefix).join("share").join(file).exists(), "{prefix}: {file}");
        }
        rping(&host, &format!("{prefix}/bin/ferroce run --"));
        assert_eq!(host.home().join(".cache/ferroce").exists(), prefix == "wheel");
    }
}

#[test]
fn the_action_puts_later_steps_on_ferroce() {
    let action = fs::read_to_string(repository().join("action.yml")).unwrap();
    assert!(action.contains(r#"run: bash "$GITHUB_ACTION_PATH/scripts/action""#));
    let (host, script) = (Host::loopback_only(), stage(repository().join("scripts/action")));
    let step = |package: &str, activate| {
        let mut step = host.user("sh -c").arg(format!(": >path; : >env; {script}"));
        let package = format!("{}/{package}", *PACKAGES);
        let inputs = [("PACKAGE", &*package), ("FLAGS", "--log\n'error'"), ("ACTIVATE", activate)];
        for (name, value) in inputs {
            assert!(
                action
                    .contains(&format!("INPUT_{name}: ${{{{ inputs.{} }}}}", name.to_lowercase()))
            );
            step = step.env(&format!("INPUT_{name}"), value);
        }
        let home = host.home().display().to_string();
        step.env("RUNNER_TEMP", home).env("GITHUB_PATH", "path").env("GITHUB_ENV", "env").output()
    };
    // What a runner does before each later step.
    let runner = "PATH=$(cat path):$PATH; while read -r line; do export \"$line\"; done <env;";
    for package in ["*.whl", "*.tar.gz"] {
        let output = step(package, "true");
        assert!(output.status.success(), "{output}");
        rping(&host, &format!("{runner} test $FERROCE_LOG = error; exec"));
    }
    assert!(step("*.deb", "false").status.success());
    rping(&host, &format!("{runner} test ! -s env; exec ferroce run --"));
    for (package, activate, cause) in [("*", "true", "3 files"), ("*.deb", "no", "true or false")] {
        let output = step(package, activate);
        assert!(!output.status.success() && output.stdout.contains(cause), "{output}");
    }
}
