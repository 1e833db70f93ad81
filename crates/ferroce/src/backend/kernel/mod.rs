//! Real devices: the kernel's connection manager, spoken to directly, and the system's libibverbs.

mod convert;
mod device;
mod event;
mod ffi;
mod handshake;
mod id;
mod library;
mod queue_pair;
mod ucma;
mod verbs;

use std::sync::Arc;

use ferroce_types::{Result, ensure};

pub use device::{Context, Device};
pub use event::EventChannel;
pub use id::Id;
use library::Library;
pub use queue_pair::{QueuePair, SharedQueue};
use ucma::Ucma;
pub use verbs::{AddressHandle, Channel, CompletionQueue, Domain, Region, Window};

#[derive(Clone, Copy)]
pub struct Backend {
    library: &'static Library,
    has_query: bool,
}

impl Backend {
    /// Fails with ENODEV unless there is a device to use.
    pub fn new() -> Result<Self> {
        let ucma = Ucma::open()?;
        let library = Library::load()?;
        let found = !Device::all(library)?.is_empty();
        ensure!(found, ENODEV, "libibverbs finds no device: check `rdma link` and its providers");
        Ok(Self { library, has_query: ucma.has_query()? })
    }

    pub fn devices(&self) -> Result<Vec<Device>> {
        Device::all(self.library)
    }

    pub fn create_event_channel(&self) -> Result<EventChannel> {
        Ok(EventChannel { ucma: Arc::new(Ucma::open()?), backend: *self })
    }
}
