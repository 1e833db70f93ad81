//! Finding out that a ferroce process on another host has died, since no kernel says so for it.
//!
//! Each such process puts a *mark* in the Q_Key of its REQs and REPs, which RC and UC do not use.
//! Only marked peers are watched, so Linux and adapters never see a probe. A probe is a datagram
//! to the first queue pair number of the peer's block. It is about the process and not about a
//! queue pair: its cost does not grow with the connections, and their state does not matter.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use ferroce_cm::{Envelope, Id, RemotePeer};
use ferroce_types::cm::EventKind;
use ferroce_types::{Instant, limits};
use ferroce_wire::{Header, Service};
use rustc_hash::FxHashMap;

use crate::blocks::{block_of, probe_number};
use crate::{DropCause, Engine, Flow, Origin, Parcel, Platform};

/// How long a peer may be silent before it is asked.
const IDLE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);
/// Probes are counted and not timed, so a process that was stopped itself blames nobody.
const MOST_PROBES: u32 = 32;
const QUESTION: u8 = 1;
const ANSWER: u8 = 2;

/// A process on another host, as one of this host's addresses knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Peer {
    address: IpAddr,
    block: u16,
    mark: u32,
    own_address: IpAddr,
}

struct Watch {
    flow: Flow,
    /// The ids that lead to the peer. While there is one, its questions are answered.
    ids: usize,
    /// Those that would wait for ever if it died. While there is one, it is asked.
    connected: BTreeSet<Id>,
    due: Option<Instant>,
    unanswered: u32,
}

#[derive(Default)]
pub struct Keepalive {
    mark: Option<u32>,
    watches: BTreeMap<Peer, Watch>,
    peers: FxHashMap<Id, Peer>,
    deadlines: BTreeSet<(Instant, Peer)>,
}

impl Keepalive {
    /// The vendor's number, and a byte that tells this process from the block's earlier owners.
    pub fn mark(&mut self, platform: &impl Platform) -> u32 {
        *self
            .mark
            .get_or_insert_with(|| limits::VENDOR_ID << 8 | u32::from(platform.random() as u8))
    }

    /// Follows an id's event.
    pub fn follow(
        &mut self,
        platform: &impl Platform,
        machine: &ferroce_cm::Manager,
        id: Id,
        kind: EventKind,
    ) {
        use EventKind::*;
        match kind {
            ConnectRequest => drop(self.admit(id, machine.remote_peer(id))),
            ConnectResponse | Established => {
                let Some(peer) = self.admit(id, machine.remote_peer(id)) else { return };
                let watch = self.watch(peer);
                // A handshake proves that the peer lives, whatever became of earlier probes.
                if watch.connected.insert(id) && (watch.due.is_none() || watch.unanswered > 0) {
                    self.expect(peer, Some(platform.now() + IDLE), 0);
                }
            }
            Disconnected => self.disconnect(id),
            ConnectError | Unreachable | Rejected | DeviceRemoval | TimewaitExit => self.forget(id),
            _ => {}
        }
    }

    pub fn forget(&mut self, id: Id) {
        self.disconnect(id);
        let Some(peer) = self.peers.remove(&id) else { return };
        self.watch(peer).ids -= 1;
        if self.watch(peer).ids == 0 {
            self.watches.remove(&peer);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Sends the probes that are due, and returns the ids whose peers are gone.
    pub fn handle_timers<P: Platform>(&mut self, engine: &Engine<P>) -> Vec<Id> {
        let (now, mut lost) = (engine.platform().now(), Vec::new());
        while let Some(&(_, peer)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            let unanswered = self.watch(peer).unanswered;
            if unanswered < MOST_PROBES {
                self.send(engine, peer, QUESTION);
                self.expect(peer, Some(now + RETRY), unanswered + 1);
                continue;
            }
            // Should it live after all, it now gets no answers either, and so disconnects too.
            for id in self.watch(peer).connected.clone() {
                self.forget(id);
                lost.push(id);
            }
        }
        lost
    }

    pub fn handle_probe<P: Platform>(&mut self, engine: &Engine<P>, parcel: &Parcel<'_>) {
        let Parcel { header, flow, payload, .. } = *parcel;
        let (Some(&mark), Some(&kind)) = (payload.first_chunk(), payload.get(4)) else {
            return engine.drops().count(DropCause::Malformed);
        };
        let peer = Peer {
            address: flow.source,
            block: block_of(header.source_qp),
            mark: u32::from_be_bytes(mark),
            own_address: flow.destination,
        };
        let Some(watch) = self.watches.get(&peer).filter(|_| self.mark == Some(header.qkey)) else {
            return engine.drops().count(DropCause::UnexpectedManagement);
        };
        self.expect(peer, watch.due.map(|_| engine.platform().now() + IDLE), 0);
        if kind == QUESTION {
            self.send(engine, peer, ANSWER);
        }
    }

    /// Notes which process an id leads to, if that is one to watch.
    fn admit(&mut self, id: Id, remote: Option<RemotePeer>) -> Option<Peer> {
        let RemotePeer { envelope, block, mark } = remote?;
        if mark >> 8 != limits::VENDOR_ID {
            return None;
        }
        let Envelope {
            source, destination, interface, flow_label, hop_limit, traffic_class, ..
        } = envelope;
        let flow = Flow { source, destination, interface, flow_label, hop_limit, traffic_class };
        Some(*self.peers.entry(id).or_insert_with(|| {
            let peer = Peer { address: destination, block, mark, own_address: source };
            let watch =
                Watch { flow, ids: 0, connected: BTreeSet::new(), due: None, unanswered: 0 };
            self.watches.entry(peer).or_insert(watch).ids += 1;
            peer
        }))
    }

    fn disconnect(&mut self, id: Id) {
        let Some(&peer) = self.peers.get(&id) else { return };
        let connected = &mut self.watch(peer).connected;
        if connected.remove(&id) && connected.is_empty() {
            self.expect(peer, None, 0);
        }
    }

    /// Sets when the peer is next asked.
    fn expect(&mut self, peer: Peer, due: Option<Instant>, unanswered: u32) {
        let watch = self.watch(peer);
        watch.unanswered = unanswered;
        if let Some(old) = std::mem::replace(&mut watch.due, due) {
            self.deadlines.remove(&(old, peer));
        }
        self.deadlines.extend(due.map(|due| (due, peer)));
    }

    fn send<P: Platform>(&mut self, engine: &Engine<P>, peer: Peer, kind: u8) {
        let Ok(block) = engine.first_block() else { return };
        let header = Header {
            service: Service::Ud,
            first: true,
            last: true,
            pkey: 0xffff,
            destination_qp: probe_number(peer.block),
            source_qp: probe_number(block),
            qkey: peer.mark,
            ..Header::default()
        };
        let [a, b, c, d] = self.mark(engine.platform()).to_be_bytes();
        let (flow, payload) = (&self.watch(peer).flow, &[a, b, c, d, kind, 0, 0, 0]);
        engine.send_on_wire(
            &Parcel { header: &header, flow, payload, origin: Origin::Local },
            &engine.outbound(flow),
        );
    }

    fn watch(&mut self, peer: Peer) -> &mut Watch {
        self.watches.get_mut(&peer).expect("a peer is watched while an id leads to it")
    }
}
