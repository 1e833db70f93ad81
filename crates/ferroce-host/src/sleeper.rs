//! What the thread of a program's event loop does for the engine before it sleeps.

use std::cell::Cell;
use std::os::fd::BorrowedFd;

use ferroce_engine::Platform;

use crate::Host;

thread_local! {
    /// Where the thread last armed a completion queue.
    static ARMED_ON: Cell<Option<&'static Host>> = const { Cell::new(None) };
}

/// A thread that waits for completions while they come often.
#[derive(Clone, Copy)]
pub struct Sleeper(&'static Host);

impl Sleeper {
    pub(crate) fn enrol(host: &'static Host) {
        ARMED_ON.set(Some(host));
    }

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
