//! Lets an ACK travel with the program's answer. That saves a system call each way between hosts,
//! and a cache miss on one host, where the link sees to it.
//!
//! Between hosts, an ACK is held back only on a queue pair whose program has just been seen to answer
//! at once. To the peer, a process that then dies looks like an ACK that the network lost.

use std::time::Duration;

use ferroce_transport::Environment;
use ferroce_types::Instant;

use super::session::Session;
use crate::Platform;

const PROMPT: Duration = Duration::from_micros(20);

#[derive(Debug, Default)]
pub(super) struct Conversation {
    /// When the message came that has not been answered.
    received_at: Option<Instant>,
    answers_promptly: bool,
    /// Whether the program has posted a send request since the last message came.
    has_posted: bool,
    holding: bool,
}

impl Conversation {
    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        self.holding
    }

    /// Notes that an ACK goes out. Returns whether it had been held back.
    #[inline]
    pub(super) fn release_ack(&mut self) -> bool {
        std::mem::take(&mut self.holding)
    }
}

impl<P: Platform> Session<'_, P> {
    /// Decides, once packets have been handled, whether their ACK stays behind.
    #[inline]
    pub(super) fn consider_holding_ack(&mut self, may_hold: bool) -> bool {
        if self.surroundings.staged.as_ref().is_none_or(|staged| staged.receives.is_empty()) {
            return false;
        }
        self.expects_answer = std::mem::take(&mut self.state.conversation.has_posted);
        if !may_hold {
            return false;
        }
        let owes_only_ack = self.state.transport.owes_only_ack();
        let conversation = &mut self.state.conversation;
        let was_answered = conversation.received_at.replace(self.surroundings.now()).is_none();
        conversation.holding = owes_only_ack && was_answered && conversation.answers_promptly;
        self.holds_ack = conversation.holding;
        self.holds_ack
    }

    /// Notes that the program posts a send request.
    #[inline]
    pub(super) fn note_posting(&mut self) {
        let conversation = &mut self.state.conversation;
        conversation.has_posted = true;
        if let Some(received_at) = conversation.received_at.take() {
            conversation.answers_promptly = self.surroundings.now() - received_at < PROMPT;
        }
    }
}
