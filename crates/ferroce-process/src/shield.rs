//! Keeps the program's signal handlers out of our calls.
//!
//! On Linux the work of a verb is done in the kernel or the adapter, so a handler that disconnects,
//! cleans up or exits never finds it half done. Here a signal that comes during a call is
//! [deferred](defer) to its end. Blocking signals instead would cost each call two system calls.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, compiler_fence};
use std::{mem, ptr};

struct Thread {
    shielded: AtomicBool,
    /// A bit for each signal that is blocked until the call ends.
    deferred: AtomicU64,
    /// A bit for each signal whose handler has run.
    handled: AtomicU64,
}

thread_local! {
    static THREAD: Thread = const { Thread { shielded: AtomicBool::new(false), deferred: AtomicU64::new(0), handled: AtomicU64::new(0) } };
}

/// How far [`THREAD`] is from the thread pointer, or 0. In a shared object, the usual way to it
/// takes a call, which a handler must not make.
static OFFSET: AtomicUsize = AtomicUsize::new(0);

/// Until this is called, shields do nothing.
///
/// # Safety
/// This code must have been loaded with the program, so that its thread-locals are static.
pub unsafe fn enable() {
    let address = THREAD.with(|thread| ptr::from_ref(thread).expose_provenance());
    OFFSET.store(address.wrapping_sub(thread_pointer()), Relaxed);
}

#[inline(always)]
fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: by the ABI, the first word of the thread's block is its address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly, preserves_flags));
    }
    // SAFETY: the call has no preconditions.
    #[cfg(not(target_arch = "x86_64"))]
    unsafe {
        pointer = libc::pthread_self() as usize;
    }
    pointer
}

#[inline(always)]
fn thread() -> Option<*const Thread> {
    let offset = OFFSET.load(Relaxed);
    (offset != 0).then(|| ptr::with_exposed_provenance(thread_pointer().wrapping_add(offset)))
}

/// Puts back, when it is dropped, whether the thread was shielded.
pub struct Shield {
    thread: *const Thread,
    before: bool,
}

impl Shield {
    /// Defers signals.
    #[inline(always)]
    pub fn raise() -> Self {
        Self::set(true)
    }

    /// Lets signals in, for a wait that may be long and holds none of the engine's locks.
    pub fn lower() -> Self {
        Self::set(false)
    }

    #[inline(always)]
    fn set(shielded: bool) -> Self {
        let Some(thread) = thread() else { return Self { thread: ptr::null(), before: false } };
        // SAFETY: it is the calling thread's, which a shield cannot leave.
        let before = unsafe { &*thread }.shielded.load(Relaxed);
        // SAFETY: as above.
        unsafe { &*thread }.set(shielded);
        Self { thread, before }
    }

    /// Whether the calling thread is inside ferroce.
    #[inline]
    pub fn is_raised() -> bool {
        // SAFETY: it is the calling thread's.
        thread().is_some_and(|thread| unsafe { &*thread }.shielded.load(Relaxed))
    }
}

impl Drop for Shield {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it is null or the calling thread's.
        if let Some(thread) = unsafe { self.thread.as_ref() } {
            thread.set(self.before);
        }
    }
}

impl Thread {
    #[inline(always)]
    fn set(&self, shielded: bool) {
        compiler_fence(SeqCst);
        self.shielded.store(shielded, Relaxed);
        compiler_fence(SeqCst);
        if !shielded && self.deferred.load(Relaxed) != 0 {
            self.let_in();
        }
    }

    #[cold]
    #[inline(never)]
    fn let_in(&self) {
        let signals = self.deferred.swap(0, Relaxed);
        // SAFETY: the kernel's set is these eight bytes. The handlers run before the call returns.
        unsafe {
            let errno = *libc::__errno_location();
            libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_UNBLOCK, &signals, 0_usize, 8_usize);
            *libc::__errno_location() = errno;
        }
    }
}

/// For a handler: if it has interrupted a call, has the signal come again when that ends.
pub fn defer(details: &libc::siginfo_t, interrupted: &mut libc::ucontext_t) -> bool {
    // SAFETY: it is the calling thread's.
    let Some(thread) = thread().map(|thread| unsafe { &*thread }) else { return false };
    let signal = details.si_signo;
    let bit = 1_u64 << (signal - 1);
    if !thread.shielded.load(Relaxed) {
        thread.handled.fetch_or(bit, Relaxed);
        return false;
    }
    // SAFETY: these are system calls on the thread's own signals, with valid structs.
    unsafe {
        let errno = *libc::__errno_location();
        // With `SA_NODEFER`, it would come again at once.
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &bit, 0_usize, 8_usize);
        let (process, own) = (libc::getpid(), rustix::thread::gettid().as_raw_pid());
        let queued = libc::syscall(libc::SYS_rt_tgsigqueueinfo, process, own, signal, details) == 0;
        if queued {
            libc::sigaddset(&mut interrupted.uc_sigmask, signal);
            thread.deferred.fetch_or(bit, Relaxed);
        }
        *libc::__errno_location() = errno;
        queued
    }
}

/// A bit for each signal that [`defer`] has let through on this thread since the last call.
pub fn take_handled() -> u64 {
    // SAFETY: it is the calling thread's.
    thread().map_or(0, |thread| unsafe { &*thread }.handled.swap(0, Relaxed))
}

/// Runs `start` with all signals blocked. A thread that it starts then never takes the program's.
pub(crate) fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid set.
    unsafe {
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let started = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        started
    }
}
