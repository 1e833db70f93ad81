//! The `ibv_*` functions of libibverbs, and the tables behind its inline functions.

mod address;
mod completion_queue;
mod context;
mod device;
mod device_memory;
mod dma_handle;
mod domain;
mod events;
mod extended_polling;
mod extended_posting;
pub mod facts;
mod handles;
mod heirloom;
mod kernel_structs;
mod memory;
pub mod names;
mod object;
mod posting;
mod quarantine;
mod queries;
mod queue_pair;
mod shared_queue;
mod unsupported;

pub use context::{ibv_close_device, open};
pub use handles::*;
