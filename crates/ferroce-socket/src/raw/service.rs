//! The thread that acts for sockets while the program makes no calls.
//!
//! It holds the registry's lock while it acts. So once an [`Enrolment`] is dropped, the thread has
//! let go of the socket, and closing that frees its port at once. Handlers must never drop one,
//! but [retire](Registry::retire) it.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, mem, thread};

use ferroce::Backend;
use ferroce::cm::{Event, EventChannel, Id};
use ferroce_host::descriptor::Descriptor;
use ferroce_host::fork::PerProcess;
use ferroce_host::{Layer, before_goodbye};
use rustix::event::{EventfdFlags, epoll, eventfd};

use super::{Error, Result, lock};

/// What a source may do in one turn, before the others and the program get theirs.
pub const TURN: usize = 32;
/// How often streams are looked at while the process exits.
const EXIT_TICK: Duration = Duration::from_millis(1);
/// An exit gives up after this many ticks in which no peer has taken anything.
const EXIT_PATIENCE: u32 = 5000;
/// Or after this many with no report: a signal's handler may exit while its thread holds a lock.
const EXIT_SILENCE: u32 = 1000;
const NO_REPORT: u64 = u64::MAX;

static SERVICE: PerProcess<Mutex<Option<Arc<Service>>>> = PerProcess::new();

/// A descriptor, and what to do when it is readable.
pub trait Source: AsFd + Send + Sync {
    fn handle_input(&self, registry: &mut Registry);
}

/// What takes the events of the ids that have its token.
pub trait Handler: Send + Sync {
    fn handle_event(self: Arc<Self>, event: Event, registry: &mut Registry);

    /// The process is exiting. Gives how many requests a peer has yet to take.
    fn leave(&self) -> u32 {
        0
    }
}

/// All that the thread serves, by token.
#[derive(Default)]
pub struct Registry {
    last_token: usize,
    sources: HashMap<usize, Arc<dyn Source>>,
    handlers: HashMap<usize, Arc<dyn Handler>>,
    retired: Vec<Box<dyn Send>>,
}

pub struct Service {
    epoll: Descriptor,
    registry: Mutex<Registry>,
    /// Wakes the thread when the process exits.
    bell: Descriptor,
    is_leaving: AtomicBool,
    /// What the handlers last said that they owe.
    owed: AtomicU64,
}

/// Keeps a source or a handler in the registry.
pub struct Enrolment {
    service: Arc<Service>,
    token: usize,
}

/// An event channel that the thread reads. A listener shares its own with its connections.
pub struct Line {
    enrolment: Enrolment,
    pub channel: EventChannel,
}

impl Registry {
    /// Gives `id` a new token, whose events go to `handler`.
    pub fn route(&mut self, id: &Id, handler: Arc<dyn Handler>) {
        self.last_token += 1;
        id.set_token(self.last_token);
        self.reroute(id, handler);
    }

    pub fn reroute(&mut self, id: &Id, handler: Arc<dyn Handler>) {
        self.handlers.insert(id.token(), handler);
    }

    pub fn forget(&mut self, id: &Id) {
        self.handlers.remove(&id.token());
    }

    /// Drops `remains` once the lock is released.
    pub fn retire(&mut self, remains: Box<dyn Send>) {
        self.retired.push(remains);
    }
}

impl Service {
    /// This process's, which the first call starts.
    fn running() -> Result<Arc<Self>> {
        let mut slot = lock(SERVICE.get_or_init(Mutex::default));
        if let Some(service) = slot.as_ref() {
            return Ok(service.clone());
        }
        let failed = |error: io::Error| Error::system("starting the thread for sockets", error);
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        let epoll = epoll.map_err(|error| failed(error.into()))?;
        let bell = Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC)).and_then(|bell| {
            let once = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
            epoll::add(&epoll, &bell, epoll::EventData::new_u64(0), once).map(|()| bell)
        });
        let service = Arc::new(Self {
            epoll,
            registry: Mutex::default(),
            bell: bell.map_err(|error| failed(error.into()))?,
            is_leaving: false.into(),
            owed: NO_REPORT.into(),
        });
        before_goodbye(Layer::Sockets, Self::finish_streams);
        let theirs = service.clone();
        let builder = thread::Builder::new().name("ferroce-socket".into());
        ferroce_host::background::spawn(builder, move || theirs.run()).map_err(failed)?;
        Ok(slot.insert(service).clone())
    }

    /// At exit, no kernel takes over what is on its way. So this waits while peers are taking it.
    fn finish_streams() {
        let Some(service) = SERVICE.get().and_then(|it| it.try_lock().ok()?.clone()) else {
            return;
        };
        service.is_leaving.store(true, Release);
        let _ = rustix::io::write(&service.bell, &1_u64.to_ne_bytes());
        let (mut least, mut stalled, mut silent) = (NO_REPORT, 0, 0);
        while stalled < EXIT_PATIENCE && silent < EXIT_SILENCE {
            thread::sleep(EXIT_TICK);
            (stalled, silent) = match service.owed.swap(NO_REPORT, Relaxed) {
                0 => return,
                NO_REPORT => (stalled + 1, silent + 1),
                owed if owed >= least => (stalled + 1, 0),
                owed => {
                    least = owed;
                    (0, 0)
                }
            };
        }
        tracing::warn!("exiting before a stream's peer has confirmed the last bytes");
    }

    fn watch(self: &Arc<Self>, source: Arc<dyn Source>) -> Result<Enrolment> {
        let mut registry = lock(&self.registry);
        registry.last_token += 1;
        let token = registry.last_token;
        let data = epoll::EventData::new_u64(token as u64);
        epoll::add(&self.epoll, source.as_fd(), data, epoll::EventFlags::IN)
            .map_err(|error| Error::system("watching a socket", error))?;
        registry.sources.insert(token, source);
        Ok(Enrolment { service: self.clone(), token })
    }

    fn run(&self) {
        let (mut room, mut tick) = ([mem::MaybeUninit::uninit(); 64], None);
        loop {
            let events = match ferroce_host::system_call::epoll_wait(&self.epoll, &mut room, tick) {
                Ok(events) => events,
                Err(rustix::io::Errno::INTR) => &[],
                Err(error) => return tracing::error!("sockets can no longer connect: {error}"),
            };
            for event in events {
                self.act(|registry| {
                    let source = registry.sources.get(&(event.data.u64() as usize)).cloned();
                    source.inspect(|source| source.handle_input(registry));
                });
            }
            if self.is_leaving.load(Acquire) {
                tick = Some(EXIT_TICK);
                self.act(|registry| {
                    let owed = registry.handlers.values().map(|handler| u64::from(handler.leave()));
                    self.owed.store(owed.sum(), Relaxed);
                });
            }
        }
    }

    fn act(&self, action: impl FnOnce(&mut Registry)) {
        // A panic has been reported, and the other sockets still need the thread.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| {
            let mut registry = lock(&self.registry);
            action(&mut registry);
            let retired = mem::take(&mut registry.retired);
            drop(registry);
            drop(retired);
        }));
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        if self.service.epoll.is_inherited() {
            return;
        }
        let mut registry = lock(&self.service.registry);
        let removed = (registry.handlers.remove(&self.token), registry.sources.remove(&self.token));
        drop(registry);
        if let Some(source) = removed.1 {
            let _ = epoll::delete(&self.service.epoll, source.as_fd());
        }
    }
}

impl Line {
    pub fn new(backend: &Backend) -> Result<Self> {
        let channel = EventChannel::new(backend)?;
        Ok(Self { enrolment: Service::running()?.watch(Arc::new(channel.clone()))?, channel })
    }

    /// Whether this is a forked child's copy, whose locks may never be released.
    pub fn is_inherited(&self) -> bool {
        self.enrolment.service.epoll.is_inherited()
    }

    pub fn watch(&self, source: Arc<dyn Source>) -> Result<Enrolment> {
        self.enrolment.service.watch(source)
    }

    /// Has `handler` take the events of the ids that are given the enrolment's token.
    pub fn enrol(&self, handler: Arc<dyn Handler>) -> Enrolment {
        let mut registry = lock(&self.enrolment.service.registry);
        registry.last_token += 1;
        let token = registry.last_token;
        registry.handlers.insert(token, handler);
        Enrolment { service: self.enrolment.service.clone(), token }
    }

    /// Takes over the route of an id from the handler that made it.
    pub fn adopt(&self, id: &Id) -> Enrolment {
        Enrolment { service: self.enrolment.service.clone(), token: id.token() }
    }
}

impl Enrolment {
    pub fn token(&self) -> usize {
        self.token
    }
}

impl Source for EventChannel {
    fn handle_input(&self, registry: &mut Registry) {
        for _ in 0..TURN {
            let event = match self.poll() {
                Ok(Some(event)) => event,
                Ok(None) => return,
                Err(error) => return tracing::warn!("a socket has lost an event: {error}"),
            };
            if let Some(handler) = registry.handlers.get(&event.id.token()).cloned() {
                handler.handle_event(event, registry);
            }
        }
    }
}
