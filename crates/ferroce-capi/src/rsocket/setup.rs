//! Making, naming, connecting and accepting rsockets.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};

use ferroce::Backend;
use ferroce_socket::raw::{self, Connection, Datagram, Listener, Port, Readiness, Watch, lock};
use ferroce_types::{Errno, Result, bail, ensure, error};
use libc::{sockaddr, socklen_t};

use super::options::Options;
use super::socket::{Direction, Role, Socket};
use super::table::{self, Handle, Named, Object};
use super::{address, blocking};
use crate::call;

#[unsafe(no_mangle)]
extern "C" fn rsocket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    call::count(|| {
        let is_ipv6 = family == libc::AF_INET6;
        ensure!(is_ipv6 || family == libc::AF_INET, EOPNOTSUPP, "family {family} is not IP");
        let is_stream = match (kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK), protocol) {
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => true,
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => false,
            _ => bail!(EOPNOTSUPP, "type {kind} with protocol {protocol} is neither TCP nor UDP"),
        };
        let (handle, options) = (Handle::new()?, Options::default());
        let backend = Backend::software().map_err(raw::Error::from)?;
        let socket = if is_stream {
            Socket::new(Some(Port::new(&backend)?), None, is_ipv6, options)
        } else {
            let datagram = Datagram::new(&backend, is_ipv6, options.settings)?;
            Socket::new(None, Some(Role::Datagram(datagram)), is_ipv6, options)
        };
        socket.status_flags.store(kind & libc::SOCK_NONBLOCK, Relaxed);
        socket.descriptor_flags.store((kind & libc::SOCK_CLOEXEC != 0).into(), Relaxed);
        Ok(handle.assign(Object::Socket(Arc::new(socket))))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rbind(handle: c_int, name: *const sockaddr, length: socklen_t) -> c_int {
    call::status(|| {
        let socket = table::socket(handle)?;
        // SAFETY: the caller's promise.
        let name = unsafe { address::read(name, length) }?;
        Ok(match (socket.role.get(), &socket.port) {
            (Some(Role::Datagram(datagram)), _) => datagram.bind(name),
            (None, Some(port)) => port.id().bind(name).map_err(Into::into),
            _ => bail!(EINVAL, "the rsocket has an address already"),
        }?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rlisten(handle: c_int, _backlog: c_int) -> c_int {
    call::status(|| {
        let socket = table::socket(handle)?;
        socket
            .assume(|port, options| Ok(Role::Listener(Listener::start(port, options.settings)?)))?;
        match socket.role.get() {
            Some(Role::Listener(_)) => Ok(()),
            Some(Role::Datagram(_)) => bail!(EOPNOTSUPP, "a datagram socket cannot listen"),
            _ => bail!(EINVAL, "a connected rsocket cannot listen"),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn raccept(
    handle: c_int,
    name: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    let accepted =
        blocking::on_socket(&mut Named::new(handle), Direction::In, 0, |socket, watch| {
            let Some(Role::Listener(listener)) = socket.role.get() else {
                return Poll::Ready(Err(error!(EINVAL, "the rsocket does not listen")));
            };
            if listener.readiness(Readiness::READ, watch).is_empty() {
                return Poll::Pending;
            }
            // First, so that the connection stays in the queue if there is no descriptor for it.
            let handle = Handle::new()?;
            let connection = ready!(listener.accept(watch))?;
            // SAFETY: the caller's promise.
            unsafe { address::write(connection.peer_address()?, name, length) };
            let (role, options) = (Role::Stream(connection), lock(&socket.options).clone());
            let accepted = Socket::new(None, Some(role), socket.is_ipv6, options);
            Poll::Ready(Ok(handle.assign(Object::Socket(Arc::new(accepted)))))
        });
    accepted.unwrap_or(-1)
}

/// As in librdmacm, calling it again tells how the first call is getting on.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rconnect(
    handle: c_int,
    name: *const sockaddr,
    length: socklen_t,
) -> c_int {
    let connect = |socket: &Socket, watch: &mut Watch<'_>| {
        // SAFETY: the caller's promise.
        let peer = unsafe { address::read(name, length) }?;
        socket.assume(|port, options| {
            Ok(Role::Stream(Connection::start(port, peer, options.path, options.settings)?))
        })?;
        Poll::Ready(match socket.role.get() {
            Some(Role::Stream(connection)) => Ok(ready!(connection.opened(watch))?),
            Some(Role::Datagram(datagram)) => Ok(datagram.connect(peer)?),
            _ => Err(error!(EINVAL, "a listening rsocket cannot connect")),
        })
    };
    match blocking::on_socket(&mut Named::new(handle), Direction::Out, 0, connect) {
        Ok(()) => return 0,
        Err(Errno::EAGAIN) => call::set_errno(Errno::EINPROGRESS),
        Err(_) => {}
    }
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rgetsockname(
    handle: c_int,
    name: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    call::status(|| {
        ensure!(!length.is_null(), EFAULT, "the length is null");
        let own = local_address(&*table::socket(handle)?)?;
        // SAFETY: the caller's promise.
        unsafe { address::write(own, name, length) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rgetpeername(
    handle: c_int,
    name: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    call::status(|| {
        ensure!(!length.is_null(), EFAULT, "the length is null");
        let socket = table::socket(handle)?;
        let peer = match socket.datagram() {
            Some(datagram) => datagram.peer_address()?,
            None => socket.connection()?.peer_address()?,
        };
        // SAFETY: the caller's promise.
        unsafe { address::write(peer, name, length) };
        Ok(())
    })
}

/// It is variadic in C. On Linux's ABIs an `int` arrives as it does in a fixed argument.
#[unsafe(no_mangle)]
extern "C" fn rfcntl(handle: c_int, command: c_int, argument: c_int) -> c_int {
    call::count(|| {
        let socket = table::socket(handle)?;
        match command {
            libc::F_GETFL => return Ok(socket.status_flags.load(Relaxed)),
            libc::F_GETFD => return Ok(socket.descriptor_flags.load(Relaxed)),
            libc::F_SETFL => socket.status_flags.store(argument, Relaxed),
            libc::F_SETFD => socket.descriptor_flags.store(argument, Relaxed),
            _ => bail!(EOPNOTSUPP, "rsockets do not have command {command}"),
        }
        Ok(0)
    })
}

fn local_address(socket: &Socket) -> Result<SocketAddr> {
    if let Some(datagram) = socket.datagram() {
        return Ok(datagram.local_address()?);
    }
    let any: IpAddr = match socket.is_ipv6 {
        true => Ipv6Addr::UNSPECIFIED.into(),
        false => Ipv4Addr::UNSPECIFIED.into(),
    };
    let bound = socket.id().and_then(|id| id.local_address().ok()?.as_ip());
    Ok(bound.unwrap_or((any, 0).into()))
}
