//! What surrounds a queue pair: the clock, keys, completion queues and shared receive queues.

use ferroce_types::{AsyncEventKind, Completion, Instant};
use ferroce_wire::Header;

use crate::{KeyTable, Memory, Receive};

/// A queue pair's surroundings, for the length of one call.
pub trait Environment {
    /// A range of registered memory.
    type Memory: Memory;
    /// Where a datagram goes.
    type Address: Clone;

    /// The monotonic time. Never asked on a link that loses nothing.
    fn now(&mut self) -> Instant;
    /// The process's memory keys.
    fn keys(&self) -> &KeyTable<Self::Memory>;
    /// Reports the end of a send request.
    fn complete_send(&mut self, completion: Completion);
    /// Reports the end of a receive, which came from `shared_queue` if this is an XRC target.
    fn complete_receive(&mut self, completion: Completion, solicited: bool, shared_queue: u32);
    /// Moves the oldest receive of the shared queue to `into`, if there is one.
    fn take_shared_receive(&mut self, shared_queue: u32, into: &mut Receive) -> bool;
    /// The protection domain of a shared queue that this XRC target may use.
    fn shared_queue_domain(&mut self, shared_queue: u32) -> Option<u32>;
    /// Reports an asynchronous event.
    fn raise(&mut self, event: AsyncEventKind);
    /// Sends a datagram, or loses it. Returns false if it must wait, since the link is full.
    fn send_datagram(&mut self, address: &Self::Address, header: &Header, payload: &[u8]) -> bool;
}

/// Why a queue pair dropped a packet without an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ignored {
    /// The queue pair is not ready for it.
    State,
    /// It belongs to another transport service.
    Service,
    /// Its partition key does not match.
    Partition,
    /// Its Q_Key does not match.
    Qkey,
    /// An unreliable message found no receive posted.
    NoReceive,
    /// An unreliable message lacks an earlier packet, or was refused.
    Broken,
}
