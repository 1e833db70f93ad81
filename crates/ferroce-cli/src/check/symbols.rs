//! From return addresses to the program's functions, files and lines.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use addr2line::Loader;
use ferroce_check::record::Frame;
use object::Object;

/// How many of the program's frames are kept.
const DEEPEST: usize = 12;

/// A place in the program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub function: Option<String>,
    /// The file and the line, if there is debugging information.
    pub source: Option<(String, u32)>,
    pub frame: Frame,
}

impl Line {
    /// Whether it is inside ferroce, or inside Rust's standard library.
    fn is_plumbing(&self) -> bool {
        let is_our_crate = |folder: &str| {
            let name = folder.trim_end_matches(|it: char| it.is_ascii_digit() || ".-".contains(it));
            ["", "-engine", "-host", "-check", "-cm", "-transport", "-socket"]
                .map(Some)
                .contains(&name.strip_prefix("ferroce"))
        };
        if self.frame.module.ends_with("/libibverbs.so.1") {
            return true;
        }
        if let Some((file, _)) = &self.source {
            let folders: Vec<_> = file.split('/').collect();
            // `verbs.h` wraps the calls of the data path in inline functions.
            return file.starts_with("/rustc/")
                || matches!(
                    folders[..],
                    [.., "infiniband", "verbs.h"] | [.., "rdma", "rdma_verbs.h"]
                )
                || folders.windows(2).any(|pair| is_our_crate(pair[0]) && pair[1] == "src");
        }
        let function = self.function.as_deref().unwrap_or_default().trim_start_matches('<');
        let root = function.split_once("::").map(|(root, _)| root.replace('_', "-"));
        root.is_some_and(|root| is_our_crate(&root) || ["std", "core", "alloc"].contains(&&*root))
    }
}

impl fmt::Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(function) = &self.function {
            write!(formatter, "{function} at ")?;
        }
        match &self.source {
            Some((file, line)) => write!(formatter, "{}:{line}", shorten(file)),
            None => write!(formatter, "{}+{:#x}", shorten(&self.frame.module), self.frame.address),
        }
    }
}

/// A path from the working directory, if it is below it.
pub fn shorten(file: &str) -> &str {
    let here = std::env::current_dir().ok().filter(|here| here.parent().is_some());
    let short = here.and_then(|here| Path::new(file).strip_prefix(here).ok()?.to_str());
    short.unwrap_or(file)
}

#[derive(Default)]
pub struct Symbols(HashMap<String, Option<Loader>>);

impl Symbols {
    /// The program's part of a stack, innermost first, with inlined calls spelled out.
    pub fn lines(&mut self, stack: &[Frame]) -> Vec<Line> {
        let mut lines = Vec::new();
        // Reading the C library's own debugging information would take long, and tell nothing.
        for frame in stack.iter().filter(|frame| !frame.module.ends_with("/libibverbs.so.1")) {
            if frame.module.ends_with("/libc.so.6") || lines.len() >= DEEPEST {
                continue;
            }
            lines.extend(self.look_up(frame).into_iter().filter(|line| !line.is_plumbing()));
            if lines.last().is_some_and(|line| line.function.as_deref() == Some("main")) {
                break;
            }
        }
        lines.retain(|line| line.function.as_deref() != Some("_start"));
        lines
    }

    fn look_up(&mut self, frame: &Frame) -> Vec<Line> {
        let loader = self.0.entry(frame.module.clone()).or_insert_with(|| load(&frame.module));
        // A return address is that of the instruction after the call.
        let (call, mut lines) = (frame.address.saturating_sub(1), Vec::new());
        if let Some(mut found) = loader.as_ref().and_then(|loader| loader.find_frames(call).ok()) {
            while let Ok(Some(addr2line::Frame { function, location, .. })) = found.next() {
                lines.push(Line {
                    function: function.and_then(|name| Some(name.demangle().ok()?.into_owned())),
                    source: location.and_then(|it| Some((it.file?.to_owned(), it.line?))),
                    frame: frame.clone(),
                });
            }
        }
        if lines.is_empty() {
            let symbol = loader.as_ref().and_then(|loader| loader.find_symbol(call));
            let function = symbol.map(|name| addr2line::demangle_auto(name.into(), None).into());
            lines.push(Line { function, source: None, frame: frame.clone() });
        }
        lines
    }
}

/// Reads a module's debugging information, which distributions keep in a file of its own.
fn load(module: &str) -> Option<Loader> {
    let separate = || {
        let cache = object::ReadCache::new(std::fs::File::open(module).ok()?);
        let file = object::File::parse(&cache).ok()?;
        let by_id =
            file.build_id().ok().flatten().and_then(<[u8]>::split_first).map(|(first, rest)| {
                let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
                format!("/usr/lib/debug/.build-id/{first:02x}/{rest}.debug").into()
            });
        let link = file.gnu_debuglink().ok().flatten();
        let beside = link.and_then(|(name, _)| {
            Some(Path::new(module).with_file_name(str::from_utf8(name).ok()?))
        });
        by_id.into_iter().chain(beside).find_map(|path: std::path::PathBuf| Loader::new(path).ok())
    };
    separate().or_else(|| Loader::new(module).ok())
}
