//! A process's memory keys: regions, and windows into them.
//!
//! Queue pairs cache the grants that they use and touch memory only under their own lock, so the
//! data path shares no lock. Each region therefore remembers which queue pairs have looked it up,
//! and whoever removes it must then make each of them [forget](crate::QueuePair::forget_key) it.
//! A window is closed under another queue pair's lock, so it has a lock of its own to wait on.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockWriteGuard};

use ferroce_types::{Access, Result, Sge, bail, ensure, limits, sync};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Binding, BriefLock, Memory};

/// How a window is bound and unbound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowKind {
    /// Serves its whole protection domain, and is rebound at will.
    Type1,
    /// Serves the queue pair that bound it, until it is invalidated.
    Type2,
}

/// Registered memory, which its own key and its windows' keys share.
struct Registration<M> {
    memory: Arc<M>,
    key: u32,
    users: Mutex<FxHashSet<u32>>,
    windows: AtomicU32,
}

/// What one key allows.
pub(crate) struct Grant<M> {
    pub(crate) key: u32,
    pub(crate) domain: u32,
    pub(crate) access: Access,
    pub(crate) is_window: bool,
    only_qp: Option<u32>,
    pub(crate) start: u64,
    length: u64,
    offset: u64,
    valid: AtomicBool,
    /// Held over each access through a window.
    pub(crate) in_use: BriefLock<()>,
    registration: Arc<Registration<M>>,
}

impl<M> Grant<M> {
    #[inline]
    pub(crate) fn is_valid(&self) -> bool {
        self.valid.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn memory(&self) -> &M {
        &self.registration.memory
    }

    /// The key of the region, also for a window.
    #[inline]
    pub(crate) fn region_key(&self) -> u32 {
        self.registration.key
    }

    /// Where a range starts in the memory, if the grant covers all of it.
    #[inline]
    pub(crate) fn locate(&self, address: u64, length: u64) -> Option<u64> {
        let within = address.checked_sub(self.start)?;
        (length <= self.length.checked_sub(within)?).then_some(self.offset + within)
    }

    /// Once this returns for a window, no byte passes through it.
    fn withdraw(&self) {
        self.valid.store(false, Ordering::Release);
        if self.is_window {
            drop(self.in_use.lock());
            self.registration.windows.fetch_sub(1, Ordering::Relaxed);
        }
    }

    fn users(&self) -> Vec<u32> {
        let users = self.registration.users.lock().unwrap_or_else(PoisonError::into_inner);
        users.iter().copied().collect()
    }
}

enum Slot<M> {
    Region(Arc<Grant<M>>),
    Window { domain: u32, kind: WindowKind, bound: Option<Arc<Grant<M>>> },
}

type Slots<M> = FxHashMap<u32, Slot<M>>;

/// All keys of a process. A key's top 24 bits name its slot.
pub struct KeyTable<M> {
    slots: RwLock<Slots<M>>,
}

impl<M> Default for KeyTable<M> {
    fn default() -> Self {
        Self { slots: RwLock::default() }
    }
}

impl<M: Memory> KeyTable<M> {
    /// Registers `memory` under the addresses from `start` on, and returns its key.
    pub fn register(
        &self,
        domain: u32,
        memory: Arc<M>,
        start: u64,
        access: Access,
        random: impl FnMut() -> u64,
    ) -> Result<u32> {
        let length = memory.length();
        ensure!(start.checked_add(length).is_some(), EINVAL, "the region's addresses wrap around");
        let mut slots = self.write();
        let key = unused_key(&slots, random)?;
        let registration =
            Arc::new(Registration { memory, key, users: Mutex::default(), windows: 0.into() });
        let grant = Grant {
            key,
            domain,
            access,
            is_window: false,
            only_qp: None,
            start,
            length,
            offset: 0,
            valid: true.into(),
            in_use: BriefLock::default(),
            registration,
        };
        slots.insert(key >> 8, Slot::Region(Arc::new(grant)));
        Ok(key)
    }

    /// Makes an unbound window, and returns its key.
    pub fn allocate_window(
        &self,
        domain: u32,
        kind: WindowKind,
        random: impl FnMut() -> u64,
    ) -> Result<u32> {
        let mut slots = self.write();
        let key = unused_key(&slots, random)?;
        slots.insert(key >> 8, Slot::Window { domain, kind, bound: None });
        Ok(key)
    }

    /// Removes a region or window, and returns the queue pairs that may still be using it.
    pub fn remove(&self, key: u32) -> Result<Vec<u32>> {
        let mut slots = self.write();
        if let Some(Slot::Region(grant)) = slots.get(&(key >> 8)) {
            let windows = grant.registration.windows.load(Ordering::Relaxed);
            ensure!(windows == 0, EBUSY, "{windows} memory windows are still bound to the region");
        }
        let removed = slots.remove(&(key >> 8));
        drop(slots);
        match removed {
            Some(Slot::Region(grant) | Slot::Window { bound: Some(grant), .. }) => {
                grant.withdraw();
                Ok(grant.users())
            }
            Some(Slot::Window { bound: None, .. }) => Ok(Vec::new()),
            None => bail!(EINVAL, "key {key:#x} is not registered"),
        }
    }

    /// The queue pairs that may be using the region that has `key`.
    pub fn users(&self, key: u32) -> Vec<u32> {
        match self.slots.read().unwrap_or_else(PoisonError::into_inner).get(&(key >> 8)) {
            Some(Slot::Region(grant)) => grant.users(),
            _ => Vec::new(),
        }
    }

    /// The memory that `range` names, and where in it the range starts, with the errors of
    /// ibv_advise_mr(3).
    pub fn locate(&self, range: &Sge, domain: u32, access: Access) -> Result<(Arc<M>, u64)> {
        let (key, slots) = (range.key, sync::read(&self.slots));
        let grant = match slots.get(&(key >> 8)) {
            Some(Slot::Region(grant)) if grant.key == key => grant,
            Some(Slot::Window { .. }) => bail!(EINVAL, "key {key:#x} is a window's"),
            _ => bail!(ENOENT, "key {key:#x} is not registered"),
        };
        ensure!(grant.domain == domain, EPERM, "key {key:#x} is of another protection domain");
        ensure!(grant.access.contains(access), EPERM, "key {key:#x} lacks {access:?}");
        let Some(offset) = grant.locate(range.address, range.length.into()) else {
            bail!(EFAULT, "the range is not within the region of key {key:#x}");
        };
        Ok((Arc::clone(&grant.registration.memory), offset))
    }

    /// The grant of `key`, which the queue pair `qp` may then cache.
    pub(crate) fn look_up(&self, key: u32, qp: u32) -> Option<Arc<Grant<M>>> {
        let slots = self.slots.read().unwrap_or_else(PoisonError::into_inner);
        let (Slot::Region(grant) | Slot::Window { bound: Some(grant), .. }) =
            slots.get(&(key >> 8))?
        else {
            return None;
        };
        if grant.key != key || grant.only_qp.is_some_and(|only| only != qp) {
            return None;
        }
        grant.registration.users.lock().unwrap_or_else(PoisonError::into_inner).insert(qp);
        Some(Arc::clone(grant))
    }

    /// Carries out a bind request of the queue pair `qp`.
    pub(crate) fn bind(&self, binding: &Binding, domain: u32, qp: u32) -> Result<(), &'static str> {
        let mut slots = self.write();
        let region = match slots.get(&(binding.region_key >> 8)) {
            _ if binding.length == 0 => None,
            Some(Slot::Region(grant)) if grant.key == binding.region_key => Some(Arc::clone(grant)),
            _ => return Err("the region's key is unknown"),
        };
        let Some(Slot::Window { domain: window_domain, kind, bound }) =
            slots.get_mut(&(binding.key >> 8))
        else {
            return Err("the window's key is unknown");
        };
        if *window_domain != domain {
            return Err("the window is in another protection domain");
        }
        match kind {
            WindowKind::Type1 if binding.access.contains(Access::ZERO_BASED) => {
                return Err("a type 1 window cannot be zero-based");
            }
            WindowKind::Type2 if bound.is_some() => return Err("the window is still bound"),
            WindowKind::Type2 if region.is_none() => return Err("a type 2 window cannot be empty"),
            _ => {}
        }
        let only_qp = (*kind == WindowKind::Type2).then_some(qp);
        let grant = region.map(|region| window(&region, binding, domain, only_qp)).transpose()?;
        let old = std::mem::replace(bound, grant);
        drop(slots);
        old.inspect(|old| old.withdraw());
        Ok(())
    }

    /// Unbinds the type 2 window that has `key`.
    pub(crate) fn invalidate(&self, key: u32, domain: u32) -> Result<(), &'static str> {
        let mut slots = self.write();
        let Some(Slot::Window { kind: WindowKind::Type2, bound, .. }) = slots.get_mut(&(key >> 8))
        else {
            return Err("the key to invalidate is not a type 2 window's");
        };
        let grant = bound.take_if(|grant| grant.key == key && grant.domain == domain);
        drop(slots);
        grant.ok_or("the key to invalidate is not bound in this protection domain")?.withdraw();
        Ok(())
    }

    fn write(&self) -> RwLockWriteGuard<'_, Slots<M>> {
        self.slots.write().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unused_key<M>(slots: &Slots<M>, mut random: impl FnMut() -> u64) -> Result<u32> {
    let most = limits::MEMORY_KEYS;
    ensure!(slots.len() < most as usize, ENOMEM, "all {most} regions and windows are in use");
    loop {
        // Programs use 0 and all ones to mean "no key".
        let key = random() as u32;
        if !matches!(key >> 8, 0 | 0xff_ffff) && !slots.contains_key(&(key >> 8)) {
            return Ok(key);
        }
    }
}

fn window<M>(
    region: &Grant<M>,
    binding: &Binding,
    domain: u32,
    only_qp: Option<u32>,
) -> Result<Arc<Grant<M>>, &'static str> {
    if region.domain != domain {
        return Err("the region is in another protection domain");
    }
    if !region.access.contains(Access::WINDOW_BIND) {
        return Err("the region was registered without MW_BIND");
    }
    let writes = binding.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    if writes && !region.access.contains(Access::LOCAL_WRITE) {
        return Err("a writable window needs a region with LOCAL_WRITE");
    }
    let offset =
        region.locate(binding.address, binding.length).ok_or("the range is outside the region")?;
    region.registration.windows.fetch_add(1, Ordering::Relaxed);
    Ok(Arc::new(Grant {
        key: binding.key,
        domain,
        access: binding.access,
        is_window: true,
        only_qp,
        start: if binding.access.contains(Access::ZERO_BASED) { 0 } else { binding.address },
        length: binding.length,
        offset,
        valid: true.into(),
        in_use: BriefLock::default(),
        registration: Arc::clone(&region.registration),
    }))
}
