//! The end of the process, at which Linux would disconnect its peers.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::thread::{Timespec, gettid, nanosleep};

use crate::registry;

/// The thread that is saying goodbye, or 0.
static LEAVER: AtomicI32 = AtomicI32::new(0);

/// What the layers above have to do at exit, while their connections still stand.
static BEFORE_GOODBYE: [OnceLock<fn()>; 2] = [const { OnceLock::new() }; _];

/// A layer that holds data for the program.
#[derive(Clone, Copy, Debug)]
pub enum Layer {
    /// Streams.
    Sockets,
    /// Connections of the Rust API.
    Messages,
}

/// Has `finish` run at exit: after the program's own handlers, and before connections are ended.
/// It must bound its waits. A forked child runs it too.
pub fn before_goodbye(layer: Layer, finish: fn()) {
    let _ = BEFORE_GOODBYE[layer as usize].set(finish);
}

/// Stops any thread but the one that ends the process, once the goodbye has begun. On Linux it
/// would be dead by then, so it must not see its connections end.
#[inline(always)]
pub fn hold_back() {
    #[cold]
    #[inline(never)]
    fn wait() {
        if LEAVER.load(Ordering::Relaxed) != gettid().as_raw_pid() {
            // Not for ever: it may hold a stream that `exit` has yet to flush.
            let mut left = Timespec { tv_sec: 3, tv_nsec: 0 };
            while let rustix::thread::NanosleepRelativeResult::Interrupted(rest) = nanosleep(&left)
            {
                left = rest;
            }
        }
    }
    if LEAVER.load(Ordering::Relaxed) != 0 {
        wait();
    }
}

unsafe extern "C" {
    fn __cxa_atexit(
        run: extern "C" fn(*mut c_void),
        argument: *mut c_void,
        owner: *mut c_void,
    ) -> c_int;
}

/// A handler that is installed during `exit` runs after all others, and after every library's
/// destructors. They may all still use their connections.
#[used]
// SAFETY: the section holds pointers to functions that take no arguments.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn install() {
        let has_work =
            registry::any_started() || BEFORE_GOODBYE.iter().any(|it| it.get().is_some());
        // SAFETY: code that has started a thread is never unloaded.
        if has_work && unsafe { __cxa_atexit(say_goodbye, ptr::null_mut(), ptr::null_mut()) } != 0 {
            say_goodbye(ptr::null_mut());
        }
    }
    extern "C" fn say_goodbye(_: *mut c_void) {
        BEFORE_GOODBYE.iter().filter_map(OnceLock::get).for_each(|finish| finish());
        LEAVER.store(gettid().as_raw_pid(), Ordering::SeqCst);
        registry::started().for_each(|engine| crate::thread::say_goodbye(engine.platform()));
    }
    install
};
