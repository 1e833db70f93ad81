//! Takes each packet that arrives to whatever it is for.

use std::sync::{Arc, Weak};

use ferroce_transport::Payload;
use ferroce_types::Mtu;
use ferroce_wire::{MANAGEMENT_QKEY, MANAGEMENT_QP, MULTICAST_QP, Service};

use crate::blocks::{block_of, process_qp_number};
use crate::queue_pair::Staged;
use crate::{Arrival, DropCause, Engine, Inbox, Link, Origin, Parcel, Platform, Poller, QueuePair};

const MANAGEMENT_BYTES: usize = 256;
const RECENT: usize = 64;
const LARGEST_PAYLOAD: usize = Mtu::Bytes4096.bytes() as usize;

/// What the receiver of one link keeps between rounds, so that a round takes no shared lock.
pub struct Dispatch<P: Platform> {
    last: Option<Arc<QueuePair<P>>>,
    /// Earlier ones, by the low bits of their numbers. Empty until there has been a second.
    recent: Vec<Weak<QueuePair<P>>>,
    staged: Staged,
}

impl<P: Platform> Dispatch<P> {
    /// The thread that looks after the queue pair that the last packet was for.
    #[inline]
    pub fn poller(&self) -> Poller {
        self.last.as_ref().map_or(Poller::ANY, |qp| qp.poller())
    }

    /// The queue pair with this number, and where it may stage completions.
    #[inline(always)]
    fn find(&mut self, engine: &Engine<P>, number: u32) -> Option<(&QueuePair<P>, &mut Staged)> {
        if !self.last.as_ref().is_some_and(|qp| qp.number() == number && qp.is_open()) {
            self.turn_to(engine, number);
        }
        Some((self.last.as_ref()?, &mut self.staged))
    }

    /// Makes `last` the queue pair with this number.
    #[inline(never)]
    fn turn_to(&mut self, engine: &Engine<P>, number: u32) {
        let slot = number as usize % RECENT;
        let known = self.recent.get(slot).and_then(Weak::upgrade);
        let found = known.filter(|qp| qp.number() == number && qp.is_open()).or_else(|| {
            let qp = engine.queue_pair(number)?;
            if self.last.is_some() {
                self.recent.resize_with(RECENT, Weak::new);
                self.recent[slot] = Arc::downgrade(&qp);
            }
            Some(qp)
        });
        self.last = found;
    }
}

impl<P: Platform> Default for Dispatch<P> {
    fn default() -> Self {
        Self { last: None, recent: Vec::new(), staged: Staged::default() }
    }
}

impl<P: Platform> Engine<P> {
    /// Handles the packets of `inbox` until it gives no more.
    #[inline(always)]
    pub fn receive(
        self: &Arc<Self>,
        dispatch: &mut Dispatch<P>,
        inbox: &mut impl Inbox<P::Memory>,
    ) {
        let mut next = inbox.destination();
        while let Some(number) = next {
            next = match dispatch.find(self, number) {
                Some((qp, staged)) => qp.receive(inbox, staged),
                None => {
                    self.receive_stray(inbox);
                    inbox.destination()
                }
            };
        }
    }

    /// Has a queue pair look at what its local peer has acknowledged.
    #[inline(always)]
    pub fn settle(&self, dispatch: &mut Dispatch<P>, number: u32) {
        dispatch.find(self, number).inspect(|(qp, _)| qp.settle());
    }

    #[inline(never)]
    fn receive_stray(self: &Arc<Self>, inbox: &mut impl Inbox<P::Memory>) {
        let recorded = self.recorder().is_none() || inbox.is_recorded();
        let Some(arrival) = inbox.peek() else { return };
        let bounce = self.handle_stray(&arrival, recorded);
        drop(arrival);
        if let Some(source_qp) = bounce {
            inbox.bounce(source_qp);
        }
        inbox.advance();
    }

    /// Handles a packet that is not for one of this process's queue pairs. Returns the sender's
    /// queue pair if it must be told.
    fn handle_stray(
        self: &Arc<Self>,
        arrival: &Arrival<'_, impl Payload<P::Memory>>,
        recorded: bool,
    ) -> Option<u32> {
        let Some(flow) = arrival.flow else {
            self.drops().count(DropCause::UnknownQueuePair);
            return arrival.bounce_target();
        };
        let Arrival { header, origin, .. } = *arrival;
        let (mut small, mut large);
        let length = arrival.payload.length() as usize;
        let payload = if length <= MANAGEMENT_BYTES {
            small = [0; MANAGEMENT_BYTES];
            small.get_mut(..length)
        } else {
            large = [0; LARGEST_PAYLOAD];
            large.get_mut(..length)
        };
        let Some(payload) =
            payload.and_then(|into| arrival.payload.read(into).ok().map(|()| &*into))
        else {
            self.drops().count(DropCause::Malformed);
            return None;
        };
        let parcel = Parcel { header, flow, payload, origin };
        if !recorded {
            self.record_stray(&parcel);
        }
        let is_datagram = header.service == Service::Ud;
        let cause = match header.destination_qp {
            MANAGEMENT_QP | MULTICAST_QP if self.is_cut_off(flow.interface) => DropCause::Injected,
            MANAGEMENT_QP | MULTICAST_QP if !is_datagram => DropCause::WrongService,
            MANAGEMENT_QP if header.qkey != MANAGEMENT_QKEY => DropCause::WrongQkey,
            MANAGEMENT_QP if payload.len() != MANAGEMENT_BYTES => DropCause::Malformed,
            MANAGEMENT_QP => {
                self.cm.handle_mad(self, &parcel);
                return None;
            }
            MULTICAST_QP => {
                self.deliver_to_group(&parcel);
                return None;
            }
            number if is_datagram && number == process_qp_number(block_of(number)) => {
                self.handle_enquiry(&parcel);
                return None;
            }
            // Processes share the UDP port, so the kernel may have picked the wrong one.
            number if origin == Origin::Wire && !self.owns_block(block_of(number)) => {
                if let Ok(Some(owner)) = self.block_link(block_of(number))
                    && !owner.is_stranger()
                {
                    self.relay(&owner, &parcel);
                    return None;
                }
                DropCause::UnknownQueuePair
            }
            _ => DropCause::UnknownQueuePair,
        };
        self.drops().count(cause);
        None
    }
}

impl<D> Arrival<'_, D> {
    /// The queue pair to tell if this is dropped: on the local link, nothing else starts its timer.
    pub(crate) fn bounce_target(&self) -> Option<u32> {
        let waits = matches!(self.header.service, Service::Rc | Service::Xrc)
            && !self.header.operation.is_response();
        (waits && self.origin == Origin::Local).then_some(self.header.source_qp)
    }
}
