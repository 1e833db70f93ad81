//! Puts a relay in front of the program's signal handlers, which defers a signal during our calls.
//!
//! Nothing changes before the first RDMA call, and the program always reads back its own handlers.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use ferroce_host::shield;
use libc::{SA_RESETHAND, SA_SIGINFO, sighandler_t, siginfo_t};

use super::lookup::Next;
use super::stand_ins;

type Action = libc::sigaction;
type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

static WRAPPING: AtomicBool = AtomicBool::new(false);
static HANDLERS: [Wrapped; 65] = [const { Wrapped::new() }; _];

/// What the program asked for.
struct Wrapped {
    handler: AtomicUsize,
    has_details: AtomicBool,
    is_one_shot: AtomicBool,
}

impl Wrapped {
    const fn new() -> Self {
        Self {
            handler: AtomicUsize::new(0),
            has_details: AtomicBool::new(false),
            is_one_shot: AtomicBool::new(false),
        }
    }

    /// That of `signal`, unless it must not wait: a fault, or a profiler's sample.
    fn of(signal: c_int) -> Option<&'static Self> {
        use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP};
        let is_urgent = matches!(
            signal,
            SIGABRT | SIGBUS | SIGFPE | SIGILL | SIGPROF | SIGSEGV | SIGSYS | SIGTRAP
        );
        HANDLERS.get(signal as usize).filter(|_| WRAPPING.load(SeqCst) && !is_urgent)
    }
}

/// Puts the relay in front of the handlers that there are, and of all later ones.
pub fn wrap_handlers() {
    WRAPPING.store(true, SeqCst);
    (1..=libc::SIGRTMAX()).for_each(wrap);
}

/// Sets or reads an action in the kernel itself. A sanitizer that stands in for `sigaction` holds
/// signals back too, and must find the relay in front of its own handler, not behind it.
fn exchange(signal: c_int, new: Option<&Action>) -> Option<Action> {
    type Real = unsafe extern "C" fn(c_int, Option<&Action>, &mut Action) -> c_int;
    static REAL: Next = Next::new("__sigaction");
    // SAFETY: that is the function's signature, and zeros are a valid action.
    unsafe {
        let (mut old, errno) = (mem::zeroed(), *libc::__errno_location());
        let failed = mem::transmute::<*const (), Real>(REAL.get())(signal, new, &mut old) != 0;
        *libc::__errno_location() = errno;
        (!failed).then_some(old)
    }
}

fn wrap(signal: c_int) {
    let Some(wrapped) = Wrapped::of(signal) else { return };
    let Some(mut action) = exchange(signal, None) else { return };
    let handler = action.sa_sigaction;
    if handler > libc::SIG_IGN
        && handler != relay_address()
        && !ferroce_host::fork::is_unannounced_child()
    {
        wrapped.handler.store(handler, SeqCst);
        wrapped.has_details.store(action.sa_flags & SA_SIGINFO != 0, SeqCst);
        wrapped.is_one_shot.store(action.sa_flags & SA_RESETHAND != 0, SeqCst);
        (action.sa_sigaction, action.sa_flags) = (relay_address(), action.sa_flags | SA_SIGINFO);
        // Another thread may have set something else since we looked.
        if let Some(newer) =
            exchange(signal, Some(&action)).filter(|old| old.sa_sigaction != handler)
        {
            exchange(signal, Some(&newer));
        }
    }
}

fn relay_address() -> sighandler_t {
    relay as Handler as sighandler_t
}

unsafe extern "C-unwind" fn relay(signal: c_int, details: *mut siginfo_t, context: *mut c_void) {
    let Some(wrapped) = Wrapped::of(signal) else { return };
    // SAFETY: the kernel passes these with `SA_SIGINFO`. A handler of one argument ignores the rest.
    unsafe {
        if !shield::defer(&*details, &mut *context.cast()) {
            let handler = ptr::with_exposed_provenance(wrapped.handler.load(SeqCst));
            let handler = mem::transmute::<*const (), Handler>(handler);
            return super::allocator::during_handler(|| handler(signal, details, context));
        }
    }
    // The kernel has taken the handler away, though it is yet to run.
    if wrapped.is_one_shot.load(SeqCst)
        && let Some(action) = exchange(signal, None)
    {
        exchange(signal, Some(&Action { sa_sigaction: relay_address(), ..action }));
    }
}

/// The program's handler, where `found` is the relay.
fn unwrap(signal: c_int, found: sighandler_t) -> sighandler_t {
    Wrapped::of(signal)
        .filter(|_| found == relay_address())
        .map_or(found, |it| it.handler.load(SeqCst))
}

stand_ins! { real:
    plain [sigaction] (signal: c_int, new: *const Action, old: *mut Action) -> c_int {
        let answer = real(signal, new, old);
        if let Some(wrapped) = Wrapped::of(signal).filter(|_| answer == 0) {
            if let Some(old) = old.as_mut().filter(|old| old.sa_sigaction == relay_address()) {
                old.sa_sigaction = unwrap(signal, old.sa_sigaction);
                old.sa_flags &= if wrapped.has_details.load(SeqCst) { !0 } else { !SA_SIGINFO };
            }
            if !new.is_null() {
                wrap(signal);
            }
        }
        answer
    }

    plain [signal bsd_signal sysv_signal __sysv_signal sigset] (number: c_int, new: sighandler_t) -> sighandler_t {
        let old = unwrap(number, real(number, new));
        wrap(number);
        old
    }
}
