//! Making and ending connections.

use std::ffi::{c_int, c_void};
use std::slice;

use ferroce_engine::cm;
use ferroce_types::cm::Ece;
use ferroce_types::{AsyncEventKind, QpState, QpType, ensure, error};

use super::abi::rdma_conn_param;
use super::id::Id;
use super::waits;
use crate::abi::{ibv_ece, ibv_qp_attr};
use crate::call::{self, Required};

/// # Safety
/// `data` is null, or points to `length` bytes.
unsafe fn private_data<'a>(data: *const c_void, length: u8) -> &'a [u8] {
    if data.is_null() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(data.cast(), length.into()) }
}

/// # Safety
/// The parameters' private data is valid.
unsafe fn private_data_of(param: Option<&rdma_conn_param>) -> &[u8] {
    // SAFETY: the caller's promise.
    param.map_or(&[], |param| unsafe { private_data(param.private_data, param.private_data_len) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_connect(
    id: Option<&Id>,
    param: Option<&rdma_conn_param>,
) -> c_int {
    waits::exchange(id, || {
        let id = id.required("the id")?;
        // SAFETY: the program passes valid private data.
        let data = [&id.private().preamble[..], unsafe { private_data_of(param) }].concat();
        id.call(|inner| inner.connect(param.map(Into::into), &data))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_accept(id: Option<&Id>, param: Option<&rdma_conn_param>) -> c_int {
    waits::exchange(id, || {
        let id = id.required("the id")?;
        // SAFETY: the program passes valid private data.
        let data = unsafe { private_data_of(param) };
        let synchronous = id.transition(|inner| inner.accept(param.map(Into::into), data))?;
        // Nothing answers the acceptance of a datagram request.
        if synchronous && id.inner.qp_type() == QpType::Ud {
            id.acknowledge_event();
            return Ok(false);
        }
        Ok(synchronous)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: Option<&Id>) -> c_int {
    call::status(|| id.required("the id")?.call(cm::Id::establish).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: Option<&Id>, data: *const c_void, length: u8) -> c_int {
    // SAFETY: the program passes valid private data.
    call::status(|| id.required("the id")?.inner.reject(unsafe { private_data(data, length) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject_ece(id: Option<&Id>, data: *const c_void, length: u8) -> c_int {
    // SAFETY: the program passes valid private data.
    call::status(|| id.required("the id")?.inner.reject_ece(unsafe { private_data(data, length) }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: Option<&Id>, event: u32) -> c_int {
    call::status(|| {
        let event = AsyncEventKind::from_raw(event)
            .ok_or_else(|| error!(EINVAL, "{event} is not a queue pair's event"))?;
        id.required("the id")?.call(|inner| inner.notify(event)).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_disconnect(id: Option<&Id>) -> c_int {
    waits::exchange(id, || id.required("the id")?.transition(cm::Id::disconnect))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    id: Option<&Id>,
    attr: Option<&mut ibv_qp_attr>,
    mask: Option<&mut u32>,
) -> c_int {
    call::status(|| {
        let (attr, mask) = (attr.required("qp_attr")?, mask.required("qp_attr_mask")?);
        let state = QpState::from_raw(attr.qp_state)
            .ok_or_else(|| error!(EINVAL, "{} is not a queue pair's state", attr.qp_state))?;
        let (attributes, which) = id.required("the id")?.inner.qp_attributes(state)?;
        *attr = ibv_qp_attr { rate_limit: attr.rate_limit, ..attributes.into() };
        *mask = which.bits();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_local_ece(id: Option<&Id>, ece: Option<&ibv_ece>) -> c_int {
    call::status(|| {
        let &ibv_ece { vendor_id, options, comp_mask } = ece.required("the ECE")?;
        ensure!(comp_mask == 0, EINVAL, "the ECE's comp_mask is not 0");
        let id = id.required("the id")?;
        id.call(|inner| inner.set_local_ece(Ece { vendor_id, options })).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_remote_ece(id: Option<&Id>, ece: Option<&mut ibv_ece>) -> c_int {
    call::status(|| {
        let (id, ece) = (id.required("the id")?, ece.required("the place for the ECE")?);
        id.follow_queue_pair(&mut id.private());
        let Ece { vendor_id, options } = id.inner.remote_ece()?;
        *ece = ibv_ece { vendor_id, options, comp_mask: 0 };
        Ok(())
    })
}
