//! Names, looked up without blocking.

use crate::address::is_final;
use crate::{Address, Error, Result};

/// An [`Address`], or anything that [`tokio::net`] takes for one, such as `"server:7471"`.
///
/// If a name has several addresses, each is tried in turn.
pub trait ToAddresses: sealed::Lookup {}

impl<T: sealed::Lookup> ToAddresses for T {}

mod sealed {
    use crate::address::found;
    use crate::{Address, Result};

    pub trait Lookup: Send {
        /// Gives at least one address.
        fn lookup(self) -> impl Future<Output = Result<Vec<Address>>> + Send;
    }

    impl<T: tokio::net::ToSocketAddrs + Send> Lookup for T {
        async fn lookup(self) -> Result<Vec<Address>> {
            found(tokio::net::lookup_host(self).await)
        }
    }

    impl Lookup for Address {
        async fn lookup(self) -> Result<Vec<Address>> {
            Ok(vec![self])
        }
    }
}

/// The first success of `attempt`, or its last failure. A peer that refuses has the last word.
pub(super) async fn try_each<T, F: Future<Output = Result<T>>>(
    addresses: Vec<Address>,
    mut attempt: impl FnMut(Address) -> F,
) -> Result<T> {
    let mut rest = addresses.into_iter().peekable();
    while let Some(address) = rest.next() {
        match attempt(address).await {
            Err(error) if rest.peek().is_some() && !is_final(&error) => {}
            outcome => return outcome,
        }
    }
    Err(Error::invalid("no address was given"))
}
