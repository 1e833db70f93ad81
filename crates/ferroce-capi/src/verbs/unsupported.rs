//! What the software device does not have. All of it fails with `EOPNOTSUPP`.

use std::ffi::{c_int, c_void};

use ferroce_types::{Errno, bail};

use crate::abi::{Slot, verbs_context};
use crate::call::{self, unsupported};

const IMPORT: &str = "objects cannot be shared between contexts";
const ECE: &str = "the device has no vendor options to negotiate";
const DMABUF: &str = "dma-buf is not supported";
const COUNTERS: &str = "completion counters are not supported";

unsupported! { pointer -> *mut c_void, IMPORT:
    ibv_import_device ibv_import_dm ibv_import_mr ibv_import_pd
}
unsupported! { void -> (), IMPORT: ibv_unimport_dm ibv_unimport_mr ibv_unimport_pd }

unsupported! { status -> c_int, DMABUF: ibv_dm_export_dmabuf_fd }

unsupported! { pointer -> *mut c_void, COUNTERS: ibv_create_comp_cntr }
unsupported! { code -> c_int, COUNTERS:
    _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_inc_comp_cntr ibv_inc_err_comp_cntr
    ibv_qp_attach_comp_cntr ibv_read_comp_cntr ibv_read_err_comp_cntr ibv_set_comp_cntr
    ibv_set_err_comp_cntr
}

unsupported! { code -> c_int, ECE: ibv_set_ece }
unsupported! { status -> c_int, "the kernel finds Ethernet addresses for the device":
    ibv_resolve_eth_l2_from_gid
}

/// Refuses a call that only asks whether the device can do something, which merits no warning.
fn decline(function: &str, cause: &str) -> c_int {
    call::void(|| {
        tracing::info!("{function}: {cause}");
        Ok(())
    });
    call::set_errno(Errno::EOPNOTSUPP);
    Errno::EOPNOTSUPP.0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_ece() -> c_int {
    decline("ibv_query_ece", ECE)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_dmabuf_mr(
    _: *mut c_void,
    _: u64,
    _: usize,
    _: u64,
    file: c_int,
) -> *mut c_void {
    if file < 0 {
        decline("ibv_reg_dmabuf_mr", DMABUF);
        return std::ptr::null_mut();
    }
    call::pointer(|| bail!(EOPNOTSUPP, "{DMABUF}"))
}

/// The entries that the header would refuse by itself if they were null, but without a log line.
pub fn table() -> verbs_context {
    macro_rules! refuse {
        ($name:ident, $convention:ident -> $answer:ty, $what:literal) => {{
            extern "C" fn $name() -> $answer {
                call::$convention(|| bail!(EOPNOTSUPP, "the device has no {}", $what))
            }
            $name as Slot
        }};
    }
    verbs_context {
        create_counters: refuse!(ibv_create_counters, pointer -> *mut c_void, "flow counters"),
        create_flow_action_esp: refuse!(ibv_create_flow_action_esp, pointer -> *mut c_void, "IPsec"),
        create_rwq_ind_table: refuse!(ibv_create_rwq_ind_table, pointer -> *mut c_void, "RSS"),
        create_wq: refuse!(ibv_create_wq, pointer -> *mut c_void, "separate work queues"),
        ibv_create_flow: refuse!(ibv_create_flow, pointer -> *mut c_void, "flow steering"),
        modify_cq: refuse!(ibv_modify_cq, code -> c_int, "event moderation"),
        modify_qp_rate_limit: refuse!(ibv_modify_qp_rate_limit, code -> c_int, "rate limits"),
        post_srq_ops: refuse!(ibv_post_srq_ops, code -> c_int, "tag matching"),
        ..Default::default()
    }
}
