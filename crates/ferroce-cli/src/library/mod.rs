//! The shared object that the command carries, and the variables by which programs find it.

mod copies;
mod places;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use self::places::Place;

static LIBRARY: &[u8] = include_bytes!(env!("FERROCE_LIBRARY"));
const NAME: &str = "libibverbs.so.1";

/// Unpacks the library if need be, and gives the variables that make programs load it.
pub fn variables() -> io::Result<Vec<(&'static str, OsString)>> {
    let folder = unpack()?;
    Ok(vec![
        first_in("LD_LIBRARY_PATH", folder.as_os_str()),
        // A program's RPATH beats the search path, but not a library that is already loaded.
        // Only glibc's loader expands `${LIB}`. musl's, which could not load it, finds no such file.
        first_in("LD_PRELOAD", folder.join("${LIB}").join(NAME).as_os_str()),
        // AddressSanitizer otherwise refuses to start beside any preloaded library.
        first_in("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref()),
    ])
}

/// The colon-separated variable `name`, with `item` moved or added to its front.
fn first_in(name: &'static str, item: &OsStr) -> (&'static str, OsString) {
    let old = env::var_os(name).unwrap_or_default();
    let mut items = vec![item.as_bytes()];
    if !old.is_empty() {
        items.extend(
            old.as_bytes().split(|&byte| byte == b':').filter(|&old| old != item.as_bytes()),
        );
    }
    (name, OsString::from_vec(items.join(&b':')))
}

/// Unpacks the library if need be, and gives its folder.
pub fn unpack() -> io::Result<PathBuf> {
    let id = build_id().ok_or_else(|| io::Error::other("this build carries no library"))?;
    let installed = places::beside_the_command().map(|place| place.find(&id));
    if let Some(Ok(folder)) = installed
        && copies::is_installed(&folder)
    {
        return Ok(folder);
    }
    let mut refusals = Vec::new();
    for place in places::caches() {
        match place.make(&id).and_then(|folder| copies::provide(&folder).map(|()| folder)) {
            Ok(folder) => return Ok(folder),
            Err(error) if let Place::Private(path) = place => {
                refusals.push(format!("{}: {error}", path.display()));
            }
            Err(_) => {}
        }
    }
    Err(io::Error::other(format!(
        "found no folder for the library; set XDG_CACHE_HOME to one, or install the tarball or \
         the Debian package, which need none ({})",
        refusals.join("; ")
    )))
}

/// Makes sure that the library is in the `folder` that [`unpack`] gave on another host.
pub fn unpack_at(folder: &Path) -> io::Result<()> {
    let id = build_id().filter(|id| folder.ends_with(id));
    let (Some(id), Some(parent)) = (id, folder.parent()) else {
        return Err(io::Error::other("the launcher's host has another build of ferroce"));
    };
    let place = Place::InVolume(parent.into());
    if place.find(&id).is_ok_and(|folder| copies::is_installed(&folder)) {
        return Ok(());
    }
    let provided = place.make(&id).and_then(|folder| copies::provide(&folder));
    provided.map_err(|error| io::Error::other(format!("{}: {error}", folder.display())))
}

/// The variables for `run` and `env`, with `own` settings among them.
pub fn environment(own: Vec<(&'static str, OsString)>) -> io::Result<Vec<(String, OsString)>> {
    let launchers = crate::mpi::variables(&unpack()?, &own);
    let ours = variables()?.into_iter().chain(own).map(|(name, value)| (name.to_owned(), value));
    Ok(ours.chain(launchers).collect())
}

/// The linker's hash of the library's contents.
fn build_id() -> Option<String> {
    let header = [4u32.to_ne_bytes(), 20u32.to_ne_bytes(), 3u32.to_ne_bytes(), *b"GNU\0"].concat();
    let note = LIBRARY.windows(header.len() + 20).find(|note| note.starts_with(&header))?;
    Some(note[header.len()..][..10].iter().map(|byte| format!("{byte:02x}")).collect())
}
