//! What the connection manager needs from the world.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ferroce_subnet::Subnet;
use ferroce_types::cm::PortSpace;
use ferroce_types::{Flow, Instant, Port, Result, Route};

use crate::Recipient;

/// One process's view of one host. No method may call back into the manager.
pub trait Environment {
    /// The monotonic time.
    fn now(&self) -> Instant;
    /// Bits that a peer cannot guess.
    fn random(&mut self) -> u64;
    /// The top 12 bits of this process's communication IDs.
    fn communication_block(&mut self) -> Result<u16>;

    /// The device on an interface, if it has one.
    fn device(&self, interface: u32) -> Option<Device>;
    /// The interface that has `address`. `scope` is the only one to consider, or 0 for any.
    fn interface_of(&self, address: IpAddr, scope: u32) -> Option<u32>;
    /// Looks `destination` up in the routing table. `scope` is an interface, or 0. Asked once for
    /// each address resolution, and once for each request from another host.
    fn route(&mut self, source: Option<IpAddr>, destination: IpAddr, scope: u32) -> Result<Route>;

    /// Whether IPv6 listeners refuse IPv4 unless told otherwise.
    fn ipv6_only(&self) -> bool;
    /// Whether the caller may bind ports below 1024.
    fn may_bind_privileged_ports(&self) -> bool;
    /// Announces a binding to the host, or fails if it [conflicts](Binding::conflict) with one of
    /// *another* process. The manager has checked its own, and never holds two equal claims.
    ///
    /// Ephemeral ports are claimed only to listen. An id that starts to listen claims its new
    /// binding, then releases its old one.
    fn claim_port(&mut self, binding: &Binding) -> Result<()>;
    /// Withdraws a claim.
    fn release_port(&mut self, binding: &Binding);
    /// Takes about `size` ephemeral ports that no process draws from yet. `None` if none is left.
    fn claim_port_block(
        &mut self,
        space: PortSpace,
        size: u32,
    ) -> Result<Option<RangeInclusive<u16>>>;
    /// Gives a block back.
    fn release_port_block(&mut self, space: PortSpace, block: RangeInclusive<u16>);
    /// Keeps other processes from a port of one of this process's blocks, unless one has bound it.
    fn occupy_port(&mut self, space: PortSpace, port: u16) -> bool;
    /// Says that no id has this port any more.
    fn vacate_port(&mut self, space: PortSpace, port: u16);
    /// Whether another process listens on this port, at any address of `interface`. Asked only to
    /// choose the reason for refusing a request.
    fn has_listener(&mut self, space: PortSpace, port: u16, interface: u32) -> bool;

    /// What this process puts in the Q_Key of a REQ or REP to another host. See [`RemotePeer`].
    fn mark(&mut self) -> u32 {
        0
    }
    /// Sends a MAD, or loses it. A request for this host that no process listens for must still
    /// reach some manager, this one for instance, which refuses it.
    ///
    /// For [`Recipient::Service`], returns a block of the local process that was sent the request,
    /// if that is known, so that [`handle_peer_death`](crate::Manager::handle_peer_death) ends the
    /// wait for its answer.
    fn send(&mut self, outgoing: &Outgoing<'_>) -> Option<u16>;
    /// Takes a MAD that must not be delivered, as its local recipient has ended, for the capture.
    fn record(&mut self, mad: &[u8; 256], flow: &Flow);
    /// Fails if the MAD just sent was lost because this process lacks descriptors or memory.
    fn check_sent(&mut self) -> Result<()> {
        Ok(())
    }

    /// The InfiniBand subnet that the ports are on. `None` for RoCE, which needs nothing below.
    fn subnet(&self) -> Option<&Subnet> {
        None
    }
    /// The interfaces that have devices, the preferred one first.
    fn interfaces(&self) -> Vec<u32> {
        Vec::new()
    }
    /// Sends a MAD from the port on `interface` to the subnet administrator, and returns the answer
    /// if it is at hand. A later one goes to [`crate::Manager::handle_administrator`].
    fn ask_administrator(&mut self, _interface: u32, _mad: &[u8; 256]) -> Option<[u8; 256]> {
        None
    }
}

/// A device, which has one port.
#[derive(Clone, Debug)]
pub struct Device {
    /// Its node GUID.
    pub guid: u64,
    /// Its port's present state.
    pub port: Arc<Port>,
}

/// An id's hold on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    /// The port space.
    pub space: PortSpace,
    /// The address, which may be a wildcard, and the port. Only a link-local address has a scope.
    pub address: SocketAddr,
    /// Whether it leaves the other address family alone.
    pub family_only: bool,
    /// What it holds the port for.
    pub mode: BindingMode,
}

/// What a port is held for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BindingMode {
    /// Bound, with REUSEADDR.
    Shared,
    /// Bound.
    Exclusive,
    /// Listening.
    Listening,
}

impl Binding {
    /// Fails, with Linux's errno, if the two cannot both hold. As `cma_check_port`.
    pub fn conflict(&self, other: &Self) -> Result<()> {
        let (ours, theirs) = (self.address, other.address);
        let apart = self.space != other.space
            || ours.port() != theirs.port()
            || (self.mode == BindingMode::Shared && other.mode == BindingMode::Shared)
            || (self.family_only && other.family_only && ours.is_ipv4() != theirs.is_ipv4());
        if apart {
            return Ok(());
        }
        ferroce_types::ensure!(
            !ours.ip().is_unspecified() && !theirs.ip().is_unspecified(),
            EADDRNOTAVAIL,
            "{ours} overlaps {theirs}, which is bound"
        );
        ferroce_types::ensure!(ours != theirs, EADDRINUSE, "{ours} is already bound");
        Ok(())
    }
}

/// A connection's other end, on another host.
#[derive(Clone, Copy, Debug)]
pub struct RemotePeer {
    /// The addresses of a MAD to it.
    pub flow: Flow,
    /// The block in its communication ID, if it is ferroce.
    pub block: u16,
    /// The Q_Key of its REQ or REP. Linux gives 0.
    pub mark: u32,
}

/// A MAD to send.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    /// Its bytes.
    pub mad: &'a [u8; 256],
    /// Its addresses.
    pub flow: Flow,
    /// Whether the destination is this host.
    pub local: bool,
    /// Whom it is for on that host. Never [`Recipient::HolderOfRequest`].
    pub recipient: Recipient,
}

/// A MAD that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Incoming<'a> {
    /// Its bytes, unchecked.
    pub mad: &'a [u8],
    /// Its addresses.
    pub flow: Flow,
    /// Whether it was first sent by a process of this host.
    pub local: bool,
}
