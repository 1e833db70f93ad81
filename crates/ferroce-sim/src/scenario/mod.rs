//! The random test: programs that connect, transfer, misbehave and die, on a network that fails.
//!
//! Besides integrity and order, it checks that nothing fails without a reason. Whatever may break
//! a connection marks it as *disturbed*, and an error on any other is a bug.

mod calls;
mod checks;
mod connecting;
mod end;
mod ending;
mod faults;
mod posting;
mod races;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferroce_engine::cm::{Channel, Id};
use ferroce_engine::{Engine, Platform};
use ferroce_types::Instant;

use self::end::End;
use self::faults::Outage;
use crate::{Process, Random, RingShape, Sim, Simulation, Weather};

/// How often each notable thing happened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally(pub BTreeMap<&'static str, u64>);

impl Tally {
    /// Adds another's counts to it.
    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(what, count)| *self.0.entry(what).or_default() += count);
    }

    fn count(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(what, count)| writeln!(formatter, "{count:>12} {what}"))
    }
}

/// Runs one seed, with header prediction and without.
///
/// # Panics
///
/// If a rule is broken, after printing how to replay it.
pub fn run(seed: u64) -> Tally {
    let _replay = Replay(seed);
    let mut tally = Tally::default();
    for predicts in [true, false] {
        tally.add(&run_once(seed, predicts));
        tally.add(&races::run(seed, predicts));
    }
    tally.count("seeds");
    tally
}

fn run_once(seed: u64, predicts: bool) -> Tally {
    tracing::debug!("prediction is {}", if predicts { "on" } else { "off" });
    let mut scenario = Scenario::new(seed, predicts);
    for _ in 0..scenario.random.within(10..=120) {
        scenario.act();
        let (micro, milli) = (Duration::from_micros, Duration::from_millis);
        let longest = match scenario.random.below(100) {
            0..45 => continue,
            45..80 => micro(40),
            80..95 => milli(1),
            95..99 => milli(50),
            _ => milli(3000),
        };
        let pause = scenario.random.up_to(longest);
        scenario.pass(pause);
    }
    scenario.settle();
    scenario.finish()
}

struct Replay(u64);

impl Drop for Replay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {0} failed; replay it with: cargo run -p ferroce-sim -- {0}", self.0);
        }
    }
}

struct Scenario {
    simulation: Simulation,
    random: Random,
    /// By process index; `None` once it has ended.
    programs: Vec<Option<Program>>,
    /// Every queue pair or id that there has been, with its history.
    ends: Vec<End>,
    outages: Vec<Outage>,
    /// Until when some process may not have heard of the latest crash.
    mourning_until: Instant,
    hosts: usize,
    /// The size of the longest message.
    largest: usize,
    /// The percentage of actions that may break something.
    mischief: usize,
    /// Whether the wire is so bad that any connection over it may fail.
    is_stormy: bool,
    /// Whether programs have stopped making new work.
    is_settling: bool,
    ended_engines: Vec<Weak<Engine<Sim>>>,
    tally: Tally,
}

struct Program {
    process: Process,
    channel: Arc<Channel<Sim>>,
    port: u16,
    listener: Option<Arc<Id<Sim>>>,
    /// Whether it reads events only now and then.
    is_slow: bool,
    is_stopped: bool,
}

impl Scenario {
    fn new(seed: u64, predicts: bool) -> Self {
        let mut random = Random(seed);
        let mut simulation = Simulation::new(random.bits());
        let weather = Weather {
            latency: Duration::from_micros(random.pick(&[5, 20, 500])),
            jitter: Duration::from_micros(random.pick(&[30, 1000, 20_000])),
            loss: random.pick(&[0, 0, 1, 5, 10, 30]),
            duplication: random.pick(&[0, 0, 2, 20]),
            reordering: random.pick(&[0, 0, 2, 20]),
            corruption: random.pick(&[0, 0, 2]),
            misdelivery: random.pick(&[0, 0, 10]),
            has_firewall: false,
        };
        let shape = RingShape {
            ring_bytes: random.pick(&[16 << 10, 16 << 10, 32 << 10]),
            lanes: random.pick(&[1, 2]),
            least_lent: random.pick(&[1024, 1024, 6000, u32::MAX]),
            most_lent: random.pick(&[4096, 8192, 1 << 20]),
            latency: Duration::from_micros(random.pick(&[2, 30, 400])),
        };
        tracing::debug!("{weather:?}, {shape:?}");
        simulation.set_weather(weather);
        simulation.set_ring_shape(shape);
        simulation.set_predicts(predicts);
        let mut scenario = Self {
            simulation,
            programs: Vec::new(),
            ends: Vec::new(),
            outages: Vec::new(),
            mourning_until: Instant(0),
            is_settling: false,
            hosts: random.within(1..=3),
            largest: match random.below(300) {
                0 => 150_000,
                _ => random.pick(&[600, 2100, 2100, 9000]),
            },
            mischief: random.pick(&[0, 3, 10, 25]),
            is_stormy: weather.loss > 10,
            ended_engines: Vec::new(),
            tally: Tally::default(),
            random,
        };
        let interface_mtu = scenario.random.pick(&[1280, 1500, 9000]);
        for _ in 0..scenario.hosts {
            scenario.simulation.add_host(interface_mtu);
        }
        for index in 0..scenario.random.within(2..=4) {
            scenario.start_program(index % scenario.hosts, 7000 + index as u16);
        }
        scenario
    }

    fn act(&mut self) {
        let Some(process) = self.pick_process() else { return };
        let thread = self.random.pick(&[0, 0, 1]);
        self.program(process).process.engine.platform().switch_to(thread);
        if self.random.chance(5) {
            // The program polls for a while, which leaves its links unarmed.
            let engine = &self.program(process).process.engine;
            (0..40).for_each(|_| _ = Sim::progress(engine, true));
        }
        let open = self.ends.iter().filter(|end| end.is_open()).count();
        if self.random.chance(self.mischief) {
            match (self.random.below(10), self.pick_end(End::is_open)) {
                (0..5, Some(end)) => self.make_any_call(end),
                (5..7, Some(end)) => self.post_send(end, true),
                _ => self.cause_fault(process),
            }
        } else if open == 0 || open < 8 && self.random.chance(6) {
            if self.random.chance(50) { self.connect(process) } else { self.pair(process) }
        } else if self.random.chance(10) {
            self.react(process);
        } else if let Some(end) = self.pick_end(End::can_send) {
            match self.random.below(20) {
                0..3 => self.post_receive(end, false),
                3 => self.make_harmless_call(end),
                _ => (0..self.random.pick(&[1, 1, 2, 5])).for_each(|_| self.post_send(end, false)),
            }
        }
    }

    /// Lets time pass, while the programs that are quick answer their wake-ups.
    fn pass(&mut self, duration: Duration) {
        let deadline = self.simulation.now() + duration;
        loop {
            for process in 0..self.programs.len() {
                self.answer_wake_up(process);
            }
            let stretch = self.end_outages().map_or(deadline, |next| next.min(deadline));
            while let Some(process) = self.simulation.step(stretch) {
                self.answer_wake_up(process);
            }
            if stretch == deadline {
                return;
            }
        }
    }

    fn answer_wake_up(&mut self, process: usize) {
        while self.programs[process].as_ref().is_some_and(|program| {
            !program.is_slow
                && !program.is_stopped
                && program.process.engine.platform().take_wake_up()
        }) {
            self.react(process);
        }
    }

    /// Reads whatever a program's descriptors show.
    fn react(&mut self, process: usize) {
        while self.program(process).channel.signal().is_raised() {
            if let Some(event) = self.program(process).channel.try_next().unwrap() {
                self.handle_event(process, event);
            }
        }
        for end in 0..self.ends.len() {
            if self.ends[end].process == process {
                self.reap(end);
            }
        }
    }

    fn program(&self, process: usize) -> &Program {
        self.programs[process].as_ref().expect("the program is running")
    }

    fn program_mut(&mut self, process: usize) -> &mut Program {
        self.programs[process].as_mut().expect("the program is running")
    }

    fn is_awake(&self, process: usize) -> bool {
        self.programs[process].as_ref().is_some_and(|program| !program.is_stopped)
    }

    fn pick_process(&mut self) -> Option<usize> {
        let awake: Vec<_> = (0..self.programs.len()).filter(|&it| self.is_awake(it)).collect();
        (!awake.is_empty()).then(|| self.random.pick(&awake))
    }

    fn pick_end(&mut self, wanted: impl Fn(&End) -> bool) -> Option<usize> {
        let suits = |&end: &usize| self.is_awake(self.ends[end].process) && wanted(&self.ends[end]);
        let suitable: Vec<_> = (0..self.ends.len()).filter(suits).collect();
        (!suitable.is_empty()).then(|| self.random.pick(&suitable))
    }

    fn note(&mut self, what: &'static str, about: fmt::Arguments<'_>) {
        tracing::debug!("[{} µs] {what}: {about}", self.simulation.now().0 / 1000);
        self.tally.count(what);
    }

    /// Allows a connection to fail from now on.
    fn disturb(&mut self, end: usize) {
        for end in [end].into_iter().chain(self.ends[end].peer) {
            self.ends[end].is_disturbed = true;
        }
    }

    fn may_fail(&self, end: usize) -> bool {
        let end = &self.ends[end];
        end.is_disturbed || end.peer.is_some_and(|peer| self.ends[peer].is_disturbed)
    }
}
