//! Tells the user of devices that are named and not offered.

use std::env;
use std::ffi::OsString;

use ferroce_engine::Offer;
use ferroce_host::{offer_from_env, offered_interfaces};

use crate::backend::Outcome;

/// Fails if `--devices` would leave programs with none. One list may serve hosts that differ.
pub fn check() -> Outcome {
    let Offer::Named(names) = offer_from_env() else { return Ok(()) };
    let interfaces = offered_interfaces()?;
    if interfaces.iter().any(|(_, offered)| *offered) {
        return Ok(());
    }
    let present: Vec<_> = interfaces.into_iter().map(|(interface, _)| interface.name).collect();
    let (names, present) = (names.join(", "), present.join(", "));
    Err(format!("--devices or FERROCE_DEVICES names {names}, but the interfaces are {present}")
        .into())
}

/// The interfaces that have an address, and whose devices are not offered.
pub fn hidden() -> Vec<String> {
    let interfaces = offered_interfaces().unwrap_or_default().into_iter();
    let hidden =
        interfaces.filter(|(interface, offered)| !offered && !interface.addresses.is_empty());
    hidden.map(|(interface, _)| interface.name).collect()
}

/// A program that looks for a hidden device can only say that it is missing, so this says why.
pub fn point_out_hidden(command: &[OsString]) {
    let values = env::vars_os().map(|(_, value)| value);
    let texts: Vec<_> = command.iter().cloned().chain(values).collect();
    let texts: Vec<_> = texts.iter().map(|text| text.to_string_lossy()).collect();
    let words = texts.iter().flat_map(|text| text.split([' ', ',', ':', '=', '/', '"', '\'']));
    let named: Vec<_> =
        words.filter_map(|word| word.trim_start_matches("-d").strip_prefix("fe_")).collect();
    if !named.is_empty() {
        for name in hidden().into_iter().filter(|name| named.contains(&name.as_str())) {
            eprintln!(
                "ferroce: fe_{name} is not offered here; `ferroce run --devices {name}` offers it"
            );
        }
    }
}
