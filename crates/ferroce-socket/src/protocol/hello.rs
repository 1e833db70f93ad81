//! What each end puts in the private data of its request or reply.

use super::span::field;
use super::{ByteOrder, Mapping, Span, Violation};

const VERSION: u8 = 1;
const IS_BIG_ENDIAN: u8 = 1;
const HAS_MAPPINGS: u8 = 2;
/// A count of mappings above this is sent in units of 256, with this bit set.
const COARSE: u8 = 0x80;

/// One end's introduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub order: ByteOrder,
    /// The messages that it takes before it grants more.
    pub credits: u16,
    /// How many of the peer's mapped buffers its table holds.
    pub mappings: u16,
    /// Its table. The length counts the entries in the list of targets.
    pub table: Span,
    /// The first part of its ring.
    pub target: Span,
}

impl Hello {
    const BYTES: usize = 40;

    pub fn parse(private_data: &[u8]) -> Result<Self, Violation> {
        let bytes: &[u8; Self::BYTES] =
            private_data.first_chunk().ok_or(Violation("its greeting is too short"))?;
        let [version, flags] = field(bytes, 0);
        let hello = Self {
            order: if flags & IS_BIG_ENDIAN == 0 { ByteOrder::Little } else { ByteOrder::Big },
            credits: u16::from_be_bytes(field(bytes, 2)),
            mappings: match bytes[7] {
                _ if flags & HAS_MAPPINGS == 0 => 0,
                count @ ..=COARSE => count.into(),
                count => u16::from(count & !COARSE) << 8,
            },
            table: Span::parse(&field(bytes, 8), ByteOrder::Big),
            target: Span::parse(&field(bytes, 24), ByteOrder::Big),
        };
        if version != VERSION {
            Err(Violation("it does not speak version 1 of rsockets"))
        } else if hello.credits == 0 || hello.target.length == 0 || hello.table.length < 2 {
            Err(Violation("its greeting leaves no room to send"))
        } else {
            Ok(hello)
        }
    }

    pub fn emit(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[0] = VERSION;
        bytes[1] = HAS_MAPPINGS | if self.order == ByteOrder::Big { IS_BIG_ENDIAN } else { 0 };
        bytes[2..4].copy_from_slice(&self.credits.to_be_bytes());
        bytes[7] = match self.mappings.to_be_bytes() {
            [0, count] => count,
            [units, _] => COARSE | units,
        };
        bytes[8..24].copy_from_slice(&self.table.emit(ByteOrder::Big));
        bytes[24..].copy_from_slice(&self.target.emit(ByteOrder::Big));
        bytes
    }

    /// The least count of mappings from `wanted` up that a greeting can state, or the largest.
    pub fn round_mappings(wanted: u32) -> u16 {
        if wanted <= COARSE.into() {
            return wanted as u16;
        }
        (wanted.div_ceil(256).min((!COARSE).into()) << 8) as u16
    }

    /// The table entry for its `number`th target. The one in the greeting is number 0.
    pub fn target_entry(&self, number: u64) -> Span {
        let index = number % u64::from(self.table.length);
        self.table.part(index * Span::BYTES as u64, Span::BYTES as u32)
    }

    /// The table entry for a mapped buffer.
    pub fn mapping_entry(&self, index: u16) -> Span {
        let targets = u64::from(self.table.length) * Span::BYTES as u64;
        self.table.part(targets + u64::from(index) * Mapping::BYTES as u64, Mapping::BYTES as u32)
    }
}
