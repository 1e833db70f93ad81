//! The software device's limits, as `ibv_query_device` reports them.

/// The IEEE OUI in `vendor_id`: locally administered, so that it is no real vendor's.
pub const VENDOR_ID: u32 = 0x02_fe_0c;
/// The number of a device's only port.
pub const PORT: u8 = 1;
/// Entries in a GID table: all that the 8 bits of `sgid_index` can name.
pub const GID_TABLE: usize = 256;
/// Queue pairs in one process.
pub const QUEUE_PAIRS: u32 = 1 << 18;
/// Work requests in one send, receive or shared receive queue.
pub const WORK_REQUESTS: u32 = 1 << 15;
/// Scatter or gather entries in one work request.
pub const SGES: u32 = 32;
/// Bytes of inline data in one work request.
pub const INLINE_BYTES: u32 = 1024;
/// Bytes in one message.
pub const MESSAGE_BYTES: u32 = 1 << 31;
/// Completion queues on one context.
pub const COMPLETION_QUEUES: u32 = 1 << 19;
/// Entries in one completion queue.
pub const COMPLETIONS: u32 = (1 << 22) - 1;
/// Memory regions and windows, together, in one process.
pub const MEMORY_KEYS: u32 = 1 << 20;
/// Protection domains on one context.
pub const PROTECTION_DOMAINS: u32 = 1 << 18;
/// Shared receive queues on one context.
pub const SHARED_RECEIVE_QUEUES: u32 = 1 << 16;
/// Address handles on one context.
pub const ADDRESS_HANDLES: u32 = 1 << 20;
/// Multicast groups in one process.
pub const MULTICAST_GROUPS: u32 = 256;
/// Queue pairs of one process on one multicast group.
pub const MULTICAST_ATTACHMENTS: u32 = 1024;
/// READs and atomics in flight on one queue pair, in each direction.
pub const READ_DEPTH: u8 = 128;
/// The exponent of the longest time that the device takes to acknowledge.
pub const ACK_DELAY: u8 = 15;
