//! Takes the log to the program's subscriber, on a thread that holds none of our locks.
//!
//! So a subscriber may call ferroce, and may take locks that the program holds while it does.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use tracing::Record;

use crate::sync::{PerProcess, lock, spawn};

const MOST_WAITING: usize = 16_384;
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(1);

static QUEUE: PerProcess<Queue> = PerProcess::new();

thread_local!(static IS_EMITTER: Cell<bool> = const { Cell::new(false) });

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Record>,
    /// With the one that is being emitted.
    unfinished: usize,
    lost: u64,
    has_thread: bool,
}

/// Called before a back end is first used.
pub fn start() {
    ferroce_host::init_logging();
    tracing::divert(enqueue);
    ferroce_host::before_goodbye(ferroce_host::Layer::Messages, || {
        // A subscriber may need a connection, and closing one may log a loss.
        drain();
        crate::endpoint::close_all();
        drain();
    });
}

fn enqueue(record: Record) {
    if ferroce_host::is_own_log(record.dispatch()) {
        return record.emit();
    }
    // What the subscriber's own calls log would feed it for ever.
    if IS_EMITTER.get() {
        return;
    }
    let queue = QUEUE.get_or_init(Default::default);
    let mut state = lock(&queue.state);
    if state.waiting.len() == MOST_WAITING {
        state.lost += 1;
        return;
    }
    state.waiting.push_back(record);
    state.unfinished += 1;
    if !state.has_thread {
        state.has_thread = spawn("ferroce-log", || emit(queue)).is_ok();
    }
    queue.changed.notify_all();
}

fn emit(queue: &Queue) {
    IS_EMITTER.set(true);
    loop {
        let state = queue.changed.wait_while(lock(&queue.state), |it| it.waiting.is_empty());
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let (record, lost) = (state.waiting.pop_front(), std::mem::take(&mut state.lost));
        drop(state);
        let Some(record) = record else { continue };
        // A subscriber that panics has been reported by the panic hook, and gets the next event.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            if lost > 0 {
                tracing::dispatcher::with_default(record.dispatch(), || {
                    tracing::event!(tracing::Level::WARN, "the log lags: {lost} events are lost");
                });
            }
            record.emit();
        }));
        lock(&queue.state).unfinished -= 1;
        queue.changed.notify_all();
    }
}

/// Lets the subscriber have the process's last events.
fn drain() {
    let queue = QUEUE.get_or_init(Default::default);
    let is_busy = |state: &mut State| state.has_thread && state.unfinished > 0;
    drop(queue.changed.wait_timeout_while(lock(&queue.state), PATIENCE_AT_EXIT, is_busy));
}
