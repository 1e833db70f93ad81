//! Open MPI over UCX, with the command line of `docs/mpi.md`.

use std::fs;

use ferroce_tests::{Host, ferroce_binary, repository, reserve_cores, stage};

use super::{datagrams, first_device};

#[test]
fn eight_ranks_on_two_hosts_run_checked_collectives() {
    let _turn = reserve_cores();
    let (one, two) = Host::pair(1500);
    let source = stage(repository().join("crates/ferroce-tests/mpi/collectives.c"));
    let program = one.home().join("collectives").display().to_string();
    one.user(format!("mpicc -O1 -Wall -Werror {source} -o {program}")).succeeds();

    // In place of ssh: a shell on the second host that reads one command from a pipe.
    let (pipe, agent) = (two.home().join("commands"), two.home().join("agent"));
    two.user(format!("mkfifo {}", pipe.display())).succeeds();
    fs::write(&agent, format!("#!/bin/sh\nshift\necho \"$*\" >{}\n", pipe.display())).unwrap();
    let scratch = |host: &Host| host.home().display().to_string();
    let _shell = two.user(format!("sh {}", pipe.display())).env("TMPDIR", scratch(&two)).spawn();

    let line = format!(
        "mpirun --mca plm_rsh_agent {agent} --bind-to none --mca mpi_yield_when_idle 1 \
         -np 8 --host {}:4,{}:4 \
         --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self \
         -x UCX_TLS=rc_verbs,ud_verbs -x UCX_NET_DEVICES={}:1 {} run -- {program}",
        one.ipv4(),
        two.ipv4(),
        first_device(&one),
        ferroce_binary(),
        agent = stage(agent),
    );
    let output = one.user(line).env("TMPDIR", scratch(&one)).limit_seconds(120).succeeds();
    assert_eq!(output.stdout, "8 ranks, 0 wrong elements\n", "{output}");
    assert!(datagrams(&one) > 0 && datagrams(&two) > 0, "nothing crossed the link as RoCEv2");
}
