//! Cuts bursts into packets, and groups those into datagrams for the kernel to cut again.

use std::cell::Cell;
use std::net::SocketAddr;
use std::ops::Range;

use ferroce_transport::{Fault, Gather, Memory};
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::{Header, packet};

use super::system::MAX_SENDS;

/// The most packets that every kernel cuts one datagram into.
const MAX_SEGMENTS: u16 = 64;
/// The most that one datagram holds, short of the size at which interfaces give up segmentation.
const MAX_DATAGRAM: usize = 65_400;
/// The most that a packet adds to its payload.
const MAX_OVERHEAD: usize = 48;
/// A batch with this many bytes gains little from waiting for more.
const FULL: usize = 48 << 10;

thread_local! {
    /// The buffer of the last batch that the thread sent, so that an idle peer holds none.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// One datagram: consecutive packets of one size, of which the last may be shorter.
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
    #[inline]
    pub fn filled(&self) -> usize {
        self.runs.last().map_or(0, |run| run.place.end)
    }

    /// Whether it is worth a system call.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.filled() >= FULL
            || self.runs.len() >= MAX_SENDS
            || self.runs.last().is_some_and(|run| run.count == MAX_SEGMENTS)
    }

    /// Takes out the first `count` runs, and returns how many packets they had.
    pub fn remove(&mut self, count: usize) -> u64 {
        let end = self.filled();
        let packets = self.runs.drain(..count).map(|run| u64::from(run.count)).sum();
        match self.runs.first().map(|run| run.place.start) {
            Some(start) => {
                self.bytes.copy_within(start..end, 0);
                for Run { place, .. } in &mut self.runs {
                    *place = place.start - start..place.end - start;
                }
            }
            // A thread that is exiting has lost its own buffer.
            None => _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.bytes))),
        }
        packets
    }

    /// Adds `length` bytes as packets of `mtu`; on failure, nothing.
    pub fn add_burst<M: Memory>(
        &mut self,
        burst: &Header,
        mtu: usize,
        length: usize,
        payload: impl Gather<M>,
    ) -> Result<(), Fault> {
        let count = length.div_ceil(mtu).max(1);
        self.reserve(length + count * MAX_OVERHEAD);
        let (kept, last) = (self.runs.len().saturating_sub(1), self.runs.last().cloned());

        // `empty` is the part of packet `index` that still lacks its payload.
        let mut index = 0;
        let mut empty = self.add_cut(burst, index, count, length.min(mtu));
        let copied = payload.for_each(|piece| {
            let mut start = 0;
            while start < piece.length() {
                if empty.is_empty() {
                    index += 1;
                    if index == count {
                        return Err(Fault::Local);
                    }
                    empty = self.add_cut(burst, index, count, mtu.min(length - index * mtu));
                }
                let size = empty.len().min(piece.length() - start);
                piece.read_at(start, &mut self.bytes[empty.start..][..size])?;
                empty.start += size;
                start += size;
            }
            Ok(())
        });
        // After a short payload, stale bytes would go out in its place.
        let complete = index + 1 == count && empty.is_empty();
        let result = if complete { copied } else { copied.and(Err(Fault::Local)) };
        if result.is_err() {
            self.runs.truncate(kept);
            self.runs.extend(last);
        }
        result
    }

    /// Adds one packet.
    pub fn add_packet(&mut self, header: &Header, payload: &[u8]) {
        self.reserve(payload.len() + MAX_OVERHEAD);
        let place = self.add_cut(header, 0, 1, payload.len());
        self.bytes[place].copy_from_slice(payload);
    }

    /// Makes each packet a datagram of its own.
    pub fn separate(&mut self) {
        for run in std::mem::take(&mut self.runs) {
            for start in run.place.clone().step_by(run.segment_size) {
                let place = start..run.place.end.min(start + run.segment_size);
                self.runs.push(Run { segment_size: place.len(), place, count: 1 });
            }
        }
    }

    /// Writes the ICRCs. A packet's IPv4 ID will be its index in its datagram.
    pub fn seal(&mut self, source: SocketAddr, destination: SocketAddr) {
        for run in &self.runs {
            let mut pseudo_header = PseudoHeader::new(source, destination, run.segment_size);
            for (id, packet) in
                (0..).zip(self.bytes[run.place.clone()].chunks_mut(run.segment_size))
            {
                if packet.len() != run.segment_size {
                    pseudo_header = PseudoHeader::new(source, destination, packet.len());
                }
                pseudo_header.seal(id, packet);
            }
        }
    }

    fn reserve(&mut self, more: usize) {
        let needed = self.filled() + more;
        if self.bytes.is_empty() {
            self.bytes = SPARE.try_with(Cell::take).unwrap_or_default();
        }
        if self.bytes.len() < needed {
            self.bytes.resize(needed, 0);
        }
    }

    /// Adds the headers of one packet of a burst, and returns the place for its `size` bytes.
    fn add_cut(&mut self, burst: &Header, index: usize, count: usize, size: usize) -> Range<usize> {
        let header = packet::cut(burst, index as u32, count as u32);
        let (start, length) = (self.filled(), packet::length(&header, size));
        match self.runs.last_mut() {
            Some(run) if run.accepts(length) => {
                run.place.end += length;
                run.count += 1;
            }
            _ => {
                self.runs.push(Run { place: start..start + length, segment_size: length, count: 1 })
            }
        }
        packet::emit_around(&header, size, &mut self.bytes[start..]);
        let payload = start + packet::header_length(&header);
        payload..payload + size
    }
}

impl Run {
    fn accepts(&self, length: usize) -> bool {
        length <= self.segment_size
            && self.place.len() == usize::from(self.count) * self.segment_size
            && self.place.len() + length <= MAX_DATAGRAM
            && self.count < MAX_SEGMENTS
    }
}
