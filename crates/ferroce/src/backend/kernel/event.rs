//! Reading the kernel's events, and doing what they leave to user space.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ferroce_cm::Driving;
use ferroce_types::cm::{EventKind, PortSpace};
use ferroce_types::{Errno, Error, QpType, Result};
use ferroce_wire::ucma::{Command, EventDetail, EventReply};

use super::id::State;
use super::{Backend, Id, Ucma};
use crate::backend::Report;

#[derive(Clone)]
pub struct EventChannel {
    pub(super) ucma: Arc<Ucma>,
    pub(super) backend: Backend,
}

impl EventChannel {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.ucma.as_fd()
    }

    pub fn create_id(&self, space: PortSpace, qp_type: QpType, token: u64) -> Result<Id> {
        match self.ucma.ask(Command::CreateId { uid: token, space, qp_type }) {
            Ok(handle) => Ok(Id::new(self, handle, token, qp_type)),
            Err(error) if error.errno() == Errno::EINVAL => {
                let cause = format!("the kernel has no {space:?} port space for {qp_type:?} ids");
                Err(Error::new(Errno::EPROTONOSUPPORT, cause))
            }
            Err(error) => Err(error),
        }
    }

    pub fn poll(&self) -> Result<Option<Pending>> {
        let mut reply = Box::new(EventReply::BLANK);
        match self.ucma.call(Command::GetEvent, &mut *reply) {
            Err(error) if error.errno() == Errno::EAGAIN => return Ok(None),
            result => result?,
        }
        let event = EventReply::parse(&reply);
        let is_request = event.event == EventKind::ConnectRequest.raw();
        // Owned from here on, so that it is destroyed even if its listener is gone.
        let request = is_request.then(|| Id::new(self, event.id, 0, QpType::Rc));
        Ok(Some(Pending { reply, request }))
    }
}

/// An event whose id has not seen it yet.
pub struct Pending {
    reply: Box<[u8; 336]>,
    request: Option<Id>,
}

impl Pending {
    pub fn token(&self) -> u64 {
        EventReply::parse(&self.reply).uid
    }
}

impl Id {
    /// Gives what the program should see of the event, and the new id of a request.
    pub fn digest(&self, pending: Pending, new_token: u64) -> Option<(Report, Option<Id>)> {
        let Pending { reply, mut request } = pending;
        let event = EventReply::parse(&reply);
        let (detail, private_data) = event.detail(self.qp_type == QpType::Ud);
        let mut report = Report::new(EventKind::from_raw(event.event)?, event.status);
        (report.private_data, report.ece) = (private_data.to_vec(), event.ece);
        match detail {
            EventDetail::Connection(parameters) => report.connection = parameters,
            EventDetail::Datagram(parameters) => report.datagram = Some(parameters),
        }
        if let Some(request) = &mut request {
            (request.token, request.qp_type) = (new_token, self.qp_type);
        }
        let mut state = self.state();
        match report.kind {
            EventKind::ConnectResponse if state.queue_pair.is_some() => {
                self.finish_handshake(&mut state, &mut report);
            }
            EventKind::Rejected | EventKind::Disconnected if state.failed => return None,
            EventKind::Rejected => self.stop(&state, false),
            EventKind::MulticastJoin | EventKind::MulticastError => {
                finish_join(&mut state, event.id, &mut report)?;
            }
            _ => {}
        }
        Some((report, request))
    }

    fn finish_handshake(&self, state: &mut State, report: &mut Report) {
        let offered = state.queue_pair.as_ref().map(|(_, driving)| driving.ece);
        let ready = Driving::check_reply(offered.unwrap_or_default(), report.ece)
            .and_then(|()| self.make_ready(state, None));
        match ready.and_then(|()| self.confirm(state)) {
            Ok(()) => report.kind = EventKind::Established,
            Err(error) => {
                self.stop(state, false);
                state.failed = true;
                report.fail(EventKind::ConnectError, &error);
            }
        }
    }
}

/// Attaches the queue pair. Gives `None` if the group has been left since.
fn finish_join(state: &mut State, handle: u32, report: &mut Report) -> Option<()> {
    let membership = state.groups.iter_mut().find(|joined| joined.handle == handle)?;
    report.group = Some(membership.group);
    if report.kind == EventKind::MulticastJoin
        && !membership.send_only
        && let Some((queue_pair, _)) = &state.queue_pair
    {
        let address = report.datagram?.address;
        let (gid, lid) = (address.global.unwrap_or_default().destination, address.destination_lid);
        match queue_pair.attach(gid, lid) {
            Ok(()) => membership.attached = Some((queue_pair.clone(), gid, lid)),
            Err(error) => report.fail(EventKind::MulticastError, &error),
        }
    }
    Some(())
}
