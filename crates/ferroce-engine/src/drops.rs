//! Counts of the packets that were dropped.

use std::sync::atomic::{AtomicU64, Ordering};

use ferroce_transport::Ignored;

macro_rules! causes {
    ($($variant:ident $name:literal: $text:literal,)*) => {
        /// Why a packet was dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropCause {
            $(#[doc = $text] $variant,)*
        }

        impl DropCause {
            /// Every cause.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that `ferroce status` gives it, which never changes.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The cause in plain words.
            pub fn describe(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

causes! {
    Malformed "malformed": "it is malformed",
    UnknownQueuePair "unknown_queue_pair": "no queue pair has its number",
    WrongState "wrong_state": "its queue pair is not ready",
    WrongService "wrong_service": "its queue pair has another transport service",
    WrongAddress "wrong_address": "it is not from its queue pair's peer",
    WrongPartition "wrong_partition": "its partition key does not match",
    WrongQkey "wrong_qkey": "its Q_Key does not match",
    NoReceive "no_receive": "no receive is posted",
    BrokenMessage "broken_message": "its unreliable message is incomplete or refused",
    NotAttached "not_attached": "no queue pair is attached to its group",
    TooLong "too_long": "it is longer than the port's MTU",
    Unreachable "unreachable": "its destination cannot be reached",
    Injected "injected": "a fault was injected",
    LinkFull "link_full": "the link is full",
    UnexpectedManagement "unexpected_management": "no connection expects this management datagram",
}

impl From<Ignored> for DropCause {
    fn from(ignored: Ignored) -> Self {
        match ignored {
            Ignored::State => Self::WrongState,
            Ignored::Service => Self::WrongService,
            Ignored::Partition => Self::WrongPartition,
            Ignored::Qkey => Self::WrongQkey,
            Ignored::NoReceive => Self::NoReceive,
            Ignored::Broken => Self::BrokenMessage,
        }
    }
}

/// An engine's counts of dropped packets.
#[derive(Debug, Default)]
pub struct Drops([AtomicU64; DropCause::ALL.len()]);

impl Drops {
    /// Counts a drop. The log hears of the first, and then of ever fewer.
    #[cold]
    pub fn count(&self, cause: DropCause) {
        let count = self.0[cause as usize].fetch_add(1, Ordering::Relaxed) + 1;
        if count.is_power_of_two() {
            tracing::info!("dropped a packet because {} ({count} so far)", cause.describe());
        }
    }

    /// How many packets were dropped for `cause`.
    pub fn total(&self, cause: DropCause) -> u64 {
        self.0[cause as usize].load(Ordering::Relaxed)
    }
}
