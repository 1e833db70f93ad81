//! An open device.

use std::sync::Arc;

use ferroce_check::Object;
use ferroce_types::{AsyncEventKind, Result, ensure};

use crate::inventory::Inventory;
use crate::lifetime::Quota;
use crate::{AsyncEvent, Device, Engine, EventQueue, EventSource, Platform};

/// A program that never reads its port events must not grow without bound.
const MOST_PORT_EVENTS: usize = 1024;

/// An open device: the parent of all verbs objects.
pub struct Context<P: Platform> {
    engine: Arc<Engine<P>>,
    device: Arc<Device>,
    events: EventQueue<P, AsyncEvent>,
    pub(crate) inventory: Inventory,
    pub(crate) domains: Quota,
    pub(crate) completion_queues: Quota,
    pub(crate) shared_queues: Quota,
    pub(crate) address_handles: Quota,
}

impl<P: Platform> Context<P> {
    pub(crate) fn new(engine: &Arc<Engine<P>>, device: &Arc<Device>) -> Result<Self> {
        Ok(Self {
            engine: Arc::clone(engine),
            device: Arc::clone(device),
            events: EventQueue::new(engine)?,
            inventory: Inventory::default(),
            domains: Quota::default(),
            completion_queues: Quota::default(),
            shared_queues: Quota::default(),
            address_handles: Quota::default(),
        })
    }

    /// The engine that it belongs to.
    #[inline]
    pub fn engine(&self) -> &Arc<Engine<P>> {
        &self.engine
    }

    /// The device that it is on.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Its asynchronous events.
    pub fn events(&self) -> &EventQueue<P, AsyncEvent> {
        &self.events
    }

    /// Fails in a forked child, and once the device is gone.
    pub fn check_usable(&self) -> Result<()> {
        self.engine.check_process()?;
        ensure!(!self.device.is_removed(), EIO, "device {} is gone", self.device.name());
        Ok(())
    }

    /// Stops the queue pairs that were left on it, so that no peer can reach its memory.
    pub fn close(self: &Arc<Self>) {
        if self.engine.check_process().is_ok() {
            if !self.device.is_removed() {
                self.engine.check(|checker| checker.close(Object::of(&**self)));
            }
            let queue_pairs = self.engine.all_queue_pairs().into_iter();
            queue_pairs.filter(|qp| Arc::ptr_eq(qp.context(), self)).for_each(|qp| qp.abandon());
        }
    }

    pub(crate) fn raise(&self, kind: AsyncEventKind, source: Option<&Arc<EventSource>>) {
        match source {
            Some(source) => source.unacknowledged.add(),
            None if kind != AsyncEventKind::DeviceFatal
                && self.events.waiting() >= MOST_PORT_EVENTS =>
            {
                return;
            }
            None => {}
        }
        tracing::debug!("{}: asynchronous event {kind:?}", self.device.name());
        self.events.push(AsyncEvent { kind, source: source.cloned() });
    }

    /// Discards the unread events of an object, and waits until the rest are acknowledged.
    pub(crate) fn settle_events(&self, object: Object, source: &Arc<EventSource>, what: &str) {
        let about_it =
            |event: &AsyncEvent| event.source.as_ref().is_some_and(|its| Arc::ptr_eq(its, source));
        source.unacknowledged.acknowledge(self.events.extract(about_it).len() as u64);
        if self.engine.patience().is_some_and(|time| source.unacknowledged.outlasts(time)) {
            let detail = format_args!("destroying a {what} waits for an event to be acknowledged");
            self.engine.check(|checker| checker.report_unacknowledged(object, detail));
        }
        let wait = || source.unacknowledged.wait(format_args!("destroying a {what}"));
        self.engine.platform().idle(wait);
    }
}
