//! `tracing`, with event macros that are safe to use under a lock.
//!
//! Internal to ferroce, with no stable interface. The other crates depend on this one under the name
//! `tracing`.
//!
//! A subscriber is the program's code, and may call back into ferroce: to ship its log over a
//! connection, say. So once [`divert`] has been called, a macro only formats its event, and hands it
//! to somebody who emits it later, with no lock held.
#![forbid(unsafe_code)]

use std::fmt;
use std::sync::OnceLock;

pub use tracing::*;

static DIVERSION: OnceLock<fn(Record)> = OnceLock::new();

/// An event that has not reached its subscriber yet.
pub struct Record {
    dispatch: Dispatch,
    span: Span,
    message: String,
    site: fn(&str),
}

impl Record {
    /// The subscriber of the thread that the event came from.
    pub fn dispatch(&self) -> &Dispatch {
        &self.dispatch
    }

    /// Emits the event, as from its place in the source and within its span.
    pub fn emit(self) {
        let emit = || self.span.in_scope(|| (self.site)(&self.message));
        dispatcher::with_default(&self.dispatch, emit);
    }
}

/// Hands all later events to `sink`. Only the first call counts.
pub fn divert(sink: fn(Record)) {
    DIVERSION.get_or_init(|| sink);
}

#[doc(hidden)]
#[cold]
pub fn submit(message: fmt::Arguments<'_>, site: fn(&str)) {
    let message = message.to_string();
    let Some(sink) = DIVERSION.get() else { return site(&message) };
    let dispatch = dispatcher::get_default(Dispatch::clone);
    sink(Record { dispatch, span: Span::current(), message, site });
}

/// Fields come after the message, as `name=value`.
#[doc(hidden)]
#[macro_export]
macro_rules! log {
    ($level:ident [$($name:ident $value:expr;)*] $format:literal $($arguments:tt)*) => {
        if $crate::event_enabled!($crate::Level::$level) {
            $crate::submit(
                format_args!(
                    concat!("{}", $(" ", stringify!($name), "={:?}"),*),
                    format_args!($format $($arguments)*),
                    $($value),*
                ),
                |message| $crate::event!($crate::Level::$level, "{message}"),
            );
        }
    };
    ($level:ident [$($fields:tt)*] $name:ident = % $value:expr, $($rest:tt)+) => {
        $crate::log!($level [$($fields)* $name format_args!("{}", $value);] $($rest)+)
    };
    ($level:ident [$($fields:tt)*] $name:ident = $(?)? $value:expr, $($rest:tt)+) => {
        $crate::log!($level [$($fields)* $name $value;] $($rest)+)
    };
    ($level:ident [$($fields:tt)*] $(?)? $name:ident, $($rest:tt)+) => {
        $crate::log!($level [$($fields)* $name $name;] $($rest)+)
    };
    ($level:ident [$($fields:tt)*] % $name:ident, $($rest:tt)+) => {
        $crate::log!($level [$($fields)* $name format_args!("{}", $name);] $($rest)+)
    };
}

/// Logs at the level ERROR.
#[macro_export]
macro_rules! error { ($($event:tt)+) => { $crate::log!(ERROR [] $($event)+) } }

/// Logs at the level WARN.
#[macro_export]
macro_rules! warn { ($($event:tt)+) => { $crate::log!(WARN [] $($event)+) } }

/// Logs at the level INFO.
#[macro_export]
macro_rules! info { ($($event:tt)+) => { $crate::log!(INFO [] $($event)+) } }

/// Logs at the level DEBUG.
#[macro_export]
macro_rules! debug { ($($event:tt)+) => { $crate::log!(DEBUG [] $($event)+) } }

/// Logs at the level TRACE.
#[macro_export]
macro_rules! trace { ($($event:tt)+) => { $crate::log!(TRACE [] $($event)+) } }
