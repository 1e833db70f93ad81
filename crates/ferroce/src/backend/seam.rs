//! What both back ends have in common.
//!
//! [`software`](super::software) and [`kernel`](super::kernel) have types of the same names with
//! the same methods. A public object holds an [`Either`], so a call costs one predictable branch.

use ferroce_transport::SendOperation;
use ferroce_types::cm::{Address, ConnectionParameters, DatagramParameters, Ece, EventKind};
use ferroce_types::{SendFlags, Sge};

#[derive(Clone)]
pub enum Either<S, K> {
    Software(S),
    Kernel(K),
}

/// The type that holds either back end's object of this name.
macro_rules! Raw {
    ($name:ident) => {
        $crate::backend::Either<$crate::backend::software::$name, $crate::backend::kernel::$name>
    };
}

/// Evaluates the same code for either back end.
///
/// `wrap` in it makes an [`Either`] of that back end, and `peel` takes another object out of one.
/// That fails for an object of the other back end.
macro_rules! on {
    ($raw:expr, |$object:ident| $body:expr) => {
        $crate::backend::on!($raw, |$object, _wrap, _peel| $body)
    };
    ($raw:expr, |$object:ident, $wrap:ident| $body:expr) => {
        $crate::backend::on!($raw, |$object, $wrap, _peel| $body)
    };
    ($raw:expr, |$object:ident, $wrap:ident, $peel:ident| $body:expr) => {
        match $raw {
            $crate::backend::Either::Software($object) => {
                #[allow(unused_imports)]
                use $crate::backend::{Either::Software as $wrap, seam::software as $peel};
                $body
            }
            $crate::backend::Either::Kernel($object) => {
                #[allow(unused_imports)]
                use $crate::backend::{Either::Kernel as $wrap, seam::kernel as $peel};
                $body
            }
        }
    };
}
pub(crate) use {Raw, on};

#[inline]
pub fn software<S, K>(either: &Either<S, K>) -> ferroce_types::Result<&S> {
    match either {
        Either::Software(object) => Ok(object),
        Either::Kernel(_) => Err(mixed()),
    }
}

#[inline]
pub fn kernel<S, K>(either: &Either<S, K>) -> ferroce_types::Result<&K> {
    match either {
        Either::Kernel(object) => Ok(object),
        Either::Software(_) => Err(mixed()),
    }
}

fn mixed() -> ferroce_types::Error {
    ferroce_types::error!(EINVAL, "the objects belong to different back ends")
}

/// A send request, less the objects that it refers to.
pub struct Work<'a> {
    pub id: u64,
    pub operation: SendOperation,
    pub flags: SendFlags,
    pub data: Data<'a>,
    /// The number of the queue that an XRC request is for.
    pub shared_queue: Option<u32>,
}

#[derive(Clone, Copy)]
pub enum Data<'a> {
    Inline(&'a [u8]),
    Listed(&'a [Sge]),
}

/// Where an id stands.
pub struct Addresses {
    pub local: Option<Address>,
    pub peer: Option<Address>,
    pub port: Option<u8>,
}

/// A connection manager event, already acknowledged.
pub struct Report {
    pub kind: EventKind,
    pub status: i32,
    pub cause: Option<String>,
    pub private_data: Vec<u8>,
    pub connection: ConnectionParameters,
    pub datagram: Option<DatagramParameters>,
    pub ece: Ece,
    pub group: Option<Address>,
}

impl Report {
    pub fn new(kind: EventKind, status: i32) -> Self {
        Self {
            kind,
            status,
            cause: None,
            private_data: Vec::new(),
            connection: ConnectionParameters::default(),
            datagram: None,
            ece: Ece::default(),
            group: None,
        }
    }

    /// Turns it into the failure `kind`.
    pub fn fail(&mut self, kind: EventKind, error: &ferroce_types::Error) {
        (self.kind, self.status, self.cause) = (kind, -error.errno().0, Some(error.cause().into()));
    }
}
