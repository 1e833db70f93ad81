//! Reads pcap and pcapng files, plain or compressed, one frame at a time.

use std::error::Error;
use std::io::{self, Read};
use std::time::Duration;

use pcap_file::pcap::{PcapParseError, PcapParser, PcapTsResolution};
use pcap_file::pcapng::blocks::{
    ENHANCED_PACKET_BLOCK, INTERFACE_DESCRIPTION_BLOCK, PACKET_BLOCK, SIMPLE_PACKET_BLOCK,
};
use pcap_file::pcapng::{Block, PcapNgParseError, PcapNgParser};

use crate::unpack::unpack;

const LARGEST_RECORD: usize = 16 << 20;
const MOST_INTERFACES: usize = 1 << 16;
const READ_SIZE: usize = 256 << 10;

/// Why a file cannot be read to its end. Offsets count unpacked bytes.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// It is of another kind.
    #[error("not a capture: offset 0 holds neither a pcap nor a pcapng header")]
    NotACapture,
    /// This program must unpack it first.
    #[error("it is compressed with {0}: pipe it from `{0} -dc` to `ferroce explain -`")]
    Compressed(&'static str),
    /// It ends inside the record at this offset.
    #[error("it is cut off inside the record at offset {0}")]
    Truncated(u64),
    /// The record at this offset makes no sense.
    #[error("the record at offset {0} is damaged: {1}")]
    Damaged(u64, String),
    /// The record at this offset could not be read or unpacked.
    #[error("reading at offset {0}: {1}")]
    System(u64, io::Error),
    /// ferroce wrote it, and could not write all of it.
    #[error("packets are missing, since a program could not record them: {0}")]
    Unrecorded(io::Error),
}

/// What was captured of one frame.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// Since 1970.
    pub time: Duration,
    /// Which of the file's interfaces saw it.
    pub interface: u32,
    /// Its link type, as tcpdump numbers them.
    pub link: u16,
    /// Its bytes.
    pub bytes: &'a [u8],
}

/// Hands each frame of `source` to `take`, for as long as that returns true.
pub fn read(source: impl Read, mut take: impl FnMut(&Frame<'_>) -> bool) -> Result<(), FileError> {
    let mut source = unpack(source).map_err(|error| FileError::System(0, error))?;
    let (mut records, mut buffer, mut offset) = (Records::default(), Vec::new(), 0);
    let mut wanted = READ_SIZE;
    loop {
        // What came before an error is still told.
        let outcome = source.by_ref().take(wanted as u64).read_to_end(&mut buffer);
        let (mut rest, mut goes_on) = (&buffer[..], true);
        wanted = loop {
            match records.next(rest, |frame| goes_on = take(frame)) {
                Ok(_) if !goes_on => return Ok(()),
                Ok(after) => {
                    offset += (rest.len() - after.len()) as u64;
                    rest = after;
                }
                Err(Stop::Needs(..=READ_SIZE)) => break READ_SIZE,
                Err(Stop::Needs(size @ ..=LARGEST_RECORD)) => break size,
                Err(Stop::Needs(_)) => {
                    return Err(FileError::Damaged(offset, "it claims more than 16 MiB".into()));
                }
                Err(Stop::Damaged(how)) => return Err(FileError::Damaged(offset, how)),
                Err(Stop::Refused(error)) => return Err(error),
            }
        };
        match outcome {
            Ok(1..) => drop(buffer.drain(..buffer.len() - rest.len())),
            Ok(0) if offset == 0 && rest.len() < 4 => return Err(FileError::NotACapture),
            Ok(0) if rest.is_empty() => return records.unrecorded.map_or(Ok(()), Err),
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                return Err(FileError::System(offset, error));
            }
            _ => return Err(records.unrecorded.unwrap_or(FileError::Truncated(offset))),
        }
    }
}

enum Stop {
    /// The record has about this many bytes, and fewer are at hand.
    Needs(usize),
    Damaged(String),
    Refused(FileError),
}

impl Stop {
    fn damaged(error: &(dyn Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |&error| error.source());
        Self::Damaged(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }
}

impl From<PcapParseError> for Stop {
    fn from(error: PcapParseError) -> Self {
        match error {
            PcapParseError::IncompleteBuffer(size, _) => Self::Needs(size),
            other => Self::damaged(&other),
        }
    }
}

impl From<PcapNgParseError> for Stop {
    fn from(error: PcapNgParseError) -> Self {
        match error {
            PcapNgParseError::IncompleteBuffer(size, _) => Self::Needs(size),
            other => Self::damaged(&other),
        }
    }
}

#[derive(Default)]
enum Format {
    #[default]
    Unknown,
    Pcap(PcapParser),
    PcapNg(PcapNgParser),
}

#[derive(Default)]
struct Records {
    format: Format,
    /// The time of the last frame that had one.
    time: Duration,
    unrecorded: Option<FileError>,
}

impl Records {
    /// Reads the record that `bytes` start with, and returns what follows it.
    fn next<'a>(
        &mut self,
        bytes: &'a [u8],
        take: impl FnOnce(&Frame<'_>),
    ) -> Result<&'a [u8], Stop> {
        match &mut self.format {
            Format::Unknown => {
                let rest;
                (rest, self.format) = header(bytes)?;
                Ok(rest)
            }
            // Raw, since real files have frames longer than the snap length that they state.
            Format::Pcap(parser) => {
                let (header, (rest, packet)) = (parser.header(), parser.next_raw_packet(bytes)?);
                let fraction = match header.ts_resolution {
                    PcapTsResolution::MicroSecond => Duration::from_micros(packet.ts_frac.into()),
                    PcapTsResolution::NanoSecond => Duration::from_nanos(packet.ts_frac.into()),
                };
                let time = Duration::from_secs(packet.ts_sec.into()) + fraction;
                let link = u32::from(header.datalink) as u16;
                take(&Frame { time, interface: 0, link, bytes: &packet.data });
                Ok(rest)
            }
            Format::PcapNg(parser) => {
                let (rest, raw) = parser.next_raw_block(bytes)?;
                match raw.type_ {
                    ENHANCED_PACKET_BLOCK | SIMPLE_PACKET_BLOCK | PACKET_BLOCK => {}
                    INTERFACE_DESCRIPTION_BLOCK if parser.interfaces().len() > MOST_INTERFACES => {
                        return Err(Stop::Damaged("there are more than 65,536 interfaces".into()));
                    }
                    INTERFACE_DESCRIPTION_BLOCK => {
                        self.unrecorded = self.unrecorded.take().or_else(|| unrecorded(&raw.body));
                        return Ok(rest);
                    }
                    _ => return Ok(rest),
                }
                let block = raw.try_into_block(parser.state()).map_err(|it| Stop::damaged(&it))?;
                let (interface, time, bytes) = match &block {
                    Block::EnhancedPacket(it) => (it.interface_id, it.timestamp, &it.data),
                    Block::Packet(it) => (it.interface_id.into(), it.timestamp, &it.data),
                    Block::SimplePacket(it) => (0, self.time, &it.data),
                    _ => return Ok(rest),
                };
                let Some(description) = parser.interfaces().get(interface as usize) else {
                    return Err(Stop::Damaged("its interface was never described".into()));
                };
                self.time = time;
                let link = u32::from(description.linktype) as u16;
                take(&Frame { time, interface, link, bytes });
                Ok(rest)
            }
        }
    }
}

fn header(bytes: &[u8]) -> Result<(&[u8], Format), Stop> {
    let compressed = |program| Err(Stop::Refused(FileError::Compressed(program)));
    match bytes.first_chunk().ok_or(Stop::Needs(4))? {
        b"\n\r\r\n" => Ok(PcapNgParser::new(bytes).map(|(rest, it)| (rest, Format::PcapNg(it)))?),
        [0xa1, 0xb2, ..] | [.., 0xb2, 0xa1] => {
            Ok(PcapParser::new(bytes).map(|(rest, it)| (rest, Format::Pcap(it)))?)
        }
        b"\xfd7zX" => compressed("xz"),
        b"\x04\"M\x18" => compressed("lz4"),
        [b'B', b'Z', b'h', _] => compressed("bzip2"),
        _ => Err(Stop::Refused(FileError::NotACapture)),
    }
}

/// A writer of `--capture` that fails leaves its errno in the padding of the interface's one option.
fn unrecorded(interface: &[u8]) -> Option<FileError> {
    match *interface {
        [101, 0, 0, 0, 0, 0, 0, 0, 9, 0, 1, 0, 9, errno @ 1..=255, 0, 0, 0, 0, 0, 0] => {
            Some(FileError::Unrecorded(io::Error::from_raw_os_error(errno.into())))
        }
        _ => None,
    }
}
