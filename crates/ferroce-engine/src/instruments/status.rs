//! The engine's connections and queue pairs, for those who look on.

use std::net::IpAddr;
use std::sync::Arc;

use ferroce_cm::IdStatus;
use ferroce_transport::Traffic;
use ferroce_types::{QpState, QpType};

use crate::{Device, Engine, Platform};

/// An id of the connection manager, and the number of the queue pair that it was given.
pub type ConnectionStatus = (IdStatus, Option<u32>);

/// One queue pair as it is now.
#[derive(Debug)]
pub struct QueuePairStatus {
    /// Its number.
    pub number: u32,
    /// Its transport service.
    pub qp_type: QpType,
    /// Its state.
    pub state: QpState,
    /// Its device.
    pub device: Arc<Device>,
    /// The address and the queue pair that it is connected to.
    pub peer: Option<(IpAddr, u32)>,
    /// Its domain's handle.
    pub domain: Option<u32>,
    /// The sequence numbers that it sends and expects next.
    pub psns: (u32, u32),
    /// What it has carried.
    pub traffic: Traffic,
}

impl<P: Platform> Engine<P> {
    /// Its ids, oldest first.
    pub fn connection_statuses(&self) -> Vec<ConnectionStatus> {
        self.cm.survey()
    }

    /// Its queue pairs, by number.
    pub fn queue_pair_statuses(&self) -> Vec<QueuePairStatus> {
        let mut statuses: Vec<_> = self.all_queue_pairs().iter().map(|qp| qp.status()).collect();
        statuses.sort_by_key(|status| status.number);
        statuses
    }
}
