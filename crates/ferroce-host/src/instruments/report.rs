//! A process's part of `ferroce status --json`. Members may be added, but never changed.

#![expect(missing_docs, reason = "docs/debugging.md describes the members")]

use std::collections::BTreeMap;

use ferroce_engine::{ConnectionStatus, DropCause, Engine, Platform, QueuePairStatus};
use ferroce_types::QpType;
use ferroce_types::cm::Address;
use serde::{Deserialize, Serialize};

use crate::udp::WireCounters;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub faults_allowed: bool,
    pub ids: Vec<IdReport>,
    pub queue_pairs: Vec<QpReport>,
    pub drops: BTreeMap<String, u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct IdReport {
    pub state: String,
    pub port_space: String,
    pub device: Option<String>,
    pub local: Option<String>,
    pub peer: Option<String>,
    pub qp: Option<u32>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QpReport {
    pub number: u32,
    pub r#type: String,
    pub state: String,
    pub device: String,
    pub peer: Option<String>,
    pub peer_qp: Option<u32>,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub retransmitted_packets: u64,
    /// `--watch` adds the two rates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent_bytes_per_second: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received_bytes_per_second: Option<u64>,
}

pub(crate) fn describe(engine: &Engine<impl Platform>, wire: WireCounters) -> Report {
    let drops = DropCause::ALL.iter().map(|&cause| {
        let on_wire = if cause == DropCause::Malformed { wire.malformed } else { 0 };
        (cause.name(), engine.drops().total(cause) + on_wire)
    });
    let more =
        [("wrong_icrc", wire.damaged), ("socket_full", wire.overflowed), ("unsent", wire.unsent)];
    let drops = drops.chain(more).filter(|(_, count)| *count > 0);
    Report {
        faults_allowed: engine.allows_faults(),
        ids: engine.connection_statuses().iter().map(|status| id(engine, status)).collect(),
        queue_pairs: engine.queue_pair_statuses().iter().map(queue_pair).collect(),
        drops: drops.map(|(cause, count)| (cause.into(), count)).collect(),
    }
}

fn id(engine: &Engine<impl Platform>, (status, qp_number): &ConnectionStatus) -> IdReport {
    let device = engine.device_for_id(&status.addresses, status.qp_type);
    let address = |address| match address {
        Address::Ip(address) => address.to_string(),
        Address::Ib(address) => format!("[{}]:{:#x}", address.gid, address.service_id),
    };
    IdReport {
        state: status.state.into(),
        port_space: format!("{:?}", status.space).to_lowercase(),
        device: device.map(|device| device.name().into()),
        local: status.addresses.source.map(address),
        peer: status.addresses.destination.map(address),
        qp: *qp_number,
    }
}

fn queue_pair(status: &QueuePairStatus) -> QpReport {
    let qp_type = match status.qp_type {
        QpType::Uc => "UC",
        QpType::Ud => "UD",
        QpType::XrcSend => "XRC_SEND",
        QpType::XrcReceive => "XRC_RECV",
        _ => "RC",
    };
    QpReport {
        number: status.number,
        r#type: qp_type.into(),
        state: status.state.to_string(),
        device: status.device.name().into(),
        peer: status.peer.map(|(address, _)| address.to_string()),
        peer_qp: status.peer.map(|(_, number)| number),
        sent_bytes: status.traffic.sent_bytes,
        received_bytes: status.traffic.received_bytes,
        retransmitted_packets: status.traffic.retransmitted_packets,
        ..QpReport::default()
    }
}
