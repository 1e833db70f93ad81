//! The InfiniBand CM (volume 1, chapter 12): handshakes, retries, duplicates and timewait.
//!
//! It knows paths and service IDs, and nothing of ports or listeners. The layer above decides
//! which requests to admit, and learns of the rest through [`Notice`]s.

mod attributes;
mod connection;
mod handshake;
mod pacing;
mod request;
mod sidr;
mod teardown;
mod timing;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use connection::MadPath;
use connection::{Connection, State};
pub(crate) use connection::{QpPath, ResolvedPath};
use ferroce_types::cm::{ConnectionParameters, Ece};
use ferroce_types::{Instant, Result, bail, ensure, error};
use ferroce_wire::mad::{CmMad, Message, RejectReason, SidrReply};
use pacing::Pacer;
pub(crate) use request::{Proposal, path_of, refuse, request_parameters};
use rustc_hash::FxHashMap;
pub(crate) use sidr::refuse_sidr_request;

use crate::{Environment, Flow, Id, Incoming, Outgoing, Recipient};

/// The random bits of a communication ID, below its process's block.
const RANDOM_BITS: u32 = 20;

/// What the layer above is told about a connection.
#[derive(Debug)]
pub(crate) enum Notice {
    Replied {
        parameters: ConnectionParameters,
        ece: Ece,
        private_data: Vec<u8>,
    },
    Established,
    Rejected {
        reason: RejectReason,
        private_data: Vec<u8>,
        cause: String,
    },
    /// A REQ, REP or SIDR_REQ was never answered.
    Unanswered {
        cause: String,
    },
    /// A DREQ or DREP arrived, or the peer is gone.
    Disconnected {
        cause: Option<String>,
    },
    DisconnectUnanswered {
        cause: String,
    },
    TimewaitOver,
    SidrReplied(Box<SidrReply>),
}

/// One process's connections and service lookups, by local communication ID.
///
/// The indexes whose keys a peer chooses are trees, so that it cannot make them slow.
#[derive(Debug, Default)]
pub(crate) struct Connections {
    all: FxHashMap<u32, Box<Connection>>,
    /// Live connections by the peer's GUID and communication ID, to find duplicates.
    by_remote_id: BTreeMap<(u64, u32), u32>,
    /// Live connections by the peer's GUID and queue pair, to find stale ones.
    by_remote_qp: BTreeMap<(u64, u32), u32>,
    /// Connections with processes of this host, each after its peer's block.
    by_peer_block: BTreeSet<(u16, u32)>,
    /// Lookups not answered yet, by their sender's address and request ID.
    open_sidr_requests: BTreeSet<(IpAddr, u32)>,
    /// At most one for each connection.
    deadlines: BTreeSet<(Instant, u32)>,
    pacer: Pacer,
    /// The connection whose request was the last to be accepted.
    last_accepted: Option<u32>,
    notices: VecDeque<(Id, Notice)>,
}

impl Connections {
    /// Takes any message but a REQ or SIDR_REQ, which the layer above has to admit.
    pub(crate) fn handle(
        &mut self,
        environment: &mut dyn Environment,
        incoming: &Incoming<'_>,
        mad: &CmMad,
    ) -> Result<()> {
        let is_answer = matches!(
            mad.message,
            Message::Reject(_)
                | Message::Reply(_)
                | Message::DisconnectReply(_)
                | Message::SidrReply(_)
        );
        if is_answer && !incoming.local {
            self.pacer.settle(incoming.flow.source);
            self.send_waiting(environment);
        }
        match &mad.message {
            Message::MessageReceipt(receipt) => self.handle_mra(environment, receipt),
            Message::Reject(reject) => self.handle_reject(environment, reject),
            Message::Reply(reply) => self.handle_reply(environment, reply, mad.modifier),
            Message::ReadyToUse(ready) => self.handle_ready(ready),
            Message::DisconnectRequest(request) => {
                self.handle_disconnect_request(environment, incoming, mad.transaction, request)
            }
            Message::DisconnectReply(reply) => self.handle_disconnect_reply(environment, reply),
            Message::SidrReply(reply) => self.handle_sidr_reply(reply),
            Message::Request(_) | Message::SidrRequest(_) => bail!(EINVAL, "it needs a listener"),
        }
    }

    pub(crate) fn poll_notice(&mut self) -> Option<(Id, Notice)> {
        self.notices.pop_front()
    }

    /// How far a connection has come, in one word.
    pub(crate) fn stage(&self, local_id: u32) -> &'static str {
        match self.all.get(&local_id).map(|connection| connection.state) {
            Some(State::Established) => "established",
            Some(State::DisconnectSent | State::DisconnectReceived) => "disconnecting",
            Some(State::Timewait | State::Closed) | None => "disconnected",
            Some(_) => "connecting",
        }
    }

    /// The depths agreed or asked for so far: responder resources, then initiator depth.
    pub(crate) fn depths(&self, local_id: u32) -> (u8, u8) {
        let queue_pair = &self.all[&local_id].queue_pair;
        (queue_pair.responder_resources, queue_pair.initiator_depth)
    }

    /// The connection behind an ID that this layer gave out, and that has not been destroyed.
    fn get(&mut self, local_id: u32) -> &mut Connection {
        self.all.get_mut(&local_id).expect("an id's connection lives as long as the id")
    }

    /// The connection that a peer's message names. `remote_id` is 0 until the REP has arrived.
    fn find(&mut self, local_id: u32, remote_id: u32) -> Result<&mut Connection> {
        match self.all.get_mut(&local_id) {
            Some(connection) if connection.remote_id == remote_id => Ok(connection),
            _ => Err(error!(ENOENT, "no connection has ID {local_id:#x} and peer {remote_id:#x}")),
        }
    }

    fn unused_id(&self, environment: &mut dyn Environment) -> Result<u32> {
        // At three quarters full, a draw takes four tries on average.
        const LIMIT: usize = 3 << (RANDOM_BITS - 2);
        ensure!(self.all.len() < LIMIT, ENOMEM, "the process has {LIMIT} connections already");
        let block = u32::from(environment.communication_block()?) << RANDOM_BITS;
        loop {
            let id = block | environment.random() as u32 & ((1 << RANDOM_BITS) - 1);
            if id != 0 && !self.all.contains_key(&id) {
                return Ok(id);
            }
        }
    }

    fn tell(&mut self, local_id: u32, notice: Notice) {
        let owner = self.get(local_id).owner;
        self.notices.push_back((owner, notice));
    }

    /// Records who the peer is. The caller has checked that it is neither known nor stale.
    fn remember_peer(&mut self, local_id: u32, guid: u64, remote_id: u32, remote_qp: u32) {
        let connection = self.get(local_id);
        connection.remote_id = remote_id;
        connection.remote_guid = Some(guid);
        connection.queue_pair.remote_qp = remote_qp;
        let block = connection.mad_path.local.then_some((remote_id >> RANDOM_BITS) as u16);
        self.by_remote_id.insert((guid, remote_id), local_id);
        self.by_remote_qp.insert((guid, remote_qp), local_id);
        self.set_peer_block(local_id, block);
    }

    fn set_peer_block(&mut self, local_id: u32, block: Option<u16>) {
        if let Some(old) = std::mem::replace(&mut self.get(local_id).peer_block, block) {
            self.by_peer_block.remove(&(old, local_id));
        }
        self.by_peer_block.extend(block.map(|block| (block, local_id)));
    }

    /// Changes state, which ends any resending.
    fn enter(&mut self, local_id: u32, state: State) {
        let connection = self.get(local_id);
        tracing::trace!("connection {local_id:#x}: {:?} to {state:?}", connection.state);
        connection.state = state;
        connection.unanswered = None;
        self.set_deadline(local_id, None);
    }

    fn close(&mut self, local_id: u32) {
        let connection = self.get(local_id);
        if connection.state == State::SidrRequestReceived {
            let key = (connection.mad_path.flow.destination, connection.remote_id);
            self.open_sidr_requests.remove(&key);
        }
        self.forget_peer(local_id);
        self.enter(local_id, State::Closed);
    }

    /// Makes the peer's ID and queue pair count as new again.
    fn forget_peer(&mut self, local_id: u32) {
        let connection = self.get(local_id);
        let (remote_id, remote_qp) = (connection.remote_id, connection.queue_pair.remote_qp);
        if let Some(guid) = connection.remote_guid.take() {
            self.by_remote_id.remove(&(guid, remote_id));
            self.by_remote_qp.remove(&(guid, remote_qp));
        }
        self.set_peer_block(local_id, None);
    }
}

/// Answers a MAD that has no connection here.
fn answer(
    environment: &mut dyn Environment,
    incoming: &Incoming<'_>,
    transaction: u64,
    message: Message,
) {
    let MadPath { flow, local, .. } = MadPath::back(incoming);
    let recipient = Recipient::of(&message);
    if matches!(recipient, Recipient::Communication(_)) {
        let mad = CmMad { transaction, modifier: 0, message };
        transmit(environment, &mad, flow, local, recipient);
    }
}

fn transmit(
    environment: &mut dyn Environment,
    mad: &CmMad,
    flow: Flow,
    local: bool,
    recipient: Recipient,
) -> Option<u16> {
    tracing::debug!("sending {} to {}", mad.message.name(), flow.destination);
    environment.send(&Outgoing { mad: &mad.emit(), flow, local, recipient })
}

/// Pads private data to the size of its field in `message`.
fn padded<const SIZE: usize>(data: &[u8], message: &str) -> Result<[u8; SIZE]> {
    let length = data.len();
    ensure!(length <= SIZE, EINVAL, "a {message} holds {SIZE} bytes of private data, not {length}");
    let mut field = [0; SIZE];
    field[..length].copy_from_slice(data);
    Ok(field)
}
