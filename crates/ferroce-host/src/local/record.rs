//! The headers of a ring's records, as words. A small SEND or WRITE fits in one cache line.
//!
//! | Word | Holds |
//! |---|---|
//! | 0 | the ring's stamp |
//! | 1 | payload length, kind, flags, and which of the optional parts follow |
//! | 2 | destination and source queue pairs, partition key |
//! | 3 | sequence number, syndrome, and the tag or the message count |
//! | 2 more | an acknowledgement that was parked, and counts as coming first |
//! | 2 more | remote address, key and length |
//! | 3 more | atomic operands, Q_Key, XRC queue |
//! | 5 more | IP addresses and the rest of the flow |

use ferroce_engine::{Flow, Origin};
use ferroce_types::{Gid, Mtu, RemoteAddress, Tag, numbered};
use ferroce_wire::{Acknowledgement, Header, Operation, Psn, Service};

use super::ring::Parked;

const KIND: u32 = 32;
const OPERATION: u32 = 35;
const SERVICE: u32 = 38;
const MTU: u32 = 41;
const ORIGIN: u32 = 44;
const FIRST: u64 = 1 << 46;
const LAST: u64 = 1 << 47;
const SOLICITED: u64 = 1 << 48;
const ACK_REQUEST: u64 = 1 << 49;
const MIGRATED: u64 = 1 << 50;
const IMMEDIATE: u64 = 1 << 51;
const INVALIDATE: u64 = 1 << 52;
const HAS_REMOTE: u64 = 1 << 53;
const HAS_EXTRAS: u64 = 1 << 54;
const HAS_FLOW: u64 = 1 << 55;
const STREAMING: u64 = 1 << 56;
const HAS_PARKED: u64 = 1 << 57;
const ORIGINS: [Origin; 4] =
    [Origin::Local, Origin::Wire, Origin::RelayedLocal, Origin::RelayedWire];

/// The most bytes of stamp and header.
pub const MOST_HEADER_BYTES: usize = 16 * 8;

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
        /// The ring that leads the other way has room.
        Room = 4,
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
    /// Whether the sender is streaming, and does not wait for each answer.
    pub streaming: bool,
}

impl Record {
    /// A record that carries no packet.
    #[inline]
    pub fn notice(kind: Kind) -> Self {
        Self {
            kind,
            length: 0,
            burst_mtu: None,
            origin: Origin::Local,
            flow: None,
            streaming: false,
        }
    }

    /// The size of its stamp and header.
    #[inline]
    pub fn header_bytes(&self, header: &Header, carries: bool) -> usize {
        let (remote, extras) = parts(header);
        32 + 16 * (usize::from(carries) + usize::from(remote))
            + 24 * usize::from(extras)
            + 40 * usize::from(self.flow.is_some())
    }

    /// Hands the words after the stamp to `put`.
    #[inline(always)]
    pub fn encode(&self, header: &Header, parked: Option<Parked>, mut put: impl FnMut(u64)) {
        let (remote, extras) = parts(header);
        let (tag_flag, tag) = match header.tag {
            Tag::None => (0, header.message_count),
            Tag::Immediate(value) => (IMMEDIATE, value),
            Tag::Invalidate(key) => (INVALIDATE, key),
        };
        let flag = |set: bool, bit: u64| if set { bit } else { 0 };
        let origin = ORIGINS.iter().position(|origin| *origin == self.origin).unwrap_or(0) as u64;
        put(u64::from(self.length)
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
            | flag(self.streaming, STREAMING)
            | tag_flag
            | flag(parked.is_some(), HAS_PARKED)
            | flag(remote, HAS_REMOTE)
            | flag(extras, HAS_EXTRAS)
            | flag(self.flow.is_some(), HAS_FLOW));
        put(numbers(header));
        put(pair(header.psn.value() | u32::from(header.acknowledgement.syndrome()) << 24, tag));
        if let Some([first, second]) = parked {
            put(first);
            put(second);
        }
        if remote {
            put(header.remote.address);
            put(pair(header.remote.key, header.remote_length));
        }
        if extras {
            put(header.operand);
            put(header.compare);
            put(pair(header.qkey, header.shared_queue));
        }
        if let Some(flow) = &self.flow {
            for address in [flow.source, flow.destination] {
                let bits = u128::from_ne_bytes(Gid::from(address).0);
                put(bits as u64);
                put((bits >> 64) as u64);
            }
            put(u64::from(flow.interface & 0xfff_ffff)
                | u64::from(flow.flow_label & 0xf_ffff) << 28
                | u64::from(flow.hop_limit) << 48
                | u64::from(flow.traffic_class) << 56);
        }
    }

    /// Reads the words after the stamp from `get`, each once. Returns `None` if they are not sound.
    #[inline]
    pub fn decode(&mut self, header: &mut Header, mut get: impl FnMut() -> u64) -> Option<()> {
        let (flags, numbers, sequence) = (get(), get(), get());
        let field = |shift: u32| (flags >> shift) as u8 & 7;
        let tag = (sequence >> 32) as u32;
        self.kind = Kind::from_raw(field(KIND))?;
        self.length = flags as u32;
        self.streaming = flags & STREAMING != 0;
        self.burst_mtu = Mtu::from_raw(field(MTU));
        self.origin = ORIGINS[usize::from(field(ORIGIN) & 3)];
        *header = Header {
            service: Service::from_raw(field(SERVICE))?,
            operation: Operation::from_raw(field(OPERATION))?,
            first: flags & FIRST != 0,
            last: flags & LAST != 0,
            solicited: flags & SOLICITED != 0,
            ack_request: flags & ACK_REQUEST != 0,
            migrated: flags & MIGRATED != 0,
            pkey: (numbers >> 48) as u16,
            destination_qp: numbers as u32 & 0xff_ffff,
            source_qp: (numbers >> 24) as u32 & 0xff_ffff,
            psn: Psn::new(sequence as u32),
            acknowledgement: Acknowledgement::from_syndrome((sequence >> 24) as u8)?,
            ..Header::default()
        };
        match flags & (IMMEDIATE | INVALIDATE) {
            0 => header.message_count = tag,
            IMMEDIATE => header.tag = Tag::Immediate(tag),
            _ => header.tag = Tag::Invalidate(tag),
        }
        if flags & HAS_PARKED != 0 {
            _ = (get(), get());
        }
        if flags & HAS_REMOTE != 0 {
            let (address, rest) = (get(), get());
            header.remote = RemoteAddress { address, key: rest as u32 };
            header.remote_length = (rest >> 32) as u32;
        }
        if flags & HAS_EXTRAS != 0 {
            (header.operand, header.compare) = (get(), get());
            let rest = get();
            (header.qkey, header.shared_queue) = (rest as u32, (rest >> 32) as u32);
        }
        self.flow = (flags & HAS_FLOW != 0).then(|| {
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
        Some(())
    }
}

/// The acknowledgement that a record carries. `word` gives the record's words by their index.
#[inline]
pub fn carried(word: impl Fn(usize) -> u64) -> Option<Parked> {
    (word(1) & HAS_PARKED != 0).then(|| [word(4), word(5)])
}

/// A header in two words, if it is a plain ACK of a reliable connection.
#[inline]
pub fn park(header: &Header) -> Option<Parked> {
    let plain = header.operation == Operation::Acknowledge
        && header.acknowledgement == Acknowledgement::PLAIN
        && header.service == Service::Rc;
    let sequence = header.psn.value() | u32::from(header.migrated) << 24;
    plain.then(|| [numbers(header), pair(sequence, header.message_count)])
}

/// The header that [`park`] was given.
#[inline]
pub fn unpark([numbers, sequence]: Parked) -> Header {
    Header {
        service: Service::Rc,
        operation: Operation::Acknowledge,
        acknowledgement: Acknowledgement::PLAIN,
        first: true,
        last: true,
        migrated: sequence & 1 << 24 != 0,
        pkey: (numbers >> 48) as u16,
        destination_qp: numbers as u32 & 0xff_ffff,
        source_qp: (numbers >> 24) as u32 & 0xff_ffff,
        psn: Psn::new(sequence as u32),
        message_count: (sequence >> 32) as u32,
        ..Header::default()
    }
}

#[inline(always)]
fn numbers(header: &Header) -> u64 {
    u64::from(header.destination_qp & 0xff_ffff)
        | u64::from(header.source_qp & 0xff_ffff) << 24
        | u64::from(header.pkey) << 48
}

/// Whether a header needs the remote part, and the extras.
#[inline(always)]
fn parts(header: &Header) -> (bool, bool) {
    let Header { remote, remote_length, operand, compare, qkey, shared_queue, .. } = header;
    (
        remote.address | u64::from(remote.key | remote_length) != 0,
        operand | compare | u64::from(qkey | shared_queue) != 0,
    )
}

#[inline]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}
