//! The headers of a ring's records, as words. A small SEND or WRITE fits in one cache line.
//!
//! | Word | Holds |
//! |---|---|
//! | 0 | the ring's stamp |
//! | 1 | payload length, kind, flags, and which of the optional parts follow |
//! | 2 | destination and source queue pairs, partition key |
//! | 3 | sequence number, syndrome, and the tag or the message count |
//! | 4 | how far the sender has consumed the ring that leads the other way |
//! | 2 more | remote address, key and length |
//! | 3 more | atomic operands, Q_Key, XRC queue |
//! | 5 more | IP addresses and the rest of the flow |
//!
//! A long payload starts on a cache line of its own.

use ferroce_engine::{Flow, Origin};
use ferroce_transport::Message;
use ferroce_types::{Gid, Mtu, RemoteAddress, Tag, numbered};
use ferroce_wire::{Acknowledgement, Header, Operation, Psn, Service};

use crate::ring::{Consumed, LINE};

const KIND: u32 = 32;
const OPERATION: u32 = 34;
const SERVICE: u32 = 39;
const MTU: u32 = 42;
const ORIGIN: u32 = 45;
const FIRST: u64 = 1 << 47;
const LAST: u64 = 1 << 48;
const SOLICITED: u64 = 1 << 49;
const ACK_REQUEST: u64 = 1 << 50;
const MIGRATED: u64 = 1 << 51;
const IMMEDIATE: u64 = 1 << 52;
const INVALIDATE: u64 = 1 << 53;
const HAS_REMOTE: u64 = 1 << 54;
const HAS_EXTRAS: u64 = 1 << 55;
const HAS_FLOW: u64 = 1 << 56;
const IMPLIED: u64 = 1 << 57;
const ORIGINS: [Origin; 4] =
    [Origin::Local, Origin::Wire, Origin::RelayedLocal, Origin::RelayedWire];

/// The index of the word that carries the consumed position.
pub const CARRIED: usize = 4;
const LEAST_HEADER_BYTES: usize = 5 * 8;
/// The most bytes of stamp and header.
pub const MOST_HEADER_BYTES: usize = 2 * LINE;
const LONG_PAYLOAD: u32 = 256;
/// The flags of a [`Message`] that are fixed.
const SEND: u64 = (Kind::Copied.raw() as u64) << KIND | FIRST | LAST | MIGRATED | IMPLIED;
const WRITE: u64 = SEND | (Operation::Write.raw() as u64) << OPERATION | HAS_REMOTE;

numbered! {
    #[derive(Default)]
    pub enum Kind: u8 {
        /// Fills the rest of the ring.
        #[default]
        Skip = 0,
        /// A packet or burst, with its payload.
        Copied = 1,
        /// A burst, with the addresses of its payload.
        Lent = 2,
        /// Nothing answers the destination queue pair's requests.
        Bounce = 3,
    }
}

/// What a record says, apart from its packet's header and payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub kind: Kind,
    pub length: u32,
    pub burst_mtu: Option<Mtu>,
    pub origin: Origin,
    pub flow: Option<Flow>,
    /// Whether the sender takes its consumption for an ACK.
    pub implies_ack: bool,
}

impl Record {
    /// A record that carries no packet.
    #[inline(always)]
    pub fn notice(kind: Kind) -> Self {
        let origin = Origin::Local;
        Self { kind, length: 0, burst_mtu: None, origin, flow: None, implies_ack: false }
    }

    /// The size of its stamp and header.
    #[inline(always)]
    pub fn header_bytes(&self, header: &Header) -> usize {
        let (remote, extras) = parts(header);
        let optional = 16 * usize::from(remote)
            + 24 * usize::from(extras)
            + 40 * usize::from(self.flow.is_some());
        padded(LEAST_HEADER_BYTES + optional, self.length)
    }

    /// Hands the words after the stamp to `put`, each with its index.
    #[inline(always)]
    pub fn encode(&self, header: &Header, consumed: Consumed, put: impl Fn(usize, u64)) {
        let (remote, extras) = parts(header);
        let (tag_flag, tag) = match header.tag {
            Tag::None => (0, header.msn),
            Tag::Immediate(value) => (IMMEDIATE, value),
            Tag::Invalidate(key) => (INVALIDATE, key),
        };
        let origin = ORIGINS.iter().position(|origin| *origin == self.origin).unwrap_or(0) as u64;
        let flags = u64::from(self.length)
            | u64::from(self.kind.raw()) << KIND
            | u64::from(header.operation.raw()) << OPERATION
            | u64::from(header.service.raw()) << SERVICE
            | u64::from(self.burst_mtu.map_or(0, Mtu::raw)) << MTU
            | origin << ORIGIN
            | flag(header.first, FIRST)
            | flag(header.last, LAST)
            | flag(header.solicited, SOLICITED)
            | flag(header.ack_request, ACK_REQUEST)
            | flag(header.migrated, MIGRATED)
            | flag(self.implies_ack, IMPLIED)
            | tag_flag
            | flag(remote, HAS_REMOTE)
            | flag(extras, HAS_EXTRAS)
            | flag(self.flow.is_some(), HAS_FLOW);
        let sequence = header.psn.value() | u32::from(header.acknowledgement.syndrome()) << 24;
        put(1, flags);
        put(2, numbers(header.destination_qp, header.source_qp, header.pkey));
        put(3, pair(sequence, tag));
        put(CARRIED, consumed.0);
        let mut next = CARRIED;
        let mut append = |word| {
            next += 1;
            put(next, word);
        };
        if remote {
            append(header.remote.address);
            append(pair(header.remote.key, header.dma_length));
        }
        if extras {
            append(header.operand);
            append(header.compare);
            append(pair(header.qkey, header.shared_queue));
        }
        if let Some(flow) = &self.flow {
            for address in [flow.source, flow.destination] {
                let bits = u128::from_ne_bytes(Gid::from(address).0);
                append(bits as u64);
                append((bits >> 64) as u64);
            }
            append(
                u64::from(flow.interface & 0xfff_ffff)
                    | u64::from(flow.flow_label & 0xf_ffff) << 28
                    | u64::from(flow.hop_limit) << 48
                    | u64::from(flow.traffic_class) << 56,
            );
        }
    }
}

/// The size of a message's stamp and header.
#[inline(always)]
pub fn message_bytes(message: &Message, length: u32) -> usize {
    padded(LEAST_HEADER_BYTES + 16 * usize::from(message.remote.is_some()), length)
}

/// As [`Record::encode`], for a message of `length` bytes.
#[inline(always)]
pub fn encode_message(
    message: &Message,
    length: u32,
    consumed: Consumed,
    put: impl Fn(usize, u64),
) {
    let flags = u64::from(length)
        | u64::from(message.mtu.raw()) << MTU
        | if message.remote.is_some() { WRITE } else { SEND }
        | flag(message.solicited, SOLICITED)
        | flag(message.ack_request, ACK_REQUEST)
        | flag(message.immediate.is_some(), IMMEDIATE);
    put(1, flags);
    put(2, numbers(message.destination_qp, message.source_qp, message.pkey));
    put(3, pair(message.psn.value(), message.immediate.unwrap_or(0)));
    put(CARRIED, consumed.0);
    if let Some(RemoteAddress { address, key }) = message.remote {
        put(5, address);
        put(6, pair(key, length));
    }
}

/// A record's words 1 and 2. They are read once, since the peer can change them at any time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    pub flags: u64,
    pub numbers: u64,
}

impl Label {
    #[inline(always)]
    pub fn kind(self) -> Kind {
        Kind::from_raw(self.field(KIND, 2)).unwrap_or_default()
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        self.flags as u32
    }

    #[inline(always)]
    pub fn destination_qp(self) -> u32 {
        self.numbers as u32 & 0xff_ffff
    }

    #[inline(always)]
    pub fn implies_ack(self) -> bool {
        self.flags & IMPLIED != 0
    }

    /// The record as a [`Message`], if it is one. `word` gives the words of its first line.
    #[inline(always)]
    pub fn message(self, word: impl Fn(usize) -> u64) -> Option<Message> {
        const FREE: u64 = u32::MAX as u64 | 7 << MTU | SOLICITED | ACK_REQUEST | IMMEDIATE;
        let remote = match self.flags & !FREE {
            SEND => None,
            WRITE => {
                let rest = Some(word(6)).filter(|rest| (rest >> 32) as u32 == self.length())?;
                Some(RemoteAddress { address: word(5), key: rest as u32 })
            }
            _ => return None,
        };
        let sequence = word(3);
        Some(Message {
            destination_qp: self.destination_qp(),
            source_qp: (self.numbers >> 24) as u32 & 0xff_ffff,
            pkey: (self.numbers >> 48) as u16,
            psn: Psn::new(sequence as u32),
            mtu: Mtu::from_raw(self.field(MTU, 3))?,
            remote,
            immediate: (self.flags & IMMEDIATE != 0).then_some((sequence >> 32) as u32),
            solicited: self.flags & SOLICITED != 0,
            ack_request: self.flags & ACK_REQUEST != 0,
        })
    }

    /// Reads the other words from `word`, each once, and counts the bytes of stamp and header.
    /// Returns `None` if they are not sound.
    pub fn decode(self, word: impl Fn(usize) -> u64) -> Option<(Record, Header, usize)> {
        let Self { flags, numbers } = self;
        let (sequence, mut next) = (word(3), CARRIED);
        let mut get = || {
            next += 1;
            word(next)
        };
        let mut header = Header {
            service: Service::from_raw(self.field(SERVICE, 3))?,
            operation: Operation::from_raw(self.field(OPERATION, 5))?,
            first: flags & FIRST != 0,
            last: flags & LAST != 0,
            solicited: flags & SOLICITED != 0,
            ack_request: flags & ACK_REQUEST != 0,
            migrated: flags & MIGRATED != 0,
            pkey: (numbers >> 48) as u16,
            destination_qp: self.destination_qp(),
            source_qp: (numbers >> 24) as u32 & 0xff_ffff,
            psn: Psn::new(sequence as u32),
            acknowledgement: Acknowledgement::from_syndrome((sequence >> 24) as u8)?,
            ..Header::default()
        };
        let tag = (sequence >> 32) as u32;
        match flags & (IMMEDIATE | INVALIDATE) {
            0 => header.msn = tag,
            IMMEDIATE => header.tag = Tag::Immediate(tag),
            _ => header.tag = Tag::Invalidate(tag),
        }
        if flags & HAS_REMOTE != 0 {
            let (address, rest) = (get(), get());
            header.remote = RemoteAddress { address, key: rest as u32 };
            header.dma_length = (rest >> 32) as u32;
        }
        if flags & HAS_EXTRAS != 0 {
            (header.operand, header.compare) = (get(), get());
            let rest = get();
            (header.qkey, header.shared_queue) = (rest as u32, (rest >> 32) as u32);
        }
        let flow = (flags & HAS_FLOW != 0).then(|| {
            let mut address =
                || Gid((u128::from(get()) | u128::from(get()) << 64).to_ne_bytes()).to_ip();
            let (source, destination, rest) = (address(), address(), get());
            Flow {
                source,
                destination,
                interface: rest as u32 & 0xfff_ffff,
                flow_label: (rest >> 28) as u32 & 0xf_ffff,
                hop_limit: (rest >> 48) as u8,
                traffic_class: (rest >> 56) as u8,
            }
        });
        let record = Record {
            kind: self.kind(),
            length: self.length(),
            burst_mtu: Mtu::from_raw(self.field(MTU, 3)),
            origin: ORIGINS[usize::from(self.field(ORIGIN, 2))],
            flow,
            implies_ack: self.implies_ack(),
        };
        Some((record, header, padded(8 * (next + 1), record.length)))
    }

    #[inline(always)]
    fn field(self, shift: u32, bits: u32) -> u8 {
        (self.flags >> shift) as u8 & ((1 << bits) - 1)
    }
}

/// Whether this is a request that gives its receiver no completion to poll for.
#[inline(always)]
pub fn is_one_sided(header: &Header) -> bool {
    header.operation != Operation::Send
        && !header.operation.is_response()
        && header.tag == Tag::None
}

/// Whether a header needs the remote part, and the extras.
#[inline(always)]
fn parts(header: &Header) -> (bool, bool) {
    let Header { remote, dma_length, operand, compare, qkey, shared_queue, .. } = header;
    (
        remote.address | u64::from(remote.key | dma_length) != 0,
        operand | compare | u64::from(qkey | shared_queue) != 0,
    )
}

#[inline(always)]
fn padded(header_bytes: usize, length: u32) -> usize {
    if length < LONG_PAYLOAD { header_bytes } else { whole_lines(header_bytes) }
}

#[inline(always)]
pub fn whole_lines(bytes: usize) -> usize {
    (bytes + LINE - 1) & !(LINE - 1)
}

#[inline(always)]
fn flag(is_set: bool, bit: u64) -> u64 {
    if is_set { bit } else { 0 }
}

#[inline(always)]
fn numbers(destination_qp: u32, source_qp: u32, pkey: u16) -> u64 {
    u64::from(destination_qp & 0xff_ffff)
        | u64::from(source_qp & 0xff_ffff) << 24
        | u64::from(pkey) << 48
}

#[inline(always)]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn every_field_of_a_packet_arrives() {
        let header = Header {
            service: Service::Xrc,
            operation: Operation::CompareSwap,
            last: true,
            solicited: true,
            migrated: true,
            pkey: 0x8001,
            destination_qp: 0xff_ffff,
            source_qp: 0xab_cdef,
            psn: Psn::new(0xff_fffe),
            tag: Tag::Invalidate(0xdead_beef),
            remote: RemoteAddress { address: u64::MAX, key: 1 },
            dma_length: 2,
            operand: 3,
            compare: 4,
            qkey: 5,
            shared_queue: 6,
            ..Header::default()
        };
        let flow = Flow {
            source: "192.0.2.1".parse().unwrap(),
            destination: "fd00::2".parse().unwrap(),
            interface: 7,
            flow_label: 0xf_ffff,
            hop_limit: 8,
            traffic_class: 9,
        };
        let (origin, flow) = (Origin::RelayedWire, Some(flow));
        let record = Record { length: 1000, origin, flow, ..Record::notice(Kind::Copied) };
        let words = [const { Cell::new(0) }; MOST_HEADER_BYTES / 8];
        record.encode(&header, Consumed(64), |index, word| words[index].set(word));
        let label = Label { flags: words[1].get(), numbers: words[2].get() };
        let word = |index: usize| words[index].get();
        assert_eq!(label.decode(word), Some((record, header, MOST_HEADER_BYTES)));
        assert_eq!((record.header_bytes(&header), word(CARRIED)), (MOST_HEADER_BYTES, 64));
        assert_eq!(label.message(word), None);
    }

    #[test]
    fn a_message_is_a_record_like_any_other() {
        let remote = RemoteAddress { address: 7, key: 8 };
        for (remote, immediate, length) in [(None, None, 8), (Some(remote), Some(9), 300)] {
            let (destination_qp, source_qp, pkey, psn) = (1, 2, 3, Psn::new(4));
            let (mtu, solicited, ack_request) = (Mtu::Bytes512, true, true);
            let message = Message {
                destination_qp,
                source_qp,
                pkey,
                psn,
                mtu,
                remote,
                immediate,
                solicited,
                ack_request,
            };
            let [short, long] = [const { [const { Cell::new(0) }; 8] }; 2];
            encode_message(&message, length, Consumed(64), |index, word| short[index].set(word));
            let label = Label { flags: short[1].get(), numbers: short[2].get() };
            assert_eq!(label.message(|index| short[index].get()), Some(message));
            let (record, header, bytes) = label.decode(|index| short[index].get()).unwrap();
            record.encode(&header, Consumed(64), |index, word| long[index].set(word));
            assert_eq!((bytes, short), (message_bytes(&message, length), long));
        }
    }
}
