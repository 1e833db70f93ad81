//! The RC, UC, UD and XRC state machines, their queues and memory keys.
//!
//! Functions such as `rxe_resp.c: check_psn` are where Linux 6.12's Soft-RoCE has the same rule.
//!
//! Internal to ferroce, with no stable interface. [`QueuePair`] is the entry point.
#![forbid(unsafe_code)]

mod brief_lock;
mod congestion;
mod environment;
mod fifo;
mod key_cache;
mod keys;
mod memory;
mod outlet;
mod path;
mod queue_pair;
mod receive_queue;
mod recovery;
mod request;
mod send_queue;
mod transition;

pub use brief_lock::{BriefGuard, BriefLock, ON_PAUSE, pause};
pub use environment::{Environment, Ignored};
pub use fifo::Fifo;
pub use keys::{KeyTable, WindowKind};
pub use memory::{Atomic, Fault, Memory, Payload};
pub use outlet::{Discard, Gather, Outlet, Piece};
pub use path::{Path, Turns};
pub use queue_pair::{Datagram, Message, QueuePair, Setup, Traffic};
pub use receive_queue::{Receive, ReceiveQueue};
pub use request::{Binding, Flush, SendData, SendOperation, SendRequest, Target};
