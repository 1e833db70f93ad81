//! Random work requests. Each has memory of its own, which is freed as soon as it ends.

use std::sync::Arc;

use ferroce_engine::{Binding, SendData, SendOperation, SendRequest, Target};
use ferroce_types::{Access, Errno, QpState, QpType, RemoteAddress, SendFlags, Tag};

use super::Scenario;
use super::end::{BLANK, MARGIN, Request, Scattered};
use crate::{Endpoint, QKEY, Registered};

/// Sets the ids of receives apart from those of send requests.
pub const RECEIVE: u64 = 1 << 32;
pub const ROUTE_HEADER: usize = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Send,
    Write,
    Read,
    Atomic,
    Bind,
}

impl Scenario {
    pub(super) fn post_receive(&mut self, end: usize, too_short: bool) {
        let state = &self.ends[end];
        if state.usable().is_none() || state.state() == QpState::Reset || state.receives.len() >= 24
        {
            return;
        }
        let length = if too_short { self.random.below(64) } else { ROUTE_HEADER + self.largest };
        let memory = self.scatter(end, &vec![BLANK; length], Access::LOCAL_WRITE);
        let id = RECEIVE + self.ends[end].receives_posted;
        self.endpoint(end).post_receive(id, &memory.sges()).unwrap();
        self.ends[end].receives_posted += 1;
        self.ends[end].receives.push_back((id, memory));
    }

    /// Posts a request of any kind. If `forbidden`, it breaks one rule of memory access.
    pub(super) fn post_send(&mut self, end: usize, forbidden: bool) {
        let Some(peer) = self.ends[end].peer.filter(|_| self.ends[end].can_send()) else { return };
        let kinds: &[Kind] = match self.ends[end].qp_type {
            _ if self.ends[peer].usable().is_none() => &[Kind::Send],
            QpType::Ud => &[Kind::Send],
            QpType::Uc => &[Kind::Send, Kind::Write],
            _ if forbidden => &[Kind::Send, Kind::Write, Kind::Read],
            _ if self.random.chance(4) => &[Kind::Bind],
            _ => &[Kind::Send, Kind::Send, Kind::Write, Kind::Read, Kind::Atomic],
        };
        let kind = self.random.pick(kinds);
        let mut request = self.make_request(end, peer, kind, forbidden);
        if forbidden {
            self.disturb(end);
        }
        let fetches = matches!(kind, Kind::Read | Kind::Atomic);
        let is_inline =
            !fetches && !forbidden && request.data.len() <= 512 && self.random.chance(30);
        if fetches {
            let blank = vec![BLANK; request.data.len()];
            request.local = Some(self.scatter(end, &blank, Access::LOCAL_WRITE));
        } else if !is_inline {
            request.local = Some(self.scatter(end, &request.data, Access::empty()));
        }
        if forbidden && kind == Kind::Send {
            request.local.iter().for_each(|local| local.memory.release());
        }

        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, request.is_signalled);
        flags.set(SendFlags::FENCE, self.random.chance(10));
        flags.set(SendFlags::SOLICITED, self.random.chance(10));
        let sges = request.local.as_ref().map(Scattered::sges);
        let (front, back) = request.data.split_at(request.data.len() / 3);
        let pieces = if self.random.chance(50) { vec![front, back] } else { vec![&*request.data] };
        let qp_number = self.ends[peer].endpoint.as_ref().map_or(2, |peer| peer.qp.number());
        let (id, operation) = (self.ends[end].requests.len() as u64, request.operation);
        let outcome = self.endpoint(end).qp.post_send(&SendRequest {
            id,
            operation,
            flags,
            data: sges
                .as_ref()
                .map_or(SendData::Inline(&pieces[..]), |sges| SendData::Registered(sges)),
            target: self.ends[end].address.as_ref().map_or(Target::Peer, |address| {
                Target::Datagram { address, qp_number, qkey: QKEY }
            }),
        });
        let length = request.data.len();
        let about = format_args!("end {end}, {id}: {operation:?}, {length} bytes, {flags:?}");
        self.note(if forbidden { "forbidden requests" } else { "requests posted" }, about);
        let state = &mut self.ends[end];
        if let Err(error) = outcome {
            let is_full =
                state.requests.len() - state.ended >= Endpoint::CAPACITY.send_requests as usize;
            assert!(error.errno() == Errno::ENOMEM && is_full, "end {end} cannot post: {error}");
            return request.local.iter().for_each(|local| local.memory.release());
        }
        state.atomics += u64::from(kind == Kind::Atomic);
        let wants_receive = request.consumes_receive();
        state.requests.push(request);
        if wants_receive && self.is_awake(self.ends[peer].process) && self.random.chance(40) {
            self.post_receive(peer, false);
        }
    }

    fn make_request(&mut self, end: usize, peer: usize, kind: Kind, forbidden: bool) -> Request {
        let most = if self.ends[end].qp_type == QpType::Ud { 1024 } else { usize::MAX };
        let length = match self.random.below(10) {
            0 => 0,
            1..5 => self.random.below(100),
            5 => self.random.pick(&[256, 1024, 2048, 4096, 8192]) + self.random.below(3) - 1,
            _ => self.random.below(self.largest + 1),
        };
        let mut data = self.random.bytes(length.min(most).min(self.largest).max(forbidden.into()));
        let immediate = self.random.chance(40).then(|| self.random.bits() as u32);
        let mut target = None;
        let operation = match kind {
            Kind::Send => SendOperation::Send(immediate.map_or(Tag::None, Tag::Immediate)),
            Kind::Write | Kind::Read => {
                let (memory, remote) = self.make_target(peer, kind, &data, forbidden);
                target = Some(memory);
                match kind {
                    Kind::Read => SendOperation::Read(remote),
                    _ => SendOperation::Write(remote, immediate),
                }
            }
            Kind::Atomic => {
                let remote = self.ends[peer].counter.as_ref().expect("it is equipped").remote(0);
                let count = self.ends[end].atomics;
                data = count.to_ne_bytes().into();
                match self.random.chance(70) {
                    true => SendOperation::FetchAdd(remote, 1),
                    false => SendOperation::CompareSwap { remote, compare: count, swap: count + 1 },
                }
            }
            Kind::Bind => {
                data.clear();
                let key = self.ends[end].window.as_ref().expect("it is equipped").key();
                let access = Access::empty();
                SendOperation::BindWindow(Binding {
                    key,
                    region_key: 0,
                    address: 0,
                    length: 0,
                    access,
                })
            }
        };
        Request {
            operation,
            is_signalled: self.random.chance(70),
            data,
            local: None,
            target,
            is_forbidden: forbidden,
            has_succeeded: false,
        }
    }

    /// Has the peer register memory for a WRITE or READ of `data`.
    fn make_target(
        &mut self,
        peer: usize,
        kind: Kind,
        data: &[u8],
        forbidden: bool,
    ) -> (Arc<Registered>, RemoteAddress) {
        let mut bytes = vec![BLANK; data.len() + 2 * MARGIN];
        let (mut right, mut other_right) = (Access::REMOTE_WRITE, Access::REMOTE_READ);
        if kind == Kind::Read {
            bytes[MARGIN..][..data.len()].copy_from_slice(data);
            std::mem::swap(&mut right, &mut other_right);
        }
        let flaw = forbidden.then(|| self.random.below(6));
        let access = Access::LOCAL_WRITE | if flaw == Some(0) { other_right } else { right };
        let endpoint = self.endpoint(peer);
        let memory = Arc::new(match flaw {
            Some(1) => Registered::new(&endpoint.context.allocate_domain().unwrap(), bytes, access),
            _ => endpoint.register(bytes, access),
        });
        let mut remote = memory.remote(MARGIN as u64);
        match flaw {
            Some(2) => remote.key ^= 1,
            Some(3) => remote.address += MARGIN as u64 + 1,
            Some(4) => remote.address -= MARGIN as u64 + 1,
            Some(5) => memory.release(),
            _ => {}
        }
        self.ends[peer].targets.push(Arc::clone(&memory));
        (memory, remote)
    }

    fn scatter(&mut self, end: usize, bytes: &[u8], access: Access) -> Scattered {
        let cut = if self.random.chance(60) { 0 } else { self.random.below(bytes.len() + 1) };
        let bytes = [&bytes[cut..], &bytes[..cut]].concat();
        Scattered { memory: self.endpoint(end).register(bytes, access), cut }
    }
}
