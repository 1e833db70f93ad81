//! Devices and their contexts.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ferroce_types::{AsyncEventKind, Errno, Error, Gid, LinkLayer, PortState, Result};
use rustix::fs::OFlags;

use super::library::{Handle, Library, check};
use super::{convert, ffi};
use crate::verbs::{
    AsyncEvent, DeviceAttributes, GidEntry, GidKind, PortAttributes, Subject, SubjectKind,
};

const TRANSPORT_IWARP: c_int = 1;

/// Keeps its devices valid.
struct List(&'static Library, *mut *mut ffi::Device);

// SAFETY: the list is never changed, and any thread may free it.
unsafe impl Send for List {}
// SAFETY: as above.
unsafe impl Sync for List {}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and no device refers to it any more.
        unsafe { (self.0.ibv_free_device_list)(self.1) }
    }
}

#[derive(Clone)]
pub struct Device {
    list: Arc<List>,
    position: usize,
    name: Arc<str>,
    guid: u64,
    is_iwarp: bool,
    pub(super) index: Option<u32>,
}

impl Device {
    pub(super) fn all(library: &'static Library) -> Result<Vec<Self>> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = unsafe { (library.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            return Err(Error::system("cannot list RDMA devices", io::Error::last_os_error()));
        }
        let list = Arc::new(List(library, list));
        // SAFETY: the list holds `count` devices, whose names end in a zero.
        let describe = |position| unsafe {
            let device = *list.1.add(position);
            let index = library.ibv_get_device_index.map(|index_of| index_of(device));
            Self {
                list: list.clone(),
                position,
                name: CStr::from_ptr((&raw const (*device).name).cast()).to_string_lossy().into(),
                guid: u64::from_be((library.ibv_get_device_guid)(device)),
                is_iwarp: (*device).transport_type == TRANSPORT_IWARP,
                index: index.and_then(|index| index.try_into().ok()),
            }
        };
        Ok((0..count as usize).map(describe).collect())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn guid(&self) -> u64 {
        self.guid
    }

    pub fn is_iwarp(&self) -> bool {
        self.is_iwarp
    }

    pub fn is(&self, other: &Self) -> bool {
        (self.guid, self.index, &self.name) == (other.guid, other.index, &other.name)
    }

    pub fn open(&self) -> Result<Context> {
        let (library, what) = (self.list.0, format!("open {}", self.name));
        // SAFETY: the list keeps the device, and the context is closed as it should be.
        let handle = unsafe {
            let context = (library.ibv_open_device)(*self.list.1.add(self.position));
            Handle::new(context, library.ibv_close_device, &[], &what)?
        };
        let context = Context { library, handle: Arc::new(handle), is_iwarp: self.is_iwarp };
        never_block(context.descriptor())?;
        Ok(context)
    }
}

#[derive(Clone)]
pub struct Context {
    pub(super) library: &'static Library,
    pub(super) handle: Arc<Handle<ffi::Context>>,
    pub(super) is_iwarp: bool,
}

impl Context {
    /// The provider's functions, and the descriptor of its events.
    #[inline]
    pub(super) fn table(&self) -> &ffi::Context {
        // SAFETY: the context is alive, and these fields are set once, when it is opened.
        unsafe { &*self.handle.pointer() }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the context.
        unsafe { BorrowedFd::borrow_raw(self.table().event_descriptor) }
    }

    pub fn attributes(&self) -> Result<DeviceAttributes> {
        let mut found = ffi::DeviceAttributes::default();
        // SAFETY: the context is alive, and `found` has the struct's size.
        let status = unsafe { (self.library.ibv_query_device)(self.handle.pointer(), &mut found) };
        check(status, "query the device")?;
        let depth = |depth: u32| depth.min(u32::from(u8::MAX) - 1) as u8;
        Ok(DeviceAttributes {
            vendor_id: found.vendor_id,
            ports: found.ports,
            max_region_bytes: found.region_bytes,
            max_queue_pairs: found.queue_pairs,
            max_work_requests: found.work_requests,
            max_sges: found.sges,
            max_completions: found.completions,
            max_responder_resources: depth(found.responder_resources),
            max_initiator_depth: depth(found.initiator_depth),
            has_atomics: found.atomics != 0,
        })
    }

    pub fn port(&self, port: u8) -> Result<PortAttributes> {
        let (context, mut found) = (self.handle.pointer(), ffi::PortAttributes::default());
        // SAFETY: the context is alive, and `found` is larger than the struct.
        let status = unsafe { (self.library.ibv_query_port)(context, port, &mut found) };
        check(status, "query the port")?;
        let link_layer = LinkLayer::from_raw(found.link_layer).unwrap_or(LinkLayer::InfiniBand);
        Ok(PortAttributes {
            state: PortState::from_raw(found.state).unwrap_or(PortState::Down),
            link_layer,
            active_mtu: convert::mtu_from_c(found.active_mtu),
            max_message_bytes: found.message_bytes,
            lid: found.lid,
            gids: self.gids(port, found.gids, link_layer)?,
        })
    }

    fn gids(&self, port: u8, length: u32, link_layer: LinkLayer) -> Result<Vec<GidEntry>> {
        let context = self.handle.pointer();
        let Some(query_table) = self.library._ibv_query_gid_table else {
            let entry = |index: u8| {
                let mut gid = ffi::Gid::default();
                // SAFETY: the context is alive, and `gid` is writable.
                unsafe { (self.library.ibv_query_gid)(context, port, index.into(), &mut gid) };
                let native = link_layer == LinkLayer::InfiniBand;
                let kind = if native { GidKind::InfiniBand } else { GidKind::Unknown };
                (gid.0 != [0; 16]).then_some(GidEntry { index, gid: Gid(gid.0), kind })
            };
            return Ok((0..=u8::MAX).take(length as usize).filter_map(entry).collect());
        };
        let room = length as usize * usize::from(self.attributes()?.ports);
        let mut table = vec![ffi::GidEntry::default(); room];
        // SAFETY: the context is alive, and the table has `room` entries of that size.
        let count = unsafe {
            query_table(context, table.as_mut_ptr(), room, 0, size_of::<ffi::GidEntry>())
        };
        check(count.min(0) as c_int, "query the GID table")?;
        let entry = |entry: &ffi::GidEntry| {
            let kinds = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];
            let kind = kinds.get(entry.kind as usize).copied().unwrap_or(GidKind::Unknown);
            let index = u8::try_from(entry.index).ok().filter(|_| entry.port == port.into())?;
            Some(GidEntry { index, gid: Gid(entry.gid.0), kind })
        };
        Ok(table.iter().take(count as usize).filter_map(entry).collect())
    }

    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        loop {
            let subject = ffi::AsyncSubject { object: std::ptr::null_mut() };
            let mut event = ffi::AsyncEvent { subject, kind: 0 };
            // SAFETY: the context is alive, and `event` is writable.
            let status =
                unsafe { (self.library.ibv_get_async_event)(self.handle.pointer(), &mut event) };
            if !has_event(status)? {
                return Ok(None);
            }
            // SAFETY: the kind tells the union's field, and the object cannot be destroyed before
            // its event is acknowledged.
            let known = AsyncEventKind::from_raw(event.kind).map(|kind| unsafe {
                let object = event.subject.object;
                let subject = match SubjectKind::of(kind) {
                    SubjectKind::Device => Subject::Device,
                    SubjectKind::Port => Subject::Port(event.subject.port as u8),
                    SubjectKind::CompletionQueue => {
                        Subject::CompletionQueue((*object.cast::<ffi::CompletionQueue>()).token)
                    }
                    SubjectKind::SharedReceiveQueue => {
                        Subject::SharedReceiveQueue((*object.cast::<ffi::SharedQueue>()).token)
                    }
                    SubjectKind::QueuePair => {
                        Subject::QueuePair((*object.cast::<ffi::QueuePair>()).token)
                    }
                };
                AsyncEvent { kind, subject }
            });
            // SAFETY: the event was just read.
            unsafe { (self.library.ibv_ack_async_event)(&mut event) };
            if known.is_some() {
                return Ok(known);
            }
        }
    }
}

/// Takes the status of a read from a descriptor that does not block.
pub(super) fn has_event(status: c_int) -> Result<bool> {
    if status == 0 {
        return Ok(true);
    }
    let error = io::Error::last_os_error();
    if error.raw_os_error() == Some(Errno::EAGAIN.0) {
        return Ok(false);
    }
    Err(Error::system("cannot read an event", error))
}

pub(super) fn never_block(descriptor: BorrowedFd<'_>) -> Result<()> {
    rustix::fs::fcntl_setfl(descriptor, OFlags::NONBLOCK)
        .map_err(|error| Error::system("cannot make a descriptor non-blocking", error))
}
