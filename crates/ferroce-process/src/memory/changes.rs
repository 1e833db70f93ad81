//! What the program does to its mappings, done so that every region keeps its pages.
//!
//! Each function runs the program's `call` exactly once. Meanwhile the device waits with any access
//! to the regions concerned. The calling thread must hold no lock of the engine.

use std::sync::{Arc, OnceLock, RwLockWriteGuard};

use super::kept::Kept;
use super::layout::{Extent, Layout, Way};
pub use super::watch::may_be_registered;
use super::watch::{self, Registered};
use super::{Span, pages};

static OBSERVER: OnceLock<fn(&Span)> = OnceLock::new();

/// Has `observer` told of registered pages that leave the program's addresses. It runs in the
/// program's thread, while their regions are frozen.
pub fn observe(observer: fn(&Span)) {
    let _ = OBSERVER.set(observer);
}

fn note_given_up(pages: &Span) {
    OBSERVER.get().inspect(|observer| observer(pages));
}

/// `call` unmaps `bytes`, maps over them or empties them, and says whether it did.
///
/// # Safety
/// The program must have asked for that.
pub unsafe fn replace(bytes: &Span, call: impl FnOnce() -> bool) {
    // SAFETY: the caller's promise.
    unsafe { remap(&(0..0), std::slice::from_ref(bytes), || call().then_some(0)) };
}

/// `call` does to `replaced` as for [`replace`], and moves `moved` to the address that it returns.
/// With 0, those pages are lost.
///
/// # Safety
/// The program must have asked for that.
pub unsafe fn remap(moved: &Span, replaced: &[Span], call: impl FnOnce() -> Option<usize>) {
    let spans: Vec<_> = [moved].into_iter().chain(replaced).map(pages::around).collect();
    freeze(&spans, Way::is_programs, |frozen| {
        let runs: Vec<_> =
            spans[1..].iter().flat_map(|span| frozen.runs(span, Way::is_programs)).collect();
        // SAFETY: the caller's promise.
        let kept: Vec<_> = runs.iter().flat_map(|run| unsafe { Kept::take(run) }).collect();
        runs.iter().for_each(note_given_up);
        let Some(destination) = call() else { return kept.into_iter().for_each(Kept::put_back) };
        frozen.displace(&runs, kept);
        frozen.follow(&spans[0], destination);
    });
}

/// `call` frees the pages of a file, which no second view would keep, and says whether it did.
pub fn punch(bytes: &Span, call: impl FnOnce() -> bool) {
    let span = pages::around(bytes);
    freeze(std::slice::from_ref(&span), Way::is_programs, |frozen| {
        let runs = frozen.runs(&span, Way::is_programs);
        let copies = runs.iter().filter_map(Kept::copy).collect();
        if call() {
            runs.iter().for_each(note_given_up);
            frozen.displace(&runs, copies);
        }
    });
}

/// `call` gives `bytes` these rights, and says whether it did.
pub fn protect(bytes: &Span, readable: bool, writable: bool, call: impl FnOnce() -> bool) {
    let span = pages::around(bytes);
    let is_forced: fn(&Way) -> bool = |way| matches!(way, Way::Forced);
    freeze(
        std::slice::from_ref(&span),
        if writable { is_forced } else { Way::is_programs },
        |frozen| {
            let suffices = |region: &Registered| writable || readable && !region.memory().writable;
            if !frozen.regions.iter().all(suffices) {
                // Nothing can be forced on shared pages, but a second view has rights of its own.
                let shared = pages::mappings(&span).into_iter().flatten().filter(|it| it.shared);
                let runs: Vec<_> =
                    shared.flat_map(|it| frozen.runs(&it.span, Way::is_programs)).collect();
                // SAFETY: the pages are shared.
                let views = runs.iter().flat_map(|run| unsafe { Kept::take(run) }).collect();
                frozen.displace(&[], views);
            }
            // A call that fails may still have changed part of the range.
            let succeeded = call();
            for (region, layout) in frozen.regions.iter().zip(&mut frozen.layouts) {
                if !suffices(region) {
                    layout.change(&span, Way::is_programs, |extent| extent.way = Way::Forced);
                } else if succeeded {
                    layout.change(&span, is_forced, |extent| extent.way = Way::Direct);
                }
            }
        },
    );
}

/// The program is freeing `bytes` to an allocator that may give their pages up unseen.
pub fn free(bytes: &Span) {
    let is_direct: fn(&Way) -> bool = |way| matches!(way, Way::Direct);
    freeze(std::slice::from_ref(bytes), is_direct, |frozen| {
        frozen.change(&pages::around(bytes), is_direct, |extent| extent.way = Way::Guarded);
    });
}

/// `call` may give up pages in `bytes` that were [freed](free). Returns whether there were such
/// pages, and it gave up none.
pub fn trim(bytes: &Span, call: impl FnOnce()) -> bool {
    let is_freed: fn(&Way) -> bool = |way| matches!(way, Way::Guarded);
    freeze(std::slice::from_ref(bytes), is_freed, |frozen| {
        let runs = frozen.runs(bytes, is_freed);
        let copies: Vec<_> = runs.iter().map(|run| Kept::copy(run).map(Arc::new)).collect();
        call();
        let mut in_vain = !runs.is_empty();
        for (run, copy) in runs.iter().zip(copies) {
            // Copying has just brought them all in.
            for gone in copy.iter().flat_map(|_| pages::absent(run)) {
                in_vain = false;
                note_given_up(&gone);
                copy.iter().for_each(|copy| frozen.point_to(&gone, copy));
            }
        }
        in_vain
    })
}

/// Whether any region has bytes in the pages of `bytes`.
pub fn is_registered(bytes: &Span) -> bool {
    !watch::find(&[pages::around(bytes)], Way::is_programs).is_empty()
}

/// What is left of the System V segment that was attached at `address`.
pub fn attachment(address: usize) -> Vec<Span> {
    let mappings = pages::mappings(&(address..usize::MAX)).into_iter().flatten();
    mappings.filter(|it| it.shared && it.origin == address).map(|it| it.span).collect()
}

/// Regions that the device does not touch for now.
struct Frozen<'a> {
    regions: &'a [Registered],
    layouts: Vec<RwLockWriteGuard<'a, Layout>>,
}

fn freeze<T>(
    spans: &[Span],
    wanted: fn(&Way) -> bool,
    work: impl FnOnce(&mut Frozen<'_>) -> T,
) -> T {
    let regions = &watch::find(spans, wanted)[..];
    regions.iter().for_each(|region| region.memory().begin_change());
    regions.iter().for_each(|region| region.await_accesses());
    work(&mut Frozen { regions, layouts: regions.iter().map(|it| it.memory().freeze()).collect() })
}

impl Frozen<'_> {
    /// The runs of pages in `span` where the regions have bytes whose way is `wanted`.
    fn runs(&self, span: &Span, wanted: fn(&Way) -> bool) -> Vec<Span> {
        let parts = self.layouts.iter().flat_map(|layout| layout.within(span, wanted));
        let mut runs: Vec<_> = parts.map(|part| pages::around(&part)).collect();
        runs.sort_unstable_by_key(|run| run.start);
        runs.dedup_by(|next, run| {
            let touches = next.start <= run.end;
            if touches {
                run.end = run.end.max(next.end);
            }
            touches
        });
        runs
    }

    fn change(&mut self, span: &Span, wanted: fn(&Way) -> bool, change: impl Fn(&mut Extent)) {
        self.layouts.iter_mut().for_each(|layout| layout.change(span, wanted, &change));
    }

    /// Points the regions to `kept`. What else they have in `gone` is lost.
    fn displace(&mut self, gone: &[Span], kept: Vec<Kept>) {
        kept.into_iter().map(Arc::new).for_each(|kept| self.point_to(&kept.origin, &kept));
        gone.iter().for_each(|run| self.change(run, Way::is_programs, |it| it.way = Way::Lost));
    }

    fn point_to(&mut self, span: &Span, kept: &Arc<Kept>) {
        kept.settle();
        self.change(span, Way::is_programs, |extent| {
            extent.move_to(kept.address + (extent.span.start - kept.origin.start));
            extent.way = Way::Kept(Arc::clone(kept));
        });
    }

    fn follow(&mut self, span: &Span, destination: usize) {
        if span.start == destination {
            return;
        }
        self.runs(span, Way::is_programs).iter().for_each(note_given_up);
        if destination == 0 {
            return self.displace(std::slice::from_ref(span), Vec::new());
        }
        for (region, layout) in self.regions.iter().zip(&mut self.layouts) {
            layout.change(span, Way::is_programs, |extent| {
                extent.move_to(destination + (extent.span.start - span.start));
                watch::follow(region, extent.span.clone());
            });
        }
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        for (region, layout) in self.regions.iter().zip(self.layouts.drain(..)) {
            region.memory().end_change(layout);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use ferroce_transport::{Atomic, Fault, Memory};
    use ferroce_types::Access;

    use super::super::{Region, Watch, page_size};
    use super::*;

    /// Two watched pages of ones.
    fn watched() -> (Span, Arc<Region>, Watch) {
        let (rights, length) = (libc::PROT_READ | libc::PROT_WRITE, 2 * page_size());
        // SAFETY: the mapping is new, and no reference covers it.
        let region = Arc::new(unsafe {
            let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let start = libc::mmap(ptr::null_mut(), length, rights, kind, -1, 0).cast::<u8>();
            start.write_bytes(1, length);
            Region::pin(start, length, Access::LOCAL_WRITE).unwrap()
        });
        let start = region.as_ptr().addr();
        (start..start + length, Arc::clone(&region), Watch::new(region, || ()))
    }

    fn assert_only_the_second_page_is_within_reach(region: &Region) {
        assert_eq!(region.write(0, &[2; 8]), Err(Fault::Local));
        assert_eq!(region.atomic(0, Atomic::FetchAdd(1)), Err(Fault::Local));
        assert_eq!(region.lend(0, 2 * page_size()), Err(Fault::Local));
        let mut bytes = [0; 8];
        assert_eq!(region.read(page_size() as u64 - 4, &mut bytes), Err(Fault::Local));
        assert_eq!((region.read(page_size() as u64, &mut bytes), bytes), (Ok(()), [1; 8]));
    }

    #[test]
    fn pages_that_cannot_be_kept_fault_and_their_address_is_left_alone() {
        let (span, region, _watch) = watched();
        // SAFETY: nothing is replaced, and the first byte is still mapped.
        unsafe {
            remap(&(span.start..span.start + page_size()), &[], || Some(0));
            assert_only_the_second_page_is_within_reach(&region);
            assert_eq!(region.as_ptr().read(), 1);
        }
    }

    #[test]
    fn freed_pages_that_go_unseen_fault_without_a_signal() {
        let (span, region, _watch) = watched();
        free(&span);
        // SAFETY: the page is this test's own.
        unsafe { libc::mprotect(region.as_ptr().cast(), page_size(), libc::PROT_NONE) };
        assert_only_the_second_page_is_within_reach(&region);
    }
}
