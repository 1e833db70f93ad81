//! Extended completion queues: `ibv_start_poll` and the `ibv_wc_read_*` functions.

use std::ffi::c_int;
use std::time::SystemTime;

use ferroce_engine::{CompletionQueueSetup, Platform};
use ferroce_types::{Result, ensure};

use super::completion_queue::{Channel, Cq, create};
use super::context::Context;
use crate::abi::{Slot, ibv_cq_ex, ibv_cq_init_attr_ex, ibv_wc};
use crate::call::{self, Required};

pub unsafe extern "C" fn ibv_create_cq_ex(
    context: Option<&Context>,
    attr: Option<&ibv_cq_init_attr_ex>,
) -> *mut Cq {
    const STANDARD_FIELDS: u64 = 0x7f;
    const TIMESTAMPS: u64 = 1 << 7 | 1 << 11;
    const HAS_FLAGS: u32 = 1;
    const HAS_PARENT_DOMAIN: u32 = 1 << 1;
    const SINGLE_THREADED: u32 = 1;
    const IGNORE_OVERRUN: u32 = 1 << 1;
    call::pointer(|| {
        let attr = attr.required("cq_attr")?;
        let unknown = attr.comp_mask & !(HAS_FLAGS | HAS_PARENT_DOMAIN);
        ensure!(unknown == 0, EINVAL, "comp_mask has unknown bits");
        let flags = if attr.comp_mask & HAS_FLAGS != 0 { attr.flags } else { 0 };
        ensure!(
            flags & !(SINGLE_THREADED | IGNORE_OVERRUN) == 0,
            EOPNOTSUPP,
            "flags has unknown bits"
        );
        let absent = attr.wc_flags & !(STANDARD_FIELDS | TIMESTAMPS);
        ensure!(absent == 0, EOPNOTSUPP, "completions do not have the fields {absent:#x}");
        let setup = CompletionQueueSetup {
            timestamps: attr.wc_flags & TIMESTAMPS != 0,
            ignore_overrun: flags & IGNORE_OVERRUN != 0,
            ..CompletionQueueSetup::new(attr.cqe)
        };
        // SAFETY: the program passes its own handle.
        let channel = unsafe { Channel::of(attr.channel) };
        let public = ibv_cq_ex { cq_context: attr.cq_context, ..table() };
        create(context.required("context")?, &setup, channel, attr.comp_vector, public)
    })
}

fn table() -> ibv_cq_ex {
    macro_rules! reader {
        ($field:ident: $type:ty) => {{
            extern "C" fn read(cq: &Cq) -> $type {
                ibv_wc::from(&cq.current.get()).$field.into()
            }
            read as Slot
        }};
    }
    ibv_cq_ex {
        start_poll: ibv_start_poll as Slot,
        next_poll: ibv_next_poll as Slot,
        end_poll: ibv_end_poll as Slot,
        read_opcode: reader!(opcode: u32),
        read_vendor_err: reader!(vendor_err: u32),
        read_byte_len: reader!(byte_len: u32),
        read_imm_data: reader!(imm_data: u32),
        read_qp_num: reader!(qp_num: u32),
        read_src_qp: reader!(src_qp: u32),
        read_wc_flags: reader!(wc_flags: u32),
        read_slid: reader!(slid: u32),
        read_sl: reader!(sl: u8),
        read_dlid_path_bits: reader!(dlid_path_bits: u8),
        read_completion_ts: read_timestamp as Slot,
        read_completion_wallclock_ns: read_wall_clock as Slot,
        ..Default::default()
    }
}

/// Moves to the next completion, and returns 0, or `ENOENT` if there is none.
#[inline]
fn advance(cq: &Cq) -> Result<c_int> {
    let count = cq.queue.poll(1, |completion| {
        cq.current.set(*completion);
        // SAFETY: this thread holds the mutex.
        unsafe {
            (*cq.public()).wr_id = completion.id;
            (*cq.public()).status = completion.status.raw();
        }
    })?;
    Ok(if count == 0 { libc::ENOENT } else { 0 })
}

extern "C" fn ibv_start_poll(cq: &Cq, mask: Option<&u32>) -> c_int {
    let mut locked = false;
    let outcome = call::fast(|| {
        ensure!(mask.is_none_or(|mask| *mask == 0), EINVAL, "comp_mask is not 0");
        cq.queue.context().engine().check_process()?;
        // SAFETY: zeros are an unlocked mutex, and it does not move.
        locked = unsafe { libc::pthread_mutex_lock(&raw mut (*cq.public()).mutex) } == 0;
        advance(cq)
    });
    if locked && outcome != Ok(0) {
        ibv_end_poll(cq);
    }
    outcome.unwrap_or_else(|errno| errno.0)
}

extern "C" fn ibv_next_poll(cq: &Cq) -> c_int {
    call::fast(|| advance(cq)).unwrap_or_else(|errno| errno.0)
}

extern "C" fn ibv_end_poll(cq: &Cq) {
    // SAFETY: `ibv_start_poll` locked it.
    unsafe { libc::pthread_mutex_unlock(&raw mut (*cq.public()).mutex) };
}

extern "C" fn read_timestamp(cq: &Cq) -> u64 {
    cq.current.get().timestamp
}

extern "C" fn read_wall_clock(cq: &Cq) -> u64 {
    let age = cq.queue.context().engine().platform().now().0.saturating_sub(read_timestamp(cq));
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64).saturating_sub(age)
}
