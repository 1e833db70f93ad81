//! The numbers in management datagrams. Unknown ones are kept as they came.

use std::fmt;

use super::layout::Field;

macro_rules! codes {
    ($(
        $(#[$meta:meta])*
        $name:ident($raw:ty) { $($code:ident = $value:literal $meaning:literal,)* }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub $raw);

        impl $name {
            $(#[doc = concat!("Means: ", $meaning, ".")] pub const $code: Self = Self($value);)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($value => formatter.write_str($meaning),)*
                    other => write!(formatter, "code {other}"),
                }
            }
        }

        impl Field for $name {
            fn read(bytes: &[u8], at: usize, width: usize) -> Self {
                Self(Field::read(bytes, at, width))
            }

            fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
                self.0.write(bytes, at, width);
            }
        }
    )*};
}

codes! {
    /// The message that an MRA or REJ answers.
    Subject(u8) {
        REQUEST = 0 "a REQ",
        REPLY = 1 "a REP",
        OTHER = 2 "another message",
    }

    /// Why a connection was refused.
    RejectReason(u16) {
        NO_RESOURCES = 3 "the peer has no resources",
        TIMEOUT = 4 "the peer gave up waiting",
        INVALID_SERVICE_ID = 8 "nothing listens on that port",
        INVALID_TRANSPORT = 9 "the peer does not have that transport",
        STALE_CONNECTION = 10 "the peer still has a connection to that queue pair",
        INVALID_GID = 12 "the peer cannot use the primary path",
        INVALID_ALTERNATE_GID = 18 "the peer cannot use the alternate path",
        INVALID_MTU = 26 "the peer cannot use the path's MTU",
        CONSUMER = 28 "the peer refused, or its listener is for another address or type",
        VENDOR_OPTION = 35 "the peer does not support the vendor options",
    }

    /// What a MAD asks of the subnet administrator, or answers.
    SaMethod(u8) {
        GET = 0x01 "a query",
        SET = 0x02 "a join",
        DELETE = 0x15 "a leave",
        GET_RESPONSE = 0x81 "the answer to a query or a join",
        DELETE_RESPONSE = 0x95 "the answer to a leave",
    }

    /// How a request to the subnet administrator ended.
    SaStatus(u16) {
        SUCCESS = 0 "success",
        BUSY = 0x0001 "it is busy",
        UNSUPPORTED = 0x000c "it does not support the request",
        NO_RESOURCES = 0x0100 "it has no resources",
        INVALID = 0x0200 "the request does not fit the group's keys, or the port's partitions",
        NO_RECORDS = 0x0300 "it knows no such port or group in that partition",
        INVALID_GID = 0x0500 "the GID is not a group's",
        INCOMPLETE = 0x0600 "the request leaves too much out",
    }

    /// How the lookup of a datagram service ended.
    SidrStatus(u8) {
        SUCCESS = 0 "the service was found",
        UNSUPPORTED = 1 "nothing listens on that port",
        REJECTED = 2 "the peer refused, or its listener is full or for another address",
    }
}
