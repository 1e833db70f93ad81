//! A peer's memory, as this side knows it.

use std::ops::{Bound, RangeBounds};

use ferroce_types::RemoteAddress;

use crate::{Error, Result};

/// A range of a peer's registered memory, with the key to it.
///
/// The owner gets one from [`MemoryRegion::remote`](super::MemoryRegion::remote) and sends it over.
/// It is only a claim: the owner's device checks each access.
///
/// ```
/// use ferroce::RemoteMemory;
///
/// let sent = RemoteMemory::new(0x7000, 4096, 0x1234).to_bytes();
/// let tail = RemoteMemory::from_bytes(&sent)?.slice(4000..)?;
/// assert_eq!((tail.address(), tail.len()), (0x7000 + 4000, 96));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteMemory {
    address: u64,
    length: u64,
    key: u32,
}

impl RemoteMemory {
    /// The size of the [encoded form](Self::to_bytes).
    pub const BYTES: usize = 20;

    /// `length` bytes at `address`, under the remote key `key`.
    pub const fn new(address: u64, length: u64, key: u32) -> Self {
        Self { address, length, key }
    }

    /// Where it starts, in the peer's addresses.
    pub const fn address(self) -> u64 {
        self.address
    }

    /// Its size in bytes.
    pub const fn len(self) -> u64 {
        self.length
    }

    /// Whether it has no bytes.
    pub const fn is_empty(self) -> bool {
        self.length == 0
    }

    /// The remote key.
    pub const fn key(self) -> u32 {
        self.key
    }

    /// Part of it, by offsets.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<u64>) -> Result<Self> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let (offset, length) = within(bounds, self.length)?;
        Ok(Self { address: self.address.wrapping_add(offset), length, key: self.key })
    }

    /// The address, the length and the key, in that order and big-endian.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.length.to_be_bytes());
        bytes[16..].copy_from_slice(&self.key.to_be_bytes());
        bytes
    }

    /// Reads the encoded form from the start of `bytes`, which may go on, as private data does.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (address, rest) = bytes.split_first_chunk()?;
            let (length, rest) = rest.split_first_chunk()?;
            let key = u32::from_be_bytes(*rest.first_chunk()?);
            Some(Self::new(u64::from_be_bytes(*address), u64::from_be_bytes(*length), key))
        };
        let (given, needed) = (bytes.len(), Self::BYTES);
        parse().ok_or_else(|| {
            Error::invalid(format!("remote memory takes {needed} bytes, not {given}"))
        })
    }

    #[inline]
    pub(super) fn start(self) -> RemoteAddress {
        RemoteAddress { address: self.address, key: self.key }
    }
}

/// The offset and the length of `range`, which must lie within `size` bytes.
#[inline]
pub(super) fn within(range: (Bound<u64>, Bound<u64>), size: u64) -> Result<(u64, u64)> {
    let start = match range.0 {
        Bound::Included(start) => Some(start),
        Bound::Excluded(before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.1 {
        Bound::Included(last) => last.checked_add(1),
        Bound::Excluded(end) => Some(end),
        Bound::Unbounded => Some(size),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= size => Ok((start, end - start)),
        _ => {
            let [start, end] = [start, end].map(|bound| bound.unwrap_or(u64::MAX));
            Err(Error::invalid(format!("the range {start}..{end} is not within {size} bytes")))
        }
    }
}
