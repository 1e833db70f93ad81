//! The choice of the software devices' link layer.

use std::path::Path;

use ferroce_subnet::Subnet;

use super::{Backend, software};
use crate::{Error, Result};

/// The kind of fabric that the software devices are on: RoCE, or an InfiniBand subnet.
///
/// ```no_run
/// use ferroce::{Backend, Link};
///
/// let backend = Backend::software_on(&Link::infiniband())?;
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link(Option<Subnet>);

impl Link {
    /// Ethernet ports, whose GIDs are IP addresses. This is the default.
    pub fn roce() -> Self {
        Self(None)
    }

    /// InfiniBand ports in one partition, with LIDs and GIDs made from their IPv4 addresses.
    pub fn infiniband() -> Self {
        Self(Some(Subnet::default()))
    }

    /// InfiniBand ports as a subnet file describes them. An error names the line at fault.
    pub fn infiniband_from_file(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(Some(ferroce_host::read_subnet(path.as_ref())?)))
    }

    /// InfiniBand ports as the text of a subnet file describes them.
    pub fn infiniband_from_text(text: &str) -> Result<Self> {
        let subnet = Subnet::parse(text.as_bytes());
        Ok(Self(Some(subnet.map_err(|mistake| ferroce_types::error!(EINVAL, "{mistake}"))?)))
    }

    /// What `FERROCE_LINK` and `FERROCE_SUBNET` say. [`Backend::software`] starts on this.
    pub fn from_env() -> Result<Self> {
        Ok(Self(ferroce_host::subnet_from_env()?))
    }
}

impl Backend {
    /// The software back end of the calling thread's network namespace, on `link`.
    ///
    /// A process has one such back end in each namespace, and its first use settles its link. After
    /// that, asking for another fails, and calls that name none get this one.
    pub fn software_on(link: &Link) -> Result<Self> {
        crate::log::start();
        let engine = ferroce_host::engine_on(link.0.as_ref())
            .map_err(|error| Error::from(error).during("cannot start the software back end"))?;
        Ok(Self::using(software::Backend(engine)))
    }
}
