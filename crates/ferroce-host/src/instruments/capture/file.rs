//! A pcapng file that any number of processes append to, and that stays readable when they fail.
//!
//! It has one section and one interface, of raw IP with times in nanoseconds. A kill or a full disk
//! can end a write in the middle of a block. So writers take turns, and each first cuts off what
//! its predecessor left unfinished.

use std::path::Path;
use std::time::{Duration, Instant};

use ferroce_types::{Error, Result, bail, ensure};
use ferroce_wire::packet;
use rustix::fs::{FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::descriptor::Descriptor;

/// The section's header and the interface's description, as little-endian words.
const PREAMBLE: [[u32; 8]; 2] = [
    // Type, length, byte-order mark, version 1.0, unknown size, no options, length.
    [0x0a0d_0d0a, 32, 0x1a2b_3c4d, 1, u32::MAX, u32::MAX, 0, 32],
    // Type, length, raw IP, no snapshot length, a resolution of 10^-9, no more options, length.
    [1, 32, 101, 0, 0x0001_0009, 9, 0, 32],
];
/// Padding of the resolution, where a writer that fails leaves its errno. It needs no new space.
const FAILURE_AT: usize = 53;
/// More than a block with the largest packet, behind IPv6 and UDP headers.
const LONGEST_BLOCK: usize = packet::MAX_LENGTH + 128;
/// A writer that keeps its turn for longer has been stopped, and the others go on without theirs.
const LONGEST_TURN: Duration = Duration::from_millis(200);

pub struct SharedFile {
    file: Descriptor,
    /// The device and the inode.
    pub identity: (u64, u64),
    /// Its size after our last write, when it ended with a whole block.
    end: u64,
    waits_for_turn: bool,
}

impl SharedFile {
    pub fn open(path: &Path, more: OFlags) -> Result<Self> {
        let name = path.display();
        let system = |error| Error::system(format_args!("capturing to {name}"), error);
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | more;
        let open = || rustix::fs::open(path, flags | OFlags::NONBLOCK, Mode::from(0o666));
        let file = Descriptor::open(open).map_err(system)?;
        let status = rustix::fs::fstat(&file).map_err(system)?;
        let is_plain = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
        ensure!(is_plain, EINVAL, "cannot capture to {name}: it is not a plain file");
        let identity = (status.st_dev, status.st_ino);
        let mut this = Self { file, identity, end: 0, waits_for_turn: true };

        let preamble: Vec<_> = PREAMBLE.iter().flatten().flat_map(|it| it.to_le_bytes()).collect();
        let mut found = preamble.clone();
        let read = |this: &mut Self| match rustix::io::pread(&this.file, &mut found[..], 0)? {
            0 => this.write(0, &preamble).map(|()| preamble.len()),
            size => Ok(size),
        };
        let size = this.in_turn(read).map_err(system)?;
        let failure = std::mem::take(&mut found[FAILURE_AT]);
        let is_ours = found[..size] == preamble;
        ensure!(is_ours, EINVAL, "cannot add to {name}: it is not a capture of ferroce's");
        match this.append(&[]) {
            Err(Errno::BADMSG) => bail!(EINVAL, "cannot add to {name}: its end is damaged"),
            outcome => outcome.map_err(system)?,
        }
        if failure != 0 {
            let what = format_args!("{name} lacks packets, since a program could not record them");
            return Err(Error::system(what, Errno::from_raw_os_error(failure.into())));
        }
        Ok(this)
    }

    /// Adds `blocks`. If that fails, the file still ends with a whole one.
    pub fn append(&mut self, blocks: &[u8]) -> rustix::io::Result<()> {
        self.in_turn(|this| {
            let size = this.mend()?;
            this.write(size, blocks)
        })
    }

    /// Tells all who open the file later that packets are missing.
    pub fn mark_incomplete(&self, cause: Errno) -> rustix::io::Result<()> {
        rustix::fs::fcntl_setfl(&self.file, OFlags::empty())?;
        rustix::io::pwrite(&self.file, &[cause.raw_os_error() as u8], FAILURE_AT as u64).map(drop)
    }

    fn in_turn<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let mut deadline = None;
        self.waits_for_turn = loop {
            match rustix::fs::flock(&self.file, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) if self.waits_for_turn => {}
                outcome => break outcome.is_ok(),
            }
            if *deadline.get_or_insert_with(|| Instant::now() + LONGEST_TURN) < Instant::now() {
                break false;
            }
            let pause = rustix::thread::Timespec { tv_sec: 0, tv_nsec: 20_000 };
            _ = rustix::thread::nanosleep(&pause);
        };
        let outcome = work(self);
        _ = rustix::fs::flock(&self.file, FlockOperation::Unlock);
        outcome
    }

    /// Cuts off an unfinished block, and returns the size.
    fn mend(&self) -> rustix::io::Result<u64> {
        let size = || rustix::fs::fstat(&self.file).map(|status| status.st_size as u64);
        loop {
            let before = size()?;
            if before == self.end {
                return Ok(before);
            }
            let start = before.saturating_sub(3 * LONGEST_BLOCK as u64) & !3;
            let mut tail = vec![0; (before - start) as usize];
            let length = rustix::io::pread(&self.file, &mut tail[..], start)?;
            let end = last_whole_end(&tail[..length], start == 0).map(|end| start + end as u64);
            if end == Some(before) {
                return Ok(before);
            }
            // One who writes out of turn may be at work.
            _ = rustix::thread::nanosleep(&rustix::thread::Timespec {
                tv_sec: 0,
                tv_nsec: 5_000_000,
            });
            if size()? == before {
                let end = end.ok_or(Errno::BADMSG)?;
                return rustix::fs::ftruncate(&self.file, end).map(|()| end);
            }
        }
    }

    /// Appends to the file, which has `size` bytes.
    fn write(&mut self, size: u64, bytes: &[u8]) -> rustix::io::Result<()> {
        let end = size + bytes.len() as u64;
        if bytes.is_empty() {
            return Ok(());
        }
        // Past this limit, a write would draw SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| end > limit) {
            return Err(Errno::FBIG);
        }
        let written = rustix::io::retry_on_intr(|| rustix::io::write(&self.file, bytes))?;
        if written < bytes.len() {
            _ = if size == 0 {
                rustix::fs::ftruncate(&self.file, 0)
            } else {
                self.mend().map(drop)
            };
            return Err(Errno::NOSPC);
        }
        self.end = end;
        Ok(())
    }
}

/// Where the last whole block of `tail` ends. A payload may look like blocks, as when a capture is
/// sent, so they must reach back further than any one packet, or to the file's start.
fn last_whole_end(tail: &[u8], is_whole_file: bool) -> Option<usize> {
    let word = |at: usize| Some(u32::from_le_bytes(*tail.get(at..)?.first_chunk()?) as usize);
    let start_of_block = |&end: &usize| {
        let length = word(end.checked_sub(4)?).filter(|it| (32..=LONGEST_BLOCK).contains(it))?;
        end.checked_sub(length).filter(|start| word(start + 4) == Some(length))
    };
    let mut ends = (0..=tail.len() / 4).rev().map(|words| 4 * words).take(LONGEST_BLOCK / 4);
    ends.find(|&end| {
        let mut starts = std::iter::successors(start_of_block(&end), start_of_block);
        starts.any(|start| end - start > LONGEST_BLOCK || start == 0 && is_whole_file)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(body: &[u8]) -> Vec<u8> {
        let length = (body.len() as u32 + 12).to_le_bytes();
        [&6_u32.to_le_bytes(), &length, body, &length].concat()
    }

    #[test]
    fn a_block_that_is_torn_anywhere_is_found_though_it_carries_blocks() {
        let nested = block(&block(&[0; 20]).repeat(128));
        for whole in [block(&[0; 20]), nested.repeat(3)] {
            for length in 0..nested.len() {
                let file = [&whole, &nested[..length]].concat();
                assert_eq!(last_whole_end(&file, true), Some(whole.len()), "{length}");
            }
        }
        assert_eq!(last_whole_end(&[7; 3 * LONGEST_BLOCK], false), None);
    }
}
