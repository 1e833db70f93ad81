//! Races between two processes of one host. The simulator runs the same ones step by step.

use ferroce_tests::{Host, Job, c_program, reserve_cores};

/// A run of `c/one_host`.
fn case<'a>(host: &'a Host, line: &str) -> Job<'a> {
    host.rdma(format!("{} {line} {}", c_program("one_host"), host.ipv4())).limit_seconds(300)
}

/// Runs each of `lines`, with payloads lent and then where that is forbidden.
fn lent_and_copied(lines: &[&str]) {
    let (_cores, host) = (reserve_cores(), Host::new());
    for line in lines {
        case(&host, line).succeeds();
        case(&host, line)
            .under(format!("{} deny process_vm_readv", c_program("faults")))
            .succeeds();
    }
}

#[test]
fn reads_of_every_size_take_their_data_in_order() {
    lent_and_copied(&["read_order 8192", "read_order 65536", "read_order 270336"]);
}

#[test]
fn no_byte_lands_once_a_window_is_closed() {
    lent_and_copied(&["window 1", "window 2"]);
}

#[test]
fn nothing_stored_after_deregistration_reaches_a_peer_even_a_stopped_one() {
    lent_and_copied(&["deregistration 0", "deregistration 1"]);
}

#[test]
fn the_receive_of_a_destroyed_xrc_queue_is_left_alone() {
    lent_and_copied(&["xrc_queue 67108864"]);
}

#[test]
fn a_peers_stream_does_not_starve_the_programs_own_calls() {
    lent_and_copied(&["fairness 1048576"]);
}

#[test]
fn delivered_sends_succeed_though_the_receiver_leaves_behind_a_full_ring() {
    for line in ["acknowledgements 0", "acknowledgements 1"] {
        case(&Host::new(), line).limit_seconds(60).succeeds();
    }
}

#[test]
fn no_message_overtakes_the_rtu() {
    let _cores = reserve_cores();
    case(&Host::new(), "ready_to_use 200").succeeds();
}

#[test]
fn descriptors_and_mappings_stay_flat_between_pid_namespaces() {
    case(&Host::new(), "pod 30").as_user(0).succeeds();
}

#[test]
fn a_sleeping_program_is_woken_by_its_peer_and_only_with_a_completion() {
    case(&Host::new(), "direct_wake 4000").succeeds();
}

#[test]
fn a_peer_that_rings_late_leaves_no_channel_readable_without_an_event() {
    for line in ["late_ring 0", "late_ring 1"] {
        case(&Host::new(), line).succeeds();
    }
}
