//! Reliable connections, blocking.

use std::io::IoSlice;
use std::time::Duration;

use super::operations::{Outcome, Ticket};
use super::terms::{Role, Terms};
use super::waiting::Side;
use super::{Message, Open, Options, Pipe, Procedure};
use crate::address::try_each;
use crate::cm::{EventKind, Id, Offer, PeerOffer};
use crate::error::require;
use crate::macros::debug_by;
use crate::sync::Timeout;
use crate::verbs::{QpType, SendRequest};
use crate::{Address, Batch, Buffer, RemoteMemory, Result, ToAddresses};

/// What a connection knows of its two ends.
pub(crate) struct Ends {
    pub local: Address,
    pub peer: Address,
    pub offer: PeerOffer,
}

impl Ends {
    pub(super) fn new(id: &Id, offer: PeerOffer) -> Result<Self> {
        Ok(Self { local: id.local_address()?, peer: id.peer_address()?, offer })
    }
}

/// Starts to connect. `options` are settled.
pub(crate) fn dial(address: Address, options: &Options) -> Result<Procedure<'_, (Open, Ends)>> {
    let (events, id) = options.create_id(QpType::Rc, options.source.unwrap_or(address))?;
    let mut waiting = None;
    Procedure::towards((events.clone(), id), options.source, address, options, move |id, event| {
        match event {
            EventKind::RouteResolved => {
                // Elsewhere the limit depends on the port space, and the connection manager knows it.
                if id.device()?.is_iwarp() {
                    check_private_data(Role::Client, &options.private_data)?;
                }
                let pipe = Pipe::new(id, Some(&events), &options.domain_for(id)?, options)?;
                let (pipe, role) = (waiting.insert(pipe), (!options.plain).then_some(Role::Client));
                let private_data = pipe.start(role, &options.private_data)?;
                // Only a lean end's receives depend on who answers.
                if options.plain || !pipe.own.is_lean() {
                    pipe.post_receives(!options.plain)?;
                }
                id.connect(&Offer::new().private_data(&private_data)).map(|()| None)
            }
            EventKind::Established(mut offer) => {
                let Some(pipe) = waiting.take() else { return Ok(None) };
                let terms = Terms::take(Role::Server, &mut offer).filter(|_| !options.plain);
                let ends = Ends::new(id, offer)?;
                Ok(Some((pipe.open(Role::Client, terms)?, ends)))
            }
            _ => Ok(None),
        }
    })
}

pub(super) fn check_private_data(role: Role, private_data: &[u8]) -> Result<()> {
    let (length, most) = (private_data.len(), role.private_bytes());
    require!(length <= most, "{length} bytes of private data are too many: {most} fit");
    Ok(())
}

/// The methods of a connection that never wait, for a type with `pipe()` and `ends`.
macro_rules! common_methods {
    () => {
        /// The address of this end.
        pub fn local_address(&self) -> $crate::Address {
            self.ends.local
        }

        /// The address of the other end.
        pub fn peer_address(&self) -> $crate::Address {
            self.ends.peer
        }

        /// The bytes that the peer sent as it connected or accepted, padded with zeros.
        pub fn private_data(&self) -> &[u8] {
            self.ends.offer.private_data()
        }

        /// The size of the largest message. With a ferroce peer, it is the smaller of the two ends'.
        pub fn max_message(&self) -> usize {
            self.pipe().max_message
        }

        /// Its protection domain, which also leads to its device.
        pub fn domain(&self) -> &$crate::verbs::ProtectionDomain {
            self.pipe().domain()
        }

        /// Its back end.
        pub fn backend(&self) -> &$crate::Backend {
            self.domain().context().device().backend()
        }

        /// Makes a buffer for [`read`](Self::read) and [`write`](Self::write). Reuse it.
        pub fn create_buffer(&self, capacity: usize) -> $crate::Result<$crate::Buffer> {
            self.domain().create_buffer(capacity)
        }

        /// What it has done so far.
        pub fn statistics(&self) -> $crate::Statistics {
            self.pipe().statistics()
        }

        /// Impairs the packets that this end sends from now on, and those of no other connection.
        ///
        /// On the kernel back end that is [`Unsupported`](crate::ErrorKind::Unsupported).
        pub fn set_faults(&self, faults: &$crate::faults::Faults) -> $crate::Result<()> {
            self.pipe().queue_pair.set_faults(faults)
        }

        /// Lets the peer use `memory` as `access` says, until the region is dropped.
        ///
        /// Send it the region's [`remote`](crate::MemoryRegion::remote). Its operations then
        /// complete with no call on this side.
        pub fn expose(
            &self,
            memory: &$crate::SharedMemory,
            access: $crate::Access,
        ) -> $crate::Result<$crate::MemoryRegion> {
            self.domain().register(memory, access)
        }

        /// Sends no more messages (half-close). The peer receives the rest, and then `None`.
        ///
        /// This end can still receive, and use the peer's memory. It does not wait. Only a ferroce
        /// peer can be told: with another it is [`Unsupported`](crate::ErrorKind::Unsupported).
        pub fn finish(&self) -> $crate::Result<()> {
            self.pipe().finish()
        }

        /// Ends the connection. Calls that are waiting return, and `receive` gives `None`.
        ///
        /// What has not arrived may be lost, in which case a ferroce peer gets an error. To tell
        /// one that nothing was, this blocks for a round trip, and at most for 0.1 s.
        pub fn disconnect(&self) {
            self.pipe().disconnect();
        }

        /// Ends the connection at once, as a crash would: this end and a ferroce peer get errors.
        pub fn abort(&self) {
            self.pipe().abort();
        }
    };
}
#[cfg(feature = "tokio")]
pub(crate) use common_methods;

/// A reliable connection: whole messages in order, and access to memory that the peer exposes.
///
/// Any number of threads may use it at once. Dropping it is [`close`](Self::close) with the result
/// ignored. An operation that fails at the peer ends the connection, as is the rule in RDMA.
pub struct Connection {
    pipe: Open,
    ends: Ends,
    send_timeout: Timeout,
    receive_timeout: Timeout,
}

impl Connection {
    /// Connects to a listener.
    pub fn connect(address: impl ToAddresses) -> Result<Self> {
        Self::connect_with(address, &Options::new())
    }

    /// Connects to a listener, with other settings than the defaults.
    pub fn connect_with(address: impl ToAddresses, options: &Options) -> Result<Self> {
        let options = options.settled()?;
        try_each(address.lookup()?, |address| {
            let connected = dial(address, &options).and_then(Procedure::run);
            connected.map(Self::new).map_err(|error| error.trying("connect to", address))
        })
    }

    pub(super) fn new((pipe, ends): (Open, Ends)) -> Self {
        Self { pipe, ends, send_timeout: Timeout::none(), receive_timeout: Timeout::none() }
    }

    /// Copies a message and starts it on its way. It waits only while the peer is far behind.
    ///
    /// If the message is lost with the connection, a later call says so.
    pub fn send(&self, message: &[u8]) -> Result<()> {
        if self.pipe.send_inline(message)? {
            return Ok(());
        }
        self.send_vectored(&[IoSlice::new(message)])
    }

    /// Like [`send`](Self::send), for one message that is gathered from `parts`.
    pub fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        self.pipe.wait(Side::Send, self.send_timeout.get(), || self.pipe.try_send(parts, None))
    }

    /// Starts up to 120 requests in order, with one completion, and does not wait for their end.
    ///
    /// They are READs, WRITEs and atomics. The last may also be a message, with or without
    /// immediate data, which is sent from a buffer or a region with no copy. This waits only for
    /// room, and then starts all or none.
    ///
    /// ```no_run
    /// # use ferroce::{Buffer, Connection, RemoteMemory, verbs::SendRequest};
    /// # fn put(connection: &Connection, value: Buffer, slot: RemoteMemory) -> ferroce::Result<()> {
    /// let pending = connection.start([SendRequest::write(value, slot), SendRequest::send(b"done")])?;
    /// let value = pending.wait()?.pop();
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn start<'a>(&self, batch: impl Batch<'a>) -> Result<Pending<'_>> {
        let (timeout, mut batch) = (self.send_timeout.get(), Some(batch));
        let ticket = self.pipe.wait(Side::Send, timeout, || self.pipe.try_start(&mut batch))?;
        Ok(Pending { ticket, timeout })
    }

    /// Waits for the next message.
    ///
    /// `None` says that the peer has finished or closed and that all it sent has been received, or
    /// that this end has [disconnected](Self::disconnect). A ferroce peer that ends in any other
    /// way gives an error. Another program cannot tell the two apart, so its end is always `None`.
    pub fn receive(&self) -> Result<Option<Message<'_>>> {
        self.pipe.wait(
            Side::Receive,
            self.receive_timeout.get(),
            #[inline(always)]
            || self.pipe.try_receive(),
        )
    }

    /// Fills `buffer`, to its length, from the start of `remote`, and gives it back (RDMA READ).
    pub fn read(&self, remote: RemoteMemory, buffer: Buffer) -> Result<Buffer> {
        self.start([SendRequest::read(buffer, remote)])?.outcome()?.into_buffer()
    }

    /// Copies `buffer` to the start of `remote`, and then gives it back (RDMA WRITE).
    pub fn write(&self, remote: RemoteMemory, buffer: Buffer) -> Result<Buffer> {
        self.start([SendRequest::write(buffer, remote)])?.outcome()?.into_buffer()
    }

    /// Atomically adds to the aligned word at the start of `remote`, and gives its old value.
    pub fn fetch_add(&self, remote: RemoteMemory, add: u64) -> Result<u64> {
        self.atomic(|word| SendRequest::fetch_add(word, remote, add))
    }

    /// Atomically stores `swap` in the aligned word at the start of `remote` if that holds
    /// `compare`, and gives its old value.
    pub fn compare_swap(&self, remote: RemoteMemory, compare: u64, swap: u64) -> Result<u64> {
        self.atomic(|word| SendRequest::compare_swap(word, remote, compare, swap))
    }

    /// Waits until all that was sent is in the peer's buffers.
    pub fn flush(&self) -> Result<()> {
        self.pipe.wait(Side::Send, self.send_timeout.get(), || self.pipe.try_flush())
    }

    /// Flushes, for at most [`Options::linger`], and ends the connection.
    pub fn close(self) -> Result<()> {
        self.pipe.close()
    }

    /// Waits until the peer has closed or the connection has ended, and fails if that was unclean.
    ///
    /// Messages that came before can still be received.
    pub fn closed(&self) -> Result<()> {
        self.pipe.wait(Side::Both, self.receive_timeout.get(), || self.pipe.try_closed())
    }

    /// Limits how long [`receive`](Self::receive) and [`closed`](Self::closed) wait. With zero they
    /// do not wait at all.
    ///
    /// After [`TimedOut`](crate::ErrorKind::TimedOut) the connection is as good as before.
    pub fn set_receive_timeout(&self, timeout: Option<Duration>) {
        self.receive_timeout.set(timeout);
    }

    /// Limits how long the other calls wait for room in the queue, and then for their outcome.
    ///
    /// A message that times out was not sent. An operation on the peer's memory may still happen.
    pub fn set_send_timeout(&self, timeout: Option<Duration>) {
        self.send_timeout.set(timeout);
    }

    common_methods!();

    fn pipe(&self) -> &Pipe {
        &self.pipe
    }

    fn atomic(&self, make: impl Fn(Buffer) -> SendRequest<'static>) -> Result<u64> {
        let timeout = self.send_timeout.get();
        let ticket = self.pipe.wait(Side::Send, timeout, || self.pipe.try_start_atomic(&make))?;
        Ok(Pending { ticket, timeout }.outcome()?.word)
    }
}

debug_by!(Connection: local_address, peer_address, backend);

/// Requests that have been [started](Connection::start).
///
/// If it is dropped they still run, and their buffers are dropped, or return to their pool, after.
pub struct Pending<'a> {
    ticket: Ticket<'a>,
    timeout: Option<Duration>,
}

impl Pending<'_> {
    /// Waits until all have succeeded, and gives back the buffers that they had, in order.
    #[inline]
    pub fn wait(self) -> Result<Vec<Buffer>> {
        self.outcome().map(Outcome::into_buffers)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn has_ended(&self) -> bool {
        self.ticket.has_ended()
    }

    #[inline]
    fn outcome(mut self) -> Result<Outcome> {
        self.ticket.pipe.wait(Side::Send, self.timeout, || self.ticket.try_finish())
    }
}

debug_by!(Pending<'_>);
