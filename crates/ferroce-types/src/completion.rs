//! What a device reports back: completions and asynchronous events.

use crate::numbered;

numbered! {
    /// How a work request ended (`ibv_wc_status`).
    #[derive(Default)]
    #[non_exhaustive]
    pub enum CompletionStatus: u32 {
        /// It was carried out.
        #[default]
        Success = 0,
        /// The message does not fit the local buffers, or the path.
        LocalLength = 1,
        /// The queue pair cannot carry out the request.
        LocalOperation = 2,
        /// A local key, range or right is wrong.
        LocalProtection = 4,
        /// The queue pair was in the error state.
        Flushed = 5,
        /// The window cannot be bound or invalidated as asked.
        WindowBind = 6,
        /// The peer's answer does not fit the request.
        BadResponse = 7,
        /// An incoming WRITE with immediate was refused.
        LocalAccess = 8,
        /// The peer found the request invalid, such as too long for its receive.
        RemoteInvalidRequest = 9,
        /// The remote key, range or right is wrong.
        RemoteAccess = 10,
        /// The peer could not carry out the request.
        RemoteOperation = 11,
        /// The peer did not answer.
        RetryExceeded = 12,
        /// The peer posted no receive in time.
        RnrRetryExceeded = 13,
        /// The peer aborted the operation.
        RemoteAbort = 16,
        /// The device failed.
        Fatal = 19,
        /// A response timed out.
        ResponseTimeout = 20,
        /// Any other failure.
        General = 21,
    }
}

numbered! {
    /// What a completed work request did (`ibv_wc_opcode`).
    #[derive(Default)]
    #[non_exhaustive]
    pub enum CompletionOpcode: u32 {
        /// A SEND.
        #[default]
        Send = 0,
        /// An RDMA WRITE.
        Write = 1,
        /// An RDMA READ.
        Read = 2,
        /// An atomic compare and swap.
        CompareSwap = 3,
        /// An atomic fetch and add.
        FetchAdd = 4,
        /// The binding of a memory window.
        BindWindow = 5,
        /// The invalidation of a local key.
        LocalInvalidate = 6,
        /// A FLUSH.
        Flush = 8,
        /// An atomic WRITE.
        AtomicWrite = 9,
        /// A receive that a SEND filled.
        Receive = 128,
        /// A receive that a WRITE with immediate consumed.
        ReceiveWrite = 129,
    }
}

/// The 32 bits that a message may carry beside its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tag {
    /// Nothing.
    #[default]
    None,
    /// Immediate data, in host order.
    Immediate(u32),
    /// A key that the receiver invalidates.
    Invalidate(u32),
}

/// The end of a work request (`ibv_wc`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    /// The caller's identifier of the request.
    pub id: u64,
    /// How it ended.
    pub status: CompletionStatus,
    /// What it did.
    pub opcode: CompletionOpcode,
    /// The bytes moved; for a datagram received, with its 40-byte route header.
    pub length: u32,
    /// What came with a received message.
    pub tag: Tag,
    /// The local queue pair.
    pub qp_number: u32,
    /// The queue pair that sent a received message.
    pub source_qp: u32,
    /// Whether the first 40 bytes of a received datagram hold a route header.
    pub has_route_header: bool,
    /// The LID that sent a received datagram.
    pub source_lid: u16,
    /// A received datagram's service level. On RoCE, as on adapters, 1 for IPv6 and 2 for IPv4.
    pub service_level: u8,
    /// Nanoseconds on the monotonic clock, if the queue was made with timestamps.
    pub timestamp: u64,
}

numbered! {
    /// Something that happened outside any work request (`ibv_event_type`).
    #[non_exhaustive]
    pub enum AsyncEventKind: u32 {
        /// A completion queue overran.
        CqError = 0,
        /// A queue pair failed.
        QpFatal = 1,
        /// A queue pair received an invalid request.
        QpRequestError = 2,
        /// A peer broke a queue pair's access rules.
        QpAccessError = 3,
        /// A queue pair in RTR received its first packet.
        CommunicationEstablished = 4,
        /// A send queue has drained.
        SendQueueDrained = 5,
        /// A queue pair moved to its alternate path.
        PathMigrated = 6,
        /// A queue pair could not move to its alternate path.
        PathMigrationError = 7,
        /// The device is gone.
        DeviceFatal = 8,
        /// The port came up.
        PortActive = 9,
        /// The port went down.
        PortError = 10,
        /// The port's LID changed.
        LidChange = 11,
        /// The port's partition keys changed.
        PkeyChange = 12,
        /// The subnet manager changed.
        SubnetManagerChange = 13,
        /// A shared receive queue failed.
        SrqError = 14,
        /// A shared receive queue fell below its limit.
        SrqLimitReached = 15,
        /// A queue pair in error will take no more from its shared receive queue.
        LastWqeReached = 16,
        /// The subnet manager asks clients to register again.
        ClientReregister = 17,
        /// The port's GID table changed.
        GidChange = 18,
    }
}
