//! `rsetsockopt` and `rgetsockopt`.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, mem, ptr, slice};

use ferroce::cm::PathRecord;
use ferroce_socket::raw::{self, Settings, Watch, lock};
use ferroce_types::{Error, Result, bail, ensure, error};
use ferroce_wire::ucma;
use libc::{
    IP_TOS, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPV6_V6ONLY, SO_ERROR, SO_LINGER, SO_RCVBUF,
    SO_RCVTIMEO, SO_REUSEADDR, SO_SNDBUF, SO_SNDTIMEO, SOL_SOCKET, socklen_t,
};

use super::socket::{Direction, Role, Socket};
use super::{poll, table};
use crate::call::{self, Required};

const SOL_RDMA: c_int = 0x10000;
const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;
const RDMA_IOMAPSIZE: c_int = 3;
const RDMA_ROUTE: c_int = 4;
const TCP_ESTABLISHED: u8 = 1;
const TCP_CLOSE: u8 = 7;
const TCP_LISTEN: u8 = 10;

/// A level and a name.
type Key = (c_int, c_int);

/// Options that read back as they were set, with their first values. Only the first three act:
/// nothing is ever delayed, there is no urgent data, and the device has its own keepalive.
const REMEMBERED: [(Key, c_int); 9] = [
    ((SOL_SOCKET, SO_REUSEADDR), 0),
    ((IPPROTO_IP, IP_TOS), 0),
    ((IPPROTO_IPV6, IPV6_V6ONLY), 0),
    ((SOL_SOCKET, libc::SO_KEEPALIVE), 0),
    ((SOL_SOCKET, libc::SO_OOBINLINE), 0),
    ((IPPROTO_TCP, libc::TCP_NODELAY), 0),
    ((IPPROTO_TCP, libc::TCP_KEEPIDLE), 0),
    ((IPPROTO_TCP, libc::TCP_KEEPINTVL), 1),
    ((IPPROTO_TCP, libc::TCP_KEEPCNT), 1),
];

#[derive(Clone)]
pub struct Options {
    pub settings: Settings,
    pub path: Option<PathRecord>,
    /// How long a close waits, if `SO_LINGER` says. Zero resets the connection.
    pub linger: Option<Duration>,
    remembered: BTreeMap<Key, c_int>,
    has_told_error: bool,
}

impl Default for Options {
    fn default() -> Self {
        let (settings, remembered) = (Settings::DEFAULT, REMEMBERED.into());
        Self { settings, path: None, remembered, linger: None, has_told_error: false }
    }
}

/// Types for which any bytes are a value, and that have no padding.
trait Plain: Copy {}
impl Plain for c_int {}
impl Plain for [c_int; 2] {}
impl Plain for libc::timeval {}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsetsockopt(
    handle: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> c_int {
    call::status(|| {
        let socket = table::socket(handle)?;
        ensure!(!value.is_null(), EFAULT, "the value is null");
        if let Some(datagram) = socket.datagram().filter(|_| level != SOL_RDMA) {
            // SAFETY: the caller's promise.
            check(unsafe {
                libc::setsockopt(datagram.as_fd().as_raw_fd(), level, name, value, length)
            })?;
            if !is_ours_on_datagrams((level, name)) {
                return Ok(());
            }
        }
        let mut options = lock(&socket.options);
        // SAFETY: the caller's promise.
        set(&socket, &mut options, (level, name), unsafe {
            slice::from_raw_parts(value.cast(), length as _)
        })?;
        socket.role.get().inspect(|role| role.apply(&options));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rgetsockopt(
    handle: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: Option<&mut socklen_t>,
) -> c_int {
    call::status(|| {
        let (socket, length) = (table::socket(handle)?, length.required("optlen")?);
        ensure!(!value.is_null(), EFAULT, "the value is null");
        if let Some(datagram) = socket.datagram().filter(|_| !is_ours_on_datagrams((level, name))) {
            let udp = datagram.as_fd().as_raw_fd();
            // SAFETY: the caller's promise.
            return check(unsafe { libc::getsockopt(udp, level, name, value, length) });
        }
        let bytes = get(&socket, &mut lock(&socket.options), (level, name))?;
        let count = bytes.len().min(*length as usize);
        ensure!(
            level != SOL_RDMA || count == bytes.len(),
            EINVAL,
            "it takes {} bytes",
            bytes.len()
        );
        // SAFETY: the caller has room for them.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), value.cast(), count) };
        *length = count as socklen_t;
        Ok(())
    })
}

/// The others are the UDP socket's alone.
fn is_ours_on_datagrams(key: Key) -> bool {
    matches!(key, (SOL_RDMA, _) | (SOL_SOCKET, SO_RCVBUF | SO_SNDBUF | SO_RCVTIMEO | SO_SNDTIMEO))
}

fn set(socket: &Socket, options: &mut Options, key: Key, value: &[u8]) -> Result<()> {
    let is_connected = matches!(socket.role.get(), Some(Role::Stream(_)));
    ensure!(key.0 != SOL_RDMA || !is_connected, EINVAL, "set it before connecting");
    let size = || decode::<c_int>(value).map(c_int::cast_unsigned);
    let settings = &mut options.settings;
    match key {
        // As with sockets, the sizes are doubled.
        (SOL_SOCKET, SO_RCVBUF) => settings.receive_bytes = size()?.saturating_mul(2),
        (SOL_SOCKET, SO_SNDBUF) => settings.send_bytes = size()?.saturating_mul(2),
        (SOL_SOCKET, SO_LINGER) => {
            let [is_on, seconds] = decode::<[c_int; 2]>(value)?;
            let seconds = seconds.try_into().unwrap_or(c_int::MAX as u64);
            options.linger = (is_on != 0).then(|| Duration::from_secs(seconds));
        }
        (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO) => {
            let microseconds = poll::duration(&decode(value)?)?.as_micros();
            socket.timeouts[direction(key)].store(microseconds.try_into().unwrap_or(0), Relaxed);
        }
        (IPPROTO_TCP, libc::TCP_MAXSEG | libc::TCP_CONGESTION) => {}
        (SOL_RDMA, RDMA_SQSIZE) => settings.send_requests = size()?,
        (SOL_RDMA, RDMA_RQSIZE) => settings.receive_requests = size()?,
        (SOL_RDMA, RDMA_INLINE) => {
            settings.inline_bytes = size()?.min(ferroce_types::limits::INLINE_BYTES)
        }
        (SOL_RDMA, RDMA_IOMAPSIZE) => settings.mappings = size()?,
        (SOL_RDMA, RDMA_ROUTE) => {
            let path = ucma::parse_path_option(value).map_err(|it| error!(EINVAL, "{it}"))?;
            options.path = Some(path);
        }
        _ if options.remembered.contains_key(&key) => {
            let number = decode(value)?;
            apply(socket, key, number).map_err(raw::Error::from)?;
            options.remembered.insert(key, number);
        }
        (level, name) => bail!(EOPNOTSUPP, "rsockets have no option {name} at level {level}"),
    }
    Ok(())
}

/// Once a socket listens or connects, these are too late to matter.
fn apply(socket: &Socket, key: Key, value: c_int) -> ferroce::Result<()> {
    match (socket.id().filter(|_| socket.role.get().is_none()), key) {
        (Some(id), (SOL_SOCKET, SO_REUSEADDR)) => id.set_reuse_address(value != 0),
        (Some(id), (IPPROTO_IP, IP_TOS)) => id.set_type_of_service(value as u8),
        (Some(id), (IPPROTO_IPV6, IPV6_V6ONLY)) => id.set_family_only(value != 0),
        _ => Ok(()),
    }
}

fn get(socket: &Socket, options: &mut Options, key: Key) -> Result<Vec<u8>> {
    let connection = if let Some(Role::Stream(it)) = socket.role.get() { Some(it) } else { None };
    let is_listening = matches!(socket.role.get(), Some(Role::Listener(_)));
    let settings =
        connection.and_then(|it| it.settings().ok()).unwrap_or(options.settings.rounded());
    let path = || socket.id().and_then(|id| id.paths().ok()?.first().copied()).or(options.path);
    let number = match key {
        (SOL_SOCKET, SO_RCVBUF) => settings.receive_bytes as c_int,
        (SOL_SOCKET, SO_SNDBUF) => settings.send_bytes as c_int,
        (SOL_SOCKET, SO_LINGER) => {
            return Ok(encode(options.linger.map_or([0, 0], |it| [1, it.as_secs() as c_int])));
        }
        (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO) => {
            let time = socket.timeouts[direction(key)].load(Relaxed);
            let (tv_sec, tv_usec) = ((time / 1_000_000) as _, (time % 1_000_000) as _);
            return Ok(encode(libc::timeval { tv_sec, tv_usec }));
        }
        (SOL_SOCKET, SO_ERROR) => {
            let fault = connection.and_then(raw::Connection::fault);
            let fault = fault.filter(|_| !mem::replace(&mut options.has_told_error, true));
            fault.map_or(0, |error| error.errno().0)
        }
        (SOL_SOCKET, libc::SO_TYPE) => libc::SOCK_STREAM,
        (SOL_SOCKET, libc::SO_ACCEPTCONN) => is_listening.into(),
        (SOL_SOCKET, libc::SO_BROADCAST) => 0,
        (IPPROTO_TCP, libc::TCP_MAXSEG) => path().map_or(2048, |path| path.mtu.bytes() as c_int),
        (IPPROTO_TCP, libc::TCP_CONGESTION) => return Ok(b"none\0".into()),
        (IPPROTO_TCP, libc::TCP_INFO) => {
            let is_open = |it: &raw::Connection| {
                it.settings().is_ok()
                    && it.readiness(raw::Readiness::empty(), &mut Watch::default()).is_empty()
            };
            let mut information = vec![0; size_of::<libc::tcp_info>()];
            information[mem::offset_of!(libc::tcp_info, tcpi_state)] = match connection {
                Some(connection) if is_open(connection) => TCP_ESTABLISHED,
                _ if is_listening => TCP_LISTEN,
                _ => TCP_CLOSE,
            };
            return Ok(information);
        }
        (SOL_RDMA, RDMA_SQSIZE) => settings.send_requests as c_int,
        (SOL_RDMA, RDMA_RQSIZE) => settings.receive_requests as c_int,
        (SOL_RDMA, RDMA_INLINE) => settings.inline_bytes as c_int,
        (SOL_RDMA, RDMA_IOMAPSIZE) => settings.mappings as c_int,
        (SOL_RDMA, RDMA_ROUTE) => {
            return Ok(path().as_ref().map(ucma::emit_path).unwrap_or_default());
        }
        _ if let Some(value) = options.remembered.get(&key) => *value,
        (level, name) => bail!(EOPNOTSUPP, "rsockets have no option {name} at level {level}"),
    };
    Ok(encode(number))
}

fn direction((_, name): Key) -> usize {
    (if name == SO_RCVTIMEO { Direction::In } else { Direction::Out }) as usize
}

fn decode<T: Plain>(bytes: &[u8]) -> Result<T> {
    ensure!(bytes.len() >= size_of::<T>(), EINVAL, "the value takes {} bytes", size_of::<T>());
    // SAFETY: there are bytes enough, and any are a value.
    Ok(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

fn encode<T: Plain>(value: T) -> Vec<u8> {
    // SAFETY: it has no padding.
    unsafe { slice::from_raw_parts((&raw const value).cast(), size_of::<T>()) }.to_vec()
}

fn check(status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::system("an option of the UDP socket", io::Error::last_os_error())),
    }
}
