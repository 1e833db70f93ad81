//! The sizes that a socket is made with.

use crate::protocol::{Hello, Mapping};

/// What the program asked for. A socket takes the nearest values that work.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Bytes that may be on their way to the peer.
    pub send_bytes: u32,
    /// Bytes that may wait to be read.
    pub receive_bytes: u32,
    /// Messages that may be on their way to the peer.
    pub send_requests: u32,
    /// Messages that may arrive between two calls.
    pub receive_requests: u32,
    /// The largest message that is sent without being staged.
    pub inline_bytes: u32,
    /// Buffers of the peer that can be written directly.
    pub mappings: u32,
}

impl Settings {
    /// librdmacm's defaults.
    pub const DEFAULT: Self = Self {
        send_bytes: 128 << 10,
        receive_bytes: 128 << 10,
        send_requests: 384,
        receive_requests: 384,
        inline_bytes: 64,
        mappings: 0,
    };

    /// The nearest values that the protocol allows.
    pub fn rounded(self) -> Self {
        let bytes = |wanted: u32| wanted.clamp(4 << 10, 1 << 29).next_multiple_of(2);
        let requests = |wanted: u32| wanted.clamp(16, 0xfffe);
        Self {
            send_bytes: bytes(self.send_bytes),
            receive_bytes: bytes(self.receive_bytes),
            send_requests: requests(self.send_requests),
            receive_requests: requests(self.receive_requests),
            // Table entries always go inline.
            inline_bytes: self.inline_bytes.max(Mapping::BYTES as u32),
            mappings: Hello::round_mappings(self.mappings).into(),
        }
    }
}
