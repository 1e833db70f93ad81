//! A stream socket that neither listens nor connects yet.

use std::net::SocketAddr;
use std::sync::Arc;

use ferroce::cm::{Id, PortSpace};
use ferroce::{Address, Backend};

use super::service::Line;
use super::{Result, failure};

/// Bind it and set its options through its id, then make a listener or a connection of it.
pub struct Port {
    pub(super) id: Id,
    pub(super) line: Arc<Line>,
}

impl Port {
    /// One with no address.
    pub fn new(backend: &Backend) -> Result<Self> {
        let line = Arc::new(Line::new(backend)?);
        Ok(Self { id: line.channel.create_id(PortSpace::Tcp)?, line })
    }

    /// Its id.
    pub fn id(&self) -> &Id {
        &self.id
    }
}

pub(super) fn ip_address(address: ferroce::Result<Address>) -> Result<SocketAddr> {
    address?.as_ip().ok_or_else(|| failure!(EAFNOSUPPORT, "sockets have only IP addresses"))
}
