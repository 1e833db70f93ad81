//! Open devices, and their tables of functions.

use std::ffi::c_int;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use ferroce_engine::Engine;
use ferroce_host::Host;
use ferroce_types::{Result, error};

use super::device::Device;
use super::heirloom::Heirloom;
use super::object::Object;
use super::{
    completion_queue, device_memory, domain, extended_polling, facts, memory, posting, queries,
    queue_pair, shared_queue, unsupported,
};
use crate::abi::{Slot, ibv_context, ibv_context_ops, ibv_device_attr_ex, verbs_context};
use crate::call::{self, Required};

/// An `ibv_context`.
pub type Context = Object<ibv_context, Opened>;

pub struct Opened {
    context: Heirloom<ferroce_engine::Context<Host>>,
    /// The index and the GUID of its device, by which a forked child finds that again.
    identity: (u32, u64),
    pub attributes: ibv_device_attr_ex,
    pub completion_vectors: u32,
    /// Bytes of device memory in use.
    pub device_memory: Arc<AtomicUsize>,
}

impl Opened {
    /// The context in this process's engine.
    pub fn context(&self) -> Result<&Arc<ferroce_engine::Context<Host>>> {
        self.context.get(|inherited| {
            let engine = ferroce_host::engine()?;
            let context = engine.open(&find(&engine, self.identity)?)?;
            context.events().signal().take_over(inherited.events().signal())?;
            Ok(context)
        })
    }
}

fn find(engine: &Engine<Host>, (index, guid): (u32, u64)) -> Result<Arc<ferroce_engine::Device>> {
    let device = engine.device_on(index).filter(|device| device.guid() == guid);
    device.ok_or_else(|| error!(ENODEV, "the device's interface is gone"))
}

/// The whole allocation. The header expects the `ibv_context` at the end of a `verbs_context`, so
/// its tail is a [`Context`].
#[repr(C)]
struct Whole {
    table: verbs_context,
    opened: Opened,
}

const PREFIX: usize = offset_of!(verbs_context, context);
const _: () = assert!(PREFIX + size_of::<Context>() == size_of::<Whole>());

/// Opens a device, as `ibv_open_device` does.
pub fn open(
    engine: &Arc<Engine<Host>>,
    device: &Arc<ferroce_engine::Device>,
) -> Result<*mut ibv_context> {
    const EXTENDED: usize = usize::MAX;
    let context = engine.open(device)?;
    context.events().signal().renew_in_children();
    let events = context.events().signal().as_fd().as_raw_fd();
    // SAFETY: it has no preconditions.
    let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as u32;
    let table = extended_table(ibv_context {
        device: Device::of(device),
        ops: table(),
        // There are no commands to send, but programs expect a descriptor.
        cmd_fd: events,
        async_fd: events,
        num_comp_vectors: processors as c_int,
        abi_compat: EXTENDED,
        ..Default::default()
    });
    let opened = Opened {
        context: Heirloom::new(context),
        identity: (device.index(), device.guid()),
        attributes: facts::extended_device(device),
        completion_vectors: processors,
        device_memory: Arc::default(),
    };
    Ok(Box::into_raw(Box::new(Whole { table, opened })).wrapping_byte_add(PREFIX).cast())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: Option<&Device>) -> *mut ibv_context {
    call::pointer(|| {
        let (wanted, engine) = (device.required("device")?, ferroce_host::engine()?);
        open(&engine, &find(&engine, (wanted.index, wanted.guid))?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the program gives up a context that `open` made.
    call::status(|| unsafe {
        Context::of(context).required("context")?.context.own().inspect(|own| own.close());
        drop(Box::from_raw(context.byte_sub(PREFIX).cast::<Whole>()));
        Ok(())
    })
}

fn table() -> ibv_context_ops {
    ibv_context_ops {
        _compat_query_device: queries::ibv_query_device as Slot,
        _compat_query_port: queries::ibv_query_port as Slot,
        alloc_mw: memory::ibv_alloc_mw as Slot,
        bind_mw: posting::ibv_bind_mw as Slot,
        dealloc_mw: memory::ibv_dealloc_mw as Slot,
        poll_cq: completion_queue::ibv_poll_cq as Slot,
        req_notify_cq: completion_queue::ibv_req_notify_cq as Slot,
        post_srq_recv: posting::ibv_post_srq_recv as Slot,
        post_send: posting::ibv_post_send as Slot,
        post_recv: posting::ibv_post_recv as Slot,
        ..Default::default()
    }
}

fn extended_table(context: ibv_context) -> verbs_context {
    verbs_context {
        query_port: queries::ibv_query_port_ex as Slot,
        query_device_ex: queries::ibv_query_device_ex as Slot,
        query_rt_values: queries::ibv_query_rt_values_ex as Slot,
        advise_mr: memory::ibv_advise_mr as Slot,
        alloc_dm: device_memory::ibv_alloc_dm as Slot,
        reg_dm_mr: device_memory::ibv_reg_dm_mr as Slot,
        free_dm: device_memory::ibv_free_dm as Slot,
        alloc_null_mr: memory::ibv_alloc_null_mr as Slot,
        alloc_parent_domain: domain::ibv_alloc_parent_domain as Slot,
        alloc_td: domain::ibv_alloc_td as Slot,
        dealloc_td: domain::ibv_dealloc_td as Slot,
        open_xrcd: domain::ibv_open_xrcd as Slot,
        close_xrcd: domain::ibv_close_xrcd as Slot,
        create_cq_ex: extended_polling::ibv_create_cq_ex as Slot,
        create_qp_ex: queue_pair::ibv_create_qp_ex as Slot,
        open_qp: queue_pair::ibv_open_qp as Slot,
        create_srq_ex: shared_queue::ibv_create_srq_ex as Slot,
        get_srq_num: shared_queue::ibv_get_srq_num as Slot,
        sz: size_of::<verbs_context>(),
        context,
        ..unsupported::table()
    }
}
