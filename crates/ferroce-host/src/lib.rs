//! The engine's platform on Linux: links, the directory, netlink, the progress thread and fork.
//!
//! Internal to ferroce, with no stable interface. [`engine`] is the entry point.

mod alarm;
pub mod descriptor;
pub mod directory;
pub mod exit;
pub mod fork;
mod host;
pub mod instruments;
mod link_layer;
mod local;
mod logging;
pub mod memory;
pub mod namespace;
pub mod netlink;
pub mod numbers;
mod pollers;
mod random;
mod registry;
pub mod scratch;
pub mod shield;
mod signal;
#[cfg(test)]
mod testing;
mod thread;
pub mod udp;
mod wakers;

pub use exit::{Layer, before_goodbye};
use ferroce_types::sync::lock;
pub use host::{Claim, Host};
pub use link_layer::{offer_from_env, offered_interfaces, read_subnet, subnet_from_env};
pub use logging::{init_logging, is_own_log};
pub use memory::Region;
pub use registry::{engine, engine_on, reset_devices};
pub use signal::EventSignal;
