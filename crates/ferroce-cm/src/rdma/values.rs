//! The values that calls on an id take and give.

use ferroce_types::Gid;
use ferroce_types::cm::{Address, ConnectionParameters, Ece, PathRecord};

/// Names an id. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u64);

/// A setting of an id (`rdma_set_option`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdOption {
    /// The traffic class of its packets.
    TypeOfService(u8),
    /// Whether it may share its address with ids that do not listen.
    ReuseAddress(bool),
    /// Whether it leaves the other address family alone.
    FamilyOnly(bool),
    /// The exponent of its queue pair's acknowledgement timeout.
    AckTimeout(u8),
    /// Its path, in place of route resolution.
    Path(PathRecord),
}

/// What one end sends when it connects or accepts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer<'a> {
    /// Its queue pair and depths: see [`complete_parameters`](crate::Manager::complete_parameters).
    pub parameters: ConnectionParameters,
    /// Bytes for the peer's program.
    pub private_data: &'a [u8],
    /// Its vendor options.
    pub ece: Ece,
}

/// Where an id stands (`rdma_addr`, and its device).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    /// Its own address, once it has one.
    pub source: Option<Address>,
    /// Its peer's.
    pub destination: Option<Address>,
    /// Its device's interface.
    pub interface: Option<u32>,
    /// Its own GID, or zeros.
    pub source_gid: Gid,
    /// Its peer's GID, or zeros.
    pub destination_gid: Gid,
    /// The partition key of its address, which is 0 on RoCE.
    pub pkey: u16,
}

/// An id's place in a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership {
    /// The address that was joined.
    pub address: Address,
    /// The group's GID.
    pub gid: Gid,
    /// Whether the id only sends.
    pub send_only: bool,
    /// What its events carry.
    pub token: u64,
}
