//! `ferroce explain`: tells what happened to each connection in a capture.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ferroce_explain::FileError;

use crate::backend::{Outcome, conclude};

const REDRAW: Duration = Duration::from_millis(200);
const ERASE_LINE: &str = "\r\x1b[K";

#[derive(clap::Args)]
pub struct Explain {
    /// A pcap or pcapng file, which may be compressed with gzip or zstd, or - for standard input
    file: PathBuf,
}

impl Explain {
    pub fn execute(self, udp_port: u16) -> ExitCode {
        conclude("explain", self.explain(udp_port))
    }

    fn explain(self, udp_port: u16) -> Outcome {
        let name = self.file.display();
        let progress = Progress::open(&self.file).map_err(|error| format!("{name}: {error}"))?;
        let mut out = BufWriter::new(io::stdout().lock());
        let summary = ferroce_explain::explain(progress, udp_port, &mut out)?;
        out.flush()?;
        let warn = |text: String| eprintln!("ferroce explain: warning: {name}: {text}");
        summary.warnings().into_iter().for_each(warn);
        match summary.error {
            Some(error @ FileError::Truncated(1..)) => warn(error.to_string()),
            Some(error) => return Err(format!("{name}: {error}").into()),
            None => {}
        }
        Ok(())
    }
}

/// A file that shows on a terminal how much of it has been read, once that takes a while.
struct Progress {
    source: Box<dyn Read>,
    size: u64,
    done: u64,
    next_drawing: Option<Instant>,
}

impl Progress {
    fn open(path: &Path) -> io::Result<Self> {
        let (size, source): (_, Box<dyn Read>) = if path == Path::new("-") {
            (0, Box::new(io::stdin().lock()))
        } else {
            let file = File::open(path)?;
            (file.metadata()?.len(), Box::new(file))
        };
        let next_drawing = io::stderr().is_terminal().then(|| Instant::now() + REDRAW);
        Ok(Self { source, size, done: 0, next_drawing })
    }

    fn draw(&self) {
        const WIDTH: usize = 40;
        let filled = (self.done.min(self.size) * WIDTH as u64).checked_div(self.size);
        let bar = filled.map(|filled| format!("[{:WIDTH$}] ", "#".repeat(filled as usize)));
        eprint!("{ERASE_LINE}{}{} MiB\r", bar.unwrap_or_default(), self.done >> 20);
    }

    fn erase(&mut self) {
        if self.next_drawing.take().is_some() {
            eprint!("{ERASE_LINE}");
        }
    }
}

impl Read for Progress {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(into)?;
        self.done += count as u64;
        if count == 0 {
            self.erase();
        } else if self.next_drawing.is_some_and(|next| next <= Instant::now()) {
            self.next_drawing = Some(Instant::now() + REDRAW);
            self.draw();
        }
        Ok(count)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.erase();
    }
}
