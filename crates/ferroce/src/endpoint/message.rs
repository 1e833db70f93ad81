//! A received message.

use std::ops::Deref;
use std::sync::Weak;

use ferroce_types::{Completion, CompletionOpcode, Tag};

use super::Pipe;
use crate::macros::debug_by;
use crate::verbs::Receive;
use crate::{Buffer, Error, ErrorKind, Result};

/// The bytes of a received message, in the buffer that they landed in.
///
/// Dropping it frees that buffer for another message. While the program holds more than
/// [`queue_depth`](super::Options::queue_depth) of them, the peer may have to wait.
pub struct Message<'a> {
    home: Home<'a>,
    /// `None` once it has been taken apart.
    content: Option<Content>,
}

enum Home<'a> {
    Borrowed(&'a Pipe),
    Weak(Weak<Pipe>),
}

/// Boxed, since a message is moved several times on its way to the program.
pub(super) enum Content {
    Landed(Box<Receive>),
    /// With the completion of its last piece.
    Assembled(Box<(Vec<u8>, Completion)>),
}

impl Content {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Landed(receive) => &receive.buffer,
            Self::Assembled(assembled) => &assembled.0,
        }
    }
}

impl<'a> Message<'a> {
    #[inline]
    pub(super) fn new(pipe: &'a Pipe, content: Content) -> Self {
        Self { home: Home::Borrowed(pipe), content: Some(content) }
    }

    /// The immediate data that it was sent with.
    pub fn immediate(&self) -> Option<u32> {
        if let Tag::Immediate(immediate) = self.completion()?.tag { Some(immediate) } else { None }
    }

    /// For the empty message that tells of a WRITE with immediate data: the bytes written.
    pub fn written(&self) -> Option<usize> {
        let write = self.completion().filter(|it| it.opcode != CompletionOpcode::Receive)?;
        Some(write.length as usize)
    }

    /// The same message, with no copy, free to move to another thread or task and to outlive its
    /// connection.
    pub fn into_owned(mut self) -> Message<'static> {
        let home = Home::Weak(match &self.home {
            Home::Borrowed(pipe) => pipe.this.clone(),
            Home::Weak(pipe) => pipe.clone(),
        });
        Message { home, content: self.content.take() }
    }

    /// Keeps the registered buffer that it landed in, to send or WRITE it on with no copy.
    ///
    /// The connection posts another, so the peer never waits for this one. It is from a pool, which
    /// grows as needed, and to which it returns when it is dropped.
    pub fn into_buffer(mut self) -> Result<Buffer> {
        let content = self.content.take();
        let kept = match content {
            Some(Content::Landed(receive)) => {
                self.at_home(|pipe| match pipe.receive_buffers.as_ref().map(|pool| pool.take()) {
                    Some(Ok(spare)) => pipe.free(Receive::new(spare)),
                    Some(Err(error)) => pipe.fail(error),
                    None => {}
                });
                Some(Ok(receive.buffer))
            }
            Some(Content::Assembled(assembled)) => self.at_home(|pipe| {
                let mut bytes = assembled.0;
                let length = bytes.len();
                bytes.resize(length.max(1), 0);
                let mut buffer = pipe.domain().create_buffer_from(bytes)?;
                buffer.resize(length).map(|()| buffer)
            }),
            None => None,
        };
        kept.unwrap_or_else(|| Err(Error::new(ErrorKind::Disconnected, "the connection is gone")))
    }

    pub(super) fn completion(&self) -> Option<&Completion> {
        self.content.as_ref().map(|content| match content {
            Content::Landed(receive) => &receive.completion,
            Content::Assembled(assembled) => &assembled.1,
        })
    }

    #[inline]
    fn at_home<T>(&self, act: impl FnOnce(&Pipe) -> T) -> Option<T> {
        let upgraded;
        let pipe = match &self.home {
            Home::Borrowed(pipe) => pipe,
            Home::Weak(pipe) => {
                upgraded = pipe.upgrade()?;
                &*upgraded
            }
        };
        (!pipe.birth.is_inherited()).then(|| act(pipe))
    }
}

impl Deref for Message<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.content.as_ref().map_or(&[], Content::bytes)
    }
}

impl AsRef<[u8]> for Message<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Message<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(Content::Landed(receive)) = self.content.take() {
            self.at_home(|pipe| pipe.free(receive));
        }
    }
}

debug_by!(Message<'_>: len);
