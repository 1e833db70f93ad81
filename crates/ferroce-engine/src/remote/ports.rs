//! The UDP ports that processes have to themselves, beside RoCEv2's one for the whole host.
//!
//! A port follows from a block of queue pair numbers or from a listener's port, so nobody has to be
//! asked for it. All lie above Linux's ephemeral range.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

/// Every port that a process may take.
pub const OWN_PORTS: RangeInclusive<u16> = 61000..=65535;
/// How many of them, from the first on, are for listeners.
pub const SERVICE_PORTS: u16 = port_of_block(0) - *OWN_PORTS.start();
/// The block that no process has. Its port is always closed.
pub(crate) const NOBODY: u16 = 0xfff;

/// The port of the process that has `block`.
pub const fn port_of_block(block: u16) -> u16 {
    0xf000 | block
}

/// The port of a process that listens on the connection manager's `port`. Several may want it.
pub const fn port_of_service(port: u16) -> u16 {
    *OWN_PORTS.start() + port % SERVICE_PORTS
}

/// How a process can be reached from other hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// It has a share of the standard port. Only one user of a host can.
    pub has_standard_port: bool,
    /// It was the first there, so nothing that another process does can divert its packets.
    pub is_first: bool,
    /// Its kernel answers a [knock](crate::Platform::knock) for it.
    pub has_witness: bool,
}

/// Where the packets for one peer go. The engine changes it, and links look at each send.
#[derive(Debug)]
pub struct Gate {
    own_port: u16,
    chosen: AtomicU16,
}

impl Gate {
    /// Starts at the standard port.
    pub fn new(own_port: u16) -> Self {
        Self { own_port, chosen: 0.into() }
    }

    /// Tells peers on one host apart.
    pub fn own_port(&self) -> u16 {
        self.own_port
    }

    /// Chooses between the peer's own port and the standard one.
    pub fn set_own(&self, is_own: bool) {
        self.chosen.store(if is_own { self.own_port } else { 0 }, Relaxed);
    }

    /// The port to send to. `None` is the standard one.
    #[inline]
    pub fn port(&self) -> Option<u16> {
        Some(self.chosen.load(Relaxed)).filter(|&port| port != 0)
    }
}
