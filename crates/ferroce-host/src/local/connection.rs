//! The socket of a link. A byte on it is a doorbell, and a longer message passes a descriptor.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ferroce_link::{Pull, Pulled, Socket, System, Ticket};
use ferroce_transport::Fault;
use ferroce_types::{Error, Result};
use rustix::io::{self, Errno};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use rustix::process::Resource;

use super::pull;
use super::segment::Shared;
use crate::descriptor::Descriptor;
use crate::memory::Region;
use crate::signal::EventSignal;

/// What a user who has no number in this user namespace is called.
const OVERFLOW_USER: u32 = 65534;
/// Bells take at most one in so many of the descriptors that the process may have.
const BELLS_SHARE: u64 = 16;

static BELLS: AtomicU64 = AtomicU64::new(0);

/// Who is at the other end of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// 0 if it is in a PID namespace that cannot be seen from here.
    pub process: i32,
    pub(super) user: u32,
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

    pub fn has_own_user_id(self) -> bool {
        self.user == rustix::process::geteuid().as_raw()
    }
}

/// A peer's completion channel.
pub struct Bell(Descriptor);

impl Bell {
    fn new(descriptor: Descriptor) -> Option<Self> {
        let most = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let (bell, held) = (Self(descriptor), BELLS.fetch_add(1, Relaxed));
        (held < most / BELLS_SHARE).then_some(bell)
    }

    pub fn ring(&self, tokens: &AtomicU64) {
        let bell = libc::c_long::from(self.0.as_raw_fd());
        // SAFETY: the kernel only reads the word. Unlike `write`, this is no cancellation point.
        unsafe { libc::syscall(libc::SYS_write, bell, tokens.as_ptr(), 8_usize) };
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        BELLS.fetch_sub(1, Relaxed);
    }
}

/// What a readable socket had to say.
pub enum News {
    Doorbell,
    Bell(Ticket, Bell),
    HangUp,
}

/// The connection to the process at the other end of a link.
pub struct Connection {
    socket: Descriptor,
    credentials: Credentials,
    is_trusted: bool,
}

impl Connection {
    pub(super) fn new(socket: Descriptor, credentials: Credentials) -> Self {
        let may_be_unmapped = credentials.process == 0 && credentials.user == OVERFLOW_USER;
        Self { socket, credentials, is_trusted: credentials.has_own_user_id() && !may_be_unmapped }
    }

    pub fn credentials(&self) -> Credentials {
        self.credentials
    }

    /// Takes the next message from the socket.
    pub fn answer(&self) -> News {
        let mut bytes = [[0; 4]; 3];
        match receive(&self.socket, bytes.as_flattened_mut(), self.is_trusted) {
            Ok((1.., file)) => {
                let [sender, receiver, slot] = bytes.map(u32::from_ne_bytes);
                let ticket = Ticket { sender, receiver, slot: slot as u16 };
                file.and_then(Bell::new).map_or(News::Doorbell, |bell| News::Bell(ticket, bell))
            }
            Err(Errno::AGAIN | Errno::INTR) => News::Doorbell,
            _ => News::HangUp,
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<S: System<Memory = Region, Segment = Shared, Signal = EventSignal>> Socket<S> for Connection {
    fn process(&self) -> i32 {
        self.credentials.process
    }

    fn user(&self) -> u32 {
        self.credentials.user
    }

    fn is_trusted(&self) -> bool {
        self.is_trusted
    }

    fn ring(&self) {
        // A full socket holds doorbells enough, and a hang-up is seen elsewhere.
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    fn sever(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }

    fn has_hung_up(&self) -> bool {
        has_hung_up(&self.socket)
    }

    fn pass(&self, ticket: Ticket, signal: &EventSignal) -> bool {
        let bytes = [ticket.sender, ticket.receiver, ticket.slot.into()].map(u32::to_ne_bytes);
        send(&self.socket, bytes.as_flattened(), signal.as_fd()).is_ok()
    }

    fn lend(&self, memory: &Region, offset: u64, length: u32) -> Result<u64, Fault> {
        memory.lend(offset, length as usize)
    }

    fn read_word(&self, address: u64) -> Option<u64> {
        pull::word(self.credentials.process, address)
    }

    fn pull(&self, shared: &Shared, pull: Pull<'_, Region>) -> Result<Pulled, Fault> {
        pull::pull(self.credentials.process, shared, pull)
    }
}

/// Whether the other end has gone, even if messages are still to be read.
pub(super) fn has_hung_up(socket: impl AsFd) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

/// Sends a message with a descriptor attached.
pub(super) fn send(socket: impl AsFd, bytes: &[u8], file: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, files) = (SendAncillaryBuffer::new(&mut space), [file]);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags).map(drop)
}

/// Receives a message, and its descriptor if it `takes_file`. Returns its length too.
pub(super) fn receive(
    socket: &Descriptor,
    bytes: &mut [u8],
    takes_file: bool,
) -> io::Result<(usize, Option<Descriptor>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(if takes_file { &mut space } else { &mut [] });
    let mut length = Ok(0);
    let file = Descriptor::open(|| {
        let (buffers, flags) =
            (&mut [IoSliceMut::new(bytes)], RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT);
        length = rustix::net::recvmsg(socket, buffers, &mut control, flags).map(|it| it.bytes);
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next().ok_or(()),
            _ => Err(()),
        }
    });
    Ok((length?, file.ok()))
}
