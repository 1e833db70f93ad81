//! Sends questions and answers, and takes those that arrive.

use std::sync::Arc;
use std::time::Duration;

use super::message::{Addressee, Kind, Message, PortChoice, Question};
use super::ports::Gate;
use super::table::Key;
use crate::blocks::block_of;
use crate::{DropCause, Engine, Flow, Link, Origin, Parcel, Platform, lock};

/// An answer that took longer has waited for a stopped process, and says nothing about the path.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);
const HOP_LIMIT: u8 = 64;

impl<P: Platform> Engine<P> {
    /// Injected faults spare these messages, so that a peer under faults is never taken for paused.
    pub(super) fn say(
        &self,
        flow: &Flow,
        recipient: Addressee,
        way: PortChoice,
        kind: Kind,
        question: Question,
    ) {
        let (Some(standing), Ok(block)) = (self.platform().standing(), self.first_block()) else {
            return;
        };
        let message = Message { kind, block, mark: self.mark(), standing, question };
        let (header, payload) = &message.emit(recipient);
        let gate = Arc::new(Gate::new(recipient.own_port()));
        gate.set_own(way == PortChoice::Own);
        if let Ok(link) = self.platform().wire_link(&self.outbound(flow).with_ecn(0), &gate) {
            link.send_packet(&Parcel { header, flow, payload, origin: Origin::Local });
        }
    }

    /// Handles a datagram from another host to the first number of a block.
    pub(crate) fn handle_enquiry(self: &Arc<Self>, parcel: &Parcel<'_>) {
        let Some(message) = Message::parse(parcel.header, parcel.payload) else {
            return self.drops().count(DropCause::Malformed);
        };
        let back = Flow { hop_limit: HOP_LIMIT, ..parcel.flow.reversed() };
        if matches!(message.kind, Kind::PairQuestion | Kind::PairGone) {
            return self.handle_pair_message(&back, &message);
        }
        if message.kind != Kind::Question {
            return self.handle_answer(&back, &message);
        }
        let Message { question, standing, .. } = message;
        let kind = match question.subject {
            Addressee::Block(block) if !self.owns_block(block) => match self.block_link(block) {
                Ok(None) => Kind::Absent,
                Ok(Some(owner)) if owner.is_stranger() => Kind::Private,
                Ok(Some(owner)) if parcel.origin == Origin::Wire => {
                    return self.relay(&owner, parcel);
                }
                _ => return,
            },
            // Another listener's port may lead to the same UDP port.
            Addressee::Service(port)
                if question.way == PortChoice::Own && !self.cm.listens_on(port) =>
            {
                return;
            }
            _ => Kind::Here,
        };
        let sender = Addressee::Block(message.block);
        let way = if standing.has_standard_port { question.way } else { PortChoice::Own };
        self.say(&back, sender, way, kind, question);

        let (mut table, now) = (lock(&self.remotes.table), self.platform().now());
        if kind == Kind::Here && self.platform().standing().is_some() && table.has_room() {
            table.host(back.destination).set_silent(now, false);
            if table.reach(self, &back, sender).is_ok() {
                table.update(self, Key::of(&back, sender), |remote| {
                    remote.contact.handle_introduction(now, Some(standing), question.way);
                });
            }
        }
    }

    fn handle_pair_message(&self, back: &Flow, message: &Message) {
        let Message { kind, block, question, .. } = *message;
        let (asker, subject) = ((question.token >> 32) as u32, question.token as u32);
        if kind == Kind::PairGone {
            self.queue_pair(asker)
                .iter()
                .for_each(|qp| qp.handle_peer_gone(back.destination, subject));
        } else if self.owns_block(block_of(subject)) && self.queue_pair(subject).is_none() {
            let way =
                if message.standing.has_standard_port { question.way } else { PortChoice::Own };
            self.say(back, Addressee::Block(block), way, Kind::PairGone, question);
        }
    }

    fn handle_answer(&self, back: &Flow, message: &Message) {
        let Message { kind, block, mark, standing, question } = *message;
        let Question { subject, way, token, asked_at } = question;
        let (mut table, now) = (lock(&self.remotes.table), self.platform().now());
        let mut is_genuine = false;
        table.update(self, Key::of(back, subject), |it| {
            is_genuine = it.tokens[way as usize] == token
        });
        if !is_genuine {
            return self.drops().count(DropCause::UnexpectedManagement);
        }
        let host = table.host(back.destination);
        host.set_silent(now, false);
        // A refused knock means something only where one has been answered.
        if way == PortChoice::Own
            && standing.has_witness
            && !std::mem::replace(&mut host.was_knocked_at, true)
        {
            self.platform().knock(&self.outbound(back), Addressee::Block(block).own_port());
        }
        // A listener's answer tells of its block too, which saves a question.
        let is_listener = matches!(subject, Addressee::Service(_))
            && way == PortChoice::Own
            && table.enter(self, back, Addressee::Block(block), now).is_ok();
        for addressee in is_listener.then_some(Addressee::Block(block)).into_iter().chain([subject])
        {
            table.update(self, Key::of(back, addressee), |remote| match kind {
                Kind::Absent => remote.contact.handle_absence(now),
                Kind::Private => remote.contact.handle_private(),
                Kind::Here | Kind::Question | Kind::PairQuestion | Kind::PairGone => {
                    if !remote.contact.has_answered() && now - asked_at < LONGEST_ROUND_TRIP {
                        remote.path.handle_round_trip(now - asked_at);
                    }
                    if remote.contact.trusts(way) {
                        remote.handle_mark(mark);
                    }
                    remote.contact.handle_answer(now, standing, way);
                }
            });
        }
    }
}
