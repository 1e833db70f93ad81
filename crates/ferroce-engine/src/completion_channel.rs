//! Completion channels, which tell when a completion queue has something.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ferroce_check::{Kind, Object};
use ferroce_types::{Instant, Result};

use crate::lifetime::Lifetime;
use crate::{Context, Engine, EventQueue, EventSource, Invitation, Platform, lock};

/// How long a peer may take to give the token that it owes.
const PATIENCE: Duration = Duration::from_millis(200);

/// Tells which of its completion queues have fired.
pub struct CompletionChannel<P: Platform> {
    context: Arc<Context<P>>,
    events: EventQueue<P, Arc<EventSource>>,
    /// Those by which peers may raise its signal.
    invitations: Mutex<Vec<Weak<dyn Invitation>>>,
    pub(crate) lifetime: Lifetime,
}

/// The channels that a peer owes a token, each with when it is overdue.
pub(crate) struct WatchedChannels<P: Platform>(Mutex<VecDeque<Watched<P>>>);

type Watched<P> = (Instant, Weak<CompletionChannel<P>>);

impl<P: Platform> Default for WatchedChannels<P> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<P: Platform> Context<P> {
    /// Makes a completion channel.
    pub fn create_channel(self: &Arc<Self>) -> Result<Arc<CompletionChannel<P>>> {
        self.check_usable()?;
        let (context, events) = (Arc::clone(self), EventQueue::new(self.engine())?);
        let (invitations, lifetime) = Default::default();
        let channel = Arc::new(CompletionChannel { context, events, invitations, lifetime });
        self.engine()
            .check(|it| it.add(Object::of(&*channel), Kind::Channel, [Object::of(&**self)]));
        Ok(channel)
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
            self.context.engine().ended(self, self.lifetime.end("completion channel"))?;
        }
        Ok(())
    }

    /// Queues an event for `source` if `decide` says so, and with that whether a peer gives its
    /// token. The events must then be announced.
    pub(crate) fn fire_if(
        self: &Arc<Self>,
        source: &Arc<EventSource>,
        decide: impl FnOnce() -> Option<bool>,
    ) {
        let make = || {
            let is_owed = decide()?;
            source.unacknowledged.add();
            Some((Arc::clone(source), is_owed))
        };
        if self.events.push_quietly_if(make) {
            self.watch();
        }
    }

    /// Notes that a peer has got its signal.
    pub(crate) fn add_invitation(&self, invitation: &Arc<dyn Invitation>) {
        let mut invitations = lock(&self.invitations);
        if invitations.len() == invitations.capacity() {
            invitations.retain(|it| it.strong_count() > 0);
        }
        invitations.push(Arc::downgrade(invitation));
    }

    fn mend(&self) -> bool {
        // These may be the last holds on a link, so they outlast the locks.
        let mut called_off = Vec::new();
        self.events.mend(|| {
            called_off.extend(lock(&self.invitations).iter().filter_map(Weak::upgrade));
            called_off.iter().for_each(|it| it.call_off());
        })
    }

    fn watch(self: &Arc<Self>) {
        let engine = self.context.engine();
        let deadline = engine.platform().now() + PATIENCE;
        lock(&engine.watched_channels.0).push_back((deadline, Arc::downgrade(self)));
        engine.platform().wake_at(deadline);
    }
}

impl<P: Platform> Engine<P> {
    /// Gives the tokens that are overdue by `now`.
    pub(crate) fn mend_channels(&self, now: Instant) {
        let watched = &self.watched_channels.0;
        let next_due = || lock(watched).pop_front_if(|(deadline, _)| *deadline <= now);
        let due = std::iter::from_fn(next_due).filter_map(|(_, channel)| channel.upgrade());
        due.filter(|channel| channel.mend()).for_each(|channel| channel.watch());
        let next = lock(watched).front().map(|(deadline, _)| *deadline);
        next.into_iter().for_each(|deadline| self.platform().wake_at(deadline));
    }
}
