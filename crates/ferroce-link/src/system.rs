//! What a link needs from the operating system.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use ferroce_engine::{Engine, Platform};
use ferroce_transport::{Fault, Piece};

use crate::{Progress, Round, Ticket, Words};

/// A platform that has local links.
pub trait System: Platform {
    /// Memory that two processes share.
    type Segment: Segment<Self::Memory>;
    /// The connection beside it.
    type Socket: Socket<Self>;
    /// A peer's [`Platform::Signal`], which this process may raise.
    type Bell: Send + Sync;

    /// About what it costs to sleep and be woken twice, which is what spinning can save.
    const SPIN: Duration;

    /// What the program's threads and the progress thread share.
    fn shared(&self) -> &Progress<Self>;
    /// Wakes the progress thread.
    fn kick(&self);
    /// Gives a peer's signal as many tokens as the word says at the last moment.
    fn ring(bell: &Self::Bell, tokens: &AtomicU64);
    /// Handles the queue pairs' timers if they are due, on a thread that polls.
    fn poll_timers(engine: &Arc<Engine<Self>>);
    /// Delivers what has come from other hosts. The progress thread has been `woken` for it.
    fn receive_from_wire(engine: &Arc<Engine<Self>>, woken: bool) -> Round;
    /// Has the next packet from another host, or one that waits already, wake the progress thread.
    fn watch_wire(&self);
    /// Hears that a packet from another host first went to another process.
    fn handle_misdelivery(&self) {}
}

/// The sizes of a link.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The largest payload in one record: a multiple of 4096, and at most a quarter of a ring.
    pub most_copied: u32,
    /// From this size on the receiver pulls a payload from the sender's memory.
    pub least_lent: u32,
    /// The largest payload in one loan: a multiple of 4096.
    pub most_lent: u32,
}

/// Zeroed shared memory, with the control words and two rings for each lane.
pub trait Segment<M>: Words + Send + Sync {
    /// The sizes that both sides use.
    fn shape(&self) -> Shape;
    /// Where it lies in this process.
    fn address(&self) -> u64;
    /// Copies a piece of a payload to `offset`.
    fn write(&self, offset: usize, piece: &Piece<'_, M>) -> Result<(), Fault>;
    /// Fills `into` from `offset`.
    fn read(&self, offset: usize, into: &mut [u8]);
    /// Copies `length` bytes from `offset` to `at` in `memory`. The last byte lands last.
    fn copy_to(&self, offset: usize, length: usize, memory: &M, at: u64) -> Result<(), Fault>;
}

/// The connection to the process at the other end of a link.
pub trait Socket<S: System>: Send + Sync {
    /// That process, for the log.
    fn process(&self) -> i32;
    /// Whether it is this user's own. Only then is it shown addresses, or given a signal.
    fn is_trusted(&self) -> bool;
    /// Its user.
    fn user(&self) -> u32;
    /// Rings its doorbell, which wakes its progress thread.
    fn ring(&self);
    /// Ends the link, which both sides then see as a hang-up.
    fn sever(&self);
    /// Whether it has gone, even if nobody has handled that yet.
    fn has_hung_up(&self) -> bool;
    /// Gives it a signal as a [`System::Bell`]. Returns false if that cannot be done now.
    fn pass(&self, ticket: Ticket, signal: &S::Signal) -> bool;
    /// The address from which it can pull a range of `memory`.
    fn lend(&self, memory: &S::Memory, offset: u64, length: u32) -> Result<u64, Fault>;
    /// The word at `address` in its memory, if this process may read there.
    fn read_word(&self, address: u64) -> Option<u64>;
    /// Copies from its memory in one call, as `process_vm_readv` does: the list of ranges is read
    /// on entry, and the copy runs in order until a range cannot be read.
    fn pull(&self, segment: &S::Segment, pull: Pull<'_, S::Memory>) -> Result<Pulled, Fault>;
}

/// Where a pull's bytes come from, and where they go: one word of proof, the body, the tail, and
/// one word to `done`.
pub struct Pull<'a, M> {
    /// The offset in the segment of the lender's ranges, each an address and a length.
    pub list: usize,
    /// How many ranges there are.
    pub ranges: usize,
    /// The memory that takes the body.
    pub memory: &'a M,
    /// Where the body starts there.
    pub at: u64,
    /// The size of the body.
    pub body: u32,
    /// What takes the bytes after the body.
    pub tail: &'a mut [u8],
    /// The offset in the segment that takes the last word.
    pub done: usize,
}

/// How a pull ended.
#[derive(Clone, Copy, Debug)]
pub struct Pulled {
    /// The first word, or 0 if nothing was copied.
    pub proof: u64,
    /// Whether all was copied.
    pub is_whole: bool,
}
