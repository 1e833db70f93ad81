//! What the kernel knows of the host's IP network: interfaces, routes and rules for ports.

mod fallback;
mod interfaces;
pub mod nldev;
mod route;
mod settings;
pub(crate) mod socket;
mod table;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ferroce_engine::PortPolicy;
use ferroce_types::{Error, Interface, Result, Route};
use ferroce_wire::netlink::messages;
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketType, sockopt};
use rustix::thread::CapabilitySet;

use self::route::{Exits, Query};
use self::settings::Settings;
use self::socket::Socket;
use self::table::Table;
use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

const INTERFACE_GROUPS: [u32; 3] =
    [libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR];
const ROUTE_GROUPS: [u32; 4] = [
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];
const MAX_CACHED_ROUTES: usize = 4096;
/// The kernel does not announce what it learns of a path's MTU.
const ROUTE_LIFETIME: Duration = Duration::from_secs(1);
const MAX_CHANGES_PER_DRAIN: usize = 4096;
/// Room for a burst of announcements, as far as `rmem_max` allows.
const MONITOR_BUFFER: usize = 4 << 20;

/// One namespace's IP network.
#[derive(Debug)]
pub struct Network {
    namespace: Namespace,
    /// Hears of links and addresses.
    monitor: Monitor,
    /// Hears of routes. Nobody waits on it, so a routing daemon costs running traffic nothing.
    route_monitor: Monitor,
    /// Tells this host from all others, until it boots again.
    identity: u64,
    settings: Settings,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// Absent where netlink is forbidden.
    socket: Option<Socket>,
    table: Table,
    /// Whether the table has missed announcements.
    outdated: bool,
    /// Whether anything has been announced since `changes` last returned.
    changed: bool,
    exits: Exits,
    /// The interfaces as they were last reported.
    reported: Vec<Interface>,
    routes: FxHashMap<Query, (Route, Instant)>,
}

/// A socket that hears announcements, unless the kernel or a sandbox refuses that.
#[derive(Debug)]
struct Monitor {
    socket: Descriptor,
    deaf: bool,
}

impl Monitor {
    fn open(namespace: &Namespace, groups: &[u32], room: usize) -> Result<Self> {
        let socket = match namespace.socket(AddressFamily::NETLINK, SocketType::RAW, None) {
            Ok(socket) => socket,
            Err(error) => {
                tracing::info!("doing without netlink: {error}");
                // It is never readable.
                let socket = namespace.socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
                return Ok(Self { socket, deaf: true });
            }
        };
        _ = sockopt::set_socket_recv_buffer_size(&socket, room);
        let groups = groups.iter().map(|group| 1 << (group - 1)).sum();
        let subscribed = rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups))
            .inspect_err(|error| tracing::info!("changes of the network will show late: {error}"));
        Ok(Self { socket, deaf: subscribed.is_err() })
    }
}

impl Network {
    /// Starts to follow the network of `namespace`.
    pub fn open(namespace: &Namespace) -> Result<Self> {
        let monitor = Monitor::open(namespace, &INTERFACE_GROUPS, MONITOR_BUFFER)?;
        let route_monitor = Monitor::open(namespace, &ROUTE_GROUPS, 0)?;
        let state = Mutex::new(State {
            socket: Socket::open(namespace, None).ok(),
            table: Table::default(),
            outdated: true,
            changed: true,
            exits: Exits::default(),
            reported: Vec::new(),
            routes: FxHashMap::default(),
        });
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id")
            .or_else(|_| std::fs::read("/etc/hostname"))
            .unwrap_or_default();
        let identity = interfaces::mix(interfaces::mix(0, &namespace.id().to_le_bytes()), &boot);
        let (namespace, settings) = namespace.enter(|| (Namespace::current(), Settings::open()))?;
        Ok(Self { namespace: namespace?, monitor, route_monitor, identity, settings, state })
    }

    /// The interfaces, by index, with their usable addresses.
    pub fn interfaces(&self) -> Result<Vec<Interface>> {
        self.changes().map(|changed| changed.unwrap_or_else(|| self.state().reported.clone()))
    }

    /// Readable when a link or an address has changed, until the next look at the interfaces.
    pub fn monitor(&self) -> BorrowedFd<'_> {
        self.monitor.socket.as_fd()
    }

    /// The interfaces, if they differ from when they were last asked for.
    pub fn changes(&self) -> Result<Option<Vec<Interface>>> {
        let state = &mut *self.state();
        let mut buffer = Vec::new();
        state.outdated |= self.monitor.deaf;
        for _ in 0..MAX_CHANGES_PER_DRAIN {
            match socket::receive(&self.monitor.socket, &mut buffer) {
                Ok(()) => {
                    messages(&buffer).for_each(|it| _ = state.table.apply(it.kind as u16, it.body))
                }
                // It stands for announcements that did not fit.
                Err(Errno::NOBUFS) => state.outdated = true,
                Err(_) => break,
            }
            state.changed = true;
        }
        if state.outdated {
            state.table = match state.socket.as_mut().map(Table::load) {
                Some(Ok(table)) => table,
                Some(Err(error)) if !self.route_monitor.deaf => {
                    return Err(Error::system("listing network interfaces", error));
                }
                _ => fallback::table(&self.namespace)?,
            };
            (state.outdated, state.changed) = (false, true);
        }
        let links_changed = state.changed;
        self.follow_routes(state);
        if !std::mem::take(&mut state.changed) {
            return Ok(None);
        }
        state.routes.clear();
        let exits = match self.router(&mut state.socket) {
            Some(socket) => Exits::find(socket),
            None => fallback::exits(&self.namespace, &state.table),
        };
        if exits == state.exits && !links_changed {
            return Ok(None);
        }
        let interfaces = interfaces::describe(&state.table, &exits, self.identity);
        state.exits = exits;
        if interfaces == state.reported {
            return Ok(None);
        }
        let is_in_vrf = |all: &[Interface]| all.iter().any(|it| it.vrf != 0 && it.is_numbered());
        if is_in_vrf(&interfaces)
            && !is_in_vrf(&state.reported)
            && self.namespace.enter(settings::hears_vrfs) == Ok(false)
        {
            tracing::warn!(
                "addresses in a VRF hear other hosts only under `ip vrf exec`, or with \
                 net.ipv4.udp_l3mdev_accept and tcp_l3mdev_accept set"
            );
        }
        state.reported.clone_from(&interfaces);
        Ok(Some(interfaces))
    }

    /// The socket to ask for routes. A sandbox that announces none does not look them up in full.
    fn router<'a>(&self, socket: &'a mut Option<Socket>) -> Option<&'a mut Socket> {
        socket.as_mut().filter(|_| !self.route_monitor.deaf)
    }

    /// Forgets the known routes if the tables have changed.
    fn follow_routes(&self, state: &mut State) {
        let socket = &self.route_monitor.socket;
        let receive = || rustix::net::recv(socket, &mut [0; 1], RecvFlags::empty());
        let heard = |_: &usize| matches!(receive(), Ok(_) | Err(Errno::NOBUFS));
        if (0..MAX_CHANGES_PER_DRAIN).take_while(heard).count() != 0 {
            state.routes.clear();
            state.changed = true;
        }
    }

    /// Looks `destination` up in the routing table, for packets that leave through `interface`
    /// unless that is 0.
    pub fn route(
        &self,
        source: Option<IpAddr>,
        destination: IpAddr,
        interface: u32,
    ) -> Result<Route> {
        let source = source.map(|it| it.to_canonical()).filter(|it| !it.is_unspecified());
        let query = Query { source, destination: destination.to_canonical(), interface };
        let (state, now) = (&mut *self.state(), Instant::now());
        self.follow_routes(state);
        if let Some(&(route, _)) = state.routes.get(&query).filter(|(_, expiry)| now < *expiry) {
            return Ok(route);
        }
        let mut route = match self.router(&mut state.socket) {
            Some(socket) => query.look_up(socket, &self.namespace)?,
            None => fallback::route(&self.namespace, &state.table, query)?,
        };
        let link = state.table.links.get(&route.interface).map(|link| link.mtu);
        route.mtu = route.mtu.into_iter().chain(link).min().filter(|_| !route.local);
        if state.routes.len() >= MAX_CACHED_ROUTES {
            state.routes.clear();
        }
        state.routes.insert(query, (route, now + ROUTE_LIFETIME));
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
    for body in messages(bytes).map(|message| message.body).chain([bytes]) {
        let mut table = Table::default();
        for kind in [libc::RTM_NEWLINK, libc::RTM_NEWADDR] {
            table.apply(kind, body);
        }
        _ = (interfaces::describe(&table, &Exits::default(), 0), route::read_reply(body));
    }
}
