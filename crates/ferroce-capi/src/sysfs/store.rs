//! Keeps trees on disk. A tree is named after its contents and never changes, so a user's processes
//! share it without locks, and a change of devices simply leads to another.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, process};

use super::tree::{Entry, Tree};

/// How long a tree that nobody looks at is kept.
const LIFETIME: Duration = Duration::from_secs(600);

/// The folder that holds `tree`, written now if need be.
pub fn provide(tree: &Tree) -> io::Result<PathBuf> {
    let store = open_store()?;
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(tree);
    let root = store.join(format!("{hash:016x}"));
    if File::open(&root).and_then(|root| root.set_modified(SystemTime::now())).is_ok() {
        return Ok(root);
    }
    sweep(&store);
    let draft = unique_name(&store);
    let written = write(tree, &draft).and_then(|()| fs::rename(&draft, &root));
    if written.is_err() {
        let _ = fs::remove_dir_all(&draft);
    }
    // Another process may have been quicker.
    if root.exists() { Ok(root) } else { written.map(|()| root) }
}

fn open_store() -> io::Result<PathBuf> {
    // SAFETY: it has no preconditions.
    let user = unsafe { libc::geteuid() };
    let open = |place: &Path| {
        let store = place.join(format!("ferroce-sysfs-{user}"));
        match DirBuilder::new().mode(0o700).create(&store) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let facts = store.symlink_metadata()?;
        if !facts.is_dir() || facts.uid() != user || facts.mode() & 0o022 != 0 {
            return Err(io::Error::other(format!("{} is not this user's own", store.display())));
        }
        Ok(store)
    };
    open("/dev/shm".as_ref()).or_else(|_| open(&env::temp_dir()))
}

fn unique_name(store: &Path) -> PathBuf {
    store.join(format!("draft-{:016x}", RandomState::new().hash_one(process::id())))
}

fn sweep(store: &Path) {
    for entry in fs::read_dir(store).into_iter().flatten().flatten() {
        let age = entry.metadata().ok().and_then(|facts| facts.modified().ok()?.elapsed().ok());
        // Moved first, so that nobody takes half a tree for a whole one.
        let doomed = unique_name(store);
        if age > Some(LIFETIME) && fs::rename(entry.path(), &doomed).is_ok() {
            let _ = fs::remove_dir_all(doomed);
        }
    }
}

fn write(tree: &Tree, root: &Path) -> io::Result<()> {
    for (name, entry) in tree {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap_or(root))?;
        match entry {
            Entry::Folder => fs::create_dir_all(path)?,
            Entry::Link(target) => symlink(target, path)?,
            Entry::Line(text) => {
                let mut file =
                    OpenOptions::new().write(true).create_new(true).mode(0o444).open(path)?;
                file.write_all(format!("{text}\n").as_bytes())?;
            }
        }
    }
    Ok(())
}
