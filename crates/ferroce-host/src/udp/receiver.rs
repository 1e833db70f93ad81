//! Reads the wire's sockets: the busy ones at each poll, and the others when they are ready.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use ferroce_wire::icrc::Senders;

use super::control::closed_port;
use super::inbox::WireInbox;
use super::sockets::{Inlet, Source};
use super::system::{self, Ancillary, MAX_RECEIVES, SLOT_SIZE};
use super::watch_list::Watched;
use super::{Wire, witness};

/// A socket is busy for this many polls after a packet. The last to have had one stays busy.
const BUSY_POLLS: u64 = 256;
const MOST_BUSY: usize = 3;
/// The others are looked at once in this many polls.
const QUIET_INTERVAL: u64 = 16;
const MOST_ERRORS: usize = 64;

/// Something that has happened on the wire.
pub enum News<'a, 'b> {
    /// Packets have come. The inbox must be emptied.
    Packets(&'a mut WireInbox<'b>),
    /// The host at this address says that nothing has this UDP port. `None` is the standard one.
    Closed(IpAddr, Option<u16>),
    /// A knock at this address and port has found it open, or closed.
    Knock(IpAddr, u16, bool),
    /// This queue pair's link has room again.
    Room(u32),
}

pub struct Receiver {
    /// Fresh from the kernel, so it takes no memory until it is used.
    buffer: Vec<u8>,
    ancillaries: [Ancillary; MAX_RECEIVES],
    senders: Senders,
    polls: u64,
    /// Each with the poll at which it last had a packet, the latest first.
    busy: Vec<(Weak<Inlet>, u64)>,
}

impl Receiver {
    pub fn new() -> Self {
        Self {
            buffer: vec![0; MAX_RECEIVES * SLOT_SIZE],
            ancillaries: [Ancillary::EMPTY; MAX_RECEIVES],
            senders: Senders::default(),
            polls: 0,
            busy: Vec::new(),
        }
    }

    /// Returns whether packets came.
    pub fn poll(
        &mut self,
        wire: &Wire,
        thorough: bool,
        handle: &mut impl FnMut(News<'_, '_>),
    ) -> bool {
        self.polls += 1;
        let mut arrived = false;
        for index in 0..self.busy.len() {
            let (inlet, last) = &self.busy[index];
            // After an empty poll, hardly ever has more than one datagram arrived.
            let expects_many = thorough || *last == self.polls - 1;
            if inlet.upgrade().is_some_and(|inlet| self.read(wire, &inlet, expects_many, handle)) {
                self.busy[index].1 = self.polls;
                self.busy[..=index].rotate_right(1);
                arrived = true;
            }
        }
        if self.busy.len() > 1 {
            self.busy.pop_if(|(_, last)| self.polls - *last > BUSY_POLLS);
        }
        if thorough && !arrived || self.busy.is_empty() || self.polls.is_multiple_of(QUIET_INTERVAL)
        {
            wire.watch_list.poll(|watched| arrived |= self.attend(wire, watched, handle));
        }
        arrived
    }

    fn attend(
        &mut self,
        wire: &Wire,
        watched: Watched,
        handle: &mut impl FnMut(News<'_, '_>),
    ) -> bool {
        match watched {
            Watched::Inlet(weak) => {
                let arrived =
                    weak.upgrade().is_some_and(|inlet| self.read(wire, &inlet, true, handle));
                if arrived {
                    self.busy.retain(|(known, _)| !known.ptr_eq(&weak));
                    self.busy.truncate(MOST_BUSY - 1);
                    self.busy.insert(0, (weak, self.polls));
                }
                return arrived;
            }
            Watched::Source(source) => {
                source.upgrade().iter().for_each(|it| read_errors(wire, it, handle))
            }
            Watched::Witness(socket) => {
                socket.upgrade().iter().for_each(|it| witness::dismiss_callers(it))
            }
            Watched::Knock(socket, address, port) => {
                if let Some(is_open) = witness::outcome(&socket) {
                    handle(News::Knock(address, port, is_open));
                }
            }
            Watched::Timer => {
                let waiting = wire.sender.handle_timer();
                wire.sender
                    .round(|| waiting.into_iter().for_each(|number| handle(News::Room(number))));
            }
        }
        false
    }

    fn read(
        &mut self,
        wire: &Wire,
        inlet: &Arc<Inlet>,
        expects_many: bool,
        handle: &mut impl FnMut(News<'_, '_>),
    ) -> bool {
        let Self { buffer, ancillaries, senders, .. } = self;
        let received = if expects_many {
            system::receive(&inlet.socket, buffer, ancillaries)
        } else {
            system::receive_one(&inlet.socket, buffer, &mut ancillaries[0], 0)
        };
        let Ok(count) = received else { return false };
        let counters = &wire.sender.counters;
        let mut inbox =
            WireInbox::new(counters, senders, inlet.port, &ancillaries[..count], buffer);
        wire.sender.round(|| handle(News::Packets(&mut inbox)));
        inbox.beacons.iter().for_each(|&beacon| wire.ports.handle_beacon(inlet, beacon));
        inbox.beacons.len() < count
    }
}

/// Reads the ICMP errors that a socket's packets have drawn.
fn read_errors(wire: &Wire, source: &Source, handle: &mut impl FnMut(News<'_, '_>)) {
    for _ in 0..MOST_ERRORS {
        let mut ancillary = Ancillary::EMPTY;
        if system::receive_one(&source.socket, &mut [], &mut ancillary, libc::MSG_ERRQUEUE).is_err()
        {
            break;
        }
        if let Some(closed) = closed_port(&ancillary) {
            let port = Some(closed.port()).filter(|&port| port != wire.sender.standard_port);
            wire.sender.round(|| handle(News::Closed(closed.ip(), port)));
        }
    }
    // An error that found the queue full would keep the socket ready.
    let _ = rustix::net::sockopt::socket_error(&source.socket);
}
