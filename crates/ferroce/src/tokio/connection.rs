//! Reliable connections.

use super::ToAddresses;
use super::address::try_each;
use super::driver::{Lingering, run};
use crate::endpoint::{Ends, Operation, Outcome, Pipe, Side, common_methods, dial};
use crate::macros::debug_by;
use crate::{Buffer, Message, Options, RemoteMemory, Result};

/// The asynchronous form of [`crate::Connection`]. Any number of tasks may use it at once.
///
/// Dropping it does not block: a task sees the last messages off. If the runtime shuts down first,
/// the shutdown waits for them, for at most [`Options::linger`].
pub struct Connection {
    driver: Lingering<Pipe>,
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

    pub(super) fn new((pipe, ends): (Pipe, Ends)) -> Result<Self> {
        Ok(Self { driver: Lingering::new(pipe)?, ends })
    }

    /// Copies a message and starts it on its way. It waits only while the peer is far behind.
    ///
    /// If the message is lost with the connection, a later call says so.
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        self.driver.wait(Side::Send, || self.pipe().try_send(message, None)).await
    }

    /// Waits for the next message. `None` says that the connection has ended, and none is left.
    pub async fn receive(&self) -> Result<Option<Message<'_>>> {
        self.driver.wait(Side::Receive, || self.pipe().try_receive()).await
    }

    /// Fills `buffer`, to its length, from the start of `remote`, and gives it back (RDMA READ).
    pub async fn read(&self, remote: RemoteMemory, buffer: Buffer) -> Result<Buffer> {
        self.operate(remote, Operation::Read(buffer)).await?.into_buffer()
    }

    /// Copies `buffer` to the start of `remote`, and then gives it back (RDMA WRITE).
    pub async fn write(&self, remote: RemoteMemory, buffer: Buffer) -> Result<Buffer> {
        self.operate(remote, Operation::Write(buffer)).await?.into_buffer()
    }

    /// Atomically adds to the aligned word at the start of `remote`, and gives its old value.
    pub async fn fetch_add(&self, remote: RemoteMemory, add: u64) -> Result<u64> {
        Ok(self.operate(remote, Operation::FetchAdd(add)).await?.word)
    }

    /// Atomically stores `swap` in the aligned word at the start of `remote` if that holds
    /// `compare`, and gives its old value.
    pub async fn compare_swap(&self, remote: RemoteMemory, compare: u64, swap: u64) -> Result<u64> {
        Ok(self.operate(remote, Operation::CompareSwap(compare, swap)).await?.word)
    }

    /// Waits until all that was sent is in the peer's buffers.
    pub async fn flush(&self) -> Result<()> {
        self.driver.wait(Side::Send, || self.pipe().try_flush()).await
    }

    /// Flushes, for at most [`Options::linger`], and ends the connection.
    pub async fn close(self) -> Result<()> {
        self.driver.close().await
    }

    common_methods!();

    #[inline]
    fn pipe(&self) -> &Pipe {
        &self.driver.owner
    }

    async fn operate(&self, remote: RemoteMemory, operation: Operation) -> Result<Outcome> {
        let (pipe, mut operation) = (self.pipe(), Some(operation));
        let ticket =
            self.driver.wait(Side::Send, || pipe.try_start(remote, &mut operation)).await?;
        self.driver.wait(Side::Send, || ticket.try_finish()).await
    }
}

debug_by!(Connection: local_address, peer_address, backend);
