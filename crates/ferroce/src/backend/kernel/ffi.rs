//! The layouts of libibverbs's structs. Those that the library allocates end at the last field
//! that is read here.

use std::ffi::{c_char, c_int, c_void};

use ferroce_types::Sge;

pub const SEND_INLINE: u32 = 1 << 3;
pub const WITH_ROUTE_HEADER: u32 = 1;
pub const WITH_IMMEDIATE: u32 = 1 << 1;
pub const WITH_INVALIDATE: u32 = 1 << 3;
pub const SHARED_QUEUE_LIMIT: c_int = 1 << 1;
pub const WINDOW_TYPE_2: u32 = 2;

#[repr(C)]
pub struct Device {
    _operations: [usize; 2],
    _node_type: c_int,
    pub transport_type: c_int,
    pub name: [c_char; 64],
}

type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

/// With the table that the header's inline functions call through.
#[repr(C)]
pub struct Context {
    _device: usize,
    _before_windows: [usize; 7],
    pub allocate_window: Option<unsafe extern "C" fn(*mut Domain, u32) -> *mut Window>,
    _bind_window: usize,
    pub free_window: Option<unsafe extern "C" fn(*mut Window) -> c_int>,
    _create_queue: usize,
    pub poll: unsafe extern "C" fn(*mut CompletionQueue, c_int, *mut Completion) -> c_int,
    pub arm: unsafe extern "C" fn(*mut CompletionQueue, c_int) -> c_int,
    _before_shared: [usize; 7],
    pub post_shared: Option<Post<SharedQueue, ReceiveRequest>>,
    _before_send: [usize; 4],
    pub post_send: Post<QueuePair, SendRequest>,
    pub post_receive: Post<QueuePair, ReceiveRequest>,
    _after_receive: [usize; 5],
    _command_descriptor: c_int,
    pub event_descriptor: c_int,
}

#[repr(C)]
pub struct Domain {
    _context: usize,
}

#[repr(C)]
pub struct AddressHandle {
    _context: usize,
}

#[repr(C)]
pub struct Region {
    _owners_and_range: [usize; 4],
    _handle: u32,
    pub local_key: u32,
    pub remote_key: u32,
}

#[repr(C)]
pub struct Window {
    _owners: [usize; 2],
    pub key: u32,
}

#[repr(C)]
pub struct Channel {
    _context: usize,
    pub descriptor: c_int,
}

#[repr(C)]
pub struct CompletionQueue {
    _owners: [usize; 2],
    pub token: usize,
    _handle: u32,
    pub capacity: c_int,
}

#[repr(C)]
pub struct SharedQueue {
    _context: usize,
    pub token: usize,
}

#[repr(C)]
pub struct QueuePair {
    _context: usize,
    pub token: usize,
    _owners: [usize; 4],
    _handle: u32,
    pub number: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct DeviceAttributes {
    _firmware: [u64; 8],
    _guids: [u64; 2],
    pub region_bytes: u64,
    _page_sizes: u64,
    pub vendor_id: u32,
    _part: [u32; 2],
    pub queue_pairs: u32,
    pub work_requests: u32,
    _flags: u32,
    pub sges: u32,
    _read_sges_and_queues: [u32; 2],
    pub completions: u32,
    _regions_and_domains: [u32; 2],
    pub responder_resources: u32,
    _other_resources: [u32; 2],
    pub initiator_depth: u32,
    _end_to_end_depth: u32,
    pub atomics: u32,
    _other_limits: [u32; 14],
    _pkeys: u16,
    _ack_delay: u8,
    pub ports: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct PortAttributes {
    pub state: u32,
    _largest_mtu: u32,
    pub active_mtu: u32,
    pub gids: u32,
    _flags: u32,
    pub message_bytes: u32,
    _counters: [u32; 2],
    _pkeys: u16,
    pub lid: u16,
    _subnet: [u8; 10],
    pub link_layer: u8,
    _newer_fields: [u8; 17],
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct Gid(pub [u8; 16]);

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct GidEntry {
    pub gid: Gid,
    pub index: u32,
    pub port: u32,
    pub kind: u32,
    _interface: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct AddressVector {
    pub destination: Gid,
    pub flow_label: u32,
    pub source_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub padding: u8,
    pub destination_lid: u16,
    pub service_level: u8,
    pub source_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct QpAttributes {
    pub state: u32,
    pub current_state: u32,
    pub path_mtu: u32,
    pub migration: u32,
    pub qkey: u32,
    pub receive_psn: u32,
    pub send_psn: u32,
    pub destination_qp: u32,
    pub access: u32,
    pub capacity: [u32; 5],
    pub path: AddressVector,
    pub alternate_path: AddressVector,
    pub pkey_index: u16,
    pub alternate_pkey_index: u16,
    pub notify_drained: u8,
    pub draining: u8,
    pub initiator_depth: u8,
    pub responder_resources: u8,
    pub min_rnr_timer: u8,
    pub port: u8,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub alternate_port: u8,
    pub alternate_timeout: u8,
    pub rate_limit: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct QpShape {
    pub token: usize,
    pub send_queue: *mut CompletionQueue,
    pub receive_queue: *mut CompletionQueue,
    pub shared_queue: *mut SharedQueue,
    pub capacity: [u32; 5],
    pub qp_type: u32,
    pub signal_all: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct SharedQueueAttributes {
    pub requests: u32,
    pub sges: u32,
    pub limit: u32,
}

#[repr(C)]
pub struct SharedQueueShape {
    pub token: usize,
    pub attributes: SharedQueueAttributes,
}

#[repr(C)]
#[derive(Default)]
pub struct SendRequest {
    pub id: u64,
    pub next: usize,
    pub list: *const Sge,
    pub entries: c_int,
    pub opcode: u32,
    pub flags: u32,
    pub tag: u32,
    pub remote: Remote,
    pub shared_queue_number: u32,
    pub binding: Binding,
}

#[repr(C)]
pub union Remote {
    pub memory: RemoteMemory,
    pub atomic: RemoteAtomic,
    pub datagram: RemoteDatagram,
}

impl Default for Remote {
    fn default() -> Self {
        Self { atomic: RemoteAtomic { address: 0, operand: 0, swap: 0, key: 0 } }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RemoteMemory {
    pub address: u64,
    pub key: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RemoteAtomic {
    pub address: u64,
    pub operand: u64,
    pub swap: u64,
    pub key: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RemoteDatagram {
    pub handle: *mut AddressHandle,
    pub qp_number: u32,
    pub qkey: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct Binding {
    pub window: *mut Window,
    pub key: u32,
    pub range: BindingRange,
}

#[repr(C)]
#[derive(Default)]
pub struct BindingRange {
    pub region: *mut Region,
    pub address: u64,
    pub length: u64,
    pub access: u32,
}

#[repr(C)]
pub struct ReceiveRequest {
    pub id: u64,
    pub next: usize,
    pub list: *const Sge,
    pub entries: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Completion {
    pub id: u64,
    pub status: u32,
    pub opcode: u32,
    _vendor_error: u32,
    pub length: u32,
    pub tag: u32,
    pub qp_number: u32,
    pub source_qp: u32,
    pub flags: u32,
    _pkey_index: u16,
    pub source_lid: u16,
    _level_and_path: [u8; 2],
}

#[repr(C)]
pub struct AsyncEvent {
    pub subject: AsyncSubject,
    pub kind: u32,
}

#[repr(C)]
pub union AsyncSubject {
    pub object: *mut c_void,
    pub port: c_int,
}

#[cfg(target_pointer_width = "64")]
const _: () = {
    assert!(std::mem::offset_of!(Context, event_descriptor) == 268);
    assert!(size_of::<DeviceAttributes>() == 232);
    assert!(std::mem::offset_of!(PortAttributes, link_layer) == 46);
    assert!(size_of::<AddressVector>() == 32);
    assert!(size_of::<QpAttributes>() == 144);
    assert!(size_of::<QpShape>() == 64);
    assert!(size_of::<SendRequest>() == 128);
    assert!(size_of::<Completion>() == 48);
};
