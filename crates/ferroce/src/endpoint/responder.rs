//! Answers the lookups of a datagram endpoint, whatever its program is doing.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use rustix::event::{EventfdFlags, eventfd};

use crate::cm::{EventChannel, EventKind, Offer};
use crate::sync::{Birth, sleep, spawn};
use crate::{Error, Result};

/// A thread that sleeps on a listening id's channel, until this is dropped.
pub(super) struct Responder {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
    birth: Birth,
}

impl Responder {
    pub fn start(events: EventChannel, qp_number: u32, private_data: Vec<u8>) -> Result<Self> {
        let failed = |error| Error::system("cannot start to answer lookups", error);
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(|it| failed(it.into()))?);
        let stopped = stop.clone();
        let serve = move || {
            let offer = Offer::new().qp_number(qp_number).private_data(&private_data);
            if let Err(error) = serve(&events, &stopped, &offer) {
                tracing::warn!("a datagram endpoint no longer answers lookups: {error}");
            }
        };
        let thread = spawn("ferroce-lookups", serve);
        Ok(Self { stop, thread: Some(thread.map_err(failed)?), birth: Birth::now() })
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A forked child has no such thread, and must not stop its parent's.
        if self.birth.is_inherited() {
            std::mem::forget(thread);
        } else if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            drop(thread.join());
        }
    }
}

fn serve(events: &EventChannel, stop: &OwnedFd, offer: &Offer<'_>) -> Result<()> {
    while let [_, false] = sleep([events.as_fd(), stop.as_fd()], None)? {
        if let Some(EventKind::ConnectRequest(id, _)) = events.poll()?.map(|event| event.kind)
            && let Err(error) = id.accept(offer)
        {
            tracing::debug!("answering a lookup: {error}");
        }
    }
    Ok(())
}
