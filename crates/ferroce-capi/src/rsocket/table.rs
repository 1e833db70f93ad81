//! What each handle stands for. A handle is a real descriptor, so no file has the same number.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};
use std::{io, mem};

use ferroce_host::fork::PerProcess;
use ferroce_host::numbers::Numbers;
use ferroce_types::{Error, Result, bail, ensure, error};

use super::epoll::Epoll;
use super::socket::Socket;

static TABLE: PerProcess<RwLock<Table>> = PerProcess::new();
/// All handles. A forked child has its parent's, with nothing behind them.
static HANDLES: Numbers = Numbers::new();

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
        HANDLES.set(number, true);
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
    let table = table().read().unwrap_or_else(PoisonError::into_inner);
    match table.get(handle as usize) {
        Some(Some(entry)) => Some(entry.object.clone()),
        _ => HANDLES.has(handle as usize).then_some(Object::Inherited),
    }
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
    let mut table = write();
    let entry = match table.get_mut(*handle as usize) {
        Some(place @ Some(_)) => place.take_if(is_meant),
        _ => (serial.is_none() && HANDLES.has(*handle as usize)).then(|| {
            // SAFETY: it is a handle, and its owner in the parent's table is never dropped here.
            Entry { object: Object::Inherited, handle: unsafe { OwnedFd::from_raw_fd(*handle) } }
        }),
    };
    let _entry = entry.ok_or_else(|| error!(EBADF, "{handle} is not an rsocket"))?;
    HANDLES.set(*handle, false);
    drop(table);
    Ok(())
}

#[inline]
fn table() -> &'static RwLock<Table> {
    TABLE.get_or_init(RwLock::default)
}

fn write() -> RwLockWriteGuard<'static, Table> {
    table().write().unwrap_or_else(PoisonError::into_inner)
}
