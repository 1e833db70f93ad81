//! A thread that pulls part of each large loan, since one core cannot use up the memory's speed.
//!
//! The receiver takes chunks from the front and the porter from the back, so the receiver never
//! waits for more than one chunk. The thread starts with the first large loan.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ferroce_engine::BriefLock;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::pull::{Failure, Source};
use crate::descriptor::fork_generation;
use crate::lock;
use crate::progress::without_signals;

const CHUNK: usize = 128 << 10;
/// Below this, waking the porter costs what it saves.
const LEAST_SHARED: usize = 3 * CHUNK;
/// It looks this long for the next loan before it sleeps.
const LINGER: Duration = Duration::from_micros(50);
/// A porter that takes this long over a chunk has no core of its own, and is left out for a while.
const TOO_SLOW: Duration = Duration::from_millis(1);
const REST: Duration = Duration::from_millis(50);

/// A forked child has none of its parent's threads, and takes the next one while there is any.
static PORTERS: [Porter; 4] = [const { Porter::new() }; 4];

struct Porter {
    thread: OnceLock<Option<Thread>>,
    /// Held by the receiver that has the porter, with the end of its rest.
    hire: Mutex<Option<Instant>>,
    job: Mutex<Option<Job>>,
    has_chunks: AtomicBool,
    /// Held while the porter pulls a chunk.
    pulling: BriefLock<()>,
}

struct Job {
    source: Source,
    /// What nobody has taken yet, and the address that its first byte goes to.
    left: Range<usize>,
    into: usize,
    /// The cores that the receiver may use, but for the one that it is on.
    cores: CpuSet,
    outcome: Result<(), Failure>,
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
        let into = into.expose_provenance();
        *lock(&porter.job) =
            Some(Job { source: *source, left: range.clone(), into, cores, outcome: Ok(()) });
        porter.has_chunks.store(true, Ordering::Release);
        thread.unpark();
        // SAFETY: the caller's promise holds until this returns, which is after `finish`.
        let mut outcome = unsafe { source.pull(range.end..range.end, std::ptr::null_mut(), tail) };
        while let Some((chunk, into)) = porter.take_first() {
            // SAFETY: as above, and the chunk is within the range.
            outcome = outcome.and_then(|()| unsafe { source.pull(chunk, into, &mut []) });
        }
        let waiting_since = Instant::now();
        outcome = outcome.and(porter.finish());
        *rests_until = (waiting_since.elapsed() > TOO_SLOW).then(|| Instant::now() + REST);
        return outcome;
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
            job: Mutex::new(None),
            has_chunks: AtomicBool::new(false),
            pulling: BriefLock::new(()),
        }
    }

    fn start(&'static self) -> Option<Thread> {
        let thread =
            std::thread::Builder::new().name("ferroce-porter".into()).stack_size(256 << 10);
        let started = without_signals(|| thread.spawn(move || self.run()));
        let started = started.inspect_err(|error| tracing::info!("loans take one core: {error}"));
        Some(started.ok()?.thread().clone())
    }

    fn take_first(&self) -> Option<(Range<usize>, *mut u8)> {
        let mut job = lock(&self.job);
        let job = job.as_mut().filter(|job| !job.left.is_empty())?;
        let (start, into, length) = (job.left.start, job.into, job.left.len().min(CHUNK));
        (job.left.start, job.into) = (start + length, into + length);
        Some((start..start + length, std::ptr::with_exposed_provenance_mut(into)))
    }

    /// Waits for the porter's last chunk, and returns how its chunks fared.
    fn finish(&self) -> Result<(), Failure> {
        self.has_chunks.store(false, Ordering::Relaxed);
        drop(self.pulling.lock());
        lock(&self.job).take().map_or(Ok(()), |job| job.outcome)
    }

    fn run(&self) -> ! {
        let mut last_work = Instant::now();
        loop {
            if self.has_chunks.load(Ordering::Acquire) && self.pull_last() {
                last_work = Instant::now();
            } else if last_work.elapsed() < LINGER {
                std::thread::yield_now();
            } else {
                std::thread::park();
            }
        }
    }

    /// Pulls a chunk, or moves to a spare core. Returns false if there was nothing to do.
    fn pull_last(&self) -> bool {
        let mut guard = lock(&self.job);
        let Some(job) = guard.as_mut().filter(|job| !job.left.is_empty()) else { return false };
        let core = sched_getcpu();
        if core >= CpuSet::MAX_CPU || !job.cores.is_set(core) {
            let cores = job.cores;
            drop(guard);
            return sched_setaffinity(None, &cores).is_ok();
        }
        let (source, end) = (job.source, job.left.end);
        job.left.end -= job.left.len().min(CHUNK);
        let (start, into) = (job.left.end, job.into + job.left.len());
        let _pulling = self.pulling.lock();
        drop(guard);
        // SAFETY: the chunk is within the receiver's range, and that waits for `pulling`.
        let outcome = unsafe {
            source.pull(start..end, std::ptr::with_exposed_provenance_mut(into), &mut [])
        };
        if let (Err(_), Some(job)) = (outcome, &mut *lock(&self.job)) {
            job.outcome = outcome;
        }
        true
    }
}
