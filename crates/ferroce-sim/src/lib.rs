//! ferroce's real engine, in many processes on many hosts, on virtual time and a seeded network.
//!
//! Internal to ferroce, with no stable interface. One thread runs at a time, so a seed replays
//! exactly. [`Simulation`] is the world, [`Endpoint`] a queue pair in it, and [`scenario`] the random
//! test. A broken rule is a panic.
#![forbid(unsafe_code)]

mod ambush;
mod bottleneck;
mod endpoint;
pub mod fuzz;
mod kernel;
mod local;
mod memory;
mod platform;
mod random;
pub mod scenario;
mod segment;
mod simulation;
mod wire;
mod wire_link;
mod world;

pub use ambush::ambush;
pub use bottleneck::Bottleneck;
pub use endpoint::{Endpoint, QKEY, Registered, Tuning};
use ferroce_types::sync::lock;
pub use memory::Buffer;
pub use platform::Sim;
pub use random::Random;
pub use segment::RingShape;
pub use simulation::{Process, Simulation};
pub use wire::Weather;
pub use world::Counts;
