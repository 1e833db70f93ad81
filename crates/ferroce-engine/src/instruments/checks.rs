//! The engine's side of `ferroce check`: it tells the checker of each call, and does as it says.
//!
//! The checker's lock is the last of all, so nothing that it is given may call the engine.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_check::{Adapter, Checker, Limits, Object, Settings, Witness};
use ferroce_types::{Completion, Result, bail};

use crate::completion_queue::round_up;
use crate::{
    AddressHandle, CompletionChannel, CompletionQueue, Engine, EventSource, Platform,
    ProtectionDomain, lock,
};

/// A destroy that waits this long is not just waiting for another thread's turn.
const SUSPICIOUS_WAIT: Duration = Duration::from_secs(2);

type Checks<P> = Checker<<P as Platform>::Memory, Arc<AddressHandle<P>>>;

pub(super) struct Checking<P: Platform> {
    settings: Settings,
    checker: Mutex<Checks<P>>,
}

/// What a checked completion queue polls into. Its lock keeps two threads' polls in order.
#[derive(Default)]
pub(crate) struct Polled(Mutex<(Vec<u32>, Vec<Completion>)>);

impl<P: Platform> Engine<P> {
    /// Checks the program. It must come before the first device, and only the first call counts.
    pub fn check_with(&self, settings: Settings, witness: Arc<dyn Witness<P::Memory>>) {
        let checker = Mutex::new(Checker::new(settings, witness));
        self.instruments.checking.get_or_init(|| Checking { settings, checker });
    }

    pub(crate) fn is_checked(&self) -> bool {
        self.instruments.checking.get().is_some()
    }

    pub(crate) fn is_hostile(&self) -> bool {
        self.instruments.checking.get().is_some_and(|it| it.settings.hostility.is_some())
    }

    /// What its devices allow.
    pub(crate) fn adapter(&self) -> Adapter {
        self.instruments.checking.get().map_or(Adapter::SOFTWARE, |it| it.settings.adapter)
    }

    /// Runs `call` on the checker, if there is one.
    #[inline]
    pub(crate) fn check<T>(&self, call: impl FnOnce(&mut Checks<P>) -> T) -> Option<T> {
        let mut checker = lock(&self.instruments.checking.get()?.checker);
        let outcome = call(&mut checker);
        let alarm = checker.work.take_alarm();
        drop(checker);
        alarm.into_iter().for_each(|time| self.platform().wake_at(time));
        Some(outcome)
    }

    /// Refuses what the adapter would.
    pub(crate) fn admit(
        &self,
        call: impl FnOnce(&mut Limits<'_, P::Memory>) -> Result<()>,
    ) -> Result<()> {
        self.check(|checker| call(&mut checker.limits())).unwrap_or(Ok(()))
    }

    /// The size that a queue gets for the one that it asks for.
    pub(crate) fn grant(&self, wanted: u32, most: u32) -> u32 {
        if self.is_hostile() { wanted } else { round_up(wanted, most) }
    }

    /// Passes on how destroying `object` goes: done now, done before, or refused.
    pub(crate) fn ended<T>(&self, object: &T, outcome: Result<bool>) -> Result<bool> {
        self.check(|checker| checker.end(Object::of(object), &outcome));
        outcome
    }

    /// How long a destroy may wait for an acknowledgement before that is a finding.
    pub(crate) fn patience(&self) -> Option<Duration> {
        self.is_checked().then_some(SUSPICIOUS_WAIT)
    }

    fn release_held(&self, numbers: impl IntoIterator<Item = u32>, all: bool) {
        numbers.into_iter().filter_map(|it| self.queue_pair(it)).for_each(|qp| qp.release(all));
    }

    pub(crate) fn release_all_held(&self) {
        self.release_held(self.check(|it| it.work.holding()).unwrap_or_default(), true);
    }

    pub(crate) fn handle_check_timers(&self) {
        self.release_held(self.check(|it| it.work.handle_time()).unwrap_or_default(), false);
    }

    /// Sends what is still held as the process ends, and reports what it has not destroyed.
    pub(crate) fn finish_checks(&self) {
        self.release_all_held();
        self.check(Checker::finish);
    }
}

impl<P: Platform> ProtectionDomain<P> {
    /// Says that it is the library's own, and so no leak.
    pub fn expect_to_last(&self) {
        self.engine().check(|checker| checker.disown(Object::of(self)));
    }
}

impl<P: Platform> CompletionChannel<P> {
    /// Says that the program has been given an event of `source`, which it may have waited for.
    pub fn note_event(&self, source: &EventSource, was_awaited: bool) {
        self.context()
            .engine()
            .check(|checker| checker.work.note_event(Object::of(source), was_awaited));
    }
}

impl<P: Platform> CompletionQueue<P> {
    /// What the checker knows it by. Its events know only its source.
    pub(crate) fn identity(&self) -> Object {
        Object::of(&**self.source())
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn poll_checked(
        &self,
        polled: &Polled,
        most: usize,
        take: &mut dyn FnMut(&Completion),
    ) -> Result<usize> {
        let (engine, identity) = (self.context().engine(), self.identity());
        engine.check_process()?;
        let (due, completions) = &mut *lock(&polled.0);
        let Some(late) = engine.check(|it| it.work.begin_poll(identity, due)).flatten() else {
            return self.refuse_destroyed("polled");
        };
        engine.release_held(due.drain(..), false);
        completions.clear();
        let mut room = most.saturating_sub(late);
        loop {
            let count = self.poll_unchecked(room, |completion| completions.push(*completion))?;
            engine.check(|checker| checker.work.end_poll(identity, most, completions));
            // An empty poll must mean an empty queue, though the checker kept what it was given.
            if count == 0 || !completions.is_empty() {
                completions.iter().for_each(take);
                return Ok(completions.len());
            }
            room = most;
        }
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn arm_checked(&self) -> Result<()> {
        let engine = self.context().engine();
        let Some(due) = engine.check(|it| it.work.arm(self.identity())).flatten() else {
            return self.refuse_destroyed("armed");
        };
        engine.release_held(due, false);
        Ok(())
    }

    fn refuse_destroyed<T>(&self, verb: &str) -> Result<T> {
        self.context().engine().check(|checker| checker.check_use(self.identity(), verb));
        bail!(EINVAL, "the completion queue was destroyed")
    }
}
