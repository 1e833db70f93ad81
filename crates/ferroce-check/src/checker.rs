//! The checker, and the calls that make, change and destroy objects.

use std::fmt;
use std::sync::Arc;

use ferroce_transport::Memory;
use ferroce_types::{Access, QpAttributes, QpCapacity, QpMask, QpType, Result, Sge};

use crate::findings::Findings;
use crate::limits::Refusals;
use crate::objects::Objects;
use crate::regions::{Region, Span};
use crate::work::Work;
use crate::{Adapter, Kind, Limits, Object, Rule, Witness};

/// How a program is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// What the device allows.
    pub adapter: Adapter,
    /// The seed of the hostile device, or `None` for the usual one.
    pub hostility: Option<u64>,
}

/// What a queue pair is made of.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct QueuePairFacts {
    pub number: u32,
    pub qp_type: QpType,
    pub capacity: QpCapacity,
    pub signal_all: bool,
    pub domain: Option<Object>,
    pub send_completions: Option<Object>,
    pub receive_completions: Option<Object>,
    pub shared_queue: Option<Object>,
}

/// Watches one engine, whose memory is `M` and whose datagrams' addresses are `A`.
pub struct Checker<M, A> {
    adapter: Adapter,
    refusals: Refusals,
    objects: Objects,
    /// The calls of the data path go straight here.
    pub work: Work<M, A>,
}

impl<M: Memory, A: Clone> Checker<M, A> {
    /// A checker that has seen nothing.
    pub fn new(settings: Settings, witness: Arc<dyn Witness<M>>) -> Self {
        Self {
            adapter: settings.adapter,
            refusals: Refusals::default(),
            objects: Objects::default(),
            work: Work::new(Findings::new(witness), settings.hostility),
        }
    }

    /// Holds the present call to the adapter's limits.
    pub fn limits(&mut self) -> Limits<'_, M> {
        let Self { adapter, refusals, work, .. } = self;
        Limits { adapter, refusals, findings: &mut work.findings }
    }

    /// Notes a new object, which `uses` its context and others.
    pub fn add(&mut self, object: Object, kind: Kind, uses: impl IntoIterator<Item = Object>) {
        self.objects.add(object, kind, uses.into_iter().collect(), self.work.findings.site());
    }

    /// Notes a new completion queue.
    pub fn add_completion_queue(
        &mut self,
        queue: Object,
        context: Object,
        channel: Option<Object>,
        capacity: u32,
    ) {
        self.add(queue, Kind::CompletionQueue, [context].into_iter().chain(channel));
        self.work.add_completion_queue(queue, capacity, channel.is_some());
    }

    /// Notes a new shared receive queue.
    pub fn add_shared_queue(&mut self, queue: Object, [context, domain]: [Object; 2]) {
        self.add(queue, Kind::SharedQueue, [context, domain]);
        self.work.add_shared_queue(queue, domain);
    }

    /// Checks a receive, of which its shared queue has given its `verdict`.
    pub fn post_shared(&mut self, queue: Object, id: u64, sges: &[Sge], verdict: &Result<()>) {
        if !self.check_use(queue, "posted to") {
            self.work.post_shared(queue, id, sges, verdict);
        }
    }

    /// Notes a new queue pair.
    pub fn add_queue_pair(&mut self, qp: Object, context: Object, facts: QueuePairFacts) {
        let QueuePairFacts { domain, send_completions, receive_completions, .. } = facts;
        let uses = [domain, send_completions, receive_completions, facts.shared_queue];
        self.add(qp, Kind::QueuePair, uses.into_iter().flatten().chain([context]));
        self.work.add_queue_pair(facts);
    }

    /// Notes a change of a queue pair's attributes.
    pub fn modify(&mut self, number: u32, new: &QpAttributes, mask: QpMask) {
        self.work.modify(number, new, mask);
    }

    /// Refuses to pin more memory than the process may.
    pub fn admit_region(&mut self, memory: &M, access: Access) -> Result<()> {
        if !self.adapter.is_real {
            return Ok(());
        }
        let span = self.span_of(memory);
        self.work.regions.admit(&mut self.work.findings, &span, access)
    }

    /// Notes a new region in a domain of a context, which requests know by a key and an address.
    pub fn add_region(
        &mut self,
        region: Object,
        [context, domain]: [Object; 2],
        (key, address): (u32, u64),
        memory: Arc<M>,
        access: Access,
    ) {
        // What was unmapped before now is nothing to this region.
        self.work.follow_unmappings();
        let (made, span) = (self.work.findings.site(), self.span_of(&memory));
        self.objects.add(region, Kind::Region, vec![context, domain], made);
        let unmapped = Vec::new();
        self.work
            .regions
            .add(key, Region { memory, domain, address, span, access, made, unmapped });
    }

    fn span_of(&self, memory: &M) -> Span {
        let start = self.work.findings.witness.address_of(memory);
        start..start.saturating_add(memory.length())
    }

    /// Notes how destroying an object went: done now, done before, or refused.
    pub fn end(&mut self, object: Object, outcome: &Result<bool>) {
        let site = self.work.findings.site();
        match outcome {
            Ok(true) => {
                self.objects.remove(object, site);
                self.work.remove_queue(object);
            }
            Ok(false) => _ = self.check_use(object, "destroyed again"),
            Err(_) => self.objects.fail_to_remove(object, site),
        }
    }

    /// Reports the present call if `object` has been destroyed. Returns whether it has.
    pub fn check_use(&mut self, object: Object, verb: &str) -> bool {
        self.objects.check_use(&mut self.work.findings, object, verb)
    }

    /// Notes that an object is the library's own, and so no leak.
    pub fn disown(&mut self, object: Object) {
        self.objects.forget(object);
    }

    /// Notes that a CM id's channel is being destroyed.
    pub fn orphan(&mut self, id: Object) {
        self.objects.orphan(&mut self.work.findings, id);
    }

    /// Reports what is left on a context that is being closed.
    pub fn close(&mut self, context: Object) {
        let site = self.work.findings.site();
        self.objects.settle(&mut self.work.findings, Some((context, site)));
    }

    /// Reports what is left as the process ends.
    pub fn finish(&mut self) {
        self.work.follow_unmappings();
        self.objects.settle(&mut self.work.findings, None);
    }

    /// Reports that the present call, on `object`, has long waited for an acknowledgement.
    pub fn report_unacknowledged(&mut self, object: Object, detail: fmt::Arguments) {
        let waits = ("waits", self.work.findings.site());
        let made = self.objects.made(object).map(|made| ("made", made));
        let places: Vec<_> = [waits].into_iter().chain(made).collect();
        self.work.findings.report(Rule::UnacknowledgedEvent, &places, detail);
    }
}
