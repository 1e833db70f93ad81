//! Sending a REQ, and admitting or refusing one.

use ferroce_types::cm::{ConnectionParameters, PathRecord};
use ferroce_types::{Mtu, QpType, Result, bail, ensure, limits};
use ferroce_wire::mad::{CmMad, Message, Path, Reject, RejectReason, Request, Subject};

use super::connection::{Connection, QueuePair, ResolvedPath, State};
use super::timing::{MAX_RETRIES, RESPONSE_TIMEOUT, ack_timeout, duration};
use super::{Connections, answer, padded};
use crate::{Environment, Id, Incoming, Offer, Recipient};

/// Stands for the LIDs of a path that may cross a router.
const PERMISSIVE_LID: u16 = 0xffff;
pub(super) const MAX_QP_RETRIES: u8 = 7;
pub(super) const LOW_24_BITS: u32 = 0xff_ffff;

/// The local side of a connection or lookup that is about to begin.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Proposal {
    pub(crate) owner: Id,
    pub(crate) qp_type: QpType,
    pub(crate) guid: u64,
    /// The first sequence number that the local queue pair expects.
    pub(crate) psn: u32,
    pub(crate) primary: ResolvedPath,
    pub(crate) alternate: Option<ResolvedPath>,
}

impl Proposal {
    pub(super) fn connection(&self, local_id: u32, state: State) -> Connection {
        let queue_pair = QueuePair {
            receive_psn: self.psn,
            mtu: self.primary.record.mtu,
            primary: self.primary.qp_path,
            alternate: self.alternate.map(Box::new),
            ..QueuePair::default()
        };
        Connection {
            local_guid: self.guid,
            service_id: self.primary.record.service_id,
            queue_pair,
            ..Connection::new(self.owner, local_id, state, self.qp_type, self.primary.mad_path)
        }
    }
}

impl Connections {
    /// Sends a REQ, and returns the new connection's ID. As `cma_connect_ib` and `cm_format_req`.
    pub(crate) fn connect(
        &mut self,
        environment: &mut dyn Environment,
        proposal: &Proposal,
        offer: &Offer<'_>,
    ) -> Result<u32> {
        let (qp_type, path) = (proposal.qp_type, proposal.primary.record);
        ensure!(qp_type != QpType::XrcReceive, EINVAL, "an XRC target can only accept");
        let private_data = padded(offer.private_data, "REQ")?;
        let local_id = self.unused_id(environment)?;
        let parameters = offer.parameters;
        let retry_count = parameters.retry_count.min(MAX_QP_RETRIES);
        let mut request = Request {
            local_id,
            vendor_id: offer.ece.vendor_id & LOW_24_BITS,
            service_id: path.service_id,
            guid: proposal.guid,
            qkey: if proposal.primary.mad_path.local { 0 } else { environment.mark() },
            qp_number: parameters.qp_number & LOW_24_BITS,
            initiator_depth: parameters.initiator_depth,
            remote_response_timeout: RESPONSE_TIMEOUT,
            flow_control: parameters.flow_control,
            starting_psn: proposal.psn,
            local_response_timeout: RESPONSE_TIMEOUT,
            pkey: path.pkey,
            mtu: path.mtu.raw(),
            max_retries: MAX_RETRIES,
            primary: describe_path(&proposal.primary),
            alternate: proposal.alternate.as_ref().map_or_else(Path::default, describe_path),
            private_data,
            ..Request::default()
        };
        request.set_qp_type(qp_type);
        // An XRC initiator receives nothing, and its target sends nothing.
        if qp_type != QpType::XrcSend {
            request.responder_resources = parameters.responder_resources;
            request.retry_count = retry_count;
            request.rnr_retry_count = parameters.rnr_retry_count.min(MAX_QP_RETRIES);
            request.shared_receive_queue = parameters.shared_receive_queue;
        }

        let mut connection = proposal.connection(local_id, State::RequestSent);
        connection.vendor_id = request.vendor_id;
        connection.response_time += 2 * duration(path.packet_lifetime);
        connection.queue_pair.local_qp = request.qp_number;
        connection.queue_pair.responder_resources = parameters.responder_resources;
        connection.queue_pair.initiator_depth = parameters.initiator_depth;
        connection.queue_pair.retry_count = retry_count;
        let message = Message::Request(request);
        connection.service = Recipient::of(&message);
        self.all.insert(local_id, Box::new(connection));
        self.send_first(environment, local_id, message, offer.ece.options)
    }

    /// Sends a new connection's request. If it cannot even leave, the program is told at once.
    pub(super) fn send_first(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        message: Message,
        modifier: u32,
    ) -> Result<u32> {
        // An earlier message's failure says nothing about one that waits for its turn.
        _ = environment.check_sent();
        self.send_reliably(environment, local_id, message, modifier);
        environment.check_sent().map(|()| local_id).inspect_err(|_| {
            self.close(local_id);
            self.all.remove(&local_id);
        })
    }

    /// Repeats a REQ with the smaller MTU that its REJ names. Returns whether it still stands.
    pub(super) fn lower_mtu(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        reject: &Reject,
    ) -> bool {
        let connection = self.get(local_id);
        let named =
            Mtu::from_raw(reject.information[0] >> 4).filter(|_| reject.information_length > 0);
        let sent = connection.unanswered.as_ref().map(|unanswered| &unanswered.mad);
        let (Some(mtu), Some(CmMad { message: Message::Request(request), modifier, .. })) =
            (named, sent)
        else {
            return false;
        };
        // If it is no smaller, this answers a copy of the earlier REQ.
        if mtu < connection.queue_pair.mtu {
            let (request, modifier) = (Request { mtu: mtu.raw(), ..request.clone() }, *modifier);
            connection.queue_pair.mtu = mtu;
            self.send_reliably(environment, local_id, Message::Request(request), modifier);
        }
        true
    }

    /// Deals with a REQ that repeats an earlier one, or whose queue pair is still connected.
    /// Returns whether it is a new one instead. As `cm_match_req` and `cm_dup_req_handler`.
    pub(crate) fn screen_request(
        &mut self,
        environment: &mut dyn Environment,
        incoming: &Incoming<'_>,
        transaction: u64,
        request: &Request,
    ) -> Result<bool> {
        if request.local_id == 0 {
            bail!(EPROTO, "its communication ID is 0");
        }
        let numbers = (request.local_id, request.qp_number);
        self.lose_predecessor(environment, request.guid, numbers, request.qkey);
        if let Some(&known) = self.by_remote_id.get(&(request.guid, request.local_id)) {
            // Once the REP is out, its own timer makes up for a loss.
            if self.get(known).state == State::RequestReceived {
                self.send_mra(environment, known, Subject::REQUEST);
            }
            return Ok(false);
        }
        if let Some(&stale) = self.by_remote_qp.get(&(request.guid, request.qp_number)) {
            tracing::warn!(
                "refusing a request from {}: its queue pair {:#x} is still connected",
                incoming.flow.source,
                request.qp_number
            );
            let reason = RejectReason::STALE_CONNECTION;
            refuse(environment, incoming, transaction, request, reason, &[]);
            self.end_stale(environment, stale);
            return Ok(false);
        }
        Ok(true)
    }

    /// Makes a connection for a new REQ, and returns its ID.
    pub(crate) fn admit(
        &mut self,
        environment: &mut dyn Environment,
        proposal: &Proposal,
        transaction: u64,
        request: &Request,
    ) -> Result<u32> {
        let local_id = self.unused_id(environment)?;
        let mut connection = proposal.connection(local_id, State::RequestReceived);
        connection.transaction = transaction;
        connection.vendor_id = request.vendor_id;
        connection.response_time = duration(request.local_response_timeout);
        connection.max_retries = request.max_retries;
        let queue_pair = &mut connection.queue_pair;
        queue_pair.send_psn = request.starting_psn;
        queue_pair.responder_resources = request.initiator_depth;
        queue_pair.initiator_depth = request.responder_resources;
        queue_pair.retry_count = request.retry_count;
        queue_pair.rnr_retry_count = request.rnr_retry_count;
        self.all.insert(local_id, Box::new(connection));
        self.get(local_id).peer_mark = request.qkey;
        self.remember_peer(local_id, request.guid, request.local_id, request.qp_number);
        Ok(local_id)
    }
}

/// Refuses a REQ that has no connection. `information` has at most 72 bytes.
pub(crate) fn refuse(
    environment: &mut dyn Environment,
    incoming: &Incoming<'_>,
    transaction: u64,
    request: &Request,
    reason: RejectReason,
    information: &[u8],
) {
    let mut reject = Reject {
        remote_id: request.local_id,
        subject: Subject::REQUEST,
        information_length: information.len() as u8,
        reason,
        ..Reject::default()
    };
    reject.information[..information.len()].copy_from_slice(information);
    answer(environment, incoming, transaction, reject.into());
}

/// A REQ's parameters, as its receiver sees them.
pub(crate) fn request_parameters(request: &Request) -> ConnectionParameters {
    ConnectionParameters {
        responder_resources: request.initiator_depth,
        initiator_depth: request.responder_resources,
        flow_control: request.flow_control,
        retry_count: request.retry_count,
        rnr_retry_count: request.rnr_retry_count,
        shared_receive_queue: request.shared_receive_queue,
        qp_number: request.qp_number,
    }
}

/// One of a REQ's paths, as its receiver sees it.
pub(crate) fn path_of(request: &Request, path: &Path, mtu: Mtu) -> PathRecord {
    let lid = |lid| if lid == PERMISSIVE_LID { 0 } else { lid };
    PathRecord {
        service_id: request.service_id,
        destination: path.local_gid,
        source: path.remote_gid,
        destination_lid: lid(path.local_lid),
        source_lid: lid(path.remote_lid),
        flow_label: path.flow_label,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: true,
        pkey: request.pkey,
        service_level: path.service_level,
        mtu,
        rate: path.rate,
        packet_lifetime: path.ack_timeout.saturating_sub(1),
    }
}

fn describe_path(resolved: &ResolvedPath) -> Path {
    let (path, round_trip) = (&resolved.record, resolved.qp_path.timeout);
    let subnet_local = path.hop_limit <= 1;
    let lid = |lid| if subnet_local { lid } else { PERMISSIVE_LID };
    Path {
        local_lid: lid(path.source_lid),
        remote_lid: lid(path.destination_lid),
        local_gid: path.source,
        remote_gid: path.destination,
        flow_label: path.flow_label,
        rate: path.rate,
        traffic_class: path.traffic_class,
        hop_limit: path.hop_limit,
        service_level: path.service_level,
        subnet_local,
        ack_timeout: ack_timeout(round_trip, limits::ACK_DELAY),
    }
}
