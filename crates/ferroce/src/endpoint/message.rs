//! A received message.

use std::ops::Deref;
use std::sync::Weak;

use super::Pipe;
use crate::macros::debug_by;
use crate::verbs::{Completion, CompletionOpcode};
use crate::{Buffer, Error, ErrorKind, Result};

/// The bytes of a received message, in the buffer that they landed in.
///
/// Dropping it frees that buffer for another message. While the program holds more than
/// [`queue_depth`](super::Options::queue_depth) of them, the peer may have to wait.
pub struct Message<'a> {
    home: Home<'a>,
    /// `None` once it has been taken apart.
    content: Option<Content>,
    header: usize,
}

enum Home<'a> {
    Borrowed(&'a Pipe),
    Weak(Weak<Pipe>),
}

pub(super) enum Content {
    Landed(Completion),
    Assembled(Vec<u8>, Notice),
}

/// What comes with a message, besides its bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Notice {
    immediate: Option<u32>,
    written: Option<usize>,
}

impl Notice {
    pub fn of(completion: &Completion) -> Self {
        let is_write = completion.opcode() != CompletionOpcode::Receive;
        Self { immediate: completion.immediate(), written: is_write.then(|| completion.len()) }
    }
}

impl<'a> Message<'a> {
    #[inline]
    pub(super) fn new(pipe: &'a Pipe, content: Content) -> Self {
        Self { home: Home::Borrowed(pipe), content: Some(content), header: pipe.header() }
    }

    /// The immediate data that it was sent with.
    pub fn immediate(&self) -> Option<u32> {
        self.notice().immediate
    }

    /// For the empty message that tells of a WRITE with immediate data: the bytes written.
    pub fn written(&self) -> Option<usize> {
        self.notice().written
    }

    /// The same message, with no copy, free to move to another thread or task and to outlive its
    /// connection.
    pub fn into_owned(mut self) -> Message<'static> {
        let home = Home::Weak(match &self.home {
            Home::Borrowed(pipe) => pipe.this.clone(),
            Home::Weak(pipe) => pipe.clone(),
        });
        Message { home, content: self.content.take(), header: self.header }
    }

    /// Keeps the registered buffer that it landed in, to send or WRITE it on with no copy.
    ///
    /// The connection posts another, so the peer never waits for this one. It is from a pool, which
    /// grows as needed, and to which it returns when it is dropped.
    pub fn into_buffer(mut self) -> Result<Buffer> {
        let content = self.content.take();
        let kept = match content {
            Some(Content::Landed(completion)) => {
                self.at_home(|pipe| match pipe.receive_buffers.as_ref().map(|pool| pool.take()) {
                    Some(Ok(spare)) => pipe.free(spare),
                    Some(Err(error)) => pipe.fail(error),
                    None => {}
                });
                completion.into_buffer().map(Ok)
            }
            Some(Content::Assembled(mut bytes, _)) => self.at_home(|pipe| {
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
        if let Some(Content::Landed(completion)) = &self.content { Some(completion) } else { None }
    }

    /// With a datagram's route header.
    #[inline]
    pub(super) fn whole(&self) -> &[u8] {
        match &self.content {
            Some(Content::Landed(completion)) => completion.buffer().map_or(&[], |buffer| buffer),
            Some(Content::Assembled(bytes, _)) => bytes,
            None => &[],
        }
    }

    fn notice(&self) -> Notice {
        match &self.content {
            Some(Content::Landed(completion)) => Notice::of(completion),
            Some(Content::Assembled(_, notice)) => *notice,
            None => Notice::default(),
        }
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
        self.whole().get(self.header..).unwrap_or_default()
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
        if let Some(Content::Landed(completion)) = self.content.take()
            && let Some(buffer) = completion.into_buffer()
        {
            self.at_home(|pipe| pipe.free(buffer));
        }
    }
}

debug_by!(Message<'_>: len);
