//! Tells what happened to each connection in a packet capture, in bounded memory.
//!
//! Internal to ferroce, with no stable interface.

#![forbid(unsafe_code)]

mod conversation;
mod file;
mod frame;
mod handshake;
mod ladder;
mod stream;
mod table;
mod words;

use std::io::{self, BufRead, Write};

pub use file::FileError;

use crate::file::Reader;
use crate::frame::Skip;
use crate::table::Table;

/// What a capture held, besides its conversations.
#[derive(Debug, Default)]
pub struct Summary {
    /// All of its frames.
    pub frames: u64,
    /// The RoCEv2 packets that were understood.
    pub packets: u64,
    /// Those that were malformed, of an unknown kind, or captured too short.
    pub unreadable: u64,
    /// A link type whose frames could not be read.
    pub unknown_link: Option<u16>,
    /// Why reading stopped before the end.
    pub error: Option<FileError>,
}

/// Writes the story of each conversation in `capture`. RoCEv2 is on port 4791 and on `udp_port`.
/// Fails only if writing does.
pub fn explain(capture: impl BufRead, udp_port: u16, out: &mut dyn Write) -> io::Result<Summary> {
    let (mut summary, mut table) = (Summary::default(), Table::default());
    let mut reader = match Reader::open(capture) {
        Ok(reader) => reader,
        Err(error) => return Ok(Summary { error: Some(error), ..summary }),
    };
    let mut start = None;
    summary.error = loop {
        let frame = match reader.next_frame() {
            Ok(Some(frame)) => frame,
            other => break other.err(),
        };
        summary.frames += 1;
        let time = frame.time.saturating_sub(*start.get_or_insert(frame.time));
        let outcome = frame::for_each_packet(&frame, time, udp_port, |packet| {
            *if table.add(packet) { &mut summary.packets } else { &mut summary.unreadable } += 1;
        });
        match outcome {
            Ok(()) | Err(Skip::OtherProtocol) => {}
            Err(Skip::Unreadable) => summary.unreadable += 1,
            Err(Skip::UnknownLink) => summary.unknown_link = Some(frame.link),
        }
        while let Some(conversation) = table.take_surplus() {
            writeln!(out, "{conversation}")?;
        }
    };
    for conversation in table.into_conversations() {
        writeln!(out, "{conversation}")?;
    }
    Ok(summary)
}
