//! Completion queues, and the channels that tell when one has something.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use ferroce_types::{AsyncEventKind, Completion, CompletionStatus, Result, ensure, limits};

use crate::lifetime::Lifetime;
use crate::{BriefLock, Context, Engine, EventQueue, EventSource, Platform, Poller};

const WHAT: &str = "completion queue";
const UNARMED: u8 = 0;
const ARMED_FOR_SOLICITED: u8 = 1;
const ARMED_FOR_ANY: u8 = 2;

/// Tells which of its completion queues have fired.
pub struct CompletionChannel<P: Platform> {
    context: Arc<Context<P>>,
    events: EventQueue<P, Arc<EventSource>>,
    lifetime: Lifetime,
}

/// How to make a completion queue.
pub struct CompletionQueueSetup<'a, P: Platform> {
    /// The least number of entries.
    pub capacity: u32,
    /// Where it reports, once armed.
    pub channel: Option<&'a Arc<CompletionChannel<P>>>,
    /// Whether completions carry the time.
    pub timestamps: bool,
    /// Whether a full queue loses its oldest entry, without an event.
    pub ignore_overrun: bool,
}

impl<P: Platform> CompletionQueueSetup<'_, P> {
    /// A plain queue with no channel.
    pub fn new(capacity: u32) -> Self {
        Self { capacity, channel: None, timestamps: false, ignore_overrun: false }
    }
}

/// Completions that wait to be polled.
pub struct CompletionQueue<P: Platform> {
    engine: Arc<Engine<P>>,
    occupied: AtomicBool,
    armed: AtomicU8,
    /// The thread that last found it empty.
    poller: AtomicU8,
    entries: BriefLock<Entries>,
    timestamps: bool,
    ignore_overrun: bool,
    channel: Option<Arc<CompletionChannel<P>>>,
    context: Arc<Context<P>>,
    source: Arc<EventSource>,
    pub(crate) lifetime: Lifetime,
}

struct Entries {
    queue: VecDeque<Completion>,
    capacity: u32,
    overrun: bool,
}

impl<P: Platform> Context<P> {
    /// Makes a completion channel.
    pub fn create_channel(self: &Arc<Self>) -> Result<Arc<CompletionChannel<P>>> {
        self.check_usable()?;
        let (context, events) = (Arc::clone(self), EventQueue::new(self.engine())?);
        Ok(Arc::new(CompletionChannel { context, events, lifetime: Lifetime::default() }))
    }

    /// Makes a completion queue.
    pub fn create_completion_queue(
        self: &Arc<Self>,
        setup: &CompletionQueueSetup<'_, P>,
    ) -> Result<Arc<CompletionQueue<P>>> {
        self.check_usable()?;
        let capacity = rounded(setup.capacity)?;
        let counted =
            self.completion_queues.take(limits::COMPLETION_QUEUES, "completion queues")?;
        if let Some(channel) = setup.channel {
            ensure!(
                Arc::ptr_eq(&channel.context, self),
                EINVAL,
                "the channel is on another context"
            );
            channel.lifetime.retain("completion channel")?.keep();
        }
        counted.keep();
        Ok(Arc::new(CompletionQueue {
            engine: Arc::clone(self.engine()),
            occupied: false.into(),
            armed: UNARMED.into(),
            poller: Poller::ANY.0.into(),
            entries: BriefLock::new(Entries { queue: VecDeque::new(), capacity, overrun: false }),
            timestamps: setup.timestamps,
            ignore_overrun: setup.ignore_overrun,
            channel: setup.channel.cloned(),
            context: Arc::clone(self),
            source: Arc::default(),
            lifetime: Lifetime::default(),
        }))
    }
}

impl<P: Platform> CompletionChannel<P> {
    /// The context that it is on.
    pub fn context(&self) -> &Arc<Context<P>> {
        &self.context
    }

    /// The queues that have fired. Each event must be acknowledged on the source that it gives.
    pub fn events(&self) -> &EventQueue<P, Arc<EventSource>> {
        &self.events
    }

    /// Destroys it, unless a queue still reports to it.
    pub fn destroy(&self) -> Result<()> {
        if !self.context.engine().platform().is_inherited() {
            self.lifetime.end("completion channel")?;
        }
        Ok(())
    }
}

impl<P: Platform> CompletionQueue<P> {
    /// The context that it is on.
    pub fn context(&self) -> &Arc<Context<P>> {
        &self.context
    }

    /// What its completion events and asynchronous events name.
    pub fn source(&self) -> &Arc<EventSource> {
        &self.source
    }

    /// How many entries it holds.
    pub fn capacity(&self) -> u32 {
        self.entries.lock().capacity
    }

    /// Hands up to `most` completions to `take`, which must be brief, and counts them.
    /// If there are none, the calling thread first delivers what has arrived.
    #[inline]
    pub fn poll(&self, most: usize, mut take: impl FnMut(&Completion)) -> Result<usize> {
        self.engine.check_process()?;
        if !self.occupied.load(Ordering::Acquire) {
            // A program that polls an armed queue is about to sleep.
            let polling = self.armed.load(Ordering::Relaxed) == UNARMED;
            let poller = self.engine.platform().progress(polling);
            if poller != self.poller() {
                self.poller.store(poller.0, Ordering::Relaxed);
            }
            if !self.occupied.load(Ordering::Acquire) {
                return Ok(0);
            }
        }
        let queue = &mut self.entries.lock().queue;
        let count = most.min(queue.len());
        for _ in 0..count {
            queue.front().map(&mut take);
            queue.pop_front();
        }
        self.occupied.store(!queue.is_empty(), Ordering::Release);
        Ok(count)
    }

    /// Asks for one event at the next completion, or the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.engine.check_process()?;
        if self.channel.is_some() {
            let entries = self.entries.lock();
            let armed = if solicited_only { ARMED_FOR_SOLICITED } else { ARMED_FOR_ANY };
            self.armed.fetch_max(armed, Ordering::Relaxed);
            drop(entries);
            self.engine.platform().expect_sleep();
        }
        Ok(())
    }

    /// Changes how many entries it holds, and returns the new number.
    pub fn resize(&self, capacity: u32) -> Result<u32> {
        self.context.check_usable()?;
        let mut entries = self.entries.lock();
        let waiting = entries.queue.len();
        ensure!(capacity as usize >= waiting, EINVAL, "the queue holds {waiting} completions");
        entries.capacity = rounded(capacity)?;
        Ok(entries.capacity)
    }

    /// Destroys it, unless it is in use. Waits until its events are acknowledged.
    pub fn destroy(&self) -> Result<()> {
        if self.engine.platform().is_inherited() || !self.lifetime.end(WHAT)? {
            return Ok(());
        }
        if let Some(channel) = &self.channel {
            let unread = channel.events.extract(|source| Arc::ptr_eq(source, &self.source));
            self.source.unacknowledged.acknowledge(unread.len() as u64);
        }
        self.context.settle_events(&self.source, WHAT);
        if let Some(channel) = &self.channel {
            channel.lifetime.release();
        }
        self.context.completion_queues.release();
        Ok(())
    }

    #[inline]
    pub(crate) fn poller(&self) -> Poller {
        Poller(self.poller.load(Ordering::Relaxed))
    }

    /// Removes the completions of a queue pair.
    pub(crate) fn discard(&self, qp_number: u32) {
        let queue = &mut self.entries.lock().queue;
        queue.retain(|completion| completion.qp_number != qp_number);
        self.occupied.store(!queue.is_empty(), Ordering::Release);
    }

    /// Adds completions, each with whether it is solicited.
    #[inline]
    pub(crate) fn push(&self, completions: impl IntoIterator<Item = (Completion, bool)>) {
        let timestamp = if self.timestamps { self.engine.platform().now().0 } else { 0 };
        let mut needed = ARMED_FOR_ANY;
        let mut entries = self.entries.lock();
        for (completion, solicited) in completions {
            if solicited || completion.status != CompletionStatus::Success {
                needed = ARMED_FOR_SOLICITED;
            }
            if entries.queue.len() < entries.capacity as usize || self.overflow(&mut entries) {
                entries.queue.push_back(Completion { timestamp, ..completion });
            }
        }
        self.occupied.store(true, Ordering::Release);
        if self.armed.load(Ordering::Relaxed) >= needed {
            self.armed.store(UNARMED, Ordering::Relaxed);
            drop(entries);
            if let Some(channel) = &self.channel {
                self.source.unacknowledged.add();
                channel.events.push(Arc::clone(&self.source));
            }
        }
    }

    /// Handles a completion too many. Returns whether room was made for it.
    #[cold]
    fn overflow(&self, entries: &mut Entries) -> bool {
        if self.ignore_overrun {
            entries.queue.pop_front();
        } else if !std::mem::replace(&mut entries.overrun, true) {
            tracing::warn!("a completion queue of {} entries has overrun", entries.capacity);
            self.engine.report(format_args!(
                "overrun: a completion queue of {} entries is full, and loses completions: poll \
                 sooner, or make it as large as the work queues that use it",
                entries.capacity
            ));
            self.context.raise(AsyncEventKind::CqError, Some(&self.source));
        }
        self.ignore_overrun
    }
}

fn rounded(capacity: u32) -> Result<u32> {
    let most = limits::COMPLETIONS;
    ensure!(
        (1..=most).contains(&capacity),
        EINVAL,
        "{capacity} entries, where 1 to {most} are allowed"
    );
    Ok(round_up(capacity, most))
}

/// Adapters give queues of a power of two, and programs have come to lean on the slack.
pub(crate) fn round_up(wanted: u32, most: u32) -> u32 {
    ((wanted + 1).next_power_of_two() - 1).min(most)
}
