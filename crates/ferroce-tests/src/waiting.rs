//! Waiting for conditions and for turns.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Keeps other busy-polling tests of this binary waiting until the guard is dropped: two pairs of
/// spinning processes on two cores would make one round trip a time slice.
///
/// [`Linux::shared`](crate::Linux::shared) takes the same turn, so a test calls only one of them.
pub fn reserve_cores() -> MutexGuard<'static, ()> {
    static CORES: Mutex<()> = Mutex::new(());
    CORES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `condition` holds, and panics with `what` if a minute passes first.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    assert!(holds_by(deadline, condition), "timed out waiting until {what}");
}

pub(crate) fn holds_by(deadline: Instant, mut condition: impl FnMut() -> bool) -> bool {
    let mut pause = Duration::from_millis(1);
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(20));
    }
    true
}
