//! Destruction, and the checks that nothing waits for ever and nothing leaks.

use std::time::Duration;

use ferroce_types::QpState;

use super::end::{End, Phase};
use super::{Scenario, Tally};
use crate::Weather;

/// Longer than a handshake's retries take once a peer has asked for more time.
const PATIENCE: Duration = Duration::from_secs(3600);

impl Scenario {
    /// Destroys an end in whatever state it is, its id first or last.
    pub(super) fn destroy(&mut self, end: usize) {
        self.disturb(end);
        if self.random.chance(50) {
            self.destroy_queue_pair(end);
        }
        self.ends[end].id.take().iter().for_each(|id| id.destroy().unwrap());
        self.destroy_queue_pair(end);
    }

    pub(super) fn destroy_queue_pair(&mut self, index: usize) {
        let end = &self.ends[index];
        let Some(endpoint) = &end.endpoint else { return };
        if let Some(id) = &end.id {
            // After an exit the id has gone already.
            drop(id.replace_queue_pair(None));
        }
        endpoint.qp.destroy().unwrap();
        self.forget_work(index);
        let end = &mut self.ends[index];
        end.targets.drain(..).for_each(|target| target.release());
        end.requests.iter_mut().flat_map(|it| it.local.take()).for_each(|it| it.memory.release());
        end.counter.iter().for_each(|counter| counter.release());
        end.window.take().iter().for_each(|window| window.destroy().unwrap());
        end.address.take().iter().for_each(|address| address.destroy().unwrap());
        end.endpoint.take().into_iter().for_each(crate::Endpoint::destroy);
    }

    /// Takes back the memory of a queue pair that was reset or destroyed.
    pub(super) fn forget_work(&mut self, end: usize) {
        self.poll(end);
        let end = &mut self.ends[end];
        let outstanding = end.requests[end.ended..].iter().filter_map(|it| it.local.as_ref());
        outstanding.for_each(|local| local.memory.buffer.free());
        end.ended = end.requests.len();
        end.receives.drain(..).for_each(|(_, local)| local.memory.release());
    }

    /// With the faults over and every program willing, all that is owed must come.
    pub(super) fn settle(&mut self) {
        tracing::debug!("settling");
        self.is_settling = true;
        self.programs.iter_mut().flatten().for_each(|program| program.is_slow = false);
        while let Some(until) = self.end_outages() {
            self.pass(until - self.simulation.now());
        }
        let (start, mut pause) = (self.simulation.now(), Duration::from_millis(1));
        loop {
            (0..self.ends.len()).for_each(|end| self.oblige(end));
            self.pass(pause);
            let mut debts = (0..self.ends.len()).filter_map(|end| Some((end, self.owed(end)?)));
            let Some((end, what)) = debts.next() else { break };
            let waited = self.simulation.now() - start;
            assert!(waited < PATIENCE, "end {end} waits for ever for {what}");
            pause = (pause * 2).min(Duration::from_secs(2));
        }
        // Unsignalled messages may still be on the way, and a poll would deliver them.
        self.pass(Duration::from_secs(1));
        for end in 0..self.ends.len() {
            let is_unseen = self.ends[end].endpoint.is_some() && self.poll(end) > 0;
            assert!(!is_unseen, "end {end} had a completion that woke nobody");
        }
    }

    /// Does what an end's peer or own requests may be waiting for.
    fn oblige(&mut self, end: usize) {
        if self.ends[end].phase == Phase::Requested && self.ends[end].id.is_some() {
            self.accept(end);
        }
        let Some(endpoint) = self.ends[end].usable() else { return };
        match endpoint.qp.state() {
            QpState::SendQueueDrained => endpoint.move_to(QpState::ReadyToSend).unwrap(),
            QpState::Error => return,
            _ => {}
        }
        let End { peer, served, .. } = self.ends[end];
        let requests = peer.map_or(&[][..], |peer| &self.ends[peer].requests);
        let wanted = requests.iter().skip(served).filter(|it| it.consumes_receive()).count();
        (self.ends[end].receives.len()..wanted).for_each(|_| self.post_receive(end, false));
    }

    fn owed(&self, index: usize) -> Option<&'static str> {
        let end = &self.ends[index];
        let peer = end.peer.map(|peer| &self.ends[peer]);
        let event = match end.phase {
            _ if end.id.is_none() => None,
            Phase::ResolvingAddress | Phase::ResolvingRoute => Some("a resolution"),
            Phase::Connecting | Phase::Accepted | Phase::Requested => Some("the handshake's end"),
            Phase::Disconnecting => Some("the end of its disconnection"),
            Phase::Established => peer.and_then(|peer| {
                let has_left = peer.id.is_none() || peer.phase == Phase::Disconnecting;
                // Between hosts a last DREQ may be lost, and only a death is then found out.
                let is_told = end.is_local || self.programs[peer.process].is_none();
                (has_left && is_told).then_some("news that its peer has left")
            }),
            Phase::Disconnected | Phase::Over | Phase::Removed => None,
        };
        event.or(end.owed_completion())
    }

    pub(super) fn finish(mut self) -> Tally {
        tracing::debug!("finishing");
        self.simulation.set_weather(Weather::default());
        (0..self.ends.len()).for_each(|end| self.destroy(end));
        let listeners = self.programs.iter_mut().flatten().flat_map(|it| it.listener.take());
        listeners.for_each(|listener| listener.destroy().unwrap());
        self.simulation.run(PATIENCE);
        assert!(self.simulation.is_idle(), "a timer outlives all objects");
        for program in self.programs.iter().flatten() {
            assert!(!program.channel.signal().is_raised(), "an event outlives its id");
        }
        for name in (0..self.hosts).flat_map(|host| self.simulation.names(host)) {
            assert!(name.contains("block/"), "the name {name} outlives its id");
        }
        for process in 0..self.programs.len() {
            if self.programs[process].is_some() {
                self.end_program(process);
            }
        }
        (0..self.ends.len()).for_each(|end| self.check_history(end));
        self.ends.clear();
        let leaked = self.ended_engines.iter().position(|engine| engine.strong_count() > 0);
        assert_eq!(leaked, None, "something holds an engine whose objects are all destroyed");
        self.tally.0.insert("simulated events", self.simulation.events());
        let counts = self.simulation.counts();
        self.tally.0.insert("loans pulled", counts.pulls);
        self.tally.0.insert("direct wake-ups", counts.direct_wake_ups);
        self.tally
    }
}
