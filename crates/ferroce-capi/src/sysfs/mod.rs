//! What programs find under `/sys/class/infiniband` and `/dev/infiniband`.
//!
//! Nothing can be mounted there without privilege. So [`interpose`] stands in for the C library's
//! path functions, and sends those paths into a folder that [`tree`] describes and [`store`] writes.

mod interpose;
mod store;
mod tree;

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::{fs, ptr};

use ferroce_types::{Error, Result, ensure};

use crate::call::{self, Required};

const DEVICES: [&str; 3] =
    ["/sys/class/infiniband", "/sys/class/infiniband_verbs", "/dev/infiniband"];
/// libpci ends a program on a machine that has no PCI bus, so such a machine gets an empty one.
const PCI_BUS: &str = "/sys/bus/pci";

/// Whether `path` may be one of ours. Every path that the program uses passes through here.
#[inline]
fn is_candidate(path: &[u8]) -> bool {
    path.starts_with(b"/sys/class/infiniband")
        || path.starts_with(b"/dev/infiniband")
        || path.starts_with(PCI_BUS.as_bytes())
}

/// Where `path` really is, if it is one of ours.
fn locate(path: &CStr) -> Result<Option<CString>> {
    let lies_in = |folder: &str| Path::new(OsStr::from_bytes(path.to_bytes())).starts_with(folder);
    let tree = if DEVICES.into_iter().any(lies_in) {
        tree::devices(&ferroce_host::engine()?.devices())
    } else if lies_in(PCI_BUS) && !has_pci_bus() {
        tree::empty_pci_bus()
    } else {
        return Ok(None);
    };
    let root = store::provide(&tree).map_err(|error| Error::system("writing sysfs", error))?;
    Ok(CString::new([&root.into_os_string().into_vec(), path.to_bytes()].concat()).ok())
}

fn has_pci_bus() -> bool {
    // Spelled so that it is no candidate.
    Path::new("/sys/bus/./pci").exists()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: Option<&c_char>,
    file: Option<&c_char>,
    buffer: *mut c_char,
    size: usize,
) -> c_int {
    call::count(|| {
        let [folder, file] = [folder.required("dir")?, file.required("file")?]
            // SAFETY: the caller passes C strings.
            .map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
        let path = format!("{folder}/{file}");
        let text = fs::read(&path).map_err(|error| Error::system(&path, error))?;
        let text = text.strip_suffix(b"\n").unwrap_or(&text);
        ensure!(!buffer.is_null(), EINVAL, "buf is null");
        ensure!(text.len() < size, EOVERFLOW, "{path} does not fit in {size} bytes");
        // SAFETY: the caller's buffer has `size` bytes, which is room for the text and a NUL.
        unsafe {
            ptr::copy_nonoverlapping(text.as_ptr().cast(), buffer, text.len());
            buffer.add(text.len()).write(0);
        }
        Ok(text.len() as c_int)
    })
}
