//! What programs do to their own processes, and the tools that they run under. What they do to their
//! mappings is among the cases of `c/data_path`.

use std::env::consts::ARCH;

use ferroce_tests::{Host, Job, Linux, c_program, c_program_with};

const AS_ON_LINUX: [&str; 10] = [
    "closing_everything",
    "daemonising",
    "forking_while_busy",
    "exiting_while_busy",
    "main_thread_ends_first",
    "signals",
    "calls_from_a_handler",
    "signal_in_a_destructor",
    "edges",
    "hookable_functions",
];

fn run_checks(host: &Host, names: &[&str]) {
    for name in names {
        let output =
            host.rdma(format!("{} {name}", c_program("verbs"))).limit_seconds(240).succeeds();
        assert!(
            output.stdout.is_empty() && !output.stderr.contains("errno"),
            "{name}: {}",
            output.stderr
        );
    }
}

#[test]
fn services_close_fork_take_signals_and_exit() {
    run_checks(&Host::new(), &AS_ON_LINUX);
}

#[test]
fn calls_are_safe_where_malloc_was_interrupted_or_a_cancellation_is_pending() {
    run_checks(&Host::new(), &["handler_inside_malloc", "pending_cancellation"]);
}

#[test]
fn linux_passes_the_same_checks() {
    run_checks(&Linux::shared().guest, &AS_ON_LINUX);
}

/// Runs cases of `data_path` on both links, with each side's command changed by `adapt`.
fn on_both_links(program: &str, cases: &[&str], adapt: impl Fn(Job<'_>) -> Job<'_>) {
    let (near, far) = Host::pair(9000);
    for (requester, case) in
        [&near, &far].into_iter().flat_map(|host| cases.iter().map(move |case| (host, case)))
    {
        let job = |role| format!("{program} {role} {} {case}", near.ipv4());
        let target = adapt(near.rdma(job("target"))).limit_seconds(240).serve();
        adapt(requester.rdma(job("requester"))).limit_seconds(240).succeeds();
        target.succeeds();
    }
}

#[test]
fn sanitizers_report_nothing() {
    for sanitizer in ["thread", "address"] {
        // Older runtimes cannot cope with all the randomness of newer kernels.
        let program = format!(
            "setarch -R {}",
            c_program_with("data_path", &format!("-fsanitize={sanitizer}"))
        );
        on_both_links(&program, &["write_sizes", "send_sizes", "pages_mapped_over"], |job| job);
    }
}

#[test]
fn valgrind_reports_nothing() {
    let program = format!("valgrind -q --vgdb=no --error-exitcode=9 {}", c_program("data_path"));
    on_both_links(&program, &["pages_mapped_over"], |job| job);
}

#[test]
fn other_allocators_work_and_their_pages_are_kept() {
    for allocator in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        let path = format!("/usr/lib/{ARCH}-linux-gnu/{allocator}");
        assert!(std::fs::exists(&path).unwrap(), "{path} is missing");
        on_both_links(&c_program("data_path"), &["pages_"], |job| job.env("LD_PRELOAD", &path));
    }
}

#[test]
fn pinning_follows_its_model_with_many_seeds() {
    let seeds = std::env::var("PINNING_SEEDS").map_or(2, |count| count.parse().unwrap());
    for seed in (2..).take(seeds).map(|seed: u32| seed.to_string()) {
        on_both_links(&c_program("data_path"), &["pinning_"], |job| {
            job.env("PINNING_SEED", &seed).env("PINNING_STEPS", "1000")
        });
    }
}
