//! The vocabulary that ferroce's layers share: plain values, numbered as in the C interface.
//!
//! Internal to ferroce. Only what the `ferroce` crate re-exports is stable.
#![forbid(unsafe_code)]

mod address;
pub mod cm;
mod completion;
mod device;
mod error;
pub mod limits;
mod network;
mod numbered;
mod queue_pair;
pub mod sync;
mod time;
mod work;

pub use address::{AddressVector, Gid, GlobalRoute};
pub use completion::{AsyncEventKind, Completion, CompletionOpcode, CompletionStatus, Tag};
pub use device::{GidEntry, LinkLayer, Mtu, Port, PortState};
pub use error::{Errno, Error, Result};
pub use network::{Flow, Interface, InterfaceRole, Route, is_routable};
pub use queue_pair::{MigrationState, QpAttributes, QpCapacity, QpMask, QpState, QpType};
pub use time::Instant;
pub use work::{Access, RemoteAddress, SendFlags, Sge};
