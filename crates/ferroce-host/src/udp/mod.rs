//! The link between hosts: RoCEv2 from plain UDP sockets.

mod batch;
mod control;
mod counters;
mod groups;
mod inbox;
mod link;
mod program;
mod sockets;
mod steering;
mod system;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

use ferroce_engine::Flow;
use ferroce_types::{Result, ensure, error};
use ferroce_wire::packet::UDP_PORT;

use self::counters::Counters;
pub use self::counters::WireCounters;
pub use self::groups::Membership;
pub use self::inbox::WireInbox;
pub use self::link::{WireLink, WireOutlet};
use self::sockets::{Family, Source};
use self::steering::Steering;
pub(crate) use self::system::set_option;
use self::system::{MAX_RECEIVES, Receipt, SLOT_SIZE};
use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

/// How many sockets of each family packets leave from. A receiving kernel merges the packets of one
/// flow and steers them as one, so different processes are best reached from different ports.
const SOURCES: usize = 8;
/// A family is busy for this many polls after a packet. The last to have had one stays busy.
const BUSY_POLLS: u64 = 1024;
/// A family that is not busy is read once in this many polls.
const QUIET_INTERVAL: u64 = 16;

/// One process's share of the RoCE port.
pub struct Wire {
    namespace: Arc<Namespace>,
    port: u16,
    ipv4: Descriptor,
    ipv6: Result<Descriptor>,
    sources: [[OnceLock<Arc<Source>>; SOURCES]; 2],
    receive_capacity: usize,
    receiver: Mutex<Receiver>,
    steering: Mutex<Steering>,
    groups: Mutex<groups::Groups>,
    counters: Arc<Counters>,
}

struct Receiver {
    /// Fresh from the kernel, so it takes no memory until it is used.
    buffer: Vec<u8>,
    receipts: [Receipt; MAX_RECEIVES],
    polls: u64,
    /// The poll at which each family last had a packet.
    last_busy: [Option<u64>; 2],
}

impl Receiver {
    fn is_due(&self, family: Family) -> bool {
        let [ipv4, ipv6] = self.last_busy;
        let latest = if ipv6 > ipv4 { Family::V6 } else { Family::V4 };
        family == latest
            || self.polls.is_multiple_of(QUIET_INTERVAL)
            || self.last_busy[family as usize].is_some_and(|last| self.polls - last < BUSY_POLLS)
    }
}

impl Wire {
    /// Starts to receive on port 4791, or on the one in `FERROCE_UDP_PORT`.
    pub fn open(namespace: Arc<Namespace>) -> Result<Arc<Self>> {
        let port = port_from(&std::env::var_os("FERROCE_UDP_PORT").unwrap_or_default())?;
        let ipv4 = sockets::open_receiver(&namespace, Family::V4, port)?;
        let ipv6 = sockets::open_receiver(&namespace, Family::V6, port)
            .inspect_err(|error| tracing::info!("other hosts are out of reach by IPv6: {error}"));
        let receive_capacity = rustix::net::sockopt::socket_recv_buffer_size(&ipv4).unwrap_or(0);
        tracing::debug!(port, receive_capacity, "receiving from other hosts");
        Ok(Arc::new(Self {
            steering: Mutex::new(Steering::join(&namespace, port)?),
            receiver: Mutex::new(Receiver {
                buffer: vec![0; MAX_RECEIVES * SLOT_SIZE],
                receipts: [Receipt::EMPTY; MAX_RECEIVES],
                polls: 0,
                last_busy: [None; 2],
            }),
            namespace,
            port,
            ipv4,
            ipv6,
            sources: Default::default(),
            receive_capacity,
            groups: Mutex::default(),
            counters: Arc::default(),
        }))
    }

    /// The descriptors that are readable while a thorough [`receive`](Self::receive) has work.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets().map(AsFd::as_fd)
    }

    /// The size of a socket's receive buffer. The kernel charges about twice a lone packet's size.
    pub fn receive_capacity(&self) -> usize {
        self.receive_capacity
    }

    /// The way to the queue pair `destination_qp` along `flow`.
    pub fn link(&self, flow: &Flow, destination_qp: u32) -> Result<WireLink> {
        let (source, destination) = (flow.source.to_canonical(), flow.destination.to_canonical());
        let family = Family::of(destination);
        ensure!(
            Family::of(source) == family && !source.is_unspecified(),
            EINVAL,
            "{source} cannot be the source of packets to {destination}"
        );
        self.socket(family)?;
        let slot = &self.sources[family as usize][(destination_qp >> 12) as usize % SOURCES];
        let socket = match slot.get() {
            Some(socket) => socket,
            None => {
                let socket = Source::open(&self.namespace, family)?;
                slot.get_or_init(|| Arc::new(socket))
            }
        };
        let flow = Flow { source, destination, ..*flow };
        Ok(WireLink::new(socket.clone(), self.counters.clone(), &flow, self.port))
    }

    /// Hands what has arrived to `deliver`, which must empty the inbox. Returns whether there was
    /// anything; false at once if another thread is receiving.
    ///
    /// Unless `thorough`, a family that has been quiet is mostly skipped, to save a system call.
    pub fn receive(&self, thorough: bool, mut deliver: impl FnMut(&mut WireInbox<'_>)) -> bool {
        let mut guard = match self.receiver.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return false,
        };
        let receiver = &mut *guard;
        receiver.polls += 1;
        let mut arrived = false;
        for (family, socket) in Family::ALL.into_iter().zip(self.sockets()) {
            if !thorough && !receiver.is_due(family) {
                continue;
            }
            let Receiver { buffer, receipts, polls, last_busy } = receiver;
            // After an empty poll, hardly ever has more than one datagram arrived.
            let received = if thorough || last_busy[family as usize] == Some(*polls - 1) {
                system::receive(socket, buffer, receipts)
            } else {
                system::receive_one(socket, buffer, &mut receipts[0])
            };
            let Ok(count) = received else { continue };
            let mut inbox = WireInbox::new(&self.counters, self.port, &receipts[..count], buffer);
            deliver(&mut inbox);
            for &probe in &inbox.probes {
                self.steer(|steering| steering.handle_probe(self, family, probe));
            }
            if inbox.probes.is_empty() {
                receiver.last_busy[family as usize] = Some(receiver.polls);
            }
            arrived = true;
        }
        arrived
    }

    /// Asks for the packets to a block of queue pair numbers.
    pub fn adopt_block(&self, block: u16) {
        self.steer(|steering| steering.adopt_block(self, block));
    }

    /// Says that a packet for this process reached another. Cheap to call for each such packet.
    pub fn handle_misdelivery(&self) {
        self.steer(|steering| steering.handle_misdelivery(self));
    }

    /// What has been carried and lost so far.
    pub fn counters(&self) -> WireCounters {
        let dropped = |socket| u64::from(system::dropped(socket).unwrap_or(0));
        WireCounters {
            sent: self.counters.sent.get(),
            unsent: self.counters.unsent.get(),
            received: self.counters.received.get(),
            malformed: self.counters.malformed.get(),
            damaged: self.counters.damaged.get(),
            overflowed: self.sockets().map(dropped).sum(),
        }
    }

    fn steer(&self, step: impl FnOnce(&mut Steering) -> Result<()>) {
        if let Err(error) = step(&mut lock(&self.steering)) {
            tracing::info!("packets may take a detour through another process: {error}");
        }
    }

    fn socket(&self, family: Family) -> Result<&Descriptor> {
        family.choose(Ok(&self.ipv4), self.ipv6.as_ref()).map_err(Clone::clone)
    }

    fn sockets(&self) -> impl Iterator<Item = &Descriptor> {
        std::iter::once(&self.ipv4).chain(&self.ipv6)
    }
}

impl std::fmt::Debug for Wire {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Wire").field("port", &self.port).finish_non_exhaustive()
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
