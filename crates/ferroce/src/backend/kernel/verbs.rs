//! Domains, memory, address handles and completion queues.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ferroce_types::{Access, AddressVector, Completion, Errno, Error, Result, bail};

use super::device::{has_event, never_block};
use super::library::{Handle, Parent, check};
use super::{Context, convert, ffi};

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

pub type Domain = Object<ffi::Domain>;
pub type AddressHandle = Object<ffi::AddressHandle>;
pub type Window = Object<ffi::Window>;
pub type Channel = Object<ffi::Channel>;
pub type CompletionQueue = Object<ffi::CompletionQueue>;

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

    pub fn create_channel(&self) -> Result<Channel> {
        let (library, parents) = (self.library, [self.handle.clone() as Parent]);
        // SAFETY: the context is alive, and is all that the channel needs.
        let handle = unsafe {
            let channel = (library.ibv_create_comp_channel)(self.handle.pointer());
            Handle::new(channel, library.ibv_destroy_comp_channel, &parents, "create a channel")?
        };
        let channel = Object::new(handle, self);
        never_block(channel.descriptor())?;
        Ok(channel)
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

    pub fn create_window(&self) -> Result<Window> {
        let (table, parents) = (self.context.table(), [self.parent()]);
        let (Some(allocate), Some(free)) = (table.allocate_window, table.free_window) else {
            bail!(EOPNOTSUPP, "the device has no memory windows");
        };
        // SAFETY: the domain is alive, and is all that the window needs.
        let handle = unsafe {
            let window = allocate(self.pointer(), ffi::WINDOW_TYPE_2);
            Handle::new(window, free, &parents, "create a memory window")?
        };
        Ok(Object::new(handle, &self.context))
    }

    pub fn create_address_handle(&self, address: &AddressVector) -> Result<AddressHandle> {
        let (library, parents) = (self.context.library, [self.parent()]);
        // SAFETY: the domain is alive, and is all that the handle needs.
        let handle = unsafe {
            let made = (library.ibv_create_ah)(self.pointer(), &mut convert::address_to_c(address));
            Handle::new(made, library.ibv_destroy_ah, &parents, "create an address handle")?
        };
        Ok(Object::new(handle, &self.context))
    }
}

pub struct Region(pub(super) Handle<ffi::Region>);

impl Region {
    /// The local key and the remote key.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is alive, and its keys never change.
        unsafe { ((*self.0.pointer()).local_key, (*self.0.pointer()).remote_key) }
    }

    pub fn deregister(self) -> Result<()> {
        self.0.close()
    }
}

impl Window {
    /// The key that it was made with.
    pub fn key(&self) -> u32 {
        // SAFETY: the window is alive, and the library never changes a type 2 window's key.
        unsafe { (*self.pointer()).key }
    }
}

impl Channel {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.pointer()).descriptor) }
    }

    pub fn create_queue(&self, capacity: u32, token: usize) -> Result<CompletionQueue> {
        let (library, parents) = (self.context.library, [self.parent()]);
        let (context, capacity) = (self.context.handle.pointer(), entries(capacity));
        // SAFETY: the channel is alive, and keeps the context.
        let handle = unsafe {
            let queue = (library.ibv_create_cq)(context, capacity, token, self.pointer(), 0);
            Handle::new(queue, library.ibv_destroy_cq, &parents, "create a completion queue")?
        };
        Ok(Object::new(handle, &self.context))
    }

    pub fn poll(&self) -> Result<Option<usize>> {
        let (library, mut queue, mut token) = (self.context.library, std::ptr::null_mut(), 0);
        // SAFETY: the channel is alive, and both results are writable.
        if !has_event(unsafe {
            (library.ibv_get_cq_event)(self.pointer(), &mut queue, &mut token)
        })? {
            return Ok(None);
        }
        // SAFETY: a queue cannot be destroyed before its events are acknowledged.
        unsafe { (library.ibv_ack_cq_events)(queue, 1) };
        Ok(Some(token))
    }
}

impl CompletionQueue {
    pub fn capacity(&self) -> u32 {
        // SAFETY: the queue is alive, and only `resize`, which is exclusive, changes the field.
        unsafe { (*self.pointer()).capacity as u32 }
    }

    pub fn resize(&self, capacity: u32) -> Result<()> {
        let resize = self.context.library.ibv_resize_cq;
        // SAFETY: the queue is alive.
        check(unsafe { resize(self.pointer(), entries(capacity)) }, "resize a completion queue")
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        // SAFETY: the queue is alive, and belongs to this context.
        let status = unsafe { (self.context.table().arm)(self.pointer(), solicited_only.into()) };
        check(status, "arm a completion queue")
    }

    #[inline]
    pub fn poll(&self, most: usize, mut each: impl FnMut(Completion)) -> Result<()> {
        let (mut batch, mut left) = ([ffi::Completion::default(); 8], most);
        while left > 0 {
            let (poll, room) = (self.context.table().poll, left.min(batch.len()));
            // SAFETY: the queue is alive, and the batch has `room` entries.
            let count = unsafe { poll(self.pointer(), room as c_int, batch.as_mut_ptr()) };
            let Ok(count) = usize::try_from(count) else {
                bail!(EIO, "the provider failed to poll a completion queue, with status {count}");
            };
            batch.iter().take(count).map(convert::completion_from_c).for_each(&mut each);
            left = if count < room { 0 } else { left - room };
        }
        Ok(())
    }
}

fn entries(capacity: u32) -> c_int {
    capacity.try_into().unwrap_or(c_int::MAX)
}
