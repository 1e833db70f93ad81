//! What wakes the progress thread: an epoll set, and the descriptors in it that are not links.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};

use ferroce_link::System;
use ferroce_types::{Error, Result};
use rustix::event::EventfdFlags;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::Pid;

use crate::alarm::Alarm;
use crate::descriptor::Descriptor;
use crate::local::{Connection, Shared, Switchboard};
use crate::udp::Wire;

/// The tokens in the epoll set. The switchboard's come after these.
pub const KICK: u64 = 0;
pub const ALARM: u64 = 1;
pub const NETWORK: u64 = 2;
pub const WIRE: u64 = 3;
pub const CONSOLE: u64 = 4;

/// A process, and the device and inode of one of its files.
type Identity = (Pid, u64, u64);

pub struct Wakers<S: System> {
    pub alarm: Alarm,
    pub switchboard: Switchboard<S>,
    pub wire_is_armed: AtomicBool,
    kick: Descriptor,
    kick_identity: Option<Identity>,
    pub leaving: AtomicBool,
    pub has_left: (Mutex<bool>, Condvar),
}

impl<S: System<Segment = Shared, Socket = Connection>> Wakers<S> {
    pub fn new(
        network_monitor: BorrowedFd<'_>,
        console: BorrowedFd<'_>,
        capture: u64,
    ) -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let kick = Descriptor::open(|| rustix::event::eventfd(0, flags));
        let kick = kick.map_err(|error| Error::system("making an event descriptor", error))?;
        let (alarm, switchboard) = (Alarm::new()?, Switchboard::new(capture)?);
        switchboard.add(&kick, KICK, EventFlags::IN | EventFlags::ET)?;
        switchboard.add(&alarm, ALARM, EventFlags::IN | EventFlags::ET)?;
        switchboard.add(console, CONSOLE, EventFlags::IN | EventFlags::ET)?;
        switchboard.add(network_monitor, NETWORK, EventFlags::IN)?;
        Ok(Self {
            wire_is_armed: false.into(),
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
        self.switchboard.add(wire.descriptor(), WIRE, EventFlags::ONESHOT)
    }

    /// Has the next packet, or one that waits already, wake the progress thread.
    pub fn watch_wire(&self, wire: &Wire) {
        if !self.wire_is_armed.load(Ordering::Acquire)
            && !self.wire_is_armed.swap(true, Ordering::AcqRel)
        {
            let (data, flags) = (EventData::new_u64(WIRE), EventFlags::IN | EventFlags::ONESHOT);
            if let Err(error) = epoll::modify(&self.switchboard, wire.descriptor(), data, flags) {
                tracing::error!("the UDP sockets cannot be watched: {error}");
            }
        }
    }

    /// False in a child that ran no fork handlers, and once the program has closed the descriptor,
    /// whose number may by now be that of a file of its own.
    pub fn can_be_kicked(&self) -> bool {
        identify(&self.kick) == self.kick_identity
    }

    pub fn kick(&self) {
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
