//! `ferroce run -- mpirun`, with 8 ranks whose results are all checked.

use std::fs;

use ferroce_tests::{Host, repository, reserve_cores, stage};

use super::{INSTALLED, carried, cluster};

/// The least that `collectives.c` sends between two hosts of four ranks, both ways.
const CROSSING: u64 = 2 * 16 * 8 * (1 << 15);

/// Builds the job, and runs it on one host and then on two. `launcher` says how to give an agent.
fn run_job(prefix: &str, launcher: impl Fn(&str) -> String) {
    let _turn = reserve_cores();
    let (one, two) = cluster();
    let source = stage(repository().join("crates/ferroce-tests/mpi/collectives.c"));
    let program = one.home().join("collectives").display().to_string();
    let compile = one.user(format!(
        "{prefix}/bin/mpicc -O1 -Wall -Werror -Wl,-rpath,{prefix}/lib {source} -o {program}"
    ));
    compile.env("OMPI_CC", "cc").env("MPICH_CC", "cc").succeeds();

    // In place of ssh: a shell with a fresh environment, which reads one command from a pipe.
    let (pipe, agent) = (two.home().join("commands"), two.home().join("agent"));
    let pipe = pipe.display();
    two.user(format!("mkfifo {pipe} {pipe}.done")).succeeds();
    let script = format!(
        "#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done\necho \"${{*:2}}; : >{pipe}.done\" >{pipe}\ncat {pipe}.done\n"
    );
    fs::write(&agent, script).unwrap();
    let scratch = |host: &Host| host.home().display().to_string();
    let _shell = two.user(format!("sh {pipe}")).env("TMPDIR", scratch(&two)).spawn();

    let launcher = launcher(&stage(agent));
    let before = [&one, &two].map(carried);
    let run = |hosts: String| {
        // Each machine's /dev/shm is its own, so the second has to unpack the library too.
        let job = one.rdma(format!("{prefix}/bin/mpirun {launcher} -np 8 -host {hosts} {program}"));
        let job = job.env("TMPDIR", scratch(&one)).env("XDG_CACHE_HOME", "/dev/shm/cache");
        let output = job.env("FERROCE_LOG", "warn").limit_seconds(300).succeeds();
        assert_eq!(output.stdout, "8 ranks, 0 wrong elements\n", "{output}");
        // Open MPI wonders at the shell of the user `nobody`, and a last flush may find its peer gone.
        let is_harmless =
            |line: &str| line.contains("unhandled shell") || line.ends_with("has been destroyed");
        assert!(output.stderr.lines().all(is_harmless), "{output}");
    };
    run(format!("{}:8", one.ipv4()));
    assert!(carried(&one) - before[0] < CROSSING / 8, "one host's ranks left their shared memory");
    run(format!("{}:4,{}:4", one.ipv4(), two.ipv4()));
    assert!(carried(&two) - before[1] >= CROSSING, "the job did not go over ferroce");
}

fn open_mpi(prefix: &str) {
    // There are more ranks than cores.
    run_job(prefix, |agent| {
        format!("--mca plm_rsh_agent {agent} --bind-to none --mca mpi_yield_when_idle 1")
    });
}

#[test]
fn debians_open_mpi_runs() {
    open_mpi("/usr");
}

#[test]
#[ignore = "scripts/applications runs it"]
fn open_mpi_5_runs() {
    open_mpi(&format!("{INSTALLED}/openmpi"));
}

#[test]
#[ignore = "scripts/applications runs it"]
fn mpich_5_runs() {
    run_job(&format!("{INSTALLED}/mpich"), |agent| format!("-launcher-exec {agent}"));
}
