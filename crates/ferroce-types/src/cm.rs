//! The connection manager's addresses, parameters and events.

use std::net::SocketAddr;

use crate::{AddressVector, Gid, Mtu, numbered};

numbered! {
    /// A set of ports, with its own service IDs (`rdma_port_space`).
    #[non_exhaustive]
    pub enum PortSpace: u16 {
        /// Sockets Direct Protocol: the private data is its hello.
        Sdp = 0x0001,
        /// Datagrams with the IPoIB broadcast group's Q_Key.
        Ipoib = 0x0002,
        /// Reliable connections.
        Tcp = 0x0106,
        /// Datagrams.
        Udp = 0x0111,
        /// Either, as the queue pair type says.
        Ib = 0x013f,
        /// Reliable connections, apart from the TCP space's.
        Sctp = 0x0183,
    }
}

/// A native InfiniBand address (`sockaddr_ib`), in host order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct IbAddress {
    /// The port's GID.
    pub gid: Gid,
    /// The partition key.
    pub pkey: u16,
    /// Traffic class and flow label.
    pub flow_info: u32,
    /// The service ID.
    pub service_id: u64,
    /// The bits of the service ID that count.
    pub service_mask: u64,
    /// The scope.
    pub scope_id: u64,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// `AF_INET` or `AF_INET6`.
    Ip(SocketAddr),
    /// `AF_IB`.
    Ib(IbAddress),
}

/// A path between two ports (`ibv_sa_path_rec`), in host order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathRecord {
    /// The service that it was asked for.
    pub service_id: u64,
    /// The remote port's GID.
    pub destination: Gid,
    /// The local port's GID.
    pub source: Gid,
    /// The remote port's LID.
    pub destination_lid: u16,
    /// The local port's LID.
    pub source_lid: u16,
    /// The 20-bit flow label.
    pub flow_label: u32,
    /// The hop limit.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// Whether it works in both directions.
    pub reversible: bool,
    /// The partition key.
    pub pkey: u16,
    /// The service level.
    pub service_level: u8,
    /// The largest payload of a packet.
    pub mtu: Mtu,
    /// The `ibv_rate` code.
    pub rate: u8,
    /// The exponent of a packet's longest life, in units of 4.096 µs.
    pub packet_lifetime: u8,
}

/// Enhanced connection establishment: vendor options that both ends agree on (`ibv_ece`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    /// The 24-bit vendor; 0 for none.
    pub vendor_id: u32,
    /// The vendor's options.
    pub options: u32,
}

/// What one end says when it connects or accepts (`rdma_conn_param`, less its private data).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectionParameters {
    /// READs and atomics that the peer may have in flight.
    pub responder_resources: u8,
    /// READs and atomics that this end may have in flight.
    pub initiator_depth: u8,
    /// Whether this end sends flow-control credits.
    pub flow_control: bool,
    /// Both queue pairs' retry count; ignored on accept.
    pub retry_count: u8,
    /// The peer's RNR retry count.
    pub rnr_retry_count: u8,
    /// Whether the queue pair has a shared receive queue.
    pub shared_receive_queue: bool,
    /// The queue pair's number.
    pub qp_number: u32,
}

/// Where to send datagrams (`rdma_ud_param`, less its private data).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DatagramParameters {
    /// The way to the peer or group.
    pub address: AddressVector,
    /// The remote queue pair.
    pub qp_number: u32,
    /// The key that datagrams must carry.
    pub qkey: u32,
}

numbered! {
    /// What happened to an id (`rdma_cm_event_type`).
    #[non_exhaustive]
    pub enum EventKind: u32 {
        /// The destination has a device and a source address.
        AddressResolved = 0,
        /// The destination could not be resolved.
        AddressError = 1,
        /// The path is known.
        RouteResolved = 2,
        /// No path was found.
        RouteError = 3,
        /// A peer asks a listener for a connection.
        ConnectRequest = 4,
        /// The peer accepted, and the id has no queue pair to finish with.
        ConnectResponse = 5,
        /// The handshake failed on this side.
        ConnectError = 6,
        /// The peer did not answer, or has no such datagram service.
        Unreachable = 7,
        /// The peer refused.
        Rejected = 8,
        /// The connection is ready.
        Established = 9,
        /// The connection has ended.
        Disconnected = 10,
        /// The id's device is gone.
        DeviceRemoval = 11,
        /// A multicast group was joined.
        MulticastJoin = 12,
        /// A multicast group could not be joined, or was lost.
        MulticastError = 13,
        /// The interface's hardware address changed.
        AddressChange = 14,
        /// The queue pair may be used again.
        TimewaitExit = 15,
        /// Address information was resolved.
        AddressInfoResolved = 16,
        /// Address information could not be resolved.
        AddressInfoError = 17,
        /// The program wrote this event itself.
        User = 18,
    }
}
