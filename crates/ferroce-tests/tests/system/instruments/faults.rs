//! Faults of packets, of calls and of devices.

use ferroce_tests::{Host, c_program, reserve_cores};

use super::{provoke, run};

/// The numbers of the datagrams that arrive, of 0 to 199.
fn arrivals(host: &Host, flags: &str) -> Vec<u32> {
    let output = provoke(host, flags, "datagrams").succeeds();
    assert_eq!(output.stderr, "");
    output.stdout.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn the_seed_decides_which_packets_are_lost() {
    let host = Host::loopback_only();
    let first = arrivals(&host, "--drop 25% --seed 1");
    assert!((120..180).contains(&first.len()) && first.is_sorted(), "{first:?}");
    assert_eq!(arrivals(&host, "--drop 25% --seed 1"), first);
    assert_ne!(arrivals(&host, "--drop 25% --seed 2"), first);
    assert!(arrivals(&host, "--drop 100%").is_empty());
}

#[test]
fn packets_are_duplicated_and_reordered() {
    let (host, all) = (Host::loopback_only(), Vec::from_iter(0..200));
    assert_eq!(arrivals(&host, "--allow-faults"), all);
    let mut doubled = arrivals(&host, "--duplicate 25%");
    assert!((220..280).contains(&doubled.len()), "{doubled:?}");
    doubled.dedup();
    assert_eq!(doubled, all);
    let mut shuffled = arrivals(&host, "--reorder 25%");
    assert_ne!(shuffled, all);
    shuffled.sort_unstable();
    assert_eq!(shuffled, all);
}

#[test]
fn a_delay_holds_a_message_and_its_acknowledgement_up() {
    let host = Host::loopback_only();
    let output = provoke(&host, "", "message").env("FERROCE_DELAY", "40ms").succeeds();
    assert!(output.stdout.trim().parse::<u32>().unwrap() >= 79, "{output}");
}

/// The other side has no faults, so on one host it runs no timers of its own accord.
#[test]
fn transfers_survive_faults_on_either_side_of_either_link() {
    const FAULTS: &str = "--drop 1% --delay 50us --reorder 0.2% --duplicate";
    let _cores = reserve_cores();
    let (one, two) = Host::pair(9000);
    for (peer, targets, requesters) in
        [(&one, FAULTS, ""), (&one, "", FAULTS), (&two, FAULTS, FAULTS)]
    {
        let mut log = String::new();
        for case in ["send_sizes", "read_sizes", "mixed_operations"] {
            let line = |role| format!("{} {role} {} {case}", c_program("data_path"), one.ipv4());
            let start =
                |host, flags, role| run(host, flags, &line(role)).env("FERROCE_LOG", "info");
            let target = start(&one, targets, "target").serve();
            log += &start(peer, requesters, "requester").succeeds().stderr;
            log += &target.succeeds().stderr;
        }
        assert!(log.contains("a fault was injected"), "{log}");
    }
}

#[test]
fn the_nth_call_fails_and_no_other() {
    let host = Host::loopback_only();
    let output = provoke(&host, "--fail ibv_create_cq:2:ENOMEM", "three_queues").succeeds();
    assert_eq!(output.stdout, "made\nCannot allocate memory\nmade\n");
}

#[test]
fn every_function_that_is_offered_can_fail() {
    let host = Host::loopback_only();
    let refusal = run(&host, "--fail printf:1:EIO", "true").output().stderr;
    let is_function = |word: &&str| word.starts_with("ibv_") || word.starts_with("rdma_");
    let functions: Vec<_> = refusal.split_whitespace().filter(is_function).collect();
    assert!(functions.len() > 50, "{refusal}");
    let flags: String = functions.iter().map(|name| format!(" --fail {name}:1:133")).collect();
    let output = provoke(&host, &flags, &format!("call {}", functions.join(" "))).succeeds();
    assert_eq!(output.stdout.matches(" 133\n").count(), functions.len(), "{output}");
}

#[test]
fn a_bad_value_says_what_is_expected_before_the_program_starts() {
    let host = Host::loopback_only();
    for (name, value, expected) in [
        ("drop", "0.5", "percentage"),
        ("duplicate", "101%", "percentage"),
        ("reorder", "NaN%", "percentage"),
        ("delay", "200", "200us"),
        ("seed", "x", "whole number"),
        ("fail", "ibv_create_cq", "FUNCTION:N:ERRNO"),
        ("fail", "ibv_create_cq:0:EIO", "counted from 1"),
        ("fail", "ibv_create_cq:1:EWHAT", "ENOMEM"),
    ] {
        let variable = format!("FERROCE_{}", name.to_uppercase());
        let by_flag = run(&host, &format!("--{name} {value}"), "echo started");
        for job in [by_flag, host.rdma("echo started").env(&variable, value)] {
            let output = job.output();
            assert!(!output.status.success() && output.stdout.is_empty(), "{output}");
            assert!(output.stderr.contains(value) && output.stderr.contains(expected), "{output}");
        }
    }
}

#[test]
fn ports_queue_pairs_and_devices_fail_on_command() {
    let host = Host::new();
    let mut victim = provoke(&host, "--allow-faults", "events").spawn();
    victim.wait_for_output("\n");
    let qp_error = format!("qp-error {}", victim.stdout().trim());
    for (fault, effect) in [
        ("port-down fe_eth0", "port error\ntransport retry counter exceeded\n"),
        ("restore fe_eth0", "port active\n"),
        (&qp_error, "local work queue catastrophic error\nWork Request Flushed Error\n"),
        ("remove-device fe_eth0", "local catastrophic error\n"),
    ] {
        host.ferroce(format!("inject {} {fault}", victim.id())).succeeds();
        victim.wait_for_output(effect);
    }
    for (fault, cause) in [("port-down fe_none", "no device"), ("qp-error 5", "no queue pair")] {
        let output = host.ferroce(format!("inject {} {fault}", victim.id())).output();
        assert!(!output.status.success() && output.stderr.contains(cause), "{output}");
    }
}

#[test]
fn only_its_own_user_breaks_a_process_and_only_if_it_allows_that() {
    let host = Host::new();
    let line = format!("rping -s -a {}", host.ipv4());
    let inject = |id| host.ferroce(format!("inject {id} remove-device fe_eth0"));
    let closed = host.rdma(&line).serve();
    assert!(inject(closed.id()).output().stderr.contains("--allow-faults"));
    drop(closed);

    let mut open = run(&host, "--allow-faults", &line).serve();
    assert!(inject(open.id()).as_user(1234).output().stderr.contains("not one of your"));
    inject(open.id()).succeeds();
    open.wait_for_output("device removal");
}
