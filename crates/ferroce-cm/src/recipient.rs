//! Which of a host's processes a MAD is for.

use std::net::IpAddr;

use ferroce_types::Result;
use ferroce_types::cm::PortSpace;

/// Whom a MAD is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    /// Whoever listens there. If nobody does, any manager will refuse it.
    Service {
        /// The port space.
        space: PortSpace,
        /// The port.
        port: u16,
        /// The destination in the request's private data.
        destination: IpAddr,
        /// The sender's communication or request ID.
        sender: u32,
    },
    /// The process that has this communication or request ID: its block is the top 12 bits. If
    /// none does, any manager will give the answer that is due.
    Communication(u32),
    /// Whoever was given the request with this sender's ID, which is now withdrawn. The other
    /// managers ignore it.
    HolderOfRequest {
        /// The sender's communication ID.
        sender: u32,
    },
    /// Nobody: it asks for a service that cannot exist here. Any manager will refuse it.
    Anyone,
}

/// Tells whom a MAD that has arrived is for. Fails if it is malformed.
pub fn recipient(_mad: &[u8]) -> Result<Recipient> {
    ferroce_types::bail!(ENOSYS, "MADs are not read yet")
}
