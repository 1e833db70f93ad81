//! The engine's platform on Linux: links, the directory, netlink, the progress thread and fork.
//!
//! Internal to ferroce, with no stable interface. [`engine`] is the entry point.

pub mod descriptor;
pub mod directory;
pub mod fork;
mod host;
pub mod instruments;
mod link;
mod link_layer;
mod local;
mod logging;
mod mapping;
pub mod namespace;
pub mod netlink;
mod progress;
mod random;
mod region;
mod registry;
mod signal;
#[cfg(test)]
mod testing;
pub mod udp;

use ferroce_types::sync::lock;
pub use host::{Claim, Host};
pub use link::{HostLink, HostOutlet};
pub use link_layer::{offer_from_env, offered_interfaces, read_subnet, subnet_from_env};
#[cfg(fuzzing)]
pub use local::fuzz::ring as fuzz_ring;
pub use logging::{init_logging, is_own_log};
pub use region::Region;
pub use registry::{Layer, before_goodbye, engine, engine_on};
pub use signal::EventSignal;
