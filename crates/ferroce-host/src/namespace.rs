//! A network namespace, which is what ferroce means by a host.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_types::{Error, Result, error};
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::descriptor::Descriptor;

const OWN_NAMESPACE: &std::ffi::CStr = c"/proc/thread-self/ns/net";
/// Tells identifiers made from a socket's cookie from inode numbers.
const FROM_COOKIE: u64 = 1 << 63;
const SO_NETNS_COOKIE: libc::c_int = 71;
const SIOCGSKNS: libc::Ioctl = 0x894c;

/// A network namespace, in which a thread can act even after it has moved to another.
#[derive(Debug)]
pub struct Namespace {
    id: u64,
    /// Its identifier for when the program has lost sight of `/proc`.
    cookie: u64,
    /// Absent if there is no `/proc` and no privilege. Then no thread can leave it either.
    handle: Option<Descriptor>,
}

impl Namespace {
    /// The calling thread's.
    pub fn current() -> Result<Self> {
        Ok(Self { id: Self::current_id()?, cookie: current_cookie()?, handle: current_handle()? })
    }

    /// The [`id`](Self::id) of the calling thread's, for one system call.
    pub fn current_id() -> Result<u64> {
        let status = rustix::fs::stat(OWN_NAMESPACE).ok().filter(|_| files_are_real());
        status.map_or_else(current_cookie, |status| Ok(status.st_ino))
    }

    /// What tells it from other namespaces.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether the calling thread is in it.
    pub fn is_current(&self) -> Result<bool> {
        Self::current_id().map(|id| id == self.id || id == self.cookie)
    }

    /// Shows other processes that this one uses `number`, and returns whether none of them does.
    ///
    /// It is a shared lock on that byte of the namespace's file. The kernel joins neighbouring
    /// locks, and drops them when the process ends. With no such file, nobody is shown anything.
    pub(crate) fn occupy(&self, number: u32) -> bool {
        self.lock(libc::F_OFD_SETLK, libc::F_RDLCK, number);
        self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, number) != Some(libc::F_RDLCK)
    }

    pub(crate) fn vacate(&self, number: u32) {
        self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, number);
    }

    fn lock(&self, command: libc::c_int, kind: libc::c_int, byte: u32) -> Option<libc::c_int> {
        let mut range = libc::flock {
            l_type: kind as _,
            l_whence: 0,
            l_start: byte.into(),
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: these commands take that struct.
        let answer =
            unsafe { libc::fcntl(self.handle.as_ref()?.as_raw_fd(), command, &raw mut range) };
        (answer == 0).then_some(range.l_type.into())
    }

    /// Makes a non-blocking socket in it.
    pub fn socket(
        &self,
        family: AddressFamily,
        kind: SocketType,
        protocol: Option<Protocol>,
    ) -> Result<Descriptor> {
        self.enter(|| socket(family, kind, protocol))?
    }

    /// Runs `work` with the calling thread in this namespace, moving it there and back if need be.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        if self.is_current()? {
            return Ok(work());
        }
        let (Some(there), Some(home)) = (&self.handle, current_handle()?) else {
            return Err(error!(EPERM, "the thread has left the object's network namespace"));
        };
        // A move to where the thread already is proves that it will be let back in.
        move_into(&home)?;
        move_into(there)?;
        let _visit = Visit { home };
        Ok(work())
    }
}

struct Visit {
    home: Descriptor,
}

impl Drop for Visit {
    fn drop(&mut self) {
        if let Err(error) = move_into(&self.home) {
            tracing::error!("the thread is left in another network namespace: {error}");
        }
    }
}

fn move_into(namespace: &Descriptor) -> Result<()> {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        .map_err(|error| Error::system("entering the object's network namespace", error))
}

fn socket(
    family: AddressFamily,
    kind: SocketType,
    protocol: Option<Protocol>,
) -> Result<Descriptor> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Descriptor::open(|| rustix::net::socket_with(family, kind, flags, protocol))
        .map_err(|error| Error::system("making a socket", error))
}

/// gVisor only imitates the files of namespaces, and gives each thread another.
fn files_are_real() -> bool {
    static ARE_REAL: AtomicBool = AtomicBool::new(false);
    let is_imitation =
        || rustix::fs::statfs(OWN_NAMESPACE).is_ok_and(|it| it.f_type == libc::PROC_SUPER_MAGIC);
    let are_real = ARE_REAL.load(Relaxed) || !is_imitation();
    ARE_REAL.store(are_real, Relaxed);
    are_real
}

/// Before Linux 5.14 there are no cookies, and all namespaces look alike without `/proc`.
fn current_cookie() -> Result<u64> {
    let socket = socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    let (mut cookie, mut length) = (0_u64, 8);
    // SAFETY: the pointers are to an eight-byte value and its length.
    unsafe {
        let value = (&raw mut cookie).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut length);
    }
    Ok(FROM_COOKIE | cookie)
}

fn current_handle() -> Result<Option<Descriptor>> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    if let Ok(handle) = Descriptor::open(|| rustix::fs::open(OWN_NAMESPACE, flags, Mode::empty())) {
        return Ok(Some(handle));
    }
    let socket = socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    // SAFETY: the request takes no argument, and returns a new close-on-exec descriptor.
    let handle = Descriptor::open(|| unsafe {
        let raw = libc::ioctl(socket.as_raw_fd(), SIOCGSKNS);
        (raw >= 0).then(|| OwnedFd::from_raw_fd(raw)).ok_or(())
    });
    Ok(handle.ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Lab;

    #[test]
    fn a_visit_ends_where_it_began() {
        let lab = Lab::new();
        let home = Namespace::current_id().unwrap();
        assert_ne!(lab.id(), home);
        assert_eq!(lab.enter(Namespace::current_id).unwrap(), Ok(lab.id()));
        assert_eq!(Namespace::current_id(), Ok(home));
    }

    #[test]
    fn namespaces_differ_without_proc() {
        let lab = Lab::new();
        assert_ne!(current_cookie(), Ok(lab.cookie));
        assert_eq!(lab.enter(current_cookie).unwrap(), Ok(lab.cookie));
    }
}
