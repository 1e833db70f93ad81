//! Lists of requests, each posted under one hold of the queue pair's lock.

use ferroce_transport::Outlet;
use ferroce_types::{Result, Sge};

use super::session::{Session, State, Surroundings, Transport};
use super::{QueuePair, SendRequest};
use crate::{Link, Platform, Poller};

/// Posts a list of send requests.
pub struct SendBatch<'a, 'b, P: Platform + 'a> {
    transport: &'a mut Transport<P>,
    surroundings: &'a mut Surroundings<'b, P>,
    /// Held while the requests are predicted, so that the list costs one fence and one wake-up.
    outlet: Option<<P::Link as Link<P::Memory>>::Outlet<'a>>,
}

impl<P: Platform> SendBatch<'_, '_, P> {
    /// Posts a request.
    #[inline(always)]
    pub fn post(&mut self, request: &SendRequest<'_, P>) -> Result<()> {
        if self.post_predicted(request) { Ok(()) } else { self.queue(request) }
    }

    /// Sends a request at once, if it is of the usual kind and nothing is in its way.
    #[inline(always)]
    pub fn post_predicted(&mut self, request: &SendRequest<'_, P>) -> bool {
        let Some(outlet) = &mut self.outlet else { return false };
        self.transport.post_message(
            &self.surroundings.qp.engine.keys,
            request,
            #[inline(always)]
            |message, payload| outlet.send_message(message, payload),
        )
    }

    /// Queues a request, which goes out when the list ends.
    #[inline(always)]
    pub fn queue(&mut self, request: &SendRequest<'_, P>) -> Result<()> {
        self.outlet = None;
        queue(self.transport, self.surroundings, request)
    }

    /// How many more requests the send queue takes.
    pub fn room(&self) -> u32 {
        let QueuePair { engine, number, .. } = self.surroundings.qp;
        let known = engine.check(|checker| checker.work.send_room(*number)).flatten();
        known.unwrap_or_else(|| self.transport.send_room())
    }
}

#[inline(never)]
fn queue<P: Platform>(
    transport: &mut Transport<P>,
    surroundings: &mut Surroundings<'_, P>,
    request: &SendRequest<'_, P>,
) -> Result<()> {
    let qp = surroundings.qp;
    if qp.is_checked && !qp.admit_send(transport, request)? {
        return Ok(());
    }
    transport.post_send(surroundings, request)
}

/// Posts receives under one hold of the queue pair's lock.
pub struct ReceiveBatch<'a, P: Platform>(Session<'a, P>);

impl<P: Platform> ReceiveBatch<'_, P> {
    /// Queues a receive.
    #[inline(always)]
    pub fn post(&mut self, id: u64, sges: &[Sge]) -> Result<()> {
        if self.0.surroundings.qp.is_checked {
            return self.0.post_receive_checked(id, sges);
        }
        let Session { state, surroundings, .. } = &mut self.0;
        state.transport.post_receive(surroundings, id, sges)
    }
}

impl<P: Platform> QueuePair<P> {
    /// Has `post` post a list of send requests.
    #[inline(always)]
    pub fn sends(&self, post: impl FnOnce(&mut SendBatch<'_, '_, P>) -> Result<()>) -> Result<()> {
        self.engine.check_process()?;
        let Session { state, surroundings } = &mut self.session();
        let State { transport, link, followed, tap, .. } = &mut **state;
        let outlet = match link {
            Some(link) if tap.is_none() && !self.is_checked => {
                let poller = self.send_completions.as_ref().map_or(Poller::ANY, |it| it.poller());
                if poller != *followed && link.follow(self.poller()) {
                    *followed = poller;
                }
                link.open_local(self.number)
            }
            _ => None,
        };
        post(&mut SendBatch { transport, surroundings, outlet })
    }

    /// Starts to post receives.
    #[inline(always)]
    pub fn receives(&self) -> Result<ReceiveBatch<'_, P>> {
        self.engine.check_process()?;
        if self.is_checked {
            self.stall();
        }
        Ok(ReceiveBatch(self.session()))
    }

    /// Posts one send request.
    #[inline(always)]
    pub fn post_send(&self, request: &SendRequest<'_, P>) -> Result<()> {
        self.sends(
            #[inline(always)]
            |batch| batch.post(request),
        )
    }

    /// Posts one receive.
    #[inline]
    pub fn post_receive(&self, id: u64, sges: &[Sge]) -> Result<()> {
        self.receives()?.post(id, sges)
    }
}
