//! Posts lists of work requests. Nothing here allocates.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use ferroce_engine::{
    Binding, SendBatch, SendData, SendOperation, SendRequest, Target, WindowKind,
};
use ferroce_host::Host;
use ferroce_types::{QpType, RemoteAddress, Result, SendFlags, Sge, Tag, bail, ensure, limits};

use super::address::Ah;
use super::memory::{self, Mw};
use super::object::array;
use super::queue_pair::Qp;
use super::shared_queue::Srq;
use crate::abi::{ibv_mw_bind, ibv_mw_bind_info, ibv_recv_wr, ibv_send_wr};
use crate::call::{self, Required};

const INLINE: u32 = 1 << 3;

pub unsafe extern "C" fn ibv_post_send(
    qp: Option<&Qp>,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the program passes a list of valid requests, and a place for the one that fails.
    unsafe {
        let code = call::fast_code(|| {
            let pair = &qp.required("qp")?.pair;
            pair.sends(
                #[inline(always)]
                |batch| {
                    while let Some(request) = next.as_ref() {
                        if !post_predicted(batch, request) {
                            post(batch, pair.qp_type(), request)?;
                        }
                        next = request.next;
                    }
                    Ok(())
                },
            )
        });
        blame(code, next, bad)
    }
}

/// # Safety
/// `bad` is null or may be written.
#[inline]
unsafe fn blame<T>(code: c_int, request: *mut T, bad: *mut *mut T) -> c_int {
    if code != 0 && !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(request) };
    }
    code
}

/// Tries the short cut, for a SEND or WRITE in one piece.
///
/// # Safety
/// As for [`post`].
#[inline(always)]
unsafe fn post_predicted(batch: &mut SendBatch<'_, '_, Host>, request: &ibv_send_wr) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let sge = if request.num_sge == 1 { request.sg_list.as_ref() } else { None };
        let (Some(sge), Some(operation)) = (sge, store(request)) else { return false };
        let (id, flags) = (request.wr_id, SendFlags::from_bits_truncate(request.send_flags));
        let target = Target::Peer;
        if request.send_flags & INLINE == 0 {
            let data = SendData::Registered(std::slice::from_ref(sge));
            return batch.post_predicted(&SendRequest { id, operation, flags, data, target });
        }
        sge.address != 0 && {
            let data = SendData::Inline(&[std::slice::from_raw_parts(
                sge.address as _,
                sge.length as usize,
            )]);
            batch.post_predicted(&SendRequest { id, operation, flags, data, target })
        }
    }
}

/// The operation of a request, if it is a plain SEND or WRITE.
#[inline(always)]
fn store(request: &ibv_send_wr) -> Option<SendOperation> {
    let immediate = (request.opcode & 1 == 1).then(|| u32::from_be(request.imm_data));
    match request.opcode {
        0 | 1 => Some(SendOperation::Write(remote(request), immediate)),
        2 | 3 => Some(SendOperation::Send(immediate.map_or(Tag::None, Tag::Immediate))),
        _ => None,
    }
}

#[inline(always)]
fn remote(request: &ibv_send_wr) -> RemoteAddress {
    // SAFETY: any bits are a valid address and key.
    unsafe { RemoteAddress { address: request.wr.rdma.remote_addr, key: request.wr.rdma.rkey } }
}

/// # Safety
/// The pointers that the request's opcode and flags use are null or valid.
#[inline(never)]
unsafe fn post(
    batch: &mut SendBatch<'_, '_, Host>,
    qp_type: QpType,
    request: &ibv_send_wr,
) -> Result<()> {
    let mut pieces = [MaybeUninit::uninit(); limits::SGES as usize];
    // SAFETY: the caller's promise; the queue pair's type says which member of the union is set.
    unsafe {
        let operation = operation(request)?;
        let sges = array(request.sg_list, request.num_sge as usize, "sg_list")?;
        let data = match operation {
            SendOperation::BindWindow(_) | SendOperation::LocalInvalidate(_) => {
                SendData::Registered(&[])
            }
            SendOperation::Send(_) | SendOperation::Write(..)
                if request.send_flags & INLINE != 0 =>
            {
                SendData::Inline(inline(sges, &mut pieces)?)
            }
            _ => SendData::Registered(sges),
        };
        let target = match qp_type {
            QpType::Ud if matches!(operation, SendOperation::Send(_)) => Target::Datagram {
                address: &**Ah::of(request.wr.ud.ah).required("ah")?,
                qp_number: request.wr.ud.remote_qpn,
                qkey: request.wr.ud.remote_qkey,
            },
            QpType::Ud => bail!(EINVAL, "a UD queue pair can only send"),
            QpType::XrcSend => Target::SharedQueue(request.remote_srqn),
            _ => Target::Peer,
        };
        let flags = SendFlags::from_bits_truncate(request.send_flags);
        batch.queue(&SendRequest { id: request.wr_id, operation, flags, data, target })
    }
}

/// # Safety
/// As for [`post`].
#[inline]
unsafe fn operation(request: &ibv_send_wr) -> Result<SendOperation> {
    if let Some(operation) = store(request) {
        return Ok(operation);
    }
    // SAFETY: the opcode says which member of the union is set.
    unsafe {
        let atomic = &request.wr.atomic;
        let word = || RemoteAddress { address: atomic.remote_addr, key: atomic.rkey };
        Ok(match request.opcode {
            4 => SendOperation::Read(remote(request)),
            5 => SendOperation::CompareSwap {
                remote: word(),
                compare: atomic.compare_add,
                swap: atomic.swap,
            },
            6 => SendOperation::FetchAdd(word(), atomic.compare_add),
            7 => SendOperation::LocalInvalidate(request.imm_data),
            8 => bind(Mw::of(request.mw), request.mw_rkey, Some(&request.bind_info))?,
            9 => SendOperation::Send(Tag::Invalidate(request.imm_data)),
            other => bail!(EINVAL, "opcode {other} is not supported"),
        })
    }
}

/// The binding that gives a window the low byte of `key`.
///
/// # Safety
/// The region in `info` is null or valid.
pub unsafe fn bind(
    window: Option<&Mw>,
    key: u32,
    info: Option<&ibv_mw_bind_info>,
) -> Result<SendOperation> {
    let (window, info) = (window.required("mw")?, info.required("bind_info")?);
    Ok(SendOperation::BindWindow(Binding {
        key: window.key() & !0xff | key & 0xff,
        // SAFETY: the caller's promise.
        region_key: unsafe { info.mr.as_ref() }.map_or(0, |mr| mr.lkey),
        address: info.addr,
        length: info.length,
        access: memory::access(info.mw_access_flags)?,
    }))
}

/// # Safety
/// Each entry holds the address of readable bytes.
#[inline]
unsafe fn inline<'a>(
    sges: &[Sge],
    pieces: &'a mut [MaybeUninit<&'a [u8]>],
) -> Result<&'a [&'a [u8]]> {
    ensure!(sges.len() <= pieces.len(), EINVAL, "{} gather entries are too many", sges.len());
    // SAFETY: the caller's promise, and every piece that is returned has been written.
    unsafe {
        for (piece, sge) in pieces.iter_mut().zip(sges) {
            piece.write(array(sge.address as *const u8, sge.length as usize, "inline data")?);
        }
        Ok(pieces[..sges.len()].assume_init_ref())
    }
}

pub unsafe extern "C" fn ibv_bind_mw(
    qp: Option<&Qp>,
    mw: Option<&Mw>,
    request: Option<&ibv_mw_bind>,
) -> c_int {
    // SAFETY: the program passes its own handles, and the window's key is ours to write.
    call::fast_code(|| unsafe {
        let (pair, mw) = (&qp.required("qp")?.pair, mw.required("mw")?);
        let request = request.required("mw_bind")?;
        ensure!(
            mw.kind() == WindowKind::Type1,
            EINVAL,
            "a type 2 window is bound by a work request"
        );
        let old = (*mw.public()).rkey;
        let key = old & !0xff | old.wrapping_add(1) & 0xff;
        pair.post_send(&SendRequest {
            id: request.wr_id,
            operation: bind(Some(mw), key, Some(&request.bind_info))?,
            flags: SendFlags::from_bits_truncate(request.send_flags),
            data: SendData::Registered(&[]),
            target: default_target(pair.qp_type()),
        })?;
        (*mw.public()).rkey = key;
        Ok(())
    })
}

/// The target of a request that names none.
pub fn default_target<A>(qp_type: QpType) -> Target<A> {
    if qp_type == QpType::XrcSend { Target::SharedQueue(0) } else { Target::Peer }
}

/// # Safety
/// `next` starts a list of valid requests.
#[inline]
unsafe fn each_receive(
    next: &mut *mut ibv_recv_wr,
    mut post: impl FnMut(u64, &[Sge]) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(request) = next.as_ref() {
            post(request.wr_id, array(request.sg_list, request.num_sge as usize, "sg_list")?)?;
            *next = request.next;
        }
    }
    Ok(())
}

pub unsafe extern "C" fn ibv_post_recv(
    qp: Option<&Qp>,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the program passes a list of valid requests, and a place for the one that fails.
    unsafe {
        let code = call::fast_code(|| {
            let mut batch = qp.required("qp")?.pair.receives()?;
            each_receive(&mut next, |id, sges| batch.post(id, sges))
        });
        blame(code, next, bad)
    }
}

pub unsafe extern "C" fn ibv_post_srq_recv(
    srq: Option<&Srq>,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the program passes a list of valid requests, and a place for the one that fails.
    unsafe {
        let code = call::fast_code(|| {
            let queue = &srq.required("srq")?.queue;
            each_receive(&mut next, |id, sges| queue.post(id, sges))
        });
        blame(code, next, bad)
    }
}
