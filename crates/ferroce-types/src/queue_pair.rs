//! A queue pair's type, states and attributes.

use std::fmt;

use crate::{Access, AddressVector, Mtu, numbered};

numbered! {
    /// The transport service of a queue pair (`ibv_qp_type`).
    #[non_exhaustive]
    pub enum QpType: u32 {
        /// Reliable connected.
        Rc = 2,
        /// Unreliable connected.
        Uc = 3,
        /// Unreliable datagram.
        Ud = 4,
        /// The initiator's end of an extended reliable connection.
        XrcSend = 9,
        /// The target's end of an extended reliable connection.
        XrcReceive = 10,
    }
}

numbered! {
    /// The state of a queue pair (`ibv_qp_state`).
    #[derive(Default)]
    pub enum QpState: u32 {
        /// New or reset.
        #[default]
        Reset = 0,
        /// Receives may be posted.
        Init = 1,
        /// Packets are received.
        ReadyToReceive = 2,
        /// Packets are sent and received.
        ReadyToSend = 3,
        /// No new send request is started.
        SendQueueDrained = 4,
        /// An unreliable send failed; receiving goes on.
        SendQueueError = 5,
        /// All work is flushed.
        Error = 6,
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][self.raw() as usize])
    }
}

numbered! {
    /// Where a queue pair stands in path migration (`ibv_mig_state`).
    #[derive(Default)]
    pub enum MigrationState: u32 {
        /// It has no alternate path ready.
        #[default]
        Migrated = 0,
        /// It has an alternate path, and waits for the peer to have one.
        Rearm = 1,
        /// It moves to the alternate path when the primary fails.
        Armed = 2,
    }
}

/// The sizes of a queue pair's queues (`ibv_qp_cap`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpCapacity {
    /// Outstanding send requests.
    pub send_requests: u32,
    /// Outstanding receive requests.
    pub receive_requests: u32,
    /// Gather entries in a send request.
    pub send_sges: u32,
    /// Scatter entries in a receive request.
    pub receive_sges: u32,
    /// Bytes of inline data in a send request.
    pub inline_bytes: u32,
}

bitflags::bitflags! {
    /// Which attributes a modification sets (`ibv_qp_attr_mask`).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct QpMask: u32 {
        /// [`QpAttributes::state`].
        const STATE = 1;
        /// [`QpAttributes::current_state`].
        const CUR_STATE = 1 << 1;
        /// [`QpAttributes::notify_drained`].
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        /// [`QpAttributes::access`].
        const ACCESS_FLAGS = 1 << 3;
        /// [`QpAttributes::pkey_index`].
        const PKEY_INDEX = 1 << 4;
        /// [`QpAttributes::port`].
        const PORT = 1 << 5;
        /// [`QpAttributes::qkey`].
        const QKEY = 1 << 6;
        /// [`QpAttributes::path`].
        const AV = 1 << 7;
        /// [`QpAttributes::path_mtu`].
        const PATH_MTU = 1 << 8;
        /// [`QpAttributes::timeout`].
        const TIMEOUT = 1 << 9;
        /// [`QpAttributes::retry_count`].
        const RETRY_CNT = 1 << 10;
        /// [`QpAttributes::rnr_retry`].
        const RNR_RETRY = 1 << 11;
        /// [`QpAttributes::receive_psn`].
        const RQ_PSN = 1 << 12;
        /// [`QpAttributes::initiator_depth`].
        const MAX_QP_RD_ATOMIC = 1 << 13;
        /// The four `alternate_` attributes.
        const ALT_PATH = 1 << 14;
        /// [`QpAttributes::min_rnr_timer`].
        const MIN_RNR_TIMER = 1 << 15;
        /// [`QpAttributes::send_psn`].
        const SQ_PSN = 1 << 16;
        /// [`QpAttributes::responder_resources`].
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        /// [`QpAttributes::migration`].
        const PATH_MIG_STATE = 1 << 18;
        /// [`QpAttributes::capacity`].
        const CAP = 1 << 19;
        /// [`QpAttributes::destination_qp`].
        const DEST_QPN = 1 << 20;
        /// A rate limit, which the software device does not have.
        const RATE_LIMIT = 1 << 25;
    }
}

/// A queue pair's attributes (`ibv_qp_attr`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpAttributes {
    /// The state to move to, or the present one.
    pub state: QpState,
    /// The state that the caller believes it is in.
    pub current_state: QpState,
    /// The largest payload of a packet.
    pub path_mtu: Mtu,
    /// Where it stands in path migration.
    pub migration: MigrationState,
    /// The key that datagrams to it must carry.
    pub qkey: u32,
    /// The next sequence number that it expects.
    pub receive_psn: u32,
    /// The next sequence number that it sends.
    pub send_psn: u32,
    /// The peer's queue pair.
    pub destination_qp: u32,
    /// What the peer may do through it.
    pub access: Access,
    /// The sizes of its queues.
    pub capacity: QpCapacity,
    /// The way to the peer.
    pub path: AddressVector,
    /// The index of its partition key.
    pub pkey_index: u16,
    /// Its port, counted from 1.
    pub port: u8,
    /// The exponent of its acknowledgement timeout, in units of 4.096 µs; 0 waits for ever.
    pub timeout: u8,
    /// The way to the peer after migration.
    pub alternate_path: AddressVector,
    /// The partition key index after migration.
    pub alternate_pkey_index: u16,
    /// The port after migration.
    pub alternate_port: u8,
    /// The timeout after migration.
    pub alternate_timeout: u8,
    /// Whether an event tells when the send queue has drained.
    pub notify_drained: bool,
    /// Whether the send queue is still draining. Only reported.
    pub draining: bool,
    /// READs and atomics that it may have in flight.
    pub initiator_depth: u8,
    /// READs and atomics that the peer may have in flight.
    pub responder_resources: u8,
    /// The code of the time that the peer must wait when no receive is posted.
    pub min_rnr_timer: u8,
    /// Timeouts in a row that it survives.
    pub retry_count: u8,
    /// "Receiver not ready" answers in a row that it survives; 7 is any number.
    pub rnr_retry: u8,
}
