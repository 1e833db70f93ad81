//! The library's files in one build's folder, and the end of other builds' folders.

use std::cmp::Reverse;
use std::env::consts::ARCH;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process;
use std::time::{Duration, SystemTime};

use rustix::process::{Resource, getrlimit, setrlimit};

use super::{LIBRARY, NAME};

const ALIASES: [&str; 3] = ["librdmacm.so.1", "libibverbs.so", "librdmacm.so"];
/// This many other builds are kept, however old: a shell or a service may still name them.
const SPARED: usize = 3;
/// So are those that were used this recently.
const RECENT: Duration = Duration::from_secs(3600);

/// Whether a package manager has put the library here.
pub fn is_installed(folder: &Path) -> bool {
    let is_whole = |path: &Path| path.metadata().is_ok_and(|it| it.len() == LIBRARY.len() as u64);
    links().all(|(link, _)| is_whole(&folder.join(link)))
}

/// Writes what is missing or damaged. If nothing is, the folder may be read-only.
pub fn provide(folder: &Path) -> io::Result<()> {
    // Marks it as used, for `sweep`.
    let _ = File::open(folder).and_then(|folder| folder.set_modified(SystemTime::now()));
    for (link, target) in links().map(|(link, target)| (folder.join(link), target)) {
        DirBuilder::new().recursive(true).mode(0o755).create(link.parent().unwrap_or(folder))?;
        match symlink(target, &link) {
            Err(error) if !link.is_symlink() => return Err(error),
            _ => {}
        }
    }
    if !fs::read(folder.join(NAME)).is_ok_and(|bytes| bytes == LIBRARY) {
        sweep(folder);
        with_room_for_the_library(|| write_whole(folder))?;
    }
    Ok(())
}

/// Each other name of the library, and what it points to.
fn links() -> impl Iterator<Item = (PathBuf, PathBuf)> {
    // What the distributions' loaders put for `${LIB}`.
    let debian = format!("{ARCH}-linux-gnu");
    let expansions = ["lib".into(), "lib64".into(), format!("lib/{debian}"), debian];
    let preloads = expansions.map(|folder| {
        let up = "../".repeat(folder.split('/').count());
        (Path::new(&folder).join(NAME), Path::new(&up).join(NAME))
    });
    ALIASES.map(|alias| (alias.into(), NAME.into())).into_iter().chain(preloads)
}

/// A write past `RLIMIT_FSIZE` would kill the command. The program gets the limit back.
fn with_room_for_the_library(write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let limit = getrlimit(Resource::Fsize);
    let is_small = |bytes: &u64| *bytes < LIBRARY.len() as u64;
    if let Some(bytes) = limit.maximum.filter(is_small) {
        let cause = format!("RLIMIT_FSIZE (ulimit -f) allows files of only {bytes} bytes");
        return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
    }
    if limit.current.filter(is_small).is_none() {
        return write();
    }
    setrlimit(Resource::Fsize, rustix::process::Rlimit { current: limit.maximum, ..limit })?;
    let outcome = write();
    setrlimit(Resource::Fsize, limit)?;
    outcome
}

/// Writes the library so that another command, or the host after a power cut, sees all or none.
fn write_whole(folder: &Path) -> io::Result<()> {
    // Containers that share the folder can have the same process ID.
    let draft = folder.join(format!("draft-{:x}", RandomState::new().hash_one(process::id())));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o644).open(&draft)?;
    let written = file.write_all(LIBRARY).and_then(|()| file.sync_all());
    written.and_then(|()| fs::rename(&draft, folder.join(NAME))).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })?;
    // Not every file system can sync a folder.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Removes the folders of builds that are no longer used.
fn sweep(own: &Path) {
    let is_build = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        name.len() == 20 && name.iter().all(u8::is_ascii_hexdigit) && path != own
    };
    let entries = own.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let builds = entries.map(|entry| entry.path()).filter(is_build);
    let mut builds: Vec<_> = builds.filter_map(|path| Some((last_use(&path)?, path))).collect();
    builds.sort_by_key(|(time, _)| Reverse(*time));
    for (time, folder) in builds.iter().skip(SPARED) {
        if time.elapsed().is_ok_and(|age| age > RECENT) && !is_loaded(folder) {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

fn last_use(folder: &Path) -> Option<SystemTime> {
    let loaded = folder.join(NAME).metadata().and_then(|file| file.accessed());
    folder.metadata().and_then(|folder| folder.modified()).ok().max(loaded.ok())
}

/// Whether a process runs from it, and so may start others that do.
fn is_loaded(folder: &Path) -> bool {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut maps = processes.filter_map(|process| fs::read(process.path().join("maps")).ok());
    maps.any(|map| String::from_utf8_lossy(&map).contains(&*folder.to_string_lossy()))
}
