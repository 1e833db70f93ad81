//! Reads pcap and pcapng files, one frame at a time.

use std::io::{self, BufRead, Read};
use std::time::Duration;

const PCAP_MICROSECONDS: u32 = 0xa1b2_c3d4;
const PCAP_NANOSECONDS: u32 = 0xa1b2_3c4d;
const SECTION: u32 = 0x0a0d_0d0a;
const BYTE_ORDER_MARK: u32 = 0x1a2b_3c4d;
const INTERFACE: u32 = 1;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;
const TIME_RESOLUTION: u16 = 9;
const LARGEST_RECORD: usize = 16 << 20;
const MOST_INTERFACES: usize = 1 << 16;

/// Why a file cannot be read to its end.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// It is of another kind.
    #[error("not a capture: offset 0 holds neither a pcap nor a pcapng header")]
    NotACapture,
    /// It must be unpacked first.
    #[error("it is compressed: unpack it, or pipe it from zcat to `ferroce explain -`")]
    Compressed,
    /// It ends inside the record at this offset.
    #[error("it is cut off inside the record at offset {0}")]
    Truncated(u64),
    /// The record at this offset makes no sense.
    #[error("the record at offset {0} is damaged: {1}")]
    Damaged(u64, &'static str),
    /// The system failed to read the record at this offset.
    #[error("reading at offset {0}: {1}")]
    System(u64, io::Error),
}

type Result<T> = std::result::Result<T, FileError>;

pub struct Frame<'a> {
    pub time: Duration,
    pub link: u16,
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy)]
struct Interface {
    link: u16,
    ticks_per_second: u64,
}

impl Interface {
    fn time(self, ticks: u64) -> Duration {
        let rate = self.ticks_per_second;
        let nanoseconds = u128::from(ticks % rate) * 1_000_000_000 / u128::from(rate);
        Duration::new(ticks / rate, nanoseconds as u32)
    }
}

pub struct Reader<R> {
    source: R,
    /// The only interface of a pcap file; `None` in pcapng.
    classic: Option<Interface>,
    interfaces: Vec<Interface>,
    big_endian: bool,
    /// What has been read of the record at `offset`.
    record: Vec<u8>,
    offset: u64,
    /// The time of the last frame that had one.
    time: Duration,
}

impl<R: BufRead> Reader<R> {
    pub fn open(source: R) -> Result<Self> {
        let mut reader = Self {
            source,
            classic: None,
            interfaces: Vec::new(),
            big_endian: false,
            record: Vec::new(),
            offset: 0,
            time: Duration::ZERO,
        };
        reader.fill(4).map_err(|error| match error {
            FileError::Truncated(_) => FileError::NotACapture,
            other => other,
        })?;
        reader.big_endian = reader.record[0] == 0xa1;
        match reader.word(0) {
            SECTION => drop(reader.read_block()?),
            magic @ (PCAP_MICROSECONDS | PCAP_NANOSECONDS) => {
                reader.fill(24)?;
                let ticks_per_second = 10_u64.pow(if magic == PCAP_NANOSECONDS { 9 } else { 6 });
                reader.classic = Some(Interface { link: reader.word(20) as u16, ticks_per_second });
            }
            _ if reader.record.starts_with(&[0x1f, 0x8b]) => return Err(FileError::Compressed),
            _ => return Err(FileError::NotACapture),
        }
        Ok(reader)
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        let (interface, start, length) = loop {
            self.offset += self.record.len() as u64;
            self.record.clear();
            let rest = self.source.fill_buf();
            if rest.map_err(|error| FileError::System(self.offset, error))?.is_empty() {
                return Ok(None);
            }
            if let Some(interface) = self.classic {
                self.fill(16)?;
                let whole = u64::from(self.word(0)) * interface.ticks_per_second;
                self.time = interface.time(whole + u64::from(self.word(4)));
                let length = self.word(8) as usize;
                self.fill(length.saturating_add(16))?;
                break (interface, 16, length);
            }
            match (self.read_block()?, self.record.len()) {
                (INTERFACE, 20..) => self.add_interface()?,
                (SIMPLE_PACKET, size @ 16..) => {
                    break (self.interface(0)?, 12, (self.word(8) as usize).min(size - 16));
                }
                (ENHANCED_PACKET, size @ 32..) if self.word(20) as usize <= size - 32 => {
                    let interface = self.interface(self.word(8))?;
                    let ticks = u64::from(self.word(12)) << 32 | u64::from(self.word(16));
                    self.time = interface.time(ticks);
                    break (interface, 28, self.word(20) as usize);
                }
                (INTERFACE | SIMPLE_PACKET | ENHANCED_PACKET, _) => {
                    return Err(self.damaged("it is too short for its contents"));
                }
                _ => {}
            }
        };
        let bytes = &self.record[start..][..length];
        Ok(Some(Frame { time: self.time, link: interface.link, bytes }))
    }

    /// Reads the rest of a pcapng block, and returns its type.
    fn read_block(&mut self) -> Result<u32> {
        self.fill(12)?;
        if self.word(0) == SECTION {
            self.big_endian = self.record[8] == 0x1a;
            self.interfaces.clear();
            if self.word(8) != BYTE_ORDER_MARK {
                return Err(self.damaged("it has no byte-order mark"));
            }
        }
        let length = self.word(4) as usize;
        if length < 12 || !length.is_multiple_of(4) {
            return Err(self.damaged("its length is impossible"));
        }
        self.fill(length)?;
        if self.word(length - 4) != self.word(4) {
            return Err(self.damaged("its two lengths differ"));
        }
        Ok(self.word(0))
    }

    fn add_interface(&mut self) -> Result<()> {
        let (mut at, mut ticks) = (16, Some(1_000_000));
        while at + 8 < self.record.len() {
            if self.half(at) == TIME_RESOLUTION {
                let code = self.record[at + 4];
                ticks = if code < 0x80 { 10_u64 } else { 2 }.checked_pow((code & 0x7f).into());
            }
            at += 4 + usize::from(self.half(at + 2)).next_multiple_of(4);
        }
        let ticks_per_second = ticks.ok_or_else(|| self.damaged("its clock is too fine"))?;
        if self.interfaces.len() == MOST_INTERFACES {
            return Err(self.damaged("there are too many interfaces"));
        }
        self.interfaces.push(Interface { link: self.half(8), ticks_per_second });
        Ok(())
    }

    fn interface(&self, index: u32) -> Result<Interface> {
        let found = self.interfaces.get(index as usize).copied();
        found.ok_or_else(|| self.damaged("its interface was never described"))
    }

    /// Reads on until the record has `length` bytes.
    fn fill(&mut self, length: usize) -> Result<()> {
        if length > LARGEST_RECORD {
            return Err(self.damaged("it claims more than 16 MiB"));
        }
        let missing = length.saturating_sub(self.record.len());
        match self.source.by_ref().take(missing as u64).read_to_end(&mut self.record) {
            Ok(count) if count == missing => Ok(()),
            Ok(_) => Err(FileError::Truncated(self.offset)),
            Err(error) => Err(FileError::System(self.offset, error)),
        }
    }

    fn word(&self, at: usize) -> u32 {
        let (first, second) = (u32::from(self.half(at)), u32::from(self.half(at + 2)));
        if self.big_endian { first << 16 | second } else { second << 16 | first }
    }

    fn half(&self, at: usize) -> u16 {
        let bytes = [self.record[at], self.record[at + 1]];
        if self.big_endian { u16::from_be_bytes(bytes) } else { u16::from_le_bytes(bytes) }
    }

    fn damaged(&self, how: &'static str) -> FileError {
        FileError::Damaged(self.offset, how)
    }
}
