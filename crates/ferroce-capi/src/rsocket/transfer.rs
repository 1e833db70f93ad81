//! Sending and receiving. Every form of the calls is made into a `msghdr`.

use std::ffi::{c_int, c_void};
use std::task::{Poll, ready};
use std::{mem, ptr};

use ferroce_socket::raw::{Connection, Datagram, MOST_PAYLOAD, Reading, Received, Watch};
use ferroce_types::{Result, ensure, error};
use libc::{iovec, msghdr, off_t, sockaddr, socklen_t};

use super::socket::{Direction, Socket};
use super::table::Named;
use super::turn::Turn;
use super::vectors::Vectors;
use super::{address, blocking};
use crate::call::{self, Required};

/// Room for any datagram that can arrive, and for small buffers that are worth sending as one.
const SCRATCH: usize = 2048;

/// What one attempt has moved.
#[derive(Clone, Copy)]
enum Moved {
    Part(usize),
    Last(usize),
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rsendmsg(
    handle: c_int,
    message: Option<&msghdr>,
    flags: c_int,
) -> isize {
    // SAFETY: the caller's promise.
    call::fast(|| message.required("msg")).map_or(-1, |it| unsafe { send(handle, it, flags, None) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rsendto(
    handle: c_int,
    bytes: *const c_void,
    length: usize,
    flags: c_int,
    name: *const sockaddr,
    name_length: socklen_t,
) -> isize {
    let vector = iovec { iov_base: bytes.cast_mut(), iov_len: length };
    let mut message = message(&vector, 1);
    (message.msg_name, message.msg_namelen) = (name.cast_mut().cast(), name_length);
    // SAFETY: the caller's promise.
    unsafe { send(handle, &message, flags, None) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rsend(
    handle: c_int,
    bytes: *const c_void,
    length: usize,
    flags: c_int,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe { rsendto(handle, bytes, length, flags, ptr::null(), 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rwrite(handle: c_int, bytes: *const c_void, length: usize) -> isize {
    // SAFETY: the caller's promise.
    unsafe { rsend(handle, bytes, length, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rwritev(handle: c_int, list: *const iovec, count: c_int) -> isize {
    // SAFETY: the caller's promise.
    unsafe { send(handle, &message(list, count), 0, None) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn riowrite(
    handle: c_int,
    bytes: *const c_void,
    length: usize,
    offset: off_t,
    flags: c_int,
) -> isize {
    let vector = iovec { iov_base: bytes.cast_mut(), iov_len: length };
    // SAFETY: the caller's promise.
    unsafe { send(handle, &message(&vector, 1), flags, Some(offset as u64)) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rrecvmsg(
    handle: c_int,
    message: Option<&mut msghdr>,
    flags: c_int,
) -> isize {
    // SAFETY: the caller's promise.
    call::fast(|| message.required("msg")).map_or(-1, |it| unsafe { receive(handle, it, flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rrecvfrom(
    handle: c_int,
    bytes: *mut c_void,
    length: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_length: Option<&mut socklen_t>,
) -> isize {
    let vector = iovec { iov_base: bytes, iov_len: length };
    let mut message = message(&vector, 1);
    if let Some(length) = &name_length {
        (message.msg_name, message.msg_namelen) = (name.cast(), **length);
    }
    // SAFETY: the caller's promise.
    let received = unsafe { receive(handle, &mut message, flags) };
    if let Some(length) = name_length {
        *length = message.msg_namelen;
    }
    received
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rrecv(
    handle: c_int,
    bytes: *mut c_void,
    length: usize,
    flags: c_int,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe { rrecvfrom(handle, bytes, length, flags, ptr::null_mut(), None) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rread(handle: c_int, bytes: *mut c_void, length: usize) -> isize {
    // SAFETY: the caller's promise.
    unsafe { rrecv(handle, bytes, length, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rreadv(handle: c_int, list: *const iovec, count: c_int) -> isize {
    // SAFETY: the caller's promise.
    unsafe { receive(handle, &mut message(list, count), 0) }
}

fn message(list: *const iovec, count: c_int) -> msghdr {
    // SAFETY: zeros are a message with no parts.
    let mut message: msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (list.cast_mut(), count as _);
    message
}

/// Sends into the stream, or to an `offset` that the peer has mapped.
///
/// # Safety
/// `message` is as `sendmsg` needs it.
unsafe fn send(handle: c_int, message: &msghdr, flags: c_int, offset: Option<u64>) -> isize {
    let arguments = call::fast(|| {
        ensure!(message.msg_controllen == 0, EOPNOTSUPP, "rsockets carry no control messages");
        let (name, length) = (message.msg_name.cast_const().cast(), message.msg_namelen);
        // SAFETY: the caller's promise.
        let peer = (length > 0 && !message.msg_name.is_null())
            .then(|| unsafe { address::read(name, length) });
        // SAFETY: the caller's promise.
        Ok((unsafe { buffers(message, flags) }?, peer.transpose()?))
    });
    let Ok((vectors, peer)) = arguments else { return -1 };
    in_parts(handle, Direction::Out, flags, vectors, |socket, vectors, done, watch| {
        if let (Some(datagram), None) = (socket.datagram(), offset) {
            let mut scratch = [0; MOST_PAYLOAD];
            let is_split = vectors.front().len() < vectors.left;
            if vectors.left > MOST_PAYLOAD {
                Err(error!(EMSGSIZE, "a datagram has at most {MOST_PAYLOAD} bytes"))?;
            }
            let payload = if is_split { vectors.gather(&mut scratch) } else { vectors.front() };
            ready!(datagram.send(payload, peer, watch))?;
            return Poll::Ready(Ok(Moved::Last(vectors.left)));
        }
        if peer.is_some() {
            Err(error!(EISCONN, "a stream takes no address to send to"))?;
        }
        let offset = offset.map(|offset| offset.saturating_add(done as u64));
        write_stream(socket.connection()?, vectors, offset, watch)
    })
}

#[inline]
fn write_stream(
    connection: &Connection,
    vectors: &Vectors<'_>,
    offset: Option<u64>,
    watch: &mut Watch<'_>,
) -> Poll<Result<Moved>> {
    let written = ready!(match vectors.front() {
        front if front.len() >= vectors.left.min(SCRATCH) => connection.write(front, offset, watch),
        _ => connection.write(vectors.gather(&mut [0; SCRATCH]), offset, watch),
    })?;
    if let Some(offset) = offset.filter(|_| written == 0 && vectors.left > 0) {
        tracing::warn!("riowrite: the peer has mapped nothing at offset {offset}");
    }
    Poll::Ready(Ok(if written > 0 { Moved::Part(written) } else { Moved::Last(0) }))
}

/// # Safety
/// `message` is as `recvmsg` needs it.
unsafe fn receive(handle: c_int, message: &mut msghdr, flags: c_int) -> isize {
    // SAFETY: the caller's promise.
    let Ok(vectors) = call::fast(|| unsafe { buffers(message, flags) }) else { return -1 };
    (message.msg_flags, message.msg_controllen) = (0, 0);
    let (name, wants_all) = (message.msg_name.cast::<sockaddr>(), flags & libc::MSG_WAITALL != 0);
    in_parts(handle, Direction::In, flags, vectors, |socket, vectors, done, watch| {
        let reading =
            if flags & libc::MSG_PEEK == 0 { Reading::Consume } else { Reading::Peek(done) };
        let (moved, source) = if let Some(datagram) = socket.datagram() {
            let Received { length, source } =
                ready!(read_datagram(datagram, vectors, reading, watch))?;
            message.msg_flags = if length > vectors.left { libc::MSG_TRUNC } else { 0 };
            let most = if flags & libc::MSG_TRUNC == 0 { vectors.left } else { length };
            (Moved::Last(length.min(most)), Some(source))
        } else {
            let moved = ready!(read_stream(socket, vectors, (reading, wants_all), watch))?;
            let is_named = done == 0 && !name.is_null();
            (moved, if is_named { socket.connection()?.peer_address().ok() } else { None })
        };
        if let Some(source) = source.filter(|_| !name.is_null()) {
            // SAFETY: the caller's promise.
            unsafe { address::write(source, name, &mut message.msg_namelen) };
        }
        Poll::Ready(Ok(moved))
    })
}

fn read_datagram(
    datagram: &Datagram,
    vectors: &Vectors<'_>,
    reading: Reading,
    watch: &mut Watch<'_>,
) -> Poll<Result<Received>> {
    let mut scratch = [0; SCRATCH];
    let received = ready!(datagram.receive(&mut scratch, reading, watch))?;
    vectors.scatter(&scratch[..received.length.min(SCRATCH)]);
    Poll::Ready(Ok(received))
}

#[inline]
fn read_stream(
    socket: &Socket,
    vectors: &mut Vectors<'_>,
    (reading, wants_all): (Reading, bool),
    watch: &mut Watch<'_>,
) -> Poll<Result<Moved>> {
    let into = vectors.front_mut();
    let length = ready!(socket.connection()?.read(into, reading, watch))?;
    let goes_on = length > 0 && (wants_all || length == into.len());
    Poll::Ready(Ok(if goes_on { Moved::Part(length) } else { Moved::Last(length) }))
}

/// # Safety
/// As for [`Vectors::new`].
#[inline]
unsafe fn buffers<'a>(message: &msghdr, flags: c_int) -> Result<Vectors<'a>> {
    ensure!(flags & libc::MSG_OOB == 0, EOPNOTSUPP, "rsockets have no urgent data");
    // SAFETY: the caller's promise.
    unsafe { Vectors::new(message.msg_iov, message.msg_iovlen as _) }
}

/// Works through the buffers, with no other thread's bytes in between. A failure counts only if
/// nothing was moved before it.
#[inline]
fn in_parts<'a>(
    handle: c_int,
    direction: Direction,
    flags: c_int,
    mut vectors: Vectors<'a>,
    mut next: impl FnMut(&Socket, &mut Vectors<'a>, usize, &mut Watch<'_>) -> Poll<Result<Moved>>,
) -> isize {
    let is_output = matches!(direction, Direction::Out);
    let wants_all = is_output || flags & libc::MSG_WAITALL != 0;
    let (mut named, mut done, mut has_kept_turn) = (Named::new(handle), 0, false);
    // Says whether the call is over. Progress starts the time limit anew.
    let mut attempt = |socket: &Socket, watch: &mut Watch<'_>| {
        let (turn, before) = (&socket.turns[direction as usize], done);
        let _moving = ready!(turn.enter(watch));
        while let Poll::Ready(moved) = next(socket, &mut vectors, done, watch)? {
            let (Moved::Part(length) | Moved::Last(length)) = moved;
            done += length;
            if matches!(moved, Moved::Last(_)) || length == vectors.left {
                return Poll::Ready(Ok(true));
            }
            vectors.advance(length);
        }
        let limit = socket.patience(direction, flags);
        if is_output && limit.is_some() {
            turn.owe_edge();
        }
        if done == before {
            return Poll::Pending;
        }
        let is_over = !wants_all || limit.is_some_and(|limit| limit.is_zero());
        if !is_over {
            turn.keep();
            has_kept_turn = true;
        }
        Poll::Ready(Ok(is_over))
    };
    let outcome = loop {
        match blocking::on_socket(&mut named, direction, flags, &mut attempt) {
            Ok(false) => {}
            outcome => break outcome,
        }
    };
    if has_kept_turn {
        Turn::give_up();
    }
    if done > 0 || outcome.is_ok() { done as isize } else { -1 }
}
