//! Devices and their contexts.

use std::ffi::{CStr, c_int};
use std::io;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ferroce_abi::*;
use ferroce_types::{AsyncEventKind, Errno, Error, LinkLayer, Mtu, PortState, Result};
use rustix::fs::OFlags;

use super::library::{Handle, Library, check};
use crate::verbs::{
    AsyncEvent, DeviceAttributes, GidEntry, GidKind, PortAttributes, Subject, SubjectKind,
};

const TRANSPORT_IWARP: c_int = 1;

/// Keeps its devices valid.
struct List(&'static Library, *mut *mut ibv_device);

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
    pub(super) handle: Arc<Handle<ibv_context>>,
    pub(super) is_iwarp: bool,
}

impl Context {
    /// The provider's functions.
    #[inline]
    pub(super) fn table(&self) -> &ibv_context_ops {
        // SAFETY: the context is alive, and its table is set once, when it is opened.
        unsafe { &(*self.handle.pointer()).ops }
    }

    /// The provider's newer function at `offset` in `verbs_context`, or null.
    pub(super) fn extension(&self, offset: usize) -> Slot {
        let (context, back) = (self.handle.pointer(), offset_of!(verbs_context, context) - offset);
        // SAFETY: the context is alive. An extended one has before it the size of the whole struct,
        // which grows towards lower addresses.
        unsafe {
            let is_extended = (*context).abi_compat == usize::MAX;
            let needed = size_of::<verbs_context>() - offset;
            match is_extended && context.cast::<usize>().sub(1).read() >= needed {
                true => context.byte_sub(back).cast::<Slot>().read(),
                false => std::ptr::null(),
            }
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.handle.pointer()).async_fd) }
    }

    pub fn attributes(&self) -> Result<DeviceAttributes> {
        let mut found = ibv_device_attr::default();
        // SAFETY: the context is alive, and `found` has the struct's size.
        let status = unsafe { (self.library.ibv_query_device)(self.handle.pointer(), &mut found) };
        check(status, "query the device")?;
        let depth = |depth: u32| depth.min(u32::from(u8::MAX) - 1) as u8;
        Ok(DeviceAttributes {
            vendor_id: found.vendor_id,
            ports: found.phys_port_cnt,
            max_region_bytes: found.max_mr_size,
            max_queue_pairs: found.max_qp,
            max_work_requests: found.max_qp_wr,
            max_sges: found.max_sge,
            max_completions: found.max_cqe,
            max_responder_resources: depth(found.max_qp_rd_atom),
            max_initiator_depth: depth(found.max_qp_init_rd_atom),
            has_atomics: found.atomic_cap != 0,
        })
    }

    pub fn port(&self, port: u8) -> Result<PortAttributes> {
        let (context, mut found) = (self.handle.pointer(), ibv_port_attr::default());
        // SAFETY: the context is alive, and `found` is at least as large as the struct.
        let status = unsafe { (self.library.ibv_query_port)(context, port, &mut found) };
        check(status, "query the port")?;
        let link_layer = LinkLayer::from_raw(found.link_layer).unwrap_or(LinkLayer::InfiniBand);
        Ok(PortAttributes {
            state: PortState::from_raw(found.state).unwrap_or(PortState::Down),
            link_layer,
            active_mtu: Mtu::from_raw(found.active_mtu as u8).unwrap_or(Mtu::Bytes256),
            max_message_bytes: found.max_msg_sz,
            lid: found.lid,
            gids: self.gids(port, found.gid_tbl_len, link_layer)?,
        })
    }

    fn gids(&self, port: u8, length: u32, link_layer: LinkLayer) -> Result<Vec<GidEntry>> {
        let context = self.handle.pointer();
        let Some(query_table) = self.library._ibv_query_gid_table else {
            let entry = |index: u8| {
                let mut gid = ibv_gid::default();
                // SAFETY: the context is alive, and `gid` is writable.
                unsafe { (self.library.ibv_query_gid)(context, port, index.into(), &mut gid) };
                let native = link_layer == LinkLayer::InfiniBand;
                let kind = if native { GidKind::InfiniBand } else { GidKind::Unknown };
                (gid.raw != [0; 16]).then_some(GidEntry { index, gid: gid.into(), kind })
            };
            return Ok((0..=u8::MAX).take(length as usize).filter_map(entry).collect());
        };
        let room = length as usize * usize::from(self.attributes()?.ports);
        let mut table = vec![ibv_gid_entry::default(); room];
        // SAFETY: the context is alive, and the table has `room` entries of that size.
        let count = unsafe {
            query_table(context, table.as_mut_ptr(), room, 0, size_of::<ibv_gid_entry>())
        };
        check(count.min(0) as c_int, "query the GID table")?;
        let entry = |entry: &ibv_gid_entry| {
            let kinds = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];
            let kind = kinds.get(entry.gid_type as usize).copied().unwrap_or(GidKind::Unknown);
            let index =
                u8::try_from(entry.gid_index).ok().filter(|_| entry.port_num == port.into())?;
            Some(GidEntry { index, gid: entry.gid.into(), kind })
        };
        Ok(table.iter().take(count as usize).filter_map(entry).collect())
    }

    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        loop {
            let mut event = ibv_async_event::default();
            // SAFETY: the context is alive, and `event` is writable.
            let status =
                unsafe { (self.library.ibv_get_async_event)(self.handle.pointer(), &mut event) };
            if !has_event(status)? {
                return Ok(None);
            }
            // SAFETY: the kind tells the union's field, and the object cannot be destroyed before
            // its event is acknowledged.
            let known = AsyncEventKind::from_raw(event.event_type).map(|kind| unsafe {
                let object = std::ptr::with_exposed_provenance::<u8>(event.element);
                let subject = match SubjectKind::of(kind) {
                    SubjectKind::Device => Subject::Device,
                    SubjectKind::Port => {
                        Subject::Port((&raw const event.element).cast::<c_int>().read() as u8)
                    }
                    SubjectKind::CompletionQueue => {
                        Subject::CompletionQueue((*object.cast::<ibv_cq>()).cq_context.addr())
                    }
                    SubjectKind::SharedReceiveQueue => {
                        Subject::SharedReceiveQueue((*object.cast::<ibv_srq>()).srq_context.addr())
                    }
                    SubjectKind::QueuePair => {
                        Subject::QueuePair((*object.cast::<ibv_qp>()).qp_context.addr())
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
