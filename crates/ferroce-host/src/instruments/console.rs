//! The name on which a process answers its own user's `ferroce status` and `ferroce inject`.
//!
//! A caller sends one request. The answer is `ok`, with any report in an attached memory file, or
//! else the cause of the refusal. The progress thread never waits for a caller.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use ferroce_engine::Injection;
use ferroce_types::{Error, Result, bail, error};
use rustix::event::epoll::EventFlags;
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags};

use super::report;
use crate::descriptor::Descriptor;
use crate::local::Credentials;
use crate::namespace::Namespace;
use crate::wakers::CONSOLE;
use crate::{Host, directory, lock};

/// The process ID and a random number follow.
pub(super) const PREFIX: &str = "status/";
pub(super) const SUCCESS: &str = "ok";
/// Comes before the answer to a fault, which may end the process before it can say more.
pub(super) const STARTING: &str = "starting";
pub(super) const LONGEST_MESSAGE: usize = 512;
const MOST_SILENT_CALLERS: usize = 16;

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

    /// Answers every caller that has spoken.
    pub(crate) fn serve(&self, host: &Host) {
        let mut silent = lock(&self.silent);
        silent.retain(|caller| !answer(host, caller));
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        while let Ok(caller) = Descriptor::open(|| rustix::net::accept_with(&self.listener, flags))
        {
            let watch = EventFlags::IN | EventFlags::ET;
            if Credentials::of(&caller).is_ok_and(Credentials::has_own_user_id)
                && !answer(host, &caller)
                && host.wakers.switchboard.add(&caller, CONSOLE, watch).is_ok()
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
fn answer(host: &Host, caller: &Descriptor) -> bool {
    let mut request = [0; LONGEST_MESSAGE];
    let length = match rustix::net::recv(caller, &mut request, RecvFlags::DONTWAIT) {
        Ok((length, _)) => length,
        Err(error) => return error != Errno::AGAIN,
    };
    // A caller that gave up while this process was stopped no longer wants its fault.
    if rustix::net::recv(caller, &mut [0], RecvFlags::DONTWAIT) != Err(Errno::AGAIN) {
        return true;
    }
    let outcome = perform(host, caller, &String::from_utf8_lossy(&request[..length]));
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

fn perform(host: &Host, caller: &Descriptor, request: &str) -> Result<Option<Descriptor>> {
    let injection = match request.split_once(' ').unwrap_or((request, "")) {
        ("status", _) => {
            let text = serde_json_wasm::to_vec(&report::describe(host));
            return store(&text.map_err(|error| error!(EINVAL, "{error}"))?).map(Some);
        }
        ("resources", _) => return store(&super::resources::describe(host)).map(Some),
        ("count", _) => {
            host.add_counts();
            return Ok(None);
        }
        ("remove-device", name) => Injection::RemoveDevice(name),
        ("port-down", name) => Injection::PortDown(name),
        ("restore", name) => Injection::Restore(name),
        ("qp-error", number) if let Ok(number) = number.parse() => {
            Injection::QueuePairError(number)
        }
        _ => bail!(EOPNOTSUPP, "its release of ferroce does not know this request"),
    };
    let _ = rustix::net::send(caller, STARTING.as_bytes(), SendFlags::NOSIGNAL);
    host.inject(injection).map(|()| None)
}

fn store(mut bytes: &[u8]) -> Result<Descriptor> {
    let system = |error| Error::system("storing its report", error);
    let file =
        Descriptor::open(|| rustix::fs::memfd_create(c"ferroce-status", MemfdFlags::CLOEXEC));
    let file = file.map_err(system)?;
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::write(&file, bytes).map_err(system)?..];
    }
    Ok(file)
}
