//! The shared object that the command carries, and where on disk programs find it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, process};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;

static LIBRARY: &[u8] = include_bytes!(env!("FERROCE_LIBRARY"));
const NAME: &str = "libibverbs.so.1";
const ALIASES: [&str; 3] = ["librdmacm.so.1", "libibverbs.so", "librdmacm.so"];

/// Unpacks the library if need be, and gives the variables that make programs load it.
pub fn variables() -> io::Result<Vec<(&'static str, OsString)>> {
    let folder = unpack()?;
    Ok(vec![
        first_in("LD_LIBRARY_PATH", folder.as_os_str()),
        // A program's RPATH beats the search path, but not a library that is already loaded.
        first_in("LD_PRELOAD", folder.join(NAME).as_os_str()),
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
    let mut refusals = Vec::new();
    for place in places() {
        match unpack_into(&place.join(&id)) {
            Ok(folder) => return Ok(folder),
            Err(error) => refusals.push(format!("{}: {error}", place.display())),
        }
    }
    Err(io::Error::other(format!(
        "found no folder for the library; set XDG_CACHE_HOME to one ({})",
        refusals.join("; ")
    )))
}

/// The linker's hash of the library's contents.
fn build_id() -> Option<String> {
    let header = [4u32.to_ne_bytes(), 20u32.to_ne_bytes(), 3u32.to_ne_bytes(), *b"GNU\0"].concat();
    let note = LIBRARY.windows(header.len() + 20).find(|note| note.starts_with(&header))?;
    Some(note[header.len()..][..10].iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Where the library may go, best first.
fn places() -> impl Iterator<Item = PathBuf> {
    let path = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
    let own = [cache, path("XDG_RUNTIME_DIR")].into_iter().flatten();
    let shared = path("TMPDIR").into_iter().chain(["/tmp", "/var/tmp", "/dev/shm"].map(Into::into));
    own.map(|folder| folder.join("ferroce"))
        .chain(shared.map(|folder| folder.join(format!("ferroce-{}", geteuid().as_raw()))))
}

fn unpack_into(folder: &Path) -> io::Result<PathBuf> {
    // Checked before, so as to make nothing in another's folder, and after, against a race.
    trusted(folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder))?;
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    let folder = trusted(folder)?;
    if folder.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte)) {
        return Err(io::Error::other("the loader cannot take a space, colon, semicolon or $"));
    }
    if folder.metadata()?.mode() & 0o022 != 0 {
        return Err(io::Error::other("other users can write to it"));
    }
    if statvfs(&folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }

    for alias in ALIASES {
        match symlink(NAME, folder.join(alias)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    let library = folder.join(NAME);
    if !library.metadata().is_ok_and(|file| file.len() == LIBRARY.len() as u64) {
        write_whole(&library)?;
    }
    Ok(folder)
}

/// The folder's real path, if no other user can swap it or any folder above it.
fn trusted(folder: &Path) -> io::Result<PathBuf> {
    const STICKY: u32 = 0o1000;
    // Inside a user namespace, the system's folders seem to belong to nobody.
    let owners = [0, geteuid().as_raw(), fs::metadata("/")?.uid()];
    let folder = folder.canonicalize()?;
    for step in folder.ancestors() {
        let facts = step.metadata()?;
        let open = facts.mode() & 0o022 != 0 && facts.mode() & STICKY == 0;
        if open || !owners.contains(&facts.uid()) {
            return Err(io::Error::other(format!("another user can change {}", step.display())));
        }
    }
    Ok(folder)
}

/// Writes the library so that a command running beside this one sees all of it or none.
fn write_whole(library: &Path) -> io::Result<()> {
    // Containers that share the folder can have the same process ID.
    let unique = RandomState::new().hash_one(process::id());
    let draft = library.with_extension(format!("{unique:x}"));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o644).open(&draft)?;
    file.write_all(LIBRARY).and_then(|()| fs::rename(&draft, library)).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })
}
