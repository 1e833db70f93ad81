//! What programs find under `/sys/class/infiniband` and `/dev/infiniband`.
//!
//! Nothing can be mounted there without privilege. So [`interpose`] stands in for the C library's
//! path functions, and sends [those paths](path) into a folder that [`tree`] describes and [`store`] writes.

mod interpose;
mod path;
mod store;
mod tree;

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, ptr};

use ferroce_host::fork::PerProcess;
use ferroce_host::instruments::counters;
use ferroce_types::{Error, Result, ensure};

use crate::call::{self, Required};

/// Where `given` really is, if it is one of ours. A relative one starts at `folder`. Others, such as
/// a compiler's `infiniband/verbs.h`, must not count as the program's first RDMA call.
#[cold]
fn locate(folder: c_int, given: &CStr) -> Option<CString> {
    let spelled = absolute(folder, given)?;
    let path = path::plain(&spelled);
    let root = if path::is_of_devices(&path) {
        call::run(root_of_devices).ok()?
    } else if path.starts_with(path::PCI_BUS) && rustix::fs::stat(path::PCI_BUS).is_err() {
        call::run(|| store::provide(&tree::empty_pci_bus())).ok()?
    } else if spelled.ancestors().any(|part| path::is_of_devices(&path::plain(part))) {
        // It leaves our folders again, which the kernel would not find on the way.
        PathBuf::new()
    } else {
        return None;
    };
    let end: &[u8] = if given.to_bytes().ends_with(b"/") { b"/" } else { b"" };
    CString::new([&root.into_os_string().into_vec(), path.as_os_str().as_bytes(), end].concat())
        .ok()
}

fn absolute(folder: c_int, given: &CStr) -> Option<PathBuf> {
    let given = Path::new(OsStr::from_bytes(given.to_bytes()));
    let start = match folder {
        _ if given.is_absolute() => PathBuf::new(),
        libc::AT_FDCWD => env::current_dir().ok()?,
        _ => fs::read_link(format!("/proc/thread-self/fd/{folder}")).ok()?,
    };
    Some(start.join(given))
}

/// The root of the tree of the devices as they are now.
fn root_of_devices() -> Result<PathBuf> {
    /// The engine and its count of changes, when the tree was last marked as used, and its root.
    type Known = ((usize, u64), Instant, PathBuf);
    static KNOWN: PerProcess<Mutex<Option<Known>>> = PerProcess::new();
    const FRESH: Duration = Duration::from_secs(10);

    let engine = ferroce_host::engine()?;
    let key = (ptr::from_ref(&*engine).addr(), engine.device_changes());
    let mut known = KNOWN.get_or_init(Mutex::default).lock().unwrap_or_else(|it| it.into_inner());
    if let Some((_, _, root)) = known.as_ref().filter(|it| it.0 == key && it.1.elapsed() < FRESH) {
        return Ok(root.clone());
    }
    let root = store::provide(&tree::devices(&engine.devices()))?;
    Ok(known.insert((key, Instant::now(), root)).2.clone())
}

/// Brings a file up to date that is about to be opened, if it is a counter of ours.
#[cold]
fn count(folder: c_int, given: &CStr, counter: &tree::Counter) {
    let Some(file) = absolute(folder, given) else { return };
    let shown = store::shown_as(&path::plain(&file)).unwrap_or_default();
    let Ok(within) = shown.strip_prefix("/sys/class/infiniband") else { return };
    call::void(|| {
        let devices = ferroce_host::engine()?.devices();
        let Some(device) = devices.iter().find(|it| within.starts_with(it.name())) else {
            return Ok(());
        };
        store::replace(&file, counters::read(device)?[counter.index] / counter.unit)
    });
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
