//! Event channels.

use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use ferroce_engine::{Engine, Signal, cm};
use ferroce_host::Host;
use ferroce_types::{Result, bail};

use super::abi::rdma_event_channel;
use super::lock;
use crate::call::{self, Required};

/// An `rdma_event_channel`, and what is behind it.
#[repr(C)]
pub struct Channel {
    public: rdma_event_channel,
    engine: Arc<Engine<Host>>,
    life: Mutex<Life>,
}

enum Life {
    Open(Arc<cm::Channel<Host>>),
    Destroyed { blocking: bool },
}

impl Channel {
    pub fn new(engine: &Arc<Engine<Host>>) -> Result<Box<Self>> {
        let inner = cm::Channel::new(engine)?;
        let public = rdma_event_channel { fd: inner.signal().as_fd().as_raw_fd() };
        Ok(Box::new(Self { public, engine: Arc::clone(engine), life: Life::Open(inner).into() }))
    }

    pub fn public(&self) -> *mut rdma_event_channel {
        ptr::from_ref(self).cast_mut().cast()
    }

    pub fn inner(&self) -> Result<Arc<cm::Channel<Host>>> {
        self.engine.check_process()?;
        match &*lock(&self.life) {
            Life::Open(inner) => Ok(Arc::clone(inner)),
            Life::Destroyed { .. } => bail!(EBADF, "the channel has been destroyed"),
        }
    }

    /// Whether it has been destroyed in blocking mode, so that its readers sleep for ever.
    pub fn is_silenced(&self) -> bool {
        self.engine.check_process().is_ok()
            && matches!(*lock(&self.life), Life::Destroyed { blocking: true })
    }

    fn close(&self) -> Result<()> {
        let inner = self.inner()?;
        *lock(&self.life) = Life::Destroyed { blocking: inner.signal().is_blocking() };
        inner.destroy()
    }
}

/// Frees a destroyed channel later. Programs, `rping` among them, destroy one while their event
/// thread is between two reads, and count on that thread being asleep in the next by then.
fn retire(channel: *mut Channel) {
    static RETIRED: [AtomicPtr<Channel>; 64] = [const { AtomicPtr::new(ptr::null_mut()) }; _];
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let place = &RETIRED[NEXT.fetch_add(1, Ordering::Relaxed) % RETIRED.len()];
    let oldest = place.swap(channel, Ordering::AcqRel);
    if !oldest.is_null() {
        // SAFETY: it came from a box, and the swap made it ours.
        drop(unsafe { Box::from_raw(oldest) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut Channel {
    call::pointer(|| Ok(Box::into_raw(Channel::new(&ferroce_host::engine()?)?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut Channel) {
    call::void(|| {
        // SAFETY: the program gives up a channel that it made.
        let open = unsafe { channel.as_ref() }.required("the channel")?;
        if open.engine.check_process().is_ok() {
            open.close()?;
        }
        retire(channel);
        Ok(())
    });
}
