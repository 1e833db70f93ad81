//! Work requests and completions.

use std::ffi::{c_int, c_void};

use ferroce_types::Sge;

use super::{ibv_ah, ibv_mr, ibv_mw};
use crate::c_structs;

/// The bits of `wc_flags`.
pub const WITH_ROUTE_HEADER: u32 = 1;
pub const WITH_IMMEDIATE: u32 = 1 << 1;
pub const WITH_INVALIDATE: u32 = 1 << 3;

/// Where a send request goes. The opcode and the queue pair's type say which member is set.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Target {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
    pub ud: DatagramTarget,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct AtomicTarget {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct DatagramTarget {
    pub ah: *mut ibv_ah,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

c_structs! {
    header "infiniband/verbs.h";

    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut Sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: Target,
        remote_srqn = "qp_type.xrc.remote_srqn": u32,
        mw = "bind_mw.mw": *mut ibv_mw,
        mw_rkey = "bind_mw.rkey": u32,
        bind_info = "bind_mw.bind_info": ibv_mw_bind_info,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut Sge,
        num_sge: c_int,
    }

    struct ibv_data_buf {
        addr: *const c_void,
        length: usize,
    }

    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: u32,
    }

    struct ibv_mw_bind {
        wr_id: u64,
        send_flags: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}
