//! Exchanges with the connection manager that take several events.

use std::os::fd::AsFd;
use std::time::Duration;

use super::Options;
use crate::cm::{EventChannel, EventKind, Id};
use crate::sync::{Deadline, wait_for};
use crate::{Address, Error, ErrorKind, Result};

/// For finding a neighbour or a path, which unlike a peer answer at once or never.
const RESOLUTION: Duration = Duration::from_secs(3);

/// Starts the private data with which a listener says why it cannot serve a client.
pub(super) const REFUSAL: &str = "ferroce: ";

type Step<'a, T> = Box<dyn FnMut(EventKind) -> Result<Option<T>> + Send + 'a>;

/// An exchange that has been started. Dropping it calls it off.
pub(crate) struct Procedure<'a, T> {
    pub events: EventChannel,
    pub timeout: Duration,
    step: Step<'a, T>,
}

impl<'a, T> Procedure<'a, T> {
    pub const AWAITED: &'static str = "an answer";

    /// `step` gets each event that is not a failure.
    pub(super) fn new(
        events: EventChannel,
        options: &Options,
        step: impl FnMut(EventKind) -> Result<Option<T>> + Send + 'a,
    ) -> Self {
        Self { events, timeout: options.connect_timeout, step: Box::new(step) }
    }

    /// Resolves `destination` and the route to it, and passes later events on to `step`.
    pub(super) fn towards(
        (events, id): (EventChannel, Id),
        source: Option<Address>,
        destination: Address,
        options: &Options,
        mut step: impl FnMut(&Id, EventKind) -> Result<Option<T>> + Send + 'a,
    ) -> Result<Self> {
        id.resolve_address(source, destination, RESOLUTION)?;
        Ok(Self::new(events, options, move |event| match event {
            EventKind::AddressResolved => id.resolve_route(RESOLUTION).map(|()| None),
            event => step(&id, event),
        }))
    }

    /// Handles the events that have come. After `None`, the channel is empty.
    pub fn advance(&mut self) -> Result<Option<T>> {
        while let Some(event) = self.events.poll()? {
            if let Some(done) = (self.step)(event.into_result()?)? {
                return Ok(Some(done));
            }
        }
        Ok(None)
    }

    pub(super) fn run(mut self) -> Result<T> {
        let (events, deadline) = (self.events.clone(), Deadline::after(Some(self.timeout)));
        wait_for(events.as_fd(), deadline, Self::AWAITED, || self.advance())
    }
}

impl Error {
    /// Says what the exchange was for, and what may help.
    pub(crate) fn trying(self, verb: &str, address: Address) -> Self {
        let error = self.during(format_args!("cannot {verb} {address}"));
        match error.kind() {
            ErrorKind::TimedOut => error.advise(
                "check that the program there is running and accepts, and that UDP port 4791 is open",
            ),
            ErrorKind::Unreachable => error.advise("check the address and the routing table"),
            _ => {
                let words = error.rejection().and_then(|it| it.private_data().strip_prefix(REFUSAL.as_bytes()));
                let words = words.and_then(|words| words.split(|&byte| byte == 0).next());
                match words.map(|words| format!("it says: {}", words.escape_ascii())) {
                    Some(words) => error.advise(&words),
                    None => error,
                }
            }
        }
    }
}
