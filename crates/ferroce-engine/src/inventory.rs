//! A context's objects, for those who look on.

use std::sync::{Arc, Mutex, Weak};

use ferroce_transport::{Memory, Traffic};

use crate::{
    CompletionQueue, Context, Device, Engine, MemoryRegion, Platform, ProtectionDomain,
    SharedQueue, lock,
};

/// One object as it is now. Domains are given by their handles.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields are those of the verbs")]
pub enum Resource {
    /// The open device itself.
    Context,
    /// A protection domain.
    Domain { handle: u32, users: u32 },
    /// A completion queue.
    Completions { capacity: u32, users: u32 },
    /// A memory region.
    Region { domain: u32, length: u64 },
    /// A shared receive queue.
    SharedQueue { domain: u32, is_xrc: bool },
}

/// An object that can describe itself, until it is destroyed.
pub(crate) trait Listed: Send + Sync {
    fn describe(&self) -> Option<Resource>;
}

/// The objects that were made, each with a number. Those that are gone leave when it is full.
#[derive(Default)]
pub(crate) struct Inventory(Mutex<Vec<(u32, Weak<dyn Listed>)>>);

impl<P: Platform> Context<P> {
    /// Enters a new object in the inventory.
    pub(crate) fn list<T: Listed + 'static>(&self, object: T) -> Arc<T> {
        let (object, mut all) = (Arc::new(object), lock(&self.inventory.0));
        if all.len() == all.capacity() {
            all.retain(|(_, object)| object.strong_count() > 0);
            let kept = all.len();
            all.reserve(kept);
        }
        all.push((self.engine().new_handle(), Arc::downgrade(&object) as Weak<dyn Listed>));
        object
    }
}

impl<P: Platform> Engine<P> {
    /// Its objects but for queue pairs and ids, each with its device and a number of its own.
    pub fn resources(&self) -> Vec<(Arc<Device>, u32, Resource)> {
        let contexts: Vec<_> = lock(&self.contexts).iter().filter_map(Weak::upgrade).collect();
        let mut resources = Vec::new();
        for (place, context) in (0..).zip(contexts) {
            let listed = lock(&context.inventory.0).clone().into_iter();
            let objects =
                listed.filter_map(|(number, it)| Some((number, it.upgrade()?.describe()?)));
            for (number, resource) in [(place, Resource::Context)].into_iter().chain(objects) {
                resources.push((Arc::clone(context.device()), number, resource));
            }
        }
        resources
    }

    /// What this process has carried on `device`. It may lack a queue pair that is being destroyed.
    pub fn traffic_on(&self, device: &Arc<Device>) -> Traffic {
        let mut total = *lock(&device.past_traffic);
        let queue_pairs = self.all_queue_pairs().into_iter();
        for qp in queue_pairs.filter(|qp| Arc::ptr_eq(qp.context().device(), device)) {
            total += qp.status().traffic;
        }
        total
    }
}

impl<P: Platform> Listed for ProtectionDomain<P> {
    fn describe(&self) -> Option<Resource> {
        Some(Resource::Domain { handle: self.handle(), users: self.lifetime.users()? })
    }
}

impl<P: Platform> Listed for CompletionQueue<P> {
    fn describe(&self) -> Option<Resource> {
        Some(Resource::Completions { capacity: self.capacity(), users: self.lifetime.users()? })
    }
}

impl<P: Platform> Listed for MemoryRegion<P> {
    fn describe(&self) -> Option<Resource> {
        let (domain, length) = (self.domain().handle(), self.memory().length());
        self.is_registered().then_some(Resource::Region { domain, length })
    }
}

impl<P: Platform> Listed for SharedQueue<P> {
    fn describe(&self) -> Option<Resource> {
        let (domain, is_xrc) = (self.domain().handle(), self.xrc.is_some());
        self.lifetime.users().map(|_| Resource::SharedQueue { domain, is_xrc })
    }
}
