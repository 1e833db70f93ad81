//! The transport headers of a packet, as one plain value.

use ferroce_types::{RemoteAddress, Tag, numbered};

use crate::Psn;

/// The queue pair that management datagrams go to.
pub const MANAGEMENT_QP: u32 = 1;
/// The Q_Key of management datagrams.
pub const MANAGEMENT_QKEY: u32 = 0x8001_0000;
/// The destination queue pair of a multicast datagram.
pub const MULTICAST_QP: u32 = 0xff_ffff;

numbered! {
    /// The transport service: the top three bits of the opcode.
    #[derive(Default)]
    pub enum Service: u8 {
        /// Reliable connected.
        #[default]
        Rc = 0,
        /// Unreliable connected.
        Uc = 1,
        /// Unreliable datagram.
        Ud = 3,
        /// Extended reliable connected.
        Xrc = 5,
    }
}

numbered! {
    /// What a packet asks or answers, whatever its place in the message.
    #[derive(Default)]
    pub enum Operation: u8 {
        /// Data for the next receive.
        #[default]
        Send = 0,
        /// Data for registered memory.
        Write = 1,
        /// A request for registered memory.
        ReadRequest = 2,
        /// An atomic compare and swap.
        CompareSwap = 3,
        /// An atomic fetch and add.
        FetchAdd = 4,
        /// The data that a READ asked for.
        ReadResponse = 5,
        /// An ACK or NAK.
        Acknowledge = 6,
        /// The value that an atomic found.
        AtomicAcknowledge = 7,
        /// A CNP: packets of the queue pair that it is for were marked on their way. It has no
        /// sequence number, and its service means nothing.
        CongestionNotification = 8,
        /// A FLUSH. Its operand is its FETH.
        Flush = 9,
        /// An atomic WRITE. Its operand is its eight bytes, as they lie in memory.
        AtomicWrite = 10,
    }
}

impl Operation {
    /// Whether this answers another packet.
    #[inline]
    pub const fn is_response(self) -> bool {
        matches!(
            self,
            Self::ReadResponse
                | Self::Acknowledge
                | Self::AtomicAcknowledge
                | Self::CongestionNotification
        )
    }
}

numbered! {
    /// Why a responder refused a request.
    pub enum Nak: u8 {
        /// An earlier packet is missing.
        Sequence = 0,
        /// The request makes no sense here.
        InvalidRequest = 1,
        /// The key, range or right is wrong.
        RemoteAccess = 2,
        /// The responder failed.
        RemoteOperation = 3,
    }
}

/// The meaning of an acknowledgement header's syndrome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acknowledgement {
    /// Everything up to this packet arrived. Holds the code for the receives that are posted.
    Ack(u8),
    /// No receive is posted. Holds the code of the time to wait.
    ReceiverNotReady(u8),
    /// This packet was refused.
    Nak(Nak),
}

impl Acknowledgement {
    /// An ACK that says nothing of posted receives.
    pub const PLAIN: Self = Self::Ack(0x1f);

    /// The meaning of `syndrome`, unless it is reserved.
    #[inline]
    pub fn from_syndrome(syndrome: u8) -> Option<Self> {
        let code = syndrome & 0x1f;
        match syndrome >> 5 {
            0 => Some(Self::Ack(code)),
            1 => Some(Self::ReceiverNotReady(code)),
            3 => Nak::from_raw(code).map(Self::Nak),
            _ => None,
        }
    }

    /// The syndrome byte.
    #[inline]
    pub const fn syndrome(self) -> u8 {
        match self {
            Self::Ack(credits) => credits & 0x1f,
            Self::ReceiverNotReady(timer) => 0x20 | timer & 0x1f,
            Self::Nak(nak) => 0x60 | nak.raw(),
        }
    }
}

impl Default for Acknowledgement {
    fn default() -> Self {
        Self::PLAIN
    }
}

/// The base transport header and its extensions. Fields that an opcode lacks keep their default.
///
/// It also describes a *burst*: consecutive packets of one message, handled as one. Then `first`,
/// `psn` and `remote` are the first packet's, and `last`, `tag`, `solicited` and `ack_request` the
/// last one's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The transport service.
    pub service: Service,
    /// What it asks or answers.
    pub operation: Operation,
    /// Whether it starts its message. True for operations of one packet.
    pub first: bool,
    /// Whether it ends its message. True for operations of one packet.
    pub last: bool,
    /// Whether the receiver's completion is solicited.
    pub solicited: bool,
    /// Whether the requester wants an acknowledgement now.
    pub ack_request: bool,
    /// The MigReq bit: the sender has no alternate path armed.
    pub migrated: bool,
    /// The partition key.
    pub pkey: u16,
    /// The queue pair that it is for.
    pub destination_qp: u32,
    /// Its sequence number.
    pub psn: Psn,
    /// Immediate data or a key to invalidate, in a message's last packet.
    pub tag: Tag,
    /// The target of a READ, an atomic, or a WRITE's first packet.
    pub remote: RemoteAddress,
    /// The length of the whole READ or WRITE.
    pub dma_length: u32,
    /// What an atomic swaps in or adds; in its acknowledgement, the value found.
    pub operand: u64,
    /// What a compare and swap expects.
    pub compare: u64,
    /// A response's syndrome. Middle READ responses have none.
    pub acknowledgement: Acknowledgement,
    /// The message sequence number: a response's 24-bit count of messages finished.
    pub msn: u32,
    /// A datagram's Q_Key.
    pub qkey: u32,
    /// The sending queue pair. On the wire only datagrams carry it.
    pub source_qp: u32,
    /// The shared receive queue that an XRC request is for.
    pub shared_queue: u32,
}
