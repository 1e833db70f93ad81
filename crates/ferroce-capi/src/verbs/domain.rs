//! Protection, parent, thread and XRC domains.

use std::ffi::c_int;
use std::sync::Arc;
use std::{io, mem};

use ferroce_engine::{ProtectionDomain, XrcDomain};
use ferroce_host::Host;
use ferroce_types::{Error, Result, ensure};

use super::context::Context;
use super::heirloom::Heirloom;
use super::object::Object;
use crate::abi::{
    ibv_context, ibv_parent_domain_init_attr, ibv_pd, ibv_td, ibv_xrcd, ibv_xrcd_init_attr,
};
use crate::call::{self, Required};

/// An `ibv_pd`.
pub type Pd = Object<ibv_pd, Domain>;
/// An `ibv_xrcd`.
pub type Xrcd = Object<ibv_xrcd, Arc<XrcDomain<Host>>>;
/// An `ibv_td`. It promises that one thread uses some objects, which we make nothing of.
type Td = Object<ibv_td, Wrapped>;

pub struct Domain {
    domain: Arc<Heirloom<ProtectionDomain<Host>>>,
    pub context: *mut ibv_context,
    wrapped: Wrapped,
    /// What it wraps, if it is a parent domain.
    wraps: Vec<Wrapped>,
}

impl Domain {
    /// The domain in this process's engine.
    pub fn domain(&self) -> Result<&Arc<ProtectionDomain<Host>>> {
        self.domain.get(|_| {
            // SAFETY: a context outlives its domains.
            unsafe { Context::of(self.context) }.required("context")?.context()?.allocate_domain()
        })
    }
}

/// Shared between a domain and the parent domains around it, so as to count them.
#[derive(Clone, Default)]
pub struct Wrapped(Arc<()>);

impl Wrapped {
    fn check_unused(&self) -> Result<()> {
        ensure!(Arc::strong_count(&self.0) == 1, EBUSY, "a parent domain still uses it");
        Ok(())
    }
}

fn publish(
    context: &Context,
    domain: Arc<Heirloom<ProtectionDomain<Host>>>,
    wraps: Vec<Wrapped>,
) -> *mut Pd {
    let context = context.public();
    let public = ibv_pd { context, handle: domain.own().map_or(0, |own| own.handle()) };
    Pd::publish(public, Domain { domain, context, wrapped: Wrapped::default(), wraps })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_pd(context: Option<&Context>) -> *mut Pd {
    call::pointer(|| {
        let context = context.required("context")?;
        Ok(publish(
            context,
            Heirloom::new(context.context()?.allocate_domain()?).into(),
            Vec::new(),
        ))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dealloc_pd(pd: *mut Pd) -> c_int {
    let end = |pd: &Pd| {
        pd.wrapped.check_unused()?;
        pd.domain.own().filter(|_| pd.wraps.is_empty()).map_or(Ok(()), |own| own.destroy())
    };
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Pd::destroy(pd, "pd", end) })
}

/// A device may use the program's allocators for its queues. This one never does.
pub unsafe extern "C" fn ibv_alloc_parent_domain(
    context: Option<&Context>,
    attr: Option<&ibv_parent_domain_init_attr>,
) -> *mut Pd {
    const KNOWN: u32 = 0b111;
    call::pointer(|| {
        let (context, attr) = (context.required("context")?, attr.required("attr")?);
        context.context()?.check_usable()?;
        ensure!(attr.comp_mask & !KNOWN == 0, EINVAL, "comp_mask has unknown bits");
        // SAFETY: the program passes its own handles.
        let (pd, td) = unsafe { (Pd::of(attr.pd).required("pd")?, Td::of(attr.td)) };
        let wraps = [Some(&pd.wrapped), td.map(|td| &**td)].into_iter().flatten().cloned();
        Ok(publish(context, Arc::clone(&pd.domain), wraps.collect()))
    })
}

pub extern "C" fn ibv_alloc_td(context: Option<&Context>, mask: Option<&u32>) -> *mut Td {
    call::pointer(|| {
        ensure!(*mask.required("init_attr")? == 0, EINVAL, "comp_mask is not 0");
        let context = context.required("context")?.public();
        Ok(Td::publish(ibv_td { context }, Wrapped::default()))
    })
}

pub unsafe extern "C" fn ibv_dealloc_td(td: *mut Td) -> c_int {
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Td::destroy(td, "td", |td| td.check_unused()) })
}

pub extern "C" fn ibv_open_xrcd(
    context: Option<&Context>,
    attr: Option<&ibv_xrcd_init_attr>,
) -> *mut Xrcd {
    const FILE_AND_FLAGS: u32 = 0b11;
    call::pointer(|| {
        let (context, attr) = (context.required("context")?, attr.required("xrcd_init_attr")?);
        ensure!(attr.comp_mask & !FILE_AND_FLAGS == 0, EOPNOTSUPP, "comp_mask has unknown bits");
        ensure!(attr.comp_mask == FILE_AND_FLAGS, EINVAL, "comp_mask needs FD and OFLAGS");
        let file = (attr.fd != -1).then(|| identify(attr.fd)).transpose()?;
        let has = |flag| attr.oflags & flag != 0;
        let domain =
            context.context()?.open_xrc_domain(file, has(libc::O_CREAT), has(libc::O_EXCL))?;
        Ok(Xrcd::publish(ibv_xrcd { context: context.public() }, domain))
    })
}

fn identify(descriptor: c_int) -> Result<(u64, u64)> {
    // SAFETY: the struct is plain numbers, and the kernel checks the descriptor.
    unsafe {
        let mut facts: libc::stat64 = mem::zeroed();
        match libc::fstat64(descriptor, &mut facts) {
            0 => Ok((facts.st_dev, facts.st_ino)),
            _ => Err(Error::system("the XRC domain's file", io::Error::last_os_error())),
        }
    }
}

pub unsafe extern "C" fn ibv_close_xrcd(xrcd: *mut Xrcd) -> c_int {
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Xrcd::destroy(xrcd, "xrcd", |xrcd| XrcDomain::destroy(xrcd)) })
}
