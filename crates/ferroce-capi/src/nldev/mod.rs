//! RDMA netlink, through which iproute2's `rdma` and UCX ask about devices.
//!
//! The program gets a real netlink socket, of the protocol that is for user space. What it sends to
//! the kernel is caught here, and the [`answers`] go to its socket as ordinary datagrams.

mod answers;

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{slice, thread};

use ferroce_host::descriptor::Descriptor;
use ferroce_types::{Error, Result};
use ferroce_wire::netlink::messages;
use libc::{msghdr, socklen_t};
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};

use crate::call;
use crate::process::stand_ins;

/// The sockets that were handed out, each as its descriptor and inode; or 0.
static SOCKETS: [AtomicU64; 16] = [const { AtomicU64::new(0) }; _];
/// A bit for each of their descriptors, modulo 64, so that other sends cost one test.
static SIEVE: AtomicU64 = AtomicU64::new(0);

type Bytes = *const c_void;

stand_ins! { real:
    plain [socket] (family: c_int, kind: c_int, protocol: c_int) -> c_int {
        if (family, protocol) != (libc::AF_NETLINK, libc::NETLINK_RDMA) {
            return real(family, kind, protocol);
        }
        let socket = real(family, kind, libc::NETLINK_USERSOCK);
        if socket >= 0 && !remember(socket) {
            libc::close(socket);
            call::set_errno(ferroce_types::Errno::EMFILE);
            return -1;
        }
        socket
    }
    plain [send] (socket: c_int, bytes: Bytes, length: usize, flags: c_int) -> isize {
        if is_ours(socket) { serve(socket, &gather(&[(bytes, length)])) } else { real(socket, bytes, length, flags) }
    }
    plain [sendto] (socket: c_int, bytes: Bytes, length: usize, flags: c_int, to: Bytes, size: socklen_t) -> isize {
        if is_ours(socket) {
            return serve(socket, &gather(&[(bytes, length)]));
        }
        real(socket, bytes, length, flags, to, size)
    }
    plain [sendmsg] (socket: c_int, message: *const msghdr, flags: c_int) -> isize {
        if !is_ours(socket) || message.is_null() || (*message).msg_iov.is_null() {
            return real(socket, message, flags);
        }
        let vectors = slice::from_raw_parts((*message).msg_iov, (*message).msg_iovlen).iter();
        let pieces: Vec<_> = vectors.map(|it| (it.iov_base.cast_const(), it.iov_len)).collect();
        serve(socket, &gather(&pieces))
    }
}

/// # Safety
/// Each piece is null, or readable for its length.
unsafe fn gather(pieces: &[(Bytes, usize)]) -> Vec<u8> {
    let pieces = pieces.iter().filter(|(start, _)| !start.is_null());
    // SAFETY: the caller's promise.
    pieces
        .flat_map(|&(start, length)| unsafe { slice::from_raw_parts(start.cast(), length) })
        .copied()
        .collect()
}

/// What tells an open socket from later ones with its descriptor.
fn identify(socket: c_int) -> Option<u64> {
    let number = u32::try_from(socket).ok()?;
    // SAFETY: it is not -1, and a closed descriptor only makes the call fail.
    let facts = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(socket) }).ok()?;
    Some(u64::from(number) << 32 | u64::from(facts.st_ino as u32))
}

fn is_open(entry: u64) -> bool {
    entry != 0 && identify((entry >> 32) as c_int) == Some(entry)
}

fn remember(socket: c_int) -> bool {
    let Some(new) = identify(socket) else { return false };
    SIEVE.fetch_or(1 << (socket & 63), Ordering::Relaxed);
    let take = |old| (!is_open(old)).then_some(new);
    SOCKETS.iter().any(|slot| slot.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok())
}

#[inline]
fn is_ours(socket: c_int) -> bool {
    let holds_it = |slot: &AtomicU64| {
        let entry = slot.load(Ordering::Relaxed);
        let has_number = entry != 0 && (entry >> 32) as c_int == socket;
        if has_number && !is_open(entry) {
            let _ = slot.compare_exchange(entry, 0, Ordering::Relaxed, Ordering::Relaxed);
            return false;
        }
        has_number
    };
    SIEVE.load(Ordering::Relaxed) & 1 << (socket & 63) != 0 && SOCKETS.iter().any(holds_it)
}

fn serve(socket: c_int, requests: &[u8]) -> isize {
    call::count(|| {
        // SAFETY: it has just been seen to be open.
        let asker = address_of(unsafe { BorrowedFd::borrow_raw(socket) })?;
        deliver(messages(requests).flat_map(|it| answers::to(&it, asker.pid())).collect(), asker)?;
        Ok(requests.len() as isize)
    })
}

fn address_of(socket: BorrowedFd<'_>) -> Result<SocketAddrNetlink> {
    // As the kernel does at the first send. It fails if the socket is bound.
    let _ = rustix::net::bind(socket, &SocketAddrNetlink::new(0, 0));
    let own = rustix::net::getsockname(socket).and_then(SocketAddrNetlink::try_from);
    let own =
        own.map_err(|error| Error::system(format_args!("socket {}", socket.as_raw_fd()), error))?;
    Ok(SocketAddrNetlink::new(own.pid(), 0))
}

/// What the socket has no room for follows from a thread, as the program reads or until it closes.
fn deliver(datagrams: Vec<Vec<u8>>, to: SocketAddrNetlink) -> Result<()> {
    const WHAT: &str = "answering RDMA netlink";
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::USERSOCK));
    let sender = Descriptor::open(|| {
        rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)
    });
    let sender = sender.map_err(|error| Error::system(WHAT, error))?;
    for (place, datagram) in datagrams.iter().enumerate() {
        match rustix::net::sendto(&sender, datagram, SendFlags::DONTWAIT, &to) {
            Ok(_) => {}
            Err(Errno::AGAIN) => {
                let rest = move || {
                    let send = |it: &Vec<u8>| {
                        rustix::net::sendto(&sender, it, SendFlags::empty(), &to).map(drop)
                    };
                    _ = datagrams[place..].iter().try_for_each(send);
                };
                let started = ferroce_host::background::spawn(thread::Builder::new(), rest);
                return started.map(drop).map_err(|error| Error::system(WHAT, error));
            }
            Err(error) => return Err(Error::system(WHAT, error)),
        }
    }
    Ok(())
}
