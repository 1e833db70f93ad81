//! The 32 bits of immediate data: three for the kind, and the rest for a value.

use super::Violation;

const VALUE_BITS: u32 = 29;
const DATA: u32 = 0;
const CREDIT: u32 = 4;
const MAPPING: u32 = 6;
const CONTROL: u32 = 7;

/// What a WRITE means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// It put this many bytes in the ring.
    Data(u32),
    /// The count of messages sent may now reach this. If the WRITE has bytes, they are a target.
    Credit(u16),
    /// It changed this entry of the mappings.
    Mapping(u32),
    /// The sender has finished with both directions.
    Disconnect,
    /// Nothing.
    Keepalive,
    /// The sender has written its last byte.
    Shutdown,
}

impl Message {
    pub fn parse(immediate: u32) -> Result<Self, Violation> {
        Ok(match (immediate >> VALUE_BITS, immediate & ((1 << VALUE_BITS) - 1)) {
            (DATA, length) => Self::Data(length),
            // librdmacm lets the count carry into the bits above it.
            (CREDIT, limit) => Self::Credit(limit as u16),
            (MAPPING, index) => Self::Mapping(index),
            (CONTROL, 0) => Self::Disconnect,
            (CONTROL, 2) => Self::Shutdown,
            (CONTROL, _) => Self::Keepalive,
            _ => return Err(Violation("it sent a message of a reserved kind")),
        })
    }

    pub fn emit(self) -> u32 {
        let (kind, value) = match self {
            Self::Data(length) => (DATA, length),
            Self::Credit(limit) => (CREDIT, limit.into()),
            Self::Mapping(index) => (MAPPING, index),
            Self::Disconnect => (CONTROL, 0),
            Self::Keepalive => (CONTROL, 1),
            Self::Shutdown => (CONTROL, 2),
        };
        kind << VALUE_BITS | value
    }
}
