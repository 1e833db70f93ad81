//! How connections end: REJ, DREQ, DREP, destruction, and the peer's death.

use std::net::IpAddr;

use ferroce_types::{QpType, Result, bail, ensure};
use ferroce_wire::mad::{
    DisconnectReply, DisconnectRequest, Reject, RejectReason, SidrReply, SidrStatus, Subject,
};

use super::connection::{Connection, State};
use super::{Connections, Notice, answer, padded};
use crate::{Environment, Incoming, Recipient, RemotePeer};

impl Connections {
    /// Sends a REJ, or the SIDR_REP that refuses a lookup.
    /// The states are those of `cm_send_rej_locked`.
    pub(crate) fn reject(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<()> {
        let connection = self.get(local_id);
        let subject = match connection.state {
            State::SidrRequestReceived => {
                return self.reject_sidr_request(environment, local_id, private_data);
            }
            State::RequestReceived => Subject::REQUEST,
            State::ReplyReceived => Subject::REPLY,
            State::RequestSent | State::ReplySent => Subject::OTHER,
            other => bail!(EINVAL, "the connection {}", other.describe()),
        };
        let mut reject = Reject {
            local_id,
            remote_id: connection.remote_id,
            subject,
            reason,
            private_data: padded(private_data, "REJ")?,
            ..Reject::default()
        };
        if reason == RejectReason::TIMEOUT {
            // The peer can find the connection only by this GUID and our ID.
            reject.information_length = 8;
            reject.information[..8].copy_from_slice(&connection.local_guid.to_be_bytes());
        }
        connection.send(environment, reject);
        self.close(local_id);
        Ok(())
    }

    /// As `cm_acquire_rejected_id` and `cm_rej_handler`.
    pub(super) fn handle_reject(
        &mut self,
        environment: &mut dyn Environment,
        reject: &Reject,
    ) -> Result<()> {
        let local_id = if reject.reason == RejectReason::TIMEOUT {
            let guid = u64::from_be_bytes(std::array::from_fn(|index| reject.information[index]));
            match self.by_remote_id.get(&(guid, reject.local_id)) {
                Some(&local_id) => local_id,
                None => bail!(ENOENT, "no connection has peer {:#x}", reject.local_id),
            }
        } else {
            let remote_id = if reject.subject == Subject::REQUEST { 0 } else { reject.local_id };
            self.find(reject.remote_id, remote_id)?.local_id
        };
        let goes_on = match reject.reason {
            RejectReason::INVALID_SERVICE_ID => self.ask_again(environment, local_id),
            RejectReason::INVALID_MTU => self.lower_mtu(environment, local_id, reject),
            _ => false,
        };
        if goes_on {
            return Ok(());
        }
        match self.get(local_id).state {
            State::RequestSent | State::RequestReceived | State::ReplySent => self.close(local_id),
            State::ReplyReceived | State::Established | State::DisconnectSent => {
                self.enter_timewait(environment, local_id);
            }
            other => bail!(EINVAL, "the connection {}", other.describe()),
        }
        let peer = self.get(local_id).mad_path.flow.destination;
        let Reject { reason, private_data, .. } = *reject;
        let cause = format!("rejected by {peer} with reason {}: {reason}", reason.0);
        self.tell(local_id, Notice::Rejected { reason, private_data: private_data.into(), cause });
        Ok(())
    }

    /// Sends a DREQ, or the DREP that is owed, or in any other state nothing.
    pub(crate) fn disconnect(&mut self, environment: &mut dyn Environment, local_id: u32) {
        let connection = self.get(local_id);
        match connection.state {
            State::Established => {
                connection.transaction = local_id.into();
                let request = connection.disconnect_request();
                self.enter(local_id, State::DisconnectSent);
                self.send_reliably(environment, local_id, request.into(), 0);
            }
            State::DisconnectReceived => {
                let (remote_id, reply) = (connection.remote_id, DisconnectReply::default());
                connection.send(environment, DisconnectReply { local_id, remote_id, ..reply });
                self.enter_timewait(environment, local_id);
            }
            _ => {}
        }
    }

    /// Ends a connection whose peer has shown up with the same queue pair in another.
    pub(super) fn end_stale(&mut self, environment: &mut dyn Environment, local_id: u32) {
        if self.get(local_id).state == State::Established {
            self.disconnect(environment, local_id);
        }
    }

    /// As `cm_dreq_handler`: one for no connection is answered too.
    pub(super) fn handle_disconnect_request(
        &mut self,
        environment: &mut dyn Environment,
        incoming: &Incoming<'_>,
        transaction: u64,
        request: &DisconnectRequest,
    ) -> Result<()> {
        let (local_id, remote_id) = (request.remote_id, request.local_id);
        if let Ok(connection) = self.find(local_id, remote_id) {
            let local_qp = connection.queue_pair.local_qp;
            ensure!(
                request.remote_qp == local_qp,
                EPROTO,
                "it names queue pair {:#x}, not {local_qp:#x}",
                request.remote_qp
            );
            match connection.state {
                State::ReplySent | State::Established | State::DisconnectSent => {
                    connection.transaction = transaction;
                    self.send_if_waiting(environment, local_id);
                    self.enter(local_id, State::DisconnectReceived);
                    self.tell(local_id, Notice::Disconnected { cause: None });
                    return Ok(());
                }
                State::DisconnectReceived => return Ok(()),
                State::Timewait | State::Closed => {}
                other => bail!(EINVAL, "the connection {}", other.describe()),
            }
        }
        let reply = DisconnectReply { local_id, remote_id, ..DisconnectReply::default() };
        answer(environment, incoming, transaction, reply.into());
        Ok(())
    }

    /// As `cm_drep_handler`.
    pub(super) fn handle_disconnect_reply(
        &mut self,
        environment: &mut dyn Environment,
        reply: &DisconnectReply,
    ) -> Result<()> {
        // Programs often destroy an id without waiting for this, so an unknown ID is no fault.
        let Ok(connection) = self.find(reply.remote_id, reply.local_id) else { return Ok(()) };
        if connection.state != State::DisconnectReceived {
            connection.expect(State::DisconnectSent)?;
        }
        self.enter_timewait(environment, reply.remote_id);
        self.tell(reply.remote_id, Notice::Disconnected { cause: None });
        Ok(())
    }

    /// Forgets a connection, after one last message if the peer is waiting for any.
    /// As `cm_destroy_id`.
    pub(crate) fn destroy(&mut self, environment: &mut dyn Environment, local_id: u32) {
        let connection = self.get(local_id);
        match connection.state {
            State::RequestSent => {
                _ = self.reject(environment, local_id, RejectReason::TIMEOUT, &[])
            }
            State::RequestReceived
            | State::ReplySent
            | State::ReplyReceived
            | State::SidrRequestReceived => {
                _ = self.reject(environment, local_id, RejectReason::CONSUMER, &[]);
            }
            // An XRC target's queue pair may live on in another process.
            State::Established if connection.qp_type == QpType::XrcReceive => {}
            State::Established | State::DisconnectReceived => {
                self.disconnect(environment, local_id)
            }
            State::DisconnectSent | State::Timewait | State::SidrRequestSent | State::Closed => {}
        }
        if self.get(local_id).state == State::DisconnectSent {
            self.send_if_waiting(environment, local_id);
        }
        self.close(local_id);
        self.all.remove(&local_id);
    }

    pub(crate) fn remote_peer(&self, local_id: u32) -> Option<RemotePeer> {
        let Connection { mad_path, qp_type, remote_id, peer_mark, .. } =
            **self.all.get(&local_id)?;
        let block = (remote_id >> super::RANDOM_BITS) as u16;
        (!mad_path.local && qp_type != QpType::Ud).then_some(RemotePeer {
            flow: mad_path.flow,
            block,
            mark: peer_mark,
        })
    }

    /// Acts on what the kernel at `host` would have said about `port`, or on the cause for silence.
    pub(crate) fn end_requests(
        &mut self,
        environment: &mut dyn Environment,
        host: IpAddr,
        port: u16,
        unreachable: Option<&str>,
    ) {
        let waits = |connection: &Connection| {
            matches!(connection.state, State::RequestSent | State::SidrRequestSent)
                && connection.mad_path.flow.destination == host
                && matches!(connection.service, Recipient::Service { port: own, .. } if own == port)
        };
        let ids = self.deadlines.iter().map(|&(_, local_id)| local_id);
        for local_id in ids.filter(|id| waits(&self.all[id])).collect::<Vec<_>>() {
            let notice = match (unreachable, self.get(local_id).state) {
                (Some(cause), _) => Notice::Unanswered { cause: cause.into() },
                (None, State::SidrRequestSent) => {
                    let status = SidrStatus::UNSUPPORTED;
                    Notice::SidrReplied(Box::new(SidrReply { status, ..SidrReply::default() }))
                }
                (None, _) if self.ask_again(environment, local_id) => continue,
                (None, _) => Notice::Rejected {
                    reason: RejectReason::INVALID_SERVICE_ID,
                    private_data: Reject::default().private_data.into(),
                    cause: format!("rejected by {host}: nothing listens on port {port} there"),
                },
            };
            self.close(local_id);
            self.tell(local_id, notice);
        }
    }

    /// Ends the connections that have the ID or queue pair of a peer with this `mark`, if they are
    /// with an earlier process. Only its death can have freed those.
    pub(super) fn lose_predecessor(
        &mut self,
        environment: &mut dyn Environment,
        guid: u64,
        (id, qp_number): (u32, u32),
        mark: u32,
    ) {
        let found = [self.by_remote_id.get(&(guid, id)), self.by_remote_qp.get(&(guid, qp_number))];
        for local_id in found.map(Option::<&u32>::copied).into_iter().flatten() {
            let known = self.get(local_id).peer_mark;
            if known != mark && known != 0 && mark != 0 {
                self.lose_peer(environment, local_id, "the peer's process has ended");
            }
        }
    }

    pub(crate) fn handle_peer_death(&mut self, environment: &mut dyn Environment, block: u16) {
        let with_peer = self.by_peer_block.range((block, 0)..=(block, u32::MAX));
        for local_id in with_peer.map(|&(_, local_id)| local_id).collect::<Vec<_>>() {
            self.lose_peer(environment, local_id, "the peer's process has ended");
        }
    }

    pub(crate) fn has_peer(&self, block: u16) -> bool {
        self.by_peer_block.range((block, 0)..=(block, u32::MAX)).next().is_some()
    }

    /// Acts on what the peer's kernel would have sent when it destroyed the peer's id.
    pub(crate) fn lose_peer(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        why: &str,
    ) {
        // The next process with the dead one's block may use its IDs and queue pair numbers.
        self.forget_peer(local_id);
        let connection = self.get(local_id);
        if !std::mem::replace(&mut connection.peer_gone, true) {
            connection.peer_left_early =
                connection.mad_path.local && connection.state == State::DisconnectReceived;
        }
        // A local listener hangs up on shared memory whose layout it does not know.
        let is_unheard = connection.mad_path.local && connection.state == State::RequestSent;
        let doubt = if is_unheard { ", or it runs another release of ferroce" } else { "" };
        let rejected = |reason| {
            let private_data = Reject::default().private_data.into();
            Notice::Rejected { reason, private_data, cause: format!("{why}{doubt}") }
        };
        let notice = match connection.state {
            State::RequestReceived => {
                self.close(local_id);
                rejected(RejectReason::TIMEOUT)
            }
            State::RequestSent | State::ReplySent | State::ReplyReceived => {
                self.close(local_id);
                rejected(RejectReason::CONSUMER)
            }
            State::Established => {
                self.enter(local_id, State::DisconnectReceived);
                Notice::Disconnected { cause: Some(why.into()) }
            }
            State::DisconnectSent => {
                self.enter_timewait(environment, local_id);
                Notice::Disconnected { cause: None }
            }
            State::SidrRequestSent => {
                self.close(local_id);
                let reply = SidrReply { status: SidrStatus::REJECTED, ..SidrReply::default() };
                Notice::SidrReplied(Box::new(reply))
            }
            State::DisconnectReceived
            | State::Timewait
            | State::SidrRequestReceived
            | State::Closed => {
                return;
            }
        };
        self.tell(local_id, notice);
    }
}

impl Connection {
    fn disconnect_request(&self) -> DisconnectRequest {
        DisconnectRequest {
            local_id: self.local_id,
            remote_id: self.remote_id,
            remote_qp: self.queue_pair.remote_qp,
            ..DisconnectRequest::default()
        }
    }
}
