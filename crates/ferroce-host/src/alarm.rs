//! The clock, and the engine's next deadline.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ferroce_types::{Error, Instant, Result};
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec,
};

use crate::descriptor::Descriptor;
use crate::lock;

const NEVER: u64 = u64::MAX;

#[inline]
pub fn now() -> Instant {
    let time = rustix::time::clock_gettime(ClockId::Monotonic);
    Instant(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// A deadline that polling threads watch, with a timer behind it for when nobody polls.
pub struct Alarm {
    deadline: AtomicU64,
    timer: Descriptor,
    state: Mutex<State>,
}

struct State {
    /// While the progress thread ticks, the timer is not needed.
    ticking: bool,
    timer_set_for: u64,
}

impl Alarm {
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer =
            Descriptor::open(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags));
        let timer = timer.map_err(|error| Error::system("making a timer", error))?;
        let state = Mutex::new(State { ticking: false, timer_set_for: NEVER });
        Ok(Self { deadline: NEVER.into(), timer, state })
    }

    /// Brings the deadline forward to `deadline`.
    pub fn set(&self, deadline: Instant) {
        if deadline.0 < self.deadline.fetch_min(deadline.0, Ordering::AcqRel) {
            self.wind(&mut lock(&self.state));
        }
    }

    /// Whether the deadline has passed. Only one caller hears so, and must handle the timers.
    #[inline]
    pub fn take_due(&self) -> bool {
        let deadline = self.deadline.load(Ordering::Acquire);
        deadline != NEVER
            && deadline <= now().0
            && self.deadline.swap(NEVER, Ordering::AcqRel) != NEVER
    }

    /// Says how the progress thread is about to wait, and whether the timer has gone off.
    pub fn prepare_to_wait(&self, ticking: bool, went_off: bool) {
        let mut state = lock(&self.state);
        state.ticking = ticking;
        if went_off {
            state.timer_set_for = NEVER;
        }
        self.wind(&mut state);
    }

    fn wind(&self, state: &mut State) {
        let deadline = self.deadline.load(Ordering::Acquire).max(1);
        if !state.ticking && deadline < state.timer_set_for {
            state.timer_set_for = deadline;
            let (tv_sec, tv_nsec) =
                ((deadline / 1_000_000_000) as _, (deadline % 1_000_000_000) as _);
            let once = Itimerspec {
                it_interval: Timespec::default(),
                it_value: Timespec { tv_sec, tv_nsec },
            };
            if let Err(error) =
                rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once)
            {
                tracing::error!("the timer cannot be set: {error}");
            }
        }
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
