//! The link between hosts: RoCEv2 from plain UDP sockets.

mod batch;
mod control;
mod counters;
mod groups;
mod inbox;
mod link;
mod outbox;
mod payloads;
mod ports;
mod program;
mod receiver;
mod sender;
mod sockets;
mod steering;
mod system;
#[cfg(test)]
mod tests;
mod watch_list;
mod witness;

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, TryLockError};

use ferroce_engine::{Flow, Gate, Standing};
use ferroce_link::gathering;
use ferroce_types::sync::lock;
use ferroce_types::{Result, error};
use ferroce_wire::packet::UDP_PORT;
use rustix::event::epoll::EventFlags;

pub use self::counters::WireCounters;
pub use self::groups::Membership;
pub use self::inbox::WireInbox;
pub use self::link::{WireLink, WireOutlet};
pub use self::ports::OwnPort;
use self::ports::Ports;
pub use self::receiver::News;
use self::receiver::Receiver;
use self::sender::Sender;
use self::sockets::Family;
use self::watch_list::{WatchList, Watched};
use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

/// One process's sockets for other hosts.
pub struct Wire {
    namespace: Arc<Namespace>,
    watch_list: Arc<WatchList>,
    sender: Arc<Sender>,
    ports: Arc<Ports>,
    receiver: Mutex<Receiver>,
    receive_capacity: usize,
    groups: Mutex<groups::Groups>,
}

impl Wire {
    /// Starts to receive on port 4791, or on the one in `FERROCE_UDP_PORT`, if that can be had.
    pub fn open(namespace: Arc<Namespace>) -> Result<Arc<Self>> {
        let port = port_from(&std::env::var_os("FERROCE_UDP_PORT").unwrap_or_default())?;
        let watch_list = Arc::new(WatchList::new()?);
        let sender = Arc::new(Sender::new(&namespace, &watch_list, port)?);
        let receive_capacity = sockets::receive_capacity(&namespace)?;
        tracing::debug!(port, receive_capacity, "receiving from other hosts");
        Ok(Arc::new(Self {
            ports: Arc::new(Ports::open(&namespace, &watch_list, &sender)?),
            receiver: Mutex::new(Receiver::new()),
            namespace,
            watch_list,
            sender,
            receive_capacity,
            groups: Mutex::default(),
        }))
    }

    /// What is readable while a thorough [`receive`](Self::receive) has work.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.watch_list.as_fd()
    }

    /// The size of a socket's receive buffer. The kernel charges about twice a lone packet's size.
    pub fn receive_capacity(&self) -> usize {
        self.receive_capacity
    }

    /// How other hosts can reach this process.
    pub fn standing(&self) -> Standing {
        self.ports.standing()
    }

    /// The way along `flow` to the port that `gate` says.
    pub fn link(&self, flow: &Flow, gate: &Arc<Gate>) -> Result<WireLink> {
        self.sender.link(flow, gate)
    }

    /// Hands what has happened to `handle`, and sends what that causes. Returns whether packets came.
    ///
    /// Unless `thorough`, it leaves all to another thread that is receiving, and mostly skips sockets
    /// that have been quiet, to save a system call.
    pub fn receive(&self, thorough: bool, mut handle: impl FnMut(News<'_, '_>)) -> bool {
        let mut receiver = match self.receiver.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            // The progress thread would be woken again at once, and keep the core from that thread.
            Err(TryLockError::WouldBlock) if thorough => lock(&self.receiver),
            Err(TryLockError::WouldBlock) => return false,
        };
        receiver.poll(self, thorough, &mut handle)
    }

    /// Whether the calling thread is handling what [`receive`](Self::receive) has found.
    pub fn is_in_round() -> bool {
        gathering::is_in_round()
    }

    /// Sends all that waits for company, since the calling thread has no more for now.
    #[inline]
    pub fn flush(&self) {
        self.sender.end_posting(true);
    }

    /// The same for a thread that may now sleep. What an answer will set off is left to that.
    #[inline]
    pub fn flush_for_sleep(&self) {
        self.sender.end_posting(false);
    }

    /// Sends what must have left before the program sees a completion.
    #[inline]
    pub fn flush_urgent(&self) {
        self.sender.flush_urgent();
    }

    /// Whether packets wait for room in the kernel.
    pub fn is_blocked(&self) -> bool {
        self.sender.is_blocked()
    }

    /// Asks for the packets to a block of queue pair numbers.
    pub fn adopt_block(&self, block: u16) {
        self.ports.adopt_block(block);
    }

    /// Asks for the requests to a port of the connection manager, until the result is dropped.
    pub fn adopt_service(&self, port: u16) -> OwnPort {
        self.ports.adopt_service(port)
    }

    /// Says that a packet for this process reached another. Cheap to call for each such packet.
    pub fn handle_misdelivery(&self) {
        self.ports.handle_misdelivery();
    }

    /// Asks the kernel at the end of `flow` whether a process has `port`.
    pub fn knock(&self, flow: &Flow, port: u16) {
        // The silence that led here may be of this host's making.
        self.ports.check_place();
        let started = witness::knock(&self.namespace, flow, port).and_then(|socket| {
            let socket = Arc::new(socket);
            let watched = Watched::Knock(Arc::clone(&socket), flow.destination, port);
            self.watch_list.add(&socket, EventFlags::OUT | EventFlags::ONESHOT, watched)
        });
        if let Err(error) = started {
            tracing::debug!("{error}");
        }
    }

    /// What has been carried and lost so far.
    pub fn counters(&self) -> WireCounters {
        let (counters, inlets) = (&self.sender.counters, self.watch_list.inlets());
        let dropped = inlets.iter().map(|inlet| system::dropped(&inlet.socket).unwrap_or(0));
        WireCounters {
            sent: counters.sent.get(),
            unsent: counters.unsent.get(),
            received: counters.received.get(),
            malformed: counters.malformed.get(),
            damaged: counters.damaged.get(),
            overflowed: dropped.map(u64::from).sum(),
        }
    }

    /// The socket on the standard port.
    fn socket(&self, family: Family) -> Result<&Descriptor> {
        self.ports.standard_socket(family)
    }
}

impl std::fmt::Debug for Wire {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let port = self.sender.standard_port;
        formatter.debug_struct("Wire").field("port", &port).finish_non_exhaustive()
    }
}

fn port_from(setting: &OsStr) -> Result<u16> {
    if setting.is_empty() {
        return Ok(UDP_PORT);
    }
    let port = setting.to_str().and_then(|text| text.parse().ok()).filter(|&port| port != 0);
    port.ok_or_else(|| {
        error!(EINVAL, "FERROCE_UDP_PORT is {setting:?}, not a port from 1 to 65535")
    })
}

/// Differs in a forked child too, which inherits the hasher's keys.
fn random() -> u64 {
    RandomState::new().hash_one(std::time::Instant::now())
}
