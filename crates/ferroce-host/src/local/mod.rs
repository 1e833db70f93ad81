//! The link between two processes of one host: a ring each way in shared memory, and a Unix socket
//! that passes the memory, wakes a sleeper, and reports the peer's death.
//!
//! Only its owner writes a process's memory. A small payload travels in the ring. A large one is
//! *lent*: the ring carries its address, and the receiver pulls it with one `process_vm_readv`.
//! Nothing that the peer writes into shared memory is trusted.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod inbound;
mod loan;
mod outbound;
mod record;
mod ring;
mod segment;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::net::{RecvFlags, SendFlags, Shutdown};

pub use self::handshake::{Credentials, Greeting};
use self::inbound::Inbound;
pub use self::outbound::LocalOutlet;
use self::outbound::Outbound;
use self::ring::Rings;
pub use self::ring::Wake;
use crate::descriptor::Descriptor;

/// This process's end of a link.
pub struct Peer {
    rings: Rings,
    inbound: Mutex<Inbound>,
    outbound: Mutex<Outbound>,
    /// Whether something waits for room in the outgoing ring.
    blocked: AtomicBool,
    dead: AtomicBool,
    socket: Descriptor,
    credentials: Credentials,
}

impl Peer {
    fn new(socket: Descriptor, credentials: Credentials, rings: Rings) -> Self {
        Self {
            rings,
            inbound: Mutex::default(),
            outbound: Mutex::default(),
            blocked: false.into(),
            dead: false.into(),
            socket,
            credentials,
        }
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
        self.rings.set_capture(identity);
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

    /// Whether a record has arrived, or there is room for something that waited.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.rings.has_record() || self.blocked.load(Ordering::Relaxed) && self.rings.is_half_free()
    }

    /// A number that changes whenever something is received.
    pub fn activity(&self) -> u64 {
        self.rings.consumed()
    }

    /// Asks the peer to ring the doorbell. Look for work once more afterwards.
    pub fn request_wake(&self, wake: Wake) {
        self.rings.request_wake(wake);
    }

    /// Withdraws that request.
    pub fn cancel_wake(&self) {
        self.rings.cancel_wake();
    }

    /// Empties the socket of doorbells. Returns false if the peer has hung up.
    pub fn answer_doorbell(&self) -> bool {
        match rustix::net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT) {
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
