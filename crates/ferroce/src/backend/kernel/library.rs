//! The system's libibverbs, loaded at run time, and ownership of what it makes.

use std::any::Any;
use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use ferroce_abi::*;
use ferroce_types::{Error, Result, bail, ensure, error};

use crate::sync::Birth;

macro_rules! functions {
    (
        required { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)* }
    ) => {
        /// The functions of libibverbs, which stays loaded for good.
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
        }

        impl Library {
            fn bind(find: impl Fn(&str) -> Option<NonNull<c_void>>) -> Result<Self> {
                Ok(Self {
                    $($name: {
                        let name = stringify!($name);
                        let found = find(name).ok_or_else(|| error!(ENODEV, "libibverbs lacks {name}"))?;
                        // SAFETY: this is the function's signature in the library's stable ABI.
                        unsafe { std::mem::transmute_copy(&found) }
                    },)*
                    $($newer: find(stringify!($newer)).map(|found| {
                        // SAFETY: as above.
                        unsafe { std::mem::transmute_copy(&found) }
                    }),)*
                })
            }
        }
    };
}

functions! {
    required {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_get_device_guid(*mut ibv_device) -> u64;
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut u8, usize, u32) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah(*mut ibv_ah) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, u32);
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
        ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, u32, *mut ibv_qp_init_attr) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
        ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    }
    optional {
        ibv_get_device_index(*mut ibv_device) -> c_int;
        _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    }
}

impl Library {
    /// Loads the library on the first call.
    pub fn load() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        LIBRARY.get_or_init(Self::open).as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Self> {
        // SAFETY: the name ends in a zero, and the library's initializers need nothing from us.
        let library = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) };
        if library.is_null() {
            // SAFETY: a failed `dlopen` leaves this thread a message.
            let reason = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
            bail!(ENODEV, "{reason}: install rdma-core's libibverbs and its providers");
        }
        let find = |name: &str| {
            // SAFETY: the library is open, and the name ends in a zero.
            NonNull::new(unsafe { libc::dlsym(library, format!("{name}\0").as_ptr().cast()) })
        };
        // Only the drop-in is both libraries in one.
        ensure!(
            find("rdma_create_id").is_none(),
            ENODEV,
            "libibverbs is ferroce's own in this process: start it without `ferroce run`"
        );
        Self::bind(find)
    }
}

/// The function in a provider's table, as the header's inline functions call it, or an error that
/// says what the device lacks. Calling it is sound if this is its signature there.
macro_rules! provided {
    ($slot:expr, fn($($argument:ty),*) $(-> $result:ty)?, $what:literal) => {
        std::mem::transmute::<ferroce_abi::Slot, Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>>($slot)
            .ok_or_else(|| ferroce_types::error!(EOPNOTSUPP, "the device has no {}", $what))?
    };
}
pub(super) use provided;

/// An object that must outlive another.
pub type Parent = Arc<dyn Any + Send + Sync>;

/// Owns an object of the library, and keeps what it was made from.
pub struct Handle<T> {
    pointer: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    parents: Vec<Parent>,
    birth: Birth,
}

// SAFETY: every call of libibverbs may be made from any thread, at any time.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a call that gives null and sets errno when it fails to do `what`.
    ///
    /// # Safety
    ///
    /// `pointer` is null or a new object, which `destroy` frees and which needs only `parents`.
    pub unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: &[Parent],
        what: &str,
    ) -> Result<Self> {
        if pointer.is_null() {
            return Err(Error::system(format_args!("cannot {what}"), io::Error::last_os_error()));
        }
        Ok(Self { pointer, destroy, parents: parents.to_vec(), birth: Birth::now() })
    }

    #[inline]
    pub fn pointer(&self) -> *mut T {
        self.pointer
    }

    /// Destroys the object. If that fails it is leaked, with its parents.
    pub fn close(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let pointer = std::mem::take(&mut self.pointer);
        // A forked child would destroy its parent's object.
        if pointer.is_null() || self.birth.is_inherited() {
            return Ok(());
        }
        // SAFETY: the object is ours, its children are gone, and the pointer is now forgotten.
        let status = unsafe { (self.destroy)(pointer) };
        check(status, "destroy a verbs object")
            .inspect_err(|_| std::mem::forget(std::mem::take(&mut self.parents)))
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            tracing::warn!("{error}");
        }
    }
}

/// Takes the status of a call: 0, an errno, or -1 with errno set. Providers also negate errnos.
#[inline]
pub fn check(status: c_int, what: &str) -> Result<()> {
    let error = match status {
        0 => return Ok(()),
        -1 => io::Error::last_os_error(),
        errno => io::Error::from_raw_os_error(errno.saturating_abs()),
    };
    Err(Error::system(format_args!("cannot {what}"), error))
}
