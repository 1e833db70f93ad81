//! Conversions between C's attributes and ours.

use ferroce_types::{
    Access, AddressVector, Completion, CompletionOpcode, CompletionStatus, Gid, GlobalRoute,
    MigrationState, Mtu, QpAttributes, QpCapacity, QpMask, QpState, Result, Tag, error,
};

use super::{
    WITH_IMMEDIATE, WITH_INVALIDATE, WITH_ROUTE_HEADER, ibv_ah_attr, ibv_gid, ibv_global_route,
    ibv_qp_attr, ibv_qp_cap, ibv_wc,
};

impl From<Gid> for ibv_gid {
    fn from(gid: Gid) -> Self {
        Self { raw: gid.0 }
    }
}

impl From<ibv_gid> for Gid {
    fn from(gid: ibv_gid) -> Self {
        Self(gid.raw)
    }
}

impl From<ibv_ah_attr> for AddressVector {
    fn from(attr: ibv_ah_attr) -> Self {
        Self {
            global: (attr.is_global != 0).then(|| GlobalRoute {
                destination: attr.grh.dgid.into(),
                source_index: attr.grh.sgid_index,
                flow_label: attr.grh.flow_label,
                hop_limit: attr.grh.hop_limit,
                traffic_class: attr.grh.traffic_class,
            }),
            destination_lid: attr.dlid,
            service_level: attr.sl,
            source_path_bits: attr.src_path_bits,
            static_rate: attr.static_rate,
            port: attr.port_num,
        }
    }
}

impl From<AddressVector> for ibv_ah_attr {
    fn from(path: AddressVector) -> Self {
        let route = path.global.unwrap_or_default();
        Self {
            grh: ibv_global_route {
                dgid: route.destination.into(),
                flow_label: route.flow_label,
                sgid_index: route.source_index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
            },
            dlid: path.destination_lid,
            sl: path.service_level,
            src_path_bits: path.source_path_bits,
            static_rate: path.static_rate,
            is_global: path.global.is_some().into(),
            port_num: path.port,
        }
    }
}

impl From<ibv_qp_cap> for QpCapacity {
    fn from(cap: ibv_qp_cap) -> Self {
        Self {
            send_requests: cap.max_send_wr,
            receive_requests: cap.max_recv_wr,
            send_sges: cap.max_send_sge,
            receive_sges: cap.max_recv_sge,
            inline_bytes: cap.max_inline_data,
        }
    }
}

impl From<QpCapacity> for ibv_qp_cap {
    fn from(capacity: QpCapacity) -> Self {
        Self {
            max_send_wr: capacity.send_requests,
            max_recv_wr: capacity.receive_requests,
            max_send_sge: capacity.send_sges,
            max_recv_sge: capacity.receive_sges,
            max_inline_data: capacity.inline_bytes,
        }
    }
}

impl From<QpAttributes> for ibv_qp_attr {
    fn from(attributes: QpAttributes) -> Self {
        Self {
            qp_state: attributes.state.raw(),
            cur_qp_state: attributes.current_state.raw(),
            path_mtu: attributes.path_mtu.raw().into(),
            path_mig_state: attributes.migration.raw(),
            qkey: attributes.qkey,
            rq_psn: attributes.receive_psn,
            sq_psn: attributes.send_psn,
            dest_qp_num: attributes.destination_qp,
            qp_access_flags: attributes.access.bits(),
            cap: attributes.capacity.into(),
            ah_attr: attributes.path.into(),
            alt_ah_attr: attributes.alternate_path.into(),
            pkey_index: attributes.pkey_index,
            alt_pkey_index: attributes.alternate_pkey_index,
            en_sqd_async_notify: attributes.notify_drained.into(),
            sq_draining: attributes.draining.into(),
            max_rd_atomic: attributes.initiator_depth,
            max_dest_rd_atomic: attributes.responder_resources,
            min_rnr_timer: attributes.min_rnr_timer,
            port_num: attributes.port,
            timeout: attributes.timeout,
            retry_cnt: attributes.retry_count,
            rnr_retry: attributes.rnr_retry,
            alt_port_num: attributes.alternate_port,
            alt_timeout: attributes.alternate_timeout,
            rate_limit: 0,
        }
    }
}

impl ibv_qp_attr {
    /// Converts the attributes. Those outside `mask` may hold anything.
    pub fn to_attributes(self, mask: QpMask) -> Result<QpAttributes> {
        let mtu = |raw| u8::try_from(raw).ok().and_then(Mtu::from_raw);
        let migration = MigrationState::from_raw;
        Ok(QpAttributes {
            state: choice(mask, QpMask::STATE, self.qp_state, QpState::from_raw)?,
            current_state: choice(mask, QpMask::CUR_STATE, self.cur_qp_state, QpState::from_raw)?,
            path_mtu: choice(mask, QpMask::PATH_MTU, self.path_mtu, mtu)?,
            migration: choice(mask, QpMask::PATH_MIG_STATE, self.path_mig_state, migration)?,
            qkey: self.qkey,
            receive_psn: self.rq_psn,
            send_psn: self.sq_psn,
            destination_qp: self.dest_qp_num,
            access: Access::from_bits_truncate(self.qp_access_flags),
            capacity: self.cap.into(),
            path: self.ah_attr.into(),
            pkey_index: self.pkey_index,
            port: self.port_num,
            timeout: self.timeout,
            alternate_path: self.alt_ah_attr.into(),
            alternate_pkey_index: self.alt_pkey_index,
            alternate_port: self.alt_port_num,
            alternate_timeout: self.alt_timeout,
            notify_drained: self.en_sqd_async_notify != 0,
            draining: self.sq_draining != 0,
            initiator_depth: self.max_rd_atomic,
            responder_resources: self.max_dest_rd_atomic,
            min_rnr_timer: self.min_rnr_timer,
            retry_count: self.retry_cnt,
            rnr_retry: self.rnr_retry,
        })
    }
}

/// The enumerated attribute `which`, or its default if `mask` leaves it out.
fn choice<T: Default>(
    mask: QpMask,
    which: QpMask,
    raw: u32,
    convert: impl Fn(u32) -> Option<T>,
) -> Result<T> {
    if !mask.contains(which) {
        return Ok(T::default());
    }
    let name = || which.iter_names().next().map_or("", |(name, _)| name);
    convert(raw).ok_or_else(|| error!(EINVAL, "{raw} is not a valid {}", name()))
}

impl From<&Completion> for ibv_wc {
    #[inline]
    fn from(completion: &Completion) -> Self {
        let (imm_data, tag) = match completion.tag {
            Tag::None => (0, 0),
            Tag::Immediate(data) => (data.to_be(), WITH_IMMEDIATE),
            Tag::Invalidate(key) => (key, WITH_INVALIDATE),
        };
        Self {
            wr_id: completion.id,
            status: completion.status.raw(),
            opcode: completion.opcode.raw(),
            byte_len: completion.length,
            imm_data,
            qp_num: completion.qp_number,
            src_qp: completion.source_qp,
            wc_flags: tag | if completion.has_route_header { WITH_ROUTE_HEADER } else { 0 },
            slid: completion.source_lid,
            sl: completion.service_level,
            ..Default::default()
        }
    }
}

impl From<&ibv_wc> for Completion {
    /// A failed completion defines only its identifier, status and queue pair.
    #[inline]
    fn from(wc: &ibv_wc) -> Self {
        let status = CompletionStatus::from_raw(wc.status).unwrap_or(CompletionStatus::General);
        let bare = Self { id: wc.wr_id, status, qp_number: wc.qp_num, ..Self::default() };
        if status != CompletionStatus::Success {
            return bare;
        }
        let has = |flag| wc.wc_flags & flag != 0;
        let tag = if has(WITH_IMMEDIATE) {
            Tag::Immediate(u32::from_be(wc.imm_data))
        } else if has(WITH_INVALIDATE) {
            Tag::Invalidate(wc.imm_data)
        } else {
            Tag::None
        };
        Self {
            opcode: CompletionOpcode::from_raw(wc.opcode).unwrap_or_default(),
            length: wc.byte_len,
            tag,
            source_qp: wc.src_qp,
            has_route_header: has(WITH_ROUTE_HEADER),
            source_lid: wc.slid,
            service_level: wc.sl,
            ..bare
        }
    }
}
