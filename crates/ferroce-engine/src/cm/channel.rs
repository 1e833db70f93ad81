//! Event channels.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ferroce_check::Object;
use ferroce_types::{Instant, Result};
use rustc_hash::FxHashMap;

use super::{Event, Id};
use crate::{Engine, EventQueue, Platform, Signal, lock};

/// How long a thread that watches the descriptor has to read a new event, before it may be withdrawn.
const WATCHERS_TIME: Duration = Duration::from_millis(10);

/// A queue of events (`rdma_event_channel`). Its ids may belong to other engines than its own.
pub struct Channel<P: Platform> {
    queue: EventQueue<P, Queued<P>>,
    ledger: Mutex<Ledger<P>>,
    /// The thread that seems to wait for the descriptor before it reads, or 0.
    watcher: AtomicUsize,
    /// When the last event came.
    last_push: AtomicU64,
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// An event that the program has not read.
pub(super) struct Queued<P: Platform> {
    pub id: Arc<Id<P>>,
    pub listener: Option<Arc<Id<P>>>,
    pub event: ferroce_cm::Event,
    pub argument: u64,
}

struct Ledger<P: Platform> {
    /// The ids, by address.
    members: FxHashMap<usize, Weak<Id<P>>>,
    /// At least as many as are queued for destroyed ids.
    stale: usize,
}

impl<P: Platform> Channel<P> {
    /// Makes a channel. A thread that waits on it does `engine`'s work meanwhile.
    pub fn new(engine: &Arc<Engine<P>>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            queue: EventQueue::new(engine)?,
            ledger: Mutex::new(Ledger { members: FxHashMap::default(), stale: 0 }),
            watcher: 0.into(),
            last_push: 0.into(),
        }))
    }

    /// Raised while there is an event.
    pub fn signal(&self) -> &P::Signal {
        self.queue.signal()
    }

    /// See [`EventQueue::took_token`].
    pub fn took_token(&self) {
        self.queue.took_token();
    }

    /// Says whether the calling thread found an event at once, as one does that has watched the
    /// descriptor. If so, other threads give it a moment before they withdraw an event.
    pub fn set_watched(&self, is_watched: bool) {
        self.watcher.store(if is_watched { this_thread() } else { 0 }, Relaxed);
    }

    /// Whether another thread may just have seen the descriptor readable, and would sleep in its
    /// read if one event were gone.
    pub(super) fn is_about_to_be_read(&self) -> bool {
        ![0, this_thread()].contains(&self.watcher.load(Relaxed))
            && self.queue.waiting() <= 1
            && self.now() - Instant(self.last_push.load(Relaxed)) < WATCHERS_TIME
            && self.signal().is_blocking()
    }

    fn now(&self) -> Instant {
        self.queue.engine().platform().now()
    }

    /// Waits for the next event, unless the descriptor is non-blocking (`EAGAIN`).
    ///
    /// Reading an event acts on it: a response takes the id's queue pair to RTS and is answered.
    pub fn next(&self) -> Result<Event<P>> {
        loop {
            if let Some(event) = self.read(self.queue.pop()?, &mut |_| ()) {
                return Ok(event);
            }
        }
    }

    /// The next event, if there is one already.
    pub fn try_next(&self) -> Result<Option<Event<P>>> {
        self.check()?;
        let mut events = std::iter::from_fn(|| self.queue.try_pop());
        Ok(events.find_map(|queued| self.read(queued, &mut |_| ())))
    }

    /// Waits for the next event, whatever the descriptor's mode. `None` if `timeout` passes first.
    /// Calls `prepare` with the event's id before acting on the event.
    pub fn next_with(
        &self,
        timeout: Option<Duration>,
        mut prepare: impl FnMut(&Id<P>),
    ) -> Result<Option<Event<P>>> {
        let platform = self.queue.engine().platform();
        let deadline = timeout.map(|timeout| platform.now() + timeout);
        while let Some(queued) = self.queue.pop_timeout(deadline.map(|end| end - platform.now()))? {
            if let Some(event) = self.read(queued, &mut prepare) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    /// Destroys the ids that are still on the channel, without waiting for acknowledgements.
    pub fn destroy(&self) -> Result<()> {
        if self.queue.engine().platform().is_inherited() {
            return Ok(());
        }
        let members = std::mem::take(&mut lock(&self.ledger).members);
        members.values().filter_map(Weak::upgrade).try_for_each(|id| {
            id.engine().check(|checker| checker.orphan(Object::of(&*id)));
            id.close()
        })
    }

    pub(super) fn admit(&self, id: &Arc<Id<P>>) {
        lock(&self.ledger).members.insert(Arc::as_ptr(id).addr(), Arc::downgrade(id));
    }

    /// Lets go of an id that has moved, or has been destroyed with `stale` events unread.
    pub(super) fn dismiss(&self, id: &Arc<Id<P>>, stale: usize) {
        let mut ledger = lock(&self.ledger);
        ledger.members.remove(&Arc::as_ptr(id).addr());
        ledger.stale += stale;
        self.sweep(&mut ledger);
    }

    /// Queues an event. [`announce`](Self::announce) must follow.
    pub(super) fn push(
        &self,
        id: Arc<Id<P>>,
        listener: Option<Arc<Id<P>>>,
        event: ferroce_cm::Event,
        argument: u64,
    ) {
        id.unread.fetch_add(1, Relaxed);
        self.last_push.store(self.now().0, Relaxed);
        self.queue.push_quietly(Queued { id, listener, event, argument });
    }

    pub(super) fn announce(&self) {
        self.queue.announce();
    }

    /// Takes the chosen events out, in order.
    pub(super) fn extract(&self, choose: impl FnMut(&Queued<P>) -> bool) -> Vec<Queued<P>> {
        let events = self.queue.extract(choose);
        self.account_for(events.iter().map(|queued| &queued.id));
        events
    }

    fn read(&self, queued: Queued<P>, prepare: &mut impl FnMut(&Id<P>)) -> Option<Event<P>> {
        let id = Arc::clone(&queued.id);
        let event = Event::read(queued, prepare);
        self.account_for([&id]);
        event
    }

    fn account_for<'a>(&self, taken: impl IntoIterator<Item = &'a Arc<Id<P>>>) {
        for id in taken {
            id.unread.fetch_sub(1, Relaxed);
        }
        self.sweep(&mut lock(&self.ledger));
    }

    /// Discards the events of destroyed ids once they are half of the queue. So destroying many ids
    /// takes linear time, and still the descriptor is never readable for such events alone.
    fn sweep(&self, ledger: &mut Ledger<P>) {
        if ledger.stale > 0 && ledger.stale * 2 >= self.queue.waiting() {
            self.queue.extract(|queued| queued.id.is_destroyed());
            ledger.stale = 0;
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.queue.engine().check_process()
    }
}
