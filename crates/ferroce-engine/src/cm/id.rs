//! Ids: their life, addresses and channel.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use ferroce_check::{Kind, Object};
use ferroce_cm::{Addresses, Driving, EventDetail, IdOption};
use ferroce_transport::pause;
use ferroce_types::cm::{Address, Ece, EventKind, PathRecord, PortSpace};
use ferroce_types::{QpType, Result, error};

use super::channel::Queued;
use super::event::Outstanding;
use super::multicast::Group;
use super::world::World;
use super::{Channel, Session};
use crate::{Device, Engine, Platform, QueuePair};

/// One end of a connection, a listener, or a user of datagrams (`rdma_cm_id`).
///
/// It lives until [`destroy`](Self::destroy) is called, or its channel is destroyed.
pub struct Id<P: Platform> {
    engine: Arc<Engine<P>>,
    pub(super) key: ferroce_cm::Id,
    space: PortSpace,
    qp_type: QpType,
    token: AtomicU64,
    destroyed: AtomicBool,
    /// How many of its events are in its channel, or are being read.
    pub(super) unread: AtomicUsize,
    pub(super) outstanding: Outstanding,
}

/// The part of an id that the manager's lock guards.
pub(super) struct Entry<P: Platform> {
    pub id: Arc<Id<P>>,
    pub channel: Arc<Channel<P>>,
    pub queue_pair: Option<Arc<QueuePair<P>>>,
    pub driving: Driving,
    pub local_ece: Ece,
    pub remote_ece: Ece,
    /// Whether a response became a connection error. The connection's end is then no news.
    pub failed_to_connect: bool,
    pub groups: Vec<Group<P>>,
    pub joins: u64,
}

/// Where an id stands.
#[derive(Clone)]
pub struct Location {
    /// Its addresses and its peer's.
    pub addresses: Addresses,
    /// Its device, if it has one that is still there.
    pub device: Option<Arc<Device>>,
    /// Its paths: none, the primary, or that and the alternate.
    pub paths: Vec<PathRecord>,
}

impl<P: Platform> Entry<P> {
    pub fn new(
        engine: &Arc<Engine<P>>,
        key: ferroce_cm::Id,
        channel: &Arc<Channel<P>>,
        space: PortSpace,
        qp_type: QpType,
    ) -> Self {
        let id = Arc::new(Id {
            engine: Arc::clone(engine),
            key,
            space,
            qp_type,
            token: AtomicU64::new(0),
            destroyed: AtomicBool::new(false),
            unread: AtomicUsize::new(0),
            outstanding: Outstanding::default(),
        });
        channel.admit(&id);
        Self {
            id,
            channel: Arc::clone(channel),
            queue_pair: None,
            driving: Driving::default(),
            local_ece: Ece::default(),
            remote_ece: Ece::default(),
            failed_to_connect: false,
            groups: Vec::new(),
            joins: 0,
        }
    }

    fn move_to(&mut self, channel: &Arc<Channel<P>>) {
        self.channel.dismiss(&self.id, 0);
        self.channel = Arc::clone(channel);
        channel.admit(&self.id);
    }
}

impl<P: Platform> Id<P> {
    /// Makes an id in `engine`'s namespace. `qp_type` counts only in the IB port space.
    pub fn new(
        engine: &Arc<Engine<P>>,
        channel: &Arc<Channel<P>>,
        space: PortSpace,
        qp_type: QpType,
    ) -> Result<Arc<Self>> {
        channel.check()?;
        engine.cm.call(engine, |Session { machine, entries, .. }| {
            let key = machine.create_id(space, qp_type)?;
            let entry = Entry::new(engine, key, channel, space, machine.qp_type(key)?);
            let id = Arc::clone(&entry.id);
            entries.insert(key, entry);
            id.introduce();
            Ok(id)
        })
    }

    /// Tells the checker that the program now has it.
    pub(super) fn introduce(&self) {
        self.engine.check(|checker| checker.add(Object::of(self), Kind::Id, []));
    }

    /// The engine that it belongs to.
    pub fn engine(&self) -> &Arc<Engine<P>> {
        &self.engine
    }

    /// Its port space.
    pub fn space(&self) -> PortSpace {
        self.space
    }

    /// The type that its queue pair must have.
    pub fn qp_type(&self) -> QpType {
        self.qp_type
    }

    /// What [`set_token`](Self::set_token) stored; 0 at first, in a request's id too.
    pub fn token(&self) -> u64 {
        self.token.load(std::sync::atomic::Ordering::Acquire)
    }

    /// Stores a number by which the caller knows this id.
    pub fn set_token(&self, token: u64) {
        self.token.store(token, std::sync::atomic::Ordering::Release);
    }

    /// Whether it has been destroyed.
    pub fn is_destroyed(&self) -> bool {
        self.destroyed.load(Relaxed)
    }

    /// Changes a setting.
    pub fn set_option(&self, option: IdOption) -> Result<()> {
        self.with(|machine, world, _| machine.set_option(world, self.key, option))
    }

    /// Gives it an address and a port. Port 0 picks a free one.
    pub fn bind(&self, address: Address) -> Result<()> {
        self.with(|machine, world, _| machine.bind(world, self.key, address))?;
        // A server that lets us pick its port may announce it just before it listens, which on
        // Linux takes no time. So the slow part of listening is done now; `listen` reports failure.
        if matches!(address, Address::Ip(ip) if ip.ip().is_unspecified() && ip.port() == 0) {
            let _ = self.engine().platform().open_wire();
        }
        Ok(())
    }

    /// Starts to take requests, of which `backlog` may wait unread.
    pub fn listen(&self, backlog: i32) -> Result<()> {
        self.with(|machine, world, _| machine.listen(world, self.key, backlog))
    }

    /// Finds the device and source address for `destination`. An event follows.
    pub fn resolve_address(&self, source: Option<Address>, destination: Address) -> Result<()> {
        self.with(|machine, world, _| machine.resolve_address(world, self.key, source, destination))
    }

    /// Finds the path. An event follows.
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        self.with(|machine, world, _| {
            if let Some(Address::Ip(destination)) = machine.addresses(self.key)?.destination
                && self.engine.subnet().is_none()
            {
                self.engine.admit(|limits| limits.destination(destination.ip()))?;
            }
            machine.resolve_route(world, self.key, timeout)
        })
    }

    /// Its addresses, device and paths.
    pub fn location(&self) -> Result<Location> {
        self.with(|machine, _, _| {
            let addresses = machine.addresses(self.key)?;
            let device = self.engine.device_for_id(&addresses, self.qp_type);
            Ok(Location { addresses, device, paths: machine.paths(self.key)? })
        })
    }

    /// Queues an event of the caller's own.
    pub fn write_event(&self, kind: EventKind, status: i32, argument: u64) -> Result<()> {
        self.with(|_, _, entry| {
            let event = ferroce_cm::Event {
                id: self.key,
                listener: None,
                kind,
                status,
                detail: EventDetail::None,
                private_data: Vec::new(),
                ece: Ece::default(),
                cause: None,
            };
            entry.channel.push(Arc::clone(&entry.id), None, event, argument);
            entry.channel.announce();
            Ok(())
        })
    }

    /// Moves it and its unread events to `channel`, then waits until those that have been read
    /// are acknowledged.
    pub fn migrate(&self, channel: &Arc<Channel<P>>) -> Result<()> {
        self.start_migration(channel)?;
        self.finish_migration();
        Ok(())
    }

    /// The moving half of [`migrate`](Self::migrate).
    pub fn start_migration(&self, channel: &Arc<Channel<P>>) -> Result<()> {
        channel.check()?;
        self.engine.cm.call(&self.engine, |Session { entries, .. }| {
            let entry = entries.get_mut(&self.key).ok_or_else(|| self.gone())?;
            let ours = |queued: &Queued<P>| {
                std::ptr::eq(&**queued.listener.as_ref().unwrap_or(&queued.id), self)
                    && !queued.id.is_destroyed()
            };
            let events = entry.channel.extract(ours);
            entry.move_to(channel);
            for Queued { id, listener, event, argument } in events {
                if let Some(request) = entries.get_mut(&id.key).filter(|_| listener.is_some()) {
                    request.move_to(channel);
                }
                channel.push(id, listener, event, argument);
            }
            channel.announce();
            Ok(())
        })
    }

    /// The waiting half of [`migrate`](Self::migrate).
    pub fn finish_migration(&self) {
        self.await_acknowledgements("migration", None);
    }

    /// Tells the peer, discards the unread events, and waits until those that have been read are
    /// acknowledged. A listener's include its connection requests. The queue pair lives on.
    pub fn destroy(&self) -> Result<()> {
        if !self.engine.platform().is_inherited() {
            self.close_after_watcher()?;
            self.engine.ended(self, Ok(true))?;
            self.await_acknowledgements("destruction", None);
        }
        Ok(())
    }

    /// On Linux the calls that lead up to a destruction take long enough for another thread to read
    /// the last event, and programs such as rping rely on it.
    fn close_after_watcher(&self) -> Result<()> {
        let attempt = |session: Session<'_, P>| {
            let entry = session.entries.get(&self.key).filter(|_| self.unread.load(Relaxed) > 0);
            let must_wait = entry.is_some_and(|entry| entry.channel.is_about_to_be_read());
            Ok((!must_wait).then(|| self.remove(session)))
        };
        let mut tries = 0;
        while self.engine.cm.call(&self.engine, attempt)?.is_none() {
            pause(tries);
            tries += 1;
        }
        Ok(())
    }

    pub(super) fn close(&self) -> Result<()> {
        self.engine.cm.call(&self.engine, |session| {
            self.remove(session);
            Ok(())
        })
    }

    fn remove(&self, Session { machine, entries, mut world, .. }: Session<'_, P>) {
        // After the engine's shutdown the machine no longer knows the id.
        let requests = machine.destroy_id(&mut world, self.key).unwrap_or_default();
        for key in requests.into_iter().chain([self.key]) {
            let Some(Entry { id, channel, groups, .. }) = entries.remove(&key) else {
                continue;
            };
            groups.into_iter().for_each(Group::detach);
            self.engine.unwatch_peer(key);
            id.destroyed.store(true, Relaxed);
            channel.dismiss(&id, id.unread.load(Relaxed));
        }
    }

    /// Does `work` under the manager's lock.
    pub(super) fn with<T>(
        &self,
        work: impl FnOnce(&mut ferroce_cm::Manager, &mut World<'_, P>, &mut Entry<P>) -> Result<T>,
    ) -> Result<T> {
        self.engine.cm.call(&self.engine, |Session { machine, entries, mut world, .. }| {
            work(machine, &mut world, entries.get_mut(&self.key).ok_or_else(|| self.gone())?)
        })
    }

    fn gone(&self) -> ferroce_types::Error {
        error!(ENOENT, "{self} has been destroyed")
    }
}

impl<P: Platform> fmt::Display for Id<P> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "id {}", self.key.0)
    }
}
