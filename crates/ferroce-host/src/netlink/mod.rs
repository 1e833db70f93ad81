//! What the kernel knows of the host's IP network: interfaces, routes and rules for ports.

mod interfaces;
pub(crate) mod message;
mod route;
mod settings;
pub(crate) mod socket;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ferroce_engine::PortPolicy;
use ferroce_types::{Error, Interface, Result, Route};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketType};
use rustix::thread::CapabilitySet;

use self::route::Query;
use self::settings::Settings;
use self::socket::Socket;
use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

/// The announcements after which an interface or a route may differ.
const GROUPS: [u32; 7] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];
const MAX_CACHED_ROUTES: usize = 4096;
const MAX_CHANGES_PER_DRAIN: usize = 4096;

/// One namespace's IP network.
#[derive(Debug)]
pub struct Network {
    namespace: Namespace,
    monitor: Descriptor,
    settings: Settings,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    socket: Socket,
    /// Right for as long as the monitor is empty.
    routes: FxHashMap<Query, Route>,
}

impl Network {
    /// Starts to follow the network of `namespace`.
    pub fn open(namespace: &Namespace) -> Result<Self> {
        let monitor = namespace.socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
        let groups = GROUPS.iter().map(|group| 1 << (group - 1)).sum();
        rustix::net::bind(&monitor, &SocketAddrNetlink::new(0, groups))
            .map_err(|error| Error::system("subscribing to network changes", error))?;
        let state = State { socket: Socket::open(namespace, None)?, routes: FxHashMap::default() };
        let (namespace, settings) = namespace.enter(|| (Namespace::current(), Settings::open()))?;
        Ok(Self { namespace: namespace?, monitor, settings, state: Mutex::new(state) })
    }

    /// The interfaces that are up, by index, with their usable addresses.
    pub fn interfaces(&self) -> Result<Vec<Interface>> {
        interfaces::list(&mut self.state().socket)
            .map_err(|error| Error::system("listing network interfaces", error))
    }

    /// Readable from the time of a change until [`drain_changes`](Self::drain_changes).
    pub fn monitor(&self) -> BorrowedFd<'_> {
        self.monitor.as_fd()
    }

    /// Whether the monitor is readable.
    pub fn has_changes(&self) -> bool {
        let mut monitor = [PollFd::new(&self.monitor, PollFlags::IN)];
        rustix::event::poll(&mut monitor, Some(&Timespec::default())) != Ok(0)
    }

    /// Empties the monitor, and returns whether anything has changed.
    pub fn drain_changes(&self) -> bool {
        let mut state = self.state();
        let receive = || rustix::net::recv(&self.monitor, &mut [0; 1], RecvFlags::empty());
        // ENOBUFS stands for announcements that did not fit.
        let changes = (0..MAX_CHANGES_PER_DRAIN)
            .take_while(|_| matches!(receive(), Ok(_) | Err(Errno::NOBUFS)))
            .count();
        if changes != 0 {
            state.routes.clear();
        }
        changes != 0
    }

    /// Looks `destination` up in the routing table. `interface` is a scope, or 0.
    pub fn route(
        &self,
        source: Option<IpAddr>,
        destination: IpAddr,
        interface: u32,
    ) -> Result<Route> {
        let source = source.map(|it| it.to_canonical()).filter(|it| !it.is_unspecified());
        let query = Query { source, destination: destination.to_canonical(), interface };
        let mut state = self.state();
        if let Some(&route) = state.routes.get(&query).filter(|_| !self.has_changes()) {
            return Ok(route);
        }
        let route = query.look_up(&mut state.socket, &self.namespace)?;
        if state.routes.len() >= MAX_CACHED_ROUTES {
            state.routes.clear();
        }
        state.routes.insert(query, route);
        Ok(route)
    }

    /// The host's rules for ports, as they are now.
    pub fn port_policy(&self) -> PortPolicy {
        self.settings.port_policy()
    }

    /// Whether the calling thread has `CAP_NET_BIND_SERVICE`.
    pub fn may_bind_privileged_ports(&self) -> bool {
        rustix::thread::capabilities(None)
            .is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_BIND_SERVICE))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Gives `bytes` to the parsers of the kernel's messages: the body of a fuzz target.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    for body in message::messages(bytes).map(|message| message.body).chain([bytes]) {
        _ = (interfaces::read_link(body), interfaces::read_address(body));
        _ = (interfaces::read_default_route(body), route::read_reply(body));
    }
}
