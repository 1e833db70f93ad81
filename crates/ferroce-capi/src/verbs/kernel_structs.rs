//! Conversions from and to the kernel's structs, which rdma-core's own librdmacm imports. A program
//! whose RPATH names that library still loads it, though ours answers its calls.

use crate::abi::c_structs;
use crate::abi::{ibv_ah_attr, ibv_gid, ibv_global_route, ibv_qp_attr, ibv_qp_cap};
use crate::call::{self, Required};

c_structs! {
    header "infiniband/sa.h", "rdma/ib_user_sa.h", "rdma/ib_user_verbs.h";

    struct ib_uverbs_global_route {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    struct ib_uverbs_ah_attr {
        grh: ib_uverbs_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    struct ib_uverbs_qp_attr {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: ib_uverbs_ah_attr,
        alt_ah_attr: ib_uverbs_ah_attr,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 5],
    }

    struct ib_user_path_rec {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: u16,
        slid: u16,
        raw_traffic: u32,
        flow_label: u32,
        reversible: u32,
        mtu: u32,
        pkey: u16,
        hop_limit: u8,
        traffic_class: u8,
        numb_path: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    struct ibv_sa_path_rec {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: u16,
        slid: u16,
        raw_traffic: u32,
        flow_label: u32,
        hop_limit: u8,
        traffic_class: u8,
        reversible: u32,
        numb_path: u8,
        pkey: u16,
        sl: u8,
        mtu_selector: u8,
        mtu: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }
}

/// A struct with some fields taken from `from`, and the others given.
macro_rules! copy {
    ($from:ident as $type:ident { $($same:ident)* $(, $other:ident: $value:expr)* $(,)? }) => {
        $type { $($same: $from.$same as _,)* $($other: $value,)* }
    };
}

macro_rules! copy_path {
    ($from:ident as $type:ident) => {
        copy!($from as $type {
            dgid sgid dlid slid raw_traffic flow_label hop_limit traffic_class reversible numb_path
            pkey sl mtu_selector mtu rate_selector rate packet_life_time_selector packet_life_time
            preference
        })
    };
}

fn address(from: &ib_uverbs_ah_attr) -> ibv_ah_attr {
    let route = from.grh;
    let grh = copy!(route as ibv_global_route {
        flow_label sgid_index hop_limit traffic_class, dgid: ibv_gid { raw: route.dgid }
    });
    copy!(from as ibv_ah_attr { dlid sl src_path_bits static_rate is_global port_num, grh: grh })
}

fn convert<F, T>(to: Option<&mut T>, from: Option<&F>, convert: impl FnOnce(&F) -> T) {
    call::void(|| {
        *to.required("dst")? = convert(from.required("src")?);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn ibv_copy_ah_attr_from_kern(
    to: Option<&mut ibv_ah_attr>,
    from: Option<&ib_uverbs_ah_attr>,
) {
    convert(to, from, address);
}

#[unsafe(no_mangle)]
extern "C" fn ibv_copy_qp_attr_from_kern(
    to: Option<&mut ibv_qp_attr>,
    from: Option<&ib_uverbs_qp_attr>,
) {
    // The caller's state and rate limit stay as they are.
    let kept = to.as_deref().copied().unwrap_or_default();
    convert(to, from, |from| {
        copy!(from as ibv_qp_attr {
            cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num qp_access_flags
            pkey_index alt_pkey_index en_sqd_async_notify sq_draining max_rd_atomic
            max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num
            alt_timeout,
            cap: copy!(from as ibv_qp_cap {
                max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data
            }),
            ah_attr: address(&from.ah_attr),
            alt_ah_attr: address(&from.alt_ah_attr),
            qp_state: kept.qp_state,
            rate_limit: kept.rate_limit,
        })
    });
}

#[unsafe(no_mangle)]
extern "C" fn ibv_copy_path_rec_from_kern(
    to: Option<&mut ibv_sa_path_rec>,
    from: Option<&ib_user_path_rec>,
) {
    convert(to, from, |from| copy_path!(from as ibv_sa_path_rec));
}

#[unsafe(no_mangle)]
extern "C" fn ibv_copy_path_rec_to_kern(
    to: Option<&mut ib_user_path_rec>,
    from: Option<&ibv_sa_path_rec>,
) {
    convert(to, from, |from| copy_path!(from as ib_user_path_rec));
}
