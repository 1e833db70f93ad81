//! Management datagrams: the common header, the connection manager's messages, and [`sa`].
//!
//! Parsing never panics, and keeps every bit that is not reserved.

mod codes;
mod header;
mod layout;
mod messages;
pub mod sa;

pub use codes::{RejectReason, SidrStatus, Subject};
pub use header::MadHeader;
use layout::Field;
pub use messages::{
    DisconnectReply, DisconnectRequest, MessageReceipt, Path, ReadyToUse, Reject, Reply, Request,
    SidrReply, SidrRequest,
};

/// The size of every MAD, in bytes.
pub const SIZE: usize = 256;

const CM_CLASS: u8 = 0x07;
const CM_CLASS_VERSION: u8 = 2;
const METHOD_SEND: u8 = 0x03;

/// Why bytes are not the MAD that was expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MadError {
    /// It has the wrong size.
    #[error("a MAD has 256 bytes, not {0}")]
    Length(usize),
    /// Its header's version is unknown.
    #[error("MAD base version {0} is unknown")]
    BaseVersion(u8),
    /// It is for another management class.
    #[error("MAD class {0:#04x} is not the connection manager's")]
    Class(u8),
    /// Its class version is unknown.
    #[error("CM class version {0} is unknown")]
    ClassVersion(u8),
    /// Its method is not Send.
    #[error("MAD method {0:#04x} is not Send")]
    Method(u8),
    /// Its message is unknown, or is LAP or APR, which RoCE does not use.
    #[error("CM attribute {0:#06x} is not supported")]
    Attribute(u16),
    /// It is not for the subnet administrator's class and version.
    #[error("MAD class {0:#04x}, version {1}, is not the subnet administrator's")]
    NotAdministration(u8, u8),
    /// It is about neither a path nor a multicast group.
    #[error("SA attribute {0:#06x} is not supported")]
    Record(u16),
}

/// A MAD of the connection manager's class.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CmMad {
    /// Ties the messages of one exchange together.
    pub transaction: u64,
    /// The ECE options, in requests and replies.
    pub modifier: u32,
    /// What it says.
    pub message: Message,
}

macro_rules! messages {
    ($($name:ident = $attribute:literal $short:literal,)*) => {
        /// A message of the connection manager.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Message {
            $(#[doc = concat!($short, ".")] $name($name),)*
        }

        impl Message {
            /// The specification's name for it.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $short,)*
                }
            }

            fn attribute(&self) -> u16 {
                match self {
                    $(Self::$name(_) => $attribute,)*
                }
            }

            fn read(attribute: u16, body: &[u8]) -> Result<Self, MadError> {
                match attribute {
                    $($attribute => Ok(Self::$name(Field::read(body, 0, 0))),)*
                    other => Err(MadError::Attribute(other)),
                }
            }

            fn write(&self, body: &mut [u8]) {
                match self {
                    $(Self::$name(message) => message.write(body, 0, 0),)*
                }
            }
        }

        $(impl From<$name> for Message {
            fn from(message: $name) -> Self {
                Self::$name(message)
            }
        })*
    };
}

messages! {
    Request = 0x10 "REQ",
    MessageReceipt = 0x11 "MRA",
    Reject = 0x12 "REJ",
    Reply = 0x13 "REP",
    ReadyToUse = 0x14 "RTU",
    DisconnectRequest = 0x15 "DREQ",
    DisconnectReply = 0x16 "DREP",
    SidrRequest = 0x17 "SIDR_REQ",
    SidrReply = 0x18 "SIDR_REP",
}

impl CmMad {
    /// Reads a whole MAD.
    pub fn parse(bytes: &[u8]) -> Result<Self, MadError> {
        let header = MadHeader::parse(bytes)?;
        if header.class != CM_CLASS {
            return Err(MadError::Class(header.class));
        }
        if header.class_version != CM_CLASS_VERSION {
            return Err(MadError::ClassVersion(header.class_version));
        }
        if header.method != METHOD_SEND {
            return Err(MadError::Method(header.method));
        }
        let message = Message::read(header.attribute, &bytes[MadHeader::SIZE..])?;
        Ok(Self { transaction: header.transaction, modifier: header.modifier, message })
    }

    /// Its bytes.
    pub fn emit(&self) -> [u8; SIZE] {
        let header = MadHeader {
            base_version: MadHeader::BASE_VERSION,
            class: CM_CLASS,
            class_version: CM_CLASS_VERSION,
            method: METHOD_SEND,
            status: 0,
            class_specific: 0,
            transaction: self.transaction,
            attribute: self.message.attribute(),
            modifier: self.modifier,
        };
        let mut bytes = header.emit();
        self.message.write(&mut bytes[MadHeader::SIZE..]);
        bytes
    }
}
