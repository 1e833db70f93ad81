//! What happens to processes and hosts: crashes, restarts, stops, partitions and lost devices.

use std::sync::Arc;
use std::time::Duration;

use ferroce_engine::cm::Channel;
use ferroce_types::Instant;

use super::end::End;
use super::{Program, Scenario};

/// Every connection must survive an outage as short as this.
const BRIEF: Duration = Duration::from_millis(10);

pub struct Outage {
    kind: Kind,
    until: Instant,
    is_brief: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Stop { process: usize },
    Partition { host: usize },
    NoDevice { host: usize },
}

impl Outage {
    /// A stopped process keeps its local connections. It may swallow others' packets on the wire.
    pub fn disturbs(&self, end: &End) -> bool {
        matches!(self.kind, Kind::NoDevice { .. }) || !self.is_brief && !end.is_local
    }
}

impl Scenario {
    pub(super) fn start_program(&mut self, host: usize, port: u16) {
        let process = self.simulation.spawn(host);
        let (index, channel) = (process.index, Channel::new(&process.engine).unwrap());
        let is_slow = self.random.chance(15);
        let program =
            Program { process, channel, port, listener: None, is_slow, is_stopped: false };
        self.programs.push(Some(program));
        self.listen(index);
    }

    pub(super) fn cause_fault(&mut self, process: usize) {
        let Program { process: crate::Process { host, .. }, port, .. } = *self.program(process);
        match self.random.below(10) {
            choice @ 0..3 => {
                if choice == 0 {
                    self.program(process).process.engine.shutdown();
                }
                self.note(if choice == 0 { "exits" } else { "crashes" }, format_args!("{process}"));
                self.end_program(process);
                // Its port must be free at once.
                self.start_program(host, port);
            }
            3 => {
                self.note("listeners closed or opened", format_args!("{process}"));
                self.disturb_where(|end| end.other_process == process && end.peer.is_none());
                match self.program_mut(process).listener.take() {
                    Some(listener) => listener.destroy().unwrap(),
                    None => self.listen(process),
                }
            }
            4..7 => self.begin_outage(Kind::Stop { process }),
            7..9 => self.begin_outage(Kind::Partition { host }),
            _ => self.begin_outage(Kind::NoDevice { host }),
        }
    }

    /// Kills a process, frees what it had, and checks that this leaves nothing behind.
    pub(super) fn end_program(&mut self, process: usize) {
        self.simulation.kill(process);
        self.mourning_until = self.simulation.now() + Duration::from_millis(1);
        self.disturb_where(|end| end.process == process || end.other_process == process);
        for end in 0..self.ends.len() {
            if self.ends[end].process == process {
                self.destroy(end);
            }
        }
        let program = self.programs[process].take().expect("the program is running");
        program.listener.iter().for_each(|listener| listener.destroy().unwrap());
        program.channel.destroy().unwrap();
        self.ended_engines.push(Arc::downgrade(&program.process.engine));
    }

    fn disturb_where(&mut self, wanted: impl Fn(&End) -> bool) {
        self.ends.iter_mut().for_each(|end| end.is_disturbed |= wanted(end));
    }

    fn begin_outage(&mut self, kind: Kind) {
        if self.outages.iter().any(|outage| outage.kind == kind) {
            return;
        }
        let longest = self.random.pick(&[BRIEF, Duration::from_secs(1), Duration::from_secs(20)]);
        let duration = self.random.up_to(longest);
        let what = match kind {
            Kind::Stop { .. } => "stops",
            Kind::Partition { .. } => "partitions",
            Kind::NoDevice { .. } => "devices removed",
        };
        self.note(what, format_args!("{kind:?} for {duration:?}"));
        let until = self.simulation.now() + duration;
        let outage = Outage { kind, until, is_brief: duration <= BRIEF };
        self.ends.iter_mut().for_each(|end| end.was_cut_off |= outage.disturbs(end));
        self.disturb_where(|end| end.was_cut_off);
        self.outages.push(outage);
        self.switch(kind, true);
    }

    /// Ends the outages that are over, and says when the next will be.
    pub(super) fn end_outages(&mut self) -> Option<Instant> {
        let now = self.simulation.now();
        while let Some(place) = self.outages.iter().position(|outage| outage.until <= now) {
            let kind = self.outages.remove(place).kind;
            tracing::debug!("{kind:?} is over");
            self.switch(kind, false);
        }
        self.outages.iter().map(|outage| outage.until).min()
    }

    fn switch(&mut self, kind: Kind, is_on: bool) {
        match kind {
            Kind::Stop { process } => {
                self.simulation.set_stopped(process, is_on);
                self.program_mut(process).is_stopped = is_on;
            }
            Kind::Partition { host } => self.simulation.set_cut_off(host, is_on),
            Kind::NoDevice { host } => self.simulation.set_up(host, !is_on),
        }
    }
}
