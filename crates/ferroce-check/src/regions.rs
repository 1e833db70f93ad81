//! Registered memory: what each key reaches, what is pinned, and what has gone stale.

use std::collections::VecDeque;
use std::hash::Hasher;
use std::ops::Range;
use std::sync::Arc;

use ferroce_transport::Memory;
use ferroce_types::{Access, Result, Sge, bail};
use rustc_hash::{FxHashMap, FxHasher};

use crate::findings::{Findings, Provisional};
use crate::{Level, LockLimit, Object, Rule, Site};

const PAGE: u64 = 4096;
/// How many keys are remembered after their regions.
const OLD_KEYS: usize = 4096;
/// Of a longer buffer, a digest covers this many pages, evenly spread.
const DIGESTED_PAGES: u64 = 32;

/// Addresses of the process.
pub(crate) type Span = Range<u64>;

pub(crate) fn overlap(one: &Span, other: &Span) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

pub(crate) struct Region<M> {
    pub memory: Arc<M>,
    pub domain: Object,
    /// What requests call its first byte.
    pub address: u64,
    pub span: Span,
    pub access: Access,
    pub made: Site,
    /// The parts that the program has given up since, and where.
    pub unmapped: Vec<(Span, Site)>,
}

impl<M> Region<M> {
    fn offset_of(&self, sge: &Sge) -> Option<u64> {
        let offset = sge.address.checked_sub(self.address)?;
        (offset.checked_add(sge.length.into())? <= self.span.end - self.span.start)
            .then_some(offset)
    }

    fn span_of(&self, sge: &Sge) -> Option<Span> {
        let start = self.span.start + self.offset_of(sge)?;
        Some(start..start + u64::from(sge.length))
    }

    fn unmapped_in(&self, span: &Span) -> Option<Site> {
        self.unmapped.iter().find(|(gone, _)| overlap(gone, span)).map(|(_, site)| *site)
    }
}

fn pinned_bytes(span: &Span, access: Access) -> u64 {
    let pages = span.end.div_ceil(PAGE) - span.start / PAGE;
    if access.contains(Access::ON_DEMAND) { 0 } else { pages * PAGE }
}

pub(crate) struct Regions<M> {
    by_key: FxHashMap<u32, Region<M>>,
    /// Each with where it was registered and deregistered.
    old_keys: VecDeque<(u32, Site, Site)>,
    pinned: u64,
    /// By thread: another's success does not show that this one copes.
    refused: FxHashMap<usize, Provisional>,
}

impl<M> Default for Regions<M> {
    fn default() -> Self {
        let (by_key, old_keys, refused) = Default::default();
        Self { by_key, old_keys, pinned: 0, refused }
    }
}

impl<M: Memory> Regions<M> {
    /// Refuses to pin more than Linux would.
    pub fn admit(&mut self, findings: &mut Findings<M>, span: &Span, access: Access) -> Result<()> {
        let LockLimit { bytes: limit, exempt } = findings.witness.lock_limit();
        let (more, thread) = (pinned_bytes(span, access), findings.witness.thread());
        if more == 0 || self.pinned + more <= limit {
            self.refused.remove(&thread).iter_mut().for_each(Provisional::withdraw);
            return Ok(());
        }
        let [more, pinned, limit] = [more, self.pinned, limit].map(|bytes| bytes / 1024);
        let detail =
            format!("{more} KiB are registered on top of {pinned}, and ulimit -l is {limit}");
        let places = [("registered", findings.site())];
        if exempt {
            let detail = format_args!("{detail}: only CAP_IPC_LOCK allows that");
            findings.report_as(Level::Note, Rule::LockedMemory, &places, detail);
            return Ok(());
        }
        let tally = findings.report(Rule::LockedMemory, &places, format_args!("{detail}"));
        self.refused.entry(thread).or_default().add(tally);
        bail!(ENOMEM, "{detail}")
    }

    pub fn add(&mut self, key: u32, region: Region<M>) {
        self.pinned += pinned_bytes(&region.span, region.access);
        self.by_key.insert(key, region);
    }

    /// Returns where it was registered.
    pub fn remove(&mut self, key: u32, site: Site) -> Option<Site> {
        let region = self.by_key.remove(&key)?;
        self.pinned -= pinned_bytes(&region.span, region.access);
        self.old_keys.truncate(OLD_KEYS);
        self.old_keys.push_front((key, region.made, site));
        Some(region.made)
    }

    /// Notes that the program has given `span` up. An on-demand region follows the mapping.
    pub fn unmap(&mut self, span: &Span, site: Site) {
        for region in self.by_key.values_mut() {
            if overlap(&region.span, span)
                && !region.access.contains(Access::ON_DEMAND)
                && region.unmapped.iter().all(|(known, _)| known != span)
            {
                region.unmapped.push((span.clone(), site));
            }
        }
    }

    /// Whether peers cannot write an entry's region.
    pub fn is_private(&self, sge: &Sge) -> bool {
        let open = Access::REMOTE_WRITE | Access::REMOTE_ATOMIC | Access::WINDOW_BIND;
        self.by_key.get(&sge.key).is_some_and(|region| !region.access.intersects(open))
    }

    pub fn span_of(&self, sge: &Sge) -> Option<Span> {
        self.by_key.get(&sge.key)?.span_of(sge)
    }

    /// Checks an entry of a request that is `posted` in `domain`, and gives its addresses.
    #[inline]
    pub fn check(
        &self,
        findings: &mut Findings<M>,
        posted: Site,
        domain: Option<Object>,
        sge: &Sge,
        needs: Access,
    ) -> Option<Span> {
        if sge.length == 0 {
            return None;
        }
        if let Some(region) = self.by_key.get(&sge.key)
            && let Some(span) = region.span_of(sge)
            && Some(region.domain) == domain
            && region.access.contains(needs)
        {
            if !region.unmapped.is_empty() {
                self.check_mapped(findings, posted, sge);
            }
            return Some(span);
        }
        self.explain(findings, posted, domain, sge);
        None
    }

    #[cold]
    fn explain(&self, findings: &mut Findings<M>, posted: Site, domain: Option<Object>, sge: &Sge) {
        let (Sge { address, length, key }, posted) = (*sge, ("posted", posted));
        let Some(region) = self.by_key.get(&key) else {
            match self.old_keys.iter().find(|(old, ..)| *old == key) {
                Some((_, made, ended)) => findings.report(
                    Rule::StaleKey,
                    &[posted, ("deregistered", ended), ("registered", made)],
                    format_args!("a request has lkey {key:#x}, whose region is gone"),
                ),
                None => findings.report(
                    Rule::BadBuffer,
                    &[posted],
                    format_args!("a request has lkey {key:#x}, which no region has"),
                ),
            };
            return;
        };
        let fault = if region.offset_of(sge).is_none() {
            let size = region.span.end - region.span.start;
            format!("do not lie within their region, of {size} bytes at {:#x}", region.address)
        } else if Some(region.domain) != domain {
            "are registered in another protection domain".to_owned()
        } else {
            "are registered without IBV_ACCESS_LOCAL_WRITE".to_owned()
        };
        findings.report(
            Rule::BadBuffer,
            &[posted, ("registered", region.made)],
            format_args!("{length} bytes at {address:#x} {fault}"),
        );
    }

    /// Reports an entry whose region has been deregistered since it was posted.
    #[cold]
    pub fn check_kept(&self, findings: &mut Findings<M>, posted: Site, sge: &Sge) {
        if !self.by_key.contains_key(&sge.key) {
            self.explain(findings, posted, None, sge);
        }
    }

    /// Reports an entry whose pages the program has given up.
    #[cold]
    pub fn check_mapped(&self, findings: &mut Findings<M>, posted: Site, sge: &Sge) {
        if let Some(region) = self.by_key.get(&sge.key)
            && let Some(unmapped) = region.span_of(sge).and_then(|span| region.unmapped_in(&span))
        {
            let Sge { address, length, .. } = sge;
            findings.report(
                Rule::StaleRegistration,
                &[("given up", unmapped), ("posted", posted), ("registered", region.made)],
                format_args!(
                    "a request uses {length} bytes at {address:#x}, which were unmapped or freed \
                     after they were registered"
                ),
            );
        }
    }

    /// Copies an entry's bytes from `start` on, if they are still what was registered.
    pub fn read(&self, sge: &Sge, start: u64, into: &mut [u8]) -> Option<()> {
        let region = self.by_key.get(&sge.key)?;
        region.unmapped_in(&region.span_of(sge)?).is_none().then_some(())?;
        region.memory.read(region.offset_of(sge)? + start, into).ok()
    }

    /// A hash of what the entries hold now.
    pub fn digest(&self, sges: &[Sge]) -> Option<u64> {
        let longest = sges.iter().map(|sge| u64::from(sge.length)).max().unwrap_or(0);
        let (mut hasher, mut page) = (FxHasher::default(), vec![0; longest.min(PAGE) as usize]);
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            let length = u64::from(sge.length);
            let last = (length - 1) / PAGE;
            let step = last / DIGESTED_PAGES + 1;
            for start in (0..last).step_by(step as usize).chain([last]).map(|index| index * PAGE) {
                let part = &mut page[..PAGE.min(length - start) as usize];
                self.read(sge, start, part)?;
                hasher.write(part);
            }
        }
        Some(hasher.finish())
    }
}
