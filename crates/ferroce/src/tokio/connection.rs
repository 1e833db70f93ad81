//! Reliable connections.

use std::io::IoSlice;

use super::ToAddresses;
use super::address::try_each;
use super::driver::{Driver, Lingering, run};
use crate::endpoint::{Ends, Open, Outcome, Pipe, Side, Ticket, common_methods, dial};
use crate::macros::debug_by;
use crate::verbs::SendRequest;
use crate::{Batch, Buffer, Message, Options, RemoteMemory, Result};

/// The asynchronous form of [`crate::Connection`]. Any number of tasks may use it at once.
///
/// Dropping it does not block: a task sees the last messages off. If the runtime shuts down first,
/// the shutdown waits for them, for at most [`Options::linger`].
pub struct Connection {
    driver: Lingering<Open>,
    ends: Ends,
}

impl Connection {
    /// Connects to a listener.
    pub async fn connect(address: impl ToAddresses) -> Result<Self> {
        Self::connect_with(address, &Options::new()).await
    }

    /// Connects to a listener, with other settings than the defaults.
    pub async fn connect_with(address: impl ToAddresses, options: &Options) -> Result<Self> {
        let options = &options.settled()?;
        let attempt = |address| async move {
            run(dial(address, options)).await.map_err(|error| error.trying("connect to", address))
        };
        Self::new(try_each(address.lookup().await?, attempt).await?)
    }

    pub(super) fn new((pipe, ends): (Open, Ends)) -> Result<Self> {
        Ok(Self { driver: Lingering::new(pipe)?, ends })
    }

    /// Copies a message and starts it on its way. It waits only while the peer is far behind.
    ///
    /// If the message is lost with the connection, a later call says so.
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        self.driver.wait(Side::Send, || self.pipe().try_send(&[message], None)).await
    }

    /// Like [`send`](Self::send), for one message that is gathered from `parts`.
    pub async fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        self.driver.wait(Side::Send, || self.pipe().try_send(parts, None)).await
    }

    /// Starts requests as [`crate::Connection::start`] does, and does not wait for their end.
    pub async fn start<'a>(&self, batch: impl Batch<'a>) -> Result<Pending<'_>> {
        let mut batch = Some(batch);
        let ticket = self.driver.wait(Side::Send, || self.pipe().try_start(&mut batch)).await?;
        Ok(Pending { ticket, driver: &self.driver })
    }

    /// Waits for the next message. `None` is a clean end, as for [`crate::Connection::receive`].
    pub async fn receive(&self) -> Result<Option<Message<'_>>> {
        self.driver.wait(Side::Receive, || self.pipe().try_receive()).await
    }

    /// Fills `buffer`, to its length, from the start of `remote`, and gives it back (RDMA READ).
    pub async fn read(&self, remote: RemoteMemory, buffer: Buffer) -> Result<Buffer> {
        self.start([SendRequest::read(buffer, remote)]).await?.outcome().await?.into_buffer()
    }

    /// Copies `buffer` to the start of `remote`, and then gives it back (RDMA WRITE).
    pub async fn write(&self, remote: RemoteMemory, buffer: Buffer) -> Result<Buffer> {
        self.start([SendRequest::write(buffer, remote)]).await?.outcome().await?.into_buffer()
    }

    /// Atomically adds to the aligned word at the start of `remote`, and gives its old value.
    pub async fn fetch_add(&self, remote: RemoteMemory, add: u64) -> Result<u64> {
        self.atomic(|word| SendRequest::fetch_add(word, remote, add)).await
    }

    /// Atomically stores `swap` in the aligned word at the start of `remote` if that holds
    /// `compare`, and gives its old value.
    pub async fn compare_swap(&self, remote: RemoteMemory, compare: u64, swap: u64) -> Result<u64> {
        self.atomic(|word| SendRequest::compare_swap(word, remote, compare, swap)).await
    }

    /// Waits until all that was sent is in the peer's buffers.
    pub async fn flush(&self) -> Result<()> {
        self.driver.wait(Side::Send, || self.pipe().try_flush()).await
    }

    /// Flushes, for at most [`Options::linger`], and ends the connection.
    pub async fn close(self) -> Result<()> {
        self.driver.close().await
    }

    /// Waits until the peer has closed or the connection has ended, and fails if that was unclean.
    ///
    /// Messages that came before can still be received.
    pub async fn closed(&self) -> Result<()> {
        self.driver.wait(Side::Both, || self.pipe().try_closed()).await
    }

    common_methods!();

    #[inline]
    fn pipe(&self) -> &Pipe {
        &self.driver.owner
    }

    async fn atomic(&self, make: impl Fn(Buffer) -> SendRequest<'static>) -> Result<u64> {
        let ticket = self.driver.wait(Side::Send, || self.pipe().try_start_atomic(&make)).await?;
        Ok(Pending { ticket, driver: &self.driver }.outcome().await?.word)
    }
}

debug_by!(Connection: local_address, peer_address, backend);

/// The asynchronous form of [`crate::Pending`].
pub struct Pending<'a> {
    ticket: Ticket<'a>,
    driver: &'a Driver<Open>,
}

impl Pending<'_> {
    /// Waits until all have succeeded, and gives back the buffers that they had, in order.
    pub async fn wait(self) -> Result<Vec<Buffer>> {
        self.outcome().await.map(Outcome::into_buffers)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn has_ended(&self) -> bool {
        self.ticket.has_ended()
    }

    async fn outcome(mut self) -> Result<Outcome> {
        self.driver.wait(Side::Send, || self.ticket.try_finish()).await
    }
}

debug_by!(Pending<'_>);
