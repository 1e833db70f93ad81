//! A process's part of `ferroce status --json`. Members may be added, but never changed.

use ferroce_engine::{ConnectionStatus, DropCause, QueuePairStatus};
use ferroce_types::QpType;
use ferroce_types::cm::Address;

use crate::Host;

const NULL: &str = "null";

pub(super) fn describe(host: &Host) -> String {
    let engine = host.engine();
    let ids = engine.connection_statuses().into_iter().map(|status| id(host, &status));
    let queue_pairs = engine.queue_pair_statuses().into_iter().map(|status| queue_pair(&status));
    let wire = host.wire().map(|wire| wire.counters()).unwrap_or_default();
    let drops = DropCause::ALL.iter().map(|&cause| {
        let on_wire = if cause == DropCause::Malformed { wire.malformed } else { 0 };
        (cause.name(), engine.drops().total(cause) + on_wire)
    });
    let more =
        [("wrong_icrc", wire.damaged), ("socket_full", wire.overflowed), ("unsent", wire.unsent)];
    let drops = drops.chain(more).filter(|(_, count)| *count > 0);
    object([
        ("faults_allowed", engine.allows_faults().to_string()),
        ("ids", array(ids)),
        ("queue_pairs", array(queue_pairs)),
        ("drops", object(drops.map(|(cause, count)| (cause, count.to_string())))),
    ])
}

fn id(host: &Host, (status, qp_number): &ConnectionStatus) -> String {
    let device = host.engine().device_for_id(&status.addresses, status.qp_type);
    let address = |address| match address {
        Address::Ip(address) => string(&address.to_string()),
        Address::Ib(address) => string(&format!("[{}]:{:#x}", address.gid, address.service_id)),
    };
    object([
        ("state", string(status.state)),
        ("port_space", string(&format!("{:?}", status.space).to_lowercase())),
        ("device", optional(device, |device| string(device.name()))),
        ("local", optional(status.addresses.source, address)),
        ("peer", optional(status.addresses.destination, address)),
        ("qp", optional(*qp_number, |number| number.to_string())),
    ])
}

fn queue_pair(status: &QueuePairStatus) -> String {
    let qp_type = match status.qp_type {
        QpType::Uc => "UC",
        QpType::Ud => "UD",
        QpType::XrcSend => "XRC_SEND",
        QpType::XrcReceive => "XRC_RECV",
        _ => "RC",
    };
    object([
        ("number", status.number.to_string()),
        ("type", string(qp_type)),
        ("state", string(&status.state.to_string())),
        ("device", string(status.device.name())),
        ("peer", optional(status.peer, |(address, _)| string(&address.to_string()))),
        ("peer_qp", optional(status.peer, |(_, number)| number.to_string())),
        ("sent_bytes", status.traffic.sent_bytes.to_string()),
        ("received_bytes", status.traffic.received_bytes.to_string()),
        ("retransmitted_packets", status.traffic.retransmitted_packets.to_string()),
    ])
}

fn object<'a>(members: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let members: Vec<_> = members.into_iter().map(|(key, it)| format!("\"{key}\":{it}")).collect();
    format!("{{{}}}", members.join(","))
}

fn array(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(","))
}

fn optional<T>(value: Option<T>, encode: impl FnOnce(T) -> String) -> String {
    value.map_or(NULL.to_owned(), encode)
}

fn string(text: &str) -> String {
    let escape = |unit| match unit {
        0x20 | 0x21 | 0x23..=0x5b | 0x5d..=0x7e => char::from(unit as u8).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    format!("\"{}\"", text.encode_utf16().map(escape).collect::<String>())
}
