//! The context that the ids of one device share.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, Mutex};

use ferroce_engine::{Device, Engine};
use ferroce_host::Host;
use ferroce_host::fork::PerProcess;
use ferroce_types::{Result, ensure};

use super::{lock, made};
use crate::abi::{ibv_context, ibv_pd, ibv_xrcd, ibv_xrcd_init_attr};
use crate::{call, verbs};

/// The process's shared contexts. Each stays open until its device is gone and nothing uses it.
fn registry() -> &'static Mutex<Vec<Arc<SharedDevice>>> {
    static OPEN: PerProcess<Mutex<Vec<Arc<SharedDevice>>>> = PerProcess::new();
    // A child's ids get the contexts that it inherited, since its protection domains are on them.
    OPEN.get_or_init(|| {
        let inherited = OPEN.latest().and_then(|parents| parents.try_lock().ok());
        inherited.map_or_else(Vec::new, |inherited| inherited.clone()).into()
    })
}

pub struct SharedDevice {
    pub context: *mut ibv_context,
    /// For the queues of programs that name no protection domain.
    pub domain: *mut ibv_pd,
    xrc_domain: PerProcess<Mutex<*mut ibv_xrcd>>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for SharedDevice {}
// SAFETY: as above.
unsafe impl Sync for SharedDevice {}

impl SharedDevice {
    pub fn get(engine: &Arc<Engine<Host>>, device: &Arc<Device>) -> Result<Arc<Self>> {
        engine.check_process()?;
        let mut open = lock(registry());
        if let Some(shared) =
            open.iter().find(|shared| shared.device().is_some_and(|its| Arc::ptr_eq(&its, device)))
        {
            return Ok(Arc::clone(shared));
        }
        open.retain(|shared| shared.device().is_some_and(|its| !its.is_removed()));
        let mut shared = Self {
            context: verbs::open(engine, device)?,
            domain: ptr::null_mut(),
            xrc_domain: PerProcess::new(),
        };
        // SAFETY: the context is open.
        shared.domain = made("protection domain", unsafe { verbs::ibv_alloc_pd(shared.context) })?;
        // SAFETY: as above.
        unsafe { verbs::expect_lasting_domain(shared.domain) };
        let shared = Arc::new(shared);
        open.push(Arc::clone(&shared));
        Ok(shared)
    }

    fn device(&self) -> Option<Arc<Device>> {
        // SAFETY: the context is open.
        unsafe { verbs::device_of(self.context) }
    }

    /// The XRC domain for programs that name none.
    pub fn xrc_domain(&self) -> Result<*mut ibv_xrcd> {
        const FD_AND_FLAGS: u32 = 0b11;
        let mut domain = lock(self.xrc_domain.get_or_init(Mutex::default));
        if domain.is_null() {
            let attr =
                ibv_xrcd_init_attr { comp_mask: FD_AND_FLAGS, fd: -1, oflags: libc::O_CREAT };
            // SAFETY: the context is open.
            *domain = made("XRC domain", unsafe { verbs::open_xrcd(self.context, &attr) })?;
        }
        Ok(*domain)
    }
}

impl Drop for SharedDevice {
    fn drop(&mut self) {
        let xrc_domain = self.xrc_domain.get().map_or(ptr::null_mut(), |own| *lock(own));
        // SAFETY: these objects are ours, and no id or list of devices refers to them.
        unsafe {
            if !xrc_domain.is_null() {
                verbs::close_xrcd(xrc_domain);
            }
            if !self.domain.is_null() {
                verbs::ibv_dealloc_pd(self.domain);
            }
            verbs::ibv_close_device(self.context);
        }
    }
}

/// The list is the contexts, a null, and then the references that keep them open.
#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Option<&Cell<c_int>>) -> *mut *mut ibv_context {
    count.inspect(|count| count.set(0));
    call::pointer(|| {
        let engine = ferroce_host::engine()?;
        let devices = engine.devices();
        ensure!(!devices.is_empty(), ENODEV, "no network interface is up");
        let shared = devices.iter().map(|device| SharedDevice::get(&engine, device));
        let shared = shared.collect::<Result<Vec<_>>>()?;
        let mut list: Vec<_> = shared.iter().map(|shared| shared.context).collect();
        list.push(ptr::null_mut());
        list.extend(shared.into_iter().map(|shared| Arc::into_raw(shared).cast_mut().cast()));
        count.inspect(|count| count.set(devices.len() as c_int));
        Ok(Box::into_raw(list.into_boxed_slice()).cast())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    call::void(|| {
        ensure!(!list.is_null(), EINVAL, "the list is null");
        // SAFETY: it is a list that `rdma_get_devices` made, which the program gives up.
        unsafe {
            let count = (0..).take_while(|&index| !(*list.add(index)).is_null()).count();
            let list = Box::from_raw(ptr::slice_from_raw_parts_mut(list, 2 * count + 1));
            for &shared in &list[count + 1..] {
                drop(Arc::from_raw(shared.cast::<SharedDevice>()));
            }
        }
        Ok(())
    });
}
