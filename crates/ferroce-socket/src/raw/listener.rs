//! A listener that completes handshakes by itself, as TCP's does.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use ferroce::cm::{Event, EventKind, Id, PeerOffer};

use super::connection::Shared;
use super::port::ip_address;
use super::service::{Enrolment, Handler, Line, Registry};
use super::{Connection, Error, Port, Readiness, Result, Settings, Waiters, Watch, failure, lock};

/// Requests are refused while this many connections wait to be accepted.
const BACKLOG: usize = 1024;

/// Dropping it closes the connections that were not accepted.
pub struct Listener {
    enrolment: Option<Enrolment>,
    backlog: Arc<Backlog>,
    id: Id,
    line: Arc<Line>,
}

struct Backlog {
    state: Mutex<State>,
    waiters: Waiters,
}

struct State {
    settings: Settings,
    /// By the token of their id.
    greeting: HashMap<usize, Arc<Shared>>,
    open: VecDeque<Arc<Shared>>,
    /// How many have been open in all.
    arrivals: u64,
    /// Why no more will come.
    ended: Option<Error>,
}

impl Listener {
    /// Starts to listen.
    pub fn start(port: &Port, settings: Settings) -> Result<Self> {
        let (greeting, open) = Default::default();
        let state = State { settings, greeting, open, arrivals: 0, ended: None };
        let backlog = Arc::new(Backlog { state: Mutex::new(state), waiters: Waiters::default() });
        let enrolment = port.line.enrol(backlog.clone());
        port.id.set_token(enrolment.token());
        port.id.listen(BACKLOG as u32)?;
        let (id, line) = (port.id.clone(), port.line.clone());
        Ok(Self { enrolment: Some(enrolment), backlog, id, line })
    }

    /// The address that it listens on.
    pub fn local_address(&self) -> Result<SocketAddr> {
        ip_address(self.id.local_address())
    }

    /// Changes the settings of the connections that are yet to come.
    pub fn set_settings(&self, settings: Settings) {
        lock(&self.backlog.state).settings = settings;
    }

    /// The next connection.
    pub fn accept(&self, watch: &mut Watch<'_>) -> Poll<Result<Connection>> {
        if self.line.is_inherited() {
            return Poll::Ready(Err(failure!(EBADF, "the listener belongs to the parent process")));
        }
        let mut state = lock(&self.backlog.state);
        match (state.open.pop_front(), &state.ended) {
            (Some(shared), _) => Poll::Ready(Ok(Connection::adopt(shared, &self.line))),
            (None, Some(error)) => Poll::Ready(Err(error.clone())),
            (None, None) => {
                watch.join(&self.backlog.waiters);
                Poll::Pending
            }
        }
    }

    /// What it is ready for. `watch` ends at the next change.
    pub fn readiness(&self, interest: Readiness, watch: &mut Watch<'_>) -> Readiness {
        let (state, mut readiness) = (lock(&self.backlog.state), Readiness::empty());
        readiness.set(Readiness::READ, !state.open.is_empty() || state.ended.is_some());
        readiness.set(Readiness::FAILED, state.ended.is_some());
        watch.join(&self.backlog.waiters);
        readiness.reported(interest)
    }

    /// A count that grows with each connection. `watch` ends at the next change.
    pub fn arrivals(&self, watch: &mut Watch<'_>) -> u64 {
        let state = lock(&self.backlog.state);
        watch.join(&self.backlog.waiters);
        state.arrivals
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.line.is_inherited() {
            return;
        }
        self.enrolment = None;
        let mut state = lock(&self.backlog.state);
        let (greeting, open) = (mem::take(&mut state.greeting), mem::take(&mut state.open));
        drop(state);
        greeting.into_values().chain(open).for_each(|shared| drop(self.line.adopt(&shared.id)));
        self.backlog.waiters.wake_all();
    }
}

impl State {
    fn answer(&self, id: &Id, request: &PeerOffer) -> Result<Arc<Shared>> {
        if self.greeting.len() + self.open.len() >= BACKLOG {
            return Err(failure!(ENOBUFS, "{BACKLOG} connections wait to be accepted"));
        }
        ip_address(id.peer_address())?;
        Shared::answer(id, request, self.settings)
    }
}

impl Handler for Backlog {
    fn handle_event(self: Arc<Self>, event: Event, registry: &mut Registry) {
        let (mut state, token) = (lock(&self.state), event.id.token());
        if let Some(shared) = state.greeting.remove(&token) {
            match shared.advance(event) {
                Ok(false) => drop(state.greeting.insert(token, shared)),
                Ok(true) => {
                    registry.reroute(&shared.id, shared.clone());
                    state.open.push_back(shared);
                    state.arrivals += 1;
                    self.waiters.wake_all();
                }
                Err(error) => {
                    tracing::info!("a connection failed before it was accepted: {error}");
                    registry.forget(&shared.id);
                }
            }
            return;
        }
        match event.into_result() {
            Ok(EventKind::ConnectRequest(id, request)) => match state.answer(&id, &request) {
                Ok(shared) => {
                    registry.route(&id, self.clone());
                    state.greeting.insert(id.token(), shared);
                }
                Err(error) => {
                    tracing::warn!("refusing a connection: {error}");
                    let _ = id.reject(&[]);
                }
            },
            Ok(_) => {}
            Err(error) => {
                state.ended = Some(error.into());
                self.waiters.wake_all();
            }
        }
    }
}
