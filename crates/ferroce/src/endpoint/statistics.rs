//! What a connection has done.

use ferroce_transport::SendOperation;

use super::Pipe;

/// Counts since a connection was made. A request counts once it has been accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Messages that this end has sent.
    pub messages_sent: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// Messages that the program has received.
    pub messages_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
    /// READs of the peer's memory.
    pub reads: u64,
    /// Their bytes.
    pub bytes_read: u64,
    /// WRITEs to the peer's memory.
    pub writes: u64,
    /// Their bytes.
    pub bytes_written: u64,
    /// Atomics on the peer's memory.
    pub atomics: u64,
    /// Whether the peer is a ferroce connection too, and so a clean end proves that none was lost.
    pub peer_is_ferroce: bool,
    /// Whether either end may register so little memory that messages are copied in pieces.
    pub is_lean: bool,
}

impl Statistics {
    #[inline]
    pub(super) fn count_message(&mut self, length: usize) {
        self.messages_sent += 1;
        self.bytes_sent += length as u64;
    }

    #[inline]
    pub(super) fn count(&mut self, operation: SendOperation, length: u64) {
        let (count, bytes) = match operation {
            SendOperation::Send(_) => (&mut self.messages_sent, &mut self.bytes_sent),
            SendOperation::Read(_) => (&mut self.reads, &mut self.bytes_read),
            SendOperation::Write(..) => (&mut self.writes, &mut self.bytes_written),
            SendOperation::FetchAdd(..) | SendOperation::CompareSwap { .. } => {
                (&mut self.atomics, &mut 0)
            }
            _ => return,
        };
        *count += 1;
        *bytes += length;
    }
}

impl Pipe {
    pub fn statistics(&self) -> Statistics {
        if self.birth.is_inherited() {
            return Statistics::default();
        }
        let (sent, peer_is_ferroce) = (self.sending.lock().statistics, self.peer.is_some());
        self.receiving.lock().count(Statistics { peer_is_ferroce, is_lean: self.is_pumped, ..sent })
    }
}
