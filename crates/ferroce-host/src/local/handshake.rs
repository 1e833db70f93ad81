//! Starts a link: the side that connects sends one message, with the shared memory attached.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use ferroce_types::{Error, Result, bail, ensure};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::Peer;
use super::ring::Rings;
use crate::descriptor::Descriptor;

/// Names the layout of the rings and records. Change the number with either.
const HELLO: &[u8] = b"ferroce link 2";
/// The kernel limits the descriptors that one user has in flight.
const PASSING_ATTEMPTS: u32 = 50;

/// Who is at the other end of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// 0 if it is in a PID namespace that cannot be seen from here.
    pub process: i32,
    user: u32,
}

impl Credentials {
    pub fn of(socket: &Descriptor) -> Result<Self> {
        let mut found = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut size = size_of_val(&found) as libc::socklen_t;
        // SAFETY: the pointers are to a `ucred` and its size. rustix cannot report process 0.
        let status = unsafe {
            let value = (&raw mut found).cast();
            libc::getsockopt(
                socket.as_fd().as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                value,
                &mut size,
            )
        };
        if status != 0 {
            return Err(Error::system("asking who a peer is", std::io::Error::last_os_error()));
        }
        Ok(Self { process: found.pid, user: found.uid })
    }

    pub fn is_same_user(self) -> bool {
        self.process != 0 && self.has_own_user_id()
    }

    pub fn has_own_user_id(self) -> bool {
        self.user == rustix::process::geteuid().as_raw()
    }
}

/// What a connection to one of this process's names turned out to be.
pub enum Greeting {
    /// It has said nothing yet.
    Silent(Descriptor),
    /// It only wanted to know whether the name is taken.
    Gone,
    Link(Box<Peer>),
}

impl Peer {
    /// Starts a link over a socket just connected. The peer need not be running.
    pub fn greet(socket: Descriptor, credentials: Credentials, random: u64) -> Result<Self> {
        let (rings, file) = Rings::create(random)?;
        let files = [file.as_fd()];
        for _ in 0..PASSING_ATTEMPTS {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&files));
            match rustix::net::sendmsg(
                &socket,
                &[IoSlice::new(HELLO)],
                &mut control,
                SendFlags::NOSIGNAL,
            ) {
                Ok(_) => return Ok(Self::new(socket, credentials, rings)),
                Err(Errno::TOOMANYREFS) => std::thread::sleep(Duration::from_millis(2)),
                Err(error) => return Err(Error::system("greeting a local process", error)),
            }
        }
        bail!(EAGAIN, "too many of this user's descriptors are on their way to stopped processes")
    }

    /// Reads the greeting from a socket just accepted.
    pub fn welcome(socket: Descriptor) -> Result<Greeting> {
        let mut hello = [0; 32];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let length = match rustix::net::recvmsg(
            &socket,
            &mut [IoSliceMut::new(&mut hello)],
            &mut control,
            flags,
        ) {
            Ok(message) if message.bytes > 0 => message.bytes,
            Err(Errno::AGAIN) => return Ok(Greeting::Silent(socket)),
            _ => return Ok(Greeting::Gone),
        };
        let credentials = Credentials::of(&socket)?;
        let process = credentials.process;
        ensure!(
            &hello[..length] == HELLO,
            EPROTO,
            "process {process} runs another release of ferroce"
        );
        let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
            bail!(EMFILE, "no descriptor is free for the shared memory of process {process}");
        };
        let Some(file) = files.next() else {
            bail!(EPROTO, "process {process} sent no shared memory")
        };
        Ok(Greeting::Link(Box::new(Self::new(socket, credentials, Rings::open(file)?))))
    }
}
