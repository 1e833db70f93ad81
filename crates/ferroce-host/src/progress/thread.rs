//! The progress thread: timers, new links, deaths, and delivery while the program makes no calls.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::time::Duration;

use ferroce_engine::Poller;
use ferroce_types::{Error, Instant, Result};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use super::poller::Caller;
use super::{ALARM, CONSOLE, KICK, NETWORK, Round, WIRE};
use crate::host::now;
use crate::local::{Peer, Wake};
use crate::shield::without_signals;
use crate::{Host, lock};

const TICK: Duration = Duration::from_millis(1);
/// A tick takes a core from the program, so they grow apart while it does all the work itself.
const LONGEST_TICK: Duration = Duration::from_millis(4);
const STARVED_RETRY: Duration = Duration::from_millis(100);
/// While it serves a program that makes no calls, it looks this long for the next request.
const LINGER: Duration = Duration::from_micros(60);
/// Links that were quiet for this long leave the polled set.
const COOLING: Duration = Duration::from_millis(100);
/// Looking at this many quiet rings costs less than arming them.
const ALWAYS_HOT: usize = 4;
/// It looks at its descriptors again after this many rounds on a link.
const ROUNDS: usize = 16;
const GOODBYE_PATIENCE: Duration = Duration::from_secs(2);
const MOST_UNATTENDED: i32 = 64;

struct Worker {
    host: &'static Host,
    /// When to look again whether the program still polls; `None` while asleep.
    next_tick: Option<Instant>,
    tick: Duration,
    /// Whether work was left undone.
    busy: bool,
    timer_went_off: bool,
    /// Until then the program may be spinning, and lingering would take the core from it.
    left_alone_from: Instant,
    next_cooling: Instant,
    /// Each hot peer's activity at the last cooling, in the order of the hot list.
    activities: Vec<u64>,
}

impl Host {
    pub(crate) fn start_progress_thread(&'static self) -> Result<()> {
        let mut worker = Worker {
            host: self,
            next_tick: None,
            tick: TICK,
            busy: false,
            timer_went_off: false,
            left_alone_from: Instant::default(),
            next_cooling: Instant::default(),
            activities: Vec::new(),
        };
        let thread = std::thread::Builder::new().name("ferroce".into()).stack_size(512 << 10);
        let run = move || {
            ask_for_short_slices();
            while catch_unwind(AssertUnwindSafe(|| worker.run())).is_err() {
                crate::reset_devices();
                std::thread::sleep(TICK);
            }
        };
        let started = without_signals(|| thread.spawn(run));
        started.map(drop).map_err(|error| Error::system("starting the progress thread", error))
    }

    /// Has the progress thread tell peers that the process is ending. The calling thread cannot:
    /// it may be in a signal handler, with locks held.
    pub(crate) fn say_goodbye(&self) {
        if !self.progress.can_be_kicked() {
            return;
        }
        let (has_left, changed) = &self.progress.has_left;
        self.progress.leaving.store(true, Release);
        self.progress.kick();
        drop(changed.wait_timeout_while(lock(has_left), GOODBYE_PATIENCE, |left| !*left));
    }
}

impl Worker {
    /// Returns only if the program has closed the epoll set.
    fn run(&mut self) {
        let progress = &self.host.progress;
        let mut events = [MaybeUninit::uninit(); 64];
        loop {
            let timeout = self.timeout().and_then(|timeout| Timespec::try_from(timeout).ok());
            progress.alarm.prepare_to_wait(
                self.next_tick.is_some(),
                std::mem::take(&mut self.timer_went_off),
            );
            let events = match epoll::wait(&progress.switchboard, &mut events, timeout.as_ref()) {
                Ok((events, _)) => &*events,
                Err(Errno::INTR) => &[],
                Err(error) => return tracing::error!("the progress thread stops: {error}"),
            };
            let mut round = Round::default();
            let mut hung_up = Vec::new();
            for token in events.iter().map(|event| event.data.u64()) {
                round |= self.handle(token, &mut hung_up);
            }
            self.bury(&hung_up);
            self.deliver(round);
            if progress.alarm.take_due() {
                self.host.engine().handle_timers();
            }
        }
    }

    fn timeout(&self) -> Option<Duration> {
        let starved = self.host.progress.switchboard.retry_starved();
        match self.next_tick {
            _ if self.busy => Some(Duration::ZERO),
            Some(_) => Some(self.tick),
            None => starved.then_some(STARVED_RETRY),
        }
    }

    fn handle(&mut self, token: u64, hung_up: &mut Vec<(u64, Arc<Peer>)>) -> Round {
        let (host, progress) = (self.host, &self.host.progress);
        match token {
            KICK if progress.leaving.swap(false, AcqRel) => {
                host.engine().shutdown();
                *lock(&progress.has_left.0) = true;
                progress.has_left.1.notify_all();
            }
            KICK => {}
            ALARM => self.timer_went_off = true,
            CONSOLE => host.console.serve(host),
            NETWORK => host.follow_network(),
            WIRE => {
                progress.wire_is_armed.store(false, Release);
                progress.wire_is_hot.store(true, Relaxed);
                return host.receive_from_wire(Caller::Woken);
            }
            _ => match progress.switchboard.handle(token) {
                Some(peer) if peer.answer_doorbell() => self.heat(peer),
                Some(peer) => hung_up.push((token, peer)),
                None => {}
            },
        }
        Round::default()
    }

    /// Delivers what has arrived, then arms the links or leaves them to the polling program.
    fn deliver(&mut self, mut round: Round) {
        let (host, progress) = (self.host, &self.host.progress);
        let time = now();
        if self.next_tick.is_none_or(|tick| tick <= time) {
            if progress.attendance.has_made_a_poll() {
                self.left_alone_from = time + COOLING;
            }
            progress.attendance.tick();
            let is_steady =
                progress.attendance.is_ticking() && progress.unattended.load(Relaxed) == 0;
            self.tick = if is_steady { LONGEST_TICK.min(self.tick + TICK / 16) } else { TICK };
            self.next_tick = progress.attendance.is_ticking().then(|| time + self.tick);
            let _ = progress.unattended.fetch_update(Relaxed, Relaxed, |score| Some(score * 7 / 8));
        }
        if time >= self.next_cooling {
            self.next_cooling = time + COOLING;
            self.cool();
        }
        round |= host.deliver_all(Caller::Woken);

        if round.one_sided && time < self.left_alone_from {
            progress.anticipation.handle_missed_request();
        }

        self.busy = false;
        if !progress.attendance.is_attended() {
            let wanted = round.one_sided && time >= self.left_alone_from || round.serving;
            let serving = wanted && self.linger();
            self.busy = serving || !host.arm(Wake::Any, ROUNDS).1;
            return;
        }
        if round.one_sided {
            let raise = |score: i32| Some((score + 8).min(MOST_UNATTENDED));
            let _ = progress.unattended.fetch_update(Relaxed, Relaxed, raise);
        }
        // The program polls for its own requests, and then spins on memory for the peer's.
        if progress.unattended.load(Relaxed) > 0 {
            host.arm(Wake::OneSided, ROUNDS);
        } else if let Some(wire) = host.wire.get().filter(|_| !progress.wire_is_hot.load(Relaxed)) {
            progress.watch_wire(wire);
        }
    }

    /// Serves requests for up to a tick. Returns whether they are still coming.
    fn linger(&self) -> bool {
        let start = now();
        let mut last_work = start;
        loop {
            let worked = self.host.deliver_all(Caller::Lingering).worked;
            let time = now();
            if worked {
                last_work = time;
            } else if self.host.is_being_pulled(Poller::ANY) {
                std::thread::yield_now();
            }
            if time - last_work >= LINGER || self.host.progress.attendance.has_made_a_poll() {
                return false;
            }
            if time - start >= TICK {
                return true;
            }
        }
    }

    fn heat(&mut self, peer: Arc<Peer>) {
        if !self.host.progress.hot().iter().any(|hot| Arc::ptr_eq(hot, &peer)) {
            self.host.progress.hot.change(|hot| hot.push(Arc::clone(&peer)));
        }
    }

    /// Takes quiet links out of the polled set, so that they cost a polling program nothing.
    fn cool(&mut self) {
        let (host, progress) = (self.host, &self.host.progress);
        if !progress.wire_was_used.swap(false, Relaxed) {
            progress.wire_is_hot.store(false, Relaxed);
        }
        let before = std::mem::take(&mut self.activities);
        let hot = progress.hot().clone();
        if hot.len() > ALWAYS_HOT {
            let is_quiet = |(peer, before): &(Arc<Peer>, u64)| peer.activity() == *before;
            let quiet: Vec<_> = hot.into_iter().zip(before).filter(is_quiet).collect();
            if !quiet.is_empty() {
                progress.hot.change(|hot| {
                    hot.retain(|peer| !quiet.iter().any(|(it, _)| Arc::ptr_eq(it, peer)))
                });
            }
            // Armed only now, since a spinning thread disarms every link that is still in the set.
            for (peer, _) in quiet {
                if !host.arm_peer(&peer, Wake::Any, ROUNDS).1 {
                    self.heat(peer);
                }
            }
            self.activities = progress.hot().iter().map(|peer| peer.activity()).collect();
        }
    }

    /// Delivers the last words of peers that have gone, and then reports their end.
    fn bury(&mut self, hung_up: &[(u64, Arc<Peer>)]) {
        // No ring holds more, and a peer that only pretends to be gone gets no longer.
        const LAST_ROUNDS: usize = 4096;
        for (_, peer) in hung_up {
            self.host.arm_peer(peer, Wake::Any, LAST_ROUNDS);
        }
        for (token, peer) in hung_up {
            tracing::debug!("the link to process {} has ended", peer.credentials().process);
            peer.mark_dead();
            self.host.progress.switchboard.remove(*token, peer);
            self.host.progress.hot.change(|hot| hot.retain(|hot| !Arc::ptr_eq(hot, peer)));
            self.activities.clear();
        }
        if !hung_up.is_empty() {
            self.host.engine().handle_peer_death();
        }
    }
}

/// From Linux 6.12 on, a thread with a short time slice gets ahead of a spinning one when it wakes.
/// Its share of the processor stays the same.
fn ask_for_short_slices() {
    const SHORTEST_SLICE_NANOSECONDS: u64 = 100_000;
    let size = size_of::<libc::sched_attr>();
    // SAFETY: zeros are a valid `sched_attr`, and both calls get its address and size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SHORTEST_SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
