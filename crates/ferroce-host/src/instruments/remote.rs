//! Asks the calling user's processes on this host, through their consoles.

use std::fs::{self, File};
use std::io::{IoSliceMut, Read, Seek};
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use ferroce_engine::Injection;
use ferroce_types::{Errno, Error, Result, bail, ensure, error};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};

use super::console::{LONGEST_MESSAGE, PREFIX, STARTING, SUCCESS};
use crate::descriptor::Descriptor;
use crate::directory;
use crate::local::Credentials;
use crate::namespace::Namespace;

const PATIENCE: Duration = Duration::from_secs(2);
/// How many processes are asked at once, each through a descriptor.
const BATCH: usize = 256;

/// Each process's ID with its report in JSON, or why it gave none. The ID is 0 for a process in a
/// PID namespace that cannot be seen from here.
pub fn statuses() -> Result<Vec<(u32, Result<String>)>> {
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    Ok(ask("status", |_| true)?.into_iter().map(|(process, it)| (process, it.map(text))).collect())
}

/// Each process's ID with [its objects](super::resources), if it answers.
pub fn resources() -> Result<Vec<(u32, Vec<u8>)>> {
    Ok(ask("resources", |_| true)?
        .into_iter()
        .filter_map(|(process, it)| Some((process, it.ok()?)))
        .collect())
}

/// Has each process bring the [counters](super::counters) up to date.
pub(super) fn call_for_counts() -> Result<()> {
    ask("count", |_| true).map(drop)
}

/// Breaks or mends something in one process.
pub fn inject(process: u32, injection: Injection<'_>) -> Result<()> {
    let request = match injection {
        Injection::RemoveDevice(name) => format!("remove-device {name}"),
        Injection::PortDown(name) => format!("port-down {name}"),
        Injection::Restore(name) => format!("restore {name}"),
        Injection::QueuePairError(number) => format!("qp-error {number}"),
    };
    match ask(&request, |found| found == process)?.pop() {
        Some((_, answer)) => answer.map(drop),
        None => bail!(ENOENT, "it is not one of your processes that use ferroce on this host"),
    }
}

fn ask(request: &str, wanted: impl Fn(u32) -> bool) -> Result<Vec<(u32, Result<Vec<u8>>)>> {
    let (namespace, mut answers) = (Namespace::current()?, Vec::new());
    for names in directory::claimed_names(&namespace, PREFIX)?.chunks(BATCH) {
        let mut calls = Vec::new();
        for name in names {
            match directory::connect(&namespace, name) {
                Ok(Some(socket)) => {
                    let owner = Credentials::of(&socket)?;
                    let process = owner.process.cast_unsigned();
                    if owner.has_own_user_id()
                        && wanted(process)
                        && rustix::net::send(&socket, request.as_bytes(), SendFlags::NOSIGNAL)
                            .is_ok()
                    {
                        calls.push((process, socket));
                    }
                }
                Ok(None) => {}
                // It has been stopped for so long that its backlog is full.
                Err(error) if error.errno() == Errno::EAGAIN => {
                    let process = own_process_named(name).filter(|process| wanted(*process));
                    answers.extend(process.map(|process| (process, Err(silence()))));
                }
                Err(error) => return Err(error),
            }
        }
        let deadline = Instant::now() + PATIENCE;
        for (process, socket) in calls {
            answers.extend(hear(&socket, deadline).transpose().map(|answer| (process, answer)));
        }
    }
    answers.sort_by_key(|(process, _)| *process);
    Ok(answers)
}

/// `None` if the process has ended, or has become another user's.
fn hear(socket: &Descriptor, deadline: Instant) -> Result<Option<Vec<u8>>> {
    let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
    let _ = rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], left.as_ref());
    let mut text = [0; LONGEST_MESSAGE];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut text)];
    let length = match rustix::net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
    {
        Ok(message) if message.bytes > 0 => message.bytes,
        Err(rustix::io::Errno::AGAIN) => return Err(silence()),
        _ => return Ok(None),
    };
    let text = String::from_utf8_lossy(&text[..length]);
    if text == STARTING {
        return hear(socket, deadline + PATIENCE).map(|answer| answer.or(Some(Vec::new())));
    }
    ensure!(text == SUCCESS, EINVAL, "{text}");
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
        _ => None,
    });
    let read = |mut file: File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
    };
    let report = file.map_or(Ok(Vec::new()), read);
    report.map(Some).map_err(|error| Error::system("reading its report", error))
}

fn own_process_named(name: &str) -> Option<u32> {
    let process = name.split('/').nth(1)?.parse().ok()?;
    let owner = fs::metadata(format!("/proc/{process}")).ok()?.uid();
    (owner == rustix::process::geteuid().as_raw()).then_some(process)
}

fn silence() -> Error {
    error!(ETIMEDOUT, "it does not answer: it is stopped, or has no descriptor free")
}
