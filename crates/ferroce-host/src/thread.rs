//! The progress thread: timers, new links, deaths, and delivery while the program makes no calls.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Release};
use std::time::Duration;

use ferroce_engine::Engine;
use ferroce_link::{AnyLink, Attendant, Peer};
use ferroce_types::{Error, Result};
use rustix::io::Errno;

use crate::host::Host;
use crate::local::News;
use crate::lock;
use crate::system_call::epoll_wait;
use crate::wakers::{ALARM, CONSOLE, KICK, NETWORK, WIRE};

const STARVED_RETRY: Duration = Duration::from_millis(100);
const GOODBYE_PATIENCE: Duration = Duration::from_secs(2);

struct Worker {
    engine: &'static Arc<Engine<Host>>,
    attendant: Attendant<Host>,
    timer_went_off: bool,
    was_kicked: bool,
}

/// Starts the progress thread of an engine. It calls `recover` after a panic.
pub fn start(engine: &'static Arc<Engine<Host>>, recover: fn()) -> Result<()> {
    let mut worker = Worker {
        engine,
        attendant: Attendant::default(),
        timer_went_off: false,
        was_kicked: false,
    };
    let thread = std::thread::Builder::new().name("ferroce".into()).stack_size(512 << 10);
    let run = move || {
        ask_for_short_slices();
        while catch_unwind(AssertUnwindSafe(|| worker.run())).is_err() {
            recover();
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let started = crate::background::spawn(thread, run);
    started.map(drop).map_err(|error| Error::system("starting the progress thread", error))
}

/// Has the progress thread tell peers that the process is ending. The calling thread cannot:
/// it may be in a signal handler, with locks held.
pub fn say_goodbye(host: &Host) {
    let wakers = &host.wakers;
    if !wakers.can_be_kicked() {
        return;
    }
    let (has_left, changed) = &wakers.has_left;
    wakers.leaving.store(true, Release);
    wakers.kick();
    drop(changed.wait_timeout_while(lock(has_left), GOODBYE_PATIENCE, |left| !*left));
}

impl Worker {
    /// Returns only if the program has closed the epoll set.
    fn run(&mut self) {
        let wakers = &self.engine.platform().wakers;
        let mut events = [MaybeUninit::uninit(); 64];
        let mut timeout = None;
        loop {
            let retry = wakers.switchboard.retry_starved().then_some(STARVED_RETRY);
            let went_off = std::mem::take(&mut self.timer_went_off);
            wakers.alarm.prepare_to_wait(self.attendant.is_ticking(), went_off);
            let events = match epoll_wait(&wakers.switchboard, &mut events, timeout.or(retry)) {
                Ok(events) => events,
                Err(Errno::INTR) => &[],
                Err(error) => return tracing::error!("the progress thread stops: {error}"),
            };
            let hung_up = events.iter().filter_map(|event| self.handle(event.data.u64()));
            let hung_up: Vec<_> = hung_up.collect();
            if !hung_up.is_empty() {
                self.attendant.handle_hang_ups(self.engine, &hung_up);
            }
            timeout = self.attendant.attend(self.engine);
            // A polling thread kicks for the timers that it leaves.
            if wakers.alarm.take_due() | std::mem::take(&mut self.was_kicked) {
                self.engine.handle_timers();
            }
        }
    }

    /// Handles a readable descriptor. Returns the peer, if one has hung up.
    fn handle(&mut self, token: u64) -> Option<Arc<Peer<Host>>> {
        let host = self.engine.platform();
        let wakers = &host.wakers;
        match token {
            KICK if wakers.leaving.swap(false, AcqRel) => {
                self.engine.shutdown();
                host.drain_wire();
                host.counts_added.add_news(host.engine());
                *lock(&wakers.has_left.0) = true;
                wakers.has_left.1.notify_all();
            }
            KICK => self.was_kicked = true,
            ALARM => self.timer_went_off = true,
            CONSOLE => crate::requests::serve(host),
            NETWORK => host.follow_network(),
            WIRE => {
                wakers.wire_is_armed.store(false, Release);
                self.attendant.handle_wire(host);
            }
            _ => {
                let peer = wakers.switchboard.handle(token)?;
                match peer.socket().answer() {
                    News::Doorbell => self.attendant.handle_doorbell(host, &peer),
                    News::Bell(ticket, bell) => {
                        AnyLink::take_bell(self.engine, &peer, ticket, bell)
                    }
                    News::HangUp => {
                        wakers.switchboard.remove(token, &peer);
                        return Some(peer);
                    }
                }
            }
        }
        None
    }
}

/// From Linux 6.12 on, a thread with a short time slice gets ahead of a spinning one when it wakes.
/// Its share of the processor stays the same. A seccomp filter may kill a process that asks.
fn ask_for_short_slices() {
    const SHORTEST_SLICE_NANOSECONDS: u64 = 100_000;
    let size = size_of::<libc::sched_attr>();
    // SAFETY: zeros are a valid `sched_attr`, and both calls get its address and size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::prctl(libc::PR_GET_SECCOMP) == 0
            && libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SHORTEST_SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
