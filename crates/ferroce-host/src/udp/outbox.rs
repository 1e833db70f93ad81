//! The packets that wait to leave for one process, and the system call that sends them.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use ferroce_engine::{Flow, Gate};
use ferroce_types::Instant;
use rustix::io::{self, Errno};

use super::batch::{Batch, Run};
use super::control::{Address, Control};
use super::lock;
use super::sender::Sender;
use super::sockets::Source;
use super::system::{self, MAX_SENDS, Outgoing};
use crate::alarm::now;

/// The most payload in one burst, and roughly the most that waits for one system call.
pub const MAX_BURST: u32 = 64 << 10;
/// Packets that cannot wait in their queue pair, as ACKs and MADs, wait here up to this many bytes.
const MOST_BLOCKED_BYTES: usize = 2 << 20;
/// What an interface has not taken after this long is dropped.
const PATIENCE_WITH_SOCKET: Duration = Duration::from_secs(10);
/// A full queue cannot be told from one that drops these packets on purpose, so this is short.
const PATIENCE_WITH_QUEUE: Duration = Duration::from_millis(100);
/// Each ICMP error, for any destination, makes one send fail.
const ATTEMPTS: u32 = 8;

#[derive(Debug)]
pub struct Outbox {
    pub sender: Arc<Sender>,
    flow: Flow,
    gate: Arc<Gate>,
    control: Control,
    shared_source: Arc<Source>,
    contents: Mutex<Contents>,
}

#[derive(Debug)]
pub struct Contents {
    pub batch: Batch,
    /// The socket that it took when it found the shared one full.
    own_source: Weak<Source>,
    /// Cleared once the route has refused to cut a datagram.
    segments: bool,
    /// Whether the sender will come back to it.
    pub is_listed: bool,
    /// The queue pair that added the last request, and whether another added the one before.
    last_sender: u32,
    pub has_changed_sender: bool,
    has_requests: bool,
    /// How many rounds of receiving there had been when it last sent a request.
    pub asked_in_round: Option<u32>,
    /// Since when the kernel has taken nothing.
    blocked_since: Option<Instant>,
    /// The queue pairs that wait for that to end.
    waiting: Vec<u32>,
}

impl Contents {
    /// Notes that a queue pair has added requests, which will be acknowledged.
    #[inline]
    pub fn note_requests(&mut self, source_qp: u32) {
        self.has_changed_sender = std::mem::replace(&mut self.last_sender, source_qp) != source_qp;
        self.has_requests = true;
    }

    /// Whether a queue pair may add to it. If not, the queue pair is resumed later.
    #[inline]
    pub fn admit(&mut self, source_qp: u32) -> bool {
        if self.blocked_since.is_some() && !self.waiting.contains(&source_qp) {
            self.waiting.push(source_qp);
        }
        self.blocked_since.is_none()
    }
}

impl Outbox {
    pub fn new(sender: Arc<Sender>, source: Arc<Source>, flow: Flow, gate: Arc<Gate>) -> Self {
        let contents = Contents {
            batch: Batch::default(),
            own_source: Weak::new(),
            segments: source.segments,
            is_listed: false,
            last_sender: 0,
            has_changed_sender: false,
            has_requests: false,
            asked_in_round: None,
            blocked_since: None,
            waiting: Vec::new(),
        };
        let control = Control::of_flow(&flow);
        Self { sender, flow, gate, control, shared_source: source, contents: Mutex::new(contents) }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }

    /// Sends what waits if `length` more bytes would make the batch too large. Returns false if
    /// they must be dropped.
    #[inline]
    pub fn make_room(self: &Arc<Self>, contents: &mut Contents, length: usize) -> bool {
        let filled = contents.batch.filled();
        if filled != 0 && filled + length > MAX_BURST as usize {
            self.send(contents);
        }
        let has_room = contents.batch.filled() < MOST_BLOCKED_BYTES;
        if !has_room {
            self.report(Errno::AGAIN, 0, 1);
        }
        has_room
    }

    /// Sends what has been added, now or with what follows. Returns false if it is known to be lost.
    #[inline]
    pub fn submit(self: &Arc<Self>, contents: &mut Contents) -> bool {
        self.sender.postpone(self, contents, self.is_reliable()) || self.send(contents)
    }

    /// Sends what waits, unless the kernel is known to have no room. Returns false if any is lost.
    pub fn send(self: &Arc<Self>, contents: &mut Contents) -> bool {
        if contents.blocked_since.is_some() || contents.batch.runs.is_empty() {
            return true;
        }
        if std::mem::take(&mut contents.has_requests) {
            contents.asked_in_round = Some(self.sender.rounds());
        }
        let is_whole = self.empty(contents);
        if contents.blocked_since.is_some() {
            self.sender.retry_later(self);
        }
        is_whole
    }

    /// Tries again after the kernel had no room. Returns the queue pairs that may go on.
    pub fn retry(self: &Arc<Self>) -> Vec<u32> {
        let mut contents = self.lock();
        self.empty(&mut contents);
        if contents.blocked_since.is_some() {
            self.sender.retry_later(self);
            return Vec::new();
        }
        std::mem::take(&mut contents.waiting)
    }

    /// Only traffic that is sent again, and so slows down, claims to be capable of ECN.
    pub fn is_reliable(&self) -> bool {
        self.flow.traffic_class & Flow::ECN != 0
    }

    /// Hands the batch to the kernel. What that has no room for stays, and blocks the outbox.
    fn empty(&self, contents: &mut Contents) -> bool {
        let Contents { batch, own_source, segments, blocked_since, .. } = contents;
        let port = self.gate.port().unwrap_or(self.sender.standard_port);
        let address = Address::of_destination(&self.flow, port);
        let (mut own, mut is_sealed) = (own_source.upgrade(), false);
        let (mut failures, mut separated) = (0, false);
        if !*segments {
            batch.separate();
        }
        while let Some(first) = batch.runs.first() {
            let (source, is_cut) = (own.as_ref().unwrap_or(&self.shared_source), first.count > 1);
            if !std::mem::replace(&mut is_sealed, true) {
                let from = SocketAddr::new(self.flow.source, source.port);
                batch.seal(from, SocketAddr::new(self.flow.destination, port));
            }
            let error = match self.call(source, &address, batch) {
                Ok(count) => {
                    self.sender.counters.sent.add(batch.remove(count));
                    *blocked_since = None;
                    // The packets go one by one, so it was the cutting that the route refused.
                    if separated && std::mem::take(segments) {
                        tracing::debug!(
                            "the route to {} has no UDP segmentation",
                            self.flow.destination
                        );
                    }
                    continue;
                }
                Err(error) => error,
            };
            let patience = match error {
                Errno::IO | Errno::INVAL if is_cut => {
                    batch.separate();
                    (separated, is_sealed) = (true, false);
                    continue;
                }
                // Packets for hosts that are off may have filled it, while they wait for ARP.
                Errno::AGAIN
                    if own.is_none()
                        && let Some(fresh) = self.sender.spare_source(&self.flow) =>
                {
                    (*own_source, is_sealed) = (Arc::downgrade(&fresh), false);
                    own = Some(fresh);
                    continue;
                }
                Errno::AGAIN => PATIENCE_WITH_SOCKET,
                // For reliable traffic, the loss is the sign of congestion.
                Errno::NOBUFS if self.is_reliable() => Duration::ZERO,
                Errno::NOBUFS => PATIENCE_WITH_QUEUE,
                _ if failures < ATTEMPTS => {
                    failures += 1;
                    continue;
                }
                _ => Duration::ZERO,
            };
            let time = now();
            if time - *blocked_since.get_or_insert(time) < patience {
                return true;
            }
            // What follows a lost packet would be out of sequence.
            let size = batch.runs[0].segment_size;
            self.report(error, size, batch.remove(batch.runs.len()));
            *blocked_since = None;
            return false;
        }
        true
    }

    fn call(&self, source: &Source, address: &Address, batch: &Batch) -> io::Result<usize> {
        let datagram = |run: &Run, control| Outgoing {
            address: address.as_slice(),
            control: Control::as_slice(control),
            bytes: &batch.bytes[run.place.clone()],
        };
        if batch.runs.iter().take(MAX_SENDS).all(|run| run.count == 1) {
            let datagrams = batch.runs.iter().map(|run| datagram(run, &self.control));
            return system::send(&source.socket, datagrams);
        }
        let mut controls = [self.control; MAX_SENDS];
        let datagrams = batch.runs.iter().zip(&mut controls).map(|(run, control)| {
            if run.count > 1 {
                *control = control.with_segments(run.segment_size as u16);
            }
            datagram(run, control)
        });
        system::send(&source.socket, datagrams)
    }

    #[cold]
    fn report(&self, error: Errno, size: usize, count: u64) {
        let Flow { source, destination, .. } = self.flow;
        let cause = match error {
            Errno::AGAIN => "the socket stays full".to_owned(),
            Errno::NOBUFS => "the interface's queue is full".to_owned(),
            Errno::MSGSIZE => format!("{size} bytes exceed the route's MTU"),
            _ => error.to_string(),
        };
        let lost = format_args!("could not send from {source} to {destination}: {cause}");
        self.sender.counters.unsent.lose(count, lost);
    }

    #[cfg(test)]
    pub fn socket(&self) -> &crate::descriptor::Descriptor {
        &self.shared_source.socket
    }
}
