//! Timeouts: resending, message receipts and timewait.

use std::time::Duration;

use ferroce_types::{Instant, Result, ensure};
use ferroce_wire::mad::{CmMad, Message, MessageReceipt, Subject};

use super::connection::{State, Unanswered};
use super::{Connections, Notice};
use crate::Environment;

/// The exponent of the time that either side may take to answer: about 4 s.
/// `CMA_CM_RESPONSE_TIMEOUT`.
pub(super) const RESPONSE_TIMEOUT: u8 = 20;
/// The exponent of the time that an MRA asks for: about 66 s. `CMA_CM_MRA_SETTING`.
const SERVICE_TIMEOUT: u8 = 24;
/// `CMA_MAX_CM_RETRIES`.
pub(super) const MAX_RETRIES: u8 = 15;
const MAX_EXPONENT: u8 = 31;
/// How often a request waits for a listener to come back: 2, 4, ... 256 ms.
const LISTENER_RETRIES: u8 = 8;

/// The time that an exponent stands for, rounded to a power of two of milliseconds, as in
/// `cm_convert_to_ms`.
pub(super) fn duration(exponent: u8) -> Duration {
    Duration::from_millis(1 << exponent.min(MAX_EXPONENT).saturating_sub(8))
}

/// The exponent that best covers a round trip and a device's delay together. As `cm_ack_timeout`.
pub(super) fn ack_timeout(round_trip: u8, ack_delay: u8) -> u8 {
    let doubled = round_trip.abs_diff(ack_delay) <= 1;
    (round_trip.max(ack_delay) + u8::from(doubled)).min(MAX_EXPONENT)
}

impl Unanswered {
    fn extend(&mut self, service_timeout: u8, round_trip: u8) {
        self.extended = true;
        self.interval = duration(service_timeout) + duration(round_trip);
    }
}

impl Connections {
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let first = self.deadlines.first().map(|&(deadline, _)| deadline);
        first.into_iter().chain(self.pacer.deadline()).min()
    }

    pub(crate) fn handle_timeout(&mut self, environment: &mut dyn Environment) {
        self.send_waiting(environment);
        let now = environment.now();
        while let Some(&(deadline, local_id)) = self.deadlines.first()
            && deadline <= now
        {
            self.expire(environment, local_id);
        }
    }

    /// When the retries run out, as `cm_process_send_error`.
    fn expire(&mut self, environment: &mut dyn Environment, local_id: u32) {
        let connection = self.get(local_id);
        let Some(unanswered) = &mut connection.unanswered else {
            self.close(local_id);
            return self.tell(local_id, Notice::TimewaitOver);
        };
        // A process of this host that lives and is silent is stopped, as in a debugger. On Linux
        // its kernel would have asked for more time.
        let stopped = connection.mad_path.local
            && matches!(connection.state, State::RequestSent | State::ReplySent);
        if unanswered.retries_left == 0 && stopped && !unanswered.extended {
            unanswered.retries_left = connection.max_retries;
            unanswered.extend(SERVICE_TIMEOUT, connection.queue_pair.primary.timeout);
        }
        if unanswered.retries_left > 0 {
            unanswered.retries_left -= 1;
            return self.send_unanswered(environment, local_id);
        }
        let (peer, name) = (connection.mad_path.flow.destination, unanswered.mad.message.name());
        let cause = format!("{peer} answered neither the {name} nor any of its retries");
        if connection.state == State::DisconnectSent {
            self.enter_timewait(environment, local_id);
            self.tell(local_id, Notice::DisconnectUnanswered { cause });
        } else {
            self.close(local_id);
            self.tell(local_id, Notice::Unanswered { cause });
        }
    }

    pub(super) fn set_deadline(&mut self, local_id: u32, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.get(local_id).deadline, deadline) {
            self.deadlines.remove(&(old, local_id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, local_id)));
    }

    /// Sends a message now, and again until the state changes or the retries run out.
    pub(super) fn send_reliably(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        message: Message,
        modifier: u32,
    ) {
        let connection = self.get(local_id);
        connection.unanswered = Some(Box::new(Unanswered {
            mad: CmMad { transaction: connection.transaction, modifier, message },
            retries_left: connection.max_retries,
            interval: connection.response_time,
            extended: false,
            waiting: true,
        }));
        let (mad_path, is_reply) = (connection.mad_path, connection.state == State::ReplySent);
        if mad_path.local
            || is_reply
            || self.pacer.admit(mad_path.flow.destination, local_id, environment.now())
        {
            self.send_if_waiting(environment, local_id);
        }
    }

    /// Sends the requests whose turn has come.
    pub(super) fn send_waiting(&mut self, environment: &mut dyn Environment) {
        while let Some((host, local_id)) = self.pacer.release(environment.now()) {
            if !self.send_if_waiting(environment, local_id) {
                self.pacer.settle(host);
            }
        }
    }

    /// Sends a connection's message if it has yet to leave, and returns whether that was so.
    pub(super) fn send_if_waiting(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
    ) -> bool {
        let unanswered = self.all.get_mut(&local_id).and_then(|it| it.unanswered.as_mut());
        let waited = unanswered.is_some_and(|unanswered| std::mem::take(&mut unanswered.waiting));
        if waited {
            self.send_unanswered(environment, local_id);
        }
        waited
    }

    fn send_unanswered(&mut self, environment: &mut dyn Environment, local_id: u32) {
        let connection = &*self.get(local_id);
        let Some(unanswered) = &connection.unanswered else { return };
        let block = connection.send_mad(environment, &unanswered.mad);
        let deadline = environment.now() + unanswered.interval;
        if matches!(connection.state, State::RequestSent | State::SidrRequestSent)
            && block.is_some()
        {
            self.set_peer_block(local_id, block);
        }
        self.set_deadline(local_id, Some(deadline));
    }

    /// Repeats a request that found no listener, if the last connection made is to the same
    /// service and still stands. Returns whether it will.
    ///
    /// Some servers say over a first connection that they are ready for a second, and only then
    /// listen again. They rely on the client being as slow as it is on Linux.
    pub(super) fn ask_again(&mut self, environment: &mut dyn Environment, local_id: u32) -> bool {
        let connection = &self.all[&local_id];
        let (State::RequestSent, Some(unanswered)) = (connection.state, &connection.unanswered)
        else {
            return false;
        };
        let server_lives =
            self.last_accepted.and_then(|id| self.all.get(&id)).is_some_and(|last| {
                last.state == State::Established
                    && last.service_id == connection.service_id
                    && last.mad_path.flow.destination == connection.mad_path.flow.destination
            });
        let retries = connection.max_retries - unanswered.retries_left;
        if !server_lives || retries >= LISTENER_RETRIES {
            return false;
        }
        self.set_deadline(local_id, Some(environment.now() + Duration::from_millis(2 << retries)));
        true
    }

    /// Tells a peer that repeats itself that the program has yet to answer.
    pub(super) fn send_mra(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        subject: Subject,
    ) {
        let connection = self.get(local_id);
        let receipt = MessageReceipt {
            local_id,
            remote_id: connection.remote_id,
            subject,
            service_timeout: SERVICE_TIMEOUT,
            ..MessageReceipt::default()
        };
        connection.send(environment, receipt);
    }

    /// As `cm_mra_handler`: only the first counts.
    pub(super) fn handle_mra(
        &mut self,
        environment: &mut dyn Environment,
        receipt: &MessageReceipt,
    ) -> Result<()> {
        let (remote_id, state) = match receipt.subject {
            Subject::REQUEST => (0, State::RequestSent),
            _ => (receipt.local_id, State::ReplySent),
        };
        let connection = self.find(receipt.remote_id, remote_id)?;
        ensure!(
            connection.state == state && receipt.subject != Subject::OTHER,
            EPROTO,
            "it is for {}, and the connection {}",
            receipt.subject,
            connection.state.describe()
        );
        if let Some(unanswered) = &mut connection.unanswered
            && !unanswered.extended
        {
            unanswered.extend(receipt.service_timeout, connection.queue_pair.primary.timeout);
            let deadline = environment.now() + unanswered.interval;
            self.set_deadline(receipt.remote_id, Some(deadline));
        }
        Ok(())
    }

    /// Waits for the connection's packets to leave the network. As `cm_enter_timewait`.
    pub(super) fn enter_timewait(&mut self, environment: &mut dyn Environment, local_id: u32) {
        self.close(local_id);
        self.enter(local_id, State::Timewait);
        let wait = duration(self.get(local_id).queue_pair.primary.timeout);
        self.set_deadline(local_id, Some(environment.now() + wait));
    }
}
