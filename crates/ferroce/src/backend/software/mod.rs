//! The software device: the engine's objects, destroyed when they are dropped.
//!
//! The public objects drop each of these before what it was made from.

mod cm;
mod verbs;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ferroce_engine::{Engine, cm::Channel as EngineChannel};
use ferroce_host::Host;
use ferroce_types::{LinkLayer, Result, limits};

pub use cm::{EventChannel, Id};
pub use verbs::{
    AddressHandle, Channel, CompletionQueue, Domain, QueuePair, Region, SharedQueue, Window,
    XrcDomain,
};

use crate::verbs::{
    AsyncEvent, DeviceAttributes, GidEntry, GidKind, PortAttributes, Subject, SubjectKind,
};

#[derive(Clone)]
pub struct Backend(pub(super) Arc<Engine<Host>>);

impl Backend {
    pub fn new() -> Result<Self> {
        ferroce_host::engine().map(Self)
    }

    pub fn devices(&self) -> Result<Vec<Device>> {
        self.0.check_process()?;
        Ok(self.0.devices().into_iter().map(|device| Device(self.0.clone(), device)).collect())
    }

    pub fn create_event_channel(&self) -> Result<EventChannel> {
        Ok(EventChannel { engine: self.0.clone(), channel: EngineChannel::new(&self.0)? })
    }
}

#[derive(Clone)]
pub struct Device(Arc<Engine<Host>>, Arc<ferroce_engine::Device>);

impl Device {
    pub fn name(&self) -> &str {
        self.1.name()
    }

    pub fn guid(&self) -> u64 {
        self.1.guid()
    }

    pub fn is_iwarp(&self) -> bool {
        false
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.1, &other.1)
    }

    pub fn open(&self) -> Result<Context> {
        self.0.open(&self.1).map(Context)
    }
}

pub struct Context(Arc<ferroce_engine::Context<Host>>);

impl Context {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.events().signal().as_fd()
    }

    pub fn attributes(&self) -> Result<DeviceAttributes> {
        self.0.check_usable()?;
        let adapter = self.0.device().adapter();
        Ok(DeviceAttributes {
            vendor_id: limits::VENDOR_ID,
            ports: limits::PORT,
            max_region_bytes: u64::MAX,
            max_queue_pairs: limits::QUEUE_PAIRS,
            max_work_requests: adapter.work_requests,
            max_sges: adapter.sges,
            max_completions: adapter.completions,
            max_responder_resources: adapter.read_depth,
            max_initiator_depth: adapter.read_depth,
            has_atomics: true,
        })
    }

    pub fn port(&self, _only: u8) -> Result<PortAttributes> {
        self.0.check_usable()?;
        let port = self.0.device().port();
        let kind = |roce_v1| match port.link_layer {
            LinkLayer::InfiniBand => GidKind::InfiniBand,
            LinkLayer::Ethernet if roce_v1 => GidKind::RoceV1,
            LinkLayer::Ethernet => GidKind::RoceV2,
        };
        Ok(PortAttributes {
            state: port.state,
            link_layer: port.link_layer,
            active_mtu: port.active_mtu,
            max_message_bytes: limits::MESSAGE_BYTES,
            lid: port.lid,
            gids: port
                .gids
                .iter()
                .map(|it| GidEntry { index: it.index, gid: it.gid, kind: kind(it.roce_v1) })
                .collect(),
        })
    }

    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        self.0.engine().check_process()?;
        let Some(event) = self.0.events().try_pop() else { return Ok(None) };
        let token = event.source.map_or(0, |source| {
            source.acknowledge(1);
            source.token() as usize
        });
        let subject = match SubjectKind::of(event.kind) {
            SubjectKind::Device => Subject::Device,
            SubjectKind::Port => Subject::Port(limits::PORT),
            SubjectKind::CompletionQueue => Subject::CompletionQueue(token),
            SubjectKind::QueuePair => Subject::QueuePair(token),
            SubjectKind::SharedReceiveQueue => Subject::SharedReceiveQueue(token),
        };
        Ok(Some(AsyncEvent { kind: event.kind, subject }))
    }
}

/// Owns an object of the engine.
macro_rules! owner {
    ($($name:ident($object:ty);)+) => {$(
        pub struct $name(pub(super) std::sync::Arc<$object>);

        impl Drop for $name {
            fn drop(&mut self) {
                if let Err(error) = self.0.destroy() {
                    tracing::warn!("{error}");
                }
            }
        }
    )+};
}
use owner;
