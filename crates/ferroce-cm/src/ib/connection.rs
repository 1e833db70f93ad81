//! The state of one connection or service lookup.

use std::time::Duration;

use ferroce_types::cm::PathRecord;
use ferroce_types::{
    AddressVector, GlobalRoute, Instant, LinkLayer, Mtu, Port, QpType, Result, bail, limits,
};
use ferroce_wire::mad::{CmMad, Message};

use super::timing::{MAX_RETRIES, RESPONSE_TIMEOUT, duration};
use super::transmit;
use crate::rdma::ip_of;
use crate::{Environment, Flow, Id, Incoming, Recipient};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    Timewait,
    SidrRequestSent,
    SidrRequestReceived,
    Closed,
}

impl State {
    /// Completes "the connection ...".
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::RequestSent | Self::SidrRequestSent => "waits for the answer to its request",
            Self::RequestReceived | Self::SidrRequestReceived => "has not been accepted",
            Self::ReplySent => "has been accepted, and waits for the peer",
            Self::ReplyReceived => "has the peer's response, and is not established",
            Self::Established => "is established",
            Self::DisconnectSent | Self::DisconnectReceived | Self::Timewait => "is disconnected",
            Self::Closed => "has been answered, refused, withdrawn or ended",
        }
    }
}

/// How MADs get to a peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MadPath {
    pub(crate) flow: Flow,
    /// Whether the peer is on this host.
    pub(crate) local: bool,
}

impl MadPath {
    pub(super) fn back(incoming: &Incoming<'_>) -> Self {
        let Flow { source, destination, .. } = incoming.flow;
        // What is left of the sender's hop limit says nothing about the way back.
        let flow =
            Flow { source: destination, destination: source, hop_limit: u8::MAX, ..incoming.flow };
        Self { flow, local: incoming.local }
    }
}

/// A path, with what MADs and a queue pair need to follow it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ResolvedPath {
    pub(crate) record: PathRecord,
    pub(crate) mad_path: MadPath,
    pub(crate) qp_path: QpPath,
}

impl ResolvedPath {
    pub(crate) fn new(
        environment: &dyn Environment,
        port: &Port,
        record: PathRecord,
        interface: u32,
        local: bool,
    ) -> Result<Self> {
        // An InfiniBand path counts its own routers, not those of the IP network under it.
        const HOPS_UNDER_INFINIBAND: u8 = 64;
        let ethernet = port.link_layer == LinkLayer::Ethernet;
        let flow = Flow {
            source: ip_of(environment, record.source)?,
            destination: ip_of(environment, record.destination)?,
            interface,
            flow_label: record.flow_label,
            hop_limit: if ethernet { record.hop_limit } else { HOPS_UNDER_INFINIBAND },
            traffic_class: record.traffic_class,
        };
        Ok(Self { record, mad_path: MadPath { flow, local }, qp_path: QpPath::on(port, &record)? })
    }
}

/// A path, as a queue pair needs it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QpPath {
    pub(crate) address: AddressVector,
    pub(crate) pkey_index: u16,
    /// The exponent of the acknowledgement timeout.
    pub(crate) timeout: u8,
}

impl QpPath {
    /// Fails if the port lacks the path's source or partition.
    pub(crate) fn on(port: &Port, path: &PathRecord) -> Result<Self> {
        const PARTITION: u16 = 0x7fff;
        let Some(source_index) = port.gid_index(path.source) else {
            bail!(EINVAL, "the device does not have GID {}", path.source);
        };
        let Some(pkey_index) = port.pkeys.iter().position(|key| (key ^ path.pkey) & PARTITION == 0)
        else {
            bail!(EINVAL, "the device does not have P_Key {:#06x}", path.pkey);
        };
        let global = GlobalRoute {
            destination: path.destination,
            source_index,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
        };
        // LIDs suffice within an InfiniBand subnet, for a port's first GID.
        let routed =
            port.link_layer == LinkLayer::Ethernet || path.hop_limit > 0 || source_index > 0;
        let address = AddressVector {
            global: routed.then_some(global),
            destination_lid: path.destination_lid,
            service_level: path.service_level,
            source_path_bits: 0,
            static_rate: path.rate,
            port: limits::PORT,
        };
        let timeout = path.packet_lifetime.min(30) + 1;
        Ok(Self { address, pkey_index: pkey_index as u16, timeout })
    }
}

/// What the handshake has settled about the local queue pair.
#[derive(Debug, Default)]
pub(super) struct QueuePair {
    pub(super) local_qp: u32,
    pub(super) remote_qp: u32,
    pub(super) receive_psn: u32,
    pub(super) send_psn: u32,
    pub(super) responder_resources: u8,
    pub(super) initiator_depth: u8,
    pub(super) retry_count: u8,
    pub(super) rnr_retry_count: u8,
    pub(super) mtu: Mtu,
    pub(super) primary: QpPath,
    pub(super) alternate: Option<Box<ResolvedPath>>,
}

/// A message that is sent again until it is answered.
#[derive(Debug)]
pub(super) struct Unanswered {
    pub(super) mad: CmMad,
    pub(super) retries_left: u8,
    pub(super) interval: Duration,
    /// Whether an MRA has lengthened `interval`.
    pub(super) extended: bool,
    /// Whether it has yet to be sent for the first time.
    pub(super) waiting: bool,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) owner: Id,
    pub(super) state: State,
    pub(super) qp_type: QpType,
    pub(super) local_id: u32,
    pub(super) remote_id: u32,
    pub(super) local_guid: u64,
    /// Set while the connection is in the indexes by remote ID and queue pair.
    pub(super) remote_guid: Option<u64>,
    /// The block of the peer's process, if that is on this host.
    pub(super) peer_block: Option<u16>,
    /// Whether the peer has died. Its IDs may then be another process's, so nothing is sent.
    pub(super) peer_gone: bool,
    /// Whether it was local, and ended with its DREQ unanswered. The DREP is then only recorded.
    pub(super) peer_left_early: bool,
    /// The Q_Key of the peer's REQ or REP.
    pub(super) peer_mark: u32,
    pub(super) mad_path: MadPath,
    /// The service that was asked for, while messages can name the peer in no other way.
    pub(super) service: Recipient,
    pub(super) service_id: u64,
    /// The requester's ECE vendor.
    pub(super) vendor_id: u32,
    pub(super) transaction: u64,
    pub(super) response_time: Duration,
    pub(super) max_retries: u8,
    pub(super) unanswered: Option<Box<Unanswered>>,
    pub(super) deadline: Option<Instant>,
    pub(super) queue_pair: QueuePair,
}

impl Connection {
    pub(super) fn new(
        owner: Id,
        local_id: u32,
        state: State,
        qp_type: QpType,
        mad_path: MadPath,
    ) -> Self {
        Self {
            owner,
            state,
            qp_type,
            local_id,
            remote_id: 0,
            local_guid: 0,
            remote_guid: None,
            peer_block: None,
            peer_gone: false,
            peer_left_early: false,
            peer_mark: 0,
            mad_path,
            service: Recipient::Anyone,
            service_id: 0,
            vendor_id: 0,
            transaction: local_id.into(),
            response_time: duration(RESPONSE_TIMEOUT),
            max_retries: MAX_RETRIES,
            unanswered: None,
            deadline: None,
            queue_pair: QueuePair::default(),
        }
    }

    pub(super) fn send(&self, environment: &mut dyn Environment, message: impl Into<Message>) {
        let mad = CmMad { transaction: self.transaction, modifier: 0, message: message.into() };
        self.send_mad(environment, &mad);
    }

    /// Returns the block of the local process that a request went to.
    pub(super) fn send_mad(&self, environment: &mut dyn Environment, mad: &CmMad) -> Option<u16> {
        if self.peer_gone {
            if self.peer_left_early {
                environment.record(&mad.emit(), &self.mad_path.flow);
            }
            return None;
        }
        let recipient = match self.state {
            State::RequestSent | State::SidrRequestSent => self.service,
            _ => Recipient::Communication(self.remote_id),
        };
        transmit(environment, mad, self.mad_path.flow, self.mad_path.local, recipient)
    }
}
