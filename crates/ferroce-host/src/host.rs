//! One network namespace of a Linux host, as the engine's platform.

use std::cell::Cell;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ferroce_engine::{
    Dispatch, Engine, Flow, Gate, Injection, Invitation, Platform, Poller, PortPolicy, Standing,
};
use ferroce_link::{AnyLink, LocalLink, Progress, Round, System};
use ferroce_subnet::Subnet;
use ferroce_types::cm::PortSpace;
use ferroce_types::{Instant, Result, Route};

use crate::alarm::now;
use crate::fork::Birth;
use crate::instruments::{Console, Prepared, counters};
use crate::link_layer::offer_from_env;
use crate::local::{Bell, Connection, Listener, Shared};
use crate::namespace::Namespace;
use crate::netlink::Network;
use crate::pollers::{self, HABITS};
use crate::random::Random;
use crate::udp::{Membership, News, OwnPort, Wire, WireLink};
use crate::wakers::Wakers;
use crate::{EventSignal, Region, directory, lock};

type HostLink = AnyLink<Host, WireLink>;

thread_local! {
    /// Where the thread last armed a completion queue.
    pub(crate) static ARMED_ON: Cell<Option<&'static Host>> = const { Cell::new(None) };
}

/// The engine's platform on Linux.
pub struct Host {
    birth: Birth,
    engine: OnceLock<&'static Arc<Engine<Host>>>,
    progress: Progress<Host>,
    pub(crate) wakers: Wakers<Host>,
    wire_dispatch: Mutex<Dispatch<Host>>,
    pub(crate) wire: OnceLock<Arc<Wire>>,
    pub(crate) network: Network,
    namespace: Arc<Namespace>,
    random: Random,
    /// The blocks that the wire must ask for. Its lock also keeps the wire from opening twice.
    blocks: Mutex<Vec<u16>>,
    pub(crate) following_network: Mutex<()>,
    pub(crate) console: Console,
    pub(crate) counts_added: counters::Added,
}

/// Holds a name in the host's directory, the membership of an IP multicast group, or a UDP port.
pub struct Claim(Held);

enum Held {
    Name(&'static Host, Arc<Listener>),
    Group { _membership: Membership },
    Service { _port: OwnPort },
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Held::Name(host, listener) = &self.0
            && !host.is_inherited()
        {
            host.wakers.switchboard.close(listener);
        }
    }
}

impl Host {
    /// Starts the engine of the calling thread's namespace. Its progress thread must follow.
    pub(crate) fn start(subnet: Option<Subnet>) -> Result<&'static Arc<Engine<Self>>> {
        let instruments = Prepared::from_env()?;
        let namespace = Arc::new(Namespace::current()?);
        let network = Network::open(&namespace)?;
        let interfaces = network.interfaces()?;
        let random = Random::default();
        let console = Console::open(&namespace, random.next())?;
        let host = Self {
            progress: Progress::default(),
            wakers: Wakers::new(
                network.monitor(),
                console.as_fd(),
                instruments.capture_identity(),
            )?,
            wire_dispatch: Mutex::default(),
            console,
            birth: Birth::now(),
            counts_added: counters::Added::default(),
            engine: OnceLock::new(),
            wire: OnceLock::new(),
            network,
            namespace,
            random,
            blocks: Mutex::default(),
            following_network: Mutex::default(),
        };
        let engine: &'static _ = Box::leak(Box::new(Arc::new(
            Engine::new(host).with_subnet(subnet).with_offer(offer_from_env()),
        )));
        engine.platform().engine.get_or_init(|| engine);
        instruments.install(engine);
        engine.set_interfaces(interfaces);
        Ok(engine)
    }

    /// The network namespace that it stands for.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// The link between hosts, once it is open.
    pub fn wire(&self) -> Option<&Arc<Wire>> {
        self.wire.get()
    }

    #[inline]
    pub(crate) fn engine(&self) -> &'static Arc<Engine<Self>> {
        self.engine.wait()
    }

    /// Brings the devices up to date with the interfaces.
    pub(crate) fn follow_network(&self) {
        let _only_thread = lock(&self.following_network);
        match self.network.changes() {
            Ok(Some(interfaces)) => self.engine().set_interfaces(interfaces),
            Ok(None) => {}
            Err(error) => tracing::error!("the devices may be out of date: {error}"),
        }
    }

    /// Removes the devices, and makes them anew.
    pub(crate) fn reset(&self) {
        let _only_thread = lock(&self.following_network);
        self.engine().set_interfaces(Vec::new());
        self.engine().set_interfaces(self.network.interfaces().unwrap_or_default());
    }

    /// Waits a moment for packets that the program has been told were sent.
    pub(crate) fn drain_wire(&self) {
        const PATIENCE: Duration = Duration::from_secs(1);
        let (Some(wire), engine) = (self.wire.get(), self.engine()) else { return };
        let deadline = now() + PATIENCE;
        wire.flush();
        while (wire.is_blocked() || engine.holds_datagrams()) && now() < deadline {
            if !Self::receive_from_wire(engine, true).worked {
                std::thread::sleep(Duration::from_micros(200));
            }
            engine.handle_timers();
        }
    }

    fn opened_wire(&self) -> Result<&Arc<Wire>> {
        if let Some(wire) = self.wire.get() {
            return Ok(wire);
        }
        let blocks = lock(&self.blocks);
        if let Some(wire) = self.wire.get() {
            return Ok(wire);
        }
        let wire = Wire::open(Arc::clone(&self.namespace))?;
        self.wakers.register_wire(&wire)?;
        let wire = self.wire.get_or_init(|| wire);
        self.wakers.watch_wire(wire);
        blocks.iter().for_each(|block| wire.adopt_block(*block));
        Ok(wire)
    }

    /// Breaks or mends something in this process, if faults are allowed.
    pub fn inject(&self, injection: Injection<'_>) -> Result<()> {
        self.engine().check_process()?;
        let _only_thread = lock(&self.following_network);
        self.engine().inject(injection)
    }
}

impl Platform for Host {
    type Memory = Region;
    type Link = HostLink;
    type Claim = Claim;
    type Signal = EventSignal;

    #[inline]
    fn now(&self) -> Instant {
        now()
    }

    fn wake_at(&self, deadline: Instant) {
        self.wakers.alarm.set(deadline);
    }

    fn random(&self) -> u64 {
        self.random.next()
    }

    fn signal(&self) -> Result<EventSignal> {
        EventSignal::new()
    }

    #[inline]
    fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    fn claim(&self, name: &str) -> Result<Option<Claim>> {
        let Some(socket) = directory::claim(&self.namespace, name)? else { return Ok(None) };
        let listener = self.wakers.switchboard.listen(socket)?;
        Ok(Some(Claim(Held::Name(self.engine().platform(), listener))))
    }

    fn is_claimed(&self, name: &str) -> Result<bool> {
        directory::is_claimed(&self.namespace, name)
    }

    fn claimed_names(&self, prefix: &str) -> Result<Vec<String>> {
        directory::claimed_names(&self.namespace, prefix)
    }

    fn was_sought(&self, claim: &Claim) -> bool {
        matches!(&claim.0, Held::Name(_, listener) if self.wakers.switchboard.was_sought(listener))
    }

    fn occupy_port(&self, space: PortSpace, port: u16) -> bool {
        self.namespace.occupy(u32::from(space as u16) << 16 | u32::from(port))
    }

    fn vacate_port(&self, space: PortSpace, port: u16) {
        self.namespace.vacate(u32::from(space as u16) << 16 | u32::from(port));
    }

    fn local_link(&self, name: &str) -> Result<Option<HostLink>> {
        let Some(socket) = directory::connect(&self.namespace, name)? else { return Ok(None) };
        let peer = self.wakers.switchboard.link(socket, self.random())?;
        Ok(Some(HostLink::Local(LocalLink::new(peer))))
    }

    fn open_wire(&self) -> Result<()> {
        self.opened_wire().map(drop)
    }

    fn adopt_block(&self, block: u16) {
        let mut blocks = lock(&self.blocks);
        blocks.push(block);
        if let Some(wire) = self.wire.get() {
            wire.adopt_block(block);
        }
    }

    fn adopt_service(&self, port: u16) -> Result<Claim> {
        Ok(Claim(Held::Service { _port: self.opened_wire()?.adopt_service(port) }))
    }

    fn standing(&self) -> Option<Standing> {
        self.wire.get().map(|wire| wire.standing())
    }

    fn wire_link(&self, flow: &Flow, gate: &Arc<Gate>) -> Result<HostLink> {
        self.opened_wire()?.link(flow, gate).map(HostLink::Wire)
    }

    fn knock(&self, flow: &Flow, port: u16) {
        self.wire.get().inspect(|wire| wire.knock(flow, port));
    }

    #[inline]
    fn flush(&self) {
        self.wire.get().inspect(|wire| wire.flush());
    }

    fn is_reading_wire(&self) -> bool {
        Wire::is_in_round()
    }

    #[inline]
    fn before_completions(&self) {
        self.wire.get().inspect(|wire| wire.flush_urgent());
    }

    fn wire_capacity(&self) -> u32 {
        self.wire.get().map_or(0, |wire| wire.receive_capacity().try_into().unwrap_or(u32::MAX))
    }

    fn join_group(&self, group: IpAddr, interface: u32) -> Result<Claim> {
        let _membership = self.opened_wire()?.join_group(group, interface)?;
        Ok(Claim(Held::Group { _membership }))
    }

    fn route(&self, source: Option<IpAddr>, destination: IpAddr, interface: u32) -> Result<Route> {
        self.network.route(source, destination, interface)
    }

    fn port_policy(&self) -> PortPolicy {
        self.network.port_policy()
    }

    fn may_bind_privileged_ports(&self) -> bool {
        self.network.may_bind_privileged_ports()
    }

    #[inline(always)]
    fn progress(engine: &Arc<Engine<Self>>, polling: bool) -> Poller {
        if let Some(wire) = engine.platform().wire.get() {
            if polling { wire.flush() } else { wire.flush_for_sleep() }
        }
        HABITS.with(|habits| {
            if habits.poller.get() == Poller::ANY {
                habits.poller.set(pollers::enrol());
            }
            ferroce_link::poll(engine, habits, polling);
            habits.poller.get()
        })
    }

    #[inline(always)]
    fn note_poll(&self, bytes: u32) {
        ferroce_link::note_poll(self, bytes);
    }

    fn idle<T>(&self, wait: impl FnOnce() -> T) -> T {
        let _open_to_signals = crate::shield::Shield::lower();
        wait()
    }

    fn deliver(engine: &Arc<Engine<Self>>, done: impl Fn() -> bool) {
        HABITS.with(|habits| ferroce_link::deliver(engine, habits, done));
    }

    fn expect_sleep(engine: &Arc<Engine<Self>>) {
        engine.platform().wire.get().inspect(|wire| wire.flush_for_sleep());
        ARMED_ON.set(Some(engine.platform().engine().platform()));
        HABITS.with(|habits| ferroce_link::hand_over(engine, habits));
    }

    fn spin(engine: &Arc<Engine<Self>>, done: impl FnMut() -> bool) -> bool {
        engine.platform().flush();
        HABITS.with(|habits| ferroce_link::spin(engine, habits, done))
    }

    fn invite(
        link: &HostLink,
        sender: u32,
        receiver: u32,
        signal: &EventSignal,
    ) -> Option<Arc<dyn Invitation>> {
        link.invite(sender, receiver, signal)
    }
}

impl System for Host {
    type Segment = Shared;
    type Socket = Connection;
    type Bell = Bell;

    const SPIN: Duration = ferroce_link::SPIN;

    #[inline(always)]
    fn shared(&self) -> &Progress<Self> {
        &self.progress
    }

    fn kick(&self) {
        self.wakers.kick();
    }

    fn ring(bell: &Bell, tokens: &AtomicU64) {
        bell.ring(tokens);
    }

    fn poll_timers(engine: &Arc<Engine<Self>>) {
        if engine.platform().wakers.alarm.take_due() && !engine.handle_data_timers() {
            engine.platform().kick();
        }
    }

    #[inline(never)]
    fn receive_from_wire(engine: &Arc<Engine<Self>>, woken: bool) -> Round {
        let host = engine.platform();
        let mut has_news = false;
        let worked = host.wire.get().is_some_and(|wire| {
            wire.receive(woken, |news| {
                has_news = true;
                match news {
                    News::Packets(inbox) => engine.receive(&mut lock(&host.wire_dispatch), inbox),
                    News::Closed(address, port) => engine.handle_closed_port(address, port),
                    News::Knock(address, port, is_open) => {
                        engine.handle_knock(address, port, is_open)
                    }
                    News::Room(number) => engine.resume(number),
                }
                engine.serve_turns();
            })
        });
        if has_news {
            engine.wake_readers();
        }
        // Whatever comes for a program that makes no calls is likely to be one-sided.
        Round { worked, one_sided: worked, ..Round::default() }
    }

    fn watch_wire(&self) {
        self.wire.get().inspect(|wire| self.wakers.watch_wire(wire));
    }

    fn handle_misdelivery(&self) {
        self.wire.get().inspect(|wire| wire.handle_misdelivery());
    }
}
