//! What the engine needs from the world: a clock, links, a directory of names, and memory.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use ferroce_transport::{Memory, Message, Outlet, Payload};
use ferroce_types::cm::PortSpace;
use ferroce_types::{Flow, Instant, Mtu, Result, Route};
use ferroce_wire::{Header, Psn};

use crate::{Engine, Gate, Standing};

/// One process's view of one host. Linux and the simulator each implement it.
///
/// The engine calls these with its locks held, so only those that are given the engine may call
/// back into it.
pub trait Platform: Sized + Send + Sync + 'static {
    /// A range of the process's memory.
    type Memory: Memory;
    /// A way to one peer.
    type Link: Link<Self::Memory>;
    /// Holds a name, or the membership of an IP multicast group, until it is dropped.
    type Claim: Send + Sync;
    /// What a thread or an event loop waits on.
    type Signal: Signal;

    /// The monotonic time.
    fn now(&self) -> Instant;
    /// Asks for [`Engine::handle_timers`](crate::Engine::handle_timers) no later than `deadline`.
    fn wake_at(&self, deadline: Instant);
    /// Bits that a peer cannot guess.
    fn random(&self) -> u64;
    /// Makes a lowered signal.
    fn signal(&self) -> Result<Self::Signal>;
    /// Whether this is a forked child's copy, whose locks and descriptors must not be touched.
    fn is_inherited(&self) -> bool;
    /// Runs a wait for the program, which may be long. Its signal handlers can run meanwhile.
    fn idle<T>(&self, wait: impl FnOnce() -> T) -> T {
        wait()
    }

    /// Takes `name` for this process, unless some process of the host has it.
    fn claim(&self, name: &str) -> Result<Option<Self::Claim>>;
    /// Whether some process of the host, this one included, has `name`.
    fn is_claimed(&self, name: &str) -> Result<bool>;
    /// The claimed names that start with `prefix`. Slow.
    fn claimed_names(&self, prefix: &str) -> Result<Vec<String>>;
    /// Whether anybody has asked after the claim's name since the last call.
    fn was_sought(&self, claim: &Self::Claim) -> bool;
    /// Shows the host that this process uses a port, and returns whether no other one does. Unlike
    /// a claim, that takes no descriptor.
    fn occupy_port(&self, space: PortSpace, port: u16) -> bool;
    /// Undoes that.
    fn vacate_port(&self, space: PortSpace, port: u16);
    /// The link to the process that has `name`, if any. It may be this process.
    fn local_link(&self, name: &str) -> Result<Option<Self::Link>>;

    /// Starts to receive from other hosts, if it has not yet.
    fn open_wire(&self) -> Result<()>;
    /// Says that this process's queue pair numbers include `block`.
    fn adopt_block(&self, block: u16);
    /// Receives other hosts' requests for a port of the connection manager. Opens the wire.
    fn adopt_service(&self, port: u16) -> Result<Self::Claim>;
    /// How other hosts can reach this process, once the wire is open.
    fn standing(&self) -> Option<Standing>;
    /// The link to a process on another host, at the port that `gate` says. Opens the wire.
    fn wire_link(&self, flow: &Flow, gate: &Arc<Gate>) -> Result<Self::Link>;
    /// Asks the kernel at the end of `flow` whether a process has this own port. If it says, the
    /// platform calls [`Engine::handle_knock`](crate::Engine::handle_knock).
    fn knock(&self, flow: &Flow, port: u16);
    /// Sends the packets that wait for others to join them.
    fn flush(&self) {}
    /// Whether the calling thread is handing over packets from the wire. Once it has sent what they
    /// caused, it calls [`Engine::wake_readers`](crate::Engine::wake_readers).
    fn is_reading_wire(&self) -> bool {
        false
    }
    /// Sends the packets that completions stand for, since the program may end as soon as it sees one.
    fn before_completions(&self) {}
    /// The bytes that a peer's socket can be expected to hold, once the wire is open.
    fn wire_capacity(&self) -> u32;
    /// Receives what other hosts send to an IP multicast group.
    fn join_group(&self, group: IpAddr, interface: u32) -> Result<Self::Claim>;

    /// Looks `destination` up in the routing table. Unless `interface` is 0, it fails if no route
    /// leaves through that.
    fn route(&self, source: Option<IpAddr>, destination: IpAddr, interface: u32) -> Result<Route>;
    /// The host's rules for ports.
    fn port_policy(&self) -> PortPolicy;
    /// Whether the caller may bind ports below 1024.
    fn may_bind_privileged_ports(&self) -> bool;

    /// Delivers what has arrived, on the calling thread, and says which that is. `polling` says that
    /// it will be back soon.
    fn progress(engine: &Arc<Engine<Self>>, polling: bool) -> Poller;
    /// Notes that a program which will be back soon has found a completion of `bytes` waiting.
    fn note_poll(&self, bytes: u32);
    /// Delivers all that local peers have sent, or until `done`, and waits for threads that do.
    fn deliver(engine: &Arc<Engine<Self>>, done: impl Fn() -> bool);
    /// Says that the program may now sleep, so arrivals must not wait for its next call.
    fn expect_sleep(engine: &Arc<Engine<Self>>);
    /// Makes progress for a few microseconds, or until `done`. Returns whether it is.
    fn spin(engine: &Arc<Engine<Self>>, done: impl FnMut() -> bool) -> bool;
    /// Lets the queue pair `sender` at the end of `link` raise `signal` for its messages to
    /// `receiver`, if it can be trusted with that.
    fn invite(
        link: &Self::Link,
        sender: u32,
        receiver: u32,
        signal: &Self::Signal,
    ) -> Option<Arc<dyn Invitation>>;

    /// Whether queue pairs use header prediction. The simulator tries both.
    fn predicts(&self) -> bool {
        true
    }
}

/// Tells one local queue pair when it may raise a completion channel's signal itself.
pub trait Invitation: Send + Sync {
    /// Changes what it says. Returns whether the peer has taken it up since it was last armed: then
    /// the peer gives the signal one token.
    fn set(&self, readiness: Readiness) -> bool;
    /// A token that the peer owes and has not yet given will not come. Dropping it does the same.
    fn call_off(&self);
}

/// What an [`Invitation`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// Nothing: messages go by way of the progress thread.
    Away,
    /// The program has had an event, and is about to poll or arm.
    Awake,
    /// The next message fires the completion queue.
    Armed,
}

/// A small number for a thread that polls, by which a platform keeps threads' traffic apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Poller(pub u8);

impl Poller {
    /// No thread in particular.
    pub const ANY: Self = Self(u8::MAX);
}

impl Default for Poller {
    fn default() -> Self {
        Self::ANY
    }
}

/// The host's rules for ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPolicy {
    /// Where ephemeral ports come from.
    pub ephemeral: RangeInclusive<u16>,
    /// Whether IPv6 listeners refuse IPv4 unless told otherwise.
    pub ipv6_only: bool,
}

/// A semaphore whose descriptor is readable while it has a token.
pub trait Signal: Send + Sync {
    /// Adds a token, and wakes waiters.
    fn raise(&self);
    /// Takes a token, without waiting. Returns whether there was one.
    fn lower(&self) -> bool;
    /// Whether the program has left the descriptor in blocking mode.
    fn is_blocking(&self) -> bool;
    /// Sleeps until it has a token or `timeout` passes. A signal handler may end that with `EINTR`.
    fn wait(&self, timeout: Option<Duration>) -> Result<()>;
}

/// A way to one process, of this host or of another.
pub trait Link<M: Memory>: Clone + Send + Sync {
    /// Sends connected traffic. It may hold a lock, and flushes when dropped.
    type Outlet<'a>: Outlet<M>
    where
        Self: 'a;

    /// Starts to send on behalf of the queue pair `source_qp`. If the outlet turns out full, the
    /// platform later calls [`Engine::resume`](crate::Engine::resume) with that number.
    fn open(&mut self, source_qp: u32) -> Self::Outlet<'_>;
    /// The same, if the peer is local, and so its outlet [takes messages](Outlet::send_message).
    fn open_local(&mut self, _source_qp: u32) -> Option<Self::Outlet<'_>> {
        None
    }
    /// Says which thread looks after the queue pair that has this copy of the link. Returns false if
    /// it must be told again later.
    fn follow(&mut self, _: Poller) -> bool {
        true
    }
    /// Has a local peer send each ACK as a packet, so that it can be recorded or lost.
    fn ask_for_acknowledgements(&mut self) {}
    /// Whether [`settle`](Self::settle) may have anything to say.
    fn is_unsettled(&self) -> bool {
        false
    }
    /// The sequence number before which a local peer has carried out SENDs and WRITEs, if that is
    /// news. Unless asked `thoroughly`, it may leave out requests that wanted no prompt ACK.
    fn settle(&mut self, _thoroughly: bool) -> Option<Psn> {
        None
    }
    /// Asks for [`Engine::settle`] for all that has been sent. Settle once more afterwards.
    fn await_all(&self) {}
    /// Whether both lead to the same local process.
    fn leads_to_same(&self, _: &Self) -> bool {
        false
    }
    /// Sends one whole packet with its addresses, without waiting. Returns false if it was dropped.
    fn send_packet(&self, packet: &Parcel<'_>) -> bool;
    /// Tells a local peer that nothing answers its queue pair `destination_qp`.
    fn bounce(&self, _destination_qp: u32) {}
    /// Takes back the memory that queued packets refer to, under `key` or else all of it. Once this
    /// returns a local peer reads none of that. With no key, nothing sent so far is settled.
    fn revoke(&mut self, _key: Option<u32>) {}
    /// Whether the peer is a process of this host. Then the link loses nothing while it lives.
    fn is_local(&self) -> bool {
        false
    }
    /// Who the peer is, if it is a local process.
    fn identity(&self) -> Option<Identity> {
        None
    }
    /// Whether the peer is a local process of another user.
    fn is_stranger(&self) -> bool {
        self.identity().is_some_and(|peer| !peer.is_trusted)
    }
    /// Whether the peer is a local process that has ended.
    fn is_dead(&self) -> bool {
        false
    }
}

/// What the kernel says of a process of this host.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// Its user, when the link was made.
    pub user: u32,
    /// Its ID, or 0 if that cannot be seen from here.
    pub process: i32,
    /// Whether it is this user's own.
    pub is_trusted: bool,
}

impl Identity {
    /// Whether it may send in the name of `other`. A process may have changed its user.
    pub(crate) fn speaks_for(self, other: Self) -> bool {
        self.user == other.user || self.process != 0 && self.process == other.process
    }
}

/// One packet in plain bytes, with its addresses: a datagram, or a packet handed on.
#[derive(Clone, Copy, Debug)]
pub struct Parcel<'a> {
    /// Its transport headers.
    pub header: &'a Header,
    /// Its addresses.
    pub flow: &'a Flow,
    /// Its payload: at most 4096 bytes.
    pub payload: &'a [u8],
    /// How it got here.
    pub origin: Origin,
}

/// How a packet got to this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// From a process of this host.
    Local,
    /// From another host.
    Wire,
    /// From a process of this host, by way of another that it was not for.
    RelayedLocal,
    /// From another host, by way of a process that it was not for.
    RelayedWire,
}

/// A packet or burst that has arrived.
#[derive(Debug)]
pub struct Arrival<'a, D> {
    /// Its transport headers.
    pub header: &'a Header,
    /// Its addresses. Connected traffic between local processes has none.
    pub flow: Option<&'a Flow>,
    /// The size of the packets that a burst stands for; `None` for one packet.
    pub burst_mtu: Option<Mtu>,
    /// How it got here.
    pub origin: Origin,
    /// Its payload.
    pub payload: D,
}

/// Packets that wait to be handled, in order.
pub trait Inbox<M: Memory> {
    /// A payload, wherever it lies.
    type Payload<'a>: Payload<M>
    where
        Self: 'a;

    /// The oldest packet, or `None` to end this round.
    fn peek(&mut self) -> Option<Arrival<'_, Self::Payload<'_>>>;
    /// Discards the packet that `peek` gave.
    fn advance(&mut self);

    /// The queue pair that the oldest packet is for, or `None` to end this round.
    #[inline]
    fn destination(&mut self) -> Option<u32> {
        self.peek().map(|arrival| arrival.header.destination_qp)
    }
    /// The packet whose destination was just given, if it is a local [`Message`] that it
    /// [can acknowledge](Self::can_acknowledge).
    fn message(&mut self) -> Option<(Message, Self::Payload<'_>)> {
        None
    }
    /// Joins the oldest packet and those that continue its message into a burst, where that is cheap.
    fn merge(&mut self) {}
    /// Whether the oldest packet can be acknowledged with no packet in return.
    fn can_acknowledge(&self) -> bool {
        false
    }
    /// Discards the oldest packet, and acknowledges it.
    fn acknowledge(&mut self) {
        self.advance();
    }
    /// Lets the sender see what has been acknowledged.
    fn publish(&mut self) {}
    /// Tells a local sender that nothing answers its queue pair `source_qp`.
    fn bounce(&mut self, source_qp: u32);

    /// The sender, if it is a local process of another user.
    fn stranger(&self) -> Option<Identity> {
        None
    }
    /// Whether the sender has put these packets in the capture that this process writes.
    fn is_recorded(&self) -> bool {
        false
    }
}
