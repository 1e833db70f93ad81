//! The table of remote processes, and the carrying out of what their state machines ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferroce_cm::Id;
use ferroce_transport::Path;
use ferroce_types::{Instant, Result};
use ferroce_wire::Header;
use rustc_hash::FxHashMap;

use super::contact::{Action, Contact, SILENCE_LIFETIME};
use super::message::{Addressee, Kind, PortChoice, Question};
use super::ports::{Gate, OWN_PORTS};
use crate::{DropCause, Engine, Flow, Origin, Parcel, Platform};

const LARGEST_WINDOW: u32 = 4 << 20;
/// Other hosts cannot make the table larger than this.
const MOST_REMOTES: usize = 1 << 16;
const LEAST_SWEPT: usize = 256;
/// The datagrams that wait for one peer. Hosts that are off make no others wait or drop.
const MOST_HELD_BYTES: usize = 1 << 20;
/// Flows to one peer differ only in hop limit and traffic class.
const MOST_LINKS: usize = 8;
const ROUTE_LIFETIME: Duration = Duration::from_millis(100);

/// A process of another host, as one of this host's addresses knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    address: IpAddr,
    pub addressee: Addressee,
    /// `None` comes before every key with this address.
    own_address: Option<IpAddr>,
    scope: u32,
}

impl Key {
    pub fn of(flow: &Flow, addressee: Addressee) -> Self {
        let is_scoped = matches!(flow.destination, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let scope = if is_scoped { flow.interface } else { 0 };
        Self { address: flow.destination, addressee, own_address: Some(flow.source), scope }
    }
}

/// What the connection manager must act on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Verdict {
    /// The peer of this id has ended.
    Dead(Id),
    /// Nobody listens at this address and port.
    Refused(IpAddr, u16),
    /// No answer from there can reach this process.
    Unreachable(IpAddr, u16),
}

pub(super) struct Remote<P: Platform> {
    pub contact: Contact,
    pub path: Arc<Path>,
    gate: Arc<Gate>,
    /// The way that questions take.
    flow: Flow,
    /// Those of its questions, for each [`PortChoice`].
    pub tokens: [u64; 2],
    links: Vec<KnownLink<P>>,
    held: Vec<(Header, Flow, Vec<u8>)>,
    held_bytes: usize,
    /// The ids that are connected to it, under the mark that it gave then.
    watchers: BTreeSet<(u32, Id)>,
    /// Those whose peer has ended, until the table takes them.
    bereaved: Vec<Id>,
    scheduled: Option<Instant>,
    last_used: Instant,
}

struct KnownLink<P: Platform> {
    flow: Flow,
    /// What the routing table made of that flow, and when.
    outbound: Flow,
    routed_at: Instant,
    link: P::Link,
}

/// What holds for all processes of a host.
#[derive(Debug, Default)]
pub(super) struct Host {
    /// Until then, packets do not wait for answers from it.
    silent_until: Instant,
    pub was_knocked_at: bool,
    pub knocks_pass: bool,
}

impl Host {
    pub fn set_silent(&mut self, now: Instant, is_silent: bool) {
        self.silent_until = if is_silent { now + SILENCE_LIFETIME } else { now };
    }
}

/// Its keys come from other hosts, so they are in trees, which cannot be made slow.
pub(super) struct Table<P: Platform> {
    remotes: BTreeMap<Key, Remote<P>>,
    hosts: BTreeMap<IpAddr, Host>,
    deadlines: BTreeSet<(Instant, Key)>,
    watched: FxHashMap<Id, (Key, u32)>,
    sweep_at: usize,
    pub verdicts: Vec<Verdict>,
}

impl<P: Platform> Default for Table<P> {
    fn default() -> Self {
        Self {
            remotes: BTreeMap::new(),
            hosts: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            watched: FxHashMap::default(),
            sweep_at: LEAST_SWEPT,
            verdicts: Vec::new(),
        }
    }
}

impl<P: Platform> Remote<P> {
    /// Queue pairs with the same flow share a link, so that their packets leave together.
    pub fn link(&mut self, engine: &Engine<P>, flow: &Flow) -> Result<P::Link> {
        let flow = Flow { flow_label: 0, ..*flow };
        let now = self.last_used;
        let known = self.links.iter_mut().find(|known| known.flow == flow);
        if let Some(known) = known.as_ref().filter(|it| now - it.routed_at < ROUTE_LIFETIME) {
            return Ok(known.link.clone());
        }
        let outbound = if flow.destination.is_multicast() { flow } else { engine.outbound(&flow) };
        if let Some(known) = known.filter(|known| known.outbound == outbound) {
            known.routed_at = now;
            return Ok(known.link.clone());
        }
        let link = engine.platform().wire_link(&outbound, &self.gate)?;
        self.links.truncate(MOST_LINKS - 1);
        self.links.insert(0, KnownLink { flow, outbound, routed_at: now, link: link.clone() });
        Ok(link)
    }

    /// Ends the connections to earlier owners of its block than the one with `mark`.
    pub fn handle_mark(&mut self, mark: u32) {
        let before = self.watchers.iter().take_while(|(known, _)| *known < mark);
        let after = self.watchers.iter().rev().take_while(|(known, _)| *known > mark);
        self.bereaved.extend(before.chain(after).map(|&(_, id)| id));
    }

    fn release_held(&mut self, engine: &Engine<P>) {
        self.held_bytes = 0;
        for (header, flow, payload) in &std::mem::take(&mut self.held) {
            let parcel = Parcel { header, flow, payload, origin: Origin::Local };
            match self.link(engine, &flow.with_ecn(0)) {
                Ok(link) => engine.send_on(&link, &parcel),
                Err(_) => engine.drops().count(DropCause::Unreachable),
            }
            // Their completions have been given, so none waits for company.
            engine.platform().flush();
        }
    }
}

impl<P: Platform> Table<P> {
    pub fn has(&self, key: Key) -> bool {
        self.remotes.contains_key(&key)
    }

    pub fn has_room(&self) -> bool {
        self.remotes.len() < MOST_REMOTES
    }

    pub fn holds_datagrams(&self) -> bool {
        self.remotes.values().any(|remote| !remote.held.is_empty())
    }

    pub fn host(&mut self, address: IpAddr) -> &mut Host {
        if self.hosts.len() >= MOST_REMOTES {
            self.hosts.clear();
        }
        self.hosts.entry(address).or_default()
    }

    pub fn keys_at(&self, address: IpAddr) -> Vec<Key> {
        let first = Key { address, addressee: Addressee::Host, own_address: None, scope: 0 };
        let keys = self.remotes.range(first..).map(|(key, _)| *key);
        keys.take_while(|key| key.address == address).collect()
    }

    /// The entry for `addressee` at the end of `flow`. If nothing is known, it is being asked.
    pub fn reach(
        &mut self,
        engine: &Engine<P>,
        flow: &Flow,
        addressee: Addressee,
    ) -> Result<&mut Remote<P>> {
        let (key, now) = (Key::of(flow, addressee), engine.platform().now());
        if self.enter(engine, flow, addressee, now)?.contact.is_expired(now) {
            let is_private = !engine.platform().standing().is_some_and(|it| it.has_standard_port);
            let is_silent = now < self.host(key.address).silent_until;
            self.update(engine, key, |remote| remote.contact.seek(now, is_private, is_silent));
        }
        self.enter(engine, flow, addressee, now)
    }

    /// As [`reach`](Self::reach), without asking.
    pub fn enter(
        &mut self,
        engine: &Engine<P>,
        flow: &Flow,
        addressee: Addressee,
        now: Instant,
    ) -> Result<&mut Remote<P>> {
        let (key, platform) = (Key::of(flow, addressee), engine.platform());
        if !self.has(key) {
            platform.open_wire()?;
            self.sweep(now);
            // Packets take about twice their size in a socket.
            let window = (platform.wire_capacity() / 2).min(LARGEST_WINDOW);
            let remote = Remote {
                contact: Contact::new(addressee),
                path: Path::new(window, &engine.remotes.turns),
                gate: Arc::new(Gate::new(addressee.own_port())),
                flow: *flow,
                tokens: [platform.random(), platform.random()],
                links: Vec::new(),
                held: Vec::new(),
                held_bytes: 0,
                watchers: BTreeSet::new(),
                bereaved: Vec::new(),
                scheduled: None,
                last_used: now,
            };
            self.remotes.insert(key, remote);
            self.update(engine, key, |_| ());
        }
        let remote = self.remotes.get_mut(&key).expect("it has just been entered");
        remote.last_used = now;
        // An interface that is made anew has another index.
        remote.flow.interface = flow.interface;
        Ok(remote)
    }

    /// Keeps a datagram until the way to its recipient is known.
    pub fn hold(&mut self, engine: &Engine<P>, key: Key, parcel: &Parcel<'_>) {
        match self.remotes.get_mut(&key).filter(|remote| remote.held_bytes < MOST_HELD_BYTES) {
            Some(remote) => {
                remote.held_bytes += parcel.payload.len() + size_of::<(Header, Flow)>();
                remote.held.push((*parcel.header, *parcel.flow, parcel.payload.to_vec()));
            }
            None => engine.drops().count(DropCause::LinkFull),
        }
    }

    pub fn watch(&mut self, engine: &Engine<P>, id: Id, flow: &Flow, peer: Addressee, mark: u32) {
        if !self.watched.contains_key(&id) && self.reach(engine, flow, peer).is_ok() {
            let (key, now) = (Key::of(flow, peer), engine.platform().now());
            self.watched.insert(id, (key, mark));
            self.update(engine, key, |remote| {
                remote.watchers.insert((mark, id));
                remote.contact.handle_introduction(now, None, PortChoice::Standard);
                remote.contact.set_watched(now, true);
            });
        }
    }

    pub fn unwatch(&mut self, engine: &Engine<P>, id: Id) {
        let Some((key, mark)) = self.watched.remove(&id) else { return };
        self.update(engine, key, |remote| {
            remote.watchers.remove(&(mark, id));
            remote.contact.set_watched(engine.platform().now(), !remote.watchers.is_empty());
        });
    }

    pub fn handle_timers(&mut self, engine: &Engine<P>, now: Instant) -> Option<Instant> {
        while let Some(&(_, key)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            self.update(engine, key, |remote| remote.contact.handle_timer(now));
        }
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Changes an entry, if there is one, and does what follows from that.
    pub fn update(&mut self, engine: &Engine<P>, key: Key, change: impl FnOnce(&mut Remote<P>)) {
        let Some(remote) = self.remotes.get_mut(&key) else { return };
        change(remote);
        let (platform, reported) = (engine.platform(), self.verdicts.len());
        let (address, own_port) = (key.address, key.addressee.own_port());
        for action in std::mem::take(&mut remote.contact.actions) {
            let ask = |recipient, way: PortChoice| {
                let (token, asked_at) = (remote.tokens[way as usize], platform.now());
                let question = Question { subject: key.addressee, way, token, asked_at };
                engine.say(&remote.flow, recipient, way, Kind::Question, question);
            };
            match (action, key.addressee) {
                (Action::Ask(way), recipient) => ask(recipient, way),
                (Action::TestNetwork, _) => ask(Addressee::Host, PortChoice::Own),
                (Action::Knock, _) => platform.knock(&engine.outbound(&remote.flow), own_port),
                (Action::Settle(way), addressee) => {
                    tracing::debug!("{addressee:?} at {address} is reached at the {way:?} port");
                    remote.gate.set_own(way == PortChoice::Own);
                    remote.release_held(engine);
                    remote.path.open();
                    engine.schedule_turns();
                }
                (Action::Excuse(until), _) => remote.path.set_paused(until),
                (Action::NoteSilentHost, _) => {
                    self.hosts.entry(address).or_default().set_silent(platform.now(), true);
                }
                (Action::ReportDead, _) => {
                    remote.bereaved.extend(remote.watchers.iter().map(|&(_, id)| id));
                }
                (Action::ReportRefused, Addressee::Service(port)) => {
                    self.verdicts.push(Verdict::Refused(address, port));
                }
                (Action::ReportUnreachable, Addressee::Service(port)) => {
                    self.verdicts.push(Verdict::Unreachable(address, port));
                }
                (Action::ReportRefused | Action::ReportUnreachable, _) => {
                    tracing::warn!("{}", unreachable_cause(address));
                }
            }
        }
        for id in std::mem::take(&mut remote.bereaved) {
            if let Some((_, mark)) = self.watched.remove(&id) {
                remote.watchers.remove(&(mark, id));
                remote.contact.set_watched(platform.now(), !remote.watchers.is_empty());
                self.verdicts.push(Verdict::Dead(id));
            }
        }
        if self.verdicts.len() > reported {
            engine.schedule_cm(platform.now());
        }
        let deadline = remote.contact.deadline();
        if deadline != remote.scheduled {
            if let Some(old) = std::mem::replace(&mut remote.scheduled, deadline) {
                self.deadlines.remove(&(old, key));
            }
            self.deadlines.extend(deadline.map(|deadline| (deadline, key)));
            deadline.into_iter().for_each(|deadline| platform.wake_at(deadline));
        }
    }

    /// Forgets the peers that nothing has needed for a while.
    fn sweep(&mut self, now: Instant) {
        if self.remotes.len() >= self.sweep_at {
            self.remotes.retain(|_, remote| {
                remote.scheduled.is_some()
                    || Arc::strong_count(&remote.path) > 1
                    || now - remote.last_used < SILENCE_LIFETIME
            });
            self.sweep_at = (2 * self.remotes.len()).clamp(LEAST_SWEPT, MOST_REMOTES - 1);
        }
    }
}

/// Why a process without the standard port hears nothing from `address`.
pub(crate) fn unreachable_cause(address: IpAddr) -> String {
    let (first, last) = OWN_PORTS.into_inner();
    format!(
        "no answer from {address}: another user or program has this host's RoCE port, so the peer \
         must be ferroce, and UDP ports {first} to {last} must be open both ways"
    )
}
