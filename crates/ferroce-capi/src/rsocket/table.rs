//! What each handle stands for. A handle is a real descriptor, so no file has the same number.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Once, PoisonError, RwLock, RwLockWriteGuard};
use std::{io, mem};

use ferroce_types::{Error, Result, bail, ensure, error};

use super::epoll::Epoll;
use super::socket::Socket;

static TABLE: RwLock<Table> = RwLock::new(Vec::new());

type Table = Vec<Option<Entry>>;

struct Entry {
    object: Object,
    handle: OwnedFd,
}

#[derive(Clone)]
pub enum Object {
    Socket(Arc<Socket>),
    Epoll(Arc<Epoll>),
    /// The parent process's, which can only be closed.
    Inherited,
}

/// A number for an object that is about to be made.
pub struct Handle(OwnedFd);

impl Handle {
    pub fn new() -> Result<Self> {
        guard_against_forks();
        // SAFETY: the call takes no pointers.
        let descriptor = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if descriptor < 0 {
            return Err(Error::system("making a handle", io::Error::last_os_error()));
        }
        // SAFETY: it is new, and so ours.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }

    pub fn assign(self, object: Object) -> c_int {
        let (number, mut table) = (self.0.as_raw_fd(), write());
        let length = table.len().max(number as usize + 1);
        table.resize_with(length, || None);
        let stale = table[number as usize].replace(Entry { object, handle: self.0 });
        drop(table);
        if let Some(Entry { handle, .. }) = stale {
            tracing::warn!("rsocket {number} was closed with close, where rclose is needed");
            mem::forget(handle);
        }
        number
    }
}

#[inline]
pub fn find(handle: c_int) -> Option<Object> {
    let table = TABLE.read().unwrap_or_else(PoisonError::into_inner);
    Some(table.get(handle as usize)?.as_ref()?.object.clone())
}

#[inline]
pub fn socket(handle: c_int) -> Result<Arc<Socket>> {
    match find(handle) {
        Some(Object::Socket(socket)) => Ok(socket),
        Some(Object::Inherited) => bail!(EBADF, "rsocket {handle} belongs to the parent process"),
        _ => bail!(EBADF, "{handle} is not an rsocket"),
    }
}

/// A handle, as one call sees it: the socket that it first stood for, or none.
pub struct Named {
    handle: c_int,
    serial: Option<u64>,
}

impl Named {
    pub fn new(handle: c_int) -> Self {
        Self { handle, serial: None }
    }

    #[inline]
    pub fn socket(&mut self) -> Result<Arc<Socket>> {
        let (socket, handle) = (socket(self.handle)?, self.handle);
        let is_same = *self.serial.get_or_insert(socket.serial) == socket.serial;
        ensure!(is_same, EBADF, "rsocket {handle} was closed during the call");
        Ok(socket)
    }
}

/// Takes any object, unless `named` has stood for a socket.
pub fn remove(Named { handle, serial }: &Named) -> Result<()> {
    let is_meant = |entry: &mut Entry| match &entry.object {
        Object::Socket(socket) => serial.is_none_or(|serial| serial == socket.serial),
        _ => serial.is_none(),
    };
    let entry = write().get_mut(*handle as usize).and_then(|entry| entry.take_if(is_meant));
    entry.map(drop).ok_or_else(|| error!(EBADF, "{handle} is not an rsocket"))
}

fn write() -> RwLockWriteGuard<'static, Table> {
    TABLE.write().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps the table whole across a fork, and leaves the child only the handles.
fn guard_against_forks() {
    static INSTALLED: Once = Once::new();
    thread_local! {
        static HELD: Cell<Option<RwLockWriteGuard<'static, Table>>> = const { Cell::new(None) };
    }
    extern "C" fn before() {
        let _ = HELD.try_with(|held| held.set(Some(write())));
    }
    extern "C" fn in_parent() {
        let _ = HELD.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        let Ok(Some(mut table)) = HELD.try_with(Cell::take) else { return };
        for entry in table.iter_mut().flatten() {
            mem::forget(mem::replace(&mut entry.object, Object::Inherited));
        }
    }
    // SAFETY: in the child, the handlers neither allocate nor wait.
    INSTALLED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}
