//! Questions about a device and its port.

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::Arc;

use ferroce_engine::{Device, Platform};
use ferroce_types::{Gid, LinkLayer, Result, ensure, error, limits};

use super::context::Context;
use super::facts;
use super::object::write_sized;
use crate::abi::{
    ibv_device_attr, ibv_device_attr_ex, ibv_gid, ibv_gid_entry, ibv_port_attr, ibv_values_ex,
};
use crate::call::{self, Required};

/// The context's device, if it has this port.
pub fn device_with(context: Option<&Context>, port: u32) -> Result<&Arc<Device>> {
    let context = context.required("context")?.context()?;
    context.check_usable()?;
    let device = context.device();
    ensure!(port == limits::PORT.into(), EINVAL, "{} has no port {port}", device.name());
    Ok(device)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_device(
    context: Option<&Context>,
    attr: Option<&mut ibv_device_attr>,
) -> c_int {
    call::code(|| {
        *attr.required("device_attr")? = context.required("context")?.attributes.orig_attr;
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_query_device_ex(
    context: Option<&Context>,
    mask: Option<&u32>,
    attr: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    call::code(|| {
        ensure!(mask.is_none_or(|mask| *mask == 0), EINVAL, "comp_mask is not 0");
        // SAFETY: the header passes the struct's size.
        unsafe { write_sized(attr, size, &context.required("context")?.attributes) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(
    context: Option<&Context>,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: every release's struct is at least this long.
    unsafe { ibv_query_port_ex(context, port, attr, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

pub unsafe extern "C" fn ibv_query_port_ex(
    context: Option<&Context>,
    port: u8,
    attr: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    // SAFETY: the header passes the struct's size.
    call::code(|| unsafe {
        write_sized(attr, size, &facts::port(device_with(context, port.into())?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port_speed(
    context: Option<&Context>,
    port: u32,
    speed: Option<&mut u64>,
) -> c_int {
    call::code(|| {
        let gigabits = facts::rate(device_with(context, port)?).gigabits;
        *speed.required("port_speed")? = 10 * u64::from(gigabits);
        Ok(())
    })
}

pub extern "C" fn ibv_query_rt_values_ex(
    context: Option<&Context>,
    values: Option<&mut ibv_values_ex>,
) -> c_int {
    const RAW_CLOCK: u32 = 1;
    call::code(|| {
        let now = context.required("context")?.context()?.engine().platform().now().0;
        let values = values.required("values")?;
        ensure!(values.comp_mask & !RAW_CLOCK == 0, EINVAL, "comp_mask has unknown bits");
        // Adapters put their whole count of ticks here.
        (values.raw_clock.tv_sec, values.raw_clock.tv_nsec) = (0, now as _);
        Ok(())
    })
}

const INFINIBAND: u32 = 0;
const ROCE_V1: u32 = 1;
const ROCE_V2: u32 = 2;

/// The table's entry, unless it is empty.
fn gid_entry(device: &Device, index: u32) -> Result<Option<ibv_gid_entry>> {
    ensure!((index as usize) < limits::GID_TABLE, EINVAL, "there is no GID index {index}");
    let port = device.port();
    let ethernet = port.link_layer == LinkLayer::Ethernet;
    let entry = port.gids.iter().find(|entry| u32::from(entry.index) == index);
    Ok(entry.map(|entry| ibv_gid_entry {
        gid: entry.gid.into(),
        gid_index: index,
        port_num: limits::PORT.into(),
        gid_type: match (ethernet, entry.roce_v1) {
            (false, _) => INFINIBAND,
            (true, true) => ROCE_V1,
            (true, false) => ROCE_V2,
        },
        ndev_ifindex: if ethernet { device.index() } else { 0 },
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: Option<&Context>,
    port: u8,
    index: u32,
    gid: *mut [u8; 16],
) -> c_int {
    call::status(|| {
        let entry = gid_entry(device_with(context, port.into())?, index)?;
        let found: ibv_gid = entry.map_or(Gid::ZERO.into(), |entry| entry.gid);
        // SAFETY: it points to a GID, which programs often keep in a packed struct.
        unsafe { write_sized(gid, 16, &found.raw) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: Option<&Context>,
    port: u8,
    index: u32,
    kind: Option<&mut u32>,
) -> c_int {
    call::status(|| {
        let entry = gid_entry(device_with(context, port.into())?, index)?;
        // This call's own numbering: 1 is RoCEv2, and 0 anything else.
        *kind.required("type")? = entry.is_some_and(|entry| entry.gid_type == ROCE_V2).into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: Option<&Context>,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    let found = call::run(|| {
        ensure!(flags == 0, EINVAL, "flags is not 0");
        let found = gid_entry(device_with(context, port)?, index)?;
        // SAFETY: the header passes the struct's size.
        found.map(|found| unsafe { write_sized(entry, size, &found) }).transpose()
    });
    // Programs walk the whole table, so an empty entry is not worth a warning.
    found.map_or_else(|errno| errno.0, |found| found.map_or(libc::ENODATA, |()| 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: Option<&Context>,
    entries: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let count = call::run(|| {
        ensure!(flags == 0 && room > 0, EINVAL, "flags is not 0, or max_entries is");
        let (device, mut count) = (device_with(context, limits::PORT.into())?, 0);
        for used in &device.port().gids {
            let Some(entry) = gid_entry(device, used.index.into())? else { continue };
            ensure!(count < room, EINVAL, "the table has more than {room} entries");
            // SAFETY: the program has room for that many, each of `size` bytes.
            unsafe { write_sized(entries.wrapping_byte_add(count * size), size, &entry) }?;
            count += 1;
        }
        Ok(count as isize)
    });
    count.unwrap_or_else(|errno| -errno.0 as isize)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    context: Option<&Context>,
    port: u8,
    index: c_int,
    pkey: Option<&mut u16>,
) -> c_int {
    call::status(|| {
        let found = device_with(context, port.into())?.port().pkeys.get(index as usize).copied();
        let found = found.ok_or_else(|| error!(EINVAL, "there is no P_Key index {index}"))?;
        *pkey.required("pkey")? = found.to_be();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(context: Option<&Context>, port: u8, pkey: u16) -> c_int {
    call::count(|| {
        let (pkey, port) = (u16::from_be(pkey), device_with(context, port.into())?.port());
        let index = port.pkeys.iter().position(|known| *known == pkey);
        Ok(index.ok_or_else(|| error!(ENOENT, "the port has no P_Key {pkey:#x}"))? as c_int)
    })
}
