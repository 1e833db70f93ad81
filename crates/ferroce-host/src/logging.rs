//! The log that `FERROCE_LOG` turns on.
//!
//! It takes no lock and writes each line with one system call, so it works in a forked child, and
//! lines from several threads or processes do not mix.

use std::fmt::{self, Write as _};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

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
        let _ = tracing::subscriber::set_global_default(Log { level });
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
