//! What is known about one process of another host: which port reaches it, and whether it lives.
//!
//! Silence proves nothing, since the process may be stopped or the network cut. Evidence is an
//! answer, the host's refusal of a port that was open, or a sibling's word.

use std::time::Duration;

use ferroce_types::Instant;

use super::message::{Addressee, PortChoice};
use super::ports::Standing;

/// How long the own port has before the standard one is asked too.
const HEAD_START: Duration = Duration::from_millis(10);
/// How long first packets wait for an answer, and how long if the kernel vouches for the peer.
const PATIENCE: Duration = Duration::from_millis(250);
const PATIENCE_WITH_WITNESS: Duration = Duration::from_secs(4);
/// How long a process without the standard port waits before it calls a listener unreachable.
const PATIENCE_WHEN_PRIVATE: Duration = Duration::from_secs(3);
/// How long a connected peer may be silent before it is asked.
const IDLE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// A refusal may be stale, or a firewall's. So the peer has this long to contradict it.
const GRACE: Duration = Duration::from_secs(1);
/// How long one answered knock excuses the peer's silence.
const EXCUSE: Duration = Duration::from_millis(2500);
/// A network may pass knocks and no UDP. Unless it is seen to pass UDP, excuses end after this.
const LONGEST_UNPROVEN_PAUSE: Duration = Duration::from_secs(60);
/// Listeners come and go, so what is known of them is soon asked again, unless asking is slow.
const SERVICE_LIFETIME: Duration = Duration::from_secs(1);
pub(super) const SILENCE_LIFETIME: Duration = Duration::from_secs(60);

/// What the driver must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Ask(PortChoice),
    /// Have the peer's kernel say whether it lives.
    Knock,
    /// Send to a closed port, whose refusal shows that UDP passes.
    TestNetwork,
    /// Send packets this way, those that have waited too.
    Settle(PortChoice),
    /// Until then, silence spends no retry.
    Excuse(Instant),
    /// Nothing answered, so the host is off, or no ferroce runs there.
    NoteSilentHost,
    /// Nothing answers this process, which lacks the standard port.
    ReportUnreachable,
    /// Nobody listens.
    ReportRefused,
    ReportDead,
}

/// Questions that have not been answered.
#[derive(Clone, Copy, Debug)]
struct Enquiry {
    start: Instant,
    last_round: Option<Instant>,
    next_round: Instant,
    interval: Duration,
    has_witness: bool,
    udp_passes: bool,
}

#[derive(Debug)]
pub(super) struct Contact {
    addressee: Addressee,
    /// Whether this process lacks the standard port, and whether the peer does.
    is_private: bool,
    peer_is_private: bool,
    /// `None` while packets wait.
    way: Option<PortChoice>,
    /// Whether the peer is known to be ferroce, and to live as far as anybody knows.
    is_known: bool,
    has_answered: bool,
    answers_at_own_port: bool,
    has_witness: bool,
    /// When a question of its own last came to this process's own port.
    asked_directly_at: Option<Instant>,
    enquiry: Option<Enquiry>,
    /// When it is next asked, while connections depend on it.
    watch: Option<Instant>,
    /// When it counts as dead, unless it is heard from.
    condemned_at: Option<Instant>,
    /// From then on, it is looked for afresh.
    expiry: Option<Instant>,
    pub actions: Vec<Action>,
}

impl Contact {
    pub fn new(addressee: Addressee) -> Self {
        let is_host = addressee == Addressee::Host;
        Self {
            addressee,
            is_private: false,
            peer_is_private: false,
            way: is_host.then_some(PortChoice::Standard),
            is_known: false,
            has_answered: false,
            answers_at_own_port: false,
            has_witness: false,
            asked_directly_at: None,
            enquiry: None,
            watch: None,
            condemned_at: None,
            expiry: (!is_host).then_some(Instant(0)),
            actions: Vec::from_iter(is_host.then_some(Action::Settle(PortChoice::Standard))),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.way.is_some()
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered
    }

    pub fn is_expired(&self, now: Instant) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= now)
    }

    /// Starts to look for the peer. Packets wait for the outcome, unless the host `is_silent`.
    pub fn seek(&mut self, now: Instant, is_private: bool, is_silent: bool) {
        (self.is_private, self.way, self.expiry) = (is_private, None, None);
        self.answers_at_own_port = false;
        self.is_known &= !self.is_service();
        self.actions.push(Action::Ask(PortChoice::Own));
        if is_silent && !is_private {
            self.fall_back(now + SILENCE_LIFETIME);
        } else {
            self.enquire(now, HEAD_START);
        }
    }

    /// Notes that the peer is ferroce, from a handshake or from its own question.
    pub fn handle_introduction(
        &mut self,
        now: Instant,
        standing: Option<Standing>,
        way: PortChoice,
    ) {
        (self.is_known, self.condemned_at) = (true, None);
        let Some(standing) = standing else { return };
        self.handle_standing(now, standing);
        if self.peer_is_private {
            self.settle(PortChoice::Own);
        }
        if way == PortChoice::Own {
            self.asked_directly_at = Some(now);
        } else if self.way == Some(PortChoice::Own)
            && self.enquiry.is_none()
            && self.asked_directly_at.is_none_or(|at| now - at > HEAD_START)
        {
            // A firewall may have closed the own ports. Nothing else tells a side that only answers.
            self.actions.push(Action::Ask(PortChoice::Own));
            self.enquire(now, RETRY);
        }
        // Its question came through, so one that goes back the same way is worth a try.
        if way == PortChoice::Standard && self.way.is_none()
            || way == PortChoice::Own && !self.answers_at_own_port
        {
            self.actions.push(Action::Ask(way));
        }
    }

    /// Handles the peer's answer to a question that went this `way`.
    pub fn handle_answer(&mut self, now: Instant, standing: Standing, way: PortChoice) {
        let is_first_answer = self.enquiry.take().is_some() || self.way.is_none();
        (self.is_known, self.has_answered, self.condemned_at) = (true, true, None);
        self.handle_standing(now, standing);
        self.actions.push(Action::Excuse(Instant(0)));
        if way == PortChoice::Own {
            self.answers_at_own_port = true;
            self.settle(if standing.is_first { PortChoice::Standard } else { PortChoice::Own });
        } else if is_first_answer {
            self.answers_at_own_port = false;
            self.settle(PortChoice::Standard);
        }
        let lifetime = if self.answers_at_own_port { SERVICE_LIFETIME } else { SILENCE_LIFETIME };
        self.expiry = self.is_service().then(|| now + lifetime);
    }

    /// Whether an answer that came this `way` is the best that there can be.
    pub fn trusts(&self, way: PortChoice) -> bool {
        way == PortChoice::Own || !self.answers_at_own_port
    }

    /// Handles a sibling's word that the peer is another user's.
    pub fn handle_private(&mut self) {
        if self.way.is_none() {
            self.peer_is_private = true;
            self.settle(PortChoice::Own);
        }
    }

    /// Handles a sibling's word that nobody has the block.
    pub fn handle_absence(&mut self, now: Instant) {
        if self.way.is_none() && !self.is_known {
            self.enquiry = None;
            self.fall_back(now);
        }
        self.doubt(now);
    }

    /// Handles the host's report that nothing has the port of this `way`.
    pub fn handle_refusal(&mut self, now: Instant, way: PortChoice) {
        if self.way.is_none() && way == PortChoice::Own {
            self.enquiry.take_if(|_| !self.is_private && !self.is_known);
            return self.fall_back(now + SERVICE_LIFETIME);
        }
        if !self.is_service() {
            let is_evidence = match way {
                PortChoice::Own => self.answers_at_own_port || self.peer_is_private,
                PortChoice::Standard => !self.answers_at_own_port && !self.peer_is_private,
            };
            if is_evidence {
                self.doubt(now);
            }
        } else if self.way == Some(way) {
            (self.enquiry, self.expiry) = (None, Some(now));
            self.actions.push(Action::ReportRefused);
            if way == PortChoice::Own {
                self.fall_back(now + SERVICE_LIFETIME);
            }
        }
    }

    /// Notes that the host has refused some port, so UDP gets there.
    pub fn handle_network_proof(&mut self) {
        if let Some(enquiry) = &mut self.enquiry {
            enquiry.udp_passes = true;
        }
    }

    /// Handles the outcome of a knock. A refusal counts only if knocks are known to get through.
    pub fn handle_knock(&mut self, now: Instant, is_open: bool, knocks_pass: bool) {
        let Some(enquiry) = &mut self.enquiry else { return };
        if is_open {
            enquiry.has_witness = true;
            self.condemned_at = None;
            if enquiry.udp_passes || now - enquiry.start < LONGEST_UNPROVEN_PAUSE {
                self.actions.push(Action::Excuse(now + EXCUSE));
            }
        } else if knocks_pass && self.has_witness {
            self.doubt(now);
        }
    }

    /// Notes that a queue pair's requests go unanswered.
    pub fn handle_silence(&mut self, now: Instant) {
        let last_round = self.enquiry.and_then(|enquiry| enquiry.last_round);
        if self.is_known && last_round.is_none_or(|last| now - last >= RETRY) {
            if self.enquiry.is_none() {
                self.enquire(now, RETRY);
            }
            self.ask_everywhere(now);
        }
    }

    /// Says whether any connection would wait for ever if the peer died.
    pub fn set_watched(&mut self, now: Instant, is_watched: bool) {
        self.watch = is_watched.then(|| self.watch.unwrap_or(now + IDLE));
    }

    pub fn deadline(&self) -> Option<Instant> {
        let next = self.enquiry.map(|enquiry| enquiry.next_round).or(self.watch);
        next.into_iter().chain(self.condemned_at).min()
    }

    pub fn handle_timer(&mut self, now: Instant) {
        if self.condemned_at.take_if(|at| *at <= now).is_some() {
            (self.is_known, self.enquiry, self.watch) = (false, None, None);
            self.actions.extend([Action::Excuse(Instant(0)), Action::ReportDead]);
            if self.way.is_none() {
                self.fall_back(now);
            }
            self.expiry = Some(now);
            return;
        }
        let Some(enquiry) = &mut self.enquiry else {
            if self.watch.is_some_and(|at| at <= now) {
                self.actions.push(Action::Ask(PortChoice::Own));
                self.actions.extend(
                    (!self.answers_at_own_port).then_some(Action::Ask(PortChoice::Standard)),
                );
                self.enquire(now, RETRY);
            }
            return;
        };
        enquiry.next_round = now + enquiry.interval;
        enquiry.interval = LONGEST_RETRY.min(2 * enquiry.interval);
        // Time in which this process was stopped itself does not count: it asks once more.
        let waited = enquiry.last_round.map_or(Duration::ZERO, |last| last - enquiry.start);
        let patience = if enquiry.has_witness { PATIENCE_WITH_WITNESS } else { PATIENCE / 2 };
        if self.way.is_none() && waited >= patience {
            self.actions.extend((!self.is_known).then_some(Action::NoteSilentHost));
            self.fall_back(now + SILENCE_LIFETIME);
        }
        let is_stranded = self.is_private && !self.is_known;
        let is_over =
            if is_stranded { waited >= PATIENCE_WHEN_PRIVATE / 2 } else { waited >= patience };
        if self.way.is_none() || self.watch.is_some() || self.condemned_at.is_some() || !is_over {
            return self.ask_everywhere(now);
        }
        // While a queue pair waits for a paused peer, it keeps the enquiry going.
        if self.enquiry.and_then(|it| it.last_round).is_some_and(|last| now - last < EXCUSE)
            && self.is_known
        {
            return;
        }
        self.enquiry = None;
        if is_stranded {
            self.expiry = Some(now);
            self.actions.push(Action::ReportUnreachable);
        }
    }

    fn is_service(&self) -> bool {
        matches!(self.addressee, Addressee::Service(_))
    }

    fn handle_standing(&mut self, now: Instant, standing: Standing) {
        (self.peer_is_private, self.has_witness) =
            (!standing.has_standard_port, standing.has_witness);
        self.watch = self.watch.map(|_| now + IDLE);
    }

    fn enquire(&mut self, now: Instant, interval: Duration) {
        self.enquiry = Some(Enquiry {
            start: now,
            last_round: None,
            next_round: now + interval,
            interval,
            has_witness: false,
            udp_passes: false,
        });
    }

    fn ask_everywhere(&mut self, now: Instant) {
        self.actions.extend([Action::Ask(PortChoice::Own), Action::Ask(PortChoice::Standard)]);
        self.actions.extend((!self.is_service()).then_some(Action::Knock));
        if let Some(enquiry) = &mut self.enquiry {
            enquiry.last_round = Some(now);
            // Hosts ration their refusals, so none is spent on a short pause.
            if enquiry.has_witness
                && !enquiry.udp_passes
                && now - enquiry.start >= PATIENCE_WITH_WITNESS
            {
                self.actions.push(Action::TestNetwork);
            }
        }
    }

    /// Notes a sign that the peer has ended.
    fn doubt(&mut self, now: Instant) {
        if self.is_known && self.condemned_at.is_none() {
            self.condemned_at = Some(now + GRACE);
            self.enquire(now, RETRY);
            self.ask_everywhere(now);
        }
    }

    /// Settles without an answer. Where another user may have the standard port at either end, only
    /// connection requests go there. What is assumed of a listener holds until `expiry`.
    fn fall_back(&mut self, expiry: Instant) {
        let is_private = (self.is_private || self.peer_is_private) && !self.is_service();
        self.settle(if is_private { PortChoice::Own } else { PortChoice::Standard });
        self.expiry = self.is_service().then_some(expiry);
    }

    fn settle(&mut self, way: PortChoice) {
        if self.way.replace(way) != Some(way) {
            self.actions.push(Action::Settle(way));
        }
    }
}
