//! A queue pair's way to and from its link while packets are recorded or impaired.

use ferroce_transport::{Discard, Fault, Gather, Memory, Outlet, Payload};
use ferroce_types::{Instant, Mtu};
use ferroce_wire::{Header, packet};

use super::QueuePair;
use super::session::{Session, State};
use crate::instruments::{DelayLine, Dice, Fate};
use crate::{Arrival, DropCause, Engine, Faults, Flow, Link, Platform, QueuePairStatus, Recorder};

/// With this much held back, the queue pair must wait.
const MOST_HELD_BYTES: usize = 1 << 20;
const LARGEST_BURST: u32 = 64 << 10;

#[derive(Default)]
pub(super) struct Tap {
    /// The decisions for its requests and its responses, if it is under faults.
    dice: Option<[Dice; 2]>,
    /// Its own, in place of the engine's.
    faults: Option<Faults>,
    held: DelayLine<(Header, Mtu)>,
    /// When the engine has been asked to call back for `held`.
    wake: Option<Instant>,
}

impl Tap {
    pub(super) fn for_new_queue_pair<P: Platform>(engine: &Engine<P>) -> Option<Box<Self>> {
        let tap = || Box::new(Self { dice: engine.new_dice(), ..Self::default() });
        engine.is_instrumented().then(tap)
    }

    /// Whether even a local link may lose its packets.
    pub(super) fn is_lossy(&self) -> bool {
        self.dice.is_some()
    }

    /// Sends the held packets that are due by `now`. Returns when the next is.
    fn release<M: Memory>(
        &mut self,
        link: &mut impl Link<M>,
        number: u32,
        now: Instant,
    ) -> Option<Instant> {
        let mut outlet = link.open(number);
        self.held.release(now, |(header, mtu), payload| {
            let length = payload.len() as u32;
            (length == 0 || outlet.room(length).is_some())
                && outlet.transmit(header, *mtu, length, payload).is_ok()
        })
    }

    /// Lets all that is held go, since the queue pair has stopped.
    pub(super) fn stop<M: Memory>(&mut self, link: Option<&mut impl Link<M>>, number: u32) {
        link.map(|link| self.release(link, number, Instant(u64::MAX)));
        let Self { dice, faults, .. } = *self;
        *self = Self { dice, faults, ..Self::default() };
    }
}

/// Where bursts go once they are plain bytes.
trait Sink<M> {
    fn room(&mut self, wanted: u32) -> Option<u32>;
    fn send(&mut self, header: &Header, mtu: Mtu, payload: &[u8]) -> Result<(), Fault>;
}

struct Direct<O>(O);

impl<M: Memory, O: Outlet<M>> Sink<M> for Direct<O> {
    fn room(&mut self, wanted: u32) -> Option<u32> {
        self.0.room(wanted)
    }

    fn send(&mut self, header: &Header, mtu: Mtu, payload: &[u8]) -> Result<(), Fault> {
        self.0.transmit(header, mtu, payload.len() as u32, payload)
    }
}

/// Cuts bursts into packets, and gives each its fate.
struct Impaired<'a, P: Platform> {
    engine: &'a Engine<P>,
    faults: Faults,
    now: Instant,
    dice: &'a mut [Dice; 2],
    held: &'a mut DelayLine<(Header, Mtu)>,
    was_full: bool,
    upset_response: bool,
}

impl<P: Platform> Sink<P::Memory> for Impaired<'_, P> {
    fn room(&mut self, wanted: u32) -> Option<u32> {
        self.was_full |= self.held.bytes() >= MOST_HELD_BYTES;
        (!self.was_full).then_some(wanted)
    }

    fn send(&mut self, burst: &Header, mtu: Mtu, payload: &[u8]) -> Result<(), Fault> {
        let (count, is_response) =
            (mtu.packets(payload.len() as u32), burst.operation.is_response());
        let mut parts = payload.chunks(mtu.bytes() as usize);
        for index in 0..count {
            let Fate { copies, reordered, delay } =
                self.dice[usize::from(is_response)].decide(&self.faults);
            self.upset_response |= is_response && (copies == 0 || reordered);
            if copies == 0 {
                self.engine.drops().count(DropCause::Injected);
            }
            let (header, part) = (packet::cut(burst, index, count), parts.next().unwrap_or(&[]));
            (0..copies).for_each(|_| self.held.hold(self.now + delay, (header, mtu), part));
        }
        Ok(())
    }
}

/// Copies each burst, and records it on its way to a sink. So nothing is ever lent.
struct Copying<'a, M> {
    recording: Option<(&'a dyn Recorder, Flow)>,
    sink: &'a mut dyn Sink<M>,
}

impl<M: Memory> Outlet<M> for Copying<'_, M> {
    fn room(&mut self, wanted: u32) -> Option<u32> {
        self.sink.room(wanted.min(LARGEST_BURST))
    }

    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<M>,
    ) -> Result<(), Fault> {
        let mut bytes = vec![0; length as usize];
        payload.read(&mut bytes)?;
        if let Some((recorder, flow)) = &self.recording {
            recorder.record(flow, header, Some(mtu), &bytes);
        }
        self.sink.send(header, mtu, &bytes)
    }
}

impl<P: Platform> Session<'_, P> {
    /// Sends what is waiting, and what was held back and is now due.
    #[cold]
    #[inline(never)]
    pub(super) fn transmit_tapped(&mut self) {
        let QueuePair { engine, number, context, .. } = self.surroundings.qp;
        let State { transport, link, destination, tap: Some(tap), .. } = &mut *self.state else {
            return;
        };
        let recording = engine.recorder().zip(destination.map(|it| it.flow));
        let peer = transport.destination_qp();
        let mut transmit = |sink: &mut dyn Sink<P::Memory>| {
            transport.transmit(&mut self.surroundings, &mut Copying { recording, sink });
        };
        let Some(link) = link else { return transmit(&mut Direct(Discard)) };
        loop {
            let Tap { dice: Some(dice), faults, held, .. } = &mut **tap else {
                return transmit(&mut Direct(link.open(*number)));
            };
            let (faults, now) =
                (engine.faults_on(context.device().index(), *faults), engine.platform().now());
            let mut sink = Impaired {
                engine,
                faults,
                now,
                dice,
                held,
                was_full: false,
                upset_response: false,
            };
            transmit(&mut sink);
            let Impaired { was_full, upset_response, .. } = sink;
            if upset_response {
                // A local peer with no faults of its own runs no timer until it is told to.
                link.bounce(peer);
            }
            let now = engine.release_time();
            if let Some(due) = tap.release(link, *number, now)
                && tap.wake.is_none_or(|wake| wake <= now || due < wake)
            {
                tap.wake = Some(due);
                engine.schedule_queue_pair(*number, due);
            }
            if !was_full || tap.held.bytes() >= MOST_HELD_BYTES {
                return;
            }
        }
    }

    /// Looks at a packet before the transport does. It may be `recorded` already.
    #[cold]
    #[inline(never)]
    pub(super) fn inspect(
        &mut self,
        arrival: &Arrival<'_, impl Payload<P::Memory>>,
        recorded: bool,
    ) -> Result<(), DropCause> {
        let QueuePair { engine, context, .. } = self.surroundings.qp;
        if engine.is_cut_off(context.device().index()) {
            return Err(DropCause::Injected);
        }
        let back = self.state.destination.map(|it| it.flow).map(|flow| Flow {
            source: flow.destination,
            destination: flow.source,
            ..flow
        });
        if let Some(recorder) = engine.recorder().filter(|_| !recorded)
            && let Some(flow) = arrival.flow.or(back.as_ref())
        {
            let mut bytes = vec![0; arrival.payload.length() as usize];
            if arrival.payload.read(&mut bytes).is_ok() {
                recorder.record(flow, arrival.header, arrival.burst_mtu, &bytes);
            }
        }
        Ok(())
    }
}

impl<P: Platform> QueuePair<P> {
    /// Impairs the packets that this connected queue pair sends from now on, and no other's.
    pub fn set_faults(&self, faults: Faults) -> ferroce_types::Result<()> {
        self.engine.check_process()?;
        let mut session = self.session();
        let tap = session.state.tap.get_or_insert_default();
        tap.faults = Some(faults);
        if tap.dice.replace([0, 1].map(Dice::new)).is_none() && session.state.link.is_some() {
            // Its timers must now run, even on a local link.
            let link = session.state.link.take();
            session.set_link(link);
        }
        Ok(())
    }

    pub(crate) fn status(&self) -> QueuePairStatus {
        let State { transport, destination, .. } = &*self.state.lock();
        QueuePairStatus {
            number: self.number,
            qp_type: self.qp_type,
            state: transport.state(),
            device: self.context.device().clone(),
            peer: destination.map(|it| (it.flow.destination, transport.destination_qp())),
            domain: self.domain.as_ref().map(|domain| domain.handle()),
            psns: (transport.query().send_psn, transport.query().receive_psn),
            traffic: transport.traffic(),
        }
    }
}
