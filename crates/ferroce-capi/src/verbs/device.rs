//! The list of devices.

use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{iter, ptr};

use ferroce_types::ensure;

use super::facts::{c_text, node_name};
use crate::abi::ibv_device;
use crate::call::{self, Required};

/// An `ibv_device`. It lasts for ever, so programs may compare pointers and use it after a fork.
#[repr(C)]
pub struct Device {
    public: ibv_device,
    /// Vendors' libraries look here to see whether a device is theirs.
    driver: [usize; 16],
    pub index: u32,
    pub guid: u64,
    next: *mut Device,
}

impl Device {
    /// The one that stands for `device`.
    pub fn of(device: &ferroce_engine::Device) -> *mut ibv_device {
        // It has no lock, which a forked child might find taken.
        static ALL: AtomicPtr<Device> = AtomicPtr::new(ptr::null_mut());
        let (index, guid, public) = (device.index(), device.guid(), describe(device));
        loop {
            let next = ALL.load(Ordering::Acquire);
            // SAFETY: entries are never changed or freed.
            let mut known = unsafe { iter::successors(next.as_ref(), |entry| entry.next.as_ref()) };
            let same =
                |it: &&Self| (it.index, it.guid, it.public.name) == (index, guid, public.name);
            if let Some(entry) = known.find(same) {
                return ptr::from_ref(entry).cast_mut().cast();
            }
            let new = Box::into_raw(Box::new(Self { public, driver: [0; _], index, guid, next }));
            if ALL.compare_exchange(next, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

fn describe(device: &ferroce_engine::Device) -> ibv_device {
    const CHANNEL_ADAPTER: c_int = 1;
    let node = node_name(device);
    ibv_device {
        node_type: CHANNEL_ADAPTER,
        name: c_text(device.name()),
        dev_name: c_text(&node),
        dev_path: c_text(&format!("/sys/class/infiniband_verbs/{node}")),
        ibdev_path: c_text(&format!("/sys/class/infiniband/{}", device.name())),
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut ibv_device {
    call::pointer(|| {
        let mut unwanted = 0;
        let count = count.unwrap_or(&mut unwanted);
        *count = 0;
        let devices = ferroce_host::engine()?.devices();
        // SAFETY: it has no preconditions.
        let list = unsafe { libc::calloc(devices.len() + 1, size_of::<usize>()) };
        let list = list.cast::<*mut ibv_device>();
        ensure!(!list.is_null(), ENOMEM, "no memory for the list");
        for (index, device) in devices.iter().enumerate() {
            // SAFETY: the list has room for all, and for the null that ends it.
            unsafe { list.add(index).write(Device::of(device)) };
        }
        *count = devices.len() as c_int;
        Ok(list)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: it came from `calloc`, or is null.
    unsafe { libc::free(list.cast()) };
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: Option<&Device>) -> *const c_char {
    call::pointer(|| Ok(device.required("device")?.public.name.as_ptr().cast_mut()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: Option<&Device>) -> u64 {
    call::run(|| Ok(device.required("device")?.guid.to_be())).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(device: Option<&Device>) -> c_int {
    call::count(|| Ok(device.required("device")?.index as c_int))
}

// Nothing is pinned, so a fork needs no preparation.

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    const UNNEEDED: c_int = 2;
    UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dontfork_range() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dofork_range() -> c_int {
    0
}
