//! A thread that pulls half of each large loan, since one core cannot use up the memory's speed.
//!
//! If it has not begun by the time that the receiver has pulled its own half, the receiver takes
//! both. The thread starts with the first large loan.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ferroce_engine::BriefLock;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::pull::{Failure, Source};
use crate::descriptor::fork_generation;
use crate::shield::without_signals;

/// Below this, waking the porter costs what it saves.
const LEAST_SHARED: usize = 384 << 10;
/// It looks this long for the next loan before it sleeps.
const LINGER: Duration = Duration::from_micros(50);
/// A porter that keeps the receiver waiting this long has no core of its own, and is left out for a while.
const TOO_SLOW: Duration = Duration::from_millis(1);
const REST: Duration = Duration::from_millis(50);

/// A forked child has none of its parent's threads, and takes the next one while there is any.
static PORTERS: [Porter; 4] = [const { Porter::new() }; 4];

struct Porter {
    thread: OnceLock<Option<Thread>>,
    /// Held by the receiver that has the porter, with the end of its rest.
    hire: Mutex<Option<Instant>>,
    /// The porter holds this while it pulls.
    job: BriefLock<Job>,
    is_wanted: AtomicBool,
}

#[expect(clippy::large_enum_variant, reason = "there is one, and a pull must not allocate")]
enum Job {
    Offered {
        source: Source,
        range: Range<usize>,
        into: usize,
        /// The cores that the receiver may use, but for the one that it is on.
        cores: CpuSet,
    },
    Done(Result<(), Failure>),
}

/// As [`Source::pull`], on two cores where that pays.
///
/// # Safety
/// As there.
pub unsafe fn pull(
    source: &Source,
    range: Range<usize>,
    into: *mut u8,
    tail: &mut [u8],
) -> Result<(), Failure> {
    if range.len() >= LEAST_SHARED
        && let Some(porter) = PORTERS.get(fork_generation() as usize)
        && let Ok(mut rests_until) = porter.hire.try_lock()
        && rests_until.is_none_or(|end| end < Instant::now())
        && let Some(cores) = spare_cores()
        && let Some(thread) = porter.thread.get_or_init(|| porter.start())
    {
        let half = range.len() / 2;
        let (front, back) = (range.start..range.start + half, range.start + half..range.end);
        let (source, address) = (*source, into.expose_provenance());
        *porter.job.lock() = Job::Offered { source, range: front.clone(), into: address, cores };
        porter.is_wanted.store(true, Ordering::Release);
        thread.unpark();
        // SAFETY: the caller's promise, and this half is within the range.
        let own = unsafe { source.pull(back, into.wrapping_add(half), tail) };

        porter.is_wanted.store(false, Ordering::Relaxed);
        let waiting_since = Instant::now();
        let job = std::mem::replace(&mut *porter.job.lock(), Job::Done(Ok(())));
        *rests_until = (waiting_since.elapsed() > TOO_SLOW).then(|| Instant::now() + REST);
        return own.and_then(|()| match job {
            // SAFETY: as above.
            Job::Offered { .. } => unsafe { source.pull(front, into, &mut []) },
            Job::Done(outcome) => outcome,
        });
    }
    // SAFETY: the caller's promise.
    unsafe { source.pull(range, into, tail) }
}

fn spare_cores() -> Option<CpuSet> {
    let (mut cores, own) = (sched_getaffinity(None).ok()?, sched_getcpu());
    (own < CpuSet::MAX_CPU).then(|| cores.unset(own))?;
    (cores.count() > 0).then_some(cores)
}

impl Porter {
    const fn new() -> Self {
        Self {
            thread: OnceLock::new(),
            hire: Mutex::new(None),
            job: BriefLock::new(Job::Done(Ok(()))),
            is_wanted: AtomicBool::new(false),
        }
    }

    fn start(&'static self) -> Option<Thread> {
        let thread =
            std::thread::Builder::new().name("ferroce-porter".into()).stack_size(256 << 10);
        let started = without_signals(|| thread.spawn(move || self.run()));
        let started = started.inspect_err(|error| tracing::info!("loans take one core: {error}"));
        Some(started.ok()?.thread().clone())
    }

    fn run(&self) -> ! {
        let mut last_work = Instant::now();
        loop {
            if self.is_wanted.load(Ordering::Acquire) && self.work() {
                last_work = Instant::now();
            } else if last_work.elapsed() < LINGER {
                std::thread::yield_now();
            } else {
                std::thread::park();
            }
        }
    }

    /// Pulls its half, or moves to a spare core. Returns false if there was nothing to do.
    fn work(&self) -> bool {
        let mut job = self.job.lock();
        let Job::Offered { source, range, into, cores } = &*job else { return false };
        let (cores, core) = (*cores, sched_getcpu());
        if core >= CpuSet::MAX_CPU || !cores.is_set(core) {
            drop(job);
            return sched_setaffinity(None, &cores).is_ok();
        }
        self.is_wanted.store(false, Ordering::Relaxed);
        let into = std::ptr::with_exposed_provenance_mut(*into);
        // SAFETY: the receiver vouches for the range until it has had the lock again.
        *job = Job::Done(unsafe { source.pull(range.clone(), into, &mut []) });
        true
    }
}
