//! What an rsocket's handle stands for.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ferroce::cm::Id;
use ferroce_socket::raw::{Connection, Datagram, Listener, Port, Readiness, Waiters, Watch, lock};
use ferroce_types::{Result, bail};

use super::options::Options;
use super::turn::Turn;

pub struct Socket {
    /// Tells it from a later socket with its number.
    pub serial: u64,
    /// Empty until a stream socket listens or connects.
    pub role: OnceLock<Role>,
    /// That of a stream socket which was not accepted.
    pub port: Option<Port>,
    pub is_ipv6: bool,
    /// What `F_SETFL` set.
    pub status_flags: AtomicI32,
    /// What `F_SETFD` set.
    pub descriptor_flags: AtomicI32,
    /// Microseconds by [`Direction`], or 0 for no limit.
    pub timeouts: [AtomicU64; 2],
    /// By [`Direction`].
    pub turns: [Arc<Turn>; 2],
    /// Also held while the role is chosen.
    pub options: Mutex<Options>,
    /// Those who wait for it to get a role.
    pub waiters: Waiters,
}

pub enum Role {
    Listener(Listener),
    Stream(Connection),
    Datagram(Datagram),
}

#[derive(Clone, Copy)]
pub enum Direction {
    In,
    Out,
}

impl Role {
    /// Takes on the options that can still change.
    pub fn apply(&self, options: &Options) {
        match self {
            Self::Listener(listener) => listener.set_settings(options.settings),
            Self::Datagram(datagram) => datagram.set_settings(options.settings),
            Self::Stream(connection) => {
                connection.set_ends_at_exit(options.linger != Some(Duration::ZERO));
            }
        }
    }
}

impl Socket {
    pub fn new(port: Option<Port>, role: Option<Role>, is_ipv6: bool, options: Options) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        role.iter().for_each(|role| role.apply(&options));
        Self {
            serial: SERIALS.fetch_add(1, Relaxed),
            turns: Default::default(),
            role: role.map(OnceLock::from).unwrap_or_default(),
            port,
            is_ipv6,
            status_flags: 0.into(),
            descriptor_flags: 0.into(),
            timeouts: Default::default(),
            options: Mutex::new(options),
            waiters: Waiters::default(),
        }
    }

    /// Gives it a role, if it has none.
    pub fn assume(&self, make: impl FnOnce(&Port, &Options) -> Result<Role>) -> Result<()> {
        let options = lock(&self.options);
        if let (None, Some(port)) = (self.role.get(), &self.port) {
            let role = make(port, &options)?;
            role.apply(&options);
            let _ = self.role.set(role);
            self.waiters.wake_all();
        }
        Ok(())
    }

    /// A stream socket's id.
    pub fn id(&self) -> Option<&Id> {
        match self.role.get() {
            Some(Role::Stream(connection)) => Some(connection.id()),
            _ => self.port.as_ref().map(Port::id),
        }
    }

    #[inline]
    pub fn connection(&self) -> Result<&Connection> {
        match self.role.get() {
            Some(Role::Stream(connection)) => Ok(connection),
            _ => bail!(ENOTCONN, "the rsocket is not a connected stream"),
        }
    }

    #[inline]
    pub fn datagram(&self) -> Option<&Datagram> {
        match self.role.get() {
            Some(Role::Datagram(datagram)) => Some(datagram),
            _ => None,
        }
    }

    /// How long a call with these `MSG_*` flags may wait.
    #[inline]
    pub fn patience(&self, direction: Direction, flags: c_int) -> Option<Duration> {
        if flags & libc::MSG_DONTWAIT != 0
            || self.status_flags.load(Relaxed) & libc::O_NONBLOCK != 0
        {
            return Some(Duration::ZERO);
        }
        let microseconds = self.timeouts[direction as usize].load(Relaxed);
        (microseconds > 0).then(|| Duration::from_micros(microseconds))
    }

    pub fn readiness(&self, interest: Readiness, watch: &mut Watch<'_>) -> Readiness {
        if self.role.get().is_none() {
            watch.join(&self.waiters);
        }
        match self.role.get() {
            Some(Role::Listener(listener)) => listener.readiness(interest, watch),
            Some(Role::Stream(connection)) => connection.readiness(interest, watch),
            Some(Role::Datagram(datagram)) => datagram.readiness(interest, watch),
            None => Readiness::empty(),
        }
    }

    /// By [`Direction`], a count that grows with each edge. `watch` ends at the next change.
    pub fn edges(&self, watch: &mut Watch<'_>) -> [u64; 2] {
        let arrivals = match self.role.get() {
            Some(Role::Listener(listener)) => listener.arrivals(watch),
            Some(Role::Stream(connection)) => connection.arrivals(watch),
            Some(Role::Datagram(datagram)) => datagram.arrivals(watch),
            None => 0,
        };
        let [input, output] = self.turns.each_ref().map(|turn| turn.edges(watch));
        [input + arrivals, output]
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.waiters.wake_all();
    }
}
