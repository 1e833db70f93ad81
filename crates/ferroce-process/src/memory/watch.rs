//! Which regions lie where in the program's mappings.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use rustc_hash::FxHashMap;

use super::layout::Way;
use super::{Region, Span, common};
use crate::fork::{Birth, PerProcess};

pub type Registered = Arc<Watched>;

/// A region that the device may be using.
pub struct Watched {
    memory: Arc<Region>,
    await_accesses: Box<dyn Fn() + Send + Sync>,
}

impl Watched {
    pub fn memory(&self) -> &Region {
        &self.memory
    }

    pub fn await_accesses(&self) {
        (self.await_accesses)();
    }
}

static TABLE: PerProcess<RwLock<Table>> = PerProcess::new();

/// How many spans lie in each granule of addresses, with far granules counted together. It answers
/// most questions without the lock, and takes memory only where it is written.
static COUNTS: [AtomicU32; 1 << 18] = [const { AtomicU32::new(0) }; _];
const GRANULE: usize = 1 << 16;

/// While it lasts, [`changes`](super::changes) look after a region's pages.
pub struct Watch {
    identity: usize,
    birth: Birth,
}

impl Watch {
    /// Watches `memory`. `await_accesses` returns once the accesses that are under way have ended,
    /// and what was lent has been taken back.
    pub fn new(memory: Arc<Region>, await_accesses: impl Fn() + Send + Sync + 'static) -> Self {
        let spans: Vec<_> = memory.layout().within(&(0..usize::MAX), Way::is_programs).collect();
        let region = Arc::new(Watched { memory, await_accesses: Box::new(await_accesses) });
        let (identity, mut table) = (identity(&region), write());
        table.regions.insert(identity, (region, Vec::new()));
        spans.into_iter().for_each(|span| table.add(identity, span));
        Self { identity, birth: Birth::now() }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            // Dropping a region may unmap pages, which is not done under the lock.
            let _region = write().remove(self.identity);
        }
    }
}

#[derive(Default)]
struct Table {
    /// Each region, and everywhere that its pages have been.
    regions: FxHashMap<usize, (Registered, Vec<Span>)>,
    /// Spans by the logarithm of their length, which bounds how far back a search must look. The
    /// key is the start, the end and the region.
    classes: BTreeMap<u32, BTreeSet<(usize, usize, usize)>>,
}

impl Table {
    fn add(&mut self, identity: usize, span: Span) {
        if let Some((_, spans)) = self.regions.get_mut(&identity)
            && let Some(class) = span.len().checked_ilog2()
            && self.classes.entry(class).or_default().insert((span.start, span.end, identity))
        {
            counts(&span).for_each(|count| _ = count.fetch_add(1, Relaxed));
            spans.push(span);
        }
    }

    fn remove(&mut self, identity: usize) -> Option<Registered> {
        let (region, spans) = self.regions.remove(&identity)?;
        for span in spans {
            self.classes
                .entry(span.len().ilog2())
                .or_default()
                .remove(&(span.start, span.end, identity));
            counts(&span).for_each(|count| _ = count.fetch_sub(1, Relaxed));
        }
        Some(region)
    }

    fn search(&self, span: &Span) -> impl Iterator<Item = &Registered> {
        let near = self.classes.iter().flat_map(|(class, spans)| {
            spans.range((span.start.saturating_sub(2 << class), 0, 0)..(span.end, 0, 0))
        });
        let found = near.filter(|(start, end, _)| common(&(*start..*end), span).is_some());
        found.map(|(.., identity)| &self.regions[identity].0)
    }
}

fn identity(region: &Registered) -> usize {
    Arc::as_ptr(region).addr()
}

fn write() -> RwLockWriteGuard<'static, Table> {
    TABLE.get_or_init(RwLock::default).write().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
fn counts(span: &Span) -> impl Iterator<Item = &'static AtomicU32> {
    let granules = span.start / GRANULE..span.end.div_ceil(GRANULE);
    granules.take(COUNTS.len()).map(|granule| &COUNTS[granule % COUNTS.len()])
}

/// False if no region has bytes in `span`. It neither locks nor allocates.
#[inline]
pub fn may_be_registered(span: &Span) -> bool {
    const LONGEST_LOOK: usize = 64 * GRANULE;
    TABLE.get().is_some()
        && !span.is_empty()
        && (span.len() > LONGEST_LOOK || counts(span).any(|count| count.load(Relaxed) != 0))
}

/// The regions that have bytes in `spans` whose way is `wanted`, always in the same order.
pub fn find(spans: &[Span], wanted: fn(&Way) -> bool) -> Vec<Registered> {
    let Some(table) = TABLE.get() else { return Vec::new() };
    let table = table.read().unwrap_or_else(PoisonError::into_inner);
    let searched = spans.iter().filter(|span| !span.is_empty());
    let mut found: Vec<_> = searched.flat_map(|span| table.search(span)).cloned().collect();
    drop(table);
    found.sort_unstable_by_key(identity);
    found.dedup_by_key(|region| identity(region));
    found.retain(|region| {
        let layout = region.memory().layout();
        spans.iter().any(|span| layout.within(span, wanted).next().is_some())
    });
    found
}

/// Notes that pages of `region` have moved to `span`.
pub fn follow(region: &Registered, span: Span) {
    write().add(identity(region), span);
}
