//! An open device, and its asynchronous events.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::ledger::Ledger;
use super::{
    AsyncEventKind, CompletionChannel, CompletionQueue, Device, DeviceAttributes, PortAttributes,
    ProtectionDomain,
};
use crate::Result;
use crate::backend::{Raw, on};
use crate::error::require;
use crate::macros::debug_by;
use crate::sync::{Deadline, PerProcess, lock, wait_for};

/// An open device (`ibv_context`). Its descriptor is readable while it has an [`AsyncEvent`].
#[derive(Clone)]
pub struct Context(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub raw: Raw!(Context),
    device: Device,
    attributes: DeviceAttributes,
    /// What shared receive queues hold, which may complete on any of the context's queues.
    pub shared_receives: Ledger,
}

impl Context {
    pub(super) fn new(device: &Device, raw: Raw!(Context)) -> Result<Self> {
        let (device, attributes) = (device.clone(), on!(&raw, |context| context.attributes()?));
        Ok(Self(Arc::new(Inner { raw, device, attributes, shared_receives: Ledger::shared() })))
    }

    /// The context that all ids on `device` share.
    pub(crate) fn for_ids(device: &Device) -> Result<Self> {
        static OPEN: PerProcess<Mutex<Vec<Weak<Inner>>>> = PerProcess::new();
        let mut open = lock(OPEN.get_or_init(Default::default));
        open.retain(|context| context.strong_count() > 0);
        if let Some(found) = open.iter().filter_map(Weak::upgrade).find(|it| it.device == *device) {
            return Ok(Self(found));
        }
        let context = device.open()?;
        open.push(Arc::downgrade(&context.0));
        Ok(context)
    }

    /// The device that it was opened on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The device's limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    /// The present state of a port. Ports are numbered from 1.
    pub fn port(&self, number: u8) -> Result<PortAttributes> {
        let (name, ports) = (self.device().name(), self.attributes().ports);
        require!((1..=ports).contains(&number), "{name} has ports 1 to {ports}, not {number}");
        Ok(on!(&self.0.raw, |context| context.port(number))?)
    }

    /// Makes a protection domain.
    pub fn create_domain(&self) -> Result<ProtectionDomain> {
        let raw = on!(&self.0.raw, |context, wrap| wrap(context.create_domain()?));
        Ok(ProtectionDomain::new(self, raw))
    }

    /// Makes a completion queue for at least `capacity` completions, with a channel of its own.
    pub fn create_completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        let queue = self.create_completion_channel()?.create_completion_queue(capacity, 0);
        queue.map(CompletionQueue::owning_its_channel)
    }

    /// The same, for completions that have a [timestamp](super::Completion::timestamp).
    pub fn create_timestamped_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        let queue = self.create_completion_channel()?.create_timestamped_queue(capacity, 0);
        queue.map(CompletionQueue::owning_its_channel)
    }

    /// Makes a channel, through which one descriptor serves many completion queues.
    pub fn create_completion_channel(&self) -> Result<CompletionChannel> {
        let raw = on!(&self.0.raw, |context, wrap| wrap(context.create_channel()?));
        Ok(CompletionChannel::new(self, raw))
    }

    /// The next asynchronous event, if there is one. It needs no acknowledgement.
    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        Ok(on!(&self.0.raw, |context| context.poll_event())?)
    }

    /// Waits for the next asynchronous event, for at most `timeout`.
    pub fn wait_event(&self, timeout: Option<Duration>) -> Result<AsyncEvent> {
        wait_for(self.as_fd(), Deadline::after(timeout), "a device event", || self.poll_event())
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        on!(&self.0.raw, |context| context.descriptor())
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}

debug_by!(Context: device);

/// Something that happened outside any work request (`ibv_async_event`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// What happened.
    pub kind: AsyncEventKind,
    /// What it happened to.
    pub subject: Subject,
}

/// What an [`AsyncEvent`] happened to. Objects are named by the token that they were made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    /// The whole device.
    Device,
    /// The port of this number.
    Port(u8),
    /// A completion queue.
    CompletionQueue(usize),
    /// A queue pair.
    QueuePair(usize),
    /// A shared receive queue.
    SharedReceiveQueue(usize),
}

pub(crate) enum SubjectKind {
    Device,
    Port,
    CompletionQueue,
    QueuePair,
    SharedReceiveQueue,
}

impl SubjectKind {
    pub fn of(event: AsyncEventKind) -> Self {
        use AsyncEventKind::*;
        match event {
            CqError => Self::CompletionQueue,
            SrqError | SrqLimitReached => Self::SharedReceiveQueue,
            QpFatal | QpRequestError | QpAccessError | CommunicationEstablished => Self::QueuePair,
            SendQueueDrained | PathMigrated | PathMigrationError | LastWqeReached => {
                Self::QueuePair
            }
            PortActive | PortError | LidChange | PkeyChange | GidChange => Self::Port,
            SubnetManagerChange | ClientReregister => Self::Port,
            _ => Self::Device,
        }
    }
}
