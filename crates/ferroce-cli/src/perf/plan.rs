//! What the two ends agree on.

use clap::ValueEnum;
use ferroce::{Backend, Options};

pub const GREETING: &[u8] = b"ferroce perf 1";
pub const MOST_BYTES: u32 = 64 << 20;
/// The most memory that a stream's buffers take in each direction.
const STREAM_BYTES: u32 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Test {
    /// Half of a SEND's round trip
    Latency = 0,
    /// A stream of SENDs
    Rate = 1,
    /// RDMA WRITEs, one at a time
    Write = 2,
    /// RDMA READs, one at a time
    Read = 3,
    /// Connections with queue pairs, made and ended one at a time
    Connect = 4,
}

impl Test {
    pub fn name(self) -> String {
        self.to_possible_value().map_or_else(String::new, |value| value.get_name().into())
    }
}

#[derive(Clone, Copy)]
pub struct Plan {
    pub test: Test,
    pub size: u32,
}

impl Plan {
    pub fn new(test: Test, size: Option<u32>) -> Self {
        let size = match test {
            Test::Latency | Test::Rate => size.unwrap_or(8),
            Test::Write | Test::Read => size.unwrap_or(1 << 20),
            Test::Connect => 0,
        };
        Self { test, size }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [self.test as u8].into_iter().chain(self.size.to_be_bytes()).collect()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (code, size) = bytes.split_first()?;
        let test = *Test::value_variants().iter().find(|test| **test as u8 == *code)?;
        let size = u32::from_be_bytes(size.try_into().ok()?);
        (size <= MOST_BYTES).then_some(Self { test, size })
    }

    /// The settings of the test's own connections.
    pub fn options(self, backend: &Backend) -> Options {
        let (message, depth) = match self.test {
            Test::Latency => (self.size, 2),
            Test::Rate => (self.size, (STREAM_BYTES / self.size.max(1)).clamp(2, 512)),
            Test::Write | Test::Read | Test::Connect => (0, 1),
        };
        let options = Options::new().backend(backend.clone()).queue_depth(depth);
        options.max_message(message.max(64) as usize)
    }
}
