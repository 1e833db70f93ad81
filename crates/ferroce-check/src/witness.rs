//! What the checker needs from the process that it watches.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use ferroce_types::Instant;

use crate::Finding;

/// The calls that led to a call of the program's.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Stack {
    /// A hash of the frames.
    pub id: u64,
    /// Return addresses, innermost first.
    pub frames: Box<[usize]>,
}

/// Where the program made a call.
pub type Site = &'static Stack;

/// How often a finding stands. It can be read after the process has ended, however that was.
pub type Tally = &'static AtomicU64;

/// How much memory the process may pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LockLimit {
    /// `RLIMIT_MEMLOCK`.
    pub bytes: u64,
    /// Whether it has `CAP_IPC_LOCK`, which lifts the limit.
    pub exempt: bool,
}

/// The process. `M` is its registered memory.
pub trait Witness<M>: Send + Sync {
    /// Where the calling thread stands. It is asked at every post, so it must be quick.
    fn site(&self) -> Site;
    /// A number that no other living thread has.
    fn thread(&self) -> usize;
    /// The monotonic time.
    fn now(&self) -> Instant;
    /// Puts the calling thread to sleep.
    fn pause(&self, time: Duration);
    /// Makes a new finding known, and gives the place for its count.
    fn record(&self, finding: &Finding<Site>) -> Tally;
    /// Where `memory` starts in the address space.
    fn address_of(&self, memory: &M) -> u64;
    /// How much memory may be pinned now.
    fn lock_limit(&self) -> LockLimit;
    /// The next range that the program gave up under a region. `seen` counts those so far.
    fn next_unmapping(&self, seen: &mut u64) -> Option<(Range<u64>, Site)>;
}
