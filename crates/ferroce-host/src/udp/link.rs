//! The way to one queue pair of another host.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferroce_engine::{Flow, Link, Parcel};
use ferroce_transport::{Fault, Gather, Memory, Outlet};
use ferroce_types::Mtu;
use ferroce_wire::{Header, packet};
use rustix::io::{self, Errno};

use super::batch::{Batch, Run};
use super::control::{Address, Control};
use super::counters::Counters;
use super::sockets::Source;
use super::system::{self, MAX_SENDS, Outgoing};

/// The most payload in one burst, and roughly the most that waits for one system call.
const MAX_BURST: u32 = 64 << 10;

thread_local! {
    /// The thread's buffer, while no outlet has it.
    static SPARE: Cell<Batch> = const { Cell::new(Batch { bytes: Vec::new(), runs: Vec::new() }) };
}

/// The way to one queue pair of another host. It never waits: what cannot be sent is lost.
#[derive(Clone, Debug)]
pub struct WireLink(Arc<Path>);

#[derive(Debug)]
struct Path {
    source: Arc<Source>,
    counters: Arc<Counters>,
    ends: (SocketAddr, SocketAddr),
    address: Address,
    control: Control,
    /// Cleared once the route has refused to cut a datagram.
    segments: AtomicBool,
}

impl WireLink {
    pub(super) fn new(
        source: Arc<Source>,
        counters: Arc<Counters>,
        flow: &Flow,
        port: u16,
    ) -> Self {
        Self(Arc::new(Path {
            ends: ((flow.source, source.port).into(), (flow.destination, port).into()),
            address: Address::of_destination(flow, port),
            control: Control::of_flow(flow),
            segments: AtomicBool::new(source.segments),
            source,
            counters,
        }))
    }

    /// Starts to send bursts. They leave, at the latest, when the outlet is dropped.
    #[inline]
    pub fn open(&self) -> WireOutlet<'_> {
        WireOutlet { path: &self.0, batch: None }
    }

    /// Sends one packet along the link's own flow. Returns whether the kernel took it.
    pub fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        if parcel.payload.len() > packet::MAX_PAYLOAD {
            let length = parcel.payload.len();
            self.0.counters.unsent.lose(1, format_args!("{length} bytes do not fit a packet"));
            return false;
        }
        let mut batch = take_batch();
        batch.add_packet(parcel.header, parcel.payload);
        let sent = self.0.flush(&mut batch);
        return_batch(batch);
        sent
    }

    /// Sends bytes as they are.
    pub(super) fn send_raw(&self, bytes: &[u8]) -> io::Result<()> {
        let (address, control) = (self.0.address.as_slice(), self.0.control.as_slice());
        let datagram = Outgoing { address, control, bytes };
        system::send(&self.0.source.socket, std::iter::once(datagram)).map(drop)
    }

    #[cfg(test)]
    pub(super) fn socket(&self) -> &crate::descriptor::Descriptor {
        &self.0.source.socket
    }
}

impl<M: Memory> Link<M> for WireLink {
    type Outlet<'a> = WireOutlet<'a>;

    #[inline]
    fn open(&mut self, _: u32) -> WireOutlet<'_> {
        Self::open(self)
    }

    fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        Self::send_packet(self, parcel)
    }
}

impl Path {
    /// Empties `batch`, and returns whether all of it was sent.
    fn flush(&self, batch: &mut Batch) -> bool {
        let packets = |runs: &[Run]| runs.iter().map(|run| u64::from(run.count)).sum();
        if !self.segments.load(Ordering::Relaxed) {
            batch.separate(0);
        }
        batch.seal(self.ends.0, self.ends.1);
        let (mut done, mut separated) = (0, false);
        while done < batch.runs.len() {
            match self.send(&batch.bytes, &batch.runs[done..]) {
                Ok(count) => {
                    done += count;
                    // The packets go one by one, so it was the cutting that the route refused.
                    if separated && self.segments.swap(false, Ordering::Relaxed) {
                        tracing::debug!("the route to {} has no UDP segmentation", self.ends.1);
                    }
                }
                Err(Errno::IO | Errno::INVAL) if batch.runs[done].count > 1 => {
                    batch.separate(done);
                    batch.seal(self.ends.0, self.ends.1);
                    separated = true;
                }
                // What follows a lost packet would be out of sequence.
                Err(error) => {
                    self.report(error, &batch.runs[done], packets(&batch.runs[done..]));
                    break;
                }
            }
        }
        self.counters.sent.add(packets(&batch.runs[..done]));
        let complete = done == batch.runs.len();
        batch.runs.clear();
        complete
    }

    fn send(&self, bytes: &[u8], runs: &[Run]) -> io::Result<usize> {
        let datagram = |run: &Run, control| Outgoing {
            address: self.address.as_slice(),
            control: Control::as_slice(control),
            bytes: &bytes[run.place.clone()],
        };
        if runs.iter().take(MAX_SENDS).all(|run| run.count == 1) {
            let datagrams = runs.iter().map(|run| datagram(run, &self.control));
            return system::send(&self.source.socket, datagrams);
        }
        let mut controls = [self.control; MAX_SENDS];
        let datagrams = runs.iter().zip(&mut controls).map(|(run, control)| {
            if run.count > 1 {
                *control = control.with_segments(run.segment_size as u16);
            }
            datagram(run, control)
        });
        system::send(&self.source.socket, datagrams)
    }

    #[cold]
    fn report(&self, error: Errno, run: &Run, count: u64) {
        let (source, destination) = (self.ends.0.ip(), self.ends.1.ip());
        let cause = match error {
            Errno::AGAIN => "the socket is full".to_owned(),
            Errno::MSGSIZE => format!("{} bytes exceed the route's MTU", run.segment_size),
            _ => error.to_string(),
        };
        let lost = format_args!("could not send from {source} to {destination}: {cause}");
        self.counters.unsent.lose(count, lost);
    }
}

/// Gathers a link's bursts, and sends them with as few system calls as it can.
#[derive(Debug)]
pub struct WireOutlet<'a> {
    path: &'a Path,
    batch: Option<Batch>,
}

impl<M: Memory> Outlet<M> for WireOutlet<'_> {
    #[inline]
    fn room(&mut self, wanted: u32) -> Option<u32> {
        Some(wanted.min(MAX_BURST))
    }

    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<M>,
    ) -> Result<(), Fault> {
        let batch = self.batch.get_or_insert_with(take_batch);
        if batch.filled() != 0 && batch.filled() + length as usize > MAX_BURST as usize {
            self.path.flush(batch);
        }
        let (mtu, length) = (mtu.bytes() as usize, length as usize);
        batch.add_burst(header, mtu, length, payload)
    }
}

impl Drop for WireOutlet<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(mut batch) = self.batch.take() {
            self.path.flush(&mut batch);
            return_batch(batch);
        }
    }
}

/// A thread that is exiting has lost its own buffer, and gets a new one.
fn take_batch() -> Batch {
    SPARE.try_with(Cell::take).unwrap_or_default()
}

fn return_batch(batch: Batch) {
    let _ = SPARE.try_with(|spare| spare.set(batch));
}
