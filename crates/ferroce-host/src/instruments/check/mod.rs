//! The process under `ferroce check`, as the checker sees it.

pub mod journal;
mod stacks;
pub mod sweep;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ferroce_check::{Adapter, Finding, LockLimit, PROFILES, Settings, Site, Tally, Witness};
use ferroce_engine::{Engine, Platform};
use ferroce_types::{Instant, Result};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, Timespec};

use super::settings::{self, Parsed, read};
use crate::fork::PerProcess;
use crate::{Region, lock};

/// How many unmappings wait for the checkers' next calls.
const UNMAPPINGS: usize = 4096;

/// There once an engine of this process is checked.
static GIVEN_UP: PerProcess<GivenUp> = PerProcess::new();

/// The checks that this process runs under.
static INSTALLED: OnceLock<Checks> = OnceLock::new();

/// The latest ranges that the program gave up under its regions, and how many there have been.
#[derive(Default)]
struct GivenUp {
    count: AtomicU64,
    latest: Mutex<VecDeque<(Range<u64>, Site)>>,
}

/// What the environment asks of the checks.
#[derive(Clone, Copy, Debug)]
pub struct Checks {
    settings: Settings,
    locked_memory: Option<u64>,
}

impl Checks {
    /// Reads the variables.
    pub fn from_env() -> Result<Self> {
        let adapter = read(settings::ADAPTER, adapter)?.map_or(Adapter::COMMON, |(_, it)| it);
        let is_gentle = read(settings::GENTLE, settings::switch)? == Some(true);
        let seed = read(settings::SEED, settings::seed)?.unwrap_or_default();
        Ok(Self {
            settings: Settings { adapter, hostility: (!is_gentle).then_some(seed) },
            locked_memory: read(settings::LOCKED_MEMORY, size)?,
        })
    }

    pub(super) fn install(self, engine: &Engine<impl Platform<Memory = Region>>) {
        GIVEN_UP.get_or_init(GivenUp::default);
        INSTALLED.get_or_init(|| self);
        crate::memory::changes::observe(note_given_up);
        journal::open();
        engine.check_with(self.settings, Arc::new(self));
    }
}

/// Whether this process is checked.
pub fn is_on() -> bool {
    GIVEN_UP.get().is_some()
}

/// The bytes that the checks let this process register at once, if they limit them.
pub fn locked_memory_limit() -> Option<u64> {
    let limit = INSTALLED.get().filter(|it| it.settings.adapter.is_real)?.lock_limit();
    (!limit.exempt && limit.bytes < u64::MAX).then_some(limit.bytes)
}

/// Says that the calling thread takes the pages of `bytes` from under a region.
fn note_given_up(bytes: &Range<usize>) {
    if let Some(given_up) = GIVEN_UP.get() {
        let entry = (bytes.start as u64..bytes.end as u64, stacks::here());
        let mut latest = lock(&given_up.latest);
        latest.truncate(UNMAPPINGS);
        latest.push_front(entry);
        given_up.count.fetch_add(1, Ordering::Release);
    }
}

/// Reads the name of a profile, or of a file with the output of `ibv_devinfo -v`.
pub fn adapter(text: &str) -> Parsed<(String, Adapter)> {
    if let Some(profile) = Adapter::named(text) {
        return Ok((text.to_lowercase(), profile));
    }
    if !Path::new(text).exists() {
        let names = PROFILES.map(|(name, _)| name).join(", ");
        return Err(format!(
            "expected one of {names}, or a file with the output of ibv_devinfo -v"
        ));
    }
    let saved = std::fs::read(text).map_err(|error| error.to_string())?;
    Adapter::from_devinfo(&encoding_rs::UTF_8.decode(&saved).0)
        .map_err(|cause| format!("expected ibv_devinfo -v's output: {cause}"))
}

/// Reads a number of bytes with its unit, or `unlimited`.
pub fn size(text: &str) -> Parsed<u64> {
    let text = text.to_lowercase();
    let number = text.trim_end_matches('b').trim_end_matches('i');
    let bytes = [('k', 10), ('m', 20), ('g', 30)].into_iter().find_map(|(unit, shift)| {
        number.strip_suffix(unit)?.trim().parse::<u64>().ok()?.checked_mul(1 << shift)
    });
    let bytes = bytes.or((text == "unlimited").then_some(u64::MAX));
    Ok(bytes.ok_or("expected a size such as 64K, 8M or 2G, or unlimited")?)
}

impl Witness<Region> for Checks {
    fn site(&self) -> Site {
        stacks::here()
    }

    fn thread(&self) -> usize {
        // SAFETY: the call has no preconditions.
        unsafe { libc::pthread_self() as usize }
    }

    fn now(&self) -> Instant {
        crate::alarm::now()
    }

    fn pause(&self, time: Duration) {
        // Unlike the C library's, this is no cancellation point.
        let _ = rustix::thread::nanosleep(&Timespec::try_from(time).unwrap_or_default());
    }

    fn record(&self, finding: &Finding<Site>) -> Tally {
        journal::record(finding)
    }

    fn address_of(&self, memory: &Region) -> u64 {
        memory.as_ptr().addr() as u64
    }

    fn lock_limit(&self) -> LockLimit {
        if let Some(bytes) = self.locked_memory {
            return LockLimit { bytes, exempt: false };
        }
        let sets = rustix::thread::capabilities(None);
        LockLimit {
            bytes: getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX),
            exempt: sets.is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK)),
        }
    }

    fn next_unmapping(&self, seen: &mut u64) -> Option<(Range<u64>, Site)> {
        let given_up = GIVEN_UP.get().filter(|it| it.count.load(Ordering::Acquire) > *seen)?;
        let latest = lock(&given_up.latest);
        let count = given_up.count.load(Ordering::Acquire);
        let unseen = (count - *seen).min(latest.len() as u64);
        *seen = count - unseen + 1;
        latest.get(unseen as usize - 1).cloned()
    }
}
