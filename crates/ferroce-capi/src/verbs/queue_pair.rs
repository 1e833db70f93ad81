//! Queue pairs.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::Arc;

use ferroce_engine::{QueuePair, QueuePairSetup};
use ferroce_host::Host;
use ferroce_types::{Gid, QpMask, QpType, Result, bail, ensure, error};

use super::completion_queue::Cq;
use super::context::Context;
use super::domain::{Pd, Xrcd};
use super::extended_posting::{self, Batch};
use super::object::{Object, handle};
use super::shared_queue::Srq;
use crate::abi::{
    ibv_qp, ibv_qp_attr, ibv_qp_ex, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_qp_open_attr,
};
use crate::call::{self, Required};

/// An `ibv_qp_ex`, which starts with an `ibv_qp`.
pub type Qp = Object<ibv_qp_ex, Pair>;

pub struct Pair {
    pub pair: Arc<QueuePair<Host>>,
    signal_all: bool,
    /// What the `ibv_wr_*` functions have built, under the C struct's mutex, if it was made for them.
    pub(super) batch: Option<RefCell<Batch>>,
}

// The bits of `comp_mask`.
const HAS_PD: u32 = 1;
const HAS_XRCD: u32 = 1 << 1;
const HAS_CREATE_FLAGS: u32 = 1 << 2;
const HAS_OPERATIONS: u32 = 1 << 6;

impl Qp {
    /// Updates the `state` field.
    fn show_state(&self) {
        // SAFETY: the field is ours to write.
        unsafe { (*self.public()).qp_base.state = self.pair.state().raw() };
    }
}

fn publish(base: ibv_qp, inner: Pair) -> *mut Qp {
    let pair = Arc::clone(&inner.pair);
    let (qp_num, qp_type, state) = (pair.number(), pair.qp_type().raw(), pair.state().raw());
    let qp_base = ibv_qp { handle: qp_num, qp_num, qp_type, state, ..base };
    let qp = Qp::publish(ibv_qp_ex { qp_base, ..extended_posting::table() }, inner);
    // Of an XRC target's handles, the first gets its events.
    if pair.source().token() == 0 {
        pair.source().set_token(qp as u64);
    }
    qp
}

/// Makes a queue pair, and writes back the sizes that it got.
///
/// # Safety
/// The fields of `attr` that its type and mask name hold null or the program's handles.
unsafe fn create(context: &Context, attr: &mut ibv_qp_init_attr_ex) -> Result<*mut Qp> {
    const RAW_PACKET: u32 = 8;
    const DRIVER: u32 = 0xff;
    let qp_type = match (QpType::from_raw(attr.qp_type), attr.qp_type) {
        (Some(qp_type), _) => qp_type,
        (None, RAW_PACKET | DRIVER) => {
            bail!(EOPNOTSUPP, "raw and vendor queue pairs are not supported")
        }
        (None, other) => bail!(EINVAL, "{other} is not a queue pair type"),
    };
    let has = |bit| attr.comp_mask & bit != 0;
    let known = HAS_PD | HAS_XRCD | HAS_CREATE_FLAGS | HAS_OPERATIONS;
    ensure!(!has(!known), EOPNOTSUPP, "TSO, RSS and later extensions are not supported");
    let flags = if has(HAS_CREATE_FLAGS) { attr.create_flags } else { 0 };
    ensure!(flags == 0, EOPNOTSUPP, "the creation flags {flags:#x} are not supported");
    let batch =
        has(HAS_OPERATIONS).then(|| Batch::new(qp_type, attr.send_ops_flags)).transpose()?;

    let sends = qp_type != QpType::XrcReceive;
    let receives = sends && qp_type != QpType::XrcSend;
    // SAFETY: the caller's promise.
    let (pd, xrcd, send_cq, recv_cq, srq) = unsafe {
        (
            (sends && has(HAS_PD)).then(|| Pd::of(attr.pd)).flatten(),
            (!sends && has(HAS_XRCD)).then(|| Xrcd::of(attr.xrcd)).flatten(),
            sends.then(|| Cq::of(attr.send_cq)).flatten(),
            receives.then(|| Cq::of(attr.recv_cq)).flatten(),
            receives.then(|| Srq::of(attr.srq)).flatten(),
        )
    };
    let signal_all = attr.sq_sig_all != 0;
    let pair = context.context()?.create_queue_pair(&QueuePairSetup {
        qp_type,
        domain: pd.map(|pd| pd.domain()).transpose()?,
        xrc_domain: xrcd.map(|xrcd| &**xrcd),
        send_completions: send_cq.map(|cq| &cq.queue),
        receive_completions: recv_cq.map(|cq| &cq.queue),
        shared_queue: srq.map(|srq| &srq.queue),
        capacity: attr.cap.into(),
        signal_all,
    })?;
    attr.cap = pair.capacity().into();
    let base = ibv_qp {
        context: context.public(),
        qp_context: attr.qp_context,
        pd: handle(pd),
        send_cq: handle(send_cq),
        recv_cq: handle(recv_cq),
        srq: handle(srq),
        ..Default::default()
    };
    Ok(publish(base, Pair { pair, signal_all, batch: batch.map(RefCell::new) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(
    pd: Option<&Pd>,
    attr: Option<&mut ibv_qp_init_attr>,
) -> *mut Qp {
    call::pointer(|| {
        let (pd, attr) = (pd.required("pd")?, attr.required("qp_init_attr")?);
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
            *attr;
        let mut extended = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: HAS_PD,
            pd: pd.public(),
            ..Default::default()
        };
        // SAFETY: the program passes its own handles, and a context outlives its domains.
        let qp = unsafe { create(Context::of(pd.context).required("context")?, &mut extended) }?;
        attr.cap = extended.cap;
        Ok(qp)
    })
}

pub unsafe extern "C" fn ibv_create_qp_ex(
    context: Option<&Context>,
    attr: Option<&mut ibv_qp_init_attr_ex>,
) -> *mut Qp {
    // SAFETY: the program passes its own handles.
    call::pointer(|| unsafe {
        create(context.required("context")?, attr.required("qp_init_attr_ex")?)
    })
}

pub unsafe extern "C" fn ibv_open_qp(
    context: Option<&Context>,
    attr: Option<&ibv_qp_open_attr>,
) -> *mut Qp {
    const NUMBER_DOMAIN_AND_TYPE: u32 = 0b1011;
    const HAS_CONTEXT: u32 = 1 << 2;
    call::pointer(|| {
        let (context, attr) = (context.required("context")?, attr.required("qp_open_attr")?);
        let complete = attr.comp_mask & !HAS_CONTEXT == NUMBER_DOMAIN_AND_TYPE;
        ensure!(complete, EINVAL, "comp_mask needs NUM, XRCD and TYPE");
        ensure!(attr.qp_type == QpType::XrcReceive.raw(), EINVAL, "only XRC targets can be opened");
        // SAFETY: the program passes its own handle.
        let pair = unsafe { Xrcd::of(attr.xrcd) }.required("xrcd")?.open_queue_pair(attr.qp_num)?;
        let mut base = ibv_qp { context: context.public(), ..Default::default() };
        if attr.comp_mask & HAS_CONTEXT != 0 {
            base.qp_context = attr.qp_context;
        }
        Ok(publish(base, Pair { pair, signal_all: false, batch: None }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: Option<&Qp>) -> *mut ibv_qp_ex {
    call::pointer(|| {
        let qp = qp.required("qp")?;
        ensure!(qp.batch.is_some(), EOPNOTSUPP, "it was made without SEND_OPS_FLAGS");
        Ok(qp.public())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Option<&Qp>, attr: Option<&ibv_qp_attr>, mask: u32) -> c_int {
    call::code(|| {
        let (qp, attr) = (qp.required("qp")?, attr.required("attr")?);
        let mask = QpMask::from_bits(mask)
            .ok_or_else(|| error!(EOPNOTSUPP, "the mask {mask:#x} has unknown bits"))?;
        qp.pair.modify(&attr.to_attributes(mask)?, mask)?;
        qp.show_state();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Option<&Qp>,
    attr: Option<&mut ibv_qp_attr>,
    _mask: u32,
    init_attr: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    call::code(|| {
        let (qp, attr) = (qp.required("qp")?, attr.required("attr")?);
        let (init_attr, cap) = (init_attr.required("init_attr")?, qp.pair.capacity().into());
        *attr = ibv_qp_attr { cap, ..qp.pair.query()?.into() };
        qp.show_state();
        // SAFETY: only the program itself changes these fields.
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } =
            unsafe { (*qp.public()).qp_base };
        let sq_sig_all = qp.signal_all.into();
        *init_attr =
            ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        Ok(())
    })
}

/// Only the last byte of a message is promised to land last, which this call cannot express.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut Qp) -> c_int {
    // SAFETY: the program gives it up.
    call::code(|| unsafe {
        let pair = &qp.as_ref().required("qp")?.pair;
        pair.destroy()?;
        if pair.is_open() && pair.source().token() == qp as u64 {
            // An XRC target that is still open: an event that was read may yet name this handle.
            pair.source().set_token(0);
            return Ok(());
        }
        Qp::destroy(qp, "qp", |_| Ok(()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: Option<&Qp>, group: Option<&[u8; 16]>, _lid: u16) -> c_int {
    call::code(|| qp.required("qp")?.pair.attach(Gid(*group.required("gid")?)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: Option<&Qp>, group: Option<&[u8; 16]>, _lid: u16) -> c_int {
    call::code(|| qp.required("qp")?.pair.detach(Gid(*group.required("gid")?)))
}
