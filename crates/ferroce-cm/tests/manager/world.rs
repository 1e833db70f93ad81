//! A client and a server, joined by a network that a test can tamper with.

use std::net::SocketAddr;
use std::time::Duration;

use ferroce_cm::{Event, Id, IdOption, Incoming, Manager, Offer};
use ferroce_types::cm::{Address, ConnectionParameters, EventKind, PortSpace};
use ferroce_types::{Errno, Instant, QpAttributes, QpMask, QpState, QpType, Result};
use ferroce_wire::mad::{CmMad, Message};

use crate::host::{Host, Packet, random};

pub const SERVER: &str = "198.18.0.2:7471";
pub const ANY: &str = "0.0.0.0:7471";
pub const TIMED_OUT: i32 = -110;

pub fn address(text: &str) -> Address {
    Address::Ip(text.parse().unwrap())
}

pub fn ip(address: Option<Address>) -> SocketAddr {
    let Some(Address::Ip(address)) = address else { panic!("{address:?} is not an IP address") };
    address
}

#[track_caller]
pub fn errno<T: std::fmt::Debug>(result: Result<T>) -> Errno {
    let error = result.unwrap_err();
    assert!(!error.cause().is_empty());
    error.errno()
}

pub fn offer(qp_number: u32, private_data: &[u8]) -> Offer<'_> {
    let parameters = ConnectionParameters {
        responder_resources: 1,
        initiator_depth: 1,
        retry_count: 7,
        rnr_retry_count: 7,
        qp_number,
        ..ConnectionParameters::default()
    };
    Offer { parameters, private_data, ..Offer::default() }
}

impl Packet {
    pub fn message(&self) -> Message {
        CmMad::parse(&self.mad).unwrap().message
    }

    pub fn edit(mut self, change: impl FnOnce(&mut Message)) -> Self {
        let mut mad = CmMad::parse(&self.mad).unwrap();
        change(&mut mad.message);
        self.mad = mad.emit();
        self
    }
}

pub struct Process {
    pub manager: Manager,
    pub host: Host,
    last_qp: u32,
}

/// Calls a manager's method with its process's environment.
#[macro_export]
macro_rules! call {
    ($process:expr, $method:ident($($argument:expr),*)) => {
        $process.manager.$method(&mut $process.host, $($argument),*)
    };
}

impl Process {
    pub fn new(host: u8, block: u16) -> Self {
        Self {
            manager: Manager::default(),
            host: Host::new(host, block),
            last_qp: u32::from(block) << 20,
        }
    }

    pub fn id(&mut self, space: PortSpace) -> Id {
        self.manager.create_id(space, QpType::Rc).unwrap()
    }

    pub fn bind(&mut self, options: &[IdOption], at: &str) -> Result<Id> {
        let id = self.id(PortSpace::Tcp);
        options.iter().try_for_each(|&option| call!(self, set_option(id, option)))?;
        call!(self, bind(id, address(at))).map(|()| id)
    }

    pub fn listen(&mut self, space: PortSpace, at: &str, backlog: i32) -> Id {
        let id = self.id(space);
        self.listen_on(id, at, backlog);
        id
    }

    pub fn listen_on(&mut self, id: Id, at: &str, backlog: i32) {
        call!(self, bind(id, address(at))).unwrap();
        call!(self, listen(id, backlog)).unwrap();
    }

    pub fn resolve(&mut self, id: Id, to: &str) {
        call!(self, resolve_address(id, None, address(to))).unwrap();
        self.expect(EventKind::AddressResolved, 0);
        call!(self, resolve_route(id, Duration::from_secs(2))).unwrap();
        self.expect(EventKind::RouteResolved, 0);
    }

    pub fn resolved(&mut self, space: PortSpace, to: &str) -> Id {
        let id = self.id(space);
        self.resolve(id, to);
        id
    }

    pub fn offer(&mut self) -> Offer<'static> {
        self.last_qp += 1;
        offer(self.last_qp, &[])
    }

    pub fn connect(&mut self, space: PortSpace, to: &str) -> Id {
        let (id, offer) = (self.resolved(space, to), self.offer());
        call!(self, connect(id, &offer)).unwrap();
        id
    }

    pub fn accept(&mut self, id: Id) -> Result<()> {
        let offer = self.offer();
        call!(self, accept(id, &offer))
    }

    pub fn attributes(&mut self, id: Id, state: QpState) -> (QpAttributes, QpMask) {
        call!(self, qp_attributes(id, state)).unwrap()
    }

    pub fn source(&self, id: Id) -> SocketAddr {
        ip(self.manager.addresses(id).unwrap().source)
    }

    #[track_caller]
    pub fn expect(&mut self, kind: EventKind, status: i32) -> Event {
        let event = self.manager.poll_event().expect("an event is due");
        assert_eq!((event.kind, event.status), (kind, status), "{event:?}");
        assert!(status == 0 || event.cause.is_some());
        event
    }

    /// Reads a connection request.
    #[track_caller]
    pub fn request(&mut self) -> Event {
        let event = self.expect(EventKind::ConnectRequest, 0);
        self.manager.handle_request_read(event.id);
        event
    }

    #[track_caller]
    pub fn expect_nothing(&mut self) {
        assert_eq!(self.manager.poll_event(), None);
    }

    /// Takes the one packet that it has sent off the network.
    #[track_caller]
    pub fn sent(&mut self) -> Packet {
        assert_eq!(self.host.outbox.len(), 1);
        self.host.outbox.remove(0)
    }

    pub fn receive(&mut self, packet: &Packet) -> Result<()> {
        let Packet { mad, flow, local, .. } = packet;
        call!(self, handle_mad(&Incoming { mad, flow: *flow, local: *local }))
    }
}

pub struct World {
    pub client: Process,
    pub server: Process,
    /// Percentages of packets.
    pub loss: u64,
    pub duplication: u64,
    pub seed: u64,
    /// The name and time, in milliseconds, of each MAD that was sent.
    pub log: Vec<(&'static str, u64)>,
}

impl World {
    pub fn new() -> Self {
        Self::with_client(Process::new(3, 3))
    }

    pub fn on_one_host() -> Self {
        let mut world = Self::with_client(Process::new(2, 3));
        world.client.host.local_server = Some(2);
        world
    }

    fn with_client(client: Process) -> Self {
        Self {
            client,
            server: Process::new(2, 2),
            loss: 0,
            duplication: 0,
            seed: 0,
            log: Vec::new(),
        }
    }

    pub fn milliseconds(&self) -> u64 {
        self.client.host.now.0 / 1_000_000
    }

    /// Delivers packets until there are none, and returns their names.
    pub fn deliver(&mut self) -> Vec<&'static str> {
        let (start, now) = (self.log.len(), self.milliseconds());
        let (mut from, mut to) = (&mut self.client, &mut self.server);
        while !(from.host.outbox.is_empty() && to.host.outbox.is_empty()) {
            for packet in std::mem::take(&mut from.host.outbox) {
                self.log.push((packet.message().name(), now));
                for _ in 0..1 + u8::from(random(&mut self.seed) % 100 < self.duplication) {
                    if random(&mut self.seed) % 100 >= self.loss {
                        _ = to.receive(&packet);
                    }
                }
            }
            std::mem::swap(&mut from, &mut to);
        }
        self.log[start..].iter().map(|&(name, _)| name).collect()
    }

    pub fn deadline(&self) -> Option<Instant> {
        [&self.client, &self.server].iter().filter_map(|side| side.manager.poll_timeout()).min()
    }

    /// Jumps to the next deadline, and delivers what that sends.
    pub fn step(&mut self) -> Vec<&'static str> {
        let deadline = self.deadline().expect("a timer is running");
        for side in [&mut self.client, &mut self.server] {
            side.host.now = deadline;
            call!(side, handle_timeout());
        }
        self.deliver()
    }

    /// Runs until no packet or timer is left.
    pub fn settle(&mut self) {
        self.deliver();
        while self.deadline().is_some() {
            self.step();
        }
    }

    /// A client whose request the server has read. Returns both ids.
    pub fn request(&mut self, space: PortSpace, to: &str) -> (Id, Id) {
        let client = self.client.connect(space, to);
        self.deliver();
        (client, self.server.request().id)
    }

    /// Goes on to the client's connection response.
    pub fn respond(&mut self, to: &str) -> (Id, Id) {
        let (client, server) = self.request(PortSpace::Tcp, to);
        self.server.accept(server).unwrap();
        self.deliver();
        self.client.expect(EventKind::ConnectResponse, 0);
        (client, server)
    }

    pub fn establish(&mut self, to: &str) -> (Id, Id) {
        let (client, server) = self.respond(to);
        call!(self.client, establish(client)).unwrap();
        self.deliver();
        self.server.expect(EventKind::Established, 0);
        (client, server)
    }

    pub fn listening(mut self) -> Self {
        self.server.listen(PortSpace::Tcp, ANY, 0);
        self
    }

    /// Connects, and expects a refusal.
    #[track_caller]
    pub fn expect_rejection(&mut self, space: PortSpace, to: &str, reason: i32) {
        self.client.connect(space, to);
        self.deliver();
        assert_eq!(self.client.expect(EventKind::Rejected, reason).private_data.len(), 148);
        self.server.expect_nothing();
    }
}
