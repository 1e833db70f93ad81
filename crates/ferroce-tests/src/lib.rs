//! The harness for tests and benchmarks of the whole product. Internal to ferroce.
//!
//! A [`Host`] is a network namespace that vanishes with the test, even if the test is killed.
//! [`Linux`] is a guest with the kernel's own RDMA stack. Both run [`Job`]s. Everything here needs
//! root, and panics with the output of the programs involved when something goes wrong.
//!
//! ```no_run
//! use ferroce_tests::Host;
//!
//! let (server, client) = Host::pair(1500);
//! let address = server.ipv4();
//! let listener = server.rdma(format!("rping -s -a {address} -C 10 -V")).serve();
//! client.rdma(format!("rping -c -a {address} -C 10 -V")).succeeds();
//! listener.succeeds();
//! ```

#![forbid(unsafe_code)]

mod capture;
mod files;
mod host;
mod janitor;
mod job;
mod linux;
mod process;
mod waiting;

pub use capture::{Capture, Packets};
pub use files::{
    c_program, c_program_with, compile_c, example, ferroce_binary, repository, scratch_directory,
    stage,
};
pub use host::{Host, UNPRIVILEGED_USER};
pub use job::Job;
pub use linux::Linux;
pub use process::{Output, Process};
pub use rustix::process::Signal;
pub use waiting::{reserve_cores, wait_until};
