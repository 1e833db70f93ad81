//! Reads the journals that checked processes write, while they write them.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ferroce_check::record::Record;
use ferroce_host::instruments::check::journal::{RECORDS, TALLIES};

/// A temporary folder that any process can write in, but only if it is told its name.
pub struct Folder {
    outer: PathBuf,
    pub path: PathBuf,
}

impl Folder {
    pub fn new() -> io::Result<Self> {
        let secret = || format!("{:016x}", RandomState::new().hash_one(0));
        let mut refusals = Vec::new();
        for place in [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()] {
            let outer = std::path::absolute(&place)?.join(format!("ferroce-check-{}", secret()));
            if let Err(error) = DirBuilder::new().mode(0o700).create(&outer) {
                refusals.push(format!("{}: {error}", place.display()));
                continue;
            }
            let folder = Self { path: outer.join(secret()), outer };
            fs::create_dir(&folder.path)?;
            // The program may start its children as other users.
            fs::set_permissions(&folder.path, Permissions::from_mode(0o1733))?;
            fs::set_permissions(&folder.outer, Permissions::from_mode(0o711))?;
            return Ok(folder);
        }
        let refusals = refusals.join("; ");
        Err(io::Error::other(format!("found no folder for findings; set TMPDIR ({refusals})")))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.outer);
    }
}

/// What one process has said so far.
#[derive(Default)]
pub struct Journal {
    pub id: u32,
    pub command: String,
    pub records: Vec<Record>,
    /// Whether any line could not be read.
    pub is_damaged: bool,
    file: PathBuf,
    bytes_read: u64,
}

impl Journal {
    /// Reads the lines that have been added.
    fn follow(&mut self) -> io::Result<()> {
        let (mut file, mut bytes) = (File::open(&self.file)?, Vec::new());
        file.seek(SeekFrom::Start(self.bytes_read))?;
        file.read_to_end(&mut bytes)?;
        for line in bytes.split_inclusive(|byte| *byte == b'\n').filter(|it| it.ends_with(b"\n")) {
            self.bytes_read += line.len() as u64;
            match Record::decode(&String::from_utf8_lossy(line)) {
                Some(Record::Process(id, command)) => (self.id, self.command) = (id, command),
                Some(record) => self.records.push(record),
                None => self.is_damaged = true,
            }
        }
        Ok(())
    }

    /// How often each finding stands now.
    pub fn tallies(&self) -> Vec<u64> {
        let bytes = fs::read(self.file.with_extension(TALLIES)).unwrap_or_default();
        bytes.as_chunks().0.iter().map(|tally| u64::from_ne_bytes(*tally)).collect()
    }
}

/// The journals of one run, in the order in which their processes began.
#[derive(Default)]
pub struct Journals(BTreeMap<PathBuf, Journal>);

impl Journals {
    /// Catches up with `folder`, and shows `each` new record.
    pub fn follow(&mut self, folder: &Path, mut each: impl FnMut(&Journal, &Record)) {
        let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for file in files.filter(|file| file.extension().is_some_and(|it| it == RECORDS)) {
            self.0.entry(file.clone()).or_insert_with(|| Journal { file, ..Journal::default() });
        }
        for journal in self.0.values_mut() {
            let known = journal.records.len();
            journal.is_damaged |= journal.follow().is_err();
            journal.records[known..].iter().for_each(|record| each(journal, record));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Journal> {
        self.0.values()
    }
}
