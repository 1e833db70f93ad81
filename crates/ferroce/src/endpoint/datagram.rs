//! Datagram endpoints, blocking.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::station::Station;
use super::waiting::Side;
use super::{Message, Options, Procedure};
use crate::address::try_each;
use crate::cm::Membership;
use crate::macros::debug_by;
use crate::sync::Timeout;
use crate::verbs::{Destination, Gid, ROUTE_HEADER};
use crate::{Address, Backend, Result, ToAddresses};

/// Sends and receives datagrams, of one packet each, to and from any number of peers and groups.
///
/// Datagrams may be lost: one that finds no free buffer is. Any number of threads may use the
/// endpoint at once. It has a thread of its own, which sleeps except to answer lookups.
///
/// ```no_run
/// use ferroce::DatagramEndpoint;
///
/// let (alice, bob) = (DatagramEndpoint::bind("127.0.0.1:0")?, DatagramEndpoint::bind("127.0.0.1:0")?);
/// alice.send_to(b"ping", &alice.resolve(bob.local_address())?)?;
/// let ping = bob.receive()?;
/// bob.send_to(b"pong", &ping.sender()?)?;
/// assert_eq!(&alice.receive()?[..], b"pong");
/// # Ok::<(), ferroce::Error>(())
/// ```
pub struct DatagramEndpoint {
    station: Station,
    receive_timeout: Timeout,
}

impl DatagramEndpoint {
    /// Makes an endpoint at one of the host's addresses. Port 0 picks a free port.
    pub fn bind(address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(address, &Options::new())
    }

    /// Makes an endpoint, with other settings than the defaults.
    pub fn bind_with(address: impl ToAddresses, options: &Options) -> Result<Self> {
        let station = Station::bind_any(address.lookup()?, options)?;
        Ok(Self { station, receive_timeout: Timeout::none() })
    }

    /// Asks the endpoint at `address` how to reach it. That takes a round trip, so keep the answer.
    pub fn resolve(&self, address: impl ToAddresses) -> Result<Peer> {
        try_each(address.lookup()?, |address| {
            let found = self.station.look_up(address).and_then(Procedure::run);
            found.map_err(|error| error.trying("look up", address))
        })
    }

    /// Joins a multicast group, and gives the peer that stands for it.
    ///
    /// A full member receives all that is sent to the group, its own datagrams included.
    pub fn join(&self, group: impl Into<IpAddr>, membership: Membership) -> Result<Peer> {
        let group = group.into();
        let joined = self.station.join(group, membership).and_then(Procedure::run);
        joined.map_err(|error| error.during(format_args!("cannot join {group}")))
    }

    /// Leaves a multicast group. Dropping the endpoint leaves them all.
    pub fn leave(&self, group: impl Into<IpAddr>) -> Result<()> {
        self.station.leave(group.into())
    }

    /// Copies a datagram and starts it on its way. `peer` must have come from this endpoint.
    #[inline]
    pub fn send_to(&self, datagram: &[u8], peer: &Peer) -> Result<()> {
        let pipe = &self.station.pipe;
        pipe.wait(Side::Send, None, || pipe.try_send(&[datagram], Some(&peer.destination)))
    }

    /// Waits for the next datagram.
    #[inline]
    pub fn receive(&self) -> Result<Datagram<'_>> {
        let timeout = self.receive_timeout.get();
        self.station.pipe.wait(Side::Receive, timeout, || self.station.try_receive())
    }

    /// Limits how long [`receive`](Self::receive) waits. With zero it does not wait at all.
    pub fn set_receive_timeout(&self, timeout: Option<Duration>) {
        self.receive_timeout.set(timeout);
    }

    /// The address that others [`resolve`](Self::resolve), with the port that it got.
    pub fn local_address(&self) -> Address {
        self.station.address
    }

    /// The size of the largest datagram: the port's MTU.
    pub fn max_message(&self) -> usize {
        self.station.pipe.max_message
    }

    /// Its back end.
    pub fn backend(&self) -> &Backend {
        self.station.pipe.domain().context().device().backend()
    }
}

debug_by!(DatagramEndpoint: local_address, backend);

/// The bytes of a received datagram. Like a [`Message`], it holds one of the endpoint's buffers.
pub struct Datagram<'a> {
    pub(super) station: &'a Station,
    /// With the route header.
    pub(super) message: Message<'a>,
}

impl Datagram<'_> {
    /// The endpoint that sent it.
    pub fn sender(&self) -> Result<Peer> {
        self.station.sender(&self.message)
    }
}

impl Deref for Datagram<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.message.get(ROUTE_HEADER..).unwrap_or_default()
    }
}

impl AsRef<[u8]> for Datagram<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

debug_by!(Datagram<'_>: len);

/// Another endpoint, or a multicast group. Peers are equal if datagrams to them go to one place.
#[derive(Clone)]
pub struct Peer {
    pub(crate) destination: Destination,
    pub(super) private_data: Option<Arc<[u8]>>,
}

impl Peer {
    /// The GID of its port or group. On RoCE, [`Gid::to_ip`] gives its IP address.
    pub fn gid(&self) -> Option<Gid> {
        self.destination.handle.address().global.map(|route| route.destination)
    }

    /// The number of its queue pair, which tells the endpoints of one host apart.
    pub fn qp_number(&self) -> u32 {
        self.destination.qp_number
    }

    /// What it answered a lookup with, padded with zeros. Empty for a sender or a group.
    pub fn private_data(&self) -> &[u8] {
        self.private_data.as_deref().unwrap_or_default()
    }

    fn identity(&self) -> (Option<Gid>, u16, u32) {
        let lid = self.destination.handle.address().destination_lid;
        (self.gid(), if self.gid().is_some() { 0 } else { lid }, self.qp_number())
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Peer {}

impl std::hash::Hash for Peer {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.identity().hash(hasher);
    }
}

debug_by!(Peer: gid, qp_number);
