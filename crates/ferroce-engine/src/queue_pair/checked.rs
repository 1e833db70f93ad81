//! A queue pair under `ferroce check`, whose requests pass the checker before the transport.

use std::sync::Arc;

use ferroce_check::{Object, QueuePairFacts};
use ferroce_types::{QpAttributes, QpMask, QpState, Result, Sge, bail};

use super::session::{Session, Transport};
use super::{QueuePair, SendRequest};
use crate::{DropCause, Platform};

impl<P: Platform> QueuePair<P> {
    /// Makes a new queue pair known to the checker.
    pub(super) fn introduce(&self, signal_all: bool) {
        let facts = QueuePairFacts {
            number: self.number,
            qp_type: self.qp_type,
            capacity: self.capacity,
            signal_all,
            domain: self.domain.as_deref().map(Object::of),
            send_completions: self.send_completions.as_ref().map(|queue| queue.identity()),
            receive_completions: self.receive_completions.as_ref().map(|queue| queue.identity()),
            shared_queue: self.shared_queue.as_deref().map(Object::of),
        };
        let context = Object::of(&*self.context);
        self.engine.check(|checker| checker.add_queue_pair(Object::of(self), context, facts));
    }

    /// Posts the requests that were held: `all` of them, or those that the checker lets go.
    pub(crate) fn release(&self, all: bool) {
        let Session { state, surroundings, .. } = &mut self.session();
        let held = self.engine.check(|checker| checker.work.release(self.number, all));
        for request in held.iter().flatten() {
            if let Err(error) = request.post(|it| state.transport.post_send(surroundings, it)) {
                tracing::error!("a request that was held is lost: {error}");
            }
        }
    }

    /// Sends what is held before the queue pair stops, as an adapter usually would have.
    pub(super) fn release_before_stop(&self) {
        if self.is_checked {
            self.engine.check(|checker| checker.work.note_stop(self.number));
            self.release(true);
        }
    }

    pub(super) fn admit_attributes(&self, new: &QpAttributes, mask: QpMask) -> Result<()> {
        let port = self.context.device().port();
        self.engine.admit(|limits| limits.attributes(new, mask, &port))?;
        match new.state {
            QpState::Error | QpState::Reset if mask.contains(QpMask::STATE) => {
                self.release_before_stop();
            }
            _ => self.release(true),
        }
        Ok(())
    }

    /// Gives the peer's send the time to win its race against the receives that are to come.
    #[cold]
    #[inline(never)]
    pub(super) fn stall(&self) {
        let stall = self.engine.check(|checker| {
            Some((checker.work.stall(self.number)?, Arc::clone(checker.work.witness())))
        });
        if let Some((time, witness)) = stall.flatten() {
            self.engine.release_all_held();
            P::expect_sleep(&self.engine);
            witness.pause(time);
            P::progress(&self.engine, false);
        }
    }

    /// Whether a send request goes to the transport now, and is not held.
    #[cold]
    pub(super) fn admit_send(
        &self,
        transport: &Transport<P>,
        request: &SendRequest<'_, P>,
    ) -> Result<bool> {
        self.check_open()?;
        let verdict = transport.check_send(request).map(drop);
        let admitted = self.engine.check(|it| it.work.post_send(self.number, request, verdict));
        admitted.unwrap_or(Ok(true))
    }

    fn check_open(&self) -> Result<()> {
        if !self.is_open() {
            self.engine.check(|checker| checker.check_use(Object::of(self), "posted to"));
            bail!(EINVAL, "the queue pair was destroyed");
        }
        Ok(())
    }
}

impl<P: Platform> Session<'_, P> {
    #[cold]
    #[inline(never)]
    pub(super) fn post_receive_checked(&mut self, id: u64, sges: &[Sge]) -> Result<()> {
        let Self { state, surroundings, .. } = self;
        let qp = surroundings.qp;
        qp.check_open()?;
        let room = qp.engine.check(|checker| checker.work.receive_room(qp.number));
        let verdict = room
            .unwrap_or(Ok(()))
            .and_then(|()| state.transport.post_receive(surroundings, id, sges));
        let dropped = qp.engine.drops().total(DropCause::NoReceive);
        qp.engine.check(|it| it.work.post_receive(qp.number, (id, sges), dropped, &verdict));
        verdict
    }
}
