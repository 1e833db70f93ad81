//! Holds a program to the rules of verbs, and decides how awkward its device is. It does no I/O.
//!
//! Internal to ferroce, with no stable interface.
//!
//! The engine tells a [`Checker`] of each call. The checker keeps what the *program* can know: a
//! request is outstanding until its completion has been polled, whenever the engine finished it.
#![forbid(unsafe_code)]

mod adapter;
mod checker;
mod completion_queue;
mod findings;
mod hostile;
mod limits;
mod objects;
mod receive_queue;
pub mod record;
mod regions;
mod rules;
mod send_queue;
mod witness;
mod work;

pub use adapter::{Adapter, GidLayout, PROFILES};
pub use checker::{Checker, QueuePairFacts, Settings};
pub use findings::Finding;
pub use limits::Limits;
pub use objects::{Kind, Object};
pub use rules::{Level, Proof, Rule};
pub use send_queue::Held;
pub use witness::{LockLimit, Site, Stack, Tally, Witness};
