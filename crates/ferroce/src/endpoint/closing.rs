//! The end of a connection.
//!
//! Between two ferroce ends, the last SEND says that it is the last. Only that makes a clean end:
//! a disconnect alone is also what a crash looks like.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use super::terms::Kind;
use super::waiting::Side;
use super::{Pipe, registry};
use crate::error::require;
use crate::{Error, ErrorKind, Result};

/// How long closing waits for its last word once all else has arrived.
const LAST_WORD: Duration = Duration::from_secs(1);
/// How long disconnecting does.
const HASTY_LAST_WORD: Duration = Duration::from_millis(100);

/// The program's hold on a pipe, which it closes when it is dropped.
pub(crate) struct Open(Arc<Pipe>);

impl Open {
    pub(super) fn new(pipe: Arc<Pipe>) -> Self {
        Self(pipe)
    }
}

impl Deref for Open {
    type Target = Pipe;

    #[inline]
    fn deref(&self) -> &Pipe {
        &self.0
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            // Its parts are the parent's, and may be half changed.
            std::mem::forget(self.0.clone());
        } else if !self.is_over() {
            self.close().unwrap_or_else(report_loss);
        }
    }
}

pub(crate) fn report_loss(error: Error) {
    tracing::warn!("a connection's last messages may not have arrived: {error}");
}

/// Sees off the messages of the pipes that are still open as the process exits.
pub(crate) fn close_all() {
    let (mut pipes, start) = (registry::all(), Instant::now());
    pipes.retain(|pipe| !pipe.is_over() && pipe.say(Kind::Close).is_ok());
    for pipe in &pipes {
        pipe.see_off(|limit| limit.saturating_sub(start.elapsed())).unwrap_or_else(report_loss);
    }
    std::mem::forget(pipes);
}

impl Pipe {
    /// Tells the peer that no message follows those that have been accepted.
    pub fn finish(&self) -> Result<()> {
        let problem = "only a ferroce peer can be told that this end has finished: close instead";
        require!(self.peer.is_some(), Unsupported, "{problem}");
        self.say(Kind::Finish)
    }

    /// Stops accepting requests. The caller then waits as [`close`](Self::close) does.
    pub fn begin_to_close(&self) -> Result<()> {
        self.say(Kind::Close)
    }

    /// Waits, for at most the linger time, until what was sent has arrived. Then disconnects.
    pub fn close(&self) -> Result<()> {
        self.begin_to_close()?;
        let flushed = self.see_off(|limit| limit);
        self.cut();
        flushed
    }

    /// Disconnects, with only a moment for the peer to hear that nothing is lost.
    pub fn disconnect(&self) {
        if self.birth.is_inherited() || self.is_over() {
            return;
        }
        self.was_ended_here.store(true, Release);
        if self.begin_to_close().is_ok() {
            let _ = self.wait(Side::Send, Some(HASTY_LAST_WORD), || self.try_last_word());
        }
        self.cut();
        self.wake();
    }

    /// Disconnects as a crash would.
    pub fn abort(&self) {
        if !self.birth.is_inherited() && !self.is_over() {
            self.fail(Error::new(ErrorKind::Disconnected, "the connection was aborted"));
            self.wake();
        }
    }

    pub fn last_word_time(&self) -> Duration {
        self.linger.min(LAST_WORD)
    }

    /// Succeeds once the peer has closed or the connection is over, and fails if that was unclean.
    pub fn try_closed(&self) -> Result<Option<()>> {
        let was_over = self.is_over();
        self.collect(&mut self.receiving.lock())?;
        match self.peer_has_closed.load(Acquire) {
            true => Ok(Some(())),
            false if was_over || self.is_over() => self.verdict().map(Some),
            false => Ok(None),
        }
    }

    /// For a connection that is over, and whose peer has not said its last word.
    #[cold]
    pub(super) fn verdict(&self) -> Result<()> {
        ferroce_host::exit::hold_back();
        // If a send failed, that is the cause.
        self.reap(&mut self.sending.lock())?;
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        require!(
            self.peer.is_none() || self.was_ended_here.load(Acquire),
            Disconnected,
            "the peer ended without closing, so messages may be lost: it was killed, failed, or \
             gave up waiting for this end to receive (Options::linger)"
        );
        Ok(())
    }

    /// `left` says how much is left of a time limit.
    fn see_off(&self, left: impl Fn(Duration) -> Duration) -> Result<()> {
        self.wait(Side::Send, Some(left(self.linger)), || self.try_flush())?;
        // If the word is lost, the peer gets an error that it need not have.
        let _ = self.wait(Side::Send, Some(left(self.last_word_time())), || self.try_last_word());
        Ok(())
    }
}
