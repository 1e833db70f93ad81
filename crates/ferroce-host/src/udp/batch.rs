//! Cuts bursts into finished packets, and groups those into datagrams for the kernel to cut again.

use std::net::SocketAddr;
use std::ops::Range;

use ferroce_transport::{Fault, Gather, Memory};
use ferroce_wire::icrc::Envelope;
use ferroce_wire::{Header, packet};

/// The most packets that every kernel cuts one datagram into.
pub const MAX_SEGMENTS: u16 = 64;
/// The most that one datagram holds, short of the size at which interfaces give up segmentation.
const MAX_DATAGRAM: usize = 65_400;
/// The most that a packet adds to its payload.
const MAX_OVERHEAD: usize = 48;

/// What the packets of one link have in common.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The most packets in one datagram.
    pub max_segments: u16,
}

impl Framing {
    pub fn envelope(&self, length: usize) -> Envelope {
        Envelope::new(self.source, self.destination, length)
    }
}

/// Consecutive packets of one size, of which the last may be shorter.
#[derive(Clone, Debug)]
pub struct Run {
    pub place: Range<usize>,
    pub segment_size: usize,
    pub count: u16,
}

/// Packets that wait to be sent.
#[derive(Debug, Default)]
pub struct Batch {
    pub bytes: Vec<u8>,
    pub runs: Vec<Run>,
}

impl Batch {
    /// How many bytes wait.
    pub fn filled(&self) -> usize {
        self.runs.last().map_or(0, |run| run.place.end)
    }

    /// Adds `length` bytes as packets of `mtu`; on failure, nothing.
    pub fn add_burst<M: Memory>(
        &mut self,
        framing: &Framing,
        burst: &Header,
        mtu: usize,
        length: usize,
        payload: impl Gather<M>,
    ) -> Result<(), Fault> {
        let count = length.div_ceil(mtu).max(1);
        self.reserve(length + count * MAX_OVERHEAD);
        let (kept, last) = (self.runs.len().saturating_sub(1), self.runs.last().cloned());

        let mut cutter = Cutter::start(self, framing, burst, mtu, length);
        let copied = payload.for_each(|piece| {
            let mut start = 0;
            while start < piece.length() {
                let space = cutter.space(piece.length() - start)?;
                piece.read(start, space)?;
                start += space.len();
            }
            Ok(())
        });
        let result = copied.and_then(|()| cutter.finish());
        if result.is_err() {
            self.runs.truncate(kept);
            self.runs.extend(last);
        }
        result
    }

    /// Adds one packet.
    pub fn add_packet(&mut self, framing: &Framing, header: &Header, payload: &[u8]) {
        self.reserve(payload.len() + MAX_OVERHEAD);
        let (id, place) = self.place(framing, packet::length(header, payload.len()));
        let bytes = &mut self.bytes[place];
        packet::emit_around(header, payload.len(), bytes).copy_from_slice(payload);
        framing.envelope(bytes.len()).seal(id, bytes);
    }

    /// Makes each packet of the runs from `first` on a datagram of its own.
    pub fn separate(&mut self, framing: &Framing, first: usize) {
        for run in self.runs.split_off(first) {
            for start in run.place.clone().step_by(run.segment_size) {
                let place = start..run.place.end.min(start + run.segment_size);
                framing.envelope(place.len()).seal(0, &mut self.bytes[place.clone()]);
                self.runs.push(Run { segment_size: place.len(), place, count: 1 });
            }
        }
    }

    fn reserve(&mut self, more: usize) {
        let needed = self.filled() + more;
        if self.bytes.len() < needed {
            self.bytes.resize(needed, 0);
        }
    }

    /// Finds the IPv4 ID and the place of the next packet.
    #[inline]
    fn place(&mut self, framing: &Framing, length: usize) -> (u16, Range<usize>) {
        let place = self.filled()..self.filled() + length;
        if let Some(run) = self.runs.last_mut()
            && length <= run.segment_size
            && run.place.len() == usize::from(run.count) * run.segment_size
            && run.place.len() + length <= MAX_DATAGRAM
            && run.count < framing.max_segments
        {
            run.place.end = place.end;
            run.count += 1;
            return (run.count - 1, place);
        }
        self.runs.push(Run { place: place.clone(), segment_size: length, count: 1 });
        (0, place)
    }
}

/// A burst that is being copied in. Each packet is summed as soon as it is full, while it is still
/// in the nearest cache.
struct Cutter<'a> {
    batch: &'a mut Batch,
    framing: &'a Framing,
    burst: &'a Header,
    mtu: usize,
    /// How many packets there are, and how many of them have been begun.
    count: u32,
    begun: u32,
    /// The payload of the packets that have not been begun.
    remaining: usize,
    /// The open packet: its ID, its place, and the part of its payload that is still empty.
    id: u16,
    place: Range<usize>,
    empty: Range<usize>,
    envelope: Option<Envelope>,
}

impl<'a> Cutter<'a> {
    #[inline]
    fn start(
        batch: &'a mut Batch,
        framing: &'a Framing,
        burst: &'a Header,
        mtu: usize,
        remaining: usize,
    ) -> Self {
        let count = remaining.div_ceil(mtu).max(1) as u32;
        let (begun, id, place, empty, envelope) = (0, 0, 0..0, 0..0, None);
        let mut cutter = Self {
            batch,
            framing,
            burst,
            mtu,
            count,
            begun,
            remaining,
            id,
            place,
            empty,
            envelope,
        };
        cutter.begin_packet();
        cutter
    }

    /// The place for up to `wanted` more bytes of payload.
    #[inline]
    fn space(&mut self, wanted: usize) -> Result<&mut [u8], Fault> {
        if self.empty.is_empty() {
            if self.remaining == 0 {
                return Err(Fault::Local);
            }
            self.seal_packet();
            self.begin_packet();
        }
        let start = self.empty.start;
        self.empty.start += wanted.min(self.empty.len());
        Ok(&mut self.batch.bytes[start..self.empty.start])
    }

    /// Fails if the payload was short, since stale bytes would go out in its place.
    #[inline]
    fn finish(&mut self) -> Result<(), Fault> {
        if self.remaining != 0 || !self.empty.is_empty() {
            return Err(Fault::Local);
        }
        self.seal_packet();
        Ok(())
    }

    #[inline]
    fn begin_packet(&mut self) {
        let header = packet::cut(self.burst, self.begun, self.count);
        let size = self.remaining.min(self.mtu);
        (self.id, self.place) = self.batch.place(self.framing, packet::length(&header, size));
        packet::emit_around(&header, size, &mut self.batch.bytes[self.place.clone()]);
        let start = self.place.start + packet::header_length(&header);
        self.empty = start..start + size;
        self.remaining -= size;
        self.begun += 1;
    }

    #[inline]
    fn seal_packet(&mut self) {
        let length = self.place.len();
        let known = self.envelope.filter(|envelope| envelope.length() == length);
        let envelope = self.envelope.insert(known.unwrap_or_else(|| self.framing.envelope(length)));
        envelope.seal(self.id, &mut self.batch.bytes[self.place.clone()]);
    }
}
