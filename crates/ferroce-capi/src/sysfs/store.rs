//! Keeps trees on disk. A tree is named after its contents and only its counters change, so a
//! user's processes share it without locks, and a change of devices simply leads to another.

use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process;
use std::time::{Duration, SystemTime};

use ferroce_host::scratch;
use ferroce_types::{Error, Result};

use super::tree::{Entry, Tree};

/// How the name starts of what is being written or removed.
const DRAFT: &str = "draft-";
/// How long a tree that nobody looks at is kept.
const LIFETIME: Duration = Duration::from_secs(600);
/// The same for a port's counters.
const LIFETIME_OF_COUNTERS: Duration = Duration::from_secs(7 * 24 * 3600);

/// The folder that holds `tree`, written now if need be.
pub fn provide(tree: &Tree) -> Result<PathBuf> {
    let failed = |error| Error::system("writing sysfs", error);
    let store = scratch::make_folder().map_err(failed)?;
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
    if root.exists() { Ok(root) } else { written.map(|()| root).map_err(failed) }
}

/// The path that programs know a file of a tree by.
pub fn shown_as(stored: &Path) -> Option<PathBuf> {
    let mut steps = stored.iter();
    steps.find(|step| step.as_bytes().starts_with(scratch::NAME.as_bytes()))?;
    steps.next().filter(|tree| !tree.as_bytes().starts_with(DRAFT.as_bytes()))?;
    Some(Path::new("/").join(steps.as_path()))
}

/// Gives a counter's file a new value, at once for its readers.
pub fn replace(file: &Path, value: u64) -> Result<()> {
    let replaced = scratch::make_folder().map(|store| unique_name(&store)).and_then(|draft| {
        write_line(&draft, &value.to_string()).and_then(|()| fs::rename(&draft, file))
    });
    replaced.map_err(|error| Error::system("writing a counter", error))
}

fn unique_name(store: &Path) -> PathBuf {
    store.join(format!("{DRAFT}{:016x}", RandomState::new().hash_one(process::id())))
}

fn sweep(store: &Path) {
    for entry in fs::read_dir(store).into_iter().flatten().flatten() {
        let age = entry.metadata().ok().and_then(|facts| facts.modified().ok()?.elapsed().ok());
        // Moved first, so that nobody takes half a tree for a whole one.
        let doomed = unique_name(store);
        let lifetime = if entry.path().is_dir() { LIFETIME } else { LIFETIME_OF_COUNTERS };
        if age > Some(lifetime) && fs::rename(entry.path(), &doomed).is_ok() {
            let _ = fs::remove_file(&doomed).or_else(|_| fs::remove_dir_all(&doomed));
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
            Entry::Line(text) => write_line(&path, text)?,
        }
    }
    Ok(())
}

fn write_line(path: &Path, text: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o444).open(path)?;
    file.write_all(format!("{text}\n").as_bytes())
}
