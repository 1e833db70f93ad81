//! One simulated process's view of its host.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_engine::{
    Engine, Flow, Gate, Invitation, Platform, Poller, PortPolicy, Signal, Standing,
};
use ferroce_link::{AnyLink, Habits, LocalLink, Progress, Round, System};
use ferroce_types::cm::PortSpace;
use ferroce_types::{Instant, Result, Route, ensure};

use crate::local::{Bell, Connection};
use crate::segment::Mapping;
use crate::wire_link::WireLink;
use crate::world::{Event, Holder, LOOPBACK, Shared, address};
use crate::{Buffer, lock};

type SimLink = AnyLink<Sim, WireLink>;

/// The engine's platform in a simulation.
pub struct Sim {
    world: Shared,
    process: usize,
    woken: Arc<AtomicBool>,
    progress: Progress<Self>,
    /// The program's thread that makes the calls, and the habits of those that are not in one.
    thread: AtomicU8,
    habits: Mutex<Vec<Habits>>,
}

impl Sim {
    pub(crate) fn new(world: &Shared, process: usize) -> Self {
        let (woken, progress, thread, habits) = Default::default();
        Self { world: Arc::clone(world), process, woken, progress, thread, habits }
    }

    /// Has the calls from now on come from the program's thread with this number.
    pub fn switch_to(&self, thread: u8) {
        self.thread.store(thread, Relaxed);
    }

    /// Runs `call` as the current thread, unless the process has ended.
    fn call<T: Default>(&self, call: impl FnOnce(&Habits) -> T) -> T {
        if lock(&self.world).processes[self.process].is_dead {
            return T::default();
        }
        let thread = Poller(self.thread.load(Relaxed));
        let known = lock(&self.habits).extract_if(.., |it| it.poller.get() == thread).next();
        let habits = known.unwrap_or(Habits::new(thread));
        let result = call(&habits);
        lock(&self.habits).push(habits);
        result
    }

    /// Whether any of the process's descriptors has become readable since the last call.
    pub fn take_wake_up(&self) -> bool {
        self.woken.swap(false, Relaxed)
    }

    fn hold(&self, held: Held) -> Claim {
        Claim { world: Arc::clone(&self.world), process: self.process, held }
    }
}

pub struct Claim {
    world: Shared,
    process: usize,
    held: Held,
}

enum Held {
    Name(String),
    Group(IpAddr),
    Service(u16),
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut world = lock(&self.world);
        match &self.held {
            _ if world.processes[self.process].is_dead => {}
            Held::Name(name) => drop(world.host_of(self.process).names.remove(name)),
            Held::Service(port) => {
                let services = &mut world.processes[self.process].sockets.services;
                services.iter().position(|own| own == port).map(|place| services.remove(place));
            }
            Held::Group(group) => world.processes[self.process].groups.retain(|own| own != group),
        }
    }
}

/// A non-blocking descriptor.
#[derive(Clone)]
pub struct Flag {
    tokens: Arc<AtomicU32>,
    woken: Arc<AtomicBool>,
}

impl Flag {
    /// Whether it is readable.
    pub fn is_raised(&self) -> bool {
        self.tokens.load(Relaxed) > 0
    }
}

impl Signal for Flag {
    fn raise(&self) {
        self.tokens.fetch_add(1, Relaxed);
        self.woken.store(true, Relaxed);
    }

    fn lower(&self) -> bool {
        self.tokens.fetch_update(Relaxed, Relaxed, |tokens| tokens.checked_sub(1)).is_ok()
    }

    fn is_blocking(&self) -> bool {
        false
    }

    fn wait(&self, _: Option<Duration>) -> Result<()> {
        panic!("a simulated process cannot sleep, since nothing else would run");
    }
}

impl Platform for Sim {
    type Memory = Buffer;
    type Link = SimLink;
    type Claim = Claim;
    type Signal = Flag;

    fn now(&self) -> Instant {
        lock(&self.world).now
    }

    fn wake_at(&self, deadline: Instant) {
        let mut world = lock(&self.world);
        let alarm = &mut world.processes[self.process].alarm;
        if alarm.is_none_or(|alarm| deadline < alarm) {
            *alarm = Some(deadline);
            let delay = deadline - world.now + world.random.up_to(Duration::from_micros(60));
            world.schedule(delay, self.process, Event::Alarm(deadline));
        }
    }

    fn random(&self) -> u64 {
        lock(&self.world).random.bits()
    }

    fn signal(&self) -> Result<Flag> {
        Ok(Flag { tokens: Arc::default(), woken: Arc::clone(&self.woken) })
    }

    fn is_inherited(&self) -> bool {
        false
    }

    fn claim(&self, name: &str) -> Result<Option<Claim>> {
        let mut world = lock(&self.world);
        ensure!(!world.processes[self.process].is_dead, EBADF, "the process has ended");
        let names = &mut world.host_of(self.process).names;
        if names.contains_key(name) {
            return Ok(None);
        }
        names.insert(name.into(), Holder { process: self.process, was_sought: false });
        Ok(Some(self.hold(Held::Name(name.into()))))
    }

    fn is_claimed(&self, name: &str) -> Result<bool> {
        let mut world = lock(&self.world);
        let holder = world.host_of(self.process).names.get_mut(name);
        Ok(holder.map(|holder| holder.was_sought = true).is_some())
    }

    fn claimed_names(&self, prefix: &str) -> Result<Vec<String>> {
        let mut world = lock(&self.world);
        let names = world.host_of(self.process).names.keys();
        Ok(names.filter(|name| name.starts_with(prefix)).cloned().collect())
    }

    fn was_sought(&self, claim: &Claim) -> bool {
        let Held::Name(name) = &claim.held else { return false };
        let mut world = lock(&self.world);
        let holder = world.host_of(self.process).names.get_mut(name);
        holder.is_some_and(|holder| std::mem::take(&mut holder.was_sought))
    }

    fn occupy_port(&self, space: PortSpace, port: u16) -> bool {
        let mut world = lock(&self.world);
        let host = world.processes[self.process].host;
        world.processes[self.process].ports.insert((space as u16, port));
        let living = world.processes.iter().filter(|it| it.host == host && !it.is_dead);
        living.filter(|it| it.ports.contains(&(space as u16, port))).count() <= 1
    }

    fn vacate_port(&self, space: PortSpace, port: u16) {
        lock(&self.world).processes[self.process].ports.remove(&(space as u16, port));
    }

    fn local_link(&self, name: &str) -> Result<Option<SimLink>> {
        let mut world = lock(&self.world);
        let Some(holder) = world.host_of(self.process).names.get(name) else { return Ok(None) };
        let other = holder.process;
        if world.processes[self.process].is_dead {
            return Ok(None);
        }
        Ok(Some(AnyLink::Local(LocalLink::new(world.link(&self.world, self.process, other)))))
    }

    fn open_wire(&self) -> Result<()> {
        lock(&self.world).open_wire(self.process);
        Ok(())
    }

    fn adopt_block(&self, block: u16) {
        lock(&self.world).processes[self.process].sockets.blocks.push(block);
    }

    fn adopt_service(&self, port: u16) -> Result<Claim> {
        self.open_wire()?;
        lock(&self.world).processes[self.process].sockets.services.push(port);
        Ok(self.hold(Held::Service(port)))
    }

    fn standing(&self) -> Option<Standing> {
        let mut world = lock(&self.world);
        world.processes[self.process].sockets.standing?;
        Some(world.open_wire(self.process))
    }

    fn wire_link(&self, flow: &Flow, gate: &Arc<Gate>) -> Result<SimLink> {
        let (world, gate) = (Arc::clone(&self.world), Arc::clone(gate));
        let link = WireLink { world, process: self.process, flow: *flow, gate };
        self.open_wire().map(|()| AnyLink::Wire(link))
    }

    fn knock(&self, flow: &Flow, port: u16) {
        lock(&self.world).knock(self.process, flow, port);
    }

    fn wire_capacity(&self) -> u32 {
        208 << 10
    }

    fn join_group(&self, group: IpAddr, _: u32) -> Result<Claim> {
        self.open_wire()?;
        lock(&self.world).processes[self.process].groups.push(group);
        Ok(self.hold(Held::Group(group)))
    }

    fn route(&self, source: Option<IpAddr>, destination: IpAddr, _: u32) -> Result<Route> {
        if destination.is_loopback() {
            let source = source.unwrap_or(destination);
            return Ok(Route {
                interface: LOOPBACK,
                source,
                hop_limit: 64,
                mtu: None,
                local: true,
            });
        }
        let world = lock(&self.world);
        let host = world.processes[self.process].host;
        ensure!(world.hosts[host].is_up, ENETUNREACH, "there is no route to {destination}");
        let own = address(host, destination.is_ipv6());
        let (interface, source) = (world.hosts[host].interface, source.unwrap_or(own));
        Ok(Route { interface, source, hop_limit: 64, mtu: None, local: destination == own })
    }

    fn port_policy(&self) -> PortPolicy {
        PortPolicy { ephemeral: 32768..=60999, ipv6_only: false }
    }

    fn may_bind_privileged_ports(&self) -> bool {
        false
    }

    fn progress(engine: &Arc<Engine<Self>>, polling: bool) -> Poller {
        engine.platform().call(|habits| {
            ferroce_link::poll(engine, habits, polling);
            habits.poller.get()
        })
    }

    fn note_poll(&self, bytes: u32) {
        ferroce_link::note_poll(self, bytes);
    }

    fn deliver(engine: &Arc<Engine<Self>>, done: impl Fn() -> bool) {
        engine.platform().call(|habits| ferroce_link::deliver(engine, habits, done));
    }

    fn expect_sleep(engine: &Arc<Engine<Self>>) {
        engine.platform().call(|habits| ferroce_link::hand_over(engine, habits));
    }

    fn spin(engine: &Arc<Engine<Self>>, done: impl FnMut() -> bool) -> bool {
        engine.platform().call(|habits| ferroce_link::spin(engine, habits, done))
    }

    fn invite(
        link: &SimLink,
        sender: u32,
        receiver: u32,
        flag: &Flag,
    ) -> Option<Arc<dyn Invitation>> {
        link.invite(sender, receiver, flag)
    }

    fn predicts(&self) -> bool {
        lock(&self.world).predicts
    }
}

/// Packets from other hosts and timers are events of their own, so polls find none.
impl System for Sim {
    type Segment = Mapping;
    type Socket = Connection;
    type Bell = Bell;

    /// The clock stands still in a call.
    const SPIN: Duration = Duration::ZERO;

    fn shared(&self) -> &Progress<Self> {
        &self.progress
    }

    fn kick(&self) {
        let mut world = lock(&self.world);
        let latency = world.ring_shape.latency;
        let delay = world.random.up_to(latency);
        world.schedule(delay, self.process, Event::Kick);
    }

    fn ring(bell: &Bell, tokens: &AtomicU64) {
        if tokens.load(Relaxed) != 0 {
            bell.ring();
        }
    }

    fn poll_timers(_: &Arc<Engine<Self>>) {}

    fn receive_from_wire(_: &Arc<Engine<Self>>, _: bool) -> Round {
        Round::default()
    }

    fn watch_wire(&self) {}
}
