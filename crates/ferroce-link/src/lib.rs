//! The link between two processes of one host, and the policy of who delivers what arrives.
//!
//! Internal to ferroce, with no stable interface. It does no I/O: a [`System`] supplies shared
//! memory and a socket, so Linux and the simulator run the same code.
//!
//! Only its owner writes a process's memory. A small payload travels in a ring. A large one is
//! *lent*: the ring carries its address, and the receiver pulls it. Nothing that the peer writes
//! into shared memory is trusted.
#![forbid(unsafe_code)]

mod any;
mod backlog;
pub mod gathering;
mod inbox;
mod invitation;
mod ledger;
mod link;
mod loan;
mod outlet;
mod peer;
mod progress;
mod record;
mod ring;
mod round;
mod system;

use std::sync::atomic;

use ferroce_types::sync::lock;

pub use any::{AnyLink, AnyOutlet};
pub use invitation::Ticket;
pub use link::LocalLink;
pub use outlet::LocalOutlet;
pub use peer::Peer;
pub use progress::{
    Attendant, Habits, Progress, SPIN, Spin, Spinner, deliver, hand_over, is_busy, mind_wire,
    note_poll, poll, spin,
};
pub use ring::{CONTROL_BYTES, LANES, LINE, Words};
pub use round::Round;
pub use system::{Pull, Pulled, Segment, Shape, Socket, System};
