//! An InfiniBand subnet laid over an IP network, with no I/O.
//!
//! A [`Subnet`] says which LID, GID and partitions each IP address has. They follow from the
//! address and the subnet file alone, so hosts agree without asking each other, and each process
//! can have an [`Administrator`] of its own.
//!
//! Internal to ferroce, with no stable interface. The subnet file's format is stable.
#![forbid(unsafe_code)]

mod administrator;
mod file;
pub mod mgid;
mod partition;
mod rate;
mod subnet;

pub use administrator::Administrator;
pub use file::FileError;
pub use partition::{DEFAULT_PKEY, may_communicate, same_partition};
pub use rate::Rate;
pub use subnet::Subnet;
