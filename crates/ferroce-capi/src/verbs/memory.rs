//! Memory regions and windows.

use std::cell::{OnceCell, RefCell};
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::{io, ptr};

use ferroce_engine::{MemoryRegion, MemoryWindow, WindowKind};
use ferroce_host::memory::Watch;
use ferroce_host::{Host, Region};
use ferroce_types::{Access, Error, Result, Sge, bail, ensure, error};

use super::device_memory::Allocation;
use super::dma_handle::Dmah;
use super::domain::Pd;
use super::object::{Object, array};
use crate::abi::{ibv_mr, ibv_mw};
use crate::call::{self, Required};
use crate::process;

/// An `ibv_mr`.
pub type Mr = Object<ibv_mr, Registered>;
/// An `ibv_mw`.
pub type Mw = Object<ibv_mw, Arc<MemoryWindow<Host>>>;

pub struct Registered {
    /// Only re-registration changes it, during which the program leaves the region alone.
    region: RefCell<Arc<MemoryRegion<Host>>>,
    watch: RefCell<Option<Watch>>,
    device_memory: Option<Arc<Allocation>>,
    dma_handle: OnceCell<Arc<()>>,
    is_null: bool,
}

/// A range of the process, and what work requests call its start.
pub struct Range {
    pub start: *mut c_void,
    pub length: usize,
    pub address: u64,
}

pub fn access(flags: u32) -> Result<Access> {
    // Hints such as relaxed ordering, which a device may ignore.
    const OPTIONAL: u32 = 0x3ff << 20;
    Access::from_bits(flags & !OPTIONAL)
        .ok_or_else(|| error!(EINVAL, "the access flags {flags:#x} have unknown bits"))
}

impl Range {
    /// # Safety
    /// It may be read and written, as `access` allows, until the region is destroyed.
    unsafe fn pin(&self, access: Access) -> Result<Arc<Region>> {
        // SAFETY: the caller's promise.
        unsafe { Region::pin(self.start.cast(), self.length, access) }.map(Arc::new)
    }
}

fn describe(pd: &Pd, region: &MemoryRegion<Host>, addr: *mut c_void, length: usize) -> ibv_mr {
    let key = region.key();
    ibv_mr {
        context: pd.context,
        pd: pd.public(),
        addr,
        length,
        handle: key >> 8,
        lkey: key,
        rkey: key,
    }
}

/// # Safety
/// As for [`Range::pin`].
pub unsafe fn publish(
    pd: Option<&Pd>,
    range: Range,
    flags: u32,
    device_memory: Option<Arc<Allocation>>,
) -> Result<*mut Mr> {
    let pd = pd.required("pd")?;
    let (domain, access) = (pd.domain()?, access(flags)?);
    // SAFETY: the caller's promise.
    let region = domain.register(unsafe { range.pin(access) }?, range.address, access)?;
    let watch = process::watch(&region).into();
    let shown = if device_memory.is_some() { ptr::null_mut() } else { range.start };
    let public = describe(pd, &region, shown, range.length);
    Ok(Mr::publish(
        public,
        Registered {
            region: region.into(),
            watch,
            device_memory,
            dma_handle: OnceCell::new(),
            is_null: false,
        },
    ))
}

pub extern "C" fn ibv_alloc_null_mr(pd: Option<&Pd>) -> *mut Mr {
    call::pointer(|| {
        let pd = pd.required("pd")?;
        let region = pd.domain()?.register(Arc::new(Region::null()), 0, Access::LOCAL_WRITE)?;
        let public = describe(pd, &region, ptr::null_mut(), usize::MAX);
        let registered = Registered {
            region: region.into(),
            watch: None.into(),
            device_memory: None,
            dma_handle: OnceCell::new(),
            is_null: true,
        };
        Ok(Mr::publish(public, registered))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: Option<&Pd>,
    start: *mut c_void,
    length: usize,
    flags: u32,
) -> *mut Mr {
    // SAFETY: the program lends the memory.
    call::pointer(|| unsafe {
        publish(pd, Range { start, length, address: start as u64 }, flags, None)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: Option<&Pd>,
    start: *mut c_void,
    length: usize,
    address: u64,
    flags: u32,
) -> *mut Mr {
    // SAFETY: the program lends the memory.
    call::pointer(|| unsafe { publish(pd, Range { start, length, address }, flags, None) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: Option<&Pd>,
    start: *mut c_void,
    length: usize,
    address: u64,
    flags: u32,
) -> *mut Mr {
    // SAFETY: the contract is the same.
    unsafe { ibv_reg_mr_iova2(pd, start, length, address, flags) }
}

/// Release 60 added it. Later fields are there only if the mask has their bits.
#[repr(C)]
struct ibv_mr_init_attr {
    length: usize,
    access: u32,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
    fd: c_int,
    fd_offset: u64,
    dmah: *const Dmah,
    buf: *const Buffer,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(pd: Option<&Pd>, attr: *const ibv_mr_init_attr) -> *mut Mr {
    const IOVA: u64 = 1;
    const ADDR: u64 = 1 << 1;
    const DMAH: u64 = 1 << 4;
    const BUF: u64 = 1 << 5;
    // SAFETY: the program passes the fields that it names, and lends the memory.
    call::pointer(|| unsafe {
        ensure!(!attr.is_null(), EINVAL, "mr_init_attr is null");
        let (mask, flags) = ((*attr).comp_mask, (*attr).access);
        ensure!(
            mask & !(IOVA | ADDR | DMAH | BUF) == 0,
            EOPNOTSUPP,
            "only plain memory is supported"
        );
        ensure!(mask & ADDR != 0, EINVAL, "comp_mask lacks ADDR");
        let address = if mask & IOVA != 0 { (*attr).iova } else { (*attr).addr as u64 };
        let range = Range { start: (*attr).addr, length: (*attr).length, address };
        if mask & BUF != 0 {
            (*attr).buf.as_ref().required("buf")?.check(pd, &range)?;
        }
        if mask & DMAH == 0 {
            return publish(pd, range, flags, None);
        }
        let handle = (*attr).dmah.as_ref().required("dmah")?;
        ensure!(
            !access(flags)?.contains(Access::ON_DEMAND),
            EOPNOTSUPP,
            "a DMA handle needs pinned memory"
        );
        publish(pd, range, flags, None).inspect(|&mr| _ = (&*mr).dma_handle.set(Arc::clone(handle)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: Option<&Mr>,
    changes: u32,
    pd: Option<&Pd>,
    start: *mut c_void,
    length: usize,
    flags: u32,
) -> c_int {
    const TRANSLATION: u32 = 1;
    const PD: u32 = 1 << 1;
    const ACCESS: u32 = 1 << 2;
    const BAD_INPUT: c_int = -1;
    const FAILED: c_int = -4;
    let mut failure = BAD_INPUT;
    let outcome = call::run(|| {
        let mr = mr.required("mr")?;
        ensure!(changes & !(TRANSLATION | PD | ACCESS) == 0, EINVAL, "flags has unknown bits");
        ensure!(flags == 0 || changes & ACCESS != 0, EINVAL, "access needs CHANGE_ACCESS");
        ensure!(mr.device_memory.is_none(), EINVAL, "the region is on device memory");
        ensure!(!mr.is_null, EINVAL, "the region is a null region");
        let mut region = mr.region.borrow_mut();
        // SAFETY: nobody else uses the region now, and its domain outlives it.
        let (public, old_pd) = unsafe { (&mut *mr.public(), Pd::of((*mr.public()).pd)) };
        let pd = if changes & PD != 0 { pd } else { old_pd }.required("pd")?;
        let access = if changes & ACCESS != 0 { access(flags)? } else { region.access() };
        let range = if changes & TRANSLATION != 0 {
            ensure!(!start.is_null() && length > 0, EINVAL, "the new range is empty");
            Range { start, length, address: start as u64 }
        } else {
            Range { start: public.addr, length: public.length, address: region.address() }
        };

        failure = FAILED;
        let differences = access.symmetric_difference(region.access());
        let keeps_pages = changes & TRANSLATION == 0
            && !differences.intersects(Access::ON_DEMAND | access & Access::LOCAL_WRITE);
        let memory = match keeps_pages {
            true => Arc::clone(region.memory()),
            // SAFETY: the program lends the memory.
            false => unsafe { range.pin(access) }?,
        };
        let new = pd.domain()?.register_over(Some(&region), memory, range.address, access)?;
        mr.watch.take();
        mr.watch.replace(process::watch(&new));
        *public = describe(pd, &new, range.start, range.length);
        *region = new;
        Ok(0)
    });
    outcome.unwrap_or(failure)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut Mr) -> c_int {
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Mr::destroy(mr, "mr", |mr| mr.region.borrow().destroy()) })
}

/// The device reaches memory as the program does, so all that prefetching can do is fault pages in.
pub unsafe extern "C" fn ibv_advise_mr(
    pd: Option<&Pd>,
    advice: u32,
    flags: u32,
    list: *const Sge,
    count: u32,
) -> c_int {
    const FLUSH: u32 = 1;
    call::code(|| {
        let domain = pd.required("pd")?.domain()?;
        domain.context().check_usable()?;
        ensure!(flags & !FLUSH == 0, EINVAL, "flags has unknown bits");
        let (populate, access) = match advice {
            0 => (Some(libc::MADV_POPULATE_READ), Access::empty()),
            1 => (Some(libc::MADV_POPULATE_WRITE), Access::LOCAL_WRITE),
            2 => (None, Access::empty()),
            _ => bail!(EOPNOTSUPP, "advice {advice} is unknown"),
        };
        // SAFETY: the program passes that many entries. Populating changes no byte, and the kernel
        // checks the range.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            for sge in array(list, count as usize, "sg_list")? {
                let (memory, offset) = domain.locate(sge, access)?;
                let address = memory.as_ptr().addr().wrapping_add(offset as usize);
                let lead = address % page;
                if let Some(populate) = populate {
                    libc::madvise((address - lead) as _, lead + sge.length as usize, populate);
                }
            }
        }
        Ok(())
    })
}

/// An `ibv_buf`: memory that suits the device, as any does.
struct Buffer {
    start: *mut c_void,
    size: usize,
    pd: *const Pd,
}

impl Buffer {
    fn check(&self, pd: Option<&Pd>, range: &Range) -> Result<()> {
        ensure!(ptr::eq(pd.required("pd")?, self.pd), EINVAL, "the buffer is another domain's");
        let room = self.size.checked_sub(range.start.addr().wrapping_sub(self.start.addr()));
        ensure!(room >= Some(range.length), EINVAL, "the range is outside the buffer");
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_export_buf_dmabuf_fd() -> c_int {
    call::status(|| bail!(ENODATA, "the buffer is ordinary memory"))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_buf(
    pd: Option<&Pd>,
    size: usize,
    buffer: Option<&mut *mut Buffer>,
) -> *mut c_void {
    call::pointer(|| {
        let (pd, buffer) = (pd.required("pd")?, buffer.required("buf")?);
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel picks an unused place.
        let start = unsafe { libc::mmap(ptr::null_mut(), size, rights, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::system(
                format_args!("mapping {size} bytes"),
                io::Error::last_os_error(),
            ));
        }
        *buffer = Box::into_raw(Box::new(Buffer { start, size, pd }));
        Ok(start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_buf(buffer: Option<Box<Buffer>>) {
    if let Some(buffer) = buffer {
        // SAFETY: the program gives up the mapping.
        unsafe { libc::munmap(buffer.start, buffer.size) };
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_buf_mr(
    pd: Option<&Pd>,
    buffer: Option<&Buffer>,
    start: *mut c_void,
    length: usize,
    flags: u32,
) -> *mut Mr {
    call::pointer(|| {
        let range = Range { start, length, address: start as u64 };
        buffer.required("buf")?.check(pd, &range)?;
        // SAFETY: the program lends the memory.
        unsafe { publish(pd, range, flags, None) }
    })
}

pub extern "C" fn ibv_alloc_mw(pd: Option<&Pd>, kind: u32) -> *mut Mw {
    call::pointer(|| {
        let pd = pd.required("pd")?;
        let window = pd.domain()?.allocate_window(match kind {
            1 => WindowKind::Type1,
            2 => WindowKind::Type2,
            _ => bail!(EINVAL, "there is no window type {kind}"),
        })?;
        let rkey = window.key();
        let public = ibv_mw { context: pd.context, pd: pd.public(), rkey, handle: rkey >> 8, kind };
        Ok(Mw::publish(public, window))
    })
}

pub unsafe extern "C" fn ibv_dealloc_mw(mw: *mut Mw) -> c_int {
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Mw::destroy(mw, "mw", |mw| MemoryWindow::destroy(mw)) })
}
