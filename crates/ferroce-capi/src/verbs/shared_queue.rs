//! Shared receive queues.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ferroce_engine::{SharedQueue, SharedQueueAttributes};
use ferroce_host::Host;
use ferroce_types::{Result, bail, ensure};

use super::completion_queue::Cq;
use super::context::Context;
use super::domain::{Pd, Xrcd};
use super::object::Object;
use crate::abi::{ibv_srq, ibv_srq_attr, ibv_srq_init_attr, ibv_srq_init_attr_ex};
use crate::call::{self, Required};

/// An `ibv_srq`.
pub type Srq = Object<ibv_srq, Shared>;

pub struct Shared {
    pub queue: Arc<SharedQueue<Host>>,
    is_xrc: bool,
}

fn create(
    pd: &Pd,
    srq_context: *mut c_void,
    attr: &mut ibv_srq_attr,
    xrc: Option<(&Xrcd, &Cq)>,
) -> Result<*mut Srq> {
    let wanted = SharedQueueAttributes { requests: attr.max_wr, sges: attr.max_sge, limit: 0 };
    let queue = match xrc {
        Some((domain, cq)) => pd.domain()?.create_xrc_queue(&wanted, domain, &cq.queue)?,
        None => pd.domain()?.create_shared_queue(&wanted)?,
    };
    let granted = queue.query()?;
    (attr.max_wr, attr.max_sge) = (granted.requests, granted.sges);
    let public = ibv_srq {
        context: pd.context,
        srq_context,
        pd: pd.public(),
        handle: queue.number(),
        ..Default::default()
    };
    let source = Arc::clone(queue.source());
    let srq = Srq::publish(public, Shared { queue, is_xrc: xrc.is_some() });
    source.set_token(srq as u64);
    Ok(srq)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: Option<&Pd>, attr: Option<&mut ibv_srq_init_attr>) -> *mut Srq {
    call::pointer(|| {
        let attr = attr.required("srq_init_attr")?;
        create(pd.required("pd")?, attr.srq_context, &mut attr.attr, None)
    })
}

pub unsafe extern "C" fn ibv_create_srq_ex(
    _: Option<&Context>,
    attr: Option<&mut ibv_srq_init_attr_ex>,
) -> *mut Srq {
    const TYPE: u32 = 1;
    const PD: u32 = 1 << 1;
    const XRCD_AND_CQ: u32 = 0b11 << 2;
    // SAFETY: the program passes its own handles in the fields that the mask names.
    call::pointer(|| unsafe {
        let attr = attr.required("srq_init_attr_ex")?;
        let mask = attr.comp_mask;
        let known = mask & !(TYPE | PD | XRCD_AND_CQ) == 0;
        ensure!(known, EOPNOTSUPP, "tag matching and later extensions are not supported");
        ensure!(mask & PD != 0, EINVAL, "comp_mask lacks PD");
        let xrc = match if mask & TYPE != 0 { attr.srq_type } else { 0 } {
            0 => None,
            1 if mask & XRCD_AND_CQ != XRCD_AND_CQ => bail!(EINVAL, "comp_mask lacks XRCD or CQ"),
            1 => Some((Xrcd::of(attr.xrcd).required("xrcd")?, Cq::of(attr.cq).required("cq")?)),
            other => bail!(EOPNOTSUPP, "shared queues of type {other} are not supported"),
        };
        create(Pd::of(attr.pd).required("pd")?, attr.srq_context, &mut attr.attr, xrc)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: Option<&Srq>, attr: Option<&ibv_srq_attr>, mask: u32) -> c_int {
    const MAX_WR: u32 = 1;
    const LIMIT: u32 = 1 << 1;
    call::code(|| {
        let attr = attr.required("srq_attr")?;
        ensure!(mask & !(MAX_WR | LIMIT) == 0, EINVAL, "the mask has unknown bits");
        let given = |bit, value| (mask & bit != 0).then_some(value);
        srq.required("srq")?.queue.modify(given(MAX_WR, attr.max_wr), given(LIMIT, attr.srq_limit))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Option<&Srq>, attr: Option<&mut ibv_srq_attr>) -> c_int {
    call::code(|| {
        let now = srq.required("srq")?.queue.query()?;
        *attr.required("srq_attr")? =
            ibv_srq_attr { max_wr: now.requests, max_sge: now.sges, srq_limit: now.limit };
        Ok(())
    })
}

pub extern "C" fn ibv_get_srq_num(srq: Option<&Srq>, number: Option<&mut u32>) -> c_int {
    call::code(|| {
        let srq = srq.required("srq")?;
        ensure!(srq.is_xrc, EOPNOTSUPP, "only an XRC shared queue has a number");
        *number.required("srq_num")? = srq.queue.number();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut Srq) -> c_int {
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Srq::destroy(srq, "srq", |srq| srq.queue.destroy()) })
}
