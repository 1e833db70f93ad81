//! The parts of a work request.

bitflags::bitflags! {
    /// What may be done to memory, or through a queue pair (`ibv_access_flags`).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// Receives and READs may land in it.
        const LOCAL_WRITE = 1;
        /// Peers may write it.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 2;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = 1 << 3;
        /// Windows may be bound to it.
        const WINDOW_BIND = 1 << 4;
        /// It is addressed by offset.
        const ZERO_BASED = 1 << 5;
        /// Its pages need not be mapped yet.
        const ON_DEMAND = 1 << 6;
        /// It consists of huge pages.
        const HUGE_PAGES = 1 << 7;
        /// Peers may FLUSH it, so that their earlier writes are visible to all.
        const FLUSH_GLOBAL = 1 << 8;
        /// Peers may FLUSH it to persistent memory. The software device has none.
        const FLUSH_PERSISTENT = 1 << 9;
    }

    /// How a send request is handled (`ibv_send_flags`).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct SendFlags: u32 {
        /// Wait for earlier READs and atomics first.
        const FENCE = 1;
        /// Give a completion on success too.
        const SIGNALED = 1 << 1;
        /// Wake a receiver that waits for solicited completions only.
        const SOLICITED = 1 << 2;
    }
}

/// A piece of registered local memory. Laid out as `ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// Where it starts, in the region's addresses.
    pub address: u64,
    /// Its size in bytes.
    pub length: u32,
    /// The region's local key.
    pub key: u32,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    /// Where it is, in the region's addresses.
    pub address: u64,
    /// The region's or window's remote key.
    pub key: u32,
}
