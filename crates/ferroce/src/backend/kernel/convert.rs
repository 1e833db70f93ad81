//! Between libibverbs's structs and ours.

use ferroce_types::{
    Access, AddressVector, Completion, CompletionOpcode, CompletionStatus, Gid, GlobalRoute,
    MigrationState, Mtu, QpAttributes, QpCapacity, QpState, Tag,
};

use super::ffi;

pub fn address_to_c(address: &AddressVector) -> ffi::AddressVector {
    let route = address.global.unwrap_or_default();
    ffi::AddressVector {
        destination: ffi::Gid(route.destination.0),
        flow_label: route.flow_label,
        source_index: route.source_index,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
        padding: 0,
        destination_lid: address.destination_lid,
        service_level: address.service_level,
        source_path_bits: address.source_path_bits,
        static_rate: address.static_rate,
        is_global: address.global.is_some().into(),
        port: address.port,
    }
}

fn address_from_c(address: &ffi::AddressVector) -> AddressVector {
    AddressVector {
        global: (address.is_global != 0).then_some(GlobalRoute {
            destination: Gid(address.destination.0),
            source_index: address.source_index,
            flow_label: address.flow_label,
            hop_limit: address.hop_limit,
            traffic_class: address.traffic_class,
        }),
        destination_lid: address.destination_lid,
        service_level: address.service_level,
        source_path_bits: address.source_path_bits,
        static_rate: address.static_rate,
        port: address.port,
    }
}

pub fn capacity_to_c(sizes: QpCapacity) -> [u32; 5] {
    let QpCapacity { send_requests, receive_requests, send_sges, receive_sges, inline_bytes } =
        sizes;
    [send_requests, receive_requests, send_sges, receive_sges, inline_bytes]
}

pub fn capacity_from_c(sizes: [u32; 5]) -> QpCapacity {
    let [send_requests, receive_requests, send_sges, receive_sges, inline_bytes] = sizes;
    QpCapacity { send_requests, receive_requests, send_sges, receive_sges, inline_bytes }
}

pub fn mtu_from_c(mtu: u32) -> Mtu {
    Mtu::from_raw(mtu as u8).unwrap_or(Mtu::Bytes256)
}

pub fn attributes_to_c(attributes: &QpAttributes) -> ffi::QpAttributes {
    ffi::QpAttributes {
        state: attributes.state.raw(),
        current_state: attributes.current_state.raw(),
        path_mtu: attributes.path_mtu.raw().into(),
        migration: attributes.migration.raw(),
        qkey: attributes.qkey,
        receive_psn: attributes.receive_psn,
        send_psn: attributes.send_psn,
        destination_qp: attributes.destination_qp,
        access: attributes.access.bits(),
        capacity: capacity_to_c(attributes.capacity),
        path: address_to_c(&attributes.path),
        alternate_path: address_to_c(&attributes.alternate_path),
        pkey_index: attributes.pkey_index,
        alternate_pkey_index: attributes.alternate_pkey_index,
        notify_drained: attributes.notify_drained.into(),
        draining: 0,
        initiator_depth: attributes.initiator_depth,
        responder_resources: attributes.responder_resources,
        min_rnr_timer: attributes.min_rnr_timer,
        port: attributes.port,
        timeout: attributes.timeout,
        retry_count: attributes.retry_count,
        rnr_retry: attributes.rnr_retry,
        alternate_port: attributes.alternate_port,
        alternate_timeout: attributes.alternate_timeout,
        rate_limit: 0,
    }
}

pub fn attributes_from_c(attributes: &ffi::QpAttributes) -> QpAttributes {
    let state = QpState::from_raw(attributes.state).unwrap_or(QpState::Error);
    QpAttributes {
        state,
        current_state: state,
        path_mtu: mtu_from_c(attributes.path_mtu),
        migration: MigrationState::from_raw(attributes.migration).unwrap_or_default(),
        qkey: attributes.qkey,
        receive_psn: attributes.receive_psn,
        send_psn: attributes.send_psn,
        destination_qp: attributes.destination_qp,
        access: Access::from_bits_truncate(attributes.access),
        capacity: capacity_from_c(attributes.capacity),
        path: address_from_c(&attributes.path),
        alternate_path: address_from_c(&attributes.alternate_path),
        pkey_index: attributes.pkey_index,
        alternate_pkey_index: attributes.alternate_pkey_index,
        notify_drained: attributes.notify_drained != 0,
        draining: attributes.draining != 0,
        initiator_depth: attributes.initiator_depth,
        responder_resources: attributes.responder_resources,
        min_rnr_timer: attributes.min_rnr_timer,
        port: attributes.port,
        timeout: attributes.timeout,
        retry_count: attributes.retry_count,
        rnr_retry: attributes.rnr_retry,
        alternate_port: attributes.alternate_port,
        alternate_timeout: attributes.alternate_timeout,
    }
}

/// A failed completion defines only its identifier, status and queue pair.
#[inline]
pub fn completion_from_c(completion: &ffi::Completion) -> Completion {
    let status = CompletionStatus::from_raw(completion.status).unwrap_or(CompletionStatus::General);
    let (id, qp_number) = (completion.id, completion.qp_number);
    let bare = Completion { id, status, qp_number, ..Completion::default() };
    if status != CompletionStatus::Success {
        return bare;
    }
    let has = |flag| completion.flags & flag != 0;
    let tag = if has(ffi::WITH_IMMEDIATE) {
        Tag::Immediate(u32::from_be(completion.tag))
    } else if has(ffi::WITH_INVALIDATE) {
        Tag::Invalidate(completion.tag)
    } else {
        Tag::None
    };
    Completion {
        opcode: CompletionOpcode::from_raw(completion.opcode).unwrap_or_default(),
        length: completion.length,
        tag,
        source_qp: completion.source_qp,
        has_route_header: has(ffi::WITH_ROUTE_HEADER),
        source_lid: completion.source_lid,
        ..bare
    }
}
