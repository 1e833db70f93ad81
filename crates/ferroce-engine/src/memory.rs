//! Memory regions and windows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferroce_check::{Kind, Object};
use ferroce_transport::WindowKind;
use ferroce_types::{Access, Result, Sge, ensure};

use crate::{Platform, ProtectionDomain};

/// An entry of the key table, which is removed once.
struct Key<P: Platform> {
    domain: Arc<ProtectionDomain<P>>,
    value: u32,
    removed: AtomicBool,
}

impl<P: Platform> Key<P> {
    fn new(domain: &Arc<ProtectionDomain<P>>, value: u32) -> Self {
        Self { domain: Arc::clone(domain), value, removed: false.into() }
    }

    fn remove(&self) -> Result<()> {
        let engine = self.domain.engine();
        if engine.platform().is_inherited() {
            return Ok(());
        }
        if self.removed.swap(true, Ordering::AcqRel) {
            return engine.ended(self, Ok(false)).map(drop);
        }
        let users = engine.keys.remove(self.value);
        let users = users.inspect_err(|_| self.removed.store(false, Ordering::Release))?;
        engine.check(|checker| checker.work.deregister(self.value));
        for qp in users.into_iter().filter_map(|number| engine.queue_pair(number)) {
            qp.forget_key(self.value);
        }
        engine.ended(self, Ok(true))?;
        self.domain.lifetime.release();
        Ok(())
    }
}

/// Registered memory.
pub struct MemoryRegion<P: Platform> {
    key: Key<P>,
    memory: Arc<P::Memory>,
    address: u64,
    access: Access,
}

/// A key that can be bound to part of a region, by a request on a queue pair.
pub struct MemoryWindow<P: Platform> {
    key: Key<P>,
    kind: WindowKind,
}

impl<P: Platform> ProtectionDomain<P> {
    /// Registers `memory`, whose first byte work requests then call `address`.
    pub fn register(
        self: &Arc<Self>,
        memory: Arc<P::Memory>,
        address: u64,
        access: Access,
    ) -> Result<Arc<MemoryRegion<P>>> {
        self.register_over(None, memory, address, access)
    }

    /// As [`register`](Self::register), but destroys `old` and takes over its key, which peers know.
    pub fn register_over(
        self: &Arc<Self>,
        old: Option<&MemoryRegion<P>>,
        memory: Arc<P::Memory>,
        address: u64,
        access: Access,
    ) -> Result<Arc<MemoryRegion<P>>> {
        let retained = self.retain()?;
        ensure!(
            access.contains(Access::LOCAL_WRITE)
                || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
            EINVAL,
            "REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE too"
        );
        ensure!(
            !access.contains(Access::FLUSH_PERSISTENT),
            EINVAL,
            "no memory is known to be persistent"
        );
        let address = if access.contains(Access::ZERO_BASED) { 0 } else { address };
        let engine = self.engine();
        let mut freed = old.map(|old| old.destroy().map(|()| old.key())).transpose()?;
        engine.check(|checker| checker.admit_region(&memory, access)).transpose()?;
        let random = || freed.take().map_or_else(|| engine.platform().random(), u64::from);
        let key =
            engine.keys.register(self.handle(), Arc::clone(&memory), address, access, random)?;
        retained.keep();
        let region =
            self.context().list(MemoryRegion { key: Key::new(self, key), memory, address, access });
        engine.check(|checker| {
            let (object, memory) = (Object::of(&region.key), Arc::clone(&region.memory));
            checker.add_region(object, self.lineage(), (key, address), memory, access);
        });
        Ok(region)
    }

    /// The memory that `range` names, and where in it the range starts, if it allows `access`.
    pub fn locate(&self, range: &Sge, access: Access) -> Result<(Arc<P::Memory>, u64)> {
        self.engine().keys.locate(range, self.handle(), access)
    }

    /// Makes an unbound window.
    pub fn allocate_window(self: &Arc<Self>, kind: WindowKind) -> Result<Arc<MemoryWindow<P>>> {
        let retained = self.retain()?;
        let engine = self.engine();
        let key =
            engine.keys.allocate_window(self.handle(), kind, || engine.platform().random())?;
        retained.keep();
        let window = Arc::new(MemoryWindow { key: Key::new(self, key), kind });
        engine.check(|checker| checker.add(Object::of(&window.key), Kind::Window, self.lineage()));
        Ok(window)
    }
}

impl<P: Platform> MemoryRegion<P> {
    /// Its key, both local and remote.
    #[inline]
    pub fn key(&self) -> u32 {
        self.key.value
    }

    /// Whether it has not been deregistered.
    pub fn is_registered(&self) -> bool {
        !self.key.removed.load(Ordering::Acquire)
    }

    /// The protection domain that it is in.
    pub fn domain(&self) -> &Arc<ProtectionDomain<P>> {
        &self.key.domain
    }

    /// The memory itself.
    #[inline]
    pub fn memory(&self) -> &Arc<P::Memory> {
        &self.memory
    }

    /// What work requests call its first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// What may be done to it.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Waits for the accesses that are under way, and takes back what is lent from it.
    pub fn await_accesses(&self) {
        let engine = self.domain().engine();
        let users = engine.keys.users(self.key()).into_iter();
        users
            .filter_map(|number| engine.queue_pair(number))
            .for_each(|qp| qp.forget_key(self.key()));
    }

    /// Deregisters it, unless a window is bound to it. Once this returns, nothing touches it.
    pub fn destroy(&self) -> Result<()> {
        self.key.remove()
    }
}

impl<P: Platform> MemoryWindow<P> {
    /// Its first key. Each binding picks the low 8 bits anew.
    pub fn key(&self) -> u32 {
        self.key.value
    }

    /// How it is bound and unbound.
    pub fn kind(&self) -> WindowKind {
        self.kind
    }

    /// Unbinds and destroys it.
    pub fn destroy(&self) -> Result<()> {
        self.key.remove()
    }
}
