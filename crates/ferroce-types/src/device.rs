//! What a device's port reports.

use crate::{Gid, numbered};

numbered! {
    /// The largest payload of one packet.
    #[derive(Default, PartialOrd, Ord)]
    pub enum Mtu: u8 {
        /// 256 bytes.
        Bytes256 = 1,
        /// 512 bytes.
        Bytes512 = 2,
        /// 1024 bytes.
        #[default]
        Bytes1024 = 3,
        /// 2048 bytes.
        Bytes2048 = 4,
        /// 4096 bytes.
        Bytes4096 = 5,
    }
}

impl Mtu {
    /// The size in bytes.
    #[inline]
    pub const fn bytes(self) -> u32 {
        128 << self.raw()
    }

    /// How many packets carry `length` bytes. An empty message takes one.
    #[inline]
    pub const fn packets(self, length: u32) -> u32 {
        (length.saturating_sub(1) >> (7 + self.raw())) + 1
    }

    /// The largest that leaves room for RoCE's headers on an interface with this MTU.
    pub fn for_interface(interface_mtu: u32) -> Self {
        const HEADERS: u32 = 96;
        [Self::Bytes4096, Self::Bytes2048, Self::Bytes1024, Self::Bytes512]
            .into_iter()
            .find(|mtu| mtu.bytes() + HEADERS <= interface_mtu)
            .unwrap_or(Self::Bytes256)
    }
}

numbered! {
    /// Whether a port carries traffic.
    pub enum PortState: u32 {
        /// No link.
        Down = 1,
        /// A link that the subnet manager has not configured.
        Init = 2,
        /// Configured, and not yet sending.
        Armed = 3,
        /// In service.
        Active = 4,
        /// In service, with a link error under recovery.
        ActiveDefer = 5,
    }
}

numbered! {
    /// The kind of fabric that a port is on.
    pub enum LinkLayer: u8 {
        /// InfiniBand: LIDs, partitions and a subnet administrator.
        InfiniBand = 1,
        /// Ethernet, with RoCE.
        Ethernet = 2,
    }
}

/// A used entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The GID.
    pub gid: Gid,
    /// Whether it calls itself RoCE v1, as some do when an adapter is imitated.
    pub roce_v1: bool,
}

/// The state of a software device's one port, at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Whether it carries traffic.
    pub state: PortState,
    /// The kind of fabric.
    pub link_layer: LinkLayer,
    /// The MTU that its interface allows.
    pub active_mtu: Mtu,
    /// Its local identifier. On Ethernet it stands for the address at GID index 0.
    pub lid: u16,
    /// The used entries of its GID table, by rising index.
    pub gids: Vec<GidEntry>,
    /// Its partition keys, by index.
    pub pkeys: Vec<u16>,
}

impl Port {
    /// The GID at `index`, unless that entry is empty.
    pub fn gid(&self, index: u8) -> Option<Gid> {
        self.gids.iter().find(|entry| entry.index == index).map(|entry| entry.gid)
    }

    /// Where `gid` stands in the table.
    pub fn gid_index(&self, gid: Gid) -> Option<u8> {
        self.gids.iter().find(|entry| entry.gid == gid && !entry.roce_v1).map(|entry| entry.index)
    }
}
