//! The subnet file. Every later release reads what this one reads, and gives it the same meaning.

mod values;

use std::fmt;

use ferroce_types::Mtu;
use serde::Deserialize;
use toml::Spanned;

use self::values::{HostAddress, Networks, Number};
use crate::partition::{FULL, Partition};
use crate::subnet::{GUID_MARK, LAST_LID, PortSettings};
use crate::{DEFAULT_PKEY, Rate, Subnet};

/// The newest format that this release reads. A file that names none has the first.
const VERSION: u64 = 1;
const MOST_PARTITIONS: usize = 128;
/// How many characters of its line a mistake shows.
const QUOTED: usize = 80;

/// A mistake in a subnet file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileError {
    /// Its line, counted from 1.
    pub line: usize,
    /// What is wrong.
    pub cause: String,
}

struct Mistake {
    /// The offset in the text.
    at: usize,
    cause: String,
}

/// What every format has.
#[derive(Deserialize)]
struct Head {
    version: Option<Spanned<Number<1, { u64::MAX }>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: serde::de::IgnoredAny,
    #[serde(deserialize_with = "values::mtu")]
    mtu: Option<Mtu>,
    #[serde(deserialize_with = "values::rate")]
    rate: Option<Rate>,
    packet_lifetime: Option<Number<0, 30>>,
    udp_uses_broadcast_qkey: bool,
    partition: Vec<PartitionTable>,
    port: Vec<PortTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[partition]] table")]
struct PartitionTable {
    pkey: Spanned<Number<1, 0xffff>>,
    qkey: Option<Number<1, 0xffff_ffff>>,
    full: Option<Networks>,
    #[serde(default)]
    limited: Networks,
    ipoib: Option<Spanned<Networks>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[port]] table")]
struct PortTable {
    address: Spanned<HostAddress>,
    lid: Option<Spanned<Number<1, { LAST_LID as u64 }>>>,
    guid: Option<Spanned<Number<1, { u64::MAX }>>>,
    alternate: Option<Spanned<HostAddress>>,
}

impl fmt::Display for FileError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "line {}: {}", self.line, self.cause)
    }
}

impl std::error::Error for FileError {}

impl Mistake {
    fn new<T>(value: &Spanned<T>, cause: impl Into<String>) -> Self {
        Self { at: value.span().start, cause: cause.into() }
    }
}

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        let cause = error.message().replacen(" field `", " key `", 1);
        let cause = cause.replace("a sequence", "tables with [[double brackets]]");
        Self { at: error.span().map_or(0, |span| span.start), cause }
    }
}

impl Subnet {
    /// Reads a subnet file.
    pub fn parse(file: &[u8]) -> Result<Self, FileError> {
        let text = as_toml(&encoding_rs::UTF_8.decode(file).0);
        read(&text).map_err(|Mistake { at, cause }| {
            let before = text.bytes().take(at).filter(|byte| *byte == b'\n').count();
            let line = text.lines().nth(before).unwrap_or_default().trim().chars().take(QUOTED);
            let line: String = line.map(|it| if it.is_control() { ' ' } else { it }).collect();
            FileError { line: before + 1, cause: format!("{cause}, in `{line}`") }
        })
    }
}

/// Format 1 allows more than TOML does: stray bytes at its ends, any line end, pasted spaces, `0X`.
fn as_toml(text: &str) -> String {
    text.trim_start_matches('\u{feff}')
        .trim_end_matches(char::REPLACEMENT_CHARACTER)
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{a0}', " ")
        .replace("0X", "0x")
}

fn read(text: &str) -> Result<Subnet, Mistake> {
    // A later format may have keys that are unknown here, so its version is the better complaint.
    let Head { version } = toml::from_str(text)?;
    if let Some(version) = version.filter(|version| version.get_ref().0 > VERSION) {
        let cause = format!("this release reads formats up to {VERSION}: upgrade ferroce");
        return Err(Mistake::new(&version, cause));
    }
    let (file, mut subnet): (File, _) = (toml::from_str(text)?, Subnet::default());
    subnet.mtu = file.mtu.unwrap_or(subnet.mtu);
    subnet.rate = file.rate.unwrap_or(subnet.rate);
    subnet.packet_lifetime = file.packet_lifetime.map_or(subnet.packet_lifetime, |it| it.0 as u8);
    subnet.udp_uses_broadcast_qkey = file.udp_uses_broadcast_qkey;
    let mut partitions = Vec::new();
    for table in file.partition {
        partitions.push(table.check(&partitions)?);
    }
    for partition in partitions {
        match partition.pkey {
            DEFAULT_PKEY => subnet.partitions[0] = partition,
            _ => subnet.partitions.push(partition),
        }
    }
    for table in file.port {
        subnet.ports.push(table.check(&subnet.ports)?);
    }
    Ok(subnet)
}

impl PartitionTable {
    fn check(self, earlier: &[Partition]) -> Result<Partition, Mistake> {
        let mut partition = Partition::new(self.pkey.get_ref().0 as u16);
        let (number, refuse) =
            (partition.pkey & !FULL, |cause| Err(Mistake::new(&self.pkey, cause)));
        if number == 0 {
            return refuse("partition 0 cannot exist".into());
        } else if earlier.iter().any(|other| other.pkey == partition.pkey) {
            return refuse(format!("partition {number:#06x} is named a second time"));
        } else if earlier.len() == MOST_PARTITIONS {
            return refuse(format!("only {MOST_PARTITIONS} partitions fit"));
        }
        partition.qkey = self.qkey.map_or(partition.qkey, |qkey| qkey.0 as u32);
        partition.full = self.full.map(|networks| networks.0);
        partition.limited = self.limited.0;
        if let Some(ipoib) = self.ipoib {
            let own = &ipoib.get_ref().0;
            let overlaps = |other: &&Partition| {
                other.ipoib.iter().any(|theirs| own.iter().any(|own| own.overlaps(*theirs)))
            };
            if let Some(other) = earlier.iter().find(overlaps) {
                let cause = format!("it overlaps that of partition {:#06x}", other.pkey & !FULL);
                return Err(Mistake::new(&ipoib, cause));
            }
            partition.ipoib = ipoib.into_inner().0;
        }
        Ok(partition)
    }
}

impl PortTable {
    fn check(self, earlier: &[PortSettings]) -> Result<PortSettings, Mistake> {
        let port = PortSettings {
            address: self.address.get_ref().0,
            lid: self.lid.as_ref().map(|lid| lid.get_ref().0 as u16),
            guid: self.guid.as_ref().map(|guid| guid.get_ref().0),
            alternate: self.alternate.as_ref().map(|alternate| alternate.get_ref().0),
        };
        for other in earlier {
            let repeats = [
                Some(self.address.span()).filter(|_| other.address == port.address),
                self.lid.as_ref().map(Spanned::span).filter(|_| other.lid == port.lid),
                self.guid.as_ref().map(Spanned::span).filter(|_| other.guid == port.guid),
            ];
            if let Some(span) = repeats.into_iter().flatten().next() {
                let cause = format!("it repeats that of the port at {}", other.address);
                return Err(Mistake { at: span.start, cause });
            }
        }
        if let Some(guid) = self.guid.filter(|guid| guid.get_ref().0 >> 32 == GUID_MARK.into()) {
            let cause = format!("only GUIDs made from addresses start with {GUID_MARK:#010x}");
            return Err(Mistake::new(&guid, cause));
        }
        if let Some(alternate) = self.alternate.filter(|it| it.get_ref().0 == port.address) {
            return Err(Mistake::new(&alternate, "it is the port's own address"));
        }
        Ok(port)
    }
}
