//! The connection manager as programs see it: event channels, and ids with their queue pairs.
//!
//! [`ferroce_cm`] has the protocols. This module gives them a host (ports, and a way to the other
//! processes), and does what librdmacm does on top of the kernel.

mod channel;
mod connection;
mod early;
mod event;
mod id;
mod multicast;
mod names;
mod ports;
mod routing;
mod world;

use std::sync::{Arc, Mutex, MutexGuard};

pub use channel::Channel;
pub use event::{Event, Unacknowledged};
pub use ferroce_cm::{Addresses, EventDetail, IdOption};
use ferroce_cm::{Incoming, Recipient};
use ferroce_subnet::Administrator;
use ferroce_types::cm::EventKind;
use ferroce_types::{Instant, Result};
pub use id::{Id, Location};
use rustc_hash::FxHashMap;

use self::early::EarlyRequests;
use self::id::Entry;
use self::names::Service;
use self::ports::Ports;
use self::routing::Router;
pub(crate) use self::world::World;
use crate::remote::{Verdict, unreachable_cause};
use crate::{Device, DropCause, Engine, Origin, Parcel, Platform, lock};

/// An engine's connection manager.
pub(crate) struct Manager<P: Platform>(Mutex<State<P>>);

struct State<P: Platform> {
    machine: ferroce_cm::Manager,
    entries: FxHashMap<ferroce_cm::Id, Entry<P>>,
    ports: Ports<P>,
    router: Router<P>,
    /// This process's copy of the subnet's administrator, once it has been asked.
    administrator: Option<Administrator>,
    early: EarlyRequests,
    /// The devices as last seen, to tell which have gone.
    devices: Vec<Arc<Device>>,
    /// When the engine has been asked to call back.
    alarm: Option<Instant>,
}

/// The locked manager, taken apart for one call.
struct Session<'a, P: Platform> {
    machine: &'a mut ferroce_cm::Manager,
    entries: &'a mut FxHashMap<ferroce_cm::Id, Entry<P>>,
    early: &'a mut EarlyRequests,
    world: World<'a, P>,
}

impl<P: Platform> Default for Manager<P> {
    fn default() -> Self {
        Self(Mutex::new(State {
            machine: ferroce_cm::Manager::default(),
            entries: FxHashMap::default(),
            ports: Ports::default(),
            router: Router::default(),
            administrator: None,
            early: EarlyRequests::default(),
            devices: Vec::new(),
            alarm: None,
        }))
    }
}

impl<P: Platform> Manager<P> {
    pub fn handle_mad(&self, engine: &Arc<Engine<P>>, parcel: &Parcel<'_>) {
        self.handle_mad_since(engine, parcel, None);
    }

    /// `arrival` is when it first came, if this is a further try.
    fn handle_mad_since(
        &self,
        engine: &Arc<Engine<P>>,
        parcel: &Parcel<'_>,
        arrival: Option<Instant>,
    ) {
        let result =
            State::run(lock(&self.0), engine, |Session { machine, mut world, early, .. }| {
                let (recipient, introduction) = ferroce_cm::recipient(parcel.payload)?;
                if world.router.hand_on(engine, world.ports, recipient, parcel) {
                    return Ok(());
                }
                let (flow, platform) = (parcel.flow, engine.platform());
                if let Recipient::Service { space, port, destination, .. } = recipient
                    && !world.ports.serves(Service {
                        space,
                        port,
                        destination,
                        interface: flow.interface,
                    })
                    && world.ports.is_ephemeral(platform, space, port)
                    && early.keep(parcel, arrival.unwrap_or_else(|| platform.now()), platform.now())
                {
                    return Ok(());
                }
                let local = matches!(parcel.origin, Origin::Local | Origin::RelayedLocal);
                if let Some((id, qkey)) = introduction.filter(|_| !local) {
                    engine.meet(flow, id, qkey);
                }
                machine
                    .handle_mad(&mut world, &Incoming { mad: parcel.payload, flow: *flow, local })
            });
        if let Err(error) = result {
            engine.drops().count(DropCause::UnexpectedManagement);
            tracing::debug!("dropped a MAD from {}: {}", parcel.flow.source, error.cause());
        }
    }

    pub fn handle_timers(&self, engine: &Arc<Engine<P>>) {
        let due = lock(&self.0).early.take_due(engine.platform().now());
        for request in due {
            self.handle_mad_since(engine, &request.parcel(), Some(request.arrival));
        }
        let mut state = lock(&self.0);
        state.alarm = None;
        State::run(state, engine, |Session { machine, mut world, .. }| {
            machine.handle_timeout(&mut world);
            for verdict in engine.take_verdicts() {
                match verdict {
                    Verdict::Dead(id) => machine.handle_peer_loss(&mut world, id),
                    Verdict::Refused(host, port) => {
                        machine.end_requests(&mut world, host, port, None)
                    }
                    Verdict::Unreachable(host, port) => {
                        machine.end_requests(
                            &mut world,
                            host,
                            port,
                            Some(&unreachable_cause(host)),
                        );
                    }
                }
            }
        });
    }

    /// Whether other hosts' requests for `port` are for this process.
    pub fn listens_on(&self, port: u16) -> bool {
        lock(&self.0).router.services.keys().any(|binding| binding.address.port() == port)
    }

    pub fn handle_peer_death(&self, engine: &Arc<Engine<P>>, blocks: &[u16]) {
        State::run(lock(&self.0), engine, |mut session| {
            let aliases = session.world.router.forget_dead_links();
            session.machine.handle_peer_death(&mut session.world, &[blocks, &aliases].concat());
        });
    }

    /// The ids on the interface `orphaned` have lost the device that stood in for its own.
    pub fn handle_devices(&self, engine: &Arc<Engine<P>>, orphaned: Option<u32>) {
        let mut state = lock(&self.0);
        let before = std::mem::replace(&mut state.devices, engine.all_devices());
        State::run(state, engine, |mut session| {
            let gone = before.iter().filter(|device| device.is_removed());
            for interface in gone.map(|device| device.index()).chain(orphaned) {
                session.machine.handle_device_removal(&mut session.world, interface);
            }
        });
    }

    /// Tells every peer that this process is leaving.
    pub fn shutdown(&self, engine: &Arc<Engine<P>>) {
        State::run(lock(&self.0), engine, |mut session| {
            session.machine.shutdown(&mut session.world)
        });
    }

    pub fn survey(&self) -> Vec<crate::ConnectionStatus> {
        let state = lock(&self.0);
        let qp_number = |id| Some(state.entries.get(&id)?.queue_pair.as_ref()?.number());
        state.machine.survey().into_iter().map(|status| (status, qp_number(status.id))).collect()
    }

    /// Does the work of one of the program's calls.
    fn call<T>(
        &self,
        engine: &Arc<Engine<P>>,
        work: impl FnOnce(Session<'_, P>) -> Result<T>,
    ) -> Result<T> {
        engine.check_process()?;
        State::run(lock(&self.0), engine, work)
    }
}

impl<P: Platform> State<P> {
    /// Runs `work`, then delivers the events and sets the timer that it caused.
    fn run<T>(
        mut guard: MutexGuard<'_, Self>,
        engine: &Arc<Engine<P>>,
        work: impl FnOnce(Session<'_, P>) -> T,
    ) -> T {
        let state = &mut *guard;
        let Self { machine, entries, ports, router, administrator, early, .. } = state;
        let world = World { engine, ports, router, administrator };
        let result = work(Session { machine, entries, early, world });
        router.forget_idle_links(engine.platform(), |alias| machine.has_peer(alias));
        let absent = router.take_absent();
        if !absent.is_empty() {
            let mut world = World { engine, ports, router, administrator };
            machine.handle_peer_death(&mut world, &absent);
        }
        let mut unannounced: Option<Arc<Channel<P>>> = None;
        while let Some(event) = state.machine.poll_event() {
            match event.kind {
                EventKind::ConnectRequest | EventKind::ConnectResponse => {
                    if let Some(peer) = state.machine.remote_peer(event.id) {
                        engine.watch_peer(event.id, peer);
                    }
                }
                EventKind::ConnectError
                | EventKind::Unreachable
                | EventKind::Rejected
                | EventKind::Disconnected
                | EventKind::DeviceRemoval => engine.unwatch_peer(event.id),
                _ => {}
            }
            if let Some(channel) = state.deliver(event)
                && let Some(earlier) = unannounced.replace(Arc::clone(&channel))
                && !Arc::ptr_eq(&earlier, &channel)
            {
                earlier.announce();
            }
        }
        let deadlines = [state.machine.poll_timeout(), state.early.deadline()];
        if let Some(deadline) = deadlines.into_iter().flatten().min()
            && state.alarm.is_none_or(|alarm| deadline < alarm)
        {
            state.alarm = Some(deadline);
            engine.schedule_cm(deadline);
        }
        // A reader that was woken sooner would only run into the lock.
        drop(guard);
        unannounced.inspect(|channel| channel.announce());
        result
    }

    /// Queues an event, and returns the channel that must announce it.
    fn deliver(&mut self, event: ferroce_cm::Event) -> Option<Arc<Channel<P>>> {
        let owner = self.entries.get(&event.listener.unwrap_or(event.id))?;
        let (channel, owner) = (Arc::clone(&owner.channel), Arc::clone(&owner.id));
        if event.listener.is_none() {
            channel.push(owner, None, event, 0);
            return Some(channel);
        }
        let qp_type = self.machine.qp_type(event.id).unwrap_or(owner.qp_type());
        let entry = Entry::new(owner.engine(), event.id, &channel, owner.space(), qp_type);
        let id = Arc::clone(&entry.id);
        self.entries.insert(event.id, entry);
        channel.push(id, Some(owner), event, 0);
        Some(channel)
    }
}
