//! Tests of the Rust API. They are one binary, which also runs its own [`suite`] in the Linux guest.

mod allocation;
mod back_ends;
mod examples;
mod infiniband;
mod processes;
mod suite;
