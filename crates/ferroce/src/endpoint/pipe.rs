//! A queue pair with its buffers, and what is known of its connection.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Condvar, Mutex, OnceLock};
use std::time::Duration;

use ferroce_engine::BriefLock;

use super::Options;
use super::sending::Sending;
use super::spin::Spinner;
use super::waiting::Side;
use crate::cm::{EventChannel, EventKind, Id};
use crate::verbs::{
    CompletionQueue, ProtectionDomain, QpAttributes, QpOptions, QpType, QueuePair, ROUTE_HEADER,
};
use crate::{Error, ErrorKind, Result};

/// What most adapters take inline.
const INLINE_BYTES: u32 = 220;
/// 0.12 ms, in place of the 655 ms that a sender would pause when the receiver falls behind.
const RNR_TIMER: u8 = 7;

/// Carries the messages of a connection or a datagram endpoint. Flow control is the transport's.
pub(crate) struct Pipe {
    pub(super) id: Id,
    /// A connection's events. Only [`absorb`](Self::absorb) reads them.
    pub events: Option<EventChannel>,
    pub queue_pair: QueuePair,
    pub(super) sends: CompletionQueue,
    pub(super) receives: CompletionQueue,
    pub(super) sending: BriefLock<Sending>,
    pub max_message: usize,
    pub(super) spinner: Spinner,
    pub linger: Duration,
    pub(super) established: AtomicBool,
    /// Set once the queue pair is in the error state, so that nothing more will succeed.
    pub(super) over: AtomicBool,
    pub(super) failure: OnceLock<Error>,
    pub(super) has_sleeper: Mutex<bool>,
    pub(super) woken: Condvar,
}

impl Pipe {
    /// Makes the queue pair, which [`start`](Self::start) then hands to the id.
    pub(super) fn new(
        id: &Id,
        events: Option<&EventChannel>,
        domain: &ProtectionDomain,
        options: &Options,
    ) -> Result<Self> {
        let (channel, depth) = (domain.context().create_completion_channel()?, options.queue_depth);
        let sends = channel.create_completion_queue(depth, 0)?;
        let receives = channel.create_completion_queue(depth, 0)?;
        let shape = QpOptions::new(id.qp_type(), &sends).receive_completions(&receives);
        let shape = shape.send_requests(depth).receive_requests(depth);
        let queue_pair = domain
            .create_queue_pair(&shape.clone().inline_bytes(INLINE_BYTES))
            .or_else(|_| domain.create_queue_pair(&shape))?;
        Ok(Self {
            id: id.clone(),
            events: events.cloned(),
            queue_pair,
            sends,
            receives,
            sending: BriefLock::new(Sending::new(domain, options)?),
            max_message: options.max_message,
            spinner: Spinner::new(options.spin),
            // There is nothing to wait for until the handshake is under way.
            linger: Duration::ZERO,
            established: AtomicBool::new(false),
            over: AtomicBool::new(false),
            failure: OnceLock::new(),
            has_sleeper: Mutex::new(false),
            woken: Condvar::new(),
        })
    }

    /// Takes the queue pair out of RESET, and posts the receives.
    pub(super) fn start(&self, options: &Options) -> Result<()> {
        let (count, size) = (options.queue_depth as usize, self.header() + self.max_message);
        let buffers = self.domain().create_buffers(count, size)?;
        self.id.take(&self.queue_pair, None)?;
        buffers.into_iter().try_for_each(|buffer| Ok(self.queue_pair.post_receive(0, buffer)?))
    }

    /// To be called once the queue pair is in RTS. A passive one may not send yet.
    pub(super) fn ready(&mut self, options: &Options, established: bool) {
        self.linger = options.linger;
        *self.established.get_mut() = established;
        if self.queue_pair.qp_type() == QpType::Rc
            && let Err(error) =
                self.queue_pair.modify(&QpAttributes::new().with_min_rnr_timer(RNR_TIMER))
        {
            tracing::debug!("a slow receiver will make its peer pause for long: {error}");
        }
    }

    pub fn domain(&self) -> &ProtectionDomain {
        self.queue_pair.domain()
    }

    /// The bytes before the payload in a receive buffer.
    #[inline]
    pub(super) fn header(&self) -> usize {
        if self.events.is_some() { 0 } else { ROUTE_HEADER }
    }

    pub(super) fn handle_events(&self) -> Result<()> {
        let Some(events) = &self.events else { return Ok(()) };
        while let Some(event) = events.poll()? {
            match event.into_result() {
                Ok(EventKind::Established(_)) => self.established.store(true, Release),
                Ok(EventKind::Disconnected) => self.disconnect(),
                Ok(_) => {}
                Err(error) => self.fail(error),
            }
        }
        Ok(())
    }

    /// Tells the peer, and flushes the queue pair, which wakes whoever waits on it.
    pub fn disconnect(&self) {
        if self.is_over() {
            return;
        }
        if self.events.is_some()
            && let Err(error) = self.id.disconnect()
        {
            tracing::debug!("disconnecting: {error}");
        }
        self.over.store(true, Release);
    }

    pub(super) fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
        self.disconnect();
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.over.load(Acquire)
    }

    /// Why nothing more can be sent.
    #[cold]
    pub(super) fn ending(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(|| match self.events {
            Some(_) => Error::new(ErrorKind::Disconnected, "the connection has ended"),
            None => Error::new(ErrorKind::NoDevice, "the endpoint's device is gone"),
        })
    }

    /// Waits, for at most the linger time, until what was sent has arrived. Then disconnects.
    pub fn close(&self) -> Result<()> {
        let flushed = self.wait(Side::Send, Some(self.linger), || self.try_flush());
        self.disconnect();
        flushed
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if !self.linger.is_zero()
            && !self.is_over()
            && let Err(error) = self.close()
        {
            tracing::debug!("the last messages may not have arrived: {error}");
        }
    }
}
