//! What all outboxes share: the sockets, and the decision when packets leave.
//!
//! A system call costs as much as dozens of small packets. So what a round of receiving causes leaves
//! at its end, and what a thread posts in a row is [gathered](ferroce_link::gathering).

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ferroce_engine::{Flow, Gate};
use ferroce_link::gathering::{Company, Gathering, Moment};
use ferroce_types::{Error, Result, ensure};
use rustix::event::epoll::EventFlags;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::counters::Counters;
use super::outbox::{Contents, Outbox};
use super::sockets::{Family, Source};
use super::watch_list::{WatchList, Watched};
use super::{WireLink, lock};
use crate::alarm::now;
use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

/// How many sockets of each family packets leave from. A receiving kernel merges the packets of one
/// flow and steers them as one, so different processes are best reached from different ports.
const SOURCES: usize = 8;
/// The most outboxes that have a socket to themselves.
const SPARE_SOURCES: usize = 32;
/// When blocked outboxes try again, and gathered packets leave if the program makes no call.
const TICK: Duration = Duration::from_micros(250);

#[derive(Debug)]
pub struct Sender {
    pub standard_port: u16,
    pub counters: Counters,
    namespace: Arc<Namespace>,
    watch_list: Arc<WatchList>,
    sources: [[OnceLock<Arc<Source>>; SOURCES]; 2],
    spare_sources: Mutex<VecDeque<Arc<Source>>>,
    gathering: Gathering,
    postponed: Mutex<Vec<Arc<Outbox>>>,
    /// Those that are being sent. A thread that needs them gone waits for this lock.
    leaving: Mutex<Vec<Arc<Outbox>>>,
    /// How many outboxes are in either list.
    unsent: AtomicUsize,
    /// Whether any of them must leave before the program sees a completion.
    is_urgent: AtomicBool,
    /// Whether any of them must leave before it sleeps.
    is_eager: AtomicBool,
    /// How many rounds of receiving there have been.
    rounds: AtomicU32,
    blocked: Mutex<Vec<Arc<Outbox>>>,
    timer: Descriptor,
    timer_runs: AtomicBool,
}

impl Sender {
    pub fn new(namespace: &Arc<Namespace>, watch_list: &Arc<WatchList>, port: u16) -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer =
            Descriptor::open(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags));
        let timer = timer.map_err(|error| Error::system("making a timer", error))?;
        watch_list.add(&timer, EventFlags::IN | EventFlags::ET, Watched::Timer)?;
        Ok(Self {
            standard_port: port,
            counters: Counters::default(),
            namespace: Arc::clone(namespace),
            watch_list: Arc::clone(watch_list),
            sources: Default::default(),
            spare_sources: Mutex::default(),
            gathering: Gathering::default(),
            postponed: Mutex::default(),
            leaving: Mutex::default(),
            unsent: 0.into(),
            is_urgent: false.into(),
            is_eager: false.into(),
            rounds: 0.into(),
            blocked: Mutex::default(),
            timer,
            timer_runs: false.into(),
        })
    }

    pub fn link(self: &Arc<Self>, flow: &Flow, gate: &Arc<Gate>) -> Result<WireLink> {
        let (source, destination) = (flow.source.to_canonical(), flow.destination.to_canonical());
        let family = Family::of(destination);
        ensure!(
            Family::of(source) == family && !source.is_unspecified(),
            EINVAL,
            "{source} cannot be the source of packets to {destination}"
        );
        let (flow, socket) =
            (Flow { source, destination, ..*flow }, self.source(family, gate.own_port())?);
        Ok(WireLink(Arc::new(Outbox::new(Arc::clone(self), socket, flow, Arc::clone(gate)))))
    }

    /// The socket for the peers that `number` stands for.
    pub fn source(&self, family: Family, number: u16) -> Result<Arc<Source>> {
        let slot = &self.sources[family as usize][usize::from(number) % SOURCES];
        if let Some(source) = slot.get() {
            return Ok(Arc::clone(source));
        }
        let source = self.open_source(family)?;
        Ok(Arc::clone(slot.get_or_init(|| source)))
    }

    /// An empty socket, which lasts until newer ones push it out. Its packets outlast it.
    pub fn spare_source(&self, flow: &Flow) -> Option<Arc<Source>> {
        let source = self.open_source(Family::of(flow.destination)).ok()?;
        let mut spares = lock(&self.spare_sources);
        spares.truncate(SPARE_SOURCES - 1);
        spares.push_front(Arc::clone(&source));
        Some(source)
    }

    fn open_source(&self, family: Family) -> Result<Arc<Source>> {
        let source = Arc::new(Source::open(&self.namespace, family)?);
        let watched = Watched::Source(Arc::downgrade(&source));
        self.watch_list.add(&source.socket, EventFlags::ERR, watched).map(|_| source)
    }

    /// Decides whether the packets just added to `outbox` wait for more, and if so notes it.
    #[inline]
    pub fn postpone(
        &self,
        outbox: &Arc<Outbox>,
        contents: &mut Contents,
        is_reliable: bool,
    ) -> bool {
        let company = match contents.asked_in_round {
            _ if !contents.has_changed_sender => Company::SameQueuePair,
            Some(round) if round == self.rounds() => Company::Unanswered,
            _ => Company::Answered,
        };
        let moment = self.gathering.handle_packets(company, now);
        if contents.batch.is_full() {
            self.gathering.handle_full_batch();
            return false;
        }
        if moment == Moment::Now {
            return false;
        }
        // A receive completes with its ACK in here, and an unreliable send with itself.
        let is_urgent = moment == Moment::EndOfRound || !is_reliable;
        if !contents.is_listed || is_urgent && !self.is_urgent.load(Relaxed) {
            let mut postponed = lock(&self.postponed);
            if !std::mem::replace(&mut contents.is_listed, true) {
                postponed.push(Arc::clone(outbox));
                self.unsent.fetch_add(1, AcqRel);
            }
            self.is_urgent.fetch_or(is_urgent, Release);
        }
        if moment == Moment::NextPoll {
            self.is_eager.store(true, Relaxed);
        }
        if moment != Moment::EndOfRound {
            self.start_timer();
        }
        true
    }

    /// Runs a round of receiving, and then sends all that it has caused.
    pub fn round<T>(&self, work: impl FnOnce() -> T) -> T {
        self.rounds.store(self.rounds().wrapping_add(1), Relaxed);
        let result = self.gathering.round(work);
        self.flush();
        result
    }

    #[inline]
    pub fn rounds(&self) -> u32 {
        self.rounds.load(Relaxed)
    }

    /// Says that the calling thread has posted all that it has. Unless it is `polling`, it may sleep.
    #[inline]
    pub fn end_posting(&self, polling: bool) {
        self.gathering.end_run(polling);
        if polling || self.is_eager.load(Relaxed) {
            self.flush();
        }
    }

    /// Sends what must have left before the program may see a completion, and perhaps end.
    #[inline]
    pub fn flush_urgent(&self) {
        if self.is_urgent.load(Acquire) {
            self.flush();
        }
    }

    /// Returns once all that was postponed has been handed to the kernel.
    #[inline]
    pub fn flush(&self) {
        if self.unsent.load(Acquire) != 0 {
            self.send_postponed();
        }
    }

    fn send_postponed(&self) {
        let mut leaving = lock(&self.leaving);
        self.gathering.handle_flush(now);
        self.is_eager.store(false, Relaxed);
        std::mem::swap(&mut *leaving, &mut *lock(&self.postponed));
        for outbox in leaving.drain(..) {
            let mut contents = outbox.lock();
            contents.is_listed = false;
            outbox.send(&mut contents);
            let _list = lock(&self.postponed);
            if self.unsent.fetch_sub(1, AcqRel) == 1 {
                self.is_urgent.store(false, Release);
            }
        }
    }

    pub fn retry_later(&self, outbox: &Arc<Outbox>) {
        lock(&self.blocked).push(Arc::clone(outbox));
        self.start_timer();
    }

    pub fn is_blocked(&self) -> bool {
        !lock(&self.blocked).is_empty()
    }

    /// Returns the queue pairs that may go on.
    pub fn handle_timer(&self) -> Vec<u32> {
        self.timer_runs.swap(false, AcqRel);
        self.flush();
        let blocked = std::mem::take(&mut *lock(&self.blocked));
        blocked.iter().flat_map(Outbox::retry).collect()
    }

    #[inline]
    fn start_timer(&self) {
        if !self.timer_runs.load(Acquire) && !self.timer_runs.swap(true, AcqRel) {
            let it_value = Timespec { tv_sec: 0, tv_nsec: TICK.as_nanos() as _ };
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            let flags = TimerfdTimerFlags::empty();
            if let Err(error) = rustix::time::timerfd_settime(&self.timer, flags, &once) {
                tracing::error!("the wire's timer cannot be set: {error}");
            }
        }
    }
}
