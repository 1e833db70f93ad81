//! What an rsocket's handle stands for.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use ferroce::cm::Id;
use ferroce_socket::raw::{Connection, Datagram, Listener, Port, Readiness, Waiters, Watch, lock};
use ferroce_types::{Result, bail};

use super::options::Options;

pub struct Socket {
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

impl Socket {
    pub fn new(port: Option<Port>, role: Option<Role>, is_ipv6: bool, options: Options) -> Self {
        Self {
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
            let _ = self.role.set(make(port, &options)?);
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
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.waiters.wake_all();
    }
}
