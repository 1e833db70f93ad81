//! Makes and destroys queue pairs.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferroce_check::Object;
use ferroce_transport::Setup;
use ferroce_types::{QpAttributes, QpCapacity, QpMask, QpType, Result, ensure, error, limits};

use super::QueuePair;
use super::session::{Session, State};
use super::tap::Tap;
use crate::lifetime::{Lifetime, Retained};
use crate::{
    BriefLock, CompletionQueue, Context, Engine, Platform, Poller, ProtectionDomain, SharedQueue,
    XrcDomain, write,
};

const WHAT: &str = "queue pair";

/// How to make a queue pair. What its type does not use is ignored.
pub struct QueuePairSetup<'a, P: Platform> {
    /// Its transport service.
    pub qp_type: QpType,
    /// Its protection domain; not for an XRC target.
    pub domain: Option<&'a Arc<ProtectionDomain<P>>>,
    /// An XRC target's domain.
    pub xrc_domain: Option<&'a Arc<XrcDomain<P>>>,
    /// Where send requests complete.
    pub send_completions: Option<&'a Arc<CompletionQueue<P>>>,
    /// Where receives complete.
    pub receive_completions: Option<&'a Arc<CompletionQueue<P>>>,
    /// Where receives come from, if not from a queue of its own.
    pub shared_queue: Option<&'a Arc<SharedQueue<P>>>,
    /// The least sizes of its queues.
    pub capacity: QpCapacity,
    /// Whether every send request gives a completion.
    pub signal_all: bool,
}

impl<P: Platform> Context<P> {
    /// Makes a queue pair, in the RESET state.
    pub fn create_queue_pair(
        self: &Arc<Self>,
        setup: &QueuePairSetup<'_, P>,
    ) -> Result<Arc<QueuePair<P>>> {
        self.check_usable()?;
        let qp_type = setup.qp_type;
        let sends = qp_type != QpType::XrcReceive;
        let receives = sends && qp_type != QpType::XrcSend;
        let domain = needed(sends, setup.domain, "protection domain")?;
        let xrc_domain = needed(!sends, setup.xrc_domain, "XRC domain")?;
        let send_completions = needed(sends, setup.send_completions, "send completion queue")?;
        let receive_completions =
            needed(receives, setup.receive_completions, "receive completion queue")?;
        let shared_queue = setup.shared_queue.filter(|_| receives);
        let capacity =
            granted(self.engine(), setup.capacity, sends, receives && shared_queue.is_none())?;

        let mut parents: Vec<Retained<'_>> = Vec::with_capacity(4);
        let here = |context: &Arc<Self>, what| {
            ensure!(Arc::ptr_eq(context, self), EINVAL, "the {what} is on another context");
            Ok(())
        };
        if let Some(domain) = domain {
            here(domain.context(), "protection domain")?;
            parents.push(domain.retain()?);
        }
        for queue in send_completions.iter().chain(&receive_completions) {
            here(queue.context(), "completion queue")?;
            parents.push(queue.lifetime.retain("completion queue")?);
        }
        if let Some(queue) = shared_queue {
            here(queue.domain().context(), "shared receive queue")?;
            ensure!(queue.xrc.is_none(), EINVAL, "an XRC shared queue serves XRC targets only");
            parents.push(queue.lifetime.retain("shared receive queue")?);
        }
        parents.extend(xrc_domain.map(|domain| domain.retain()).transpose()?);

        let engine = self.engine();
        let number = engine.allocate_qp_number()?;
        parents.into_iter().for_each(Retained::keep);
        let transport = ferroce_transport::QueuePair::new(Setup {
            number,
            qp_type,
            domain: domain.map_or(0, |domain| domain.handle()),
            // A hostile device may make two requests of one.
            capacity: QpCapacity {
                send_requests: capacity.send_requests << u8::from(engine.is_hostile()),
                ..capacity
            },
            signal_all: setup.signal_all,
            shares_receives: shared_queue.is_some() || xrc_domain.is_some(),
            predicts: engine.platform().predicts(),
        });
        let qp = Arc::new(QueuePair {
            engine: Arc::clone(engine),
            number,
            qp_type,
            is_checked: engine.is_checked(),
            opens: 1.into(),
            state: BriefLock::new(State {
                transport,
                link: None,
                destination: None,
                alternate: None,
                scheduled: None,
                invitation: (None, 0),
                followed: Poller::ANY,
                tap: Tap::for_new_queue_pair(engine),
            }),
            send_completions: send_completions.cloned(),
            receive_completions: receive_completions.cloned(),
            shared_queue: shared_queue.cloned(),
            xrc_domain: xrc_domain.cloned(),
            domain: domain.cloned(),
            context: Arc::clone(self),
            capacity,
            source: Arc::default(),
            lifetime: Lifetime::default(),
        });
        qp.introduce(setup.signal_all);
        write(&engine.queue_pairs).insert(number, Arc::clone(&qp));
        // A datagram queue pair's peers may be anywhere, and may speak first.
        if qp_type == QpType::Ud
            && !self.device().interface().loopback
            && let Err(error) = engine.platform().open_wire()
        {
            tracing::warn!("only this host's datagrams will reach QP {number:#x}: {error}");
        }
        Ok(qp)
    }
}

impl<P: Platform> QueuePair<P> {
    /// Destroys it, unless it is attached to a group. Outstanding work gives no completions, and
    /// its memory is not touched again. Waits until its events are acknowledged.
    pub fn destroy(&self) -> Result<()> {
        if self.engine.platform().is_inherited() {
            return Ok(());
        }
        let close_one = |opens| (opens > 1).then(|| opens - 1);
        if self.opens.fetch_update(Ordering::AcqRel, Ordering::Acquire, close_one).is_ok() {
            return Ok(());
        }
        let attached = |_| error!(EBUSY, "the queue pair is still attached to a multicast group");
        if self.engine.ended(self, self.lifetime.end(WHAT).map_err(attached))? {
            self.stop();
            self.context.settle_events(Object::of(self), &self.source, WHAT);
        }
        Ok(())
    }

    /// Destroys it with its context, without waiting for anything.
    pub(crate) fn abandon(&self) {
        self.detach_all();
        if self.lifetime.end(WHAT) == Ok(true) {
            self.stop();
        }
    }

    /// Counts one more opening, if it is a target of `domain`.
    pub(crate) fn reopen(&self, domain: &Arc<XrcDomain<P>>) -> bool {
        let open_again = |opens| (opens > 0).then(|| opens + 1);
        self.xrc_domain.as_ref().is_some_and(|own| Arc::ptr_eq(own, domain))
            && self.opens.fetch_update(Ordering::AcqRel, Ordering::Acquire, open_again).is_ok()
    }

    fn stop(&self) {
        self.release_before_stop();
        self.engine.check(|checker| checker.work.remove_queue_pair(self.number));
        self.opens.store(0, Ordering::Release);
        let mut session = self.session();
        session.transmit();
        let Session { state, surroundings, .. } = &mut session;
        let peer = state.transport.destination_qp();
        // Every state may be reset.
        let _ = state.transport.modify(surroundings, &QpAttributes::default(), QpMask::STATE);
        session.withdraw(peer);
        session.replace_link(None);
        (session.state.destination, session.state.alternate) = (None, None);
        drop(session);

        // Deregistration finds a region's users through this table, so it goes only now.
        write(&self.engine.queue_pairs).remove(&self.number);
        let traffic = self.status().traffic;
        *crate::lock(&self.context.device().past_traffic) += traffic;
        self.engine.free_qp_number(self.number);
        let parents = [
            self.domain.as_ref().map(|domain| &domain.lifetime),
            self.xrc_domain.as_ref().map(|domain| &domain.lifetime),
            self.send_completions.as_ref().map(|queue| &queue.lifetime),
            self.receive_completions.as_ref().map(|queue| &queue.lifetime),
            self.shared_queue.as_ref().map(|queue| &queue.lifetime),
        ];
        parents.into_iter().flatten().for_each(Lifetime::release);
    }
}

fn needed<T>(needed: bool, given: Option<T>, what: &str) -> Result<Option<T>> {
    ensure!(!needed || given.is_some(), EINVAL, "this type of queue pair needs a {what}");
    Ok(given.filter(|_| needed))
}

/// The sizes that a queue pair gets for those that it asks for.
fn granted<P: Platform>(
    engine: &Engine<P>,
    mut wanted: QpCapacity,
    sends: bool,
    receives: bool,
) -> Result<QpCapacity> {
    if !sends {
        return Ok(QpCapacity::default());
    }
    if !receives {
        (wanted.receive_requests, wanted.receive_sges) = (0, 0);
    }
    engine.admit(|limits| limits.queue_pair(wanted))?;
    for (name, value, most) in [
        ("max_send_wr", wanted.send_requests, limits::WORK_REQUESTS),
        ("max_recv_wr", wanted.receive_requests, limits::WORK_REQUESTS),
        ("max_send_sge", wanted.send_sges, limits::SGES),
        ("max_recv_sge", wanted.receive_sges, limits::SGES),
        ("max_inline_data", wanted.inline_bytes, limits::INLINE_BYTES),
    ] {
        ensure!(value <= most, EINVAL, "{name} is {value}, and the most is {most}");
    }
    if engine.is_hostile() {
        return Ok(wanted);
    }
    // On adapters the gather list and the inline data share their room, at 16 bytes an entry.
    let adapter = engine.adapter();
    let send_sges = wanted.send_sges.max(wanted.inline_bytes / 16).clamp(1, adapter.sges.max(1));
    Ok(QpCapacity {
        send_requests: engine.grant(wanted.send_requests, adapter.work_requests),
        receive_requests: engine.grant(wanted.receive_requests, adapter.work_requests),
        send_sges,
        receive_sges: wanted.receive_sges.max(receives.into()),
        inline_bytes: wanted.inline_bytes.max(16 * send_sges).min(adapter.inline_bytes),
    })
}
