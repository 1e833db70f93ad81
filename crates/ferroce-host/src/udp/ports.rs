//! The ports that a process receives on: its share of the standard one, and those of its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use ferroce_engine::{OWN_PORTS, Standing, port_of_block, port_of_service};
use ferroce_types::{Errno, Result, error};
use rustix::event::epoll::EventFlags;

use super::program::Beacon;
use super::sender::Sender;
use super::sockets::{Family, Inlet};
use super::steering::Steering;
use super::watch_list::{WatchList, Watched};
use super::{lock, witness};
use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

/// How often a process that lacks the standard port looks whether it has become free.
const BID_INTERVAL: Duration = Duration::from_secs(1);

pub struct Ports {
    namespace: Arc<Namespace>,
    watch_list: Arc<WatchList>,
    sender: Arc<Sender>,
    standard: OnceLock<Standard>,
    own: Mutex<Own>,
}

struct Standard {
    inlets: [Result<Arc<Inlet>>; 2],
    is_first: bool,
    steering: Mutex<Steering>,
}

struct Own {
    /// How often each is wanted, and its socket unless another process has it.
    ports: BTreeMap<u16, (usize, Option<Arc<Inlet>>)>,
    /// One for each block, if it could be had.
    witnesses: Vec<Option<Arc<Descriptor>>>,
    last_bid: Instant,
}

/// Keeps a listener's UDP port open.
pub struct OwnPort(Arc<Ports>, u16);

impl Ports {
    pub fn open(
        namespace: &Arc<Namespace>,
        watch_list: &Arc<WatchList>,
        sender: &Arc<Sender>,
    ) -> Result<Self> {
        let own = Own { ports: BTreeMap::new(), witnesses: Vec::new(), last_bid: Instant::now() };
        let ports = Self {
            namespace: Arc::clone(namespace),
            watch_list: Arc::clone(watch_list),
            sender: Arc::clone(sender),
            standard: OnceLock::new(),
            own: Mutex::new(own),
        };
        match ports.take_standard() {
            Err(error) if error.errno() == Errno::EADDRINUSE => {
                let (first, last) = OWN_PORTS.into_inner();
                tracing::info!(
                    "{error}: only ferroce peers are in reach, on ports {first} to {last}"
                );
            }
            result => result?,
        }
        Ok(ports)
    }

    pub fn standing(&self) -> Standing {
        let mut own = lock(&self.own);
        if self.standard.get().is_none() && own.last_bid.elapsed() >= BID_INTERVAL {
            own.last_bid = Instant::now();
            if self.take_standard().is_ok() {
                own.ports.keys().for_each(|&port| self.steer(|steering| steering.adopt(port)));
            }
        }
        Standing {
            has_standard_port: self.standard.get().is_some(),
            is_first: self.standard.get().is_some_and(|standard| standard.is_first),
            has_witness: own.witnesses.iter().all(Option::is_some),
        }
    }

    pub fn standard_socket(&self, family: Family) -> Result<&Descriptor> {
        let port = self.sender.standard_port;
        let standard = self.standard.get().ok_or_else(|| {
            error!(EADDRINUSE, "another user or program of this host has UDP port {port}")
        })?;
        standard.inlets[family as usize].as_ref().map(|inlet| &inlet.socket).map_err(Clone::clone)
    }

    pub fn adopt_block(&self, block: u16) {
        let port = port_of_block(block);
        let witness = witness::open(&self.namespace, port).map(Arc::new).and_then(|socket| {
            let watched = Watched::Witness(Arc::downgrade(&socket));
            self.watch_list.add(&socket, EventFlags::IN | EventFlags::ET, watched).map(|()| socket)
        });
        let witness =
            witness.inspect_err(|error| tracing::info!("a pause may look like a cut: {error}"));
        lock(&self.own).witnesses.push(witness.ok());
        self.adopt(port);
    }

    pub fn adopt_service(self: &Arc<Self>, port: u16) -> OwnPort {
        self.adopt(port_of_service(port));
        OwnPort(Arc::clone(self), port_of_service(port))
    }

    pub fn handle_beacon(&self, inlet: &Arc<Inlet>, beacon: Beacon) {
        self.steer(|steering| steering.handle_beacon(inlet, beacon));
    }

    pub fn handle_misdelivery(&self) {
        self.steer(Steering::handle_misdelivery);
    }

    pub fn check_place(&self) {
        self.steer(Steering::check_place);
    }

    fn adopt(&self, port: u16) {
        let mut own = lock(&self.own);
        let (wanted, inlet) = own.ports.entry(port).or_default();
        *wanted += 1;
        if inlet.is_none() {
            let opened = Inlet::own(&self.namespace, port).and_then(|inlet| self.watch(inlet));
            *inlet =
                opened.inspect_err(|error| tracing::info!("doing without a port: {error}")).ok();
        }
        self.steer(|steering| steering.adopt(port));
    }

    fn take_standard(&self) -> Result<()> {
        let port = self.sender.standard_port;
        // Whoever binds later must be able to count this process.
        let membership = Steering::announce(&self.namespace, port)?;
        let open =
            |family| Inlet::standard(&self.namespace, family, port).and_then(|it| self.watch(it));
        let ipv4 = open(Family::V4)?;
        let ipv6 = open(Family::V6)
            .inspect_err(|error| tracing::info!("other hosts are out of reach by IPv6: {error}"));
        let inlets = [Ok(ipv4), ipv6];
        let steering = Steering::join(&self.namespace, &self.sender, membership, &inlets);
        let is_first = steering.is_first();
        self.standard.get_or_init(|| Standard { inlets, is_first, steering: Mutex::new(steering) });
        Ok(())
    }

    fn watch(&self, inlet: Inlet) -> Result<Arc<Inlet>> {
        let inlet = Arc::new(inlet);
        let watched = Watched::Inlet(Arc::downgrade(&inlet));
        self.watch_list.add(&inlet.socket, EventFlags::IN, watched).map(|()| inlet)
    }

    fn steer(&self, step: impl FnOnce(&mut Steering) -> Result<()>) {
        if let Some(Err(error)) = self.standard.get().map(|it| step(&mut lock(&it.steering))) {
            tracing::info!("packets may take a detour through another process: {error}");
        }
    }
}

impl Drop for OwnPort {
    fn drop(&mut self) {
        let Self(ports, port) = self;
        if ports.watch_list.is_inherited() {
            return;
        }
        let mut own = lock(&ports.own);
        match own.ports.get_mut(port) {
            Some((wanted, _)) if *wanted > 1 => *wanted -= 1,
            _ => {
                own.ports.remove(port);
                ports.steer(|steering| steering.release(*port));
            }
        }
    }
}
