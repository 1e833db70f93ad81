//! The library's own calls of the C library. `build.rs` has the linker send each `name` to
//! `__wrap_name`, and `__real_name` to the C library.

use std::ffi::{c_int, c_void};
use std::mem;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::lookup;
use crate::call::uncancellably;

type Pointer = *mut c_void;

/// These go past any sanitizer, which cannot see our locks and would report every copy as a race.
macro_rules! direct {
    ($($name:literal $wrap:ident $real:ident $target:ident($($argument:ident: $type:ty),*) -> $answer:ty;)*) => {
        $(
            unsafe extern "C" {
                fn $real($($argument: $type),*) -> $answer;
            }

            static $target: AtomicPtr<()> = AtomicPtr::new($real as _);

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $wrap($($argument: $type),*) -> $answer {
                type Real = unsafe extern "C" fn($($type),*) -> $answer;
                // SAFETY: it is always a function of this name, with the caller's arguments.
                unsafe { mem::transmute::<*mut (), Real>($target.load(Ordering::Relaxed))($($argument),*) }
            }
        )*

        pub fn bind_directly() {
            $(lookup::in_libc($name).inspect(|own| $target.store(own.cast_mut(), Ordering::Relaxed));)*
        }
    };
}

direct! {
    "memcpy" __wrap_memcpy __real_memcpy MEMCPY(into: Pointer, from: Pointer, size: usize) -> Pointer;
    "memmove" __wrap_memmove __real_memmove MEMMOVE(into: Pointer, from: Pointer, size: usize) -> Pointer;
    "memset" __wrap_memset __real_memset MEMSET(into: Pointer, byte: c_int, size: usize) -> Pointer;
    "memcmp" __wrap_memcmp __real_memcmp MEMCMP(one: Pointer, other: Pointer, size: usize) -> c_int;
    "bcmp" __wrap_bcmp __real_bcmp BCMP(one: Pointer, other: Pointer, size: usize) -> c_int;
    "process_vm_readv" __wrap_process_vm_readv __real_process_vm_readv PULL(
        process: c_int, into: Pointer, targets: usize, from: Pointer, sources: usize, flags: usize
    ) -> isize;
}

/// The cancellation points that std calls, other than those that we stand in for. The data path
/// leaves cancellation on, and may reach them when it sets a link up or writes a capture.
macro_rules! uncancellable {
    ($($wrap:ident $real:ident($($argument:ident: $type:ty),*) -> $answer:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $wrap($($argument: $type),*) -> $answer {
            unsafe extern "C" {
                fn $real($($argument: $type),*) -> $answer;
            }
            // SAFETY: these are the caller's arguments.
            uncancellably(|| unsafe { $real($($argument),*) })
        }
    )*};
}

uncancellable! {
    __wrap_write __real_write(file: c_int, from: Pointer, size: usize) -> isize;
    __wrap_writev __real_writev(file: c_int, pieces: Pointer, count: c_int) -> isize;
    __wrap_clock_nanosleep __real_clock_nanosleep(clock: c_int, flags: c_int, time: Pointer, left: Pointer) -> c_int;
}
