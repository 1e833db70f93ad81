//! What a device says about itself.

use std::ffi::c_char;

use ferroce_engine::Device;
use ferroce_subnet::{Rate, Subnet};
use ferroce_types::{LinkLayer, Mtu, PortState, limits};

use crate::abi::{ibv_device_attr, ibv_device_attr_ex, ibv_odp_caps, ibv_port_attr};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const WIDTH_4X: u8 = 2;
/// Bytes of device memory on one context.
pub const DEVICE_MEMORY: usize = 1 << 20;

const AUTO_PATH_MIG: u32 = 1 << 4;
const PORT_ACTIVE_EVENT: u32 = 1 << 10;
const SYS_IMAGE_GUID: u32 = 1 << 11;
const RC_RNR_NAK_GEN: u32 = 1 << 12;
const SRQ_RESIZE: u32 = 1 << 13;
const MEM_WINDOW: u32 = 1 << 17;
const XRC: u32 = 1 << 20;
const MEM_MGT_EXTENSIONS: u32 = 1 << 21;
const MEM_WINDOW_TYPE_2B: u32 = 1 << 24;
const FLUSH_GLOBAL: u64 = 1 << 38;
const ATOMIC_WRITE: u64 = 1 << 40;
const CAPABILITIES: u32 = PORT_ACTIVE_EVENT
    | SYS_IMAGE_GUID
    | RC_RNR_NAK_GEN
    | SRQ_RESIZE
    | MEM_WINDOW
    | XRC
    | MEM_MGT_EXTENSIONS
    | MEM_WINDOW_TYPE_2B;

fn capabilities(device: &Device) -> u32 {
    CAPABILITIES | if device.subnet().is_some() { AUTO_PATH_MIG } else { 0 }
}

/// The rate that its port reports. It limits nothing.
pub fn rate(device: &Device) -> Rate {
    device.subnet().map_or(Rate::DEFAULT, Subnet::rate)
}

/// The device's name under `/dev/infiniband`.
pub fn node_name(device: &Device) -> String {
    format!("uverbs{}", device.index())
}

/// As much of `text` as fits, with a NUL after it.
pub fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    array[..N - 1].iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from as c_char);
    array
}

fn device(device: &Device) -> ibv_device_attr {
    const ATOMIC_AMONG_PROCESSORS_TOO: u32 = 2;
    let adapter = device.adapter();
    ibv_device_attr {
        fw_ver: c_text(VERSION),
        node_guid: device.guid().to_be(),
        sys_image_guid: device.guid().to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: limits::VENDOR_ID,
        max_qp: limits::QUEUE_PAIRS,
        max_qp_wr: adapter.work_requests,
        device_cap_flags: capabilities(device),
        max_sge: adapter.sges,
        max_sge_rd: adapter.sges,
        max_cq: limits::COMPLETION_QUEUES,
        max_cqe: adapter.completions,
        max_mr: limits::MEMORY_KEYS,
        max_pd: limits::PROTECTION_DOMAINS,
        max_qp_rd_atom: adapter.read_depth.into(),
        max_res_rd_atom: u32::from(adapter.read_depth) * limits::QUEUE_PAIRS,
        max_qp_init_rd_atom: adapter.read_depth.into(),
        atomic_cap: ATOMIC_AMONG_PROCESSORS_TOO,
        max_mw: limits::MEMORY_KEYS,
        max_mcast_grp: limits::MULTICAST_GROUPS,
        max_mcast_qp_attach: limits::MULTICAST_ATTACHMENTS,
        max_total_mcast_qp_attach: limits::MULTICAST_GROUPS * limits::MULTICAST_ATTACHMENTS,
        max_ah: limits::ADDRESS_HANDLES,
        max_srq: limits::SHARED_RECEIVE_QUEUES,
        max_srq_wr: limits::WORK_REQUESTS,
        max_srq_sge: adapter.sges,
        max_pkeys: device.port().pkeys.len() as u16,
        local_ca_ack_delay: limits::ACK_DELAY,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

pub fn extended_device(device: &Device) -> ibv_device_attr_ex {
    const EXPLICIT_AND_IMPLICIT: u64 = 0b11;
    // What works on on-demand regions.
    const SEND: u32 = 1;
    const RECEIVE: u32 = 1 << 1 | 1 << 5;
    const WRITE: u32 = 1 << 2;
    const READ_AND_ATOMICS: u32 = 1 << 3 | 1 << 4;
    const PLACEMENTS: u32 = 1 << 6 | 1 << 7;
    const ALL: u32 = SEND | RECEIVE | WRITE | READ_AND_ATOMICS;
    ibv_device_attr_ex {
        orig_attr: self::device(device),
        odp_caps: ibv_odp_caps {
            general_caps: EXPLICIT_AND_IMPLICIT,
            rc: ALL | PLACEMENTS,
            uc: SEND | RECEIVE | WRITE,
            ud: SEND | RECEIVE,
        },
        xrc_odp_caps: ALL,
        completion_timestamp_mask: u64::MAX,
        // In kHz: timestamps count nanoseconds.
        hca_core_clock: 1_000_000,
        device_cap_flags_ex: u64::from(capabilities(device)) | FLUSH_GLOBAL | ATOMIC_WRITE,
        max_dm_size: DEVICE_MEMORY as u64,
        phys_port_cnt_ex: 1,
        ..Default::default()
    }
}

pub fn port(device: &Device) -> ibv_port_attr {
    const CM_SUPPORTED: u32 = 1 << 16;
    const IP_BASED_GIDS: u32 = 1 << 26;
    const GRH_REQUIRED: u8 = 1;
    const DISABLED: u8 = 3;
    const LINK_UP: u8 = 5;
    let port = device.port();
    let ethernet = port.link_layer == LinkLayer::Ethernet;
    ibv_port_attr {
        state: port.state.raw(),
        max_mtu: Mtu::Bytes4096.raw().into(),
        active_mtu: port.active_mtu.raw().into(),
        gid_tbl_len: limits::GID_TABLE as u32,
        port_cap_flags: CM_SUPPORTED | if ethernet { IP_BASED_GIDS } else { 0 },
        max_msg_sz: limits::MESSAGE_BYTES,
        pkey_tbl_len: port.pkeys.len() as u16,
        lid: port.lid,
        // Each process is its own subnet manager.
        sm_lid: if ethernet { 0 } else { port.lid },
        max_vl_num: 1,
        active_width: WIDTH_4X,
        active_speed: rate(device).speed,
        phys_state: if port.state == PortState::Down { DISABLED } else { LINK_UP },
        link_layer: port.link_layer.raw(),
        flags: if ethernet { GRH_REQUIRED } else { 0 },
        ..Default::default()
    }
}
