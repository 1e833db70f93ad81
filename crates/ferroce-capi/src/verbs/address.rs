//! Address handles.

use std::ffi::c_int;
use std::sync::Arc;

use ferroce_engine::{AddressHandle, Device};
use ferroce_host::Host;
use ferroce_types::{AddressVector, GlobalRoute, Result, error};
use ferroce_wire::grh;

use super::context::Context;
use super::domain::Pd;
use super::object::Object;
use super::queries::device_with;
use crate::abi::{WITH_ROUTE_HEADER, ibv_ah, ibv_ah_attr, ibv_wc};
use crate::call::{self, Required};

/// An `ibv_ah`.
pub type Ah = Object<ibv_ah, Arc<AddressHandle<Host>>>;

fn create(pd: &Pd, vector: &AddressVector) -> Result<*mut Ah> {
    let public = ibv_ah { context: pd.context, pd: pd.public(), handle: 0 };
    Ok(Ah::publish(public, pd.domain()?.create_address_handle(vector)?))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Option<&Pd>, attr: Option<&ibv_ah_attr>) -> *mut Ah {
    call::pointer(|| create(pd.required("pd")?, &(*attr.required("attr")?).into()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut Ah) -> c_int {
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Ah::destroy(ah, "ah", |ah| AddressHandle::destroy(ah)) })
}

/// The way back to the sender of a datagram.
fn reply(
    device: &Device,
    port: u8,
    wc: &ibv_wc,
    header: Option<&[u8; 40]>,
) -> Result<AddressVector> {
    let route = || {
        let header = grh::parse_route_header(header.required("grh")?)
            .ok_or_else(|| error!(EINVAL, "grh holds neither an IPv4 nor an IPv6 header"))?;
        let own = header.destination;
        let index = device.port().gid_index(own.into());
        Result::<_>::Ok(GlobalRoute {
            destination: header.source.into(),
            source_index: index
                .ok_or_else(|| error!(ENOENT, "{own} is not a GID of {}", device.name()))?,
            flow_label: header.flow_label,
            hop_limit: u8::MAX,
            traffic_class: header.traffic_class,
        })
    };
    Ok(AddressVector {
        global: (wc.wc_flags & WITH_ROUTE_HEADER != 0).then(route).transpose()?,
        destination_lid: wc.slid,
        service_level: wc.sl,
        source_path_bits: wc.dlid_path_bits,
        static_rate: 0,
        port,
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    context: Option<&Context>,
    port: u8,
    wc: Option<&ibv_wc>,
    header: Option<&[u8; 40]>,
    attr: Option<&mut ibv_ah_attr>,
) -> c_int {
    call::status(|| {
        let vector = reply(device_with(context, port.into())?, port, wc.required("wc")?, header)?;
        *attr.required("ah_attr")? = vector.into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: Option<&Pd>,
    wc: Option<&ibv_wc>,
    header: Option<&[u8; 40]>,
    port: u8,
) -> *mut Ah {
    call::pointer(|| {
        let pd = pd.required("pd")?;
        let context = pd.domain()?.context();
        context.check_usable()?;
        create(pd, &reply(context.device(), port, wc.required("wc")?, header)?)
    })
}
