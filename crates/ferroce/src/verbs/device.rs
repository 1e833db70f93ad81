//! Devices, and what they report.

use super::{Context, Gid, LinkLayer, Mtu, PortState};
use crate::backend::{Raw, on};
use crate::macros::debug_by;
use crate::{Backend, Result};

/// An RDMA device, from [`Backend::devices`]. Devices are equal if they are the same device.
#[derive(Clone)]
pub struct Device {
    backend: Backend,
    raw: Raw!(Device),
}

impl Device {
    pub(crate) fn new(backend: &Backend, raw: Raw!(Device)) -> Self {
        Self { backend: backend.clone(), raw }
    }

    /// Its name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        on!(&self.raw, |device| device.name())
    }

    /// Its node GUID.
    pub fn guid(&self) -> u64 {
        on!(&self.raw, |device| device.guid())
    }

    /// Whether it speaks iWARP, and so has no datagrams, path records or waiting for receives.
    pub fn is_iwarp(&self) -> bool {
        on!(&self.raw, |device| device.is_iwarp())
    }

    /// The back end that has it.
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// Opens a new context on it.
    pub fn open(&self) -> Result<Context> {
        Context::new(self, on!(&self.raw, |device, wrap| wrap(device.open()?)))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        on!(&self.raw, |device, _wrap, peel| peel(&other.raw).is_ok_and(|other| device.is(other)))
    }
}

impl Eq for Device {}

debug_by!(Device: name, backend);

/// A device's limits (`ibv_device_attr`).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceAttributes {
    /// The maker's IEEE OUI.
    pub vendor_id: u32,
    /// How many ports it has. They are numbered from 1.
    pub ports: u8,
    /// Bytes in one memory region.
    pub max_region_bytes: u64,
    /// Queue pairs.
    pub max_queue_pairs: u32,
    /// Work requests in one send or receive queue.
    pub max_work_requests: u32,
    /// Scatter or gather entries in one work request.
    pub max_sges: u32,
    /// Entries in one completion queue.
    pub max_completions: u32,
    /// READs and atomics that a peer may have in flight on one queue pair.
    pub max_responder_resources: u8,
    /// READs and atomics that one queue pair may have in flight.
    pub max_initiator_depth: u8,
    /// Whether it carries out atomic operations.
    pub has_atomics: bool,
}

/// The state of a port at one moment (`ibv_port_attr`).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAttributes {
    /// Whether it carries traffic.
    pub state: PortState,
    /// The kind of fabric.
    pub link_layer: LinkLayer,
    /// The largest payload of a packet, and so of a datagram.
    pub active_mtu: Mtu,
    /// Bytes in one message of a connection.
    pub max_message_bytes: u32,
    /// Its local identifier. A real RoCE adapter has none, and gives 0.
    pub lid: u16,
    /// The used entries of its GID table.
    pub gids: Vec<GidEntry>,
}

/// A used entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The GID.
    pub gid: Gid,
    /// The protocol that it is used with.
    pub kind: GidKind,
}

/// The protocol that a GID is used with (`ibv_gid_type`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand,
    /// RoCE directly over Ethernet.
    RoceV1,
    /// RoCE over UDP.
    RoceV2,
    /// The system's libibverbs is too old to tell.
    Unknown,
}
