//! Who delivers what arrives: the program's threads while they poll, and else the progress thread.
//!
//! The progress thread is in one of two states.
//!
//! - **Asleep.** Every link is armed: a local peer rings the doorbell, and the UDP socket wakes it.
//! - **Ticking.** The program is polling, so links stay unarmed and cost no system call. The thread
//!   looks every 1 to 4 ms whether that is still so. A local sender does not wait for that: if it
//!   polls for an answer and sees its records lie unread, it rings anyway.
//!
//! A program that arms a completion queue, or finds a channel empty, arms the links itself.

mod alarm;
mod anticipation;
mod attendance;
mod hot;
mod poller;
mod round;
mod switchboard;
mod thread;

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Condvar, Mutex, RwLockReadGuard};

use ferroce_engine::{Dispatch, Poller};
use ferroce_types::{Error, Result};
use rustix::event::EventfdFlags;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::Pid;

use self::alarm::Alarm;
use self::anticipation::Anticipation;
use self::attendance::Attendance;
use self::hot::HotPeers;
pub use self::round::{Round, Watched, is_one_sided};
pub use self::switchboard::Listener;
use self::switchboard::Switchboard;
use crate::Host;
use crate::descriptor::Descriptor;
use crate::instruments::Console;
use crate::local::Peer;
use crate::udp::Wire;

/// The tokens in the epoll set. The switchboard's come after these.
const KICK: u64 = 0;
const ALARM: u64 = 1;
const NETWORK: u64 = 2;
const WIRE: u64 = 3;
pub const CONSOLE: u64 = 4;

/// A process, and the device and inode of one of its files.
type Identity = (Pid, u64, u64);

/// What the progress thread and the program's threads share.
pub struct Progress {
    attendance: Attendance,
    /// The local peers that polls look at. The others are armed, and join when they ring.
    hot: HotPeers,
    /// Whether polls look at the wire, which costs a system call.
    wire_is_hot: AtomicBool,
    wire_was_used: AtomicBool,
    wire_is_armed: AtomicBool,
    wire_dispatch: Mutex<Dispatch<Host>>,
    /// Positive while one-sided requests tend to arrive when the program is not polling.
    unattended: AtomicI32,
    anticipation: Anticipation,
    pub alarm: Alarm,
    pub switchboard: Switchboard,
    kick: Descriptor,
    kick_identity: Option<Identity>,
    leaving: AtomicBool,
    has_left: (Mutex<bool>, Condvar),
}

impl Progress {
    pub fn new(network_monitor: BorrowedFd<'_>, console: &Console, capture: u64) -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let kick = Descriptor::open(|| rustix::event::eventfd(0, flags));
        let kick = kick.map_err(|error| Error::system("making an event descriptor", error))?;
        let (alarm, switchboard) = (Alarm::new()?, Switchboard::new(capture)?);
        switchboard.add(&kick, KICK, EventFlags::IN | EventFlags::ET)?;
        switchboard.add(&alarm, ALARM, EventFlags::IN | EventFlags::ET)?;
        switchboard.add(console, CONSOLE, EventFlags::IN | EventFlags::ET)?;
        switchboard.add(network_monitor, NETWORK, EventFlags::IN)?;
        Ok(Self {
            attendance: Attendance::default(),
            hot: HotPeers::default(),
            wire_is_hot: false.into(),
            wire_was_used: false.into(),
            wire_is_armed: false.into(),
            wire_dispatch: Mutex::default(),
            unattended: 0.into(),
            anticipation: Anticipation::default(),
            alarm,
            switchboard,
            kick_identity: identify(&kick),
            kick,
            leaving: false.into(),
            has_left: Default::default(),
        })
    }

    /// Adds the wire's sockets to the epoll set, unarmed.
    pub fn register_wire(&self, wire: &Wire) -> Result<()> {
        wire.descriptors()
            .try_for_each(|socket| self.switchboard.add(socket, WIRE, EventFlags::ONESHOT))
    }

    /// Has the next packet, or one that waits already, wake the progress thread.
    pub fn watch_wire(&self, wire: &Wire) {
        if !self.wire_is_armed.load(Ordering::Acquire)
            && !self.wire_is_armed.swap(true, Ordering::AcqRel)
        {
            for socket in wire.descriptors() {
                let flags = EventFlags::IN | EventFlags::ONESHOT;
                if let Err(error) =
                    epoll::modify(&self.switchboard, socket, EventData::new_u64(WIRE), flags)
                {
                    tracing::error!("the UDP socket cannot be watched: {error}");
                }
            }
        }
    }

    #[inline]
    fn hot(&self) -> RwLockReadGuard<'_, Vec<Arc<Peer>>> {
        self.hot.read(Poller::ANY)
    }

    /// False in a child that ran no fork handlers, and once the program has closed the descriptor,
    /// whose number may by now be that of a file of its own.
    fn can_be_kicked(&self) -> bool {
        identify(&self.kick) == self.kick_identity
    }

    fn kick(&self) {
        // The counter is never read, and cannot fill up in a lifetime.
        let _ = rustix::io::write(&self.kick, &1_u64.to_ne_bytes());
    }
}

fn identify(file: &Descriptor) -> Option<Identity> {
    let status = rustix::fs::fstat(file).ok()?;
    Some((rustix::process::getpid(), status.st_dev, status.st_ino))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_file_that_took_the_place_of_the_kick_is_noticed() {
        let kick = Descriptor::open(|| rustix::event::eventfd(0, EventfdFlags::CLOEXEC)).unwrap();
        let (identity, (_reader, writer)) = (identify(&kick), std::io::pipe().unwrap());
        assert_eq!(identify(&kick), identity);
        // SAFETY: both descriptors are this test's own, and stay open.
        unsafe { libc::dup3(writer.as_raw_fd(), kick.as_raw_fd(), libc::O_CLOEXEC) };
        assert_ne!(identify(&kick), identity);
    }
}
