//! Loses, delays, reorders and duplicates the packets that the process sends.

use std::sync::atomic::Ordering;
use std::time::Duration;

use ferroce_types::Instant;
use ferroce_wire::{Header, MANAGEMENT_QP};

use super::DelayLine;
use crate::{DropCause, Engine, Flow, Link, Origin, Parcel, Platform, lock};

/// A reordered packet is overtaken by those that are sent within this time.
const REORDER_DELAY: Duration = Duration::from_millis(1);
const MOST_HELD_DATAGRAM_BYTES: usize = 16 << 20;
/// The first two streams of decisions are those of datagrams and of management datagrams.
const DATAGRAM_STREAMS: u64 = 2;

/// What happens to outgoing packets. Shares are from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    /// The share that is lost.
    pub drop: f64,
    /// The share that is overtaken.
    pub reorder: f64,
    /// The share that is sent twice.
    pub duplicate: f64,
    /// How late every packet is.
    pub delay: Duration,
    /// Decides which packets those shares are.
    pub seed: u64,
}

/// One stream of decisions. Its nth depends only on the seed, whatever other streams do.
#[derive(Clone, Copy)]
pub(crate) struct Dice {
    stream: u64,
    rolls: u64,
}

/// What becomes of one packet.
pub(crate) struct Fate {
    /// How often it is sent.
    pub(crate) copies: usize,
    pub(crate) reordered: bool,
    pub(crate) delay: Duration,
}

impl Dice {
    pub(crate) fn new(stream: u64) -> Self {
        Self { stream, rolls: 0 }
    }

    pub(crate) fn decide(&mut self, faults: &Faults) -> Fate {
        let shares = [faults.drop, faults.reorder, faults.duplicate];
        let [dropped, reordered, doubled] = shares.map(|share| {
            self.rolls += 1;
            let bits = mix(mix(mix(faults.seed) ^ self.stream) ^ self.rolls);
            ((bits >> 11) as f64) < share * (1_u64 << 53) as f64
        });
        Fate {
            copies: if dropped { 0 } else { 1 + usize::from(doubled) },
            reordered,
            delay: faults.delay.saturating_add(REORDER_DELAY * u32::from(reordered)),
        }
    }
}

/// One step of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

pub(super) struct Impairment<P: Platform> {
    faults: Faults,
    next_stream: u64,
    dice: [Dice; DATAGRAM_STREAMS as usize],
    datagrams: DelayLine<(P::Link, Header, Flow)>,
    /// Set as the process ends, when nothing can wait any longer.
    hurried: bool,
}

impl<P: Platform> Default for Impairment<P> {
    fn default() -> Self {
        Self {
            faults: Faults::default(),
            next_stream: DATAGRAM_STREAMS,
            dice: [0, 1].map(Dice::new),
            datagrams: DelayLine::default(),
            hurried: false,
        }
    }
}

impl<P: Platform> Engine<P> {
    /// Allows faults on queue pairs that are made from now on, and changes those of all that do.
    pub fn set_faults(&self, faults: Faults) {
        let mut impairment = lock(&self.instruments.impairment);
        let datagrams = std::mem::take(&mut impairment.datagrams);
        *impairment = Impairment { faults, datagrams, ..Impairment::default() };
        self.instruments.faults_allowed.store(true, Ordering::Relaxed);
    }

    /// The decisions for a new queue pair's requests and responses, if faults are allowed.
    pub(crate) fn new_dice(&self) -> Option<[Dice; 2]> {
        let mut impairment = self.allows_faults().then(|| lock(&self.instruments.impairment))?;
        impairment.next_stream += 2;
        Some([2, 1].map(|back| Dice::new(impairment.next_stream - back)))
    }

    /// The faults of what leaves through `interface`, from a sender that may have its `own`.
    pub(crate) fn faults_on(&self, interface: u32, own: Option<Faults>) -> Faults {
        let down = self.is_cut_off(interface);
        let faults = own.unwrap_or_else(|| lock(&self.instruments.impairment).faults);
        Faults { drop: if down { 1.0 } else { faults.drop }, ..faults }
    }

    /// The time up to which held packets are due.
    pub(crate) fn release_time(&self) -> Instant {
        let hurried = lock(&self.instruments.impairment).hurried;
        if hurried { Instant(u64::MAX) } else { self.platform().now() }
    }

    /// Ends all delays, since the process is ending.
    pub(crate) fn hurry(&self) {
        lock(&self.instruments.impairment).hurried = true;
        self.release_datagrams();
    }

    #[cold]
    pub(crate) fn send_with_faults(&self, link: &P::Link, parcel: &Parcel<'_>) {
        let faults = self.faults_on(parcel.flow.interface, None);
        let mut impairment = lock(&self.instruments.impairment);
        let stream = usize::from(parcel.header.destination_qp == MANAGEMENT_QP);
        let fate = impairment.dice[stream].decide(&faults);
        if fate.copies == 0 {
            return self.drops().count(DropCause::Injected);
        }
        if impairment.datagrams.bytes() > MOST_HELD_DATAGRAM_BYTES {
            return self.drops().count(DropCause::LinkFull);
        }
        let due = self.platform().now() + fate.delay;
        for _ in 0..fate.copies {
            let label = (link.clone(), *parcel.header, *parcel.flow);
            impairment.datagrams.hold(due, label, parcel.payload);
        }
        drop(impairment);
        self.release_datagrams();
    }

    /// Sends the held datagrams that are due.
    pub(crate) fn release_datagrams(&self) {
        if !self.allows_faults() {
            return;
        }
        let now = self.release_time();
        let send = |(link, header, flow): &(P::Link, Header, Flow), payload: &[u8]| {
            if !link.send_packet(&Parcel { header, flow, payload, origin: Origin::Local }) {
                self.drops().count(DropCause::LinkFull);
            }
            true
        };
        if let Some(next) = lock(&self.instruments.impairment).datagrams.release(now, send) {
            self.platform().wake_at(next);
        }
    }
}
