//! Payloads that stay in the sender's memory until the receiver pulls them.
//!
//! After a lent record's header come the number of pieces, and then ranges, each an address and a
//! length: the *gate*, room for the borrower's ranges and one more, and the lender's pieces. The
//! borrower hands the kernel the list from the gate on, where it lies.
//!
//! The gate is the salt, in the lender's mapping. It proves that the process has not become
//! another program. The lender revokes the loan by making the gate's address 0, after which a pull
//! that starts copies nothing. It waits only for a pull that has started, and the kernel itself
//! ends that wait, by copying the last range over the borrower's PULLING word. So a borrower that
//! is stopped holds nobody up.

use std::sync::atomic::{Ordering, fence};

use ferroce_transport::{Fault, Gather, Memory, Piece, pause};
use ferroce_types::limits;

use crate::ring::{Rings, SALT};
use crate::{Pull, Segment, Socket, System, Words};

pub const MOST_PIECES: usize = limits::SGES as usize;
const COUNT: usize = 0;
/// Set if the lender has stopped waiting for a pull.
const ABANDONED: usize = 8;
const GATE: usize = 16;
const RANGE: usize = 16;
/// This much is stored only once all is known to be well, since programs poll on it.
const TAIL: usize = 8;
/// A second or two of [`pause`]s.
const PATIENCE: u32 = 20_000;

/// The size of the description of a loan with this many pieces.
pub const fn size(pieces: usize) -> usize {
    GATE + RANGE * (2 * pieces + 2)
}

/// The description of a loan, in the record at `position`.
pub struct Loan<'a, S: System> {
    pub rings: &'a Rings<S::Segment>,
    pub position: u64,
    /// Where it lies in the segment.
    pub offset: usize,
}

impl<S: System> Loan<'_, S> {
    /// Describes `payload`. Returns the size of that, and the key of all its pieces or else 0.
    pub fn describe(
        &self,
        socket: &S::Socket,
        payload: impl Gather<S::Memory>,
    ) -> Result<(usize, u32), Fault> {
        let (mut pieces, mut count, mut only_key) = ([(0, 0); MOST_PIECES], 0, 0);
        payload.for_each(|piece| {
            let Piece::Memory { memory, offset, length, key } = piece else {
                return Err(Fault::Local);
            };
            *pieces.get_mut(count).ok_or(Fault::Local)? =
                (socket.lend(memory, offset, length)?, length);
            only_key = if count == 0 || key == only_key { key } else { 0 };
            count += 1;
            Ok(())
        })?;
        self.put(COUNT, count as u64);
        self.put(ABANDONED, 0);
        self.put_range(0, self.rings.shared().address() + SALT as u64, 8);
        for (index, (address, length)) in pieces[..count].iter().enumerate() {
            self.put_range(count + 2 + index, *address, (*length).into());
        }
        Ok((size(count), only_key))
    }

    /// How many pieces it claims to have.
    pub fn pieces(&self) -> usize {
        self.get(COUNT) as usize
    }

    /// Takes it back. Once this returns, the borrower reads no more of it.
    pub fn revoke(&self, socket: &S::Socket) {
        self.put(GATE, 0);
        fence(Ordering::SeqCst);
        let pulling = self.rings.shared().word(self.rings.pulling()[1]);
        for tries in 0..PATIENCE {
            if pulling.load(Ordering::Acquire) != self.position + 1
                || tries % 256 == 255 && socket.has_hung_up()
            {
                return;
            }
            pause(tries);
        }
        tracing::warn!("process {} is stuck in a copy, which it must undo", socket.process());
        self.put(ABANDONED, 1);
        fence(Ordering::SeqCst);
    }

    /// Pulls `length` bytes, from the byte `start` of its `pieces` on, to `at` in `memory`.
    pub fn copy_to(
        &self,
        socket: &S::Socket,
        pieces: usize,
        (start, length): (u32, u32),
        memory: &S::Memory,
        at: u64,
    ) -> Result<(), Fault> {
        let (mut skip, mut left) = (u64::from(start), u64::from(length));
        for index in 1..=pieces {
            let range = GATE + RANGE * (pieces + 1 + index);
            let (address, size) = (self.get(range), self.get(range + 8));
            let skipped = skip.min(size);
            let taken = left.min(size - skipped);
            self.put_range(index, address.wrapping_add(skipped), taken);
            (skip, left) = (skip - skipped, left - taken);
        }
        let (control, done) = (&self.rings.control, self.rings.pulling()[0]);
        self.put_range(pieces + 1, control.peer_address().wrapping_add(SALT as u64), 8);
        let body = length.saturating_sub(TAIL as u32);
        let tail = &mut [0; TAIL][..(length - body) as usize];

        control.shared.word(done).store(self.position + 1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let (list, ranges) = (self.offset + GATE, pieces + 2);
        let pulled =
            socket.pull(&control.shared, Pull { list, ranges, memory, at, body, tail, done });
        control.shared.word(done).store(0, Ordering::Release);
        fence(Ordering::SeqCst);

        let (pulled, process) = (pulled?, socket.process());
        if self.get(GATE) == 0 {
            if self.get(ABANDONED) != 0 {
                blank(memory, at, body)?;
            }
            Err(Fault::Withdrawn)
        } else if pulled.proof != control.salt {
            tracing::info!("process {process} can no longer be read");
            control.set_borrows(false);
            Err(Fault::Withdrawn)
        } else if !pulled.is_whole {
            tracing::warn!("a transfer from process {process} met unmapped memory");
            Err(Fault::Local)
        } else {
            memory.write(at + u64::from(body), tail)
        }
    }

    fn put_range(&self, index: usize, address: u64, length: u64) {
        self.put(GATE + RANGE * index, address);
        self.put(GATE + RANGE * index + 8, length);
    }

    fn put(&self, offset: usize, value: u64) {
        self.rings.shared().word(self.offset + offset).store(value, Ordering::Relaxed);
    }

    fn get(&self, offset: usize) -> u64 {
        self.rings.shared().word(self.offset + offset).load(Ordering::Acquire)
    }
}

/// Overwrites bytes that may have been read after their owner took them back.
#[cold]
fn blank(memory: &impl Memory, at: u64, length: u32) -> Result<(), Fault> {
    const ZEROS: &[u8] = &[0; 4096];
    (0..length as usize).step_by(ZEROS.len()).try_for_each(|start| {
        memory.write(at + start as u64, &ZEROS[..ZEROS.len().min(length as usize - start)])
    })
}
