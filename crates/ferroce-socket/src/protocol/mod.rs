//! The rsockets protocol, without any I/O.
//!
//! Each end of a stream has a ring that the peer fills with RDMA WRITEs, and a table that the peer
//! writes too: a list of *targets*, the parts of the peer's own ring that are free, and then the
//! peer's mapped buffers. The immediate data of each WRITE is a [`Message`].

pub mod datagram;
mod hello;
mod inflow;
mod mappings;
mod message;
mod outflow;
mod span;
mod staging;
#[cfg(test)]
mod tests;

pub use hello::Hello;
pub use inflow::Inflow;
pub use mappings::{Exports, Imports, Mapping};
pub use message::Message;
pub use outflow::Outflow;
pub use span::{ByteOrder, Span};
pub use staging::Staging;

/// The entries in this end's list of targets.
pub const TARGETS: usize = 2;

/// How the peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);
