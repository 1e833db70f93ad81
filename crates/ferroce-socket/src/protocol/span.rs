//! Ranges of registered memory, as the protocol writes them.

/// The order of the bytes in a number. Table entries are written in their reader's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    /// Turns big-endian bytes into this order, or back.
    pub fn arrange<const N: usize>(self, mut bytes: [u8; N]) -> [u8; N] {
        if self == Self::Little {
            bytes.reverse();
        }
        bytes
    }
}

/// A range of memory, and the key that lets a peer write it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

impl Span {
    pub const BYTES: usize = 16;

    pub fn parse(bytes: &[u8; Self::BYTES], order: ByteOrder) -> Self {
        Self {
            address: u64::from_be_bytes(order.arrange(field(bytes, 0))),
            key: u32::from_be_bytes(order.arrange(field(bytes, 8))),
            length: u32::from_be_bytes(order.arrange(field(bytes, 12))),
        }
    }

    pub fn emit(self, order: ByteOrder) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&order.arrange(self.address.to_be_bytes()));
        bytes[8..12].copy_from_slice(&order.arrange(self.key.to_be_bytes()));
        bytes[12..].copy_from_slice(&order.arrange(self.length.to_be_bytes()));
        bytes
    }

    /// The `length` bytes at `offset`. The memory's owner checks that they are in range.
    pub fn part(self, offset: u64, length: u32) -> Self {
        Self { address: self.address.wrapping_add(offset), key: self.key, length }
    }
}

/// The bytes at a fixed place in a record.
pub fn field<const N: usize, const RECORD: usize>(record: &[u8; RECORD], at: usize) -> [u8; N] {
    std::array::from_fn(|index| record[at + index])
}
