//! The verbs that librdmacm calls, on the C pointers that its structs hold. Each reports failure
//! as its manual page says, and is unsafe in that its handles must be null or alive.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ferroce_engine::QueuePair;
use ferroce_host::Host;

use super::completion_queue::Channel;
use super::context::Context;
use super::queue_pair::Qp;
use super::{completion_queue, domain, shared_queue};
use crate::abi::{
    ibv_comp_channel, ibv_context, ibv_cq, ibv_pd, ibv_qp, ibv_qp_init_attr_ex, ibv_srq,
    ibv_srq_init_attr_ex, ibv_xrcd, ibv_xrcd_init_attr,
};

macro_rules! forward {
    ($($name:ident $arguments:tt -> $answer:ty = $call:expr;)*) => {$(
        pub unsafe fn $name $arguments -> $answer {
            // SAFETY: the caller's handles are null or alive.
            unsafe { $call }
        }
    )*};
}

forward! {
    queue_pair(qp: *mut ibv_qp) -> Option<Arc<QueuePair<Host>>> =
        Qp::of(qp).map(|qp| Arc::clone(&qp.pair));

    ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd =
        domain::ibv_alloc_pd(Context::of(context)).cast();
    expect_lasting_domain(pd: *mut ibv_pd) -> () =
        domain::Pd::of(pd).iter().flat_map(|it| it.domain()).for_each(|it| it.expect_to_last());
    device_of(context: *mut ibv_context) -> Option<Arc<ferroce_engine::Device>> =
        Context::of(context).and_then(|it| Some(Arc::clone(it.context().ok()?.device())));
    ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int = domain::ibv_dealloc_pd(pd.cast());

    open_xrcd(context: *mut ibv_context, attr: &ibv_xrcd_init_attr) -> *mut ibv_xrcd =
        domain::ibv_open_xrcd(Context::of(context), Some(attr)).cast();
    close_xrcd(xrcd: *mut ibv_xrcd) -> c_int = domain::ibv_close_xrcd(xrcd.cast());

    ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel =
        completion_queue::ibv_create_comp_channel(Context::of(context)).cast();
    ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int =
        completion_queue::ibv_destroy_comp_channel(channel.cast());

    ibv_create_cq(
        context: *mut ibv_context,
        entries: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        vector: u32,
    ) -> *mut ibv_cq = {
        let (context, channel) = (Context::of(context), Channel::of(channel));
        completion_queue::ibv_create_cq(context, entries as u32, cq_context, channel, vector).cast()
    };
    ibv_destroy_cq(cq: *mut ibv_cq) -> c_int = completion_queue::ibv_destroy_cq(cq.cast());

    create_srq_ex(context: *mut ibv_context, attr: &mut ibv_srq_init_attr_ex) -> *mut ibv_srq =
        shared_queue::ibv_create_srq_ex(Context::of(context), Some(attr)).cast();
    ibv_destroy_srq(srq: *mut ibv_srq) -> c_int = shared_queue::ibv_destroy_srq(srq.cast());

    create_qp_ex(context: *mut ibv_context, attr: &mut ibv_qp_init_attr_ex) -> *mut ibv_qp =
        super::queue_pair::ibv_create_qp_ex(Context::of(context), Some(attr)).cast();
    ibv_destroy_qp(qp: *mut ibv_qp) -> c_int = super::queue_pair::ibv_destroy_qp(qp.cast());
}
