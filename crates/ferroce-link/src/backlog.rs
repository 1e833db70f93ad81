//! Records that cannot wait in a queue pair: answers without data, datagrams and MADs.
//!
//! What does not fit its ring is kept, in one queue for all lanes. Nothing is sent past that
//! queue, so no disconnect overtakes an answer, and no data overtakes the RTU.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use ferroce_wire::{Header, MANAGEMENT_QP};

use crate::outlet::Producer;
use crate::record::{Record, is_one_sided};
use crate::{Peer, System, lock};

/// Datagrams are dropped once this much waits for a peer that does not read; answers at twice that.
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Backlog {
    is_occupied: AtomicBool,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    records: VecDeque<Kept>,
    bytes: usize,
}

struct Kept {
    lane: usize,
    record: Record,
    header: Header,
    payload: Box<[u8]>,
}

impl Backlog {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.is_occupied.load(SeqCst)
    }

    /// Sends a record now, or once there is room. Returns false if too much waits already.
    #[inline(never)]
    pub fn send<S: System>(
        &self,
        producer: &mut Producer<'_, S>,
        record: &Record,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        if self.is_empty() && write(producer, record, header, payload) {
            return true;
        }
        let mut queue = lock(&self.queue);
        if queue.records.is_empty() {
            // From here on a round on this lane waits for the producer, and then looks at this.
            producer.lane.blocked.store(true, SeqCst);
            producer.lane.rings.await_all();
            if write(producer, record, header, payload) {
                return true;
            }
        }
        let is_datagram = record.flow.is_some() && header.destination_qp != MANAGEMENT_QP;
        let is_kept = queue.bytes < if is_datagram { MOST_BYTES } else { 2 * MOST_BYTES };
        if is_kept {
            let (lane, payload) = (producer.index, Box::<[u8]>::from(payload));
            queue.bytes += size_of::<Kept>() + payload.len();
            queue.records.push_back(Kept { lane, record: *record, header: *header, payload });
            self.is_occupied.store(true, SeqCst);
        }
        is_kept
    }

    /// Sends what fits. Returns whether that emptied it.
    #[cold]
    pub fn flush<S: System>(&self, peer: &Peer<S>) -> bool {
        let front = || lock(&self.queue).records.front().map(|kept| kept.lane);
        while let Some(lane) = front() {
            let mut producer = Producer::new(peer, lane);
            let mut queue = lock(&self.queue);
            while let Some(kept) = queue.records.front().filter(|kept| kept.lane == lane) {
                let Kept { record, header, payload, .. } = kept;
                if !write(&mut producer, record, header, payload) {
                    producer.lane.rings.await_all();
                    if !write(&mut producer, record, header, payload) {
                        return false;
                    }
                }
                queue.bytes -= size_of::<Kept>() + payload.len();
                queue.records.pop_front();
            }
            if queue.records.is_empty() {
                *queue = Queue::default();
                self.is_occupied.store(false, SeqCst);
                return true;
            }
        }
        false
    }
}

/// Writes a record if it fits. A MAD follows all that is in the other lanes.
fn write<S: System>(
    producer: &mut Producer<'_, S>,
    record: &Record,
    header: &Header,
    payload: &[u8],
) -> bool {
    let (peer, is_mad) = (producer.peer, header.destination_qp == MANAGEMENT_QP);
    if !producer.fits(payload.len(), 0) {
        return false;
    }
    if is_mad {
        peer.lanes()[1..].iter().for_each(|lane| lane.rings.mark_before_mad());
    }
    let Ok(end) = producer.write(record, header, payload) else { return false };
    if is_mad {
        peer.last_mad.store(end, SeqCst);
    }
    producer.publish(end, is_one_sided(header), false);
    true
}
