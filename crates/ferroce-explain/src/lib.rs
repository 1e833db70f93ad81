//! Tells what happened to each connection in a packet capture, in bounded memory.
//!
//! Internal to ferroce, with no stable interface. A [`file`] holds frames, a [`frame`] a datagram,
//! and that one packet or a batch. Packets that are no copies go to their conversations.

#![forbid(unsafe_code)]

mod conversation;
mod copies;
pub mod file;
pub mod frame;
mod handshake;
mod ladder;
mod packet;
mod sequence;
mod stream;
mod table;
mod unpack;
mod words;

use std::io::{self, Read, Write};
use std::time::Duration;

pub use file::FileError;

use crate::copies::Copies;
use crate::file::Frame;
use crate::frame::{Content, MOST_LAYERS};
use crate::packet::Moment;
use crate::table::Table;
use crate::words::count;

/// What a capture held, besides its conversations.
#[derive(Debug, Default)]
pub struct Summary {
    /// All of its frames.
    pub frames: u64,
    /// The packets that were understood, copies included.
    pub packets: u64,
    /// Packets that had been seen at another point.
    pub copies: u64,
    /// Pause frames, of whole links or of priorities.
    pub pauses: u64,
    /// ferroce's keepalives, and MADs that are not about connections.
    pub other_management: u64,
    /// Packets that are malformed, or of an unknown kind.
    pub malformed: u64,
    /// Datagrams whose end was not captured.
    pub cut: u64,
    /// Those of them that were skipped, since their headers were cut too.
    pub too_short: u64,
    /// Those of them that may be batches.
    pub cut_batches: u64,
    /// Frames with too many layers.
    pub too_deep: u64,
    /// A link type whose frames could not be read.
    pub unknown_link: Option<u16>,
    /// Why reading stopped before the end, or the file is not whole.
    pub error: Option<FileError>,
}

impl Summary {
    /// What limits the story, but for [`error`](Self::error).
    pub fn warnings(&self) -> Vec<String> {
        let skipped = |number, noun, why: &str| format!("skipped {}: {why}", count(number, noun));
        let cut = |what| format!("the snap length cut {} short{what}", count(self.cut, "packet"));
        let warnings = [
            self.unknown_link.map(|link| {
                format!("link type {link} is not Ethernet, Linux cooked, raw IP, ERF or InfiniBand")
            }),
            (self.too_deep > 0).then(|| {
                skipped(self.too_deep, "frame", &format!("more than {MOST_LAYERS} layers deep"))
            }),
            (self.malformed > 0)
                .then(|| skipped(self.malformed, "packet", "malformed, or of an unknown kind")),
            (self.cut > 0).then(|| match self.cut_batches {
                0 => cut(", so their payloads and private data were not read"),
                _ => {
                    cut(", some perhaps batches: the counts are estimates, and a loss may not show")
                }
            }),
            (self.too_short > 0)
                .then(|| skipped(self.too_short, "packet", "the snap length cut their headers")),
        ];
        warnings.into_iter().flatten().collect()
    }
}

/// Writes the story of each conversation in `capture`. RoCEv2 is on port 4791 and on `udp_port`.
/// Fails only if writing does.
pub fn explain(capture: impl Read, udp_port: u16, out: &mut dyn Write) -> io::Result<Summary> {
    let (mut story, mut written) = (Story::default(), Ok(()));
    let outcome = file::read(capture, |frame| {
        story.add(frame, udp_port);
        written = story.tell(false, out);
        written.is_ok()
    });
    written?;
    story.tell(true, out)?;
    let Story { summary, copies, now, .. } = story;
    let summary = Summary {
        copies: copies.count,
        pauses: now.pauses,
        cut_batches: now.hiding - summary.too_short,
        error: outcome.err(),
        ..summary
    };
    if summary.packets == 0 && summary.error.is_none() {
        writeln!(out, "no RoCEv2 packets among {} frames", summary.frames)?;
    }
    for (number, what) in [
        (summary.pauses, "pause frames, which slow all that shares their link"),
        (summary.copies, "copies of packets seen at several points, left out"),
        (summary.other_management, "keepalives, and MADs that are not about connections, left out"),
    ] {
        if number > 0 {
            writeln!(out, "note: {what}: {number}")?;
        }
    }
    Ok(summary)
}

#[derive(Default)]
struct Story {
    summary: Summary,
    start: Option<Duration>,
    now: Moment,
    /// The time of the latest frame that is no copy.
    end: Duration,
    copies: Copies,
    table: Table,
}

impl Story {
    fn add(&mut self, frame: &Frame<'_>, udp_port: u16) {
        let Self { summary, start, now, end, copies, .. } = self;
        summary.frames += 1;
        now.time = frame.time.saturating_sub(*start.get_or_insert(frame.time));
        match frame::dissect(frame, udp_port) {
            Content::Datagram(it) => packet::for_each(&it, now, summary, |it| copies.push(it)),
            Content::Pause => now.pauses += 1,
            Content::Other => *end = now.time,
            Content::UnknownLink => summary.unknown_link = Some(frame.link),
            Content::TooDeep => summary.too_deep += 1,
        }
    }

    fn tell(&mut self, has_ended: bool, out: &mut dyn Write) -> io::Result<()> {
        while let Some(packet) = self.copies.pop(has_ended) {
            self.table.add(&packet);
            self.end = self.end.max(packet.at.time);
            while let Some(conversation) = self.table.take(false) {
                conversation.tell(packet.at, out)?;
            }
        }
        while has_ended && let Some(conversation) = self.table.take(true) {
            conversation.tell(Moment { time: self.end, ..self.now }, out)?;
        }
        Ok(())
    }
}
