//! Send requests, as callers post them.

use ferroce_types::{Access, CompletionOpcode, RemoteAddress, SendFlags, Sge, Tag};

/// A request for the send queue. `A` is the address of a datagram.
#[derive(Debug)]
pub struct SendRequest<'a, A> {
    /// The caller's identifier, which the completion repeats.
    pub id: u64,
    /// What to do.
    pub operation: SendOperation,
    /// How to do it.
    pub flags: SendFlags,
    /// What to send, or where a READ's or atomic's result goes.
    pub data: SendData<'a>,
    /// Whom it is for.
    pub target: Target<&'a A>,
}

/// What a send request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendOperation {
    /// Fills the peer's next receive.
    Send(Tag),
    /// Writes the peer's memory. With immediate data it also consumes a receive.
    Write(RemoteAddress, Option<u32>),
    /// Reads the peer's memory.
    Read(RemoteAddress),
    /// Replaces eight bytes of the peer's memory if they hold `compare`.
    CompareSwap {
        /// Where.
        remote: RemoteAddress,
        /// The value expected.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
    /// Adds to eight bytes of the peer's memory.
    FetchAdd(RemoteAddress, u64),
    /// Invalidates the key of a type 2 window.
    LocalInvalidate(u32),
    /// Binds a window to part of a region.
    BindWindow(Binding),
}

impl SendOperation {
    /// Whether the responder answers with data.
    #[inline]
    pub(crate) fn fetches(&self) -> bool {
        matches!(self, Self::Read(_) | Self::CompareSwap { .. } | Self::FetchAdd(..))
    }

    /// Whether it sends no packet.
    #[inline]
    pub(crate) fn is_local(&self) -> bool {
        matches!(self, Self::LocalInvalidate(_) | Self::BindWindow(_))
    }

    #[inline]
    pub(crate) fn completion_opcode(&self) -> CompletionOpcode {
        match self {
            Self::Send(_) => CompletionOpcode::Send,
            Self::Write(..) => CompletionOpcode::Write,
            Self::Read(_) => CompletionOpcode::Read,
            Self::CompareSwap { .. } => CompletionOpcode::CompareSwap,
            Self::FetchAdd(..) => CompletionOpcode::FetchAdd,
            Self::LocalInvalidate(_) => CompletionOpcode::LocalInvalidate,
            Self::BindWindow(_) => CompletionOpcode::BindWindow,
        }
    }
}

/// What a memory window is to give access to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The window's new key. Its top 24 bits name the window.
    pub key: u32,
    /// The region's key; ignored if `length` is 0, which unbinds a type 1 window.
    pub region_key: u32,
    /// The start, in the region's addresses.
    pub address: u64,
    /// The size in bytes.
    pub length: u64,
    /// What peers may do through the window.
    pub access: Access,
}

/// The local memory of a send request.
#[derive(Clone, Copy, Debug)]
pub enum SendData<'a> {
    /// Registered memory, which is in use until the request completes.
    Registered(&'a [Sge]),
    /// Bytes that are copied while the request is posted.
    Inline(&'a [&'a [u8]]),
}

/// Whom a send request is for.
#[derive(Clone, Copy, Debug)]
pub enum Target<A> {
    /// The connected peer.
    Peer,
    /// A shared receive queue behind the connected XRC target.
    SharedQueue(u32),
    /// A datagram queue pair.
    Datagram {
        /// Its port.
        address: A,
        /// Its number.
        qp_number: u32,
        /// Its Q_Key. With the top bit set, the sender's own is used.
        qkey: u32,
    },
}

impl<A: Clone> Target<&A> {
    #[inline]
    pub(crate) fn cloned(self) -> Target<A> {
        match self {
            Self::Peer => Target::Peer,
            Self::SharedQueue(number) => Target::SharedQueue(number),
            Self::Datagram { address, qp_number, qkey } => {
                Target::Datagram { address: address.clone(), qp_number, qkey }
            }
        }
    }
}
