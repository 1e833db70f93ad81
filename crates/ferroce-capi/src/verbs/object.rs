//! The shape of every handle: the struct that C sees, and ours behind it.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::{ptr, slice};

use ferroce_types::{Result, ensure};

use super::quarantine;
use crate::call::Required;

/// A pointer to it is also a pointer to the C struct `C`, whose fields programs may write.
#[repr(C)]
pub struct Object<C, R> {
    public: UnsafeCell<C>,
    inner: R,
}

impl<C, R> Object<C, R> {
    /// Makes one on the heap, for the program to hold.
    pub fn publish(public: C, inner: R) -> *mut Self {
        Box::into_raw(Box::new(Self { public: UnsafeCell::new(public), inner }))
    }

    /// The part that C sees.
    #[inline]
    pub fn public(&self) -> *mut C {
        self.public.get()
    }

    /// The object behind a handle that the program holds, such as an `ibv_pd *`.
    ///
    /// # Safety
    /// `handle` is null, or points to an object of this type that outlives `'a`.
    #[inline]
    pub unsafe fn of<'a, Handle>(handle: *mut Handle) -> Option<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { handle.cast::<Self>().as_ref() }
    }

    /// Frees the argument `name`, if `end` succeeds.
    ///
    /// # Safety
    /// `object` is null or came from [`Self::publish`], and the program gives it up.
    pub unsafe fn destroy(
        object: *mut Self,
        name: &str,
        end: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            end(object.as_ref().required(name)?)?;
            unsafe fn free<T>(address: usize) {
                // SAFETY: the quarantine gives each address back once.
                drop(unsafe { Box::from_raw(ptr::with_exposed_provenance_mut::<T>(address)) });
            }
            quarantine::retire(name, object.expose_provenance(), free::<Self>);
        }
        Ok(())
    }
}

impl<C, R> Deref for Object<C, R> {
    type Target = R;

    #[inline]
    fn deref(&self) -> &R {
        &self.inner
    }
}

/// The handle of an optional object, or null.
pub fn handle<C, R, Handle>(object: Option<&Object<C, R>>) -> *mut Handle {
    object.map_or(ptr::null_mut(), |object| object.public().cast())
}

/// The array argument `name`, which may be null if it is empty.
///
/// # Safety
/// Unless it is null, `start` points to `count` values that outlive `'a`.
#[inline]
pub unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(!start.is_null(), EINVAL, "{name} is null");
    ensure!(count <= isize::MAX as usize / size_of::<T>(), EINVAL, "{name} has a negative length");
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

/// Writes as much of `value` as the caller's release knows, and zeros for what ours does not.
///
/// # Safety
/// Unless it is null, `place` points to `size` writable bytes.
pub unsafe fn write_sized<T>(place: *mut T, size: usize, value: &T) -> Result<()> {
    ensure!(!place.is_null(), EINVAL, "the place for the answer is null");
    let known = size.min(size_of::<T>());
    // SAFETY: the caller's promise; neither range is left.
    unsafe {
        place.cast::<u8>().copy_from_nonoverlapping(ptr::from_ref(value).cast(), known);
        place.cast::<u8>().add(known).write_bytes(0, size - known);
    }
    Ok(())
}
