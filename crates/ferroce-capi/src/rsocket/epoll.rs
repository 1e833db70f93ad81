//! `repoll_*`: a list of interests in rsockets, and the kernel's own set for other descriptors.
//!
//! The set is used through direct system calls: a preloaded library may turn the C library's into
//! these.

use std::collections::VecDeque;
use std::ffi::{c_int, c_long};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::{io, ptr};

use ferroce_host::descriptor::Descriptor;
use ferroce_socket::raw::{Readiness, Waiters, Watch, lock};
use ferroce_types::{Error, Result, bail, ensure, error};
use libc::{epoll_event, pollfd};

use super::socket::Socket;
use super::table::{self, Handle, Object};
use super::{blocking, poll};
use crate::call::{self, Required};

const ENDINGS: Readiness = Readiness::FINISHED.union(Readiness::HUNG_UP).union(Readiness::FAILED);

pub struct Epoll {
    /// Tells it from a later set with its number.
    serial: u64,
    /// The next to be reported is first.
    members: Mutex<VecDeque<Member>>,
    ordinary: Descriptor,
    waiters: Waiters,
}

enum Member {
    Socket(Interest),
    /// All of the kernel's set, once that has been used.
    Ordinary,
}

struct Interest {
    handle: c_int,
    serial: u64,
    /// `None` once a one-shot interest has been reported.
    event: Option<epoll_event>,
    /// What was last reported.
    told: Option<Level>,
}

#[derive(Clone, Copy)]
struct Level {
    readiness: Readiness,
    /// As [`Socket::edges`] counts them.
    edges: [u64; 2],
}

#[unsafe(no_mangle)]
extern "C" fn repoll_create(_flags: c_int) -> c_int {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    call::count(|| {
        let handle = Handle::new()?;
        let ordinary = Descriptor::open(|| {
            // SAFETY: the call takes no pointers, and a new descriptor is ours.
            unsafe {
                checked(libc::syscall(libc::SYS_epoll_create1, libc::EPOLL_CLOEXEC))
                    .map(|descriptor| OwnedFd::from_raw_fd(descriptor as c_int))
            }
        })?;
        let (serial, (members, waiters)) = (SERIALS.fetch_add(1, Relaxed), Default::default());
        Ok(handle.assign(Object::Epoll(Arc::new(Epoll { serial, members, ordinary, waiters }))))
    })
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
        let mut members = lock(&epoll.members);
        match table::find(descriptor) {
            Some(Object::Socket(socket)) => {
                control(&mut members, operation, descriptor, socket.serial, event)?;
            }
            Some(Object::Epoll(_)) => bail!(EINVAL, "one repoll set cannot be put in another"),
            Some(Object::Inherited) => bail!(EBADF, "{descriptor} belongs to the parent process"),
            None => {
                let (set, event) =
                    (epoll.ordinary.as_raw_fd(), event.map_or(ptr::null(), ptr::from_ref));
                // SAFETY: the event is null, or valid.
                checked(unsafe {
                    libc::syscall(libc::SYS_epoll_ctl, set, operation, descriptor, event)
                })?;
                if !members.iter().any(|member| matches!(member, Member::Ordinary)) {
                    members.push_back(Member::Ordinary);
                }
            }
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
    let mut serial = None;
    let ready = blocking::for_at_most(poll::milliseconds(timeout), |watch| {
        if events.is_null() || most <= 0 {
            Err(error!(EINVAL, "there is no room for an event"))?;
        }
        let epoll = find(handle)?;
        if *serial.get_or_insert(epoll.serial) != epoll.serial {
            Err(error!(EBADF, "the set was closed during the call"))?;
        }
        let (mut members, mut count) = (lock(&epoll.members), 0);
        watch.join(&epoll.waiters);
        for _ in 0..members.len() {
            let (next, room) = (events.wrapping_add(count), most as usize - count);
            let Some(mut member) = members.pop_front_if(|_| room > 0) else { break };
            match &mut member {
                Member::Socket(interest) => {
                    let Some(socket) = interest.socket() else { continue };
                    let news = interest.news(&socket, watch);
                    if let Some(event) = news.and_then(|level| interest.tell(level)) {
                        // SAFETY: the caller has room for `most`.
                        unsafe { next.write(event) };
                        count += 1;
                    }
                }
                Member::Ordinary => {
                    let (set, none) = (epoll.ordinary.as_raw_fd(), ptr::null::<libc::sigset_t>());
                    // SAFETY: the caller has room for `most`.
                    let found = unsafe {
                        libc::syscall(libc::SYS_epoll_pwait, set, next, room, 0, none, 0)
                    };
                    count += found.max(0) as usize;
                    watch.add(readable(set));
                }
            }
            members.push_back(member);
        }
        poll::if_any(count)
    });
    ready.map_or(-1, Option::unwrap_or_default)
}

impl Epoll {
    pub fn readiness(&self, watch: &mut Watch<'_>) -> Result<Readiness> {
        let (members, mut is_ready) = (lock(&self.members), false);
        watch.join(&self.waiters);
        for member in members.iter() {
            is_ready |= match member {
                Member::Socket(it) => {
                    it.socket().and_then(|socket| it.news(&socket, watch)).is_some()
                }
                Member::Ordinary => {
                    let mut entries = [readable(self.ordinary.as_raw_fd())];
                    poll::scan(&mut entries, watch)?;
                    entries[0].revents != 0
                }
            };
        }
        Ok(if is_ready { Readiness::READ } else { Readiness::empty() })
    }
}

impl Drop for Epoll {
    fn drop(&mut self) {
        self.waiters.wake_all();
    }
}

impl Interest {
    /// `None` once it has been closed.
    fn socket(&self) -> Option<Arc<Socket>> {
        match table::find(self.handle)? {
            Object::Socket(socket) if socket.serial == self.serial => Some(socket),
            _ => None,
        }
    }

    /// What there is to report. If nothing, `watch` ends at the next change.
    fn news(&self, socket: &Socket, watch: &mut Watch<'_>) -> Option<Level> {
        // epoll's events have poll's values.
        let asked = self.event?.events;
        let wants_edges = asked & libc::EPOLLET as u32 != 0;
        let edges = if wants_edges { socket.edges(watch) } else { [0; 2] };
        let readiness = socket.readiness(Readiness::from_bits_truncate(asked as i16), watch);
        let mut new = readiness;
        if let Some(told) = self.told.filter(|_| wants_edges) {
            let [has_input, has_output] = [0, 1].map(|way| edges[way] != told.edges[way]);
            let mut changed = (ENDINGS | Readiness::WRITE) - told.readiness;
            changed.set(Readiness::READ, has_input);
            new &= if has_output { changed | Readiness::WRITE } else { changed };
        }
        (!new.is_empty()).then_some(Level { readiness, edges })
    }

    fn tell(&mut self, level: Level) -> Option<epoll_event> {
        let asked = self.event?;
        self.told = Some(level);
        self.event.take_if(|_| asked.events & libc::EPOLLONESHOT as u32 != 0);
        Some(epoll_event { events: (level.readiness.bits() as u16).into(), ..asked })
    }
}

fn control(
    members: &mut VecDeque<Member>,
    operation: c_int,
    handle: c_int,
    serial: u64,
    event: Option<&epoll_event>,
) -> Result<()> {
    let is_it = |member: &Member| matches!(member, Member::Socket(it) if it.serial == serial);
    let new = || {
        let event = Some(*event.required("event")?);
        Ok::<_, Error>(Member::Socket(Interest { handle, serial, event, told: None }))
    };
    match (operation, members.iter().position(is_it)) {
        (libc::EPOLL_CTL_ADD, None) => members.push_back(new()?),
        (libc::EPOLL_CTL_MOD, Some(place)) => members[place] = new()?,
        (libc::EPOLL_CTL_DEL, Some(place)) => drop(members.remove(place)),
        (libc::EPOLL_CTL_ADD, _) => bail!(EEXIST, "{handle} is in the set already"),
        (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, _) => {
            bail!(ENOENT, "{handle} is not in the set")
        }
        _ => bail!(EINVAL, "there is no operation {operation}"),
    }
    Ok(())
}

fn find(handle: c_int) -> Result<Arc<Epoll>> {
    let found = table::find(handle);
    ensure!(found.is_some(), EBADF, "{handle} is not from repoll_create");
    match found {
        Some(Object::Epoll(epoll)) => Ok(epoll),
        _ => bail!(EINVAL, "{handle} is not a repoll set of this process"),
    }
}

fn readable(fd: c_int) -> pollfd {
    pollfd { fd, events: libc::POLLIN, revents: 0 }
}

fn checked(outcome: c_long) -> Result<c_long> {
    match outcome {
        0.. => Ok(outcome),
        _ => Err(Error::system("the set of ordinary descriptors", io::Error::last_os_error())),
    }
}
