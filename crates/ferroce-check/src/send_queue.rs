//! A send queue as the program knows it, and the requests that the device has yet to start.

use std::collections::VecDeque;

use ferroce_transport::{SendData, SendOperation, SendRequest, Target};
use ferroce_types::{Completion, CompletionStatus, RemoteAddress, SendFlags, Sge};

use crate::Site;
use crate::hostile::Wait;
use crate::regions::{Span, overlap};

/// The identifier of the end of a WRITE that was sent ahead of the rest.
const END_OF_WRITE: u64 = 0xfe0c_e0d0_f417_e5a1;
/// Shorter WRITEs land whole, as programs may expect of one or two cache lines.
const SHORTEST_SPLIT: u32 = 256;
const CACHE_LINE: u64 = 64;

/// A request that was posted, and that the device has not started. `A` is a datagram's address.
pub struct Held<A> {
    pub(crate) id: u64,
    pub(crate) operation: SendOperation,
    flags: SendFlags,
    pub(crate) sges: Vec<Sge>,
    inline: Option<Vec<u8>>,
    pub(crate) target: Target<A>,
    pub(crate) site: Site,
    /// Of its buffers when it was posted.
    pub(crate) digest: Option<u64>,
}

impl<A: Clone> Held<A> {
    pub(crate) fn new(request: &SendRequest<'_, A>, site: Site, digest: Option<u64>) -> Self {
        let SendRequest { id, operation, flags, data, target } = *request;
        let (sges, inline) = match data {
            SendData::Registered(sges) => (sges.to_vec(), None),
            SendData::Inline(pieces) => (Vec::new(), Some(pieces.concat())),
        };
        let target = match target {
            Target::Peer => Target::Peer,
            Target::SharedQueue(number) => Target::SharedQueue(number),
            Target::Datagram { address, qp_number, qkey } => {
                Target::Datagram { address: address.clone(), qp_number, qkey }
            }
        };
        Self { id, operation, flags, sges, inline, target, site, digest }
    }

    /// Hands it to `post`.
    pub fn post<R>(&self, post: impl FnOnce(&SendRequest<'_, A>) -> R) -> R {
        let bytes = self.inline.as_deref();
        let data = match &bytes {
            Some(bytes) => SendData::Inline(std::slice::from_ref(bytes)),
            None => SendData::Registered(&self.sges),
        };
        let target = match self.target {
            Target::Peer => Target::Peer,
            Target::SharedQueue(number) => Target::SharedQueue(number),
            Target::Datagram { ref address, qp_number, qkey } => {
                Target::Datagram { address, qp_number, qkey }
            }
        };
        post(&SendRequest {
            id: self.id,
            operation: self.operation,
            flags: self.flags,
            data,
            target,
        })
    }

    /// Cuts the last cache lines off a long WRITE, as a request of their own.
    pub(crate) fn split_end(&mut self) -> Option<Self> {
        let SendOperation::Write(remote, None) = self.operation else { return None };
        let total: u64 = self.sges.iter().map(|sge| u64::from(sge.length)).sum();
        let last = self.sges.last_mut().filter(|sge| sge.length >= SHORTEST_SPLIT)?;
        let end = remote.address.checked_add(total)?;
        let length = CACHE_LINE + end % CACHE_LINE;
        let address = last.address.checked_add(u64::from(last.length) - length)?;
        last.length -= length as u32;
        Some(Self {
            id: END_OF_WRITE,
            operation: SendOperation::Write(
                RemoteAddress { address: end - length, ..remote },
                None,
            ),
            flags: self.flags & SendFlags::FENCE,
            sges: vec![Sge { address, length: length as u32, key: last.key }],
            inline: None,
            target: self.target.clone(),
            site: self.site,
            digest: None,
        })
    }
}

/// Why a send queue stands still.
pub(crate) struct Hold {
    pub wait: Wait,
    pub site: Site,
    /// Whether only polls of its own completion queue count.
    pub is_stubborn: bool,
    pub splits: bool,
}

/// A part of the buffer of a READ or an atomic that is outstanding.
pub(crate) struct Fetch {
    serial: u64,
    pub site: Site,
    pub local: Span,
    /// A READ's key and source.
    pub remote: Option<(u32, Span)>,
}

struct Posted {
    id: u64,
    site: Site,
    is_signalled: bool,
}

pub(crate) struct SendQueue<A> {
    /// The requests whose slots are not yet free, and how many there were before them.
    posted: VecDeque<Posted>,
    retired: u64,
    pub fetches: VecDeque<Fetch>,
    /// Requests from this serial number on have no fence behind them.
    unfenced: u64,
    pub held: VecDeque<Held<A>>,
    pub hold: Option<Hold>,
    /// How many requests in a row were signalled.
    pub signalled_run: u32,
    /// How the end of a split WRITE failed.
    failure: Option<CompletionStatus>,
}

impl<A> Default for SendQueue<A> {
    fn default() -> Self {
        Self {
            posted: VecDeque::new(),
            retired: 0,
            fetches: VecDeque::new(),
            unfenced: 0,
            held: VecDeque::new(),
            hold: None,
            signalled_run: 0,
            failure: None,
        }
    }
}

impl<A> SendQueue<A> {
    pub fn outstanding(&self) -> u32 {
        self.posted.len() as u32
    }

    pub fn awaits_completion(&self) -> bool {
        self.posted.iter().rev().any(|request| request.is_signalled)
    }

    fn next_serial(&self) -> u64 {
        self.retired + self.posted.len() as u64
    }

    pub fn fence(&mut self) {
        self.unfenced = self.next_serial();
    }

    /// Notes a buffer of the request that is pushed next.
    pub fn add_fetch(&mut self, site: Site, local: Span, remote: Option<(u32, Span)>) {
        self.fetches.push_back(Fetch { serial: self.next_serial(), site, local, remote });
    }

    pub fn push(&mut self, id: u64, site: Site, is_signalled: bool) {
        self.signalled_run = if is_signalled { self.signalled_run.saturating_add(1) } else { 0 };
        self.posted.push_back(Posted { id, site, is_signalled });
    }

    pub fn unfenced_fetches(&self) -> impl Iterator<Item = &Fetch> {
        self.fetches.iter().rev().take_while(|fetch| fetch.serial >= self.unfenced)
    }

    /// A READ or an atomic into `span` that the device has not even started.
    pub fn held_fetch(&self, span: &Span) -> Option<&Fetch> {
        let first = self.next_serial().saturating_sub(self.held.len() as u64);
        let mut held = self.fetches.iter().rev().take_while(|fetch| fetch.serial >= first);
        held.find(|fetch| overlap(&fetch.local, span))
    }

    /// Whether `completion` is the program's. The failure of a WRITE's end becomes the WRITE's.
    pub fn claim(&mut self, completion: &mut Completion) -> bool {
        if completion.id == END_OF_WRITE && completion.status != CompletionStatus::Success {
            self.failure = Some(completion.status);
            return false;
        }
        completion.status = self.failure.take().unwrap_or(completion.status);
        true
    }

    /// Frees the slots up to `completion`'s, tells of the buffers that were `filled`, and gives
    /// the place where it was posted.
    pub fn retire(
        &mut self,
        completion: &Completion,
        mut filled: impl FnMut(Span),
    ) -> Option<Site> {
        let failed = completion.status != CompletionStatus::Success;
        let is_it = |it: &Posted| it.id == completion.id && (failed || it.is_signalled);
        let count = self.posted.iter().position(is_it)? + 1;
        let site = self.posted[count - 1].site;
        self.posted.drain(..count);
        self.retired += count as u64;
        while let Some(fetch) = self.fetches.pop_front_if(|fetch| fetch.serial < self.retired) {
            filled(fetch.local);
        }
        Some(site)
    }
}
