//! What the two ends tell each other while they connect.

use super::{ConnectionParameters, DatagramParameters, Ece};
use crate::macros::setters;

/// What this end says when it connects or accepts (`rdma_conn_param`).
#[derive(Clone, Copy, Debug)]
pub struct Offer<'a> {
    pub(super) private_data: &'a [u8],
    pub(super) responder_resources: Option<u8>,
    pub(super) initiator_depth: Option<u8>,
    pub(super) parameters: ConnectionParameters,
    pub(super) ece: Ece,
}

impl<'a> Offer<'a> {
    /// No private data, the deepest READ queues that both ends allow, and the most retries.
    pub fn new() -> Self {
        let parameters = ConnectionParameters {
            flow_control: true,
            retry_count: 7,
            rnr_retry_count: 7,
            ..ConnectionParameters::default()
        };
        let ece = Ece::default();
        Self {
            private_data: &[],
            responder_resources: None,
            initiator_depth: None,
            parameters,
            ece,
        }
    }

    setters! {
        /// Bytes for the peer's program: up to 56 to connect and 196 to accept; for datagrams, 180
        /// and 136.
        private_data(bytes: &'a [u8]) => private_data = bytes;
        /// READs and atomics that the peer may have in flight.
        responder_resources(count: u8) => responder_resources = Some(count);
        /// READs and atomics that this end may have in flight.
        initiator_depth(count: u8) => initiator_depth = Some(count);
        /// Timeouts in a row that both queue pairs survive, up to 7. Ignored on accept.
        retry_count(count: u8) => parameters.retry_count = count;
        /// "Receiver not ready" answers in a row that the *peer* survives; 7 is any number.
        rnr_retry_count(count: u8) => parameters.rnr_retry_count = count;
        /// Whether this end sends flow-control credits.
        flow_control(enabled: bool) => parameters.flow_control = enabled;
        /// The number of a queue pair that the program drives itself, for an id that has none.
        qp_number(number: u32) => parameters.qp_number = number;
        /// Whether that queue pair has a shared receive queue.
        shared_receive_queue(shared: bool) => parameters.shared_receive_queue = shared;
        /// That queue pair's vendor options.
        ece(ece: Ece) => ece = ece;
    }
}

impl Default for Offer<'_> {
    fn default() -> Self {
        Self::new()
    }
}

/// What the peer said when it connected or accepted.
#[derive(Clone, Debug, Default)]
pub struct PeerOffer {
    pub(crate) private_data: Vec<u8>,
    pub(super) connection: ConnectionParameters,
    pub(super) datagram: Option<DatagramParameters>,
    pub(crate) ece: Ece,
}

impl PeerOffer {
    /// The peer's bytes. No length is sent, so they are padded with zeros to the field's size.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The parameters of a connection, with the two depths as seen from this end.
    pub fn connection(&self) -> &ConnectionParameters {
        &self.connection
    }

    /// Where to send to, when a datagram service has been looked up.
    pub fn datagram(&self) -> Option<&DatagramParameters> {
        self.datagram.as_ref()
    }

    /// The peer's vendor options, for an id that has no queue pair.
    pub fn ece(&self) -> Ece {
        self.ece
    }
}
