//! The RC, UC, UD and XRC state machines, their queues and memory keys.
//!
//! Internal to ferroce, with no stable interface.
#![forbid(unsafe_code)]

mod memory;
mod outlet;

pub use memory::{Atomic, Fault, Memory, Payload};
pub use outlet::{Gather, Outlet, Piece};
