//! The process's part in `ferroce check --sweep`: it lists its calls, or fails one of them.

use std::sync::{Mutex, OnceLock};

use ferroce_check::record::Record;
use ferroce_types::{Result, bail};
use rustc_hash::FxHashMap;

use super::{journal, stacks};
use crate::fork::PerProcess;
use crate::instruments::settings;
use crate::lock;

/// The value of the variable that has the calls listed.
pub const LIST: &str = "list";
/// A loop's first failure finds nothing to undo, and its second does.
const CALLS_FROM_EACH_PLACE: u32 = 2;

static ORDER: OnceLock<Option<String>> = OnceLock::new();
static CALLS: PerProcess<Mutex<Calls>> = PerProcess::new();

#[derive(Default)]
struct Calls {
    by_function: FxHashMap<&'static str, u64>,
    by_place: FxHashMap<u64, u32>,
    /// Whether the call has failed, and nothing has been destroyed since.
    is_untidied: bool,
}

/// The value of the variable that fails one call of the processes with this command line.
pub fn order(command: &str, function: &str, number: u64) -> String {
    format!("{function}:{number}:{command}")
}

/// Whether `function` gives something up.
pub fn tidies(function: &str) -> bool {
    ["_destroy_", "_dealloc_", "_dereg_"].iter().any(|verb| function.contains(verb))
}

fn given() -> Option<&'static str> {
    ORDER.get_or_init(|| std::env::var(settings::SWEEP).ok().filter(|it| !it.is_empty())).as_deref()
}

pub(in crate::instruments) fn is_on() -> bool {
    given().is_some()
}

/// Counts a call of a function that can be made to fail.
pub(in crate::instruments) fn count(function: &'static str) -> Result<()> {
    let Some(given) = given() else { return Ok(()) };
    let calls = &mut *lock(CALLS.get_or_init(Mutex::default));
    let number = *calls.by_function.entry(function).and_modify(|count| *count += 1).or_insert(1);
    if given == LIST {
        let site = stacks::here();
        let listed = calls.by_place.entry(site.id).or_default();
        if *listed < CALLS_FROM_EACH_PLACE {
            *listed += 1;
            journal::append(&Record::Call(function.to_owned(), number, stacks::locate(site)));
        }
    } else if given.starts_with(function)
        && given.starts_with(&order("", function, number))
        && given == order(&journal::command_line(), function, number)
    {
        calls.is_untidied = journal::append(&Record::Failed);
        bail!(ENOMEM, "call {number} of {function} was made to fail");
    } else if tidies(function) && std::mem::take(&mut calls.is_untidied) {
        journal::append(&Record::Tidied);
    }
    Ok(())
}
