//! Keeps the bytes of one call together when threads share a direction of a socket.
//!
//! A call holds a lock while it moves bytes. One that must sleep halfway keeps its turn instead.
//! A sleep may be cancelled and so can own nothing: the thread has the turn, until it ends at the latest.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;

use ferroce_socket::raw::{Waiters, Watch, lock};

const NOBODY: usize = 0;

#[derive(Default)]
pub struct Turn {
    moving: Mutex<()>,
    /// The thread whose call is half done.
    keeper: AtomicUsize,
    /// Grows whenever a call may have left work undone, so that `EPOLLET` owes it an edge.
    edges: AtomicU64,
    waiters: Waiters,
}

struct Kept(Arc<Turn>);

thread_local! {
    static KEPT: Cell<Option<Kept>> = const { Cell::new(None) };
}

impl Turn {
    #[inline]
    pub fn enter(&self, watch: &mut Watch<'_>) -> Poll<MutexGuard<'_, ()>> {
        let moving = lock(&self.moving);
        let is_free = || [NOBODY, this_thread()].contains(&self.keeper.load(SeqCst));
        if !is_free() {
            watch.join(&self.waiters);
            if !is_free() {
                return Poll::Pending;
            }
        }
        Poll::Ready(moving)
    }

    /// Keeps other threads out until [`Self::give_up`]. The caller has entered.
    pub fn keep(self: &Arc<Self>) {
        if self.keeper.swap(this_thread(), SeqCst) == NOBODY {
            let kept = Kept(self.clone());
            let _ = KEPT.try_with(|place| place.set(Some(kept)));
        }
    }

    /// Ends the turn that this thread has kept.
    pub fn give_up() {
        let _ = KEPT.try_with(Cell::take);
    }

    pub fn owe_edge(&self) {
        self.edges.fetch_add(1, SeqCst);
        self.waiters.wake_all();
    }

    /// How often an edge has been owed. `watch` ends at the next time.
    pub fn edges(&self, watch: &mut Watch<'_>) -> u64 {
        watch.join(&self.waiters);
        self.edges.load(SeqCst)
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.0.keeper.store(NOBODY, SeqCst);
        self.0.owe_edge();
    }
}

fn this_thread() -> usize {
    // SAFETY: it has no requirements.
    unsafe { libc::pthread_self() as usize }
}
