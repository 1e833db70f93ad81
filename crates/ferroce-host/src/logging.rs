//! The log that `FERROCE_LOG` turns on.
//!
//! It takes no lock and writes each line with one system call, so it works in a forked child, and
//! lines from several threads or processes do not mix.

use std::fmt::{self, Write as _};
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::SystemTime;

use rustc_hash::FxBuildHasher;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// Logs to standard error if `FERROCE_LOG` asks for it, unless the program has its own subscriber.
///
/// The value is `error`, `warn`, `info`, `debug` or `trace`. Nothing, `0` and `off` mean no log,
/// and anything else means `info`.
pub fn init_logging() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if DONE.load(Ordering::Relaxed) {
        return;
    }
    let setting = std::env::var_os("FERROCE_LOG").unwrap_or_default();
    if let Some(level) = level(&setting.to_string_lossy()) {
        // An error says that there is a subscriber already.
        let _ = tracing::subscriber::set_global_default(Log { level, repeats: Repeats::default() });
    }
    DONE.store(true, Ordering::Relaxed);
}

/// Whether `subscriber` is this log, which may be written at any moment.
pub fn is_own_log(subscriber: &tracing::Dispatch) -> bool {
    subscriber.is::<Log>()
}

fn level(setting: &str) -> Option<Level> {
    match setting.to_ascii_lowercase().as_str() {
        "" | "0" | "off" => None,
        "error" => Some(Level::ERROR),
        "warn" => Some(Level::WARN),
        "debug" => Some(Level::DEBUG),
        "trace" => Some(Level::TRACE),
        _ => Some(Level::INFO),
    }
}

struct Log {
    level: Level,
    repeats: Repeats,
}

/// How often each line has come, whatever its numbers. A slot has its line's hash, and its count.
struct Repeats([(AtomicU64, AtomicU64); 256]);

impl Default for Repeats {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Default::default()))
    }
}

impl Repeats {
    /// What to add to `message`, or `None` to leave it out.
    fn note(&self, message: &str) -> Option<String> {
        const IN_FULL: u64 = 5;
        let words = message.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        let words: Vec<_> =
            words.filter(|it| !it.starts_with(|it: char| it.is_ascii_digit())).collect();
        let hash = FxBuildHasher.hash_one(words) | 1;
        let is_its_own = |(key, _): &&(AtomicU64, _)| {
            key.compare_exchange(0, hash, Ordering::Relaxed, Ordering::Relaxed)
                .err()
                .is_none_or(|it| it == hash)
        };
        match self
            .0
            .iter()
            .find(is_its_own)
            .map_or(1, |(_, count)| count.fetch_add(1, Ordering::Relaxed) + 1)
        {
            ..IN_FULL => Some(String::new()),
            IN_FULL => Some(" (more like this are only counted)".into()),
            count => (count == 10_u64.pow(count.ilog10()))
                .then(|| format!(" ({count} like this so far)")),
        }
    }
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && *metadata.level() <= self.level
            && metadata.target().starts_with("ferroce")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level.into())
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line::default();
        event.record(&mut line);
        if self.level <= Level::WARN {
            let Some(note) = self.repeats.note(&line.message) else { return };
            line.fields += &note;
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let seconds = now.as_secs();
        let text = format!(
            "{:02}:{:02}:{:02}.{:06}Z ferroce[{}] {:<5} {}{}\n",
            seconds / 3600 % 24,
            seconds / 60 % 60,
            seconds % 60,
            now.subsec_micros(),
            std::process::id(),
            event.metadata().level().as_str(),
            line.message,
            line.fields,
        );
        // There is nowhere to report a log that cannot be written.
        let _ = rustix::io::write(std::io::stderr(), text.as_bytes());
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[derive(Default)]
struct Line {
    message: String,
    fields: String,
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn lines_that_differ_only_in_their_numbers_are_folded() {
        let repeats = super::Repeats::default();
        let shown = (1..=150).filter(|qp| repeats.note(&format!("QP {qp:#x} failed")).is_some());
        assert_eq!(shown.collect::<Vec<_>>(), [1, 2, 3, 4, 5, 10, 100]);
        assert_eq!(repeats.note("QP 0x1 is fine").unwrap(), "");
    }

    /// Runs itself in a new process for each setting, since a process has one subscriber.
    #[test]
    fn the_setting_chooses_what_reaches_standard_error() {
        const INNER: &str = "FERROCE_TEST_LOGGING";
        if std::env::var_os(INNER).is_some() {
            super::init_logging();
            tracing::warn!(port = 7, "refused");
            tracing::info!("connected");
            tracing::debug!("sent");
            return;
        }
        let log = |setting| -> Vec<String> {
            let output = Command::new(std::env::current_exe().unwrap())
                .arg("the_setting_chooses_what_reaches_standard_error")
                .envs([(INNER, "1"), ("FERROCE_LOG", setting)])
                .output();
            let text = String::from_utf8(output.unwrap().stderr).unwrap();
            text.lines().map(|line| line.split_once("] ").unwrap().1.to_owned()).collect()
        };
        assert!(log("").is_empty());
        assert_eq!(log("warn"), ["WARN  refused port=7"]);
        assert_eq!(log("1"), ["WARN  refused port=7", "INFO  connected"]);
        assert_eq!(log("DEBUG").len(), 3);
    }
}
