//! The subnet file. Every later release reads what this one reads, and gives it the same meaning.

mod fields;

use std::fmt;

use ferroce_types::Mtu;
use toml::de::DeTable;

use self::fields::{Field, Fields, Mistake};
use crate::partition::{FULL, Partition};
use crate::subnet::{GUID_MARK, LAST_LID, PortSettings};
use crate::{DEFAULT_PKEY, Rate, Subnet};

/// The newest format that this release reads. A file that names none has the first.
const VERSION: u64 = 1;
const MOST_PARTITIONS: usize = 128;
const TOP_KEYS: &[&str] =
    &["version", "mtu", "rate", "packet_lifetime", "udp_uses_broadcast_qkey", "partition", "port"];
const PARTITION_KEYS: &[&str] = &["pkey", "qkey", "full", "limited", "ipoib"];
const PORT_KEYS: &[&str] = &["address", "lid", "guid", "alternate"];

/// A mistake in a subnet file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileError {
    /// Its line, counted from 1.
    pub line: usize,
    /// What is wrong.
    pub cause: String,
}

impl fmt::Display for FileError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "line {}: {}", self.line, self.cause)
    }
}

impl std::error::Error for FileError {}

impl Subnet {
    /// Reads a subnet file.
    pub fn parse(file: &[u8]) -> Result<Self, FileError> {
        let text = clean_text(file);
        read(&text).map_err(|Mistake { at, cause }| {
            let line = 1 + text.bytes().take(at).filter(|byte| *byte == b'\n').count();
            FileError { line, cause }
        })
    }
}

/// Undoes what editors and habits do to a file: byte-order marks, line ends, pasted spaces, `0X`.
fn clean_text(file: &[u8]) -> String {
    let wide = |units: &[u8], read: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(units.as_chunks().0.iter().copied().map(read)))
    };
    let text = match file {
        [0xff, 0xfe, units @ ..] => wide(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => wide(units, u16::from_be_bytes),
        _ => String::from_utf8_lossy(file).into_owned(),
    };
    text.trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{a0}', " ")
        .replace("0X", "0x")
}

fn read(text: &str) -> Result<Subnet, Mistake> {
    let document = DeTable::parse(text).map_err(|error| Mistake {
        at: error.span().map_or(0, |span| span.start),
        cause: error.message().to_owned(),
    })?;
    let top = Fields::new(document.get_ref(), "the top of the file", 0);
    // A later format may have keys that are unknown here, so its version is the better complaint.
    if let Some(field) = top.get("version") {
        let version = field.number(1..=u64::MAX)?;
        if version > VERSION {
            return Err(field.mistake(format!(
                "is {version}, and this release reads formats up to {VERSION}: upgrade ferroce"
            )));
        }
    }
    top.allow_only(TOP_KEYS)?;

    let mut subnet = Subnet::default();
    if let Some(field) = top.get("mtu") {
        let sizes = (1..=5).filter_map(Mtu::from_raw);
        subnet.mtu = field.choice(sizes.map(|mtu| (mtu.bytes().into(), mtu)))?;
    }
    if let Some(field) = top.get("rate") {
        subnet.rate = field.choice(Rate::ALL.map(|rate| (rate.gigabits.into(), rate)))?;
    }
    if let Some(field) = top.get("packet_lifetime") {
        subnet.packet_lifetime = field.number(0..=30)? as u8;
    }
    if let Some(field) = top.get("udp_uses_broadcast_qkey") {
        subnet.udp_uses_broadcast_qkey = field.flag()?;
    }
    let mut partitions = Vec::new();
    for fields in top.tables("partition", "[[partition]]")? {
        partitions.push(read_partition(&fields, &partitions)?);
    }
    for partition in partitions {
        match partition.pkey {
            DEFAULT_PKEY => subnet.partitions[0] = partition,
            _ => subnet.partitions.push(partition),
        }
    }
    for fields in top.tables("port", "[[port]]")? {
        subnet.ports.push(read_port(&fields, &subnet.ports)?);
    }
    Ok(subnet)
}

fn read_partition(fields: &Fields<'_>, earlier: &[Partition]) -> Result<Partition, Mistake> {
    fields.allow_only(PARTITION_KEYS)?;
    let key = fields.require("pkey")?;
    let mut partition = Partition::new(key.number(1..=0xffff)? as u16);
    let number = partition.pkey & !FULL;
    if number == 0 {
        return Err(key.mistake("names partition 0, which cannot exist"));
    } else if earlier.iter().any(|other| other.pkey == partition.pkey) {
        return Err(key.mistake(format!("names partition {number:#06x} a second time")));
    } else if earlier.len() == MOST_PARTITIONS {
        return Err(key.mistake(format!("is one more than the {MOST_PARTITIONS} that fit")));
    }
    if let Some(field) = fields.get("qkey") {
        partition.qkey = field.number(1..=u32::MAX.into())? as u32;
    }
    partition.full = fields.get("full").map(Field::networks).transpose()?;
    partition.limited = fields.get("limited").map_or(Ok(Vec::new()), Field::networks)?;
    if let Some(field) = fields.get("ipoib") {
        partition.ipoib = field.networks()?;
        let overlaps = |other: &&Partition| {
            other.ipoib.iter().any(|theirs| partition.ipoib.iter().any(|own| own.overlaps(*theirs)))
        };
        if let Some(other) = earlier.iter().find(overlaps) {
            let other = other.pkey & !FULL;
            return Err(field.mistake(format!("overlaps that of partition {other:#06x}")));
        }
    }
    Ok(partition)
}

fn read_port(fields: &Fields<'_>, earlier: &[PortSettings]) -> Result<PortSettings, Mistake> {
    fields.allow_only(PORT_KEYS)?;
    let lid = fields.get("lid").map(|field| field.number(1..=LAST_LID.into())).transpose()?;
    let port = PortSettings {
        address: fields.require("address")?.ipv4()?,
        lid: lid.map(|lid| lid as u16),
        guid: fields.get("guid").map(|field| field.number(1..=u64::MAX)).transpose()?,
        alternate: fields.get("alternate").map(Field::ipv4).transpose()?,
    };
    for other in earlier {
        let repeats = [
            ("address", other.address == port.address),
            ("lid", other.lid == port.lid),
            ("guid", other.guid == port.guid),
        ];
        if let Some(field) =
            repeats.iter().find_map(|&(key, same)| fields.get(key).filter(|_| same))
        {
            return Err(field.mistake(format!("repeats that of the port at {}", other.address)));
        }
    }
    if port.guid.is_some_and(|guid| guid >> 32 == GUID_MARK.into()) {
        let cause = format!("starts with {GUID_MARK:#010x}, as only GUIDs made from addresses do");
        return Err(fields.require("guid")?.mistake(cause));
    }
    if port.alternate == Some(port.address) {
        return Err(fields.require("alternate")?.mistake("is the port's own address"));
    }
    Ok(port)
}
