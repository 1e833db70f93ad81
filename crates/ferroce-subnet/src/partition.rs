//! Partitions, and the addresses that belong to them.

use std::net::IpAddr;

use ferroce_types::Gid;

/// A full member's key to the default partition.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The bit of a partition key that marks a full member.
pub(crate) const FULL: u16 = 0x8000;
/// OpenSM's Q_Key for a broadcast group.
const DEFAULT_QKEY: u32 = 0x0b1b;

/// Whether two keys name one partition.
pub fn same_partition(one: u16, other: u16) -> bool {
    (one ^ other) & !FULL == 0
}

/// Whether the holders of two keys hear each other: one of them must be a full member.
pub fn may_communicate(one: u16, other: u16) -> bool {
    same_partition(one, other) && (one | other) & FULL != 0
}

/// An IP address and a prefix length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Network {
    pub(crate) address: IpAddr,
    pub(crate) prefix: u8,
}

impl Network {
    pub(crate) fn bits_of(address: IpAddr) -> u8 {
        if address.is_ipv4() { 32 } else { 128 }
    }

    pub(crate) fn contains(self, address: IpAddr) -> bool {
        let bits = |address| u128::from_be_bytes(Gid::from(address).0);
        let host_bits = Self::bits_of(self.address) - self.prefix;
        let differing = (bits(self.address) ^ bits(address)).checked_shr(host_bits.into());
        self.address.is_ipv4() == address.is_ipv4() && differing.unwrap_or(0) == 0
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.contains(other.address) || other.contains(self.address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Partition {
    /// A full member's key.
    pub(crate) pkey: u16,
    /// Its broadcast group's.
    pub(crate) qkey: u32,
    /// `None` is everybody who is not `limited`.
    pub(crate) full: Option<Vec<Network>>,
    pub(crate) limited: Vec<Network>,
    /// The addresses that stand for IPoIB interfaces in it.
    pub(crate) ipoib: Vec<Network>,
}

impl Partition {
    pub(crate) fn new(pkey: u16) -> Self {
        let (limited, ipoib) = Default::default();
        Self { pkey: pkey | FULL, qkey: DEFAULT_QKEY, full: None, limited, ipoib }
    }

    /// The key that `address` holds. The narrowest entry decides, and full membership wins a tie.
    /// As under OpenSM, everybody is at least a limited member of the default partition.
    pub(crate) fn key_of(&self, address: IpAddr) -> Option<u16> {
        let narrowest = |networks: &[Network]| {
            let holding = networks.iter().filter(|network| network.contains(address));
            holding.map(|network| network.prefix).max()
        };
        let limited = narrowest(&self.limited);
        let full = match &self.full {
            Some(networks) => narrowest(networks).is_some_and(|full| Some(full) >= limited),
            None => limited.is_none(),
        };
        if full {
            return Some(self.pkey);
        }
        (limited.is_some() || self.pkey == DEFAULT_PKEY).then_some(self.pkey & !FULL)
    }
}
