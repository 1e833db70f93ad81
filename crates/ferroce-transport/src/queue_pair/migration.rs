//! Automatic path migration, as far as it concerns attributes and retries. Links are the driver's.

use ferroce_types::{AsyncEventKind, MigrationState, QpState};

use super::QueuePair;
use crate::{Environment, Memory};

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// Says that the alternate path is ready. A queue pair in REARM is then armed, without waiting
    /// for its peer to be.
    pub fn arm(&mut self) {
        if self.attributes.migration == MigrationState::Rearm {
            self.attributes.migration = MigrationState::Armed;
        }
        self.has_alternate = true;
    }

    /// Moves to the alternate path if it is armed, and returns whether it was. Whatever has not
    /// been acknowledged is sent again, with all its retries.
    #[cold]
    pub fn migrate(&mut self, environment: &mut impl Environment<Memory = M, Address = A>) -> bool {
        let attributes = &mut self.attributes;
        let armed = attributes.migration == MigrationState::Armed && self.has_alternate;
        if !armed || attributes.state == QpState::Error {
            return false;
        }
        tracing::warn!("QP {:#x} moves to its alternate path", self.setup.number);
        attributes.migration = MigrationState::Migrated;
        attributes.path = attributes.alternate_path;
        attributes.pkey_index = attributes.alternate_pkey_index;
        attributes.port = attributes.alternate_port;
        attributes.timeout = attributes.alternate_timeout;
        (self.has_alternate, self.has_migrated) = (false, true);
        if self.is_reliable() {
            self.requester.recovery.handle_progress();
            self.requester.rewind();
        }
        environment.raise(AsyncEventKind::PathMigrated);
        true
    }

    /// Whether it has moved since the last call. The driver must then change its link.
    pub fn take_migration(&mut self) -> bool {
        std::mem::take(&mut self.has_migrated)
    }
}
