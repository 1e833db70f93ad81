//! A queue pair with its buffers, and what is known of its connection.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::time::Duration;

use ferroce_cm::Driving;

use super::closing::Open;
use super::receiving::Receiving;
use super::sending::Sending;
use super::terms::{Role, SPARE, Terms, Trailer};
use super::{Options, registry};
use crate::cm::{Ece, EventChannel, EventKind, Id};
use crate::sync::Birth;
use crate::verbs::{
    BufferPool, ProtectionDomain, QpOptions, QpType, QueuePair, ROUTE_HEADER, Receive,
    ReceiveQueue, RequestLock, SendQueue,
};
use crate::{Error, ErrorKind, Result};

/// What most adapters take inline, and what nearly all do.
pub(super) const INLINE_BYTES: [u32; 2] = [220, 64];
/// 0.12 ms, in place of the 655 ms that a sender would pause when the receiver falls behind.
const RNR_TIMER: u8 = 7;
/// The least size of a connection's send queue, if it is lean and if not.
const REQUESTS: [u32; 2] = [126, 254];

/// Carries the messages of a connection or a datagram endpoint.
///
/// Its locks are taken in this order: `has_sleeper`, `receiving`, `sending`.
pub(crate) struct Pipe {
    pub(super) id: Id,
    /// A connection's events. Only [`absorb`](Self::absorb) reads them.
    pub events: Option<EventChannel>,
    pub queue_pair: QueuePair,
    pub(super) receives: ReceiveQueue,
    pub(super) receive_buffers: Option<BufferPool>,
    pub(super) sending: RequestLock<Sending>,
    pub(super) receiving: RequestLock<Receiving>,
    pub(super) own: Terms,
    /// `None` on a plain connection, whose flow control is the transport's, and for datagrams.
    pub(super) peer: Option<Terms>,
    /// The largest message that it sends.
    pub max_message: usize,
    pub(super) depth: u32,
    /// Whether messages wait in unregistered memory, and the pump's thread moves them on.
    pub is_pumped: bool,
    pub(super) credits: Credits,
    pub spinner: ferroce_host::Spinner,
    pub(super) spin: Duration,
    pub linger: Duration,
    pub(super) established: AtomicBool,
    /// Whether the peer has said that it reads no more.
    pub(super) peer_has_closed: AtomicBool,
    /// Whether the program ended it while it stood.
    pub(super) was_ended_here: AtomicBool,
    /// Set once the queue pair has stopped, so that nothing more will succeed.
    over: AtomicBool,
    pub(super) failure: OnceLock<Error>,
    pub(super) has_sleeper: Mutex<bool>,
    pub(super) woken: Condvar,
    #[cfg(feature = "tokio")]
    pub tasks: tokio::sync::Notify,
    pub birth: Birth,
    pub(super) this: Weak<Self>,
}

/// Counts since the start, which wrap around. A credit stands for one receive.
#[derive(Default)]
pub(super) struct Credits {
    /// What the peer has given.
    pub granted: AtomicU32,
    /// What this end can give, and how much of that the peer has been told.
    pub freed: AtomicU32,
    pub told: AtomicU32,
}

impl Pipe {
    /// Makes the queue pair, which [`start`](Self::start) then hands to the id.
    pub(super) fn new(
        id: &Id,
        events: Option<&EventChannel>,
        domain: &ProtectionDomain,
        options: &Options,
    ) -> Result<Self> {
        let (context, depth) = (domain.context(), options.queue_depth);
        let most = context.attributes().max_work_requests;
        let budget = if events.is_some() { options.budget(id.backend()) } else { usize::MAX };
        // The terms may round the depth up to twice as much, and need 2.5 receives for each.
        let own = Terms::new(options.max_message, depth.min(most / 6).max(1), budget);
        let (requests, receives) = match events {
            Some(_) if own.is_lean() => (REQUESTS[0], depth.max(own.receives())),
            Some(_) => (REQUESTS[1].max(depth + SPARE), depth.max(own.receives())),
            None => (depth + SPARE, depth),
        };
        let (channel, requests) = (context.create_completion_channel()?, requests.min(most));
        let sends = channel.create_completion_queue(requests, 0)?;
        let receive_completions = channel.create_completion_queue(receives, 0)?;
        let shape = QpOptions::new(id.qp_type(), &sends).receive_completions(&receive_completions);
        let shape = shape.send_requests(requests).receive_requests(receives).send_sges(2);
        let create = |bytes| domain.create_queue_pair(&shape.clone().inline_bytes(bytes));
        let inline = INLINE_BYTES[usize::from(own.is_lean())..].iter();
        let queue_pair = inline.flat_map(|&it| create(it)).next().map_or_else(|| create(0), Ok)?;
        let queue = SendQueue::new(&queue_pair, sends, requests as usize);
        Ok(Self {
            id: id.clone(),
            events: events.cloned(),
            receives: ReceiveQueue::new(&queue_pair, receive_completions),
            queue_pair,
            receive_buffers: None,
            sending: RequestLock::new(Sending::new(queue)),
            receiving: RequestLock::default(),
            own,
            peer: None,
            max_message: options.max_message,
            depth,
            is_pumped: false,
            credits: Credits::default(),
            spinner: Default::default(),
            spin: options.spin,
            linger: options.linger,
            established: AtomicBool::new(false),
            peer_has_closed: AtomicBool::new(false),
            was_ended_here: AtomicBool::new(false),
            over: AtomicBool::new(false),
            failure: OnceLock::new(),
            has_sleeper: Mutex::new(false),
            woken: Condvar::new(),
            #[cfg(feature = "tokio")]
            tasks: tokio::sync::Notify::new(),
            birth: Birth::now(),
            this: Weak::new(),
        })
    }

    /// Takes the queue pair out of RESET. Gives the private data to connect or accept with, in a
    /// `role` if it is to offer its terms.
    pub(super) fn start(&self, role: Option<Role>, private_data: &[u8]) -> Result<Vec<u8>> {
        let (ece, private_data) = match role {
            Some(role) => self.own.emit(role, self.is_iwarp(), private_data),
            None => (Ece::default(), private_data.to_vec()),
        };
        let driving = Driving { ece, min_rnr_timer: Some(RNR_TIMER), access: None };
        self.id.take(&self.queue_pair, driving).map(|()| private_data)
    }

    /// Posts the receives, unless it has: those of its terms, or those of a plain connection.
    pub(super) fn post_receives(&mut self, by_terms: bool) -> Result<()> {
        if self.receive_buffers.is_some() {
            return Ok(());
        }
        let (count, size) = if by_terms {
            (self.own.receives(), self.own.buffer_bytes())
        } else if self.own.is_lean() && !self.is_iwarp() {
            // The peer's transport waits for a receive.
            let fit = self.own.receives() as usize * self.own.buffer_bytes() / self.own.max_message;
            ((fit as u32).clamp(1, self.depth), self.own.max_message)
        } else {
            (self.depth, self.header() + self.own.max_message)
        };
        let pool = self
            .receive_buffers
            .insert(self.queue_pair.domain().create_pool(count as usize, size)?);
        (0..count).try_for_each(|_| self.receives.post(Receive::new(pool.take()?)))
    }

    /// To be called once the queue pair is in RTS, with the terms of a ferroce peer.
    ///
    /// A server may not send yet. It gets its credits in the client's first SEND, so that a client
    /// may post its receives late, and speaks first as iWARP demands.
    pub(super) fn open(mut self, role: Role, peer: Option<Terms>) -> Result<Open> {
        self.post_receives(peer.is_some())?;
        *self.established.get_mut() = role == Role::Client;
        self.is_pumped = self.own.is_lean() || peer.is_some_and(Terms::is_lean);
        *self.has_sleeper.get_mut().unwrap_or_else(|it| it.into_inner()) = self.is_pumped;
        self.peer = peer;
        if let Some(peer) = peer {
            self.max_message =
                self.max_message.min(peer.max_message).min((1 << 31) - Trailer::BYTES);
            *self.credits.freed.get_mut() = self.own.window();
            match role {
                Role::Client => *self.credits.granted.get_mut() = peer.window(),
                Role::Server => *self.credits.told.get_mut() = self.own.window(),
            }
        }
        let pipe = Arc::new_cyclic(|this| {
            self.this = this.clone();
            self
        });
        pipe.advance(&mut pipe.sending.lock())?;
        registry::enter(&pipe)?;
        Ok(Open::new(pipe))
    }

    pub fn domain(&self) -> &ProtectionDomain {
        self.queue_pair.domain()
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.domain().context().device().is_iwarp()
    }

    /// The bytes before the payload in a receive buffer.
    #[inline]
    pub(super) fn header(&self) -> usize {
        if self.queue_pair.qp_type() == QpType::Ud { ROUTE_HEADER } else { 0 }
    }

    /// Says whether there were any.
    pub(super) fn handle_events(&self) -> Result<bool> {
        let (Some(events), mut any) = (&self.events, false) else { return Ok(false) };
        while let Some(event) = events.poll()? {
            any = true;
            match event.into_result() {
                Ok(EventKind::Established(_)) if self.peer.is_none() => {
                    self.established.store(true, Release);
                }
                Ok(EventKind::Disconnected) => self.cut(),
                Ok(_) => {}
                Err(error) => self.fail(error),
            }
        }
        Ok(any)
    }

    /// Disconnects, and flushes the queue pair, which wakes whoever waits on it.
    pub fn cut(&self) {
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

    #[cold]
    pub(super) fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
        self.cut();
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.over.load(Acquire)
    }

    /// Why nothing more can be sent.
    #[cold]
    pub(super) fn ending(&self) -> Error {
        let failure = self.failure.get().filter(|_| !self.peer_has_closed.load(Acquire));
        failure.cloned().unwrap_or_else(|| match self.events {
            Some(_) => Error::new(ErrorKind::Disconnected, "the connection has ended"),
            None => Error::new(ErrorKind::NoDevice, "the endpoint's device is gone"),
        })
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        registry::leave(self);
    }
}
