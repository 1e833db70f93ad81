//! Numbers and bytes as they are shown.

use std::time::Duration;

use ferroce_types::Tag;
use ferroce_wire::{Acknowledgement, Header, Nak, Operation, private_data};

pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn span(time: Duration) -> String {
    match time.as_micros() {
        microseconds @ ..1000 => format!("{microseconds} us"),
        ..1_000_000 => format!("{} ms", time.as_millis()),
        _ => format!("{:.1} s", time.as_secs_f64()),
    }
}

/// Private data less its padding, escaped, after a comma. Nothing if it is all zeros.
pub fn private(data: &[u8]) -> String {
    const SHOWN: usize = 32;
    let Some(last) = data.iter().rposition(|byte| *byte != 0) else { return String::new() };
    let more = if last < SHOWN { "" } else { "..." };
    format!(", private data \"{}\"{more}", data[..SHOWN.min(last + 1)].escape_ascii())
}

pub fn service(id: u64) -> String {
    match private_data::service_port(id) {
        Some((space, port)) => format!("{} port {port}", format!("{space:?}").to_uppercase()),
        None => format!("service {id:#x}"),
    }
}

pub fn operation(operation: Operation) -> &'static str {
    match operation {
        Operation::Send => "SEND",
        Operation::Write => "WRITE",
        Operation::ReadRequest => "READ",
        Operation::CompareSwap => "COMPARE_SWAP",
        Operation::FetchAdd => "FETCH_ADD",
        Operation::Flush => "FLUSH",
        Operation::AtomicWrite => "ATOMIC_WRITE",
        Operation::ReadResponse => "READ response",
        Operation::Acknowledge => "ACK",
        Operation::AtomicAcknowledge => "atomic ACK",
        Operation::CongestionNotification => "CNP",
    }
}

pub fn nak(nak: Nak) -> &'static str {
    match nak {
        Nak::Sequence => "sequence error",
        Nak::InvalidRequest => "invalid request",
        Nak::RemoteAccess => "remote access error",
        Nak::RemoteOperation => "remote operation error",
    }
}

/// The name of a message with `bytes` of payload, and its details.
pub fn message(header: &Header, bytes: u64) -> (&'static str, String) {
    let (address, key) = (header.remote.address, header.remote.key);
    let target = format!("at {address:#x}, rkey {key:#x}");
    let (name, details) = match (header.operation, header.acknowledgement) {
        (Operation::Acknowledge, Acknowledgement::Ack(_)) => (None, String::new()),
        (Operation::Acknowledge, Acknowledgement::ReceiverNotReady(_)) => {
            (Some("RNR NAK"), ", no receive is posted".to_owned())
        }
        (Operation::Acknowledge, Acknowledgement::Nak(cause)) => {
            (Some("NAK"), format!(", {}", nak(cause)))
        }
        (Operation::CongestionNotification, _) => return ("CNP", "slow down".to_owned()),
        (Operation::Write | Operation::ReadRequest, _) if header.first => {
            (None, format!(", {} {target}", count(header.dma_length.into(), "byte")))
        }
        (Operation::CompareSwap, _) => {
            (None, format!(", {:#x} to {:#x} {target}", header.compare, header.operand))
        }
        (Operation::FetchAdd, _) => (None, format!(", add {:#x} {target}", header.operand)),
        (Operation::Flush | Operation::AtomicWrite, _) => {
            (None, format!(", {} {target}", count(header.dma_length.into(), "byte")))
        }
        (Operation::AtomicAcknowledge, _) => (None, format!(", found {:#x}", header.operand)),
        _ => (None, format!(", {}", count(bytes, "byte"))),
    };
    let tag = match header.tag {
        Tag::None => String::new(),
        Tag::Immediate(value) => format!(", immediate {value:#x}"),
        Tag::Invalidate(key) => format!(", invalidates {key:#x}"),
    };
    let name = name.unwrap_or(operation(header.operation));
    (name, format!("PSN {}{details}{tag}", header.psn.value()))
}
