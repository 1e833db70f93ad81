//! Domains, memory and address handles.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use ferroce_abi::*;
use ferroce_engine::WindowKind;
use ferroce_types::{Access, AddressVector, Errno, Error, Result};

use super::Context;
use super::library::{Handle, Parent, provided};

/// An object with the context that has its functions.
pub struct Object<T> {
    pub(super) handle: Arc<Handle<T>>,
    pub(super) context: Context,
}

impl<T: 'static> Object<T> {
    pub(super) fn new(handle: Handle<T>, context: &Context) -> Self {
        Self { handle: Arc::new(handle), context: context.clone() }
    }

    #[inline]
    pub(super) fn pointer(&self) -> *mut T {
        self.handle.pointer()
    }

    pub(super) fn parent(&self) -> Parent {
        self.handle.clone()
    }
}

impl<T> Clone for Object<T> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), context: self.context.clone() }
    }
}

pub type Domain = Object<ibv_pd>;
pub type AddressHandle = Object<ibv_ah>;

impl Context {
    pub fn create_domain(&self) -> Result<Domain> {
        let (library, parents) = (self.library, [self.handle.clone() as Parent]);
        // SAFETY: the context is alive, and is all that the domain needs.
        let handle = unsafe {
            let domain = (library.ibv_alloc_pd)(self.handle.pointer());
            Handle::new(domain, library.ibv_dealloc_pd, &parents, "create a protection domain")?
        };
        Ok(Object::new(handle, self))
    }
}

impl Domain {
    /// # Safety
    ///
    /// The device may use the memory, as `access` allows, until the region is deregistered.
    pub unsafe fn register(&self, start: *mut u8, length: usize, access: Access) -> Result<Region> {
        let (library, parents) = (self.context.library, [self.parent()]);
        // SAFETY: the domain is alive, and the caller answers for the memory.
        let handle = unsafe {
            let region = (library.ibv_reg_mr)(self.pointer(), start, length, access.bits());
            Handle::new(region, library.ibv_dereg_mr, &parents, "register memory")
        };
        handle.map(Region).map_err(|error| match error.errno() {
            Errno::ENOMEM => {
                let limit = super::locked_memory_limit().map(|it| format!(" of {} KiB", it >> 10));
                let advice = format!(
                    "the limit{} on locked memory is reached: raise `ulimit -l` or LimitMEMLOCK",
                    limit.unwrap_or_default()
                );
                Error::new(Errno::ENOMEM, format!("cannot register {length} bytes: {advice}"))
            }
            _ => error,
        })
    }

    pub fn create_window(&self, kind: WindowKind) -> Result<Window> {
        let (table, parents) = (self.context.table(), [self.parent()]);
        // SAFETY: the domain is alive, and is all that the window needs.
        let handle = unsafe {
            let allocate =
                provided!(table.alloc_mw, fn(*mut ibv_pd, u32) -> *mut ibv_mw, "memory windows");
            let free = provided!(table.dealloc_mw, fn(*mut ibv_mw) -> c_int, "memory windows");
            let window = allocate(self.pointer(), if kind == WindowKind::Type1 { 1 } else { 2 });
            Handle::new(window, free, &parents, "create a memory window")?
        };
        Ok(Window { handle, kind, binding: Mutex::new(()) })
    }

    pub fn create_address_handle(&self, address: &AddressVector) -> Result<AddressHandle> {
        let (library, parents) = (self.context.library, [self.parent()]);
        // SAFETY: the domain is alive, and is all that the handle needs.
        let handle = unsafe {
            let made = (library.ibv_create_ah)(self.pointer(), &mut (*address).into());
            Handle::new(made, library.ibv_destroy_ah, &parents, "create an address handle")?
        };
        Ok(Object::new(handle, &self.context))
    }
}

pub struct Region(pub(super) Handle<ibv_mr>);

impl Region {
    /// The local key and the remote key.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is alive, and its keys never change.
        unsafe { ((*self.0.pointer()).lkey, (*self.0.pointer()).rkey) }
    }

    pub fn deregister(self) -> Result<()> {
        self.0.close()
    }
}

pub struct Window {
    pub(super) handle: Handle<ibv_mw>,
    pub(super) kind: WindowKind,
    /// Guards the key, which binding a type 1 window changes.
    pub(super) binding: Mutex<()>,
}

impl Window {
    pub fn key(&self) -> u32 {
        let _turn = crate::sync::lock(&self.binding);
        // SAFETY: the window is alive.
        unsafe { (*self.handle.pointer()).rkey }
    }
}
