//! What the thread of a program's event loop does for the engine before it sleeps.

use std::os::fd::BorrowedFd;

use ferroce_engine::Platform;

use crate::host::{ARMED_ON, Host};

/// A thread that waits for completions while they come often.
#[derive(Clone, Copy)]
pub struct Sleeper(&'static Host);

impl Sleeper {
    /// The calling thread, if it is one now.
    #[inline]
    pub fn current() -> Option<Self> {
        ARMED_ON.get().filter(|host| !host.is_inherited() && ferroce_link::is_busy(*host)).map(Self)
    }

    /// Sends what has gathered, and delivers what has come from other hosts. Returns the descriptor
    /// that it must wait for beside its own, which may have `woken` it.
    pub fn work(self, woken: bool) -> Option<BorrowedFd<'static>> {
        let wire = self.0.wire.get()?;
        wire.flush();
        ferroce_link::mind_wire(self.0.engine(), woken).then(|| wire.descriptor())
    }
}
