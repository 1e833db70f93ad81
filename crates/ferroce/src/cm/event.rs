//! Events, with their failures explained.

use std::io;

use ferroce_types::Errno;
use ferroce_types::cm::EventKind as Code;

use super::{DatagramParameters, Id, PeerOffer};
use crate::backend::Report;
use crate::{Address, Error, ErrorKind, Rejection, Result};

const NO_LISTENER: u16 = 8;

/// Something that happened to an id (`rdma_cm_event`).
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The id; for a connection request, the listener.
    pub id: Id,
    /// What happened.
    pub kind: EventKind,
}

/// What happened to an id.
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// The id has a device and a source address.
    AddressResolved,
    /// The destination could not be resolved.
    AddressError(Error),
    /// The path is known.
    RouteResolved,
    /// No path was found.
    RouteError(Error),
    /// A peer asks for a connection. Accept or reject on the new id; dropping it rejects.
    ConnectRequest(Id, PeerOffer),
    /// The peer accepted, and the id has no queue pair: ready your own, then [`Id::establish`].
    ConnectResponse(PeerOffer),
    /// The handshake failed on this side.
    ConnectError(Error),
    /// The peer did not answer, or refused a datagram lookup.
    Unreachable(Error),
    /// The peer refused a connection.
    Rejected(Error),
    /// The connection is ready, or a datagram service was found. The passive side's offer is empty.
    Established(PeerOffer),
    /// The connection has ended. Call [`Id::disconnect`] to answer, and to flush the queue pair.
    Disconnected,
    /// The id's device is gone. Drop the id.
    DeviceRemoval,
    /// The group at this address was joined, and is sent to with these parameters.
    MulticastJoin(Address, DatagramParameters),
    /// The group at this address could not be joined, or was lost.
    MulticastError(Address, Error),
    /// The interface's hardware address changed.
    AddressChange,
    /// The queue pair may be used for another connection.
    TimewaitExit,
}

impl Event {
    /// What happened; or the error, if it was a failure or the loss of the device.
    pub fn into_result(self) -> Result<EventKind> {
        match self.kind {
            EventKind::AddressError(error)
            | EventKind::RouteError(error)
            | EventKind::ConnectError(error)
            | EventKind::Unreachable(error)
            | EventKind::Rejected(error)
            | EventKind::MulticastError(_, error) => Err(error),
            EventKind::DeviceRemoval => Err(Error::new(ErrorKind::NoDevice, "the device is gone")),
            kind => Ok(kind),
        }
    }

    /// `None` for an event that no call here asks for.
    pub(super) fn new(id: Id, report: Report, request: Option<Id>) -> Option<Self> {
        let group = report.group.map(Address::from_raw);
        let kind = match report.kind {
            Code::AddressResolved => EventKind::AddressResolved,
            Code::AddressError => EventKind::AddressError(failure(report)),
            Code::RouteResolved => EventKind::RouteResolved,
            Code::RouteError => EventKind::RouteError(failure(report)),
            Code::ConnectRequest => {
                let request = request?;
                request.note_request(report.connection);
                EventKind::ConnectRequest(request, PeerOffer { datagram: None, ..offer(report) })
            }
            Code::ConnectResponse => EventKind::ConnectResponse(offer(report)),
            Code::ConnectError => EventKind::ConnectError(failure(report)),
            Code::Unreachable if report.status > 0 => EventKind::Unreachable(refusal(report)),
            Code::Unreachable => EventKind::Unreachable(failure(report)),
            Code::Rejected => EventKind::Rejected(refusal(report)),
            Code::Established => EventKind::Established(offer(report)),
            Code::Disconnected => EventKind::Disconnected,
            Code::DeviceRemoval => EventKind::DeviceRemoval,
            Code::MulticastJoin => EventKind::MulticastJoin(group?, report.datagram?),
            Code::MulticastError => EventKind::MulticastError(group?, failure(report)),
            Code::AddressChange => EventKind::AddressChange,
            Code::TimewaitExit => EventKind::TimewaitExit,
            _ => return None,
        };
        Some(Self { id, kind })
    }
}

fn offer(Report { private_data, connection, datagram, ece, .. }: Report) -> PeerOffer {
    PeerOffer { private_data, connection, datagram, ece }
}

fn failure(report: Report) -> Error {
    let errno = report.status.saturating_abs();
    let cause = report.cause.unwrap_or_else(|| match (report.kind, Errno(errno)) {
        (Code::AddressError, Errno::ETIMEDOUT) => "no host answers at that address".into(),
        (Code::AddressError | Code::RouteError, Errno::ENODEV) => {
            "no RDMA device is on the route: use the address of an interface that has one".into()
        }
        (Code::Unreachable, Errno::ETIMEDOUT) => {
            "the peer does not answer: check that it runs RDMA, and any firewall".into()
        }
        (kind, _) => format!("{kind:?}: {}", io::Error::from_raw_os_error(errno)),
    });
    Error::from_errno(errno, cause)
}

pub(super) fn refusal(report: Report) -> Error {
    // iWARP has no reasons. It gives an errno, and a program's refusal is a reset or has words.
    let reason = match Errno(-report.status) {
        Errno(..=0) => report.status as u16,
        Errno::ECONNREFUSED if report.private_data.is_empty() => NO_LISTENER,
        _ => 28,
    };
    let (by_application, cause) = match (report.kind == Code::Rejected, reason) {
        (true, NO_LISTENER) | (false, 1) => {
            (false, "nothing listens on that port: start the server first")
        }
        (true, 28) | (false, 2) => (
            true,
            "the peer refused, listens on another of its addresses, or runs another release of \
             ferroce on this host",
        ),
        (true, 4) => (false, "the peer gave up waiting"),
        (true, 10) => (false, "the peer still has an old connection to this queue pair: try again"),
        _ => (false, "the peer's connection manager refused"),
    };
    let rejection = Rejection { reason, by_application, private_data: report.private_data };
    Error::refused(rejection, format!("{cause} (reason {reason})"))
}
