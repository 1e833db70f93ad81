//! Where the library may lie. Whoever can replace it there runs code in the user's programs.

use std::fs::{self, DirBuilder, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, StatxAttributes, StatxFlags, statvfs, statx};
use rustix::process::geteuid;

const OTHERS_WRITE: u32 = 0o022;
const STICKY: u32 = 0o1000;

/// A folder that has a subfolder for each build.
pub enum Place {
    /// No other user can change it, or any folder above it.
    Private(PathBuf),
    /// The same, but for the top of a mounted volume. Kubernetes leaves that open to the whole pod.
    InVolume(PathBuf),
}

/// Where a package has put the library.
pub fn beside_the_command() -> Option<Place> {
    Some(Place::Private(env::current_exe().ok()?.parent()?.parent()?.join("lib/ferroce")))
}

/// Where the library may be unpacked, best first.
pub fn caches() -> impl Iterator<Item = Place> {
    let path = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
    let own = [cache, path("XDG_RUNTIME_DIR")].into_iter().flatten();
    let shared = path("TMPDIR").into_iter().chain(["/tmp", "/var/tmp", "/dev/shm"].map(Into::into));
    let paths: Vec<_> = own
        .map(|folder| folder.join("ferroce"))
        .chain(shared.map(|folder| folder.join(format!("ferroce-{}", geteuid().as_raw()))))
        .collect();
    paths.clone().into_iter().map(Place::Private).chain(paths.into_iter().map(Place::InVolume))
}

impl Place {
    /// As [`Self::find`], and makes the folder first.
    pub fn make(&self, id: &str) -> io::Result<PathBuf> {
        let folder = self.path().join(id);
        // Checked before, so as to make nothing in another's folder, and after, against a race.
        self.trusted(folder.ancestors().find(|folder| folder.exists()).unwrap_or(&folder))?;
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        self.find(id)
    }

    /// The real path of a build's folder, if it is safe and the loader can use it.
    pub fn find(&self, id: &str) -> io::Result<PathBuf> {
        let folder = self.trusted(&self.path().join(id))?;
        if folder.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte)) {
            return Err(io::Error::other("the loader cannot take a space, colon, semicolon or $"));
        }
        if folder.metadata()?.mode() & OTHERS_WRITE != 0 {
            return Err(io::Error::other("other users can write to it"));
        }
        if statvfs(&folder).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
            return Err(io::Error::other("it is mounted noexec"));
        }
        Ok(folder)
    }

    fn path(&self) -> &Path {
        let (Self::Private(path) | Self::InVolume(path)) = self;
        path
    }

    /// The folder's real path, if no other user can swap it or any folder above it.
    fn trusted(&self, folder: &Path) -> io::Result<PathBuf> {
        // Inside a user namespace, the system's folders seem to belong to nobody.
        let owners = [0, geteuid().as_raw(), fs::metadata("/")?.uid()];
        let folder = folder.canonicalize()?;
        for step in folder.ancestors() {
            let facts = step.metadata()?;
            let is_open = facts.mode() & OTHERS_WRITE != 0
                && facts.mode() & STICKY == 0
                && !(matches!(self, Self::InVolume(_)) && is_top_of_volume(step, &facts));
            if is_open || !owners.contains(&facts.uid()) {
                let step = step.display();
                return Err(io::Error::other(format!("another user can change {step}")));
            }
        }
        Ok(folder)
    }
}

fn is_top_of_volume(folder: &Path, facts: &Metadata) -> bool {
    let above = folder.parent().and_then(|parent| parent.metadata().ok());
    above.is_some_and(|above| above.dev() != facts.dev())
        || statx(CWD, folder, AtFlags::empty(), StatxFlags::empty())
            .is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
