//! Findings, with their repeats folded.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use crate::{Level, Rule, Site, Tally, Witness};

/// One breach of a rule. `S` is a stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding<S> {
    /// The rule.
    pub rule: Rule,
    /// How bad this case is.
    pub level: Level,
    /// What happened, the first time.
    pub detail: String,
    /// The call at fault, then those that bear on it, each with what it did.
    pub places: Vec<(String, S)>,
}

/// The way to the process, and what has been found in it.
pub(crate) struct Findings<M> {
    pub witness: Arc<dyn Witness<M>>,
    known: FxHashMap<(Rule, Level, u64), Tally>,
}

impl<M> Findings<M> {
    pub fn new(witness: Arc<dyn Witness<M>>) -> Self {
        Self { witness, known: FxHashMap::default() }
    }

    pub fn site(&self) -> Site {
        self.witness.site()
    }

    pub fn report(&mut self, rule: Rule, places: &[(&str, Site)], detail: fmt::Arguments) -> Tally {
        self.report_as(rule.level(), rule, places, detail)
    }

    pub fn report_as(
        &mut self,
        level: Level,
        rule: Rule,
        places: &[(&str, Site)],
        detail: fmt::Arguments,
    ) -> Tally {
        let calls = places.iter().fold(0, |hash: u64, (_, site)| hash.rotate_left(7) ^ site.id);
        let tally = *self.known.entry((rule, level, calls)).or_insert_with(|| {
            let places = places.iter().map(|(role, site)| ((*role).to_owned(), *site)).collect();
            self.witness.record(&Finding { rule, level, detail: detail.to_string(), places })
        });
        tally.fetch_add(1, Relaxed);
        tally
    }
}

/// Findings that stand only until the program shows that it copes.
#[derive(Default)]
pub(crate) struct Provisional(Vec<Tally>);

impl Provisional {
    pub fn add(&mut self, tally: Tally) {
        if !self.0.iter().any(|known| std::ptr::eq(*known, tally)) {
            self.0.push(tally);
        }
    }

    #[inline]
    pub fn withdraw(&mut self) {
        while let Some(tally) = self.0.pop() {
            tally.store(0, Relaxed);
        }
    }
}
