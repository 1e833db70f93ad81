//! Event channels.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use ferroce_engine::{Engine, cm};
use ferroce_host::Host;
use ferroce_types::Result;

use super::abi::rdma_event_channel;
use crate::call::{self, Required};

/// An `rdma_event_channel`, and what is behind it.
#[repr(C)]
pub struct Channel {
    public: rdma_event_channel,
    pub inner: Arc<cm::Channel<Host>>,
}

impl Channel {
    pub fn new(engine: &Arc<Engine<Host>>) -> Result<Box<Self>> {
        let inner = cm::Channel::new(engine)?;
        let public = rdma_event_channel { fd: inner.signal().as_fd().as_raw_fd() };
        Ok(Box::new(Self { public, inner }))
    }

    pub fn public(&self) -> *mut rdma_event_channel {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut Channel {
    call::pointer(|| Ok(Box::into_raw(Channel::new(&ferroce_host::engine()?)?)))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: Option<Box<Channel>>) {
    call::void(|| channel.required("the channel")?.inner.destroy());
}
