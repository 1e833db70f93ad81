//! Events: what reading one does, and waiting for their acknowledgement.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use ferroce_check::Object;
use ferroce_cm::EventDetail;
use ferroce_types::cm::EventKind;
use ferroce_types::{Error, Result};

use super::Id;
use super::channel::Queued;
use super::id::Entry;
use super::world::World;
use crate::{Platform, lock};

/// Another thread is often just about to acknowledge, so a shorter wait is not logged.
const USUAL_WAIT: Duration = Duration::from_millis(20);

/// Something that happened to an id (`rdma_cm_event`).
pub struct Event<P: Platform> {
    /// The id. In a connection request it is new, and the program must destroy it.
    pub id: Arc<Id<P>>,
    /// The listener that a connection request came to.
    pub listener: Option<Arc<Id<P>>>,
    /// What happened.
    pub kind: EventKind,
    /// 0, a negated errno, a reject reason or a SIDR status.
    pub status: i32,
    /// The peer's or the group's parameters. A group's token is the one given to [`Id::join`].
    pub detail: EventDetail,
    /// The peer's private data, at its field's full size. Empty if the event has none.
    pub private_data: Vec<u8>,
    /// The peer's vendor options, in a request or a reply.
    pub ece: ferroce_types::cm::Ece,
    /// What was given to [`Id::write_event`].
    pub argument: u64,
    /// What went wrong, in plain words, if something did.
    pub cause: Option<String>,
    /// Whether it was a success until acting on it failed. librdmacm then reports status -1.
    pub failed_on_reading: bool,
    /// Acknowledges the event when dropped.
    pub unacknowledged: Unacknowledged<P>,
}

/// Stands for an event that has been read. Destroying its id waits until this is dropped.
pub struct Unacknowledged<P: Platform> {
    id: Arc<Id<P>>,
    item: Item,
}

/// An event that has been read, with the serial number of its multicast membership.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Item {
    kind: EventKind,
    group: Option<u64>,
}

/// An id's events that have been read and not acknowledged.
#[derive(Default)]
pub(super) struct Outstanding {
    /// The events, and how many threads wait for them.
    state: Mutex<(Vec<Item>, usize)>,
    changed: Condvar,
}

impl<P: Platform> Event<P> {
    /// Acts on an event. `None` if the program is not to see it.
    pub(super) fn read(queued: Queued<P>, prepare: &mut impl FnMut(&Id<P>)) -> Option<Self> {
        let Queued { id, listener, mut event, argument } = queued;
        let group = match event.detail {
            EventDetail::Multicast { token, .. } => Some(token),
            _ => None,
        };
        // This comes first: it keeps what `prepare` looks at from being destroyed.
        let unacknowledged =
            Unacknowledged::new(listener.as_ref().unwrap_or(&id), event.kind, group)?;
        prepare(&id);
        let outcome = id.with(|machine, world, entry| Ok(entry.react(machine, world, &mut event)));
        let failure = match outcome.ok()? {
            Ok(true) => None,
            Ok(false) => return None,
            Err(error) => Some(error),
        };
        if listener.is_some() {
            id.introduce();
        }
        let failed_on_reading = failure.is_some();
        if let Some(error) = failure {
            fail(&mut event, &error);
        }
        let ferroce_cm::Event { kind, status, detail, private_data, ece, cause, .. } = event;
        Some(Self {
            id,
            listener,
            kind,
            status,
            detail,
            private_data,
            ece,
            argument,
            cause,
            failed_on_reading,
            unacknowledged,
        })
    }
}

fn fail(event: &mut ferroce_cm::Event, error: &Error) {
    event.kind = match event.kind {
        EventKind::MulticastJoin => EventKind::MulticastError,
        _ => EventKind::ConnectError,
    };
    event.status = -error.errno().0;
    event.cause = Some(error.cause().to_owned());
    tracing::warn!("id {}: {:?}: {error}", event.id.0, event.kind);
}

impl<P: Platform> Entry<P> {
    /// Returns whether the program is to see the event.
    fn react(
        &mut self,
        machine: &mut ferroce_cm::Manager,
        world: &mut World<'_, P>,
        event: &mut ferroce_cm::Event,
    ) -> Result<bool> {
        match event.kind {
            EventKind::ConnectRequest => {
                machine.handle_request_read(event.id);
                self.remote_ece = event.ece;
            }
            EventKind::ConnectResponse if self.queue_pair.is_none() => self.remote_ece = event.ece,
            EventKind::ConnectResponse => {
                self.finish_connecting(machine, world, event.ece)?;
                event.kind = EventKind::Established;
            }
            EventKind::Rejected | EventKind::Disconnected if self.failed_to_connect => {
                return Ok(false);
            }
            EventKind::Rejected => self.abandon_queue_pair(),
            EventKind::MulticastJoin | EventKind::MulticastError => return self.joined(event),
            _ => {}
        }
        Ok(true)
    }
}

impl<P: Platform> Unacknowledged<P> {
    /// `None` if the id has been destroyed.
    fn new(id: &Arc<Id<P>>, kind: EventKind, group: Option<u64>) -> Option<Self> {
        let item = Item { kind, group };
        // Checked under the lock that `wait` takes, so a destroyer either sees it or is seen.
        let mut state = lock(&id.outstanding.state);
        (!id.is_destroyed()).then(|| {
            state.0.push(item);
            Self { id: Arc::clone(id), item }
        })
    }
}

impl<P: Platform> Drop for Unacknowledged<P> {
    fn drop(&mut self) {
        if self.id.engine().platform().is_inherited() {
            return;
        }
        let (items, waiters) = &mut *lock(&self.id.outstanding.state);
        if let Some(index) = items.iter().rposition(|item| *item == self.item) {
            items.swap_remove(index);
        }
        if *waiters > 0 {
            self.id.outstanding.changed.notify_all();
        }
    }
}

impl<P: Platform> Id<P> {
    /// Blocks `call` until the events that have been read are acknowledged: all, or one group's.
    pub(super) fn await_acknowledgements(&self, call: &str, group: Option<u64>) {
        let blocking = |item: &&Item| group.is_none() || item.group == group;
        let mut state = lock(&self.outstanding.state);
        if let Some(time) = self.engine().patience() {
            let pending = |state: &mut (Vec<Item>, _)| state.0.iter().any(|item| blocking(&item));
            state.1 += 1;
            let waited = self.outstanding.changed.wait_timeout_while(state, time, pending);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.1 -= 1;
            if let Some(Item { kind, .. }) = state.0.iter().find(blocking) {
                let detail =
                    format_args!("a CM id's {call} waits for rdma_ack_cm_event of {kind:?}");
                self.engine().check(|it| it.report_unacknowledged(Object::of(self), detail));
            }
        }
        let (changed, mut patient) = (&self.outstanding.changed, true);
        state.1 += 1;
        while let Some(item) = state.0.iter().find(blocking) {
            if std::mem::take(&mut patient) {
                let pending =
                    |state: &mut (Vec<Item>, _)| state.0.iter().any(|item| blocking(&item));
                let waited = changed.wait_timeout_while(state, USUAL_WAIT, pending);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
            } else {
                tracing::warn!("{self}: {call} waits until event {:?} is acknowledged", item.kind);
                let waited = self.engine().platform().idle(|| changed.wait(state));
                state = waited.unwrap_or_else(PoisonError::into_inner);
            }
        }
        state.1 -= 1;
    }
}
