//! One process's software devices: verbs objects, dispatch, and the connection manager's hold on
//! its queue pairs. It does no I/O: a [`Platform`] supplies that.
//!
//! Internal to ferroce, with no stable interface.
//!
//! Locks are taken in this order: a link's receiving end, the connection manager, the multicast
//! table, a queue pair, a shared receive queue, a completion queue, anything else.
#![forbid(unsafe_code)]

mod address;
mod blocks;
pub mod cm;
mod completion_channel;
mod completion_queue;
mod context;
mod device;
mod devices;
mod dispatch;
mod domain;
mod drops;
mod engine;
mod event_queue;
mod events;
mod infiniband;
mod instruments;
mod inventory;
mod lid;
mod lifetime;
mod memory;
mod multicast;
mod offer;
mod platform;
mod queue_pair;
mod remote;
mod shared_queue;
mod timers;
mod xrc;

pub use address::AddressHandle;
pub use completion_channel::CompletionChannel;
pub use completion_queue::{CompletionQueue, CompletionQueueSetup};
pub use context::Context;
pub use device::Device;
pub use dispatch::Dispatch;
pub use domain::ProtectionDomain;
pub use drops::{DropCause, Drops};
pub use engine::Engine;
pub use event_queue::EventQueue;
pub use events::{AsyncEvent, EventSource, Unacknowledged};
pub use ferroce_check::Adapter;
pub use ferroce_transport::{
    Binding, BriefGuard, BriefLock, Flush, SendData, SendOperation, Target, WindowKind,
};
pub use ferroce_types::Flow;
use ferroce_types::sync::{lock, read, write};
pub use instruments::{ConnectionStatus, Faults, Injection, QueuePairStatus, Recorder};
pub use inventory::Resource;
pub use memory::{MemoryRegion, MemoryWindow};
pub use offer::Offer;
pub use platform::{
    Arrival, Identity, Inbox, Invitation, Link, Origin, Parcel, Platform, Poller, PortPolicy,
    Readiness, Signal,
};
pub use queue_pair::{QueuePair, QueuePairSetup, ReceiveBatch, SendBatch, SendRequest};
pub use remote::{Gate, OWN_PORTS, SERVICE_PORTS, Standing, port_of_block, port_of_service};
pub use shared_queue::{SharedQueue, SharedQueueAttributes};
pub use xrc::XrcDomain;
