//! Opcodes, and the extension headers that each one carries.

use ferroce_types::Tag;

use crate::{Header, Operation, Service};

const SEND_FIRST: u8 = 0x00;
const WRITE_FIRST: u8 = 0x06;
const READ_REQUEST: u8 = 0x0c;
const READ_RESPONSE_FIRST: u8 = 0x0d;
const READ_RESPONSE_MIDDLE: u8 = 0x0e;
const READ_RESPONSE_LAST: u8 = 0x0f;
const READ_RESPONSE_ONLY: u8 = 0x10;
const ACKNOWLEDGE: u8 = 0x11;
const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
const COMPARE_SWAP: u8 = 0x13;
const FETCH_ADD: u8 = 0x14;
const SEND_LAST_INVALIDATE: u8 = 0x16;
const SEND_ONLY_INVALIDATE: u8 = 0x17;
const FLUSH: u8 = 0x1c;
const ATOMIC_WRITE: u8 = 0x1d;
/// A whole opcode, of no transport service (annex A17.9.3).
const CONGESTION_NOTIFICATION: u8 = 0x81;

/// The opcode of `header`. A tag that the packet cannot carry is ignored.
#[inline]
pub(super) fn encode(header: &Header) -> u8 {
    let immediate = u8::from(matches!(header.tag, Tag::Immediate(_)));
    let place = match (header.first, header.last) {
        (true, false) => 0,
        (false, false) => 1,
        (false, true) => 2 + immediate,
        (true, true) => 4 + immediate,
    };
    let code = match header.operation {
        Operation::Send if matches!(Layout::tag(header), Tag::Invalidate(_)) => {
            SEND_LAST_INVALIDATE + u8::from(header.first)
        }
        Operation::Send => SEND_FIRST + place,
        Operation::Write => WRITE_FIRST + place,
        Operation::ReadRequest => READ_REQUEST,
        Operation::ReadResponse => match (header.first, header.last) {
            (true, false) => READ_RESPONSE_FIRST,
            (false, false) => READ_RESPONSE_MIDDLE,
            (false, true) => READ_RESPONSE_LAST,
            (true, true) => READ_RESPONSE_ONLY,
        },
        Operation::Acknowledge => ACKNOWLEDGE,
        Operation::AtomicAcknowledge => ATOMIC_ACKNOWLEDGE,
        Operation::CompareSwap => COMPARE_SWAP,
        Operation::FetchAdd => FETCH_ADD,
        Operation::Flush => FLUSH,
        Operation::AtomicWrite => ATOMIC_WRITE,
        Operation::CongestionNotification => return CONGESTION_NOTIFICATION,
    };
    header.service.raw() << 5 | code
}

/// A header with what `opcode` says filled in, and a zero in its tag if it has one.
#[inline]
pub(super) fn decode(opcode: u8) -> Option<Header> {
    if opcode == CONGESTION_NOTIFICATION {
        let operation = Operation::CongestionNotification;
        return Some(Header { operation, first: true, last: true, ..Header::default() });
    }
    let service = Service::from_raw(opcode >> 5)?;
    let code = opcode & 0x1f;
    let allowed = match service {
        Service::Rc | Service::Xrc => true,
        Service::Uc => code < READ_REQUEST,
        Service::Ud => code == SEND_FIRST + 4 || code == SEND_FIRST + 5,
    };
    let (operation, first, last, tag) = match code {
        _ if !allowed => return None,
        SEND_FIRST..READ_REQUEST => {
            let operation = if code < WRITE_FIRST { Operation::Send } else { Operation::Write };
            let place = code % WRITE_FIRST;
            let tag = if matches!(place, 3 | 5) { Tag::Immediate(0) } else { Tag::None };
            (operation, matches!(place, 0 | 4 | 5), place >= 2, tag)
        }
        READ_REQUEST => (Operation::ReadRequest, true, true, Tag::None),
        READ_RESPONSE_FIRST => (Operation::ReadResponse, true, false, Tag::None),
        READ_RESPONSE_MIDDLE => (Operation::ReadResponse, false, false, Tag::None),
        READ_RESPONSE_LAST => (Operation::ReadResponse, false, true, Tag::None),
        READ_RESPONSE_ONLY => (Operation::ReadResponse, true, true, Tag::None),
        ACKNOWLEDGE => (Operation::Acknowledge, true, true, Tag::None),
        ATOMIC_ACKNOWLEDGE => (Operation::AtomicAcknowledge, true, true, Tag::None),
        COMPARE_SWAP => (Operation::CompareSwap, true, true, Tag::None),
        FETCH_ADD => (Operation::FetchAdd, true, true, Tag::None),
        FLUSH if service == Service::Rc => (Operation::Flush, true, true, Tag::None),
        ATOMIC_WRITE if service == Service::Rc => (Operation::AtomicWrite, true, true, Tag::None),
        SEND_LAST_INVALIDATE => (Operation::Send, false, true, Tag::Invalidate(0)),
        SEND_ONLY_INVALIDATE => (Operation::Send, true, true, Tag::Invalidate(0)),
        _ => return None,
    };
    Some(Header { service, operation, first, last, tag, ..Header::default() })
}

/// The extension headers of one packet, in the order that they have on the wire.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// DETH.
    pub datagram: bool,
    /// XRCETH.
    pub shared_queue: bool,
    /// FETH.
    pub flush: bool,
    /// RETH.
    pub remote: bool,
    /// The payload of an atomic WRITE.
    pub word: bool,
    /// AtomicETH.
    pub atomic: bool,
    /// AETH.
    pub acknowledgement: bool,
    /// AtomicAckETH.
    pub atomic_result: bool,
    /// ImmDt or IETH.
    pub tag: Tag,
    /// The 16 reserved bytes of a CNP.
    pub notification: bool,
}

impl Layout {
    #[inline]
    pub fn of(header: &Header) -> Self {
        let operation = header.operation;
        let middle_response = operation == Operation::ReadResponse && !header.first && !header.last;
        let notification = operation == Operation::CongestionNotification;
        Self {
            notification,
            datagram: header.service == Service::Ud && !notification,
            shared_queue: header.service == Service::Xrc && !operation.is_response(),
            flush: operation == Operation::Flush,
            word: operation == Operation::AtomicWrite,
            remote: matches!(
                operation,
                Operation::ReadRequest | Operation::Flush | Operation::AtomicWrite
            ) || operation == Operation::Write && header.first,
            atomic: matches!(operation, Operation::CompareSwap | Operation::FetchAdd),
            acknowledgement: operation.is_response() && !middle_response && !notification,
            atomic_result: operation == Operation::AtomicAcknowledge,
            tag: Self::tag(header),
        }
    }

    #[inline]
    fn tag(header: &Header) -> Tag {
        match (header.operation, header.tag) {
            (Operation::Send, _) | (Operation::Write, Tag::Immediate(_)) if header.last => {
                header.tag
            }
            _ => Tag::None,
        }
    }

    /// The size of the extension headers in bytes.
    #[inline]
    pub fn length(self) -> usize {
        8 * usize::from(self.datagram)
            + 4 * usize::from(self.shared_queue)
            + 4 * usize::from(self.flush)
            + 16 * usize::from(self.remote)
            + 8 * usize::from(self.word)
            + 28 * usize::from(self.atomic)
            + 4 * usize::from(self.acknowledgement)
            + 8 * usize::from(self.atomic_result)
            + 4 * usize::from(self.tag != Tag::None)
            + 16 * usize::from(self.notification)
    }
}
