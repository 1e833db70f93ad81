//! What the kernel writes back.

use ferroce_types::cm::{Address, ConnectionParameters, DatagramParameters, Ece, PathRecord};
use ferroce_types::{
    Access, AddressVector, Gid, GlobalRoute, MigrationState, QpAttributes, QpMask, QpState,
};

use super::address::{self, IP_STORAGE, STORAGE};
use super::cursor::Reader;
use super::path::{self, PATH_ENTRY};
use super::{Error, NO_DEVICE_INDEX};

/// The size of a path reply with no room for records.
pub const PATH_HEADER: usize = 8;
/// The size of the reply to INIT_QP_ATTR.
pub const QP_ATTRIBUTES: usize = 144;

/// An id has a primary and an alternate path at most.
const MOST_PATHS: u32 = 2;

/// The reply to a query for addresses or GIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressReply {
    /// The device's GUID, or 0 while the id has no device.
    pub node_guid: u64,
    /// The kernel's index for the device, if it tells.
    pub device_index: Option<u32>,
    /// The device's port.
    pub port: u8,
    /// The partition key.
    pub pkey: u16,
    /// The local end.
    pub source: Option<Address>,
    /// The remote end.
    pub destination: Option<Address>,
}

impl AddressReply {
    /// The buffer to pass to the kernel.
    pub const BLANK: [u8; 280] = blank(272);

    /// Reads a buffer that the kernel filled.
    pub fn parse(reply: &[u8; 280]) -> Result<Self, Error> {
        let mut fields = Reader(reply);
        let (node_guid, [port, _], pkey) = (fields.be64(), fields.array(), fields.be16());
        let (source_size, destination_size) = (fields.u16(), fields.u16());
        let source = address::parse(fields.take(STORAGE), Some(source_size))?;
        let destination = address::parse(fields.take(STORAGE), Some(destination_size))?;
        let device_index = device_index(node_guid, fields.u32());
        Ok(Self { node_guid, device_index, port, pkey, source, destination })
    }
}

/// The reply to QUERY_ROUTE.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteReply {
    /// The device and both ends.
    pub addresses: AddressReply,
    /// The local and the remote GID, which are known before any path is.
    pub gids: (Gid, Gid),
    /// The primary path, then the alternate.
    pub paths: Vec<PathRecord>,
}

impl RouteReply {
    /// The buffer to pass to the kernel.
    pub const BLANK: [u8; 208] = blank(200);

    /// Reads a buffer that the kernel filled.
    pub fn parse(reply: &[u8; 208]) -> Result<Self, Error> {
        let mut fields = Reader(reply);
        let (node_guid, records) = (fields.be64(), fields.take(128));
        let source = address::parse(fields.take(IP_STORAGE), None)?;
        let destination = address::parse(fields.take(IP_STORAGE), None)?;
        let (count, [port, ..]) = (checked_count(fields.u32())?, fields.array::<4>());
        let device_index = device_index(node_guid, fields.u32());
        let mut first = Reader(records);
        let (remote, local) = (Gid(first.array()), Gid(first.array()));
        first.take(20);
        let pkey = first.be16();
        let paths = records.chunks(64).take(count).map(path::parse_user_record);
        Ok(Self {
            addresses: AddressReply { node_guid, device_index, port, pkey, source, destination },
            gids: (local, remote),
            paths: paths.collect::<Result<_, _>>()?,
        })
    }
}

/// How many paths the id has, whether or not the reply had room for them.
pub fn path_count(reply: &[u8]) -> Result<usize, Error> {
    checked_count(Reader(reply).u32())
}

/// Reads the reply to a path query, which must hold all the paths that it counts.
pub fn parse_paths(reply: &[u8]) -> Result<Vec<PathRecord>, Error> {
    let count = path_count(reply)?;
    let entries = reply.get(PATH_HEADER..PATH_HEADER + count * PATH_ENTRY);
    let entries = entries.ok_or(Error::PathCount(count as u32))?;
    entries.chunks(PATH_ENTRY).map(path::parse_entry).collect()
}

/// Reads the reply to INIT_QP_ATTR. The kernel asks for no change of capacity or migration state.
pub fn parse_qp_attributes(reply: &[u8; QP_ATTRIBUTES]) -> Result<(QpAttributes, QpMask), Error> {
    let mut fields = Reader(reply);
    let mask = QpMask::from_bits_retain(fields.u32());
    let (state, _, mtu, _) = (fields.u32(), fields.u32(), fields.u32(), fields.u32());
    let mut attributes = QpAttributes {
        state: QpState::from_raw(state).ok_or(Error::Value { field: "state", value: state })?,
        migration: MigrationState::Migrated,
        qkey: fields.u32(),
        receive_psn: fields.u32(),
        send_psn: fields.u32(),
        destination_qp: fields.u32(),
        access: Access::from_bits_retain(fields.u32()),
        path: address_vector(&mut fields),
        alternate_path: address_vector(&mut fields),
        ..QpAttributes::default()
    };
    if mask.contains(QpMask::PATH_MTU) {
        attributes.path_mtu = path::mtu(mtu)?;
    }
    fields.take(20);
    (attributes.pkey_index, attributes.alternate_pkey_index) = (fields.u16(), fields.u16());
    [
        _,
        _,
        attributes.initiator_depth,
        attributes.responder_resources,
        attributes.min_rnr_timer,
        attributes.port,
        attributes.timeout,
        attributes.retry_count,
        attributes.rnr_retry,
        attributes.alternate_port,
        attributes.alternate_timeout,
    ] = fields.array();
    Ok((attributes, mask))
}

/// The reply to GET_EVENT.
#[derive(Clone, Copy, Debug)]
pub struct EventReply<'a> {
    /// What the id, listener or membership was made with.
    pub uid: u64,
    /// The handle of the id; of the new id, for a request; of the membership, for a group.
    pub id: u32,
    /// The `rdma_cm_event_type`.
    pub event: u32,
    /// A negative errno, a reject reason or a SIDR status.
    pub status: i32,
    /// The peer's vendor options.
    pub ece: Ece,
    parameters: &'a [u8],
}

/// The part of an event whose layout depends on the id's queue pair type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventDetail {
    /// For a connected id.
    Connection(ConnectionParameters),
    /// For a datagram id.
    Datagram(DatagramParameters),
}

impl<'a> EventReply<'a> {
    /// The buffer to pass to the kernel.
    pub const BLANK: [u8; 336] = [0; 336];

    /// Reads a buffer that the kernel filled.
    pub fn parse(reply: &'a [u8; 336]) -> Self {
        let mut fields = Reader(reply);
        let (uid, id, event, status) = (fields.u64(), fields.u32(), fields.u32(), fields.u32());
        let parameters = fields.take(304);
        fields.take(4);
        let ece = Ece { vendor_id: fields.u32(), options: fields.u32() };
        Self { uid, id, event, status: status as i32, ece, parameters }
    }

    /// The parameters and the private data.
    pub fn detail(&self, datagram: bool) -> (EventDetail, &'a [u8]) {
        let mut fields = Reader(self.parameters);
        let (qp_number, qkey) = (fields.u32(), fields.u32());
        let address = datagram.then(|| address_vector(&mut fields));
        let private_data = Reader(fields.take(256)).take(fields.u8().into());
        let detail = match address {
            Some(address) => EventDetail::Datagram(DatagramParameters { address, qp_number, qkey }),
            None => EventDetail::Connection(ConnectionParameters {
                shared_receive_queue: fields.u8() != 0,
                responder_resources: fields.u8(),
                initiator_depth: fields.u8(),
                flow_control: fields.u8() != 0,
                retry_count: fields.u8(),
                rnr_retry_count: fields.u8(),
                qp_number,
            }),
        };
        (detail, private_data)
    }
}

fn address_vector(fields: &mut Reader<'_>) -> AddressVector {
    let (destination, flow_label) = (Gid(fields.array()), fields.u32());
    let [source_index, hop_limit, traffic_class, _] = fields.array();
    let destination_lid = fields.u16();
    let [service_level, source_path_bits, static_rate, is_global, port, _] = fields.array();
    let route = GlobalRoute { destination, source_index, flow_label, hop_limit, traffic_class };
    let global = (is_global != 0).then_some(route);
    AddressVector { global, destination_lid, service_level, source_path_bits, static_rate, port }
}

fn checked_count(count: u32) -> Result<usize, Error> {
    if count > MOST_PATHS { Err(Error::PathCount(count)) } else { Ok(count as usize) }
}

fn device_index(node_guid: u64, index: u32) -> Option<u32> {
    (node_guid != 0 && index != NO_DEVICE_INDEX).then_some(index)
}

/// Zeros, with [`NO_DEVICE_INDEX`] at `index`.
const fn blank<const N: usize>(index: usize) -> [u8; N] {
    let mut reply = [0; N];
    [reply[index], reply[index + 1], reply[index + 2], reply[index + 3]] =
        NO_DEVICE_INDEX.to_ne_bytes();
    reply
}
