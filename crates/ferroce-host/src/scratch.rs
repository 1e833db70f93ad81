//! The folder in which a user's processes share the files of sysfs and the ports' counters.

use std::fs::DirBuilder;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};

/// How the folder's name starts. The user's ID follows.
pub const NAME: &str = "ferroce-sysfs-";

/// The folder, made now if need be.
pub fn make_folder() -> io::Result<PathBuf> {
    // A write beyond that limit would end the program. No file here has more than a line.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < 512) {
        return Err(ErrorKind::FileTooLarge.into());
    }
    let make = |folder: PathBuf| match DirBuilder::new().mode(0o700).create(&folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ if is_own(&folder) => Ok(folder),
        _ => Err(io::Error::other(format!("{} is not this user's own", folder.display()))),
    };
    let [first, second] = places();
    make(first).or_else(|_| make(second))
}

/// The folder, if it has been made.
pub fn find_folder() -> Option<PathBuf> {
    places().into_iter().find(|folder| is_own(folder))
}

fn places() -> [PathBuf; 2] {
    let name = format!("{NAME}{}", rustix::process::geteuid().as_raw());
    ["/dev/shm".into(), std::env::temp_dir()].map(|place: PathBuf| place.join(&name))
}

fn is_own(folder: &Path) -> bool {
    let user = rustix::process::geteuid().as_raw();
    folder
        .symlink_metadata()
        .is_ok_and(|it| it.is_dir() && it.uid() == user && it.mode() & 0o022 == 0)
}
