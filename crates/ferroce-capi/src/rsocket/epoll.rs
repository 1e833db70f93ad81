//! `repoll_*`: a list of interests that is kept between calls of `rpoll`'s scan.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

use ferroce_socket::raw::{Readiness, Waiters, Watch, lock};
use ferroce_types::{Result, bail, ensure, error};
use libc::{epoll_event, pollfd};

use super::socket::Socket;
use super::table::{self, Handle, Object};
use super::{blocking, poll};
use crate::call::{self, Required};

#[derive(Default)]
pub struct Epoll {
    /// The next to be reported is first.
    interests: Mutex<VecDeque<Interest>>,
    waiters: Waiters,
}

struct Interest {
    descriptor: c_int,
    /// Tells an rsocket from a later one with its number.
    socket: Option<Weak<Socket>>,
    /// `None` once a one-shot interest has been reported.
    event: Option<epoll_event>,
}

#[unsafe(no_mangle)]
extern "C" fn repoll_create(_flags: c_int) -> c_int {
    call::count(|| Ok(Handle::new()?.assign(Object::Epoll(Arc::default()))))
}

#[unsafe(no_mangle)]
extern "C" fn repoll_ctl(
    handle: c_int,
    operation: c_int,
    descriptor: c_int,
    event: Option<&epoll_event>,
) -> c_int {
    call::status(|| {
        let epoll = find(handle)?;
        let socket = match table::find(descriptor) {
            Some(Object::Socket(socket)) => Some(Arc::downgrade(&socket)),
            Some(Object::Epoll(_)) => bail!(EINVAL, "one repoll set cannot be put in another"),
            // SAFETY: the call takes no pointers.
            None if unsafe { libc::fcntl(descriptor, libc::F_GETFD) } >= 0 => None,
            _ => bail!(EBADF, "descriptor {descriptor} is not open"),
        };
        let mut interests = lock(&epoll.interests);
        interests.retain(Interest::is_open);
        let place = interests.iter().position(|interest| interest.descriptor == descriptor);
        match (operation, place) {
            (libc::EPOLL_CTL_ADD, None) => {
                let event = Some(*event.required("event")?);
                interests.push_back(Interest { descriptor, socket, event });
            }
            (libc::EPOLL_CTL_MOD, Some(place)) => {
                interests[place].event = Some(*event.required("event")?)
            }
            (libc::EPOLL_CTL_DEL, Some(place)) => drop(interests.remove(place)),
            (libc::EPOLL_CTL_ADD, _) => bail!(EEXIST, "{descriptor} is in the set already"),
            (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, _) => {
                bail!(ENOENT, "{descriptor} is not in the set")
            }
            _ => bail!(EINVAL, "there is no operation {operation}"),
        }
        epoll.waiters.wake_all();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn repoll_wait(
    handle: c_int,
    events: *mut epoll_event,
    most: c_int,
    timeout: c_int,
) -> c_int {
    let ready = blocking::for_at_most(poll::milliseconds(timeout), |watch| {
        if events.is_null() || most <= 0 {
            Err(error!(EINVAL, "there is no room for an event"))?;
        }
        let epoll = find(handle)?;
        let mut interests = lock(&epoll.interests);
        let (mut count, mut next) = (0, 0);
        for (place, ready) in epoll.scan(&mut interests, watch)?.into_iter().take(most as usize) {
            let Some(asked) = interests[place].event else { continue };
            if asked.events & libc::EPOLLONESHOT as u32 != 0 {
                interests[place].event = None;
            }
            // SAFETY: the caller has room for `most`.
            unsafe { events.add(count).write(epoll_event { events: ready, ..asked }) };
            (count, next) = (count + 1, place + 1);
        }
        interests.rotate_left(next);
        poll::if_any(count)
    });
    ready.map_or(-1, Option::unwrap_or_default)
}

impl Epoll {
    pub fn readiness(&self, watch: &mut Watch<'_>) -> Result<Readiness> {
        let is_quiet = self.scan(&mut lock(&self.interests), watch)?.is_empty();
        Ok(if is_quiet { Readiness::empty() } else { Readiness::READ })
    }

    /// The place of each interest that is ready, and its events. They have `poll`'s values.
    fn scan(
        &self,
        interests: &mut VecDeque<Interest>,
        watch: &mut Watch<'_>,
    ) -> Result<Vec<(usize, u32)>> {
        interests.retain(Interest::is_open);
        let entry = |interest: &Interest| match interest.event {
            Some(event) => {
                pollfd { fd: interest.descriptor, events: event.events as i16, revents: 0 }
            }
            None => pollfd { fd: -1, events: 0, revents: 0 },
        };
        let mut entries: Vec<_> = interests.iter().map(entry).collect();
        poll::scan(&mut entries, watch)?;
        watch.join(&self.waiters);
        let is_open = |entry: &pollfd| entry.revents & libc::POLLNVAL == 0;
        let mut outcomes = entries.iter();
        interests.retain(|_| outcomes.next().is_some_and(is_open));
        let ready =
            entries.into_iter().filter(is_open).map(|entry| entry.revents as u16).enumerate();
        Ok(ready
            .filter(|(_, events)| *events != 0)
            .map(|(place, events)| (place, events.into()))
            .collect())
    }
}

impl Drop for Epoll {
    fn drop(&mut self) {
        self.waiters.wake_all();
    }
}

impl Interest {
    /// An ordinary descriptor was closed if a handle has its number now.
    fn is_open(&self) -> bool {
        match (&self.socket, table::find(self.descriptor)) {
            (Some(own), Some(Object::Socket(socket))) => own.as_ptr() == Arc::as_ptr(&socket),
            (own, found) => own.is_none() && found.is_none(),
        }
    }
}

fn find(handle: c_int) -> Result<Arc<Epoll>> {
    let found = table::find(handle);
    ensure!(found.is_some(), EBADF, "{handle} is not from repoll_create");
    match found {
        Some(Object::Epoll(epoll)) => Ok(epoll),
        _ => bail!(EINVAL, "{handle} is not a repoll set of this process"),
    }
}
