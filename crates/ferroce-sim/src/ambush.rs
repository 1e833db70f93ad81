//! A second thread that strikes in the middle of a pull.
//!
//! The two threads never run at once, so a seed still replays exactly. Each hands over to the other
//! where it would wait for it, and the first also at each step of a pull.

use std::cell::{Cell, RefCell};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use ferroce_transport::ON_PAUSE;

type Work = Box<dyn FnOnce() + Send>;

thread_local! {
    /// The work that lies in wait, and for how many steps.
    static PLANNED: Cell<Option<(usize, Work)>> = const { Cell::new(None) };
    /// How to let the other thread run, and hear that it has stopped.
    static BATON: RefCell<Option<(Sender<()>, Receiver<()>)>> = const { RefCell::new(None) };
    static SECOND: Cell<Option<JoinHandle<()>>> = const { Cell::new(None) };
}

/// Runs `first`, and starts `second` at the step of a pull that has this number. If that never
/// comes, `second` runs afterwards. Returns whether it struck in a pull.
pub fn ambush(step: usize, second: impl FnOnce() + Send + 'static, first: impl FnOnce()) -> bool {
    PLANNED.set(Some((step, Box::new(second))));
    first();
    if let Some((_, second)) = PLANNED.take() {
        second();
        return false;
    }
    while BATON.with_borrow(Option::is_some) {
        hand_over();
    }
    if let Some(Err(panic)) = SECOND.take().map(JoinHandle::join) {
        std::panic::resume_unwind(panic);
    }
    true
}

/// Marks a point at which another thread may run.
pub(crate) fn step() {
    match PLANNED.take() {
        Some((0, work)) => {
            let ((go, on), (stop, stopped)) = (channel(), channel());
            SECOND.set(Some(std::thread::spawn(move || {
                let _ = on.recv();
                hold(stop, on);
                work();
            })));
            hold(go, stopped);
        }
        planned => PLANNED.set(planned.map(|(steps, work)| (steps - 1, work))),
    }
    hand_over();
}

fn hold(give: Sender<()>, take: Receiver<()>) {
    BATON.set(Some((give, take)));
    ON_PAUSE.set(Some(hand_over));
}

/// Lets the other thread run, if there is one, until it hands back or ends.
fn hand_over() {
    let has_ended = |(give, take): &mut (Sender<()>, Receiver<()>)| {
        give.send(()).is_err() || take.recv().is_err()
    };
    if BATON.with_borrow_mut(|baton| baton.take_if(has_ended).is_some()) {
        ON_PAUSE.set(None);
    }
}
