//! Events.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use ferroce_engine::cm::{self, EventDetail};
use ferroce_host::Host;
use ferroce_types::cm::EventKind;
use ferroce_types::{Errno, Error, Result, ensure};

use super::abi::{rdma_cm_event, rdma_conn_param, rdma_event_param, rdma_ud_param};
use super::id::Id;
use crate::call::{self, Required};

/// An `rdma_cm_event`. Dropping it acknowledges it.
#[repr(C)]
pub struct Event {
    pub public: rdma_cm_event,
    inner: cm::Event<Host>,
}

impl Event {
    /// The next event of `channel`, if one comes within `timeout`.
    pub fn next(channel: &cm::Channel<Host>, timeout: Duration) -> Result<Option<Box<Self>>> {
        let prepare = |inner: &cm::Id<Host>| {
            // SAFETY: the engine counts the event as read by now.
            if let Some(id) = unsafe { Id::of(inner) } {
                id.follow_queue_pair(&mut id.private());
            }
        };
        while let Some(event) = channel.next_with(Some(timeout), prepare)? {
            match Self::present(event) {
                Ok(event) => return Ok(Some(event)),
                Err(error) => tracing::warn!("a connection request is refused: {error}"),
            }
        }
        Ok(None)
    }

    /// Brings the program's view of the id up to date with the event.
    fn present(mut inner: cm::Event<Host>) -> Result<Box<Self>> {
        let owner = inner.listener.as_ref().unwrap_or(&inner.id);
        // SAFETY: the event is that id's, and is not acknowledged.
        let owner = unsafe { Id::of(owner) }.required("the event's id")?;
        let mut public = rdma_cm_event { id: owner.public(), ..rdma_cm_event::default() };
        match inner.kind {
            EventKind::ConnectRequest => {
                public.listen_id = owner.public();
                public.id = Box::into_raw(owner.wrap_request(&inner.id)?).cast();
            }
            EventKind::AddressResolved | EventKind::RouteResolved => {
                if let Err(error) = owner.refresh() {
                    inner.kind = match inner.kind {
                        EventKind::AddressResolved => EventKind::AddressError,
                        _ => EventKind::RouteError,
                    };
                    tracing::warn!("{}: {:?}: {error}", inner.id, inner.kind);
                    (inner.status, inner.failed_on_reading) = (-error.errno().0, true);
                    inner.cause = Some(error.cause().to_owned());
                }
            }
            EventKind::Established | EventKind::ConnectError | EventKind::Rejected => {
                owner.show_queue_pair_state(&owner.private());
            }
            _ => {}
        }
        (public.event, public.status) = (inner.kind.raw(), inner.status);
        if inner.failed_on_reading {
            public.status = -1;
            call::set_errno(Errno(-inner.status));
        }
        write_parameters(&mut public.param, &inner);
        Ok(Box::new(Self { public, inner }))
    }

    pub fn kind(&self) -> EventKind {
        self.inner.kind
    }

    /// The event's status, as the result of a synchronous call.
    pub fn outcome(&self) -> Result<()> {
        let cm::Event { kind, status, cause, .. } = &self.inner;
        let errno = match kind {
            _ if *status == 0 => return Ok(()),
            EventKind::Rejected => Errno::ECONNREFUSED,
            _ => Errno(status.wrapping_abs()),
        };
        Err(Error::new(errno, cause.clone().unwrap_or_else(|| format!("the event is {kind:?}"))))
    }
}

fn write_parameters(param: &mut rdma_event_param, event: &cm::Event<Host>) {
    let private_data_len = event.private_data.len() as u8;
    let private_data = match event.detail {
        EventDetail::Multicast { token, .. } => ptr::with_exposed_provenance(token as usize),
        _ if private_data_len == 0 => ptr::null(),
        _ => event.private_data.as_ptr().cast::<c_void>(),
    };
    match event.detail {
        _ if event.kind == EventKind::User => param.arg = event.argument,
        // Field by field: the other form's fields lie in this one's padding, and must stay 0.
        EventDetail::None => {
            param.conn.private_data = private_data;
            param.conn.private_data_len = private_data_len;
        }
        EventDetail::Connection(peer) => {
            param.conn = rdma_conn_param {
                private_data,
                private_data_len,
                responder_resources: peer.responder_resources,
                initiator_depth: peer.initiator_depth,
                flow_control: peer.flow_control.into(),
                retry_count: peer.retry_count,
                rnr_retry_count: peer.rnr_retry_count,
                srq: peer.shared_receive_queue.into(),
                qp_num: peer.qp_number,
            };
        }
        EventDetail::Datagram(peer) | EventDetail::Multicast { parameters: peer, .. } => {
            let (ah_attr, qp_num, qkey) = (peer.address.into(), peer.qp_number, peer.qkey);
            param.ud = rdma_ud_param { private_data, private_data_len, ah_attr, qp_num, qkey };
        }
    }
}

impl Id {
    pub fn keep_event(&self, event: Box<Event>) {
        self.event().set(Box::into_raw(event).cast());
    }

    pub fn acknowledge_event(&self) {
        let event = self.event().replace(ptr::null_mut());
        if !event.is_null() {
            // SAFETY: the field holds an unacknowledged event, and owns it.
            drop(unsafe { Box::from_raw(event.cast::<Event>()) });
        }
    }

    /// Makes the program's id for a request to this listener, or else refuses the request.
    fn wrap_request(&self, request: &Arc<cm::Id<Host>>) -> Result<Box<Self>> {
        let id = Self::wrap(Arc::clone(request), self.channel().get(), self.context().get());
        let prepared = id.refresh().and_then(|()| match self.is_synchronous() {
            true => id.migrate(None),
            false => Ok(()),
        });
        match prepared {
            Ok(()) => Ok(id),
            Err(error) => id.close().and(Err(error)),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_ack_cm_event(event: Option<Box<Event>>) -> c_int {
    call::status(|| event.required("the event").map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_write_cm_event(
    id: Option<&Id>,
    kind: u32,
    status: c_int,
    argument: u64,
) -> c_int {
    call::status(|| {
        ensure!(kind == EventKind::User.raw(), EINVAL, "event {kind} is not RDMA_CM_EVENT_USER");
        id.required("the id")?.inner.write_event(EventKind::User, status, argument)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_event_str(kind: u32) -> *const c_char {
    const NAMES: [&std::ffi::CStr; 18] = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
        c"RDMA_CM_EVENT_ADDRINFO_RESOLVED",
        c"RDMA_CM_EVENT_ADDRINFO_ERROR",
    ];
    NAMES.get(kind as usize).unwrap_or(&c"UNKNOWN EVENT").as_ptr()
}
