//! Streams for the tokio runtime, which must have I/O enabled, and time for a connect timeout.
//!
//! ```no_run
//! use ferroce_socket::tokio::Listener;
//!
//! async fn echo_once() -> std::io::Result<u64> {
//!     let listener = Listener::bind("0.0.0.0:7471").await?;
//!     let (stream, _peer) = listener.accept().await?;
//!     let (mut reader, mut writer) = tokio::io::split(stream);
//!     tokio::io::copy(&mut reader, &mut writer).await
//! }
//! ```

use std::future::poll_fn;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, io};

use ferroce::verbs::CompletionChannel;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::task::coop;

use crate::Options;
use crate::options::{no_address, try_each};
use crate::raw::{self, Connection, Reading, Watch};

/// Takes streams, as [`crate::Listener`] does.
pub struct Listener(raw::Listener);

impl Listener {
    /// Listens on the first of the addresses that works. Port 0 picks a free one.
    pub async fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_with(address, &Options::new()).await
    }

    /// Like [`bind`](Self::bind), with options.
    pub async fn bind_with(address: impl ToSocketAddrs, options: &Options) -> io::Result<Self> {
        try_each(lookup_host(address).await?, |address| options.listen(address)).map(Self)
    }

    /// Waits for a stream, and gives it with its peer's address. Cancelling it loses none.
    pub async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        let connection = poll_fn(|task| self.0.accept(&mut Watch::task(task.waker()))).await?;
        let peer = connection.peer_address()?;
        Ok((Stream::new(connection)?, peer))
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.local_address()?)
    }
}

/// A reliable stream of bytes, as [`crate::Stream`] is.
///
/// Shutting it down finishes when the peer's device has all that was written, and fails if the
/// connection broke first. Dropping it does not wait: delivery goes on in the background.
pub struct Stream {
    channel: AsyncFd<Channel>,
    /// Wakes every task that waits for the stream: tokio keeps only one waker for the channel.
    waiters: Waker,
    connection: Connection,
}

struct Channel(CompletionChannel);

impl Stream {
    /// Connects to the first of the addresses that answers.
    pub async fn connect(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::connect_with(address, &Options::new()).await
    }

    /// Like [`connect`](Self::connect), with options.
    pub async fn connect_with(address: impl ToSocketAddrs, options: &Options) -> io::Result<Self> {
        let mut failure = no_address();
        for peer in lookup_host(address).await? {
            match Self::connect_to(peer, options).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// This end's address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.connection.local_address()?)
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.connection.peer_address()?)
    }

    async fn connect_to(peer: SocketAddr, options: &Options) -> io::Result<Self> {
        let connection = options.start_connecting(peer)?;
        let opened = poll_fn(|task| connection.opened(&mut Watch::task(task.waker())));
        match options.connect_timeout {
            Some(timeout) => tokio::time::timeout(timeout, opened).await??,
            None => opened.await?,
        }
        Self::new(connection)
    }

    fn new(connection: Connection) -> io::Result<Self> {
        let (channel, waiters) = connection.channel()?;
        // SAFETY: a channel keeps one descriptor open for all its life.
        let channel =
            unsafe { AsyncFd::register_with_interest(Channel(channel), Interest::READABLE) }?;
        Ok(Self { channel, waiters: waiters.into(), connection })
    }

    fn poll<T>(
        &self,
        task: &mut Context<'_>,
        mut attempt: impl FnMut(&Connection, &mut Watch<'_>) -> Poll<raw::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(task));
        loop {
            if let Poll::Ready(outcome) = attempt(&self.connection, &mut Watch::task(task.waker()))
            {
                budget.made_progress();
                return Poll::Ready(Ok(outcome?));
            }
            let waiters = &mut Context::from_waker(&self.waiters);
            ready!(self.channel.poll_read_ready(waiters))?.clear_ready();
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let into = buffer.initialize_unfilled();
        let length = ready!(self.poll(task, |it, watch| it.read(into, Reading::Consume, watch)))?;
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(task, |connection, watch| connection.write(bytes, None, watch))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.connection.shutdown(Shutdown::Write)?;
        self.poll(task, Connection::settle)
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Listener").field("local", &self.local_addr().ok()).finish()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (local, peer) = (self.local_addr().ok(), self.peer_addr().ok());
        formatter.debug_struct("Stream").field("local", &local).field("peer", &peer).finish()
    }
}
