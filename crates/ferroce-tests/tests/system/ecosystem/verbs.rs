//! The checks of `c/verbs`.

use std::fs;

use ferroce_tests::{Host, c_program, repository};

fn check(name: &str) {
    let host = Host::new();
    let job = host.rdma(format!("{} {name}", c_program("verbs"))).env("FERROCE_LOG", "off");
    let output = job.under("prlimit --memlock=65536").succeeds();
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("", ""));
}

macro_rules! checks {
    ($($test:ident: $name:literal,)*) => {$(
        #[test]
        fn $test() {
            check($name);
        }
    )*};
}

checks! {
    null_arguments_are_refused: "null_arguments",
    requests_beyond_a_limit_are_refused: "limits",
    what_is_unsupported_says_so: "unsupported",
    objects_in_use_cannot_be_destroyed: "busy_objects",
    a_shared_queue_grows_and_reports_its_limit: "shared_queue",
    a_drained_send_queue_holds_work_back: "drain",
    an_overrun_is_reported: "overrun",
    completions_carry_the_device_clock: "timestamps",
    a_batch_is_posted_whole_or_not_at_all: "batches",
    a_datagram_can_be_answered_from_its_completion: "reply_address",
    a_gibibyte_registers_under_a_tiny_lock_limit: "large_region",
    forked_children_do_not_disturb_their_parent: "fork",
    waiting_threads_can_be_cancelled: "cancellation",
    signals_interrupt_waits_as_they_do_reads: "signals",
}

#[test]
fn a_failed_call_is_logged_with_its_name_and_cause() {
    let host = Host::new();
    let job = host.ferroce(format!("run --log warn -- {} null_arguments", c_program("verbs")));
    let log = job.succeeds().stderr;
    assert!(log.contains("ibv_alloc_pd: context is null (EINVAL)"), "{log}");
}

#[test]
fn the_documented_limits_are_the_devices() {
    let facts = Host::loopback_only().rdma("ibv_devinfo -v").succeeds().stdout;
    let page = fs::read_to_string(repository().join("docs/compatibility.md")).unwrap();
    let table = page.split_once("| `ibv_devinfo -v` |").unwrap().1;
    let rows: Vec<_> = table.lines().skip(2).take_while(|row| !row.is_empty()).collect();
    assert!(rows.len() > 10);
    for row in rows {
        let cells: Vec<_> = row.split('|').map(|cell| cell.trim().trim_matches('`')).collect();
        let value =
            facts.lines().find_map(|line| line.trim().strip_prefix(cells[1])?.strip_prefix(':'));
        assert_eq!(value.map(str::trim), Some(cells[2]), "{row}");
    }
}
