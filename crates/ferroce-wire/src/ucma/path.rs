//! The two forms that a path record takes in the ABI.

use ferroce_types::cm::PathRecord;
use ferroce_types::{Gid, Mtu};

use super::Error;
use super::cursor::{Reader, Writer};

/// The size of `ib_path_rec_data`: flags, padding, and a PathRecord as on the wire.
pub const PATH_ENTRY: usize = 72;

/// A primary path for management traffic, usable in both directions: the only kind accepted.
const FLAGS: u32 = 0x2b;
/// The selector, in the top two bits of a byte, that says "exactly this value".
const EXACTLY: u8 = 0x80;

/// Encodes `path` as the value of [`IdOption::Path`](super::IdOption::Path).
pub fn emit_path(path: &PathRecord) -> Vec<u8> {
    let flow = (path.flow_label & 0xf_ffff) << 8 | u32::from(path.hop_limit);
    let mut out = Writer::default();
    out.u32(FLAGS).zeros(4).bytes(&path.service_id.to_be_bytes());
    out.bytes(&path.destination.0).bytes(&path.source.0);
    out.bytes(&path.destination_lid.to_be_bytes()).bytes(&path.source_lid.to_be_bytes());
    out.bytes(&flow.to_be_bytes()).bytes(&[path.traffic_class, u8::from(path.reversible) << 7 | 1]);
    out.bytes(&path.pkey.to_be_bytes()).bytes(&[0, path.service_level & 0xf]);
    out.bytes(
        &[path.mtu.raw(), path.rate, path.packet_lifetime].map(|value| EXACTLY | value & 0x3f),
    );
    out.zeros(7);
    out.0
}

/// Picks the path out of a value of [`IdOption::Path`](super::IdOption::Path).
pub fn parse_path_option(value: &[u8]) -> Result<PathRecord, Error> {
    let (entries, rest) = value.as_chunks::<PATH_ENTRY>();
    if !rest.is_empty() {
        return Err(Error::Value { field: "size for a list of paths", value: value.len() as u32 });
    }
    let primary = entries.iter().find(|entry| Reader(*entry).u32() == FLAGS);
    parse_entry(primary.ok_or(Error::NoPrimaryPath)?)
}

/// Reads an `ib_path_rec_data`.
pub(super) fn parse_entry(entry: &[u8]) -> Result<PathRecord, Error> {
    let mut fields = Reader(entry);
    fields.take(8);
    let service_id = fields.be64();
    let (destination, source) = (Gid(fields.array()), Gid(fields.array()));
    let (destination_lid, source_lid, flow) = (fields.be16(), fields.be16(), fields.be32());
    Ok(PathRecord {
        service_id,
        destination,
        source,
        destination_lid,
        source_lid,
        flow_label: flow >> 8 & 0xf_ffff,
        hop_limit: flow as u8,
        traffic_class: fields.u8(),
        reversible: fields.u8() & 0x80 != 0,
        pkey: fields.be16(),
        service_level: fields.be16() as u8 & 0xf,
        mtu: mtu(u32::from(fields.u8() & 0x3f))?,
        rate: fields.u8() & 0x3f,
        packet_lifetime: fields.u8() & 0x3f,
    })
}

/// Reads an `ib_user_path_rec`, which has no service ID.
pub(super) fn parse_user_record(record: &[u8]) -> Result<PathRecord, Error> {
    let mut fields = Reader(record);
    let (destination, source) = (Gid(fields.array()), Gid(fields.array()));
    let (destination_lid, source_lid) = (fields.be16(), fields.be16());
    fields.take(4);
    let (flow_label, reversible) = (fields.be32(), fields.u32() != 0);
    let (mtu, pkey) = (mtu(fields.u32())?, fields.be16());
    let [hop_limit, traffic_class, _, service_level, _, _, rate, _, packet_lifetime, _] =
        fields.array();
    Ok(PathRecord {
        service_id: 0,
        destination,
        source,
        destination_lid,
        source_lid,
        flow_label,
        hop_limit,
        traffic_class,
        reversible,
        pkey,
        service_level,
        mtu,
        rate,
        packet_lifetime,
    })
}

pub(super) fn mtu(value: u32) -> Result<Mtu, Error> {
    u8::try_from(value).ok().and_then(Mtu::from_raw).ok_or(Error::Value { field: "MTU", value })
}
