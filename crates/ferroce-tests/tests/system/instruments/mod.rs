//! The ways to see and to break: capture, status and faults.

mod capture;
mod faults;
mod status;

use ferroce_tests::{Host, Job, c_program};

/// An RDMA program under `ferroce run` with these flags.
fn run<'a>(host: &'a Host, flags: &str, line: &str) -> Job<'a> {
    host.ferroce(format!("run {flags} -- {line}"))
}

/// One mode of `c/provoke.c`.
fn provoke<'a>(host: &'a Host, flags: &str, mode: &str) -> Job<'a> {
    run(host, flags, &format!("{} {mode}", c_program("provoke")))
}
