//! Datagram endpoints.

use std::net::IpAddr;

use super::ToAddresses;
use super::address::try_each;
use super::driver::{Lingering, run};
use crate::cm::Membership;
use crate::endpoint::{Side, Station};
use crate::macros::debug_by;
use crate::{Address, Backend, Datagram, Options, Peer, Result};

/// The asynchronous form of [`crate::DatagramEndpoint`]. Any number of tasks may use it at once.
pub struct DatagramEndpoint(Lingering<Station>);

impl DatagramEndpoint {
    /// Makes an endpoint at one of the host's addresses. Port 0 picks a free port.
    pub async fn bind(address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(address, &Options::new()).await
    }

    /// Makes an endpoint, with other settings than the defaults.
    pub async fn bind_with(address: impl ToAddresses, options: &Options) -> Result<Self> {
        Lingering::new(Station::bind_any(address.lookup().await?, options)?).map(Self)
    }

    /// Asks the endpoint at `address` how to reach it. That takes a round trip, so keep the answer.
    pub async fn resolve(&self, address: impl ToAddresses) -> Result<Peer> {
        let attempt = |address| async move {
            run(self.0.owner.look_up(address)).await.map_err(|it| it.trying("look up", address))
        };
        try_each(address.lookup().await?, attempt).await
    }

    /// Joins a multicast group, and gives the peer that stands for it.
    ///
    /// A full member receives all that is sent to the group, its own datagrams included.
    pub async fn join(&self, group: impl Into<IpAddr>, membership: Membership) -> Result<Peer> {
        let group = group.into();
        let joined = run(self.0.owner.join(group, membership)).await;
        joined.map_err(|error| error.during(format_args!("cannot join {group}")))
    }

    /// Leaves a multicast group. Dropping the endpoint leaves them all.
    pub fn leave(&self, group: impl Into<IpAddr>) -> Result<()> {
        self.0.owner.leave(group.into())
    }

    /// Copies a datagram and starts it on its way. `peer` must have come from this endpoint.
    pub async fn send_to(&self, datagram: &[u8], peer: &Peer) -> Result<()> {
        let pipe = &self.0.owner.pipe;
        self.0.wait(Side::Send, || pipe.try_send(&[datagram], Some(&peer.destination))).await
    }

    /// Waits for the next datagram.
    pub async fn receive(&self) -> Result<Datagram<'_>> {
        self.0.wait(Side::Receive, || self.0.owner.try_receive()).await
    }

    /// The address that others [`resolve`](Self::resolve), with the port that it got.
    pub fn local_address(&self) -> Address {
        self.0.owner.address
    }

    /// The size of the largest datagram: the port's MTU.
    pub fn max_message(&self) -> usize {
        self.0.owner.pipe.max_message
    }

    /// Its back end.
    pub fn backend(&self) -> &Backend {
        self.0.owner.pipe.domain().context().device().backend()
    }
}

debug_by!(DatagramEndpoint: local_address, backend);
