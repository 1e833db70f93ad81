//! The engine's platform on Linux: links, the directory, netlink and the progress thread.
//!
//! Internal to ferroce, with no stable interface. [`engine`] is the entry point.

mod alarm;
pub mod directory;
pub mod exit;
mod host;
pub mod instruments;
mod link_layer;
mod local;
mod logging;
pub mod namespace;
pub mod netlink;
mod pollers;
mod random;
mod registry;
mod requests;
pub mod scratch;
mod signal;
mod sleeper;
#[cfg(test)]
mod testing;
mod thread;
pub mod udp;
mod wakers;

pub use exit::{Layer, before_goodbye};
pub use ferroce_link::{SPIN, Spin, Spinner};
pub use ferroce_process::{background, descriptor, fork, memory, numbers, shield, system_call};
use ferroce_types::sync::lock;
pub use host::{Claim, Host};
pub use link_layer::{offer_from_env, offered_interfaces, read_subnet, subnet_from_env};
pub use logging::{init_logging, is_own_log};
pub use memory::Region;
pub use registry::{engine, engine_on, reset_devices};
pub use signal::EventSignal;
pub use sleeper::Sleeper;
