//! The connection manager's messages (InfiniBand volume 1, 12.6 to 12.11). Linux has the same
//! layouts, by table, in `include/rdma/ibta_vol1_c12.h`.
//!
//! "Local" is the sender's side. Times are exponents, in units of 4.096 µs.

use ferroce_types::{Gid, QpType};

use super::layout::{Field, layout};
use super::{RejectReason, SidrStatus, Subject};

layout! {
    /// A path, as a REQ describes it.
    pub struct Path {
        /// The sender's LID. 0 in an alternate path means that there is none.
        local_lid: u16 = [0, 0, 16],
        /// The receiver's LID.
        remote_lid: u16 = [2, 0, 16],
        /// The sender's GID.
        local_gid: Gid = [4, 0, 128],
        /// The receiver's GID.
        remote_gid: Gid = [20, 0, 128],
        /// The flow label.
        flow_label: u32 = [36, 0, 20],
        /// The rate code.
        rate: u8 = [39, 2, 6],
        /// The traffic class.
        traffic_class: u8 = [40, 0, 8],
        /// The hop limit.
        hop_limit: u8 = [41, 0, 8],
        /// The service level.
        service_level: u8 = [42, 0, 4],
        /// Whether no router lies on it.
        subnet_local: bool = [42, 4, 1],
        /// The acknowledgement timeout for the receiver's queue pair.
        ack_timeout: u8 = [43, 0, 5],
    }

    /// REQ: asks for a connection. Table 106.
    pub struct Request {
        /// The sender's communication ID.
        local_id: u32 = [0, 0, 32],
        /// The ECE vendor.
        vendor_id: u32 = [5, 0, 24],
        /// The service that is wanted.
        service_id: u64 = [8, 0, 64],
        /// The sender's node GUID.
        guid: u64 = [16, 0, 64],
        /// For reliable datagrams.
        qkey: u32 = [28, 0, 32],
        /// The sender's queue pair.
        qp_number: u32 = [32, 0, 24],
        /// READs and atomics that the sender serves at once.
        responder_resources: u8 = [35, 0, 8],
        /// For reliable datagrams.
        local_eecn: u32 = [36, 0, 24],
        /// READs and atomics that the sender issues at once.
        initiator_depth: u8 = [39, 0, 8],
        /// For reliable datagrams.
        remote_eecn: u32 = [40, 0, 24],
        /// How long the receiver may take to answer.
        remote_response_timeout: u8 = [43, 0, 5],
        /// The transport: see [`qp_type`](Self::qp_type).
        transport: u8 = [43, 5, 2],
        /// Whether the sender gives flow-control credits.
        flow_control: bool = [43, 7, 1],
        /// The first sequence number that the sender expects.
        starting_psn: u32 = [44, 0, 24],
        /// How long the sender may take to answer.
        local_response_timeout: u8 = [47, 0, 5],
        /// Both queue pairs' retry count.
        retry_count: u8 = [47, 5, 3],
        /// The partition key.
        pkey: u16 = [48, 0, 16],
        /// The path MTU's code.
        mtu: u8 = [50, 0, 4],
        /// For reliable datagrams.
        rdc_exists: bool = [50, 4, 1],
        /// The receiver's RNR retry count.
        rnr_retry_count: u8 = [50, 5, 3],
        /// How often either side may resend a message.
        max_retries: u8 = [51, 0, 4],
        /// Whether the sender's queue pair has a shared receive queue.
        shared_receive_queue: bool = [51, 4, 1],
        /// Extends `transport`.
        extended_transport: u8 = [51, 5, 3],
        /// The path to use.
        primary: Path = [52, 0, 44 * 8],
        /// The path to migrate to.
        alternate: Path = [96, 0, 44 * 8],
        /// Bytes for the layer above.
        private_data: [u8; 92] = [140, 0, 92 * 8],
    }

    /// MRA: a message has arrived, and its answer will take longer. Table 107.
    pub struct MessageReceipt {
        /// The sender's communication ID.
        local_id: u32 = [0, 0, 32],
        /// The receiver's.
        remote_id: u32 = [4, 0, 32],
        /// The message that has arrived.
        subject: Subject = [8, 0, 2],
        /// How long the answer may take.
        service_timeout: u8 = [9, 0, 5],
        /// Bytes for the layer above.
        private_data: [u8; 222] = [10, 0, 222 * 8],
    }

    /// REJ: refuses or withdraws a connection. Table 108.
    pub struct Reject {
        /// The sender's communication ID, or 0.
        local_id: u32 = [0, 0, 32],
        /// The receiver's, or 0 if the sender never learned it.
        remote_id: u32 = [4, 0, 32],
        /// The message that is refused.
        subject: Subject = [8, 0, 2],
        /// The bytes of `information` that count.
        information_length: u8 = [9, 0, 7],
        /// Why.
        reason: RejectReason = [10, 0, 16],
        /// The additional reject information (ARI).
        information: [u8; 72] = [12, 0, 72 * 8],
        /// Bytes for the layer above.
        private_data: [u8; 148] = [84, 0, 148 * 8],
    }

    /// REP: accepts a connection. Table 110.
    pub struct Reply {
        /// The sender's communication ID.
        local_id: u32 = [0, 0, 32],
        /// The receiver's.
        remote_id: u32 = [4, 0, 32],
        /// For reliable datagrams.
        qkey: u32 = [8, 0, 32],
        /// The sender's queue pair, unless it is an XRC target.
        qp_number: u32 = [12, 0, 24],
        /// See [`vendor_id`](Self::vendor_id).
        vendor_high: u8 = [15, 0, 8],
        /// The sender's queue pair, if it is an XRC target.
        local_eecn: u32 = [16, 0, 24],
        /// See [`vendor_id`](Self::vendor_id).
        vendor_middle: u8 = [19, 0, 8],
        /// The first sequence number that the sender expects.
        starting_psn: u32 = [20, 0, 24],
        /// See [`vendor_id`](Self::vendor_id).
        vendor_low: u8 = [23, 0, 8],
        /// READs and atomics that the sender serves at once.
        responder_resources: u8 = [24, 0, 8],
        /// READs and atomics that the sender issues at once.
        initiator_depth: u8 = [25, 0, 8],
        /// How long the sender's device may take to acknowledge.
        ack_delay: u8 = [26, 0, 5],
        /// 0 if the alternate path is accepted.
        failover: u8 = [26, 5, 2],
        /// Whether the sender gives flow-control credits.
        flow_control: bool = [26, 7, 1],
        /// The receiver's RNR retry count.
        rnr_retry_count: u8 = [27, 0, 3],
        /// Whether the sender's queue pair has a shared receive queue.
        shared_receive_queue: bool = [27, 3, 1],
        /// The sender's node GUID.
        guid: u64 = [28, 0, 64],
        /// Bytes for the layer above.
        private_data: [u8; 196] = [36, 0, 196 * 8],
    }

    /// RTU: ends the handshake. Table 111.
    pub struct ReadyToUse {
        /// The sender's communication ID.
        local_id: u32 = [0, 0, 32],
        /// The receiver's.
        remote_id: u32 = [4, 0, 32],
        /// Bytes for the layer above.
        private_data: [u8; 224] = [8, 0, 224 * 8],
    }

    /// DREQ: ends a connection. Table 112.
    pub struct DisconnectRequest {
        /// The sender's communication ID.
        local_id: u32 = [0, 0, 32],
        /// The receiver's.
        remote_id: u32 = [4, 0, 32],
        /// The receiver's queue pair.
        remote_qp: u32 = [8, 0, 24],
        /// Bytes for the layer above.
        private_data: [u8; 220] = [12, 0, 220 * 8],
    }

    /// DREP: answers a DREQ. Table 113.
    pub struct DisconnectReply {
        /// The sender's communication ID.
        local_id: u32 = [0, 0, 32],
        /// The receiver's.
        remote_id: u32 = [4, 0, 32],
        /// Bytes for the layer above.
        private_data: [u8; 224] = [8, 0, 224 * 8],
    }

    /// SIDR_REQ: asks where a datagram service is. Table 119.
    pub struct SidrRequest {
        /// The sender's name for this request.
        request_id: u32 = [0, 0, 32],
        /// The partition key.
        pkey: u16 = [4, 0, 16],
        /// The service that is wanted.
        service_id: u64 = [8, 0, 64],
        /// Bytes for the layer above.
        private_data: [u8; 216] = [16, 0, 216 * 8],
    }

    /// SIDR_REP: says where a datagram service is. Table 120.
    pub struct SidrReply {
        /// The request that it answers.
        request_id: u32 = [0, 0, 32],
        /// How the lookup ended.
        status: SidrStatus = [4, 0, 8],
        /// The bytes of `information` that count.
        information_length: u8 = [5, 0, 8],
        /// The top 16 bits of the ECE vendor.
        vendor_high: u16 = [6, 0, 16],
        /// The service's queue pair.
        qp_number: u32 = [8, 0, 24],
        /// The low 8 bits of the ECE vendor.
        vendor_low: u8 = [11, 0, 8],
        /// The service that was wanted.
        service_id: u64 = [12, 0, 64],
        /// The key that datagrams to it must carry.
        qkey: u32 = [20, 0, 32],
        /// More about the status.
        information: [u8; 72] = [24, 0, 72 * 8],
        /// Bytes for the layer above.
        private_data: [u8; 136] = [96, 0, 136 * 8],
    }
}

impl Request {
    /// The type of queue pair that the receiver needs, if it is a known one.
    pub fn qp_type(&self) -> Option<QpType> {
        match (self.transport, self.extended_transport) {
            (0, _) => Some(QpType::Rc),
            (1, _) => Some(QpType::Uc),
            (3, 1) => Some(QpType::XrcReceive),
            _ => None,
        }
    }

    /// Names the transport of the sender's queue pair, which is RC, UC or an XRC initiator.
    pub fn set_qp_type(&mut self, qp_type: QpType) {
        (self.transport, self.extended_transport) = match qp_type {
            QpType::Uc => (1, 0),
            QpType::XrcSend => (3, 1),
            _ => (0, 0),
        };
    }
}

impl Reply {
    /// The ECE vendor.
    pub fn vendor_id(&self) -> u32 {
        u32::from_be_bytes([0, self.vendor_high, self.vendor_middle, self.vendor_low])
    }

    /// Sets the ECE vendor.
    pub fn set_vendor_id(&mut self, vendor_id: u32) {
        [_, self.vendor_high, self.vendor_middle, self.vendor_low] = vendor_id.to_be_bytes();
    }
}
