//! Datagram sockets.

mod lane;
mod state;
mod udp;

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::Duration;

use ferroce::Backend;
use ferroce::cm::Event;

use self::lane::Lane;
use self::state::{Sent, State};
use self::udp::{Udp, canonical};
use super::service::{Enrolment, Handler, Line, Registry, Source};
use super::wait::rearm;
use super::{
    MOST_PAYLOAD, Readiness, Reading, Result, Settings, Waiters, Watch, block_on, failure, lock,
};

/// The longest that a close waits for the device to send what it was given.
const LINGER: Duration = Duration::from_secs(1);

/// A datagram socket. Its descriptor is the UDP socket's, for options.
pub struct Datagram {
    // First, so that the service thread lets go before the rest is freed.
    _enrolments: [Enrolment; 2],
    shared: Arc<Shared>,
    line: Line,
}

struct Shared {
    udp: Udp,
    state: Mutex<State>,
    waiters: Waiters,
}

/// A datagram that was read.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// Its whole length, which may be more than was copied.
    pub length: usize,
    /// Its sender.
    pub source: SocketAddr,
}

impl Datagram {
    /// One with no address.
    pub fn new(backend: &Backend, is_ipv6: bool, settings: Settings) -> Result<Self> {
        let line = Line::new(backend)?;
        let state = Mutex::new(State::new(line.channel.clone(), settings));
        let shared =
            Arc::new(Shared { udp: Udp::new(is_ipv6)?, state, waiters: Waiters::default() });
        let enrolments = [line.enrol(shared.clone()), line.watch(shared.clone())?];
        lock(&shared.state).token = enrolments[0].token();
        Ok(Self { _enrolments: enrolments, shared, line })
    }

    /// Gives it an address and a port, which are UDP's too.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.shared.udp.bind(address)
    }

    /// Makes `peer` the only one.
    pub fn connect(&self, peer: SocketAddr) -> Result<()> {
        let (mut state, peer) = (self.state()?, canonical(peer));
        state.meet(&self.shared.udp, peer)?;
        self.shared.udp.connect(peer)?;
        state.connected = Some(peer);
        self.shared.waiters.wake_all();
        Ok(())
    }

    /// Its own address.
    pub fn local_address(&self) -> Result<SocketAddr> {
        self.shared.udp.local_address()
    }

    /// The address that it is connected to.
    pub fn peer_address(&self) -> Result<SocketAddr> {
        let peer = self.state()?.connected.map(|peer| self.shared.udp.outward(peer));
        peer.ok_or_else(|| failure!(ENOTCONN, "the socket is not connected"))
    }

    /// Changes the settings of the queues that are yet to be made.
    pub fn set_settings(&self, settings: Settings) {
        lock(&self.shared.state).settings = settings;
    }

    /// Sends to `peer`, or to the address that it is connected to.
    pub fn send(
        &self,
        payload: &[u8],
        peer: Option<SocketAddr>,
        watch: &mut Watch<'_>,
    ) -> Poll<Result<()>> {
        let (mut state, udp, length) = (self.state()?, &self.shared.udp, payload.len());
        if length > MOST_PAYLOAD {
            Err(failure!(EMSGSIZE, "a datagram has at most {MOST_PAYLOAD} bytes, not {length}"))?;
        }
        let peer = peer.map(canonical).or(state.connected);
        let peer = peer.ok_or_else(|| failure!(EDESTADDRREQ, "name a peer, or connect first"))?;
        loop {
            let lanes = state.lanes.len();
            let sent = state.send(udp, payload, peer);
            if state.lanes.len() > lanes {
                self.shared.waiters.wake_all();
            }
            match sent? {
                Sent::Gone => return Poll::Ready(Ok(())),
                Sent::LaneIsFull if self.wait(&mut state, watch, can_send)? => {}
                Sent::LaneIsFull => return Poll::Pending,
                Sent::UdpIsFull => {
                    let fd = udp.as_fd().as_raw_fd();
                    watch.add(libc::pollfd { fd, events: libc::POLLOUT, revents: 0 });
                    return Poll::Pending;
                }
            }
        }
    }

    /// Copies as much of the next datagram as fits.
    pub fn receive(
        &self,
        into: &mut [u8],
        reading: Reading,
        watch: &mut Watch<'_>,
    ) -> Poll<Result<Received>> {
        let mut state = self.state()?;
        self.wait(&mut state, watch, |state| state.front().is_some())?;
        let Some((source, payload)) = state.front() else { return Poll::Pending };
        let (length, copied) = (payload.len(), payload.len().min(into.len()));
        into[..copied].copy_from_slice(&payload[..copied]);
        if let Reading::Consume = reading {
            state.pop_front()?;
        }
        Poll::Ready(Ok(Received { length, source: self.shared.udp.outward(source) }))
    }

    /// What it is ready for. If that is nothing of `interest`, `watch` ends at the next change.
    pub fn readiness(&self, interest: Readiness, watch: &mut Watch<'_>) -> Readiness {
        let of = |state: &State| {
            let mut readiness = Readiness::empty();
            readiness.set(Readiness::READ, state.front().is_some());
            readiness.set(Readiness::WRITE, can_send(state));
            readiness & interest
        };
        let readiness = self.state().and_then(|mut state| {
            self.advance(&mut state)?;
            self.wait(&mut state, watch, |state| !of(state).is_empty())?;
            Ok(of(&state))
        });
        readiness.unwrap_or(Readiness::FAILED)
    }

    /// A count that grows with each datagram. `watch` ends at the next change.
    pub fn arrivals(&self, watch: &mut Watch<'_>) -> u64 {
        let Ok(mut state) = self.state() else { return 0 };
        // `readiness` reports a failure.
        let _ = self.wait(&mut state, watch, |_| false);
        state.arrivals
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        if self.line.is_inherited() {
            return Err(failure!(EBADF, "the socket belongs to the parent process"));
        }
        Ok(lock(&self.shared.state))
    }

    fn advance(&self, state: &mut State) -> Result<()> {
        if state.advance(&self.shared.udp)? {
            self.shared.waiters.wake_all();
        }
        Ok(())
    }

    /// Whether `ready` holds. If it does not, `watch` ends at the next change.
    fn wait(
        &self,
        state: &mut State,
        watch: &mut Watch<'_>,
        ready: impl Fn(&State) -> bool,
    ) -> Result<bool> {
        if ready(state) {
            return Ok(true);
        }
        if watch.will_sleep() {
            for lane in &state.lanes {
                rearm(&lane.completions)?;
                watch.add_readable(lane.completions.channel().as_fd());
            }
        }
        self.advance(state)?;
        watch.join(&self.shared.waiters);
        Ok(ready(state))
    }
}

impl AsFd for Datagram {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.udp.as_fd()
    }
}

impl Drop for Datagram {
    fn drop(&mut self) {
        if self.line.is_inherited() {
            return;
        }
        let is_idle = |state: &State| state.lanes.iter().all(Lane::is_idle);
        let settled = block_on(Some(LINGER), "the last datagrams to leave", |watch| {
            let is_idle = self.wait(&mut lock(&self.shared.state), watch, is_idle)?;
            if is_idle { Poll::Ready(Ok(())) } else { Poll::Pending }
        });
        if let Err(error) = settled {
            tracing::info!("closing a datagram socket: {error}");
        }
        self.shared.waiters.wake_all();
    }
}

fn can_send(state: &State) -> bool {
    state.lanes.iter().all(Lane::can_send)
}

impl AsFd for Shared {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }
}

impl Source for Shared {
    fn handle_input(&self, _: &mut Registry) {
        lock(&self.state).handle_udp(&self.udp);
        self.waiters.wake_all();
    }
}

impl Handler for Shared {
    fn handle_event(self: Arc<Self>, event: Event, _: &mut Registry) {
        if let Err(error) = lock(&self.state).handle_event(event) {
            tracing::warn!("datagrams to a peer stay on UDP: {error}");
        }
    }
}
