//! Real devices: the kernel's connection manager, spoken to directly, and the system's libibverbs.

mod completion_queue;
mod device;
mod event;
mod handshake;
mod id;
mod library;
mod queue_pair;
mod ucma;
mod verbs;

use std::sync::Arc;

use ferroce_types::{Result, ensure};
use rustix::process::Resource;
use rustix::thread::CapabilitySet;

pub use completion_queue::{Channel, CompletionQueue};
pub use device::{Context, Device};
pub use event::EventChannel;
pub use id::Id;
use library::Library;
pub use queue_pair::{QueuePair, SharedQueue, XrcDomain};
use ucma::Ucma;
pub use verbs::{AddressHandle, Domain, Region, Window};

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

/// The bytes that the process may have registered at once, if they are limited.
pub fn locked_memory_limit() -> Option<u64> {
    let sets = rustix::thread::capabilities(None);
    // In a user namespace the capability does not count.
    let is_exempt = sets.is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|it| it.contains("4294967295"));
    rustix::process::getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}
