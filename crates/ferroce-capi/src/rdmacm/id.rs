//! Ids: making and destroying them, their addresses and their options.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{ptr, slice};

use ferroce_engine::cm::{self, IdOption};
use ferroce_host::Host;
use ferroce_types::cm::{Address, PortSpace};
use ferroce_types::{QpType, Result, bail, ensure, error, limits};
use ferroce_wire::ucma;
use libc::sockaddr;

use super::abi::{
    ibv_sa_path_rec, rdma_cm_event, rdma_cm_id, rdma_event_channel, rdma_ib_addr, rdma_route,
};
use super::addrinfo::Lookup;
use super::channel::Channel;
use super::devices::SharedDevice;
use super::{lock, sockaddr as address};
use crate::abi::{
    ibv_comp_channel, ibv_context, ibv_cq, ibv_pd, ibv_qp, ibv_qp_init_attr, ibv_srq,
};
use crate::call::{self, Required};

/// An `rdma_cm_id`, and what is behind it.
#[repr(C)]
pub struct Id {
    public: UnsafeCell<rdma_cm_id>,
    pub inner: Arc<cm::Id<Host>>,
    private: Mutex<Private>,
}

#[derive(Default)]
pub struct Private {
    /// A synchronous id's own channel.
    pub channel: Option<Box<Channel>>,
    pub device: Option<Arc<SharedDevice>>,
    /// The value of `qp` that the engine was last told of.
    pub queue_pair: *mut ibv_qp,
    /// What `route.path_rec` points to.
    paths: Vec<ibv_sa_path_rec>,
    /// What a listening endpoint makes each request's queue pair from.
    pub template: Option<ibv_qp_init_attr>,
    /// What goes before the private data of the connection request.
    pub preamble: Vec<u8>,
    pub lookup: Lookup,
}

/// Gives each field as a cell, since the program reads and writes them too.
macro_rules! fields {
    ($($name:ident: $type:ty,)*) => {
        impl Id {$(
            pub fn $name(&self) -> &Cell<$type> {
                // SAFETY: a cell has its content's layout. As with librdmacm, the program must not
                // use a field while a call on another thread changes it.
                unsafe { &*(&raw const (*self.public.get()).$name as *const $type).cast() }
            }
        )*}
    };
}

fields! {
    verbs: *mut ibv_context,
    channel: *mut rdma_event_channel,
    context: *mut c_void,
    qp: *mut ibv_qp,
    route: rdma_route,
    port_num: u8,
    event: *mut rdma_cm_event,
    send_cq_channel: *mut ibv_comp_channel,
    send_cq: *mut ibv_cq,
    recv_cq_channel: *mut ibv_comp_channel,
    recv_cq: *mut ibv_cq,
    srq: *mut ibv_srq,
    pd: *mut ibv_pd,
}

impl Id {
    /// Makes an id in the calling thread's namespace. With no channel it is synchronous.
    pub fn create(
        channel: Option<&Channel>,
        context: *mut c_void,
        space: PortSpace,
        qp_type: QpType,
    ) -> Result<Box<Self>> {
        let engine = ferroce_host::engine()?;
        let own = channel.is_none().then(|| Channel::new(&engine)).transpose()?;
        let channel = channel.or(own.as_deref()).required("the channel")?;
        let inner = cm::Id::new(&engine, &channel.inner()?, space, qp_type)?;
        let id = Self::wrap(inner, channel.public(), context);
        id.private().channel = own;
        Ok(id)
    }

    pub fn wrap(
        inner: Arc<cm::Id<Host>>,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
    ) -> Box<Self> {
        let (ps, qp_type) = (inner.space().raw().into(), inner.qp_type().raw());
        let public = rdma_cm_id { channel, context, ps, qp_type, ..rdma_cm_id::default() };
        let id = Box::new(Self { public: public.into(), inner, private: Mutex::default() });
        id.inner.set_token(id.public().expose_provenance() as u64);
        id
    }

    /// The id in front of an engine's id, if there is one yet.
    ///
    /// # Safety
    /// An unacknowledged event must keep it from being destroyed.
    pub unsafe fn of<'a>(inner: &cm::Id<Host>) -> Option<&'a Self> {
        // SAFETY: `wrap` stored its address, and the caller keeps it alive.
        unsafe { ptr::with_exposed_provenance::<Self>(inner.token() as usize).as_ref() }
    }

    pub fn public(&self) -> *mut rdma_cm_id {
        ptr::from_ref(self).cast_mut().cast()
    }

    pub fn private(&self) -> MutexGuard<'_, Private> {
        lock(&self.private)
    }

    pub fn is_synchronous(&self) -> bool {
        self.private().channel.is_some()
    }

    /// Calls the engine, and returns whether the id is synchronous.
    ///
    /// If it is not, the thread that reads the call's event may destroy it at any moment, so both
    /// `work` and the caller must leave it alone.
    pub fn call(&self, work: impl FnOnce(&cm::Id<Host>) -> Result<()>) -> Result<bool> {
        let mut private = self.private();
        self.follow_queue_pair(&mut private);
        let (inner, synchronous) = (Arc::clone(&self.inner), private.channel.is_some());
        drop(private);
        work(&inner).map(|()| synchronous)
    }

    /// Like [`call`](Self::call), for work that moves the queue pair. No event is handed out
    /// before the new state shows.
    pub fn transition(&self, work: impl FnOnce(&cm::Id<Host>) -> Result<()>) -> Result<bool> {
        let mut private = self.private();
        self.follow_queue_pair(&mut private);
        let result = work(&self.inner);
        self.show_queue_pair_state(&private);
        result.map(|()| private.channel.is_some())
    }

    /// Makes a call whose event is there when it returns. A synchronous id takes that.
    pub fn request(&self, work: impl FnOnce(&cm::Id<Host>) -> Result<()>) -> Result<()> {
        if self.call(work)? { self.complete() } else { Ok(()) }
    }

    /// Shows the program the id's present addresses, paths and device.
    pub fn refresh(&self) -> Result<()> {
        let cm::Location { mut addresses, device, paths } = self.inner.location()?;
        // On Linux, binding gives the destination the source's family.
        if let (Some(Address::Ip(source)), None) = (addresses.source, addresses.destination) {
            let nobody: IpAddr = match source {
                SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            };
            addresses.destination = Some(Address::Ip((nobody, 0).into()));
            if addresses.interface.is_some() {
                addresses.destination_gid = nobody.into();
            }
        }
        let mut private = self.private();
        private.paths = paths.iter().map(Into::into).collect();
        let (sgid, dgid) = (addresses.source_gid.into(), addresses.destination_gid.into());
        self.route().set(rdma_route {
            src_addr: address::store(addresses.source),
            dst_addr: address::store(addresses.destination),
            ibaddr: rdma_ib_addr { sgid, dgid, pkey: addresses.pkey.to_be() },
            path_rec: if paths.is_empty() { ptr::null_mut() } else { private.paths.as_mut_ptr() },
            num_paths: paths.len() as c_int,
        });
        if private.device.is_none() && addresses.interface.is_some() {
            let device = device.ok_or_else(|| error!(ENODEV, "the id's device is gone"))?;
            let shared = SharedDevice::get(self.inner.engine(), &device)?;
            self.verbs().set(shared.context);
            self.pd().set(shared.domain);
            self.port_num().set(limits::PORT);
            private.device = Some(shared);
        }
        Ok(())
    }

    pub fn bind(&self, address: Address) -> Result<()> {
        self.inner.bind(address)?;
        self.refresh()?;
        // Programs bind this to ask which devices they may use, and Linux's answer is any: none.
        if matches!(address, Address::Ip(ip) if ip.ip().is_loopback() && ip.port() == 0) {
            self.verbs().set(ptr::null_mut());
            self.pd().set(ptr::null_mut());
            self.port_num().set(0);
            self.private().device = None;
        }
        Ok(())
    }

    pub fn resolve_address(&self, source: Option<Address>, destination: Address) -> Result<()> {
        // First, because the thread that reads the event writes here too. A failure has no event.
        let before = self.route().get();
        self.route().set(rdma_route { dst_addr: address::store(Some(destination)), ..before });
        self.request(|inner| {
            inner.resolve_address(source, destination).inspect_err(|_| self.route().set(before))
        })
    }

    pub fn resolve_route(&self, timeout_ms: c_int) -> Result<()> {
        let timeout = Duration::from_millis(timeout_ms.cast_unsigned().into());
        self.request(|inner| inner.resolve_route(timeout))
    }

    pub fn set_paths(&self, entries: &[u8]) -> Result<()> {
        let path = ucma::parse_path_option(entries).map_err(|why| error!(EINVAL, "{why}"))?;
        self.call(|inner| inner.set_option(IdOption::Path(path))).map(drop)
    }

    /// Moves it to `channel`, or to one of its own.
    pub fn migrate(&self, channel: Option<&Channel>) -> Result<()> {
        let own = channel.is_none().then(|| Channel::new(self.inner.engine())).transpose()?;
        let channel = channel.or(own.as_deref()).required("the channel")?;
        self.inner.start_migration(&channel.inner()?)?;
        self.channel().set(channel.public());
        if std::mem::replace(&mut self.private().channel, own).is_some() {
            self.acknowledge_event();
        }
        self.inner.finish_migration();
        Ok(())
    }

    /// Destroys the engine's id, after which this one may be freed.
    pub fn close(&self) -> Result<()> {
        self.acknowledge_event();
        self.inner.destroy()
    }

    /// # Safety
    /// `id` is null, or came from a box and is not used again.
    pub unsafe fn destroy(id: *mut Self) -> Result<()> {
        // SAFETY: the id is alive. Other threads may use it until `close` has waited for them.
        unsafe { id.as_ref() }.required("the id")?.close()?;
        // SAFETY: no event refers to it any more.
        drop(unsafe { Box::from_raw(id) });
        Ok(())
    }
}

pub fn port_space(raw: u32) -> Result<PortSpace> {
    let space = u16::try_from(raw).ok().and_then(PortSpace::from_raw);
    space.ok_or_else(|| error!(EINVAL, "{raw:#x} is not a port space"))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Option<&Channel>,
    id: Option<&mut *mut Id>,
    context: *mut c_void,
    space: u32,
) -> c_int {
    call::status(|| {
        let id = id.required("the place for the id")?;
        *id = Box::into_raw(Id::create(channel, context, port_space(space)?, QpType::Rc)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_id(id: *mut Id) -> c_int {
    // SAFETY: the program gives the id up.
    call::status(|| unsafe { Id::destroy(id) })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: Option<&Id>, channel: Option<&Channel>) -> c_int {
    call::status(|| {
        let id = id.required("the id")?;
        ensure!(channel.is_some() || !id.is_synchronous(), EINVAL, "the id is synchronous already");
        id.migrate(channel)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: Option<&Id>, source: *const sockaddr) -> c_int {
    // SAFETY: the program passes an address.
    call::status(|| id.required("the id")?.bind(unsafe { address::read(source) }?))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: Option<&Id>, backlog: c_int) -> c_int {
    call::status(|| {
        let id = id.required("the id")?;
        id.inner.listen(backlog)?;
        id.refresh()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addr(
    id: Option<&Id>,
    source: *const sockaddr,
    destination: *const sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    call::status(|| {
        // SAFETY: the program passes addresses.
        let read = |raw| unsafe { address::read(raw) };
        let source = (!source.is_null()).then(|| read(source)).transpose()?;
        id.required("the id")?.resolve_address(source, read(destination)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_route(id: Option<&Id>, timeout_ms: c_int) -> c_int {
    call::status(|| id.required("the id")?.resolve_route(timeout_ms))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: Option<&Id>) -> u16 {
    id.map_or(0, |id| address::port(&id.route().get().src_addr))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: Option<&Id>) -> u16 {
    id.map_or(0, |id| address::port(&id.route().get().dst_addr))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: Option<&Id>,
    level: c_int,
    name: c_int,
    value: *const u8,
    length: usize,
) -> c_int {
    const LONGEST: usize = 1 << 22;
    call::status(|| {
        let id = id.required("the id")?;
        ensure!(length <= LONGEST, EINVAL, "no option has {length} bytes");
        ensure!(length == 0 || !value.is_null(), EFAULT, "the option's value is null");
        // SAFETY: the program passes that many bytes.
        let value = if length == 0 { &[] } else { unsafe { slice::from_raw_parts(value, length) } };
        let byte = || sized(value).map(u8::from_ne_bytes);
        let flag = || sized(value).map(|bytes| c_int::from_ne_bytes(bytes) != 0);
        id.inner.set_option(match (level, name) {
            (0, 0) => IdOption::TypeOfService(byte()?),
            (0, 1) => IdOption::ReuseAddress(flag()?),
            (0, 2) => IdOption::FamilyOnly(flag()?),
            (0, 3) => IdOption::AckTimeout(byte()?),
            (1, 1) => return id.set_paths(value),
            _ => bail!(ENOSYS, "level {level} has no option {name}"),
        })
    })
}

fn sized<const N: usize>(value: &[u8]) -> Result<[u8; N]> {
    value.try_into().map_err(|_| error!(EINVAL, "the option has {N} bytes, not {}", value.len()))
}
