//! Stand-ins for the C library, by which the program's memory, descriptors and signals get the
//! treatment that the kernel would give them.
//!
//! Every program under `ferroce run` passes through them, perhaps from its allocator's start-up or
//! from a handler. So until it uses RDMA they only jump to the real function, with no lock and no
//! allocation.

mod absent;
mod allocator;
mod descriptors;
mod epoll;
mod heap;
#[cfg(not(test))]
mod imports;
pub mod lookup;
mod mappings;
mod signals;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferroce_engine::MemoryRegion;
use ferroce_host::Host;
use ferroce_host::memory::Watch;
use ferroce_host::shield::{self, Shield};
use ferroce_types::Access;

/// Whether the program's calls pass through us. They do not if the C library was loaded first.
static STANDS_IN: AtomicBool = AtomicBool::new(false);

/// Looks after a region's pages, for as long as the answer is kept.
pub fn watch(region: &Arc<MemoryRegion<Host>>) -> Option<Watch> {
    // One that is on demand follows the program's mappings instead.
    let is_pinned = !region.access().contains(Access::ON_DEMAND);
    (is_pinned && STANDS_IN.load(Ordering::Relaxed)).then(heap::watch_frees)?;
    let region = Arc::clone(region);
    Some(Watch::new(Arc::clone(region.memory()), move || region.await_accesses()))
}

/// Called before the first RDMA call does its work.
pub fn prepare() {
    #[cfg(not(test))]
    imports::bind_directly();
    allocator::mode();
    allocator::reserve();
    if lookup::precedes_libc() {
        // SAFETY: what `dlopen` loads comes after the C library.
        unsafe { shield::enable() };
        signals::wrap_handlers();
        STANDS_IN.store(true, Ordering::Relaxed);
    }
}

/// Runs a cancellation point for a stand-in's caller, who may be ferroce itself.
#[inline(always)]
pub fn cancellable_for_program<T>(call: impl FnOnce() -> T) -> T {
    let is_own = match STANDS_IN.load(Ordering::Relaxed) {
        true => Shield::is_raised(),
        false => crate::call::is_prepared(),
    };
    if is_own { crate::call::uncancellably(call) } else { call() }
}

/// Runs the program's `call` once, where `care` says or else after it. The answer and `errno` are
/// the call's, whatever becomes of `care`.
#[inline(never)]
fn with_care<T: Copy>(call: impl Fn() -> T, care: impl FnOnce(&dyn Fn() -> T)) -> T {
    let (is_nested, _shield) = (Shield::is_raised(), Shield::raise());
    // SAFETY: the C library gives each thread a valid place for it.
    let errno = unsafe { std::cell::Cell::from_mut(&mut *libc::__errno_location()) };
    let (before, outcome) = (errno.get(), std::cell::Cell::new(None));
    let once = || {
        errno.set(before);
        let answer = call();
        outcome.set(Some((answer, errno.get())));
        answer
    };
    // Inside ferroce, the memory is its own, and its locks may be held.
    if !is_nested {
        catch_unwind(AssertUnwindSafe(|| care(&once)))
            .unwrap_or_else(|_| ferroce_host::reset_devices());
    }
    let (answer, after) = outcome.get().unwrap_or_else(|| (once(), errno.get()));
    errno.set(after);
    answer
}

/// Defines stand-ins. In each body, `real` is the function that it stands in for.
///
/// Those that are `hidden` serve the program's calls, but `dlsym` passes over them. UCX, libfabric
/// and Open MPI patch the function that `dlsym` gives them, and that has to be the C library's own.
macro_rules! stand_ins {
    ($real:ident: $($kind:ident [$($name:ident)+] $arguments:tt -> $answer:ty $body:block)*) => {
        $($($crate::process::stand_ins!(@name $kind $real $name $arguments $answer $body);)+)*
    };
    (@name hidden $real:ident $name:ident $($rest:tt)*) => {
        $crate::process::stand_ins!(
            @one (concat!(stringify!($name), "@", env!("FIRST_LIBC_VERSION"))) $real $name $($rest)*
        );
    };
    (@name plain $real:ident $name:ident $($rest:tt)*) => {
        $crate::process::stand_ins!(@one (stringify!($name)) $real $name $($rest)*);
    };
    (@one ($symbol:expr) $real:ident $name:ident ($($argument:ident: $type:ty),*) $answer:ty $body:block) => {
        // They unwind, because some are points at which a thread can be cancelled.
        #[cfg_attr(not(test), unsafe(export_name = $symbol))]
        #[cfg_attr(test, allow(dead_code))]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $answer {
            type Real = unsafe extern "C-unwind" fn($($type),*) -> $answer;
            static NEXT: $crate::process::lookup::Next = $crate::process::lookup::Next::new(stringify!($name));
            // SAFETY: the function of this name has this signature, and is given the program's
            // arguments under the contract of its manual page.
            unsafe {
                let $real = std::mem::transmute::<*const (), Real>(NEXT.get());
                $body
            }
        }
    };
}
pub(crate) use stand_ins;
