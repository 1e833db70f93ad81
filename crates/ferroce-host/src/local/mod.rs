//! The link between two processes of one host: rings each way in shared memory, and a Unix socket
//! that passes the memory, wakes a sleeper, and reports the peer's death.
//!
//! Only its owner writes a process's memory. A small payload travels in the ring. A large one is
//! *lent*: the ring carries its address, and the receiver pulls it with `process_vm_readv`.
//! Nothing that the peer writes into shared memory is trusted.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod inbound;
mod lane;
mod loan;
mod outbound;
mod porter;
mod pull;
mod record;
mod ring;
mod segment;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::net::{RecvFlags, SendFlags, Shutdown};

pub use self::handshake::{Credentials, Greeting};
pub use self::inbound::Manner;
pub use self::lane::{Lane, LocalLink};
pub use self::outbound::LocalOutlet;
use self::ring::Rings;
pub use self::ring::{LANES, Wake};
use crate::descriptor::Descriptor;

/// This process's end of a link.
pub struct Peer {
    lanes: [Lane; LANES],
    /// How many lanes either side has opened.
    opened: AtomicUsize,
    /// Whether the peer's memory can be read; unknown until it has been heard from.
    borrows: OnceLock<bool>,
    dead: AtomicBool,
    socket: Descriptor,
    credentials: Credentials,
}

impl Peer {
    /// The bytes that all incoming rings hold.
    pub const MOST_WAITING: u64 = (LANES * ring::RING_BYTES) as u64;

    fn new(socket: Descriptor, credentials: Credentials, rings: Rings) -> Self {
        Self {
            lanes: std::array::from_fn(|lane| Lane::new(rings.lane(lane))),
            opened: 1.into(),
            borrows: OnceLock::new(),
            dead: false.into(),
            socket,
            credentials,
        }
    }

    /// The lanes in use.
    #[inline]
    pub fn lanes(&self) -> &[Lane] {
        &self.lanes[..self.opened.load(Ordering::Acquire).min(LANES)]
    }

    fn open_lanes(&self, count: usize) {
        self.first_rings().announce_lanes(count);
        self.opened.fetch_max(count, Ordering::AcqRel);
    }

    /// Starts to use the lanes that the peer has opened.
    fn follow_lanes(&self) {
        let count = self.first_rings().peer_lanes();
        if count > self.lanes().len() {
            self.opened.fetch_max(count, Ordering::AcqRel);
        }
    }

    fn first_rings(&self) -> &Rings {
        &self.lanes[0].rings
    }

    pub fn credentials(&self) -> Credentials {
        self.credentials
    }

    #[inline]
    pub fn is_dead(&self) -> bool {
        self.dead.load(Ordering::Acquire)
    }

    /// Tells the peer, before anything is sent, which capture has all that this process sends.
    pub fn announce_capture(&self, identity: u64) {
        self.first_rings().set_capture(identity);
    }

    pub fn mark_dead(&self) {
        self.dead.store(true, Ordering::Release);
    }

    /// Whether the socket shows that the peer has gone, even if nobody has handled that yet.
    pub fn has_hung_up(&self) -> bool {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        let peeked = rustix::net::recv(&self.socket, &mut [0], flags);
        !matches!(peeked, Ok((1.., _)) | Err(rustix::io::Errno::AGAIN))
    }

    /// A number that changes whenever something is received.
    pub fn activity(&self) -> u64 {
        self.lanes().iter().map(|lane| lane.rings.consumed()).sum()
    }

    /// Asks the peer to ring the doorbell. Look for work once more afterwards, thoroughly.
    pub fn request_wake(&self, wake: Wake) {
        self.lanes().iter().for_each(|lane| lane.rings.request_wake(wake));
    }

    /// Withdraws that request.
    pub fn cancel_wake(&self) {
        self.lanes().iter().for_each(|lane| lane.rings.cancel_wake());
    }

    /// Empties the socket of doorbells. Returns false if the peer has hung up.
    pub fn answer_doorbell(&self) -> bool {
        let received = rustix::net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT);
        self.follow_lanes();
        match received {
            Ok((length, _)) => length > 0,
            Err(error) => matches!(error, rustix::io::Errno::AGAIN | rustix::io::Errno::INTR),
        }
    }

    fn ring_doorbell(&self) {
        // A full socket holds doorbells enough, and a hang-up is seen elsewhere.
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Ends the link, which both sides then see as a hang-up.
    fn sever(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }
}

impl AsFd for Peer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
