//! Device memory, which here is memory of the process that the program has no pointer to.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use ferroce_types::{Access, Result, ensure};

use super::context::Context;
use super::domain::Pd;
use super::facts::DEVICE_MEMORY;
use super::memory::{self, Mr, Range};
use super::object::Object;
use crate::abi::{Slot, ibv_alloc_dm_attr, ibv_dm};
use crate::call::{self, Required};

/// An `ibv_dm`.
type Dm = Object<ibv_dm, Arc<Allocation>>;

pub struct Allocation {
    words: Box<[AtomicU64]>,
    length: usize,
    /// The context's count of bytes in use.
    used: Arc<AtomicUsize>,
}

impl Allocation {
    fn locate(&self, offset: u64, length: usize) -> Result<*mut c_void> {
        let size = self.length;
        let inside = offset.checked_add(length as u64).is_some_and(|end| end <= size as u64);
        ensure!(inside, EFAULT, "{length} bytes at {offset} are outside its {size} bytes");
        Ok(self.words.as_ptr().cast_mut().wrapping_byte_add(offset as usize).cast())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.used.fetch_sub(self.length, Ordering::Relaxed);
    }
}

pub extern "C" fn ibv_alloc_dm(
    context: Option<&Context>,
    attr: Option<&ibv_alloc_dm_attr>,
) -> *mut Dm {
    call::pointer(|| {
        let (context, attr) = (context.required("context")?, attr.required("attr")?);
        let (length, used) = (attr.length, Arc::clone(&context.device_memory));
        ensure!(attr.comp_mask == 0 && length > 0, EINVAL, "comp_mask is not 0, or the length is");
        let take = |used: usize| used.checked_add(length).filter(|used| *used <= DEVICE_MEMORY);
        let taken = used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        ensure!(taken.is_ok(), ENOMEM, "fewer than {length} of {DEVICE_MEMORY} bytes are free");
        let words = (0..length.div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
        let public = ibv_dm {
            context: context.public(),
            memcpy_to_dm: ibv_memcpy_to_dm as Slot,
            memcpy_from_dm: ibv_memcpy_from_dm as Slot,
            ..Default::default()
        };
        Ok(Dm::publish(public, Arc::new(Allocation { words, length, used })))
    })
}

pub unsafe extern "C" fn ibv_free_dm(dm: *mut Dm) -> c_int {
    let end = |dm: &Dm| {
        super::quarantine::empty();
        ensure!(Arc::strong_count(dm) == 1, EBUSY, "a region is still registered on it");
        Ok(())
    };
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Dm::destroy(dm, "dm", end) })
}

pub extern "C" fn ibv_reg_dm_mr(
    pd: Option<&Pd>,
    dm: Option<&Dm>,
    offset: u64,
    length: usize,
    flags: u32,
) -> *mut Mr {
    call::pointer(|| {
        let dm = dm.required("dm")?;
        let zero_based = memory::access(flags)?.contains(Access::ZERO_BASED);
        ensure!(zero_based, EINVAL, "device memory needs ZERO_BASED");
        let range = Range { start: dm.locate(offset, length)?, length, address: 0 };
        // SAFETY: the region holds the allocation, whose words may be written at any time.
        unsafe { memory::publish(pd, range, flags, Some(Arc::clone(dm))) }
    })
}

/// The device's side of a copy. Adapters copy whole words only, so a program must too.
fn copied(dm: Option<&Dm>, offset: u64, host: *const c_void, length: usize) -> Result<*mut c_void> {
    ensure!(!host.is_null(), EINVAL, "host_addr is null");
    let whole = offset.is_multiple_of(4) && length.is_multiple_of(4);
    ensure!(whole, EINVAL, "{length} bytes at {offset} are not whole 4-byte words");
    dm.required("dm")?.locate(offset, length)
}

unsafe extern "C" fn ibv_memcpy_to_dm(
    dm: Option<&Dm>,
    offset: u64,
    from: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the program passes that many bytes, and our side was checked.
    call::code(|| copied(dm, offset, from, length).map(|to| unsafe { to.copy_from(from, length) }))
}

unsafe extern "C" fn ibv_memcpy_from_dm(
    to: *mut c_void,
    dm: Option<&Dm>,
    offset: u64,
    length: usize,
) -> c_int {
    // SAFETY: the program has room for that many bytes, and our side was checked.
    call::code(|| copied(dm, offset, to, length).map(|from| unsafe { to.copy_from(from, length) }))
}
