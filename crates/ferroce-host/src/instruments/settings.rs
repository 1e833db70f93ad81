//! The variables that turn instruments on, and the forms of their values.

use std::path::PathBuf;
use std::time::Duration;

use ferroce_engine::Faults;
use ferroce_types::{Result, error};

use super::check::Checks;
use super::failures::Failure;

/// The file that packets are appended to.
pub const CAPTURE: &str = "FERROCE_CAPTURE";
/// A [`switch`] for the checks.
pub const STRICT: &str = "FERROCE_STRICT";
/// The [`adapter`](super::check::adapter) that a checked program is held to.
pub const ADAPTER: &str = "FERROCE_ADAPTER";
/// A [`switch`] that keeps a checked program's device from being hostile.
pub const GENTLE: &str = "FERROCE_GENTLE";
/// The [`size`](super::check::size) that stands in for a checked program's `ulimit -l`.
pub const LOCKED_MEMORY: &str = "FERROCE_LOCKED_MEMORY";
/// Set by the command: where findings go.
pub const CHECK_FOLDER: &str = "FERROCE_CHECK_FOLDER";
/// Set by the command: a [sweep](super::check::sweep)'s order.
pub const SWEEP: &str = "FERROCE_CHECK_SWEEP";
/// A [`switch`] that allows injection, as any other fault's variable does.
pub const ALLOW_FAULTS: &str = "FERROCE_ALLOW_FAULTS";
/// The [`share`] of packets that is lost.
pub const DROP: &str = "FERROCE_DROP";
/// The [`share`] of packets that is overtaken.
pub const REORDER: &str = "FERROCE_REORDER";
/// The [`share`] of packets that is sent twice.
pub const DUPLICATE: &str = "FERROCE_DUPLICATE";
/// The [`delay`] of every packet.
pub const DELAY: &str = "FERROCE_DELAY";
/// The [`seed`] of the packets' faults, and of the hostile device.
pub const SEED: &str = "FERROCE_SEED";
/// The calls that fail: see [`failures`].
pub const FAIL: &str = "FERROCE_FAIL";

const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// A value, or what was expected in its place.
pub type Parsed<T> = std::result::Result<T, String>;

/// What the environment asks for.
#[derive(Debug)]
pub struct Settings {
    /// Where packets are recorded.
    pub capture: Option<PathBuf>,
    /// The checks, if they are on.
    pub checks: Option<Checks>,
    /// The packets' faults, if any fault is allowed.
    pub faults: Option<Faults>,
}

impl Settings {
    /// Reads all of the variables. An empty one counts as unset.
    pub fn from_env() -> Result<Self> {
        let (drop, reorder) = (read(DROP, share)?, read(REORDER, share)?);
        let (duplicate, delay) = (read(DUPLICATE, share)?, read(DELAY, delay)?);
        let asked = read(ALLOW_FAULTS, switch)? == Some(true);
        let fails = read(FAIL, failures)?.is_some();
        let allowed = asked || fails || drop.or(reorder).or(duplicate).is_some() || delay.is_some();
        let faults = Faults {
            drop: drop.unwrap_or_default(),
            reorder: reorder.unwrap_or_default(),
            duplicate: duplicate.unwrap_or_default(),
            delay: delay.unwrap_or_default(),
            seed: read(SEED, seed)?.unwrap_or_default(),
        };
        Ok(Self {
            capture: std::env::var_os(CAPTURE).filter(|path| !path.is_empty()).map(PathBuf::from),
            checks: (read(STRICT, switch)? == Some(true)).then(Checks::from_env).transpose()?,
            faults: allowed.then_some(faults),
        })
    }
}

pub(super) fn read<T>(variable: &str, parse: fn(&str) -> Parsed<T>) -> Result<Option<T>> {
    let Some(value) = std::env::var_os(variable).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let parsed = parse(&value.to_string_lossy());
    parsed.map(Some).map_err(|expected| error!(EINVAL, "{variable} is {value:?}: {expected}"))
}

/// Reads `1` or `0`, or the same in words.
pub fn switch(text: &str) -> Parsed<bool> {
    match text {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err("expected 1 or 0".to_owned()),
    }
}

/// Reads a percentage. The sign is needed, since a bare 1 could mean all or a hundredth.
pub fn share(text: &str) -> Parsed<f64> {
    let percent = text.strip_suffix('%').and_then(|number| number.parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
    Ok(percent.ok_or("expected a percentage from 0% to 100%, such as 0.5%")? / 100.0)
}

/// Reads a time with its unit.
pub fn delay(text: &str) -> Parsed<Duration> {
    let units = [("us", 1e6), ("ms", 1e3), ("s", 1.0)];
    let time = units.into_iter().find_map(|(unit, per_second)| {
        let number: f64 = text.strip_suffix(unit)?.parse().ok()?;
        Duration::try_from_secs_f64(number / per_second).ok()
    });
    let time = time.filter(|time| *time <= LONGEST_DELAY);
    Ok(time.ok_or("expected a time of up to 60s, such as 200us, 5ms or 1.5s")?)
}

/// Reads a seed.
pub fn seed(text: &str) -> Parsed<u64> {
    Ok(text.parse().map_err(|_| "expected a whole number from 0 to 2^64 - 1")?)
}

/// Reads `FUNCTION:N:ERRNO`, or several with commas between.
pub fn failures(text: &str) -> Parsed<Vec<Failure>> {
    text.split(',').map(str::parse).collect()
}
