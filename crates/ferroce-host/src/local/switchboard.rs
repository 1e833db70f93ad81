//! The process's Unix sockets: the names that it holds, callers that have yet to speak, and links.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use ferroce_link::{Peer, System};
use ferroce_types::{Error, Result, ensure};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{Shutdown, SocketFlags};

use super::connection::{Connection, Credentials, has_hung_up};
use super::handshake::{self, Greeting};
use super::segment::Shared;
use crate::descriptor::Descriptor;
use crate::lock;

const FIRST_TOKEN: u64 = 16;
/// Links and silent callers together. Each link maps 4 MiB, and touches an eighth for each lane.
const MOST_CONNECTIONS: usize = 16384;
/// A caller speaks right after it connects, so more than this many silent ones mean no good.
const MOST_SILENT: usize = 128;

pub struct Switchboard<S: System> {
    epoll: Descriptor,
    next_token: AtomicU64,
    lines: Mutex<FxHashMap<u64, Line<S>>>,
    /// The link that this process sends on to each other one. Two that call each other at once
    /// have two links, and one way needs to stay on one of them to stay in order.
    by_process: Mutex<FxHashMap<i32, Arc<Peer<S>>>>,
    /// Listeners whose callers found no free descriptor.
    starved: Mutex<Vec<u64>>,
    /// The identity of the capture that this process writes, which each peer is told; or 0.
    capture: u64,
}

enum Line<S: System> {
    Listener(Arc<Listener>),
    Silent(Descriptor),
    Link(Arc<Peer<S>>),
}

/// A name that this process holds.
pub struct Listener {
    token: u64,
    /// The socket until it is closed, and whether anybody has called since that was last asked.
    state: Mutex<(Option<Descriptor>, bool)>,
}

impl<S: System<Segment = Shared, Socket = Connection>> Switchboard<S> {
    pub fn new(capture: u64) -> Result<Self> {
        let epoll = Descriptor::open(|| epoll::create(CreateFlags::CLOEXEC));
        Ok(Self {
            epoll: epoll.map_err(|error| Error::system("making an epoll set", error))?,
            next_token: FIRST_TOKEN.into(),
            lines: Mutex::default(),
            by_process: Mutex::default(),
            starved: Mutex::default(),
            capture,
        })
    }

    pub fn add(&self, source: impl AsFd, token: u64, flags: EventFlags) -> Result<()> {
        epoll::add(&self.epoll, source, EventData::new_u64(token), flags)
            .map_err(|error| Error::system("watching a descriptor", error))
    }

    /// Answers calls to a name, until it is [closed](Self::close).
    pub fn listen(&self, socket: Descriptor) -> Result<Arc<Listener>> {
        let token = self.new_token();
        let mut lines = lock(&self.lines);
        self.add(&socket, token, EventFlags::IN | EventFlags::ET)?;
        let listener = Arc::new(Listener { token, state: Mutex::new((Some(socket), false)) });
        lines.insert(token, Line::Listener(Arc::clone(&listener)));
        Ok(listener)
    }

    /// Gives a name up. Callers that wait are still answered, or they would think this process dead.
    pub fn close(&self, listener: &Listener) {
        if let Some(socket) = &lock(&listener.state).0 {
            let _ = rustix::net::shutdown(socket, Shutdown::Read);
            let _ = epoll::delete(&self.epoll, socket);
        }
        self.accept(listener);
        lock(&listener.state).0 = None;
        lock(&self.lines).remove(&listener.token);
    }

    /// Whether anybody has called a name since this was last asked.
    pub fn was_sought(&self, listener: &Listener) -> bool {
        self.accept(listener);
        std::mem::take(&mut lock(&listener.state).1)
    }

    /// The link to the process at the other end of a socket just connected.
    pub fn link(&self, socket: Descriptor, random: u64) -> Result<Arc<Peer<S>>> {
        let credentials = Credentials::of(&socket)?;
        let known = lock(&self.by_process).get(&credentials.process).cloned();
        match known.filter(|peer| !has_hung_up(peer.socket())) {
            Some(peer) => Ok(peer),
            None => {
                // A process that cannot be seen from here cannot be known again, so each look-up
                // has a link of its own.
                let is_private = credentials.process == 0;
                let (shared, key) = Shared::create(credentials.user)?;
                let connection = Connection::new(socket, credentials);
                let peer =
                    Arc::new(Peer::create(shared, connection, random, self.capture, is_private));
                handshake::greet(peer.socket(), &key, is_private)?;
                self.insert(Line::Link(Arc::clone(&peer)))?;
                Ok(self.first_link(peer))
            }
        }
    }

    /// Handles a readable socket. If it is a link's, that is returned for the caller to handle.
    pub fn handle(&self, token: u64) -> Option<Arc<Peer<S>>> {
        let mut lines = lock(&self.lines);
        match lines.get(&token)? {
            Line::Link(peer) => return Some(Arc::clone(peer)),
            Line::Listener(listener) => {
                let listener = Arc::clone(listener);
                drop(lines);
                self.accept(&listener);
            }
            Line::Silent(_) => {
                let Some(Line::Silent(socket)) = lines.remove(&token) else { return None };
                drop(lines);
                let _ = epoll::delete(&self.epoll, &socket);
                self.welcome(socket);
            }
        }
        None
    }

    /// Forgets a link whose peer has gone.
    pub fn remove(&self, token: u64, peer: &Arc<Peer<S>>) {
        let _ = epoll::delete(&self.epoll, peer.socket());
        lock(&self.lines).remove(&token);
        lock(&self.by_process).retain(|_, known| !Arc::ptr_eq(known, peer));
    }

    /// Tries again to answer the callers that found no free descriptor. Returns whether any is left.
    pub fn retry_starved(&self) -> bool {
        let starved = std::mem::take(&mut *lock(&self.starved));
        for token in starved {
            self.handle(token);
        }
        !lock(&self.starved).is_empty()
    }

    fn accept(&self, listener: &Listener) {
        let mut state = lock(&listener.state);
        let (Some(socket), sought) = &mut *state else { return };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        loop {
            // The greeting needs a second descriptor, and is lost without one.
            let spare = Descriptor::open(|| rustix::io::fcntl_dupfd_cloexec(&*socket, 0));
            match spare
                .and_then(|_spare| Descriptor::open(|| rustix::net::accept_with(&*socket, flags)))
            {
                Ok(caller) => {
                    *sought = true;
                    self.welcome(caller);
                }
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                    tracing::warn!("a local process must wait to be answered: {error}");
                    *sought = true;
                    let mut starved = lock(&self.starved);
                    if !starved.contains(&listener.token) {
                        starved.push(listener.token);
                    }
                    return;
                }
                Err(_) => return,
            }
        }
    }

    fn welcome(&self, socket: Descriptor) {
        let welcomed = handshake::welcome(socket).and_then(|greeting| match greeting {
            Greeting::Gone => Ok(()),
            Greeting::Silent(socket) => self.insert(Line::Silent(socket)),
            Greeting::Link { shared, connection, is_private } => {
                let peer = Arc::new(Peer::open(shared, connection, self.capture));
                self.insert(Line::Link(Arc::clone(&peer)))?;
                if !is_private {
                    self.first_link(peer);
                }
                Ok(())
            }
        });
        if let Err(error) = welcomed {
            tracing::warn!("refused a local link: {error}");
        }
    }

    /// The first live link to the peer's process, which is this one if there was none.
    fn first_link(&self, peer: Arc<Peer<S>>) -> Arc<Peer<S>> {
        let process = peer.socket().credentials().process;
        if process == 0 {
            return peer;
        }
        let mut by_process = lock(&self.by_process);
        let first = by_process.entry(process).or_insert_with(|| Arc::clone(&peer));
        if !Arc::ptr_eq(first, &peer) && has_hung_up(first.socket()) {
            *first = peer;
        }
        Arc::clone(first)
    }

    fn insert(&self, line: Line<S>) -> Result<()> {
        let token = self.new_token();
        let mut lines = lock(&self.lines);
        ensure!(
            lines.len() < MOST_CONNECTIONS,
            ENOMEM,
            "all {MOST_CONNECTIONS} local links are in use"
        );
        match &line {
            Line::Silent(socket) => {
                self.add(socket, token, EventFlags::IN)?;
                hang_up_on_the_longest_silent(&mut lines);
            }
            Line::Link(peer) => self.add(peer.socket(), token, EventFlags::IN)?,
            Line::Listener(_) => {}
        }
        lines.insert(token, line);
        Ok(())
    }

    fn new_token(&self) -> u64 {
        self.next_token.fetch_add(1, Ordering::Relaxed)
    }
}

/// Keeps callers that never speak from using up the program's descriptors.
fn hang_up_on_the_longest_silent<S: System>(lines: &mut FxHashMap<u64, Line<S>>) {
    let silent = || lines.iter().filter(|(_, line)| matches!(line, Line::Silent(_)));
    if silent().count() >= MOST_SILENT
        && let Some(oldest) = silent().map(|(token, _)| *token).min()
    {
        tracing::warn!("hung up on a local process that connected and said nothing");
        lines.remove(&oldest);
    }
}

impl<S: System> AsFd for Switchboard<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use rustix::net::{AddressFamily, SocketType, socketpair};

    use super::*;

    #[test]
    fn only_so_many_silent_callers_are_kept() {
        let switchboard = Switchboard::<crate::Host>::new(0).unwrap();
        let call = |_| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let (caller, callee) =
                socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap();
            switchboard.welcome(callee.into());
            caller
        };
        let callers: Vec<_> = (0..MOST_SILENT + 5).map(call).collect();
        assert_eq!(lock(&switchboard.lines).len(), MOST_SILENT);
        assert_eq!(rustix::io::read(callers.last().unwrap(), &mut [0]), Err(Errno::AGAIN));
    }
}
