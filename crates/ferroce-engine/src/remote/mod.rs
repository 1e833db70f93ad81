//! The processes of other hosts that this one talks to.
//!
//! RoCEv2 has one UDP port for a whole host, which only one user can hold, and where each process
//! depends on its siblings. So a process also has [ports of its own](ports), and before it first
//! sends to a peer it asks whether that one has too. The same questions later tell a peer that has
//! ended from one that is stopped.

mod answering;
mod contact;
mod message;
mod ports;
mod table;

use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};

use ferroce_cm::{Id, RemotePeer};
use ferroce_transport::{Outlet, Path, Turns};
use ferroce_types::{Instant, QpType, Result};

pub(crate) use self::message::Addressee;
use self::message::{Kind, PortChoice, Question};
pub use self::ports::{Gate, OWN_PORTS, SERVICE_PORTS, Standing, port_of_block, port_of_service};
use self::table::{Key, Remote, Table};
pub(crate) use self::table::{Verdict, unreachable_cause};
use crate::{CompletionChannel, DropCause, Engine, Flow, Link, Parcel, Platform, lock};

/// The top byte of every mark.
const MARK_TAG: u32 = 0xfe;

pub(crate) struct Remotes<P: Platform> {
    mark: OnceLock<u32>,
    table: Mutex<Table<P>>,
    turns: Arc<Turns>,
    /// The channels whose readers are woken when the wire has been read.
    unannounced: Mutex<Vec<Arc<CompletionChannel<P>>>>,
}

impl<P: Platform> Default for Remotes<P> {
    fn default() -> Self {
        Self {
            mark: OnceLock::new(),
            table: Mutex::default(),
            turns: Arc::default(),
            unannounced: Mutex::default(),
        }
    }
}

/// Whether the Q_Key of a REQ or REP, which RC and UC do not use, is a ferroce process's mark.
fn is_mark(qkey: u32) -> bool {
    qkey >> 24 == MARK_TAG
}

impl<P: Platform> Engine<P> {
    /// Lets the queue pairs go on whose turn on their path has come. The platform calls this after
    /// it has handed over packets from the wire.
    #[inline]
    pub fn serve_turns(&self) {
        self.remotes.turns.serve(|number| self.resume(number));
    }

    /// Wakes the reader of a channel's new event. One that was woken in the middle of a round would
    /// take the core, and have each packet acknowledged and answered by itself.
    pub(crate) fn announce(&self, channel: &Arc<CompletionChannel<P>>) {
        if self.platform().is_reading_wire() {
            lock(&self.remotes.unannounced).push(Arc::clone(channel));
        } else {
            channel.events().announce();
        }
    }

    /// Wakes the readers of the events that packets from the wire have caused.
    pub fn wake_readers(&self) {
        let channels = std::mem::take(&mut *lock(&self.remotes.unannounced));
        channels.iter().for_each(|channel| channel.events().announce());
    }

    /// Handles the report of the host at `address` that nothing has a UDP port: `None` is the
    /// standard one.
    pub fn handle_closed_port(&self, address: IpAddr, port: Option<u16>) {
        let mut table = lock(&self.remotes.table);
        let now = self.platform().now();
        for key in table.keys_at(address) {
            table.update(self, key, |remote| match port {
                None => remote.contact.handle_refusal(now, PortChoice::Standard),
                Some(port) if port == key.addressee.own_port() => {
                    remote.contact.handle_refusal(now, PortChoice::Own);
                }
                Some(_) => remote.contact.handle_network_proof(),
            });
        }
    }

    /// Handles the outcome of a [knock](Platform::knock).
    pub fn handle_knock(&self, address: IpAddr, port: u16, is_open: bool) {
        let mut table = lock(&self.remotes.table);
        let (now, host) = (self.platform().now(), table.host(address));
        host.knocks_pass |= is_open;
        let knocks_pass = host.knocks_pass;
        for key in table.keys_at(address).into_iter().filter(|it| it.addressee.own_port() == port) {
            table.update(self, key, |it| it.contact.handle_knock(now, is_open, knocks_pass));
        }
    }

    /// What tells this process from earlier owners of its blocks, and from Linux and adapters.
    pub(crate) fn mark(&self) -> u32 {
        *self.remotes.mark.get_or_init(|| MARK_TAG << 24 | self.platform().random() as u32 >> 8)
    }

    /// The link along `flow` from a queue pair of `qp_type` to the queue pair `peer`.
    pub(crate) fn wire_link(&self, flow: &Flow, qp_type: QpType, peer: u32) -> Result<P::Link> {
        // Only reliable traffic slows down for a mark.
        let flow = &flow.with_ecn(if qp_type == QpType::Uc { 0 } else { Flow::ECN_CAPABLE });
        let mut table = lock(&self.remotes.table);
        table.reach(self, flow, Addressee::of_queue_pair(peer))?.link(self, flow)
    }

    /// What all queue pairs share that talk to the process that has the queue pair `peer`.
    pub(crate) fn path_to(&self, flow: &Flow, peer: u32) -> Arc<Path> {
        let mut table = lock(&self.remotes.table);
        let remote = table.reach(self, flow, Addressee::of_queue_pair(peer));
        remote.map_or_else(|_| Path::private(), |remote| Arc::clone(&remote.path))
    }

    /// Sends a datagram to another host or to a group. If the link is full it returns false, and the
    /// sender is resumed later.
    pub(crate) fn send_on_wire(&self, parcel: &Parcel<'_>) -> bool {
        let (header, length) = (parcel.header, parcel.payload.len() as u32);
        let addressee = Addressee::of_queue_pair(header.destination_qp);
        match self.link_or_hold(parcel, addressee) {
            Ok(Some(mut link)) => {
                if link.open(header.source_qp).room(length).is_none() {
                    return false;
                }
                self.send_on(&link, parcel);
            }
            Ok(None) => {}
            Err(error) => {
                tracing::warn!("cannot send to {}: {error}", parcel.flow.destination);
                self.drops().count(DropCause::Unreachable);
            }
        }
        true
    }

    /// Sends a MAD to another host.
    pub(crate) fn send_mad_on_wire(&self, parcel: &Parcel<'_>, addressee: Addressee) -> Result<()> {
        // Only a ferroce process has a block in its communication IDs, and it has been met by now.
        let is_stranger = matches!(addressee, Addressee::Block(_))
            && !lock(&self.remotes.table).has(Key::of(parcel.flow, addressee));
        let link =
            self.link_or_hold(parcel, if is_stranger { Addressee::Host } else { addressee })?;
        link.iter().for_each(|link| self.send_on(link, parcel));
        Ok(())
    }

    /// The link for `parcel`, or `None` if it has been kept until the way is known.
    fn link_or_hold(&self, parcel: &Parcel<'_>, addressee: Addressee) -> Result<Option<P::Link>> {
        let mut table = lock(&self.remotes.table);
        let remote = table.reach(self, parcel.flow, addressee)?;
        if remote.contact.is_settled() {
            return remote.link(self, &parcel.flow.with_ecn(0)).map(Some);
        }
        table.hold(self, Key::of(parcel.flow, addressee), parcel);
        Ok(None)
    }

    /// Notes who has sent a REQ or REP along `flow`: its communication ID, and its Q_Key.
    pub(crate) fn meet(&self, flow: &Flow, id: u32, qkey: u32) {
        let (mut table, now) = (lock(&self.remotes.table), self.platform().now());
        let (back, addressee) = (flow.reversed(), Addressee::of_queue_pair(id >> 8));
        table.host(flow.source).set_silent(now, !is_mark(qkey));
        if is_mark(qkey) && table.has_room() && table.reach(self, &back, addressee).is_ok() {
            table.update(self, Key::of(&back, addressee), |remote| {
                remote.contact.handle_introduction(now, None, PortChoice::Standard);
            });
        }
    }

    /// Has the death of `peer` reported for `id`, if it is a ferroce process.
    pub(crate) fn watch_peer(&self, id: Id, peer: RemotePeer) {
        if is_mark(peer.mark) {
            let (flow, addressee) = (peer.flow, Addressee::Block(peer.block));
            lock(&self.remotes.table).watch(self, id, &flow, addressee, peer.mark);
        }
    }

    pub(crate) fn unwatch_peer(&self, id: Id) {
        lock(&self.remotes.table).unwatch(self, id);
    }

    /// Finds out why the queue pair `peer` at the end of `flow` does not answer.
    #[cold]
    pub(crate) fn ask_after(&self, flow: &Flow, own: u32, peer: u32) {
        let (subject, now) = (Addressee::of_queue_pair(peer), self.platform().now());
        let mut way = None;
        lock(&self.remotes.table).update(
            self,
            Key::of(flow, subject),
            |Remote { contact, .. }| {
                contact.handle_silence(now);
                let ways = [PortChoice::Standard, PortChoice::Own].into_iter();
                way = ways.filter(|_| contact.has_answered()).find(|way| contact.trusts(*way));
            },
        );
        // A process that lives may have destroyed the queue pair, as MPI's ranks do at their end.
        if let Some(way) = way {
            let token = u64::from(own) << 32 | u64::from(peer);
            self.say(
                flow,
                subject,
                way,
                Kind::PairQuestion,
                Question { subject, way, token, asked_at: now },
            );
        }
    }

    /// Has [`serve_turns`](Self::serve_turns) called soon if it is due, for a caller that holds a lock.
    pub(crate) fn schedule_turns(&self) {
        if self.remotes.turns.are_due() {
            self.platform().wake_at(self.platform().now());
        }
    }

    /// What the connection manager has yet to hear.
    pub(crate) fn take_verdicts(&self) -> Vec<Verdict> {
        std::mem::take(&mut lock(&self.remotes.table).verdicts)
    }

    /// Asks the questions that are due, and returns when the next is.
    pub(crate) fn handle_remote_timers(&self, now: Instant) -> Option<Instant> {
        lock(&self.remotes.table).handle_timers(self, now)
    }

    /// Whether datagrams wait for an answer from a host that is on, as far as anybody knows.
    pub fn holds_datagrams(&self) -> bool {
        lock(&self.remotes.table).holds_datagrams()
    }
}
