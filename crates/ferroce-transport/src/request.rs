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
    /// Stores eight bytes in the peer's memory, as one.
    AtomicWrite(RemoteAddress, [u8; 8]),
    /// Completes once earlier writes to the peer's memory have their placement.
    Flush(RemoteAddress, Flush),
    /// Invalidates the key of a type 2 window.
    LocalInvalidate(u32),
    /// Binds a window to part of a region.
    BindWindow(Binding),
}

impl SendOperation {
    /// Whether the responder answers with more than an ACK.
    #[inline]
    pub(crate) fn fetches(&self) -> bool {
        matches!(self, Self::Read(_)) || self.is_atomic() || self.is_placement()
    }

    /// Whether the answer has the value that was found.
    #[inline]
    pub(crate) fn is_atomic(&self) -> bool {
        matches!(self, Self::CompareSwap { .. } | Self::FetchAdd(..))
    }

    /// Whether it is a memory placement extension, whose answer is an empty READ response.
    #[inline]
    pub(crate) fn is_placement(&self) -> bool {
        matches!(self, Self::AtomicWrite(..) | Self::Flush(..))
    }

    /// The bytes that such an extension acts on, though its answer has none.
    pub(crate) fn placed_bytes(&self) -> Option<u32> {
        match self {
            Self::AtomicWrite(..) => Some(8),
            Self::Flush(_, flush) => Some(flush.length.unwrap_or(0)),
            _ => None,
        }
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
            Self::AtomicWrite(..) => CompletionOpcode::AtomicWrite,
            Self::Flush(..) => CompletionOpcode::Flush,
            Self::LocalInvalidate(_) => CompletionOpcode::LocalInvalidate,
            Self::BindWindow(_) => CompletionOpcode::BindWindow,
        }
    }
}

/// What a FLUSH asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flush {
    /// `FLUSH_GLOBAL`, `FLUSH_PERSISTENT` or both.
    pub placement: Access,
    /// The size of the range, or `None` for the whole region.
    pub length: Option<u32>,
}

impl Flush {
    /// From the placement type and selectivity level of a work request or an FETH, if they are sound.
    pub fn new(placement: u8, level: u8, length: u32) -> Option<Self> {
        let flush = Self {
            placement: Access::from_bits_truncate(u32::from(placement) << 8),
            length: (level == 0).then_some(length),
        };
        ((1..=3).contains(&placement) && level <= 1).then_some(flush)
    }

    pub(crate) fn from_header(feth: u64, length: u32) -> Option<Self> {
        Self::new(feth as u8 & 0xf, feth as u8 >> 4 & 3, length)
    }

    pub(crate) fn feth(self) -> u64 {
        u64::from(self.length.is_none()) << 4 | u64::from(self.placement.bits() >> 8)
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

impl<A> Target<A> {
    /// It without its address, and that.
    #[inline(always)]
    pub(crate) fn split(self) -> (Target<()>, Option<A>) {
        match self {
            Self::Peer => (Target::Peer, None),
            Self::SharedQueue(number) => (Target::SharedQueue(number), None),
            Self::Datagram { address, qp_number, qkey } => {
                (Target::Datagram { address: (), qp_number, qkey }, Some(address))
            }
        }
    }
}
