//! Unpacks gzip and zstd streams.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::read::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// What `source` holds, unpacked if it needs to be.
pub fn unpack<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source.by_ref().take(4).read_to_end(&mut magic)?;
    let source = Cursor::new(magic.clone()).chain(source);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(Zstd { source: BufReader::new(source), frame: FrameDecoder::new() })
        }
        _ => Box::new(source),
    })
}

/// Any number of zstd frames, as `pzstd` and `cat` leave them.
struct Zstd<R> {
    source: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    /// Returns whether there may be more.
    fn advance(&mut self) -> io::Result<bool> {
        let Self { source, frame } = self;
        let outcome = if !frame.is_finished() {
            frame.decode_blocks(&mut *source, BlockDecodingStrategy::UptoBlocks(1)).map(drop)
        } else if frame.get_checksum_from_data().is_some_and(|sum| {
            frame.get_calculated_checksum().is_some_and(|calculated| calculated != sum)
        }) {
            return Err(io::Error::other("the zstd checksum is wrong"));
        } else if source.fill_buf()?.is_empty() {
            return Ok(false);
        } else {
            frame.reset(&mut *source)
        };
        match outcome {
            Ok(()) => Ok(true),
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => io::copy(&mut source.take(length.into()), &mut io::sink()).map(|_| true),
            Err(_) if source.fill_buf()?.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) => Err(io::Error::other(format!("zstd: {error}"))),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.advance()? {
                return Ok(0);
            }
        }
        self.frame.read(into)
    }
}
