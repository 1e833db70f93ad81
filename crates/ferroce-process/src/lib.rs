//! Memory, descriptors, forks and signals, in a process that is not ours.
//!
//! Internal to ferroce, with no stable interface.

pub mod background;
pub mod descriptor;
pub mod fork;
pub mod memory;
pub mod numbers;
pub mod shield;
pub mod system_call;

/// Being installed before the program's handlers, ours run closest to the fork on both sides of it.
#[used]
// SAFETY: the section holds pointers to functions that may ignore their arguments.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn install() {
        fork::announce();
        // SAFETY: the handlers use only atomics and system calls.
        unsafe {
            libc::pthread_atfork(
                Some(descriptor::before_fork),
                Some(descriptor::after_fork_in_parent),
                Some(in_child),
            );
        }
    }
    extern "C" fn in_child() {
        fork::enter_child();
        descriptor::after_fork_in_child();
    }
    install
};
