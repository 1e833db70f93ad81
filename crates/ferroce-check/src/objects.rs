//! The program's objects: who made each, what it uses, and whether it was destroyed.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::findings::Findings;
use crate::{Rule, Site};

/// How many destroyed objects are remembered.
const GRAVES: usize = 4096;

/// Tells an object from all others that exist: its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Object(usize);

impl Object {
    /// The identity of a value that does not move.
    pub fn of<T>(object: &T) -> Self {
        Self(std::ptr::from_ref(object).addr())
    }
}

/// What an object is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Domain,
    Region,
    Window,
    AddressHandle,
    Channel,
    CompletionQueue,
    SharedQueue,
    QueuePair,
    Id,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Domain => "a protection domain",
            Self::Region => "a memory region",
            Self::Window => "a memory window",
            Self::AddressHandle => "an address handle",
            Self::Channel => "a completion channel",
            Self::CompletionQueue => "a completion queue",
            Self::SharedQueue => "a shared receive queue",
            Self::QueuePair => "a queue pair",
            Self::Id => "a CM id",
        }
    }
}

struct Entry {
    kind: Kind,
    serial: u64,
    made: Site,
    /// Its context, and the objects that it keeps from being destroyed.
    uses: Vec<Object>,
    /// Where it was destroyed, or where that failed.
    ended: Option<Site>,
}

#[derive(Default)]
pub(crate) struct Objects {
    living: FxHashMap<Object, Entry>,
    dead: FxHashMap<Object, Entry>,
    burials: VecDeque<Object>,
    serial: u64,
}

impl Objects {
    pub fn add(&mut self, object: Object, kind: Kind, uses: Vec<Object>, made: Site) {
        self.dead.remove(&object);
        self.serial += 1;
        self.living.insert(object, Entry { kind, serial: self.serial, made, uses, ended: None });
    }

    pub fn made(&self, object: Object) -> Option<Site> {
        self.living.get(&object).or_else(|| self.dead.get(&object)).map(|entry| entry.made)
    }

    /// Notes that the program could not destroy it, since it is in use.
    pub fn fail_to_remove(&mut self, object: Object, site: Site) {
        self.living.entry(object).and_modify(|entry| entry.ended = Some(site));
    }

    pub fn remove(&mut self, object: Object, site: Site) {
        let Some(entry) = self.living.remove(&object) else { return };
        self.dead.insert(object, Entry { ended: Some(site), ..entry });
        self.burials.push_back(object);
        if self.burials.len() > GRAVES {
            self.burials.pop_front().map(|oldest| self.dead.remove(&oldest));
        }
    }

    /// Forgets an object that is the library's own.
    pub fn forget(&mut self, object: Object) {
        self.living.remove(&object);
    }

    /// Reports the present call if `object` has been destroyed. Returns whether it has.
    pub fn check_use<M>(&self, findings: &mut Findings<M>, object: Object, verb: &str) -> bool {
        let Some(Entry { kind, made, ended: Some(ended), .. }) = self.dead.get(&object) else {
            return false;
        };
        findings.report(
            Rule::UseAfterDestroy,
            &[(verb, findings.site()), ("destroyed", ended), ("made", made)],
            format_args!("{} is {verb} after it was destroyed", kind.name()),
        );
        true
    }

    /// Reports a CM id that is left on a channel that is being destroyed.
    pub fn orphan<M>(&mut self, findings: &mut Findings<M>, id: Object) {
        if let Some(Entry { made, .. }) = self.living.remove(&id) {
            findings.report(
                Rule::Leak,
                &[("made", made), ("its channel was destroyed", findings.site())],
                format_args!("a CM id is never destroyed"),
            );
        }
    }

    /// Reports and forgets what is left: on a context that is being `closed`, or else at exit.
    pub fn settle<M>(&mut self, findings: &mut Findings<M>, closed: Option<(Object, Site)>) {
        let is_over = |entry: &Entry| closed.is_none_or(|(it, _)| entry.uses.contains(&it));
        let left: FxHashMap<_, _> = self.living.extract_if(|_, entry| is_over(entry)).collect();
        let used: FxHashSet<_> = left.values().flat_map(|entry| &entry.uses).collect();
        // What another object keeps alive follows from that one's finding.
        let mut causes: Vec<_> = left.iter().filter(|(it, _)| !used.contains(it)).collect();
        causes.sort_by_key(|(_, entry)| entry.serial);
        for (_, Entry { kind, made, uses, ended, .. }) in causes {
            let (what, made) = (kind.name(), ("made", *made));
            let blocked = uses.iter().find_map(|parent| left.get(parent)?.ended);
            let tidied = (blocked.map(|site| ("what it uses could not be destroyed", site)))
                .or(closed.map(|(_, site)| ("its device was closed", site)));
            match (ended, tidied) {
                (Some(ended), _) => findings.report(
                    Rule::DestroyOrder,
                    &[("refused", ended), made],
                    format_args!("{what} was still in use when it was to be destroyed"),
                ),
                (None, Some(tidied)) => findings.report(
                    Rule::Leak,
                    &[made, tidied],
                    format_args!("{what} is never destroyed"),
                ),
                (None, None) => findings.report(
                    Rule::LeftAtExit,
                    &[made],
                    format_args!("{what} is left at exit"),
                ),
            };
        }
    }
}
