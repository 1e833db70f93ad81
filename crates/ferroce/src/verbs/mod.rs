//! The verbs objects, one to one.
//!
//! Each object keeps alive what it was made from, so they may be dropped in any order, and all are
//! `Send` and `Sync`. Where an object is `Clone`, a clone is another handle to the same object.
//!
//! # Memory
//!
//! | Type | Who may touch it | How the program does |
//! |---|---|---|
//! | [`Buffer`] | Its owner: the program, or the one request that it was moved into | As a byte slice |
//! | [`SharedMemory`], registered as a [`MemoryRegion`] | The program, requests and peers, all at once | By copying, or as atomic words |
//! | [Raw memory](ProtectionDomain::register_raw) | Whoever the `unsafe` caller allows | As it likes |
//!
//! A buffer comes back in its request's [`Completion`]. If that is never polled, the buffer is
//! freed after its queue pair.
//!
//! ```no_run
//! use ferroce::verbs::{CompletionQueue, QueuePair, SendRequest};
//!
//! fn greet(queue_pair: &QueuePair, queue: &mut CompletionQueue) -> ferroce::Result<()> {
//!     let mut buffer = queue_pair.domain().create_buffer(4096)?;
//!     buffer.assign(b"hello")?;
//!     queue_pair.post_send(SendRequest::send(buffer))?;
//!     let completion = queue.wait(None)?;
//!     completion.result()?;
//!     assert_eq!(completion.buffer().map(|buffer| &buffer[..]), Some(&b"hello"[..]));
//!     Ok(())
//! }
//! ```

mod attributes;
mod buffer;
mod completion;
mod completion_queue;
mod context;
mod device;
mod domain;
mod ledger;
mod local;
mod owners;
mod pages;
mod pool;
mod queue_pair;
mod receive_queue;
mod region;
mod remote;
mod request;
mod send_queue;
mod shared_memory;
mod shared_queue;
mod window;

pub use attributes::QpAttributes;
pub use buffer::Buffer;
pub use completion::{Completion, ROUTE_HEADER};
pub use completion_queue::{CompletionChannel, CompletionQueue};
pub(crate) use context::SubjectKind;
pub use context::{AsyncEvent, Context, Subject};
pub use device::{Device, DeviceAttributes, GidEntry, GidKind, PortAttributes};
pub use domain::{AddressHandle, Destination, ProtectionDomain};
pub use ferroce_types::{
    Access, AddressVector, AsyncEventKind, CompletionOpcode, CompletionStatus, Gid, GlobalRoute,
    LinkLayer, MigrationState, Mtu, PortState, QpCapacity, QpState, QpType, Sge,
};
pub(crate) use local::{Local, Owned};
pub use local::{Sink, Source};
pub(crate) use owners::RequestLock;
pub use pool::BufferPool;
pub use queue_pair::{QpOptions, QueuePair};
pub(crate) use receive_queue::{Receive, ReceiveQueue};
pub use region::{MemoryRegion, RegionSlice};
pub use remote::RemoteMemory;
pub use request::{PostError, SendRequest};
pub use send_queue::Batch;
pub(crate) use send_queue::SendQueue;
pub use shared_memory::SharedMemory;
pub use shared_queue::{SharedReceiveQueue, XrcDomain};
pub use window::MemoryWindow;
