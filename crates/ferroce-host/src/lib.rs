//! Internal to ferroce.

pub mod descriptor;
pub mod directory;
mod logging;
pub mod namespace;
pub mod netlink;
#[cfg(test)]
mod testing;
pub mod udp;

pub use logging::init_logging;
