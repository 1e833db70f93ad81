//! Keeps the handles that a checked program destroyed last, so that using one is a finding and not
//! a crash.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use ferroce_host::fork::PerProcess;
use ferroce_host::instruments::check;

const MOST: usize = 256;
/// The others count on being dropped, to close a descriptor or to let their parents go.
const KINDS: [&str; 5] = ["qp", "cq", "srq", "mr", "ah"];

/// A handle's address, and what frees it.
type Handle = (usize, unsafe fn(usize));

static KEPT: PerProcess<Mutex<VecDeque<Handle>>> = PerProcess::new();

/// Has `free` called with `address` once, now or later.
///
/// # Safety
/// That call must be sound, unless the handle is already here.
pub unsafe fn retire(kind: &str, address: usize, free: unsafe fn(usize)) {
    let mut due = Some((address, free));
    if check::is_on() && KINDS.contains(&kind) {
        let kept = KEPT.get_or_init(Mutex::default);
        let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
        if kept.iter().all(|(known, _)| *known != address) {
            kept.push_back((address, free));
        }
        due = (kept.len() > MOST).then(|| kept.pop_front()).flatten();
    }
    if let Some((address, free)) = due {
        // SAFETY: the caller's promise.
        unsafe { free(address) };
    }
}

/// Frees all, and so what they hold.
pub fn empty() {
    let take =
        |kept: &Mutex<_>| std::mem::take(&mut *kept.lock().unwrap_or_else(PoisonError::into_inner));
    let kept: VecDeque<Handle> = KEPT.get().map(take).unwrap_or_default();
    // SAFETY: the promise of whoever retired each.
    kept.into_iter().for_each(|(address, free)| unsafe { free(address) });
}
