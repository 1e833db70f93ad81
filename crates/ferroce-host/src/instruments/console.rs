//! The name on which a process answers its own user's `ferroce status` and `ferroce inject`.
//!
//! A caller sends one request. The answer is `ok`, with any report in an attached memory file, or
//! else the cause of the refusal. The progress thread never waits for a caller.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use ferroce_types::{Error, Result, error};
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags};

use crate::descriptor::Descriptor;
use crate::local::Credentials;
use crate::namespace::Namespace;
use crate::{directory, lock};

/// The process ID and a random number follow.
pub(super) const PREFIX: &str = "status/";
pub(super) const SUCCESS: &str = "ok";
/// Comes before the answer to a fault, which may end the process before it can say more.
pub(crate) const STARTING: &str = "starting";
pub(super) const LONGEST_MESSAGE: usize = 512;
const MOST_SILENT_CALLERS: usize = 16;

/// Carries out a caller's request, and returns any report.
type Perform<'a> = dyn Fn(&Descriptor, &str) -> Result<Option<Descriptor>> + 'a;

pub(crate) struct Console {
    listener: Descriptor,
    /// Callers that have yet to speak.
    silent: Mutex<VecDeque<Descriptor>>,
}

impl Console {
    pub(crate) fn open(namespace: &Namespace, random: u64) -> Result<Self> {
        let name = format!("{PREFIX}{}/{random:x}", std::process::id());
        let listener = directory::claim(namespace, &name)?;
        let listener = listener.ok_or_else(|| error!(EADDRINUSE, "the name {name} is taken"))?;
        Ok(Self { listener, silent: Mutex::default() })
    }

    /// Answers every caller that has spoken. `watch` asks to be called again when another does.
    pub(crate) fn serve(&self, perform: &Perform<'_>, watch: impl Fn(&Descriptor) -> bool) {
        let mut silent = lock(&self.silent);
        silent.retain(|caller| !answer(perform, caller));
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        while let Ok(caller) = Descriptor::open(|| rustix::net::accept_with(&self.listener, flags))
        {
            if Credentials::of(&caller).is_ok_and(Credentials::has_own_user_id)
                && !answer(perform, &caller)
                && watch(&caller)
            {
                if silent.len() == MOST_SILENT_CALLERS {
                    silent.pop_front();
                }
                silent.push_back(caller);
            }
        }
    }
}

impl AsFd for Console {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// Returns false if the caller has yet to speak.
fn answer(perform: &Perform<'_>, caller: &Descriptor) -> bool {
    let mut request = [0; LONGEST_MESSAGE];
    let length = match rustix::net::recv(caller, &mut request, RecvFlags::DONTWAIT) {
        Ok((length, _)) => length,
        Err(error) => return error != Errno::AGAIN,
    };
    // A caller that gave up while this process was stopped no longer wants its fault.
    if rustix::net::recv(caller, &mut [0], RecvFlags::DONTWAIT) != Err(Errno::AGAIN) {
        return true;
    }
    let outcome = perform(caller, &String::from_utf8_lossy(&request[..length]));
    let files: Vec<_> = outcome.iter().flatten().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&files));
    }
    let text = [IoSlice::new(outcome.as_ref().map_or_else(Error::cause, |_| SUCCESS).as_bytes())];
    if let Err(error) = rustix::net::sendmsg(caller, &text, &mut control, SendFlags::NOSIGNAL) {
        tracing::info!("the ferroce command got no answer: {error}");
    }
    true
}

/// A memory file that holds a report.
pub(crate) fn store(mut bytes: &[u8]) -> Result<Descriptor> {
    let system = |error| Error::system("storing its report", error);
    let file =
        Descriptor::open(|| rustix::fs::memfd_create(c"ferroce-status", MemfdFlags::CLOEXEC));
    let file = file.map_err(system)?;
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::write(&file, bytes).map_err(system)?..];
    }
    Ok(file)
}
