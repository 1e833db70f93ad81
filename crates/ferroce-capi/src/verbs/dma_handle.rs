//! DMA handles: hints on which processor's cache a region's data should reach. A copy by the
//! processor has no use for them, so they are only checked and counted.

use std::ffi::c_int;
use std::sync::Arc;

use ferroce_types::ensure;

use super::context::Context;
use super::object::Object;
use crate::abi::ibv_context;
use crate::call::{self, Required};

/// An `ibv_dmah`, whose only field is its context. Each of its regions holds the `Arc`.
pub type Dmah = Object<*const ibv_context, Arc<()>>;

#[repr(C)]
struct ibv_dmah_init_attr {
    comp_mask: u32,
    cpu_id: u32,
    ph: u8,
    tph_mem_type: u8,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_dmah(
    context: *mut ibv_context,
    attr: Option<&ibv_dmah_init_attr>,
) -> *mut Dmah {
    const CPU_ID: u32 = 1;
    const PH: u32 = 1 << 1;
    const MEMORY_TYPE: u32 = 1 << 2;
    call::pointer(|| {
        // SAFETY: the program passes its own context.
        unsafe { Context::of(context) }.required("context")?.context()?.check_usable()?;
        let &ibv_dmah_init_attr { comp_mask, cpu_id, ph, tph_mem_type } = attr.required("attr")?;
        ensure!(
            comp_mask & !(CPU_ID | PH | MEMORY_TYPE) == 0,
            EOPNOTSUPP,
            "comp_mask has unknown bits"
        );
        // SAFETY: it has no preconditions.
        let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) };
        ensure!(
            comp_mask & CPU_ID == 0 || i64::from(cpu_id) < processors,
            EINVAL,
            "there is no processor {cpu_id}"
        );
        ensure!(
            comp_mask & PH == 0 || ph < 4,
            EINVAL,
            "the processing hint {ph} has more than two bits"
        );
        ensure!(
            comp_mask & MEMORY_TYPE == 0 || tph_mem_type < 2,
            EINVAL,
            "there is no memory type {tph_mem_type}"
        );
        Ok(Dmah::publish(context, Arc::default()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_dmah(handle: *mut Dmah) -> c_int {
    let end = |handle: &Dmah| {
        ensure!(Arc::strong_count(handle) == 1, EBUSY, "a region still has the DMA handle");
        Ok(())
    };
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Dmah::destroy(handle, "dmah", end) })
}
