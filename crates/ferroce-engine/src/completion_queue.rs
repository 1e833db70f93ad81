//! Completion queues.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering};

use ferroce_check::Object;
use ferroce_transport::Fifo;
use ferroce_types::{AsyncEventKind, Completion, CompletionStatus, Result, ensure, limits};

use crate::instruments::Polled;
use crate::lifetime::Lifetime;
use crate::{
    BriefGuard, BriefLock, CompletionChannel, Context, Engine, EventSource, Invitation, Platform,
    Poller, Readiness,
};

const WHAT: &str = "completion queue";
const UNARMED: u8 = 0;
const ARMED_FOR_SOLICITED: u8 = 1;
const ARMED_FOR_ANY: u8 = 2;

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
    /// The queue pair whose receive completed last, and so is likely to be next.
    receiver: AtomicU32,
    entries: BriefLock<Entries>,
    checked: Option<Box<Polled>>,
    timestamps: bool,
    ignore_overrun: bool,
    channel: Option<Arc<CompletionChannel<P>>>,
    context: Arc<Context<P>>,
    source: Arc<EventSource>,
    pub(crate) lifetime: Lifetime,
}

struct Entries {
    queue: Fifo<Completion>,
    capacity: u32,
    overrun: bool,
    /// While the program takes it for empty: whether a solicited completion has come since.
    unseen: Option<bool>,
    /// That of the one peer that may fire it.
    invitation: Option<Arc<dyn Invitation>>,
}

impl<P: Platform> Context<P> {
    /// Makes a completion queue.
    pub fn create_completion_queue(
        self: &Arc<Self>,
        setup: &CompletionQueueSetup<'_, P>,
    ) -> Result<Arc<CompletionQueue<P>>> {
        self.check_usable()?;
        let capacity = granted(self.engine(), setup.capacity)?;
        let counted =
            self.completion_queues.take(limits::COMPLETION_QUEUES, "completion queues")?;
        if let Some(channel) = setup.channel {
            ensure!(
                Arc::ptr_eq(channel.context(), self),
                EINVAL,
                "the channel is on another context"
            );
            channel.lifetime.retain("completion channel")?.keep();
        }
        counted.keep();
        let queue = self.list(CompletionQueue {
            checked: self.engine().is_checked().then(Box::default),
            engine: Arc::clone(self.engine()),
            occupied: false.into(),
            armed: UNARMED.into(),
            poller: Poller::ANY.0.into(),
            receiver: 0.into(),
            entries: BriefLock::new(Entries {
                queue: Fifo::default(),
                capacity,
                overrun: false,
                unseen: Some(false),
                invitation: None,
            }),
            timestamps: setup.timestamps,
            ignore_overrun: setup.ignore_overrun,
            channel: setup.channel.cloned(),
            context: Arc::clone(self),
            source: Arc::default(),
            lifetime: Lifetime::default(),
        });
        self.engine().check(|checker| {
            let channel = queue.channel.as_deref().map(Object::of);
            checker.add_completion_queue(queue.identity(), Object::of(&**self), channel, capacity);
        });
        Ok(queue)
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
    #[inline(always)]
    pub fn poll(&self, most: usize, mut take: impl FnMut(&Completion)) -> Result<usize> {
        match &self.checked {
            None => self.poll_unchecked(most, take),
            Some(polled) => self.poll_checked(polled, most, &mut take),
        }
    }

    #[inline(always)]
    pub(crate) fn poll_unchecked(
        &self,
        most: usize,
        mut take: impl FnMut(&Completion),
    ) -> Result<usize> {
        self.engine.check_process()?;
        // A program that polls an armed queue is about to sleep.
        let polling = self.armed.load(Ordering::Relaxed) == UNARMED;
        let was_occupied = self.occupied.load(Ordering::Acquire);
        if !was_occupied {
            let poller = P::progress(&self.engine, polling);
            if poller != self.poller() {
                self.poller.store(poller.0, Ordering::Relaxed);
            }
            if !self.occupied.load(Ordering::Acquire) {
                return Ok(0);
            }
        }
        let mut entries = self.entries.lock();
        let queue = &mut entries.queue;
        if was_occupied && polling {
            queue.front().inspect(|first| self.engine.platform().note_poll(first.length));
        }
        let count = most.min(queue.len());
        (0..count).for_each(|_| queue.pop().into_iter().for_each(&mut take));
        self.occupied.store(!queue.is_empty(), Ordering::Release);
        entries.unseen = entries.queue.is_empty().then_some(false);
        drop(entries);
        self.engine.platform().before_completions();
        Ok(count)
    }

    /// Asks for one event at the next completion, or the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.engine.check_process()?;
        let Some(channel) = &self.channel else { return Ok(()) };
        if self.armed.load(Ordering::Relaxed) != UNARMED && channel.events().is_shared() {
            // The program may have seen a peer's token, and so take the queue for fired.
            P::progress(&self.engine, false);
        }
        let receiver = self.engine.queue_pair(self.receiver.load(Ordering::Relaxed));
        match receiver.filter(|_| !solicited_only) {
            Some(qp) => qp.with_invitation(self, channel, |it| self.invite(ARMED_FOR_ANY, it)),
            None => {
                self.invite(if solicited_only { ARMED_FOR_SOLICITED } else { ARMED_FOR_ANY }, None)
            }
        }
        if self.occupied.load(Ordering::Acquire) && !self.engine.is_hostile() {
            self.fire_for_unseen();
        }
        P::expect_sleep(&self.engine);
        if self.checked.is_some() { self.arm_checked() } else { Ok(()) }
    }

    /// Fires for what came between an empty poll and the arming. The specification does not ask for
    /// that, but NVIDIA's adapters do it, and UCX sleeps with no further poll.
    #[inline(never)]
    fn fire_for_unseen(&self) {
        let entries = self.entries.lock();
        let was_polled = self.poller() != Poller::ANY;
        if let Some(solicited) = entries.unseen.filter(|_| was_polled && !entries.queue.is_empty())
        {
            self.notify(entries, solicited);
        }
    }

    /// Arms it, and puts `invitation` in the place of the last.
    fn invite(&self, armed: u8, invitation: Option<&Arc<dyn Invitation>>) {
        let mut entries = self.entries.lock();
        if !entries.invitation.as_ref().zip(invitation).is_some_and(|(a, b)| Arc::ptr_eq(a, b)) {
            self.change_invitation(&entries, Readiness::Away);
            entries.invitation = invitation.cloned();
        }
        self.change_invitation(&entries, Readiness::Armed);
        self.armed.fetch_max(armed, Ordering::Relaxed);
    }

    /// Withdraws a queue pair's invitation, since its next message may never come.
    pub(crate) fn dismiss(&self, invitation: &Arc<dyn Invitation>) {
        let mut entries = self.entries.lock();
        if entries.invitation.as_ref().is_some_and(|own| Arc::ptr_eq(own, invitation)) {
            self.change_invitation(&entries, Readiness::Away);
            entries.invitation = None;
        }
    }

    /// If the peer has taken the invitation up, the queue has fired.
    fn change_invitation(&self, entries: &Entries, readiness: Readiness) {
        if let (Some(channel), Some(invitation)) = (&self.channel, &entries.invitation) {
            channel.fire_if(&self.source, || {
                invitation.set(readiness).then(|| self.armed.store(UNARMED, Ordering::Relaxed))?;
                Some(true)
            });
        }
    }

    /// Changes how many entries it holds, and returns the new number.
    pub fn resize(&self, capacity: u32) -> Result<u32> {
        self.context.check_usable()?;
        let mut entries = self.entries.lock();
        let waiting = entries.queue.len();
        ensure!(capacity as usize >= waiting, EINVAL, "the queue holds {waiting} completions");
        entries.capacity = granted(&self.engine, capacity)?;
        self.engine.check(|checker| checker.work.resize(self.identity(), entries.capacity));
        Ok(entries.capacity)
    }

    /// Destroys it, unless it is in use. Waits until its events are acknowledged.
    pub fn destroy(&self) -> Result<()> {
        if self.engine.platform().is_inherited()
            || !self.engine.ended(&*self.source, self.lifetime.end(WHAT))?
        {
            return Ok(());
        }
        if let Some(channel) = &self.channel {
            let unread = channel.events().extract(|source| Arc::ptr_eq(source, &self.source));
            self.source.unacknowledged.acknowledge(unread.len() as u64);
        }
        self.context.settle_events(self.identity(), &self.source, WHAT);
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

    /// Adds the completions of one queue pair's receives, each with whether it is solicited.
    #[inline(always)]
    pub(crate) fn push_receives(&self, qp_number: u32, completions: &[(Completion, bool)]) {
        let mut entries = self.entries.lock();
        self.receiver.store(qp_number, Ordering::Relaxed);
        let mut solicited = false;
        for (completion, is_solicited) in completions {
            self.add(&mut entries, completion);
            solicited |= is_solicited;
        }
        self.notify(entries, solicited);
    }

    /// Adds a completion. A failure counts as solicited.
    #[inline(always)]
    pub(crate) fn push(&self, completion: &Completion, solicited: bool) {
        let mut entries = self.entries.lock();
        self.add(&mut entries, completion);
        self.notify(entries, solicited || completion.status != CompletionStatus::Success);
    }

    #[inline(always)]
    fn add(&self, entries: &mut Entries, completion: &Completion) {
        if entries.queue.len() < entries.capacity as usize || self.overflow(entries) {
            let added = entries.queue.push(*completion);
            if self.timestamps {
                added.timestamp = self.engine.platform().now().0;
            }
        }
    }

    #[inline(always)]
    fn notify(&self, mut entries: BriefGuard<'_, Entries>, solicited: bool) {
        self.occupied.store(true, Ordering::Release);
        if solicited && entries.unseen.is_some() {
            entries.unseen = Some(true);
        }
        let needed = if solicited { ARMED_FOR_SOLICITED } else { ARMED_FOR_ANY };
        if self.armed.load(Ordering::Relaxed) >= needed {
            self.fire(entries);
        }
    }

    #[inline(never)]
    fn fire(&self, mut entries: BriefGuard<'_, Entries>) {
        let Some(channel) = &self.channel else { return };
        entries.unseen = None;
        self.armed.store(UNARMED, Ordering::Relaxed);
        let invitation = entries.invitation.as_ref();
        channel
            .fire_if(&self.source, || Some(invitation.is_some_and(|it| it.set(Readiness::Awake))));
        // A reader that was woken sooner would only run into the lock.
        drop(entries);
        self.engine.announce(channel);
    }

    /// Handles a completion too many. Returns whether room was made for it.
    #[cold]
    fn overflow(&self, entries: &mut Entries) -> bool {
        if self.ignore_overrun {
            entries.queue.pop();
        } else if !std::mem::replace(&mut entries.overrun, true) {
            tracing::warn!("a completion queue of {} entries has overrun", entries.capacity);
            self.engine.check(|checker| checker.work.note_overrun(self.identity()));
            self.context.raise(AsyncEventKind::CqError, Some(&self.source));
        }
        self.ignore_overrun
    }
}

fn granted<P: Platform>(engine: &Engine<P>, capacity: u32) -> Result<u32> {
    engine.admit(|limits| limits.completion_queue(capacity))?;
    let most = limits::COMPLETIONS;
    ensure!(
        (1..=most).contains(&capacity),
        EINVAL,
        "{capacity} entries, where 1 to {most} are allowed"
    );
    Ok(engine.grant(capacity, engine.adapter().completions))
}

/// Adapters give queues of a power of two, and programs have come to lean on the slack.
pub(crate) fn round_up(wanted: u32, most: u32) -> u32 {
    ((wanted + 1).next_power_of_two() - 1).min(most)
}
