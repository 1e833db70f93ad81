//! Endpoints: synchronous ids that are made ready in one call.

use std::ffi::c_int;
use std::{ptr, slice};

use ferroce_types::cm::{EventKind, PortSpace};
use ferroce_types::{QpType, Result, bail, ensure};

use super::abi::{RAI_PASSIVE, rdma_addrinfo};
use super::event::Event;
use super::id::{Id, port_space};
use super::sockaddr::read_sized;
use crate::abi::{ibv_pd, ibv_qp_init_attr};
use crate::call::{self, Required};

const TIMEOUT_MS: c_int = 2000;

impl Id {
    /// # Safety
    /// What `info` and `attr` point to is valid, and `domain` is null or alive.
    unsafe fn prepare(
        &self,
        info: &rdma_addrinfo,
        domain: *mut ibv_pd,
        attr: Option<&mut ibv_qp_init_attr>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let source = unsafe { read_sized(info.ai_src_addr, info.ai_src_len) }?;
        if info.ai_flags & RAI_PASSIVE != 0 {
            self.bind(source.required("the source address")?)?;
            if !domain.is_null() {
                self.pd().set(domain);
            }
            self.private().template =
                attr.map(|attr| ibv_qp_init_attr { qp_type: info.ai_qp_type, ..*attr });
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let (destination, route, preamble) = unsafe {
            (
                read_sized(info.ai_dst_addr, info.ai_dst_len)?,
                bytes(info.ai_route.cast(), info.ai_route_len),
                bytes(info.ai_connect.cast(), info.ai_connect_len),
            )
        };
        self.resolve_address(source, destination.required("the destination address")?)?;
        if route.is_empty() {
            self.resolve_route(TIMEOUT_MS)?;
        } else {
            self.set_paths(route)?;
            self.complete()?;
        }
        self.private().preamble = preamble.to_vec();
        let Some(attr) = attr else { return Ok(()) };
        attr.qp_type = info.ai_qp_type;
        // SAFETY: the caller's promise.
        unsafe { self.create_plain_queue_pair(domain, attr) }
    }

    /// The id of a request to this endpoint, with its queue pair.
    fn take_request(&self, event: &Event) -> Result<*mut Self> {
        event.outcome()?;
        let kind = event.kind();
        ensure!(kind == EventKind::ConnectRequest, EINVAL, "the event is {kind:?}, not a request");
        let id = event.public.id.cast::<Self>();
        let Some(mut attr) = self.private().template else { return Ok(id) };
        // SAFETY: the id is new and ours alone. The program keeps the template's objects alive.
        unsafe {
            if let Err(error) = (*id).create_plain_queue_pair(self.pd().get(), &mut attr) {
                return Self::destroy(id).and(Err(error));
            }
        }
        Ok(id)
    }
}

/// # Safety
/// `data` is null, or points to `length` bytes.
unsafe fn bytes<'a>(data: *const u8, length: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if data.is_null() { &[] } else { unsafe { slice::from_raw_parts(data, length) } }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_ep(
    result: Option<&mut *mut Id>,
    info: Option<&rdma_addrinfo>,
    domain: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    call::status(|| {
        let (result, info) = (result.required("the place for the id")?, info.required("res")?);
        let space = port_space(info.ai_port_space)?;
        let qp_type = match QpType::from_raw(info.ai_qp_type) {
            Some(qp_type) => qp_type,
            None if space != PortSpace::Ib => QpType::Rc,
            None => bail!(EINVAL, "{} is not a queue pair type", info.ai_qp_type),
        };
        let id = Id::create(None, ptr::null_mut(), space, qp_type)?;
        // SAFETY: the program passes valid objects.
        if let Err(error) = unsafe { id.prepare(info, domain, attr) } {
            return id.close().and(Err(error));
        }
        *result = Box::into_raw(id);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_ep(id: *mut Id) {
    // SAFETY: the program gives up the id, with its queues.
    call::void(|| unsafe {
        let endpoint = id.as_ref().required("the id")?;
        endpoint.destroy_queue_pair();
        endpoint.destroy_shared_queue();
        Id::destroy(id)
    });
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_request(
    listener: Option<&Id>,
    result: Option<&mut *mut Id>,
) -> c_int {
    let given =
        || Ok((listener.required("the listener")?, result.required("the place for the id")?));
    let Ok((listener, result)) = call::run(given) else { return -1 };
    let Ok(mut event) = listener.await_event() else { return -1 };
    call::status(|| {
        match listener.take_request(&event) {
            Ok(id) => {
                // SAFETY: the id is new.
                unsafe { &*id }.keep_event(event);
                *result = id;
                Ok(())
            }
            Err(error) => {
                // A request's id has been destroyed.
                event.public.id = listener.public();
                listener.keep_event(event);
                Err(error)
            }
        }
    })
}
