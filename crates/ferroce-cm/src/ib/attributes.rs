//! The attributes that take a connection's queue pair to INIT, RTR and RTS.

use ferroce_types::{
    Access, MigrationState, QpAttributes, QpMask, QpState, QpType, Result, bail, limits,
};

use super::Connections;
use super::connection::{Connection, State};

impl Connections {
    pub(crate) fn qp_attributes(
        &self,
        local_id: u32,
        state: QpState,
    ) -> Result<(QpAttributes, QpMask)> {
        let connection = &self.all[&local_id];
        let peer_known = matches!(
            connection.state,
            State::RequestReceived | State::ReplySent | State::ReplyReceived | State::Established
        );
        let mut attributes = QpAttributes { state, ..QpAttributes::default() };
        let mask = match state {
            QpState::Init if peer_known || connection.state == State::RequestSent => {
                connection.initialise(&mut attributes)
            }
            QpState::ReadyToReceive if peer_known => connection.ready_to_receive(&mut attributes),
            QpState::ReadyToSend if peer_known => connection.ready_to_send(&mut attributes),
            _ => bail!(
                EINVAL,
                "there are no attributes for {state}: the connection {}",
                connection.state.describe()
            ),
        };
        Ok((attributes, mask | QpMask::STATE))
    }
}

impl Connection {
    /// As `cm_init_qp_init_attr`.
    fn initialise(&self, attributes: &mut QpAttributes) -> QpMask {
        attributes.access = Access::REMOTE_WRITE;
        if self.queue_pair.responder_resources > 0 {
            attributes.access |= Access::REMOTE_READ | Access::REMOTE_ATOMIC | Access::FLUSH_GLOBAL;
        }
        attributes.pkey_index = self.queue_pair.primary.pkey_index;
        attributes.port = limits::PORT;
        QpMask::ACCESS_FLAGS | QpMask::PKEY_INDEX | QpMask::PORT
    }

    /// As `cm_init_qp_rtr_attr`.
    fn ready_to_receive(&self, attributes: &mut QpAttributes) -> QpMask {
        let queue_pair = &self.queue_pair;
        attributes.path = queue_pair.primary.address;
        attributes.path_mtu = queue_pair.mtu;
        attributes.destination_qp = queue_pair.remote_qp;
        attributes.receive_psn = queue_pair.receive_psn;
        let mut mask = QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
        if matches!(self.qp_type, QpType::Rc | QpType::XrcReceive) {
            attributes.responder_resources = queue_pair.responder_resources;
            mask |= QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER;
        }
        if let Some(alternate) = queue_pair.alternate.as_ref().map(|resolved| resolved.qp_path) {
            attributes.alternate_path = alternate.address;
            attributes.alternate_pkey_index = alternate.pkey_index;
            attributes.alternate_port = alternate.address.port;
            attributes.alternate_timeout = alternate.timeout;
            mask |= QpMask::ALT_PATH;
        }
        mask
    }

    /// As `cm_init_qp_rts_attr`.
    fn ready_to_send(&self, attributes: &mut QpAttributes) -> QpMask {
        let queue_pair = &self.queue_pair;
        attributes.send_psn = queue_pair.send_psn;
        let mut mask = QpMask::SQ_PSN;
        if matches!(self.qp_type, QpType::Rc | QpType::XrcSend) {
            attributes.retry_count = queue_pair.retry_count;
            attributes.rnr_retry = queue_pair.rnr_retry_count;
            attributes.initiator_depth = queue_pair.initiator_depth;
            mask |= QpMask::RETRY_CNT | QpMask::RNR_RETRY | QpMask::MAX_QP_RD_ATOMIC;
        }
        if self.qp_type != QpType::Uc {
            attributes.timeout = queue_pair.primary.timeout;
            mask |= QpMask::TIMEOUT;
        }
        if queue_pair.alternate.is_some() {
            attributes.migration = MigrationState::Rearm;
            mask |= QpMask::PATH_MIG_STATE;
        }
        mask
    }
}
