//! The rest of the handshake: REP and RTU.

use ferroce_types::cm::{ConnectionParameters, Ece};
use ferroce_types::{AsyncEventKind, QpType, Result, bail, ensure, limits};
use ferroce_wire::mad::{CmMad, ReadyToUse, Reject, RejectReason, Reply, Subject};

use super::connection::{Connection, State};
use super::request::{LOW_24_BITS, MAX_QP_RETRIES};
use super::timing::ack_timeout;
use super::{Connections, Notice, padded, transmit};
use crate::{Environment, Offer, Recipient};

impl Connections {
    /// Sends a REP. As `cm_format_rep`.
    pub(crate) fn accept(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        offer: &Offer<'_>,
    ) -> Result<()> {
        let connection = self.get(local_id);
        connection.expect(State::RequestReceived)?;
        let parameters = offer.parameters;
        let local_qp = parameters.qp_number & LOW_24_BITS;
        let mut reply = Reply {
            local_id,
            remote_id: connection.remote_id,
            starting_psn: connection.queue_pair.receive_psn,
            responder_resources: parameters.responder_resources,
            ack_delay: limits::ACK_DELAY,
            rnr_retry_count: parameters.rnr_retry_count.min(MAX_QP_RETRIES),
            guid: connection.local_guid,
            qkey: if connection.peer_mark == 0 { 0 } else { environment.mark() },
            private_data: padded(offer.private_data, "REP")?,
            ..Reply::default()
        };
        reply.set_vendor_id(connection.vendor_id);
        if connection.qp_type == QpType::XrcReceive {
            reply.local_eecn = local_qp;
            reply.shared_receive_queue = true;
        } else {
            reply.qp_number = local_qp;
            reply.initiator_depth = parameters.initiator_depth;
            reply.flow_control = parameters.flow_control;
            reply.shared_receive_queue = parameters.shared_receive_queue;
        }
        connection.queue_pair.local_qp = local_qp;
        connection.queue_pair.responder_resources = parameters.responder_resources;
        connection.queue_pair.initiator_depth = parameters.initiator_depth;
        self.enter(local_id, State::ReplySent);
        self.send_reliably(environment, local_id, reply.into(), offer.ece.options);
        Ok(())
    }

    /// As `cm_rep_handler`.
    pub(super) fn handle_reply(
        &mut self,
        environment: &mut dyn Environment,
        reply: &Reply,
        options: u32,
    ) -> Result<()> {
        let local_id = reply.remote_id;
        ensure!(reply.local_id != 0, EPROTO, "its communication ID is 0");
        let Ok(connection) = self.find(local_id, 0) else {
            return self.handle_repeated_reply(environment, reply);
        };
        connection.expect(State::RequestSent)?;
        let xrc = connection.qp_type == QpType::XrcSend;
        let remote_qp = if xrc { reply.local_eecn } else { reply.qp_number };
        self.lose_predecessor(environment, reply.guid, (reply.local_id, remote_qp), reply.qkey);
        if self.by_remote_id.contains_key(&(reply.guid, reply.local_id)) {
            bail!(EPROTO, "another connection has peer {:#x}", reply.local_id);
        }
        if let Some(&stale) = self.by_remote_qp.get(&(reply.guid, remote_qp)) {
            self.get(local_id).refuse_stale_reply(environment, reply.local_id);
            self.end_stale(environment, stale);
            return Ok(());
        }

        self.get(local_id).peer_mark = reply.qkey;
        self.remember_peer(local_id, reply.guid, reply.local_id, remote_qp);
        self.enter(local_id, State::ReplyReceived);
        self.last_accepted = Some(local_id);
        let queue_pair = &mut self.get(local_id).queue_pair;
        queue_pair.send_psn = reply.starting_psn;
        queue_pair.responder_resources = reply.initiator_depth;
        queue_pair.initiator_depth = reply.responder_resources;
        queue_pair.rnr_retry_count = reply.rnr_retry_count;
        queue_pair.primary.timeout = ack_timeout(queue_pair.primary.timeout, reply.ack_delay);
        queue_pair.alternate.take_if(|_| reply.failover != 0);
        if let Some(alternate) = &mut queue_pair.alternate {
            alternate.qp_path.timeout = ack_timeout(alternate.qp_path.timeout, reply.ack_delay);
        }
        let parameters = ConnectionParameters {
            responder_resources: reply.initiator_depth,
            initiator_depth: reply.responder_resources,
            flow_control: reply.flow_control,
            retry_count: 0,
            rnr_retry_count: reply.rnr_retry_count,
            shared_receive_queue: reply.shared_receive_queue,
            qp_number: remote_qp,
        };
        let ece = Ece { vendor_id: reply.vendor_id(), options };
        let private_data = reply.private_data.to_vec();
        self.tell(local_id, Notice::Replied { parameters, ece, private_data });
        Ok(())
    }

    /// As `cm_dup_rep_handler`.
    fn handle_repeated_reply(
        &mut self,
        environment: &mut dyn Environment,
        reply: &Reply,
    ) -> Result<()> {
        let connection = self.find(reply.remote_id, reply.local_id)?;
        if connection.state == State::ReplyReceived {
            self.send_mra(environment, reply.remote_id, Subject::REPLY);
        } else {
            connection.expect(State::Established)?;
            connection.send_ready(environment);
        }
        Ok(())
    }

    /// The ECE vendor that the connection's REQ named.
    pub(crate) fn vendor_id(&self, local_id: u32) -> u32 {
        self.all[&local_id].vendor_id
    }

    /// Sends the RTU.
    pub(crate) fn establish(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
    ) -> Result<()> {
        let connection = self.get(local_id);
        connection.expect(State::ReplyReceived)?;
        connection.send_ready(environment);
        self.enter(local_id, State::Established);
        Ok(())
    }

    /// As `cm_rtu_handler`.
    pub(super) fn handle_ready(&mut self, ready: &ReadyToUse) -> Result<()> {
        if self.find(ready.remote_id, ready.local_id)?.state == State::Established {
            return Ok(());
        }
        self.confirm(ready.remote_id)
    }

    /// Takes an event of the queue pair. Its errors are as in `cm_establish`.
    pub(crate) fn notify(&mut self, local_id: u32, event: AsyncEventKind) -> Result<()> {
        let connection = self.get(local_id);
        match event {
            AsyncEventKind::CommunicationEstablished => {
                let established = connection.state == State::Established;
                ensure!(!established, EISCONN, "the connection is established already");
                self.confirm(local_id)
            }
            AsyncEventKind::PathMigrated => {
                connection.expect(State::Established)?;
                if let Some(alternate) = connection.queue_pair.alternate.take() {
                    (connection.queue_pair.primary, connection.mad_path) =
                        (alternate.qp_path, alternate.mad_path);
                }
                Ok(())
            }
            other => bail!(EINVAL, "event {other:?} means nothing to a connection"),
        }
    }

    fn confirm(&mut self, local_id: u32) -> Result<()> {
        self.get(local_id).expect(State::ReplySent)?;
        self.enter(local_id, State::Established);
        self.tell(local_id, Notice::Established);
        Ok(())
    }
}

impl Connection {
    pub(super) fn expect(&self, state: State) -> Result<()> {
        ensure!(self.state == state, EINVAL, "the connection {}", self.state.describe());
        Ok(())
    }

    fn send_ready(&self, environment: &mut dyn Environment) {
        let (local_id, remote_id) = (self.local_id, self.remote_id);
        self.send(environment, ReadyToUse { local_id, remote_id, ..ReadyToUse::default() });
    }

    /// Leaves the connection waiting: its REQ is sent again, and counts as new.
    fn refuse_stale_reply(&self, environment: &mut dyn Environment, remote_id: u32) {
        let peer = self.mad_path.flow.destination;
        tracing::warn!("refusing a reply from {peer}: its queue pair is still connected");
        let reject = Reject {
            local_id: self.local_id,
            remote_id,
            subject: Subject::REPLY,
            reason: RejectReason::STALE_CONNECTION,
            ..Reject::default()
        };
        let mad = CmMad { transaction: self.transaction, modifier: 0, message: reject.into() };
        let recipient = Recipient::Communication(remote_id);
        transmit(environment, &mad, self.mad_path.flow, self.mad_path.local, recipient);
    }
}
