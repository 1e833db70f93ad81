//! From what the InfiniBand CM reports to the program's events.

use ferroce_types::cm::{DatagramParameters, Ece, EventKind, PortSpace};
use ferroce_types::{Errno, Result, ensure, error};
use ferroce_wire::mad::{SidrReply, SidrStatus};
use ferroce_wire::private_data::check_sdp_version;

use super::endpoint::{Endpoint, State};
use super::resolve::failure;
use super::{Id, Manager};
use crate::ib::{Connections, Notice};
use crate::{Environment, Event, EventDetail};

const TIMED_OUT: i32 = -Errno::ETIMEDOUT.0;

impl Manager {
    pub(super) fn take_notices(&mut self, environment: &mut dyn Environment) {
        while let Some((id, notice)) = self.connections.poll_notice() {
            if self.is_held(id) {
                // Its sender has withdrawn it, and the program need never know.
                _ = self.destroy_id(environment, id);
            } else if let Some(event) = self.event_for(environment, id, notice) {
                self.emit(event);
            }
        }
    }

    /// As `cma_ib_handler`.
    fn event_for(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        notice: Notice,
    ) -> Option<Event> {
        let endpoint = self.endpoints.live(id).ok()?;
        let connection = endpoint.connection?;
        // Only the end of timewait follows DISCONNECTED, and it follows nothing else.
        if (endpoint.state == State::Disconnected) != matches!(notice, Notice::TimewaitOver) {
            return None;
        }
        Some(match notice {
            Notice::Replied { parameters, ece, private_data } => {
                let vendor_id = self.connections.vendor_id(connection);
                let event = match check_reply(endpoint.space, vendor_id, ece, &private_data) {
                    Ok(()) => Event::new(id, EventKind::ConnectResponse),
                    Err(error) => {
                        self.abandon(environment, connection);
                        failure(id, EventKind::ConnectError, &error)
                    }
                };
                Event { detail: EventDetail::Connection(parameters), ece, private_data, ..event }
            }
            Notice::Established => Event::new(id, EventKind::Established),
            Notice::Rejected { reason, private_data, cause } => Event {
                private_data,
                ..Event::failure(id, EventKind::Rejected, reason.0.into(), cause)
            },
            Notice::Unanswered { cause } => {
                Event::failure(id, EventKind::Unreachable, TIMED_OUT, cause)
            }
            Notice::Disconnected { cause } => {
                endpoint.state = State::Disconnected;
                Event { cause, ..Event::new(id, EventKind::Disconnected) }
            }
            Notice::DisconnectUnanswered { cause } => {
                endpoint.state = State::Disconnected;
                Event::failure(id, EventKind::Disconnected, TIMED_OUT, cause)
            }
            Notice::TimewaitOver => Event::new(id, EventKind::TimewaitExit),
            Notice::SidrReplied(reply) => Event {
                private_data: reply.private_data.to_vec(),
                ..sidr_event(id, endpoint, &self.connections, connection, &reply)
            },
        })
    }
}

fn check_reply(space: PortSpace, vendor_id: u32, ece: Ece, private_data: &[u8]) -> Result<()> {
    if space == PortSpace::Sdp {
        check_sdp_version(private_data)
            .map_err(|reason| error!(EINVAL, "in the reply, {reason}"))?;
    }
    ensure!(
        ece.vendor_id == 0 || ece.vendor_id == vendor_id,
        EINVAL,
        "the reply names ECE vendor {:#x}, not {vendor_id:#x}",
        ece.vendor_id
    );
    Ok(())
}

/// As `cma_sidr_rep_handler` and `cma_set_qkey`.
fn sidr_event(
    id: Id,
    endpoint: &mut Endpoint,
    connections: &Connections,
    connection: u32,
    reply: &SidrReply,
) -> Event {
    let SidrReply { status, qp_number, qkey, .. } = *reply;
    if status != SidrStatus::SUCCESS {
        let cause = format!("the lookup ended with status {}: {status}", status.0);
        return Event::failure(id, EventKind::Unreachable, status.0.into(), cause);
    }
    if qkey == 0 || *endpoint.qkey.get_or_insert(qkey) != qkey {
        let error = error!(EINVAL, "the service's Q_Key {qkey:#x} is not one that the id can use");
        return failure(id, EventKind::AddressError, &error);
    }
    let parameters =
        DatagramParameters { address: connections.address(connection), qp_number, qkey };
    Event { detail: EventDetail::Datagram(parameters), ..Event::new(id, EventKind::Established) }
}
