//! Buffers that the peer writes directly.

use std::ffi::{c_int, c_void};

use ferroce::Access;
use ferroce_socket::raw;
use ferroce_types::ensure;
use libc::off_t;

use super::table;
use crate::call;

#[unsafe(no_mangle)]
unsafe extern "C" fn riomap(
    handle: c_int,
    start: *mut c_void,
    length: usize,
    protection: c_int,
    _flags: c_int,
    offset: off_t,
) -> off_t {
    call::count(|| {
        let socket = table::socket(handle)?;
        let connection = socket.connection()?;
        ensure!(protection & !libc::PROT_WRITE == 0, EINVAL, "only PROT_WRITE can be granted");
        ensure!(u32::try_from(length).is_ok(), EINVAL, "a mapping is smaller than 4 GiB");
        ensure!(offset >= -1, EINVAL, "offset {offset} is negative");
        let is_shared = protection == libc::PROT_WRITE;
        let access =
            Access::LOCAL_WRITE | if is_shared { Access::REMOTE_WRITE } else { Access::empty() };
        // SAFETY: the program keeps the memory until it unmaps it or closes the socket.
        let region = unsafe { connection.domain()?.register_raw(start.cast(), length, access) };
        let offset = if offset == -1 { start.addr() as off_t } else { offset };
        connection.map(region.map_err(raw::Error::from)?, is_shared.then_some(offset as u64))?;
        Ok(offset)
    })
}

#[unsafe(no_mangle)]
extern "C" fn riounmap(handle: c_int, start: *mut c_void, length: usize) -> c_int {
    call::status(|| {
        Ok(table::socket(handle)?.connection()?.unmap(start.addr() as u64, length as u64)?)
    })
}
