//! `rshutdown` and `rclose`.
//!
//! No kernel delivers what a process leaves behind at `_exit` or `exec`. So on a blocking socket
//! both wait while the peer is taking bytes. The rest is then delivered in the background.

use std::ffi::c_int;
use std::net::Shutdown;
use std::task::Poll;

use ferroce_socket::raw::{Connection, Watch, lock};
use ferroce_types::{Errno, Result, bail};

use super::blocking;
use super::socket::{Direction, Role, Socket};
use super::table::{self, Named, Object};
use crate::call;

#[unsafe(no_mangle)]
extern "C-unwind" fn rshutdown(handle: c_int, how: c_int) -> c_int {
    let mut named = Named::new(handle);
    let has_ended_writing = call::run(|| {
        let socket = named.socket()?;
        let how = match how {
            libc::SHUT_RD => Shutdown::Read,
            libc::SHUT_WR => Shutdown::Write,
            libc::SHUT_RDWR => Shutdown::Both,
            _ => bail!(EINVAL, "{how} is not SHUT_RD, SHUT_WR or SHUT_RDWR"),
        };
        // As in librdmacm, a socket with no connection has nothing to shut down.
        Ok(stream(&socket).is_some_and(|it| it.shutdown(how).is_ok()) && how != Shutdown::Read)
    });
    let outcome =
        has_ended_writing.and_then(|it| if it { linger(&mut named, false) } else { Ok(()) });
    outcome.map_or(-1, |()| 0)
}

/// The handle is closed even if this fails.
#[unsafe(no_mangle)]
extern "C-unwind" fn rclose(handle: c_int) -> c_int {
    let mut named = Named::new(handle);
    let was_open = call::run(|| {
        let Some(Object::Socket(_)) = table::find(handle) else { return Ok(false) };
        let socket = named.socket()?;
        let Some(connection) = stream(&socket) else { return Ok(false) };
        if lock(&socket.options).linger.is_some_and(|time| time.is_zero()) {
            connection.abort();
            return Ok(false);
        }
        Ok(connection.close().is_ok())
    });
    let outcome = was_open.and_then(|it| if it { linger(&mut named, true) } else { Ok(()) });
    let removed = call::run(|| table::remove(&named));
    removed.and(outcome.map_err(blocking::fail_quietly)).map_or(-1, |()| 0)
}

/// Waits for the peer to take the last bytes. Fails only if they may never arrive.
fn linger(named: &mut Named, obeys_option: bool) -> Result<(), Errno> {
    let mut owed = u32::MAX;
    loop {
        let (patience, is_last) = call::run(|| {
            let socket = named.socket()?;
            let option = lock(&socket.options).linger.filter(|_| obeys_option);
            let never = socket.patience(Direction::Out, 0).filter(|time| time.is_zero());
            Ok(match option.or(never) {
                Some(time) => (Some(time), true),
                None => (socket.connection()?.patience(&mut owed), false),
            })
        })?;
        let settle = |watch: &mut Watch<'_>| -> Poll<Result<()>> {
            named.socket()?.connection()?.settle(watch).map_err(Into::into)
        };
        match patience.map(|patience| blocking::despite_signals(!is_last, patience, settle)) {
            Some(Ok(None)) if !is_last => {}
            None | Some(Ok(_) | Err(Errno::EINTR)) => return Ok(()),
            Some(Err(errno)) => return Err(errno),
        }
    }
}

fn stream(socket: &Socket) -> Option<&Connection> {
    if let Some(Role::Stream(connection)) = socket.role.get() { Some(connection) } else { None }
}
