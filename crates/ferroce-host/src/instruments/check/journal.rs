//! How findings leave the process: two files in the folder of the command that started it.
//!
//! Records are appended to one, which is open only meanwhile. The other is mapped and holds the
//! findings' tallies, so they are right however the process ends.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::{io, ptr, slice};

use ferroce_check::record::Record;
use ferroce_check::{Finding, Level, Site, Tally};
use rustix::fs::{Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags};

use super::stacks;
use crate::descriptor::Descriptor;
use crate::fork::PerProcess;
use crate::instruments::settings;

/// The extension of the file of records.
pub const RECORDS: &str = "records";
/// The extension of the file of tallies, each 8 bytes in the host's order.
pub const TALLIES: &str = "tallies";
const MOST_TALLIES: usize = 4096;

static JOURNAL: PerProcess<Option<Journal>> = PerProcess::new();

struct Journal {
    records: PathBuf,
    tallies: &'static [AtomicU64],
    used: AtomicUsize,
}

impl Journal {
    fn create(folder: &Path) -> io::Result<Self> {
        // Containers can give two processes one ID.
        let stem = folder.join(format!("{}-{}", crate::alarm::now().0, std::process::id()));
        let file = create(&stem.with_extension(TALLIES))?;
        let zeros = vec![0; MOST_TALLIES * size_of::<u64>()];
        // A hole that a full disk cannot fill would end the program with SIGBUS.
        write_all(&file, &zeros)?;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, as long as the file, and never removed.
        let tallies = unsafe {
            let start =
                rustix::mm::mmap(ptr::null_mut(), zeros.len(), rights, MapFlags::SHARED, &file, 0)?;
            slice::from_raw_parts(start.cast(), MOST_TALLIES)
        };
        let records = stem.with_extension(RECORDS);
        let first = Record::Process(std::process::id(), command_line());
        write_all(&create(&records)?, first.encode().as_bytes())?;
        Ok(Self { records, tallies, used: 0.into() })
    }

    fn append(&self, record: &Record) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC;
        let file = Descriptor::open(|| rustix::fs::open(&self.records, flags, Mode::empty()))?;
        write_all(&file, record.encode().as_bytes())
    }
}

/// The program may become another user. The folder's name is what keeps strangers out.
fn create(path: &Path) -> io::Result<Descriptor> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = Descriptor::open(|| rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR))?;
    rustix::fs::fchmod(&file, Mode::from_raw_mode(0o666))?;
    Ok(file)
}

fn write_all(file: &Descriptor, bytes: &[u8]) -> io::Result<()> {
    let is_whole = rustix::io::write(file, bytes)? == bytes.len();
    if is_whole { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
}

/// The process's arguments, with spaces between.
pub(super) fn command_line() -> String {
    let words = std::env::args_os().map(|word| word.to_string_lossy().replace(['\t', '\n'], " "));
    words.collect::<Vec<_>>().join(" ")
}

fn journal() -> Option<&'static Journal> {
    let create = || {
        let folder = std::env::var_os(settings::CHECK_FOLDER).filter(|it| !it.is_empty())?;
        let complain = |error: &_| print(format_args!("cannot reach `ferroce check`: {error}"));
        Journal::create(folder.as_ref()).inspect_err(complain).ok()
    };
    JOURNAL.get_or_init(create).as_ref()
}

/// Tells the command that this process is checked.
pub(super) fn open() {
    journal();
}

/// Returns whether the command will see it.
pub(super) fn append(record: &Record) -> bool {
    journal().is_some_and(|journal| journal.append(record).is_ok())
}

/// Hands a finding to the command. With no command to find its lines, it is printed without.
pub(super) fn record(Finding { rule, level, detail, places }: &Finding<Site>) -> Tally {
    let recorded = journal().and_then(|journal| {
        let index = journal.used.fetch_add(1, Ordering::Relaxed);
        let places = places.iter().map(|(role, site)| (role.clone(), stacks::locate(site)));
        let (rule, level, detail, places) = (*rule, *level, detail.clone(), places.collect());
        journal.append(&Record::Finding(index, Finding { rule, level, detail, places })).ok()?;
        Some(journal.tallies.get(index))
    });
    if recorded.is_none() && *level != Level::Suspect {
        print(format_args!("{}: {detail} [{rule}]. {}", level.name(), rule.mend()));
    }
    recorded.flatten().unwrap_or_else(|| Box::leak(Box::default()))
}

/// Writes one line with one system call, as the log does.
fn print(text: std::fmt::Arguments<'_>) {
    let line = format!("ferroce[{}] strict: {text}\n", std::process::id());
    let _ = rustix::io::write(io::stderr(), line.as_bytes());
}
