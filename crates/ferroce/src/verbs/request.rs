//! Requests for the send queue.

use std::fmt;

use ferroce_transport::{Binding, SendOperation};
use ferroce_types::{SendFlags, Tag};

use super::local::{Local, Owned};
use super::{
    Access, Buffer, Destination, MemoryWindow, QpType, RegionSlice, RemoteMemory, Sink, Source,
};
use crate::error::require;
use crate::macros::debug_by;
use crate::{Error, Result};

/// A request for [`QueuePair::post_send`](super::QueuePair::post_send) (`ibv_send_wr`).
///
/// It gives a completion, with the identifier 0, unless told otherwise.
#[must_use = "a request does nothing until it is posted"]
pub struct SendRequest<'a> {
    pub(super) id: u64,
    pub(crate) operation: SendOperation,
    pub(crate) flags: SendFlags,
    pub(crate) local: Local<'a>,
    pub(super) destination: Option<&'a Destination>,
    pub(crate) window: Option<&'a MemoryWindow>,
    pub(super) shared_queue: Option<u32>,
    /// The size of the remote memory.
    room: u64,
}

impl<'a> SendRequest<'a> {
    /// Sends a message, which fills the peer's next receive.
    #[inline]
    pub fn send(source: impl Into<Source<'a>>) -> Self {
        Self::new(SendOperation::Send(Tag::None), source.into().0, u64::MAX)
    }

    /// Sends a message with 32 more bits, which the peer finds in its completion.
    #[inline]
    pub fn send_with_immediate(source: impl Into<Source<'a>>, immediate: u32) -> Self {
        Self::new(SendOperation::Send(Tag::Immediate(immediate)), source.into().0, u64::MAX)
    }

    /// Sends a message that also unbinds the peer's window with this key.
    #[inline]
    pub fn send_with_invalidate(source: impl Into<Source<'a>>, key: u32) -> Self {
        Self::new(SendOperation::Send(Tag::Invalidate(key)), source.into().0, u64::MAX)
    }

    /// Writes all of `source` to the start of `remote`. The peer is not told.
    #[inline]
    pub fn write(source: impl Into<Source<'a>>, remote: RemoteMemory) -> Self {
        Self::new(SendOperation::Write(remote.start(), None), source.into().0, remote.len())
    }

    /// Writes, and then tells the peer, by completing one of its receives with `immediate`.
    #[inline]
    pub fn write_with_immediate(
        source: impl Into<Source<'a>>,
        remote: RemoteMemory,
        immediate: u32,
    ) -> Self {
        let operation = SendOperation::Write(remote.start(), Some(immediate));
        Self::new(operation, source.into().0, remote.len())
    }

    /// Fills all of `sink` from the start of `remote`.
    #[inline]
    pub fn read(sink: impl Into<Sink<'a>>, remote: RemoteMemory) -> Self {
        Self::new(SendOperation::Read(remote.start()), sink.into().0, remote.len())
    }

    /// Adds to the aligned word at the start of `remote`. `sink`, of 8 bytes, gets its old value.
    #[inline]
    pub fn fetch_add(sink: impl Into<Sink<'a>>, remote: RemoteMemory, add: u64) -> Self {
        Self::new(SendOperation::FetchAdd(remote.start(), add), sink.into().0, remote.len())
    }

    /// Stores `swap` in the aligned word at the start of `remote`, if that holds `compare`.
    /// `sink`, of 8 bytes, gets its old value.
    #[inline]
    pub fn compare_swap(
        sink: impl Into<Sink<'a>>,
        remote: RemoteMemory,
        compare: u64,
        swap: u64,
    ) -> Self {
        let operation = SendOperation::CompareSwap { remote: remote.start(), compare, swap };
        Self::new(operation, sink.into().0, remote.len())
    }

    /// Binds `window` to `slice`, whose region must allow [`Access::WINDOW_BIND`].
    ///
    /// Also gives what the queue pair's peer needs, once the request has succeeded, to use the
    /// slice as `access` says.
    pub fn bind(
        window: &'a MemoryWindow,
        slice: RegionSlice,
        access: Access,
    ) -> (Self, RemoteMemory) {
        let (key, region_key) = (window.next_key(), slice.entry.key);
        let (address, length) = (slice.entry.address, slice.entry.length.into());
        let access = access & (Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let operation =
            SendOperation::BindWindow(Binding { key, region_key, address, length, access });
        let request = Self::new(operation, Local::Owned(Owned::Slice(slice)), u64::MAX);
        (Self { window: Some(window), ..request }, RemoteMemory::new(address, length, key))
    }

    /// Unbinds the local window with this key.
    pub fn invalidate(key: u32) -> Self {
        Self::new(SendOperation::LocalInvalidate(key), Local::Raw(&[]), u64::MAX)
    }

    /// Sets the identifier that the completion repeats.
    #[inline(always)]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Addresses a datagram.
    #[inline]
    pub fn to(self, destination: &'a Destination) -> Self {
        Self { destination: Some(destination), ..self }
    }

    /// Names the peer's [XRC queue](super::SharedReceiveQueue::number), as an XRC request must. A
    /// message takes a receive there, and other operations use its protection domain.
    #[inline]
    pub fn to_shared_queue(self, number: u32) -> Self {
        Self { shared_queue: Some(number), ..self }
    }

    /// Gives no completion on success. Its place in the queue is freed by a later completion.
    ///
    /// The request must own nothing that a completion would hand back: its source is raw, or inline
    /// on a connection. Its identifier must be below 2⁶³.
    #[inline]
    pub fn unsignaled(self) -> Self {
        Self { flags: self.flags - SendFlags::SIGNALED, ..self }
    }

    /// Wakes a receiver that is [armed for that](super::CompletionQueue::arm_solicited).
    #[inline]
    pub fn solicited(self) -> Self {
        Self { flags: self.flags | SendFlags::SOLICITED, ..self }
    }

    /// Starts only when the earlier READs and atomics have ended.
    #[inline]
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | SendFlags::FENCE, ..self }
    }

    #[inline]
    pub(crate) fn new(operation: SendOperation, local: Local<'a>, room: u64) -> Self {
        let flags = SendFlags::SIGNALED;
        Self {
            id: 0,
            operation,
            flags,
            local,
            destination: None,
            window: None,
            shared_queue: None,
            room,
        }
    }

    /// Providers read a request by its queue pair's type, so a mismatch must not reach them.
    #[inline(always)]
    pub(super) fn check(&self, qp_type: QpType) -> Result<()> {
        use SendOperation::{CompareSwap, FetchAdd, Read, Send};
        let is_xrc = qp_type == QpType::XrcSend;
        require!(qp_type != QpType::XrcReceive, "an XRC target sends nothing");
        require!(
            self.shared_queue.is_some() == is_xrc,
            "an XRC request, and no other, calls `to_shared_queue`"
        );
        if qp_type == QpType::Ud {
            let is_send = matches!(self.operation, Send(Tag::None | Tag::Immediate(_)));
            require!(is_send, "a datagram queue pair can only send");
            require!(self.destination.is_some(), "a datagram needs a destination: call `to`");
            return Ok(());
        }
        require!(self.destination.is_none(), "a connected queue pair takes no destination");
        let (length, room) = (self.local.length(), self.room);
        require!(length <= room, MessageTooLarge, "{length} bytes exceed the remote {room}");
        if let CompareSwap { remote, .. } | FetchAdd(remote, _) = self.operation {
            require!(length == 8, "the result of an atomic takes 8 bytes, not {length}");
            require!(remote.address % 8 == 0, "an atomic needs an address that 8 divides");
        }
        let fetches = matches!(self.operation, Read(_) | CompareSwap { .. } | FetchAdd(..));
        require!(!fetches || qp_type != QpType::Uc, "READs and atomics need a reliable connection");
        Ok(())
    }
}

debug_by!(SendRequest<'_>);

/// A request was not posted. Its buffer can be taken back; `?` turns it into an [`Error`].
pub struct PostError {
    error: Error,
    buffer: Option<Buffer>,
}

impl PostError {
    #[cold]
    pub(super) fn new(error: Error, buffer: Option<Buffer>) -> Self {
        Self { error, buffer }
    }

    /// Why it was not.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The error, and the request's buffer if it had one.
    pub fn into_parts(self) -> (Error, Option<Buffer>) {
        (self.error, self.buffer)
    }
}

impl From<PostError> for Error {
    fn from(refused: PostError) -> Self {
        refused.error
    }
}

impl fmt::Display for PostError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, formatter)
    }
}

impl fmt::Debug for PostError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, formatter)
    }
}

impl std::error::Error for PostError {}
