//! The subnet administrator's MADs: paths and multicast groups (InfiniBand volume 1, 15.2).

use ferroce_types::Gid;

pub use super::codes::{SaMethod, SaStatus};
use super::layout::{Field, layout};
use super::{MadError, MadHeader, SIZE};

const CLASS: u8 = 0x03;
const CLASS_VERSION: u8 = 2;
const PATH_ATTRIBUTE: u16 = 0x35;
const MEMBER_ATTRIBUTE: u16 = 0x38;
/// Where the size of a response's record lies, in bits. It counts words of 8 bytes.
const RECORD_WORDS_AT: usize = 44 * 8;
const MASK_AT: usize = 48 * 8;
const RECORD_AT: usize = 56 * 8;

/// The selector that says "exactly this value".
pub const EXACTLY: u8 = 2;

layout! {
    /// PathRecord: a way from one port to another.
    pub struct Path {
        /// The service that it is for.
        service_id: u64 = [0, 0, 64],
        /// The remote port.
        destination: Gid = [8, 0, 128],
        /// The local port.
        source: Gid = [24, 0, 128],
        /// The remote port's LID.
        destination_lid: u16 = [40, 0, 16],
        /// The local port's LID.
        source_lid: u16 = [42, 0, 16],
        /// The flow label.
        flow_label: u32 = [44, 4, 20],
        /// The hop limit; 0 within the subnet.
        hop_limit: u8 = [47, 0, 8],
        /// The traffic class.
        traffic_class: u8 = [48, 0, 8],
        /// Whether it works in both directions.
        reversible: bool = [49, 0, 1],
        /// How many paths a query wants.
        count: u8 = [49, 1, 7],
        /// The partition key.
        pkey: u16 = [50, 0, 16],
        /// The class of service that a query wants.
        service_class: u16 = [52, 0, 12],
        /// The service level.
        service_level: u8 = [53, 4, 4],
        /// How `mtu` is meant.
        mtu_selector: u8 = [54, 0, 2],
        /// The MTU's code.
        mtu: u8 = [54, 2, 6],
        /// How `rate` is meant.
        rate_selector: u8 = [55, 0, 2],
        /// The rate's code.
        rate: u8 = [55, 2, 6],
        /// How `packet_lifetime` is meant.
        lifetime_selector: u8 = [56, 0, 2],
        /// The exponent of a packet's longest life.
        packet_lifetime: u8 = [56, 2, 6],
    }

    /// MCMemberRecord: a multicast group, and one port's place in it.
    pub struct Member {
        /// The group. In a join, zeros ask for a new one.
        group: Gid = [0, 0, 128],
        /// The port.
        port: Gid = [16, 0, 128],
        /// The key that the group's datagrams carry.
        qkey: u32 = [32, 0, 32],
        /// The group's LID.
        lid: u16 = [36, 0, 16],
        /// How `mtu` is meant.
        mtu_selector: u8 = [38, 0, 2],
        /// The MTU's code.
        mtu: u8 = [38, 2, 6],
        /// The traffic class.
        traffic_class: u8 = [39, 0, 8],
        /// The partition key.
        pkey: u16 = [40, 0, 16],
        /// How `rate` is meant.
        rate_selector: u8 = [42, 0, 2],
        /// The rate's code.
        rate: u8 = [42, 2, 6],
        /// How `packet_lifetime` is meant.
        lifetime_selector: u8 = [43, 0, 2],
        /// The exponent of a packet's longest life.
        packet_lifetime: u8 = [43, 2, 6],
        /// The service level.
        service_level: u8 = [44, 0, 4],
        /// The flow label.
        flow_label: u32 = [44, 4, 20],
        /// The hop limit.
        hop_limit: u8 = [47, 0, 8],
        /// The scope in the group's GID.
        scope: u8 = [48, 0, 4],
        /// The port's roles, a bit each.
        roles: u8 = [48, 4, 4],
    }
}

macro_rules! components {
    ($($record:ident { $($name:ident = $bits:expr,)* })*) => {$(
        impl $record {
            $(#[doc = concat!("The component mask's `", stringify!($name), "`.")]
            pub const $name: u64 = $bits;)*
        }
    )*};
}

components! {
    Path {
        SERVICE_ID = 0b11,
        DESTINATION = 1 << 2,
        SOURCE = 1 << 3,
        TRAFFIC_CLASS = 1 << 10,
        REVERSIBLE = 1 << 11,
        COUNT = 1 << 12,
        PKEY = 1 << 13,
        SERVICE_CLASS = 1 << 14,
    }
    Member {
        GROUP = 1,
        PORT = 1 << 1,
        QKEY = 1 << 2,
        MTU = 0b11 << 4,
        TRAFFIC_CLASS = 1 << 6,
        PKEY = 1 << 7,
        RATE = 0b11 << 8,
        SERVICE_LEVEL = 1 << 12,
        FLOW_LABEL = 1 << 13,
        HOP_LIMIT = 1 << 14,
        ROLES = 1 << 16,
    }
}

impl Member {
    /// The role of a port that sends and receives.
    pub const FULL: u8 = 1;
    /// The role of a port that only sends, and still keeps the group alive.
    pub const SEND_ONLY_FULL: u8 = 8;
}

/// What a MAD is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// A path.
    Path(Path),
    /// A multicast group.
    Member(Member),
}

/// A MAD of the subnet administrator's class.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SaMad {
    /// What is asked or answered.
    pub method: SaMethod,
    /// How a request ended.
    pub status: SaStatus,
    /// Ties an answer to its request.
    pub transaction: u64,
    /// The fields of the record that the request means.
    pub components: u64,
    /// What it is about.
    pub record: Record,
}

impl SaMethod {
    /// The method of the answer to this one.
    pub fn response(self) -> Self {
        if self == Self::DELETE { Self::DELETE_RESPONSE } else { Self::GET_RESPONSE }
    }
}

impl SaMad {
    /// Reads a MAD. It may end with its record, as answers do that have passed through a kernel.
    pub fn parse(given: &[u8]) -> Result<Self, MadError> {
        let short = MadError::Length(given.len());
        let mut bytes = [0; SIZE];
        bytes.get_mut(..given.len()).ok_or(short)?.copy_from_slice(given);
        let header = MadHeader::parse(&bytes)?;
        if (header.class, header.class_version) != (CLASS, CLASS_VERSION) {
            return Err(MadError::NotAdministration(header.class, header.class_version));
        }
        let record = match header.attribute {
            PATH_ATTRIBUTE => Record::Path(Field::read(&bytes, RECORD_AT, 0)),
            MEMBER_ATTRIBUTE => Record::Member(Field::read(&bytes, RECORD_AT, 0)),
            other => return Err(MadError::Record(other)),
        };
        if given.len() < RECORD_AT / 8 + 8 * usize::from(record.words()) {
            return Err(short);
        }
        Ok(Self {
            method: SaMethod(header.method),
            status: SaStatus(header.status),
            transaction: header.transaction,
            components: Field::read(&bytes, MASK_AT, 64),
            record,
        })
    }

    /// Its bytes.
    pub fn emit(&self) -> [u8; SIZE] {
        let header = MadHeader {
            base_version: MadHeader::BASE_VERSION,
            class: CLASS,
            class_version: CLASS_VERSION,
            method: self.method.0,
            status: self.status.0,
            class_specific: 0,
            transaction: self.transaction,
            attribute: match self.record {
                Record::Path(_) => PATH_ATTRIBUTE,
                Record::Member(_) => MEMBER_ATTRIBUTE,
            },
            modifier: 0,
        };
        let mut bytes = header.emit();
        if matches!(self.method, SaMethod::GET_RESPONSE | SaMethod::DELETE_RESPONSE) {
            let words = if self.status == SaStatus::SUCCESS { self.record.words() } else { 0 };
            words.write(&mut bytes, RECORD_WORDS_AT, 16);
        }
        self.components.write(&mut bytes, MASK_AT, 64);
        match &self.record {
            Record::Path(path) => path.write(&mut bytes, RECORD_AT, 0),
            Record::Member(member) => member.write(&mut bytes, RECORD_AT, 0),
        }
        bytes
    }
}

impl Record {
    fn words(&self) -> u16 {
        match self {
            Self::Path(_) => 8,
            Self::Member(_) => 7,
        }
    }
}
