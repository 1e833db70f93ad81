//! Addresses of either family.

use std::net::{SocketAddr, ToSocketAddrs};
use std::{fmt, io};

use ferroce_types::cm;

use crate::cm::IbAddress;
use crate::error::require;
use crate::{Error, ErrorKind, Result};

/// One end of a connection: almost always an IP address and a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// An IPv4 or IPv6 address. RDMA's ports are apart from TCP's and UDP's.
    Ip(SocketAddr),
    /// A native InfiniBand address (`AF_IB`).
    Ib(IbAddress),
}

impl Address {
    /// The IP address and port, if it is of that kind.
    pub fn as_ip(self) -> Option<SocketAddr> {
        match self {
            Self::Ip(address) => Some(address),
            Self::Ib(_) => None,
        }
    }

    /// The port, which for InfiniBand is the low 16 bits of the service ID.
    pub fn port(self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib(address) => (address.service_id & address.service_mask) as u16,
        }
    }

    pub(crate) fn with_port(self, port: u16) -> Self {
        match self {
            Self::Ip(mut address) => {
                address.set_port(port);
                Self::Ip(address)
            }
            Self::Ib(address) => {
                let service_id = address.service_id & !0xffff | u64::from(port);
                Self::Ib(IbAddress { service_id, ..address })
            }
        }
    }

    pub(crate) fn from_raw(address: cm::Address) -> Self {
        match address {
            cm::Address::Ip(address) => Self::Ip(address),
            cm::Address::Ib(address) => Self::Ib(address),
        }
    }

    pub(crate) fn raw(self) -> cm::Address {
        match self {
            Self::Ip(address) => cm::Address::Ip(address),
            Self::Ib(address) => cm::Address::Ib(address),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Ip(address)
    }
}

impl From<IbAddress> for Address {
    fn from(address: IbAddress) -> Self {
        Self::Ib(address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(formatter),
            Self::Ib(address) => write!(formatter, "ib:[{}]:{}", address.gid, self.port()),
        }
    }
}

/// An [`Address`], or anything that [`std::net`] takes for one, such as `"server:7471"`.
///
/// If a name has several addresses, each is tried in turn.
pub trait ToAddresses: sealed::Lookup {}

impl<T: sealed::Lookup> ToAddresses for T {}

mod sealed {
    use super::{Address, Result, ToSocketAddrs, found};

    pub trait Lookup {
        /// Gives at least one address.
        fn lookup(self) -> Result<Vec<Address>>;
    }

    impl<T: ToSocketAddrs> Lookup for T {
        fn lookup(self) -> Result<Vec<Address>> {
            found(self.to_socket_addrs())
        }
    }

    impl Lookup for Address {
        fn lookup(self) -> Result<Vec<Address>> {
            Ok(vec![self])
        }
    }
}

/// Takes the outcome of a name's lookup.
pub(crate) fn found(outcome: io::Result<impl Iterator<Item = SocketAddr>>) -> Result<Vec<Address>> {
    let addresses = outcome.map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => Error::invalid(format!("{error}: write it as HOST:PORT")),
        _ => Error::new(ErrorKind::AddressUnavailable, error.to_string()),
    })?;
    let addresses: Vec<_> = addresses.map(Address::Ip).collect();
    require!(!addresses.is_empty(), AddressUnavailable, "the name has no address");
    Ok(addresses)
}

/// The first success of `attempt`, or its last failure. A peer that refuses has the last word.
pub(crate) fn try_each<T>(
    addresses: Vec<Address>,
    mut attempt: impl FnMut(Address) -> Result<T>,
) -> Result<T> {
    let mut rest = addresses.into_iter().peekable();
    while let Some(address) = rest.next() {
        match attempt(address) {
            Err(error) if rest.peek().is_some() && !is_final(&error) => {}
            outcome => return outcome,
        }
    }
    Err(Error::invalid("no address was given"))
}

pub(crate) fn is_final(error: &Error) -> bool {
    error.rejection().is_some_and(crate::Rejection::is_by_application)
}
