//! Reliable connections, blocking.

use std::time::Duration;

use super::sending::{Operation, Outcome};
use super::waiting::Side;
use super::{Message, Options, Pipe, Procedure};
use crate::address::try_each;
use crate::cm::{EventKind, Id, Offer, PeerOffer};
use crate::macros::debug_by;
use crate::sync::Timeout;
use crate::verbs::QpType;
use crate::{Address, Buffer, RemoteMemory, Result, ToAddresses};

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
pub(crate) fn dial(address: Address, options: &Options) -> Result<Procedure<'_, (Pipe, Ends)>> {
    let (events, id) = options.create_id(QpType::Rc)?;
    let mut waiting = None;
    Procedure::towards((events.clone(), id), options.source, address, options, move |id, event| {
        match event {
            EventKind::RouteResolved => {
                let pipe = Pipe::new(id, Some(&events), &options.domain_for(id)?, options)?;
                waiting.insert(pipe).start(options)?;
                id.connect(&Offer::new().private_data(&options.private_data))?;
                Ok(None)
            }
            EventKind::Established(offer) => {
                let Some(mut pipe) = waiting.take() else { return Ok(None) };
                pipe.ready(options, true);
                Ok(Some((pipe, Ends::new(id, offer)?)))
            }
            _ => Ok(None),
        }
    })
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

        /// The size of the largest message.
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

        /// Ends the connection at once. Calls that are waiting return, and what has not arrived
        /// may be lost.
        pub fn disconnect(&self) {
            self.pipe().disconnect();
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
    pipe: Pipe,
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

    pub(super) fn new((pipe, ends): (Pipe, Ends)) -> Self {
        Self { pipe, ends, send_timeout: Timeout::none(), receive_timeout: Timeout::none() }
    }

    /// Copies a message and starts it on its way. It waits only while the peer is far behind.
    ///
    /// If the message is lost with the connection, a later call says so.
    #[inline]
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.pipe.wait(Side::Send, self.send_timeout.get(), || self.pipe.try_send(message, None))
    }

    /// Waits for the next message. `None` says that the connection has ended, and none is left.
    #[inline]
    pub fn receive(&self) -> Result<Option<Message<'_>>> {
        self.pipe.wait(Side::Receive, self.receive_timeout.get(), || self.pipe.try_receive())
    }

    /// Fills `buffer`, to its length, from the start of `remote`, and gives it back (RDMA READ).
    pub fn read(&self, remote: RemoteMemory, buffer: Buffer) -> Result<Buffer> {
        self.operate(remote, Operation::Read(buffer))?.into_buffer()
    }

    /// Copies `buffer` to the start of `remote`, and then gives it back (RDMA WRITE).
    pub fn write(&self, remote: RemoteMemory, buffer: Buffer) -> Result<Buffer> {
        self.operate(remote, Operation::Write(buffer))?.into_buffer()
    }

    /// Atomically adds to the aligned word at the start of `remote`, and gives its old value.
    pub fn fetch_add(&self, remote: RemoteMemory, add: u64) -> Result<u64> {
        Ok(self.operate(remote, Operation::FetchAdd(add))?.word)
    }

    /// Atomically stores `swap` in the aligned word at the start of `remote` if that holds
    /// `compare`, and gives its old value.
    pub fn compare_swap(&self, remote: RemoteMemory, compare: u64, swap: u64) -> Result<u64> {
        Ok(self.operate(remote, Operation::CompareSwap(compare, swap))?.word)
    }

    /// Waits until all that was sent is in the peer's buffers.
    pub fn flush(&self) -> Result<()> {
        self.pipe.wait(Side::Send, self.send_timeout.get(), || self.pipe.try_flush())
    }

    /// Flushes, for at most [`Options::linger`], and ends the connection.
    pub fn close(self) -> Result<()> {
        self.pipe.close()
    }

    /// Limits how long [`receive`](Self::receive) waits. With zero it does not wait at all.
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

    fn operate(&self, remote: RemoteMemory, operation: Operation) -> Result<Outcome> {
        let (pipe, timeout, mut operation) = (&self.pipe, self.send_timeout.get(), Some(operation));
        let ticket = pipe.wait(Side::Send, timeout, || pipe.try_start(remote, &mut operation))?;
        pipe.wait(Side::Send, timeout, || ticket.try_finish())
    }
}

debug_by!(Connection: local_address, peer_address, backend);
