//! A queue pair's attributes.

use std::fmt;

use ferroce_types::QpMask;

use super::{Access, AddressVector, MigrationState, Mtu, QpState};

/// Some of a queue pair's attributes (`ibv_qp_attr`). It remembers which, so there is no mask.
///
/// ```
/// use ferroce::verbs::{Access, QpAttributes, QpState};
///
/// let init = QpAttributes::new()
///     .with_state(QpState::Init)
///     .with_port(1)
///     .with_pkey_index(0)
///     .with_access(Access::REMOTE_WRITE);
/// assert_eq!((init.port(), init.qkey()), (Some(1), None));
/// ```
#[derive(Clone, Copy, Default)]
pub struct QpAttributes {
    pub(crate) values: ferroce_types::QpAttributes,
    pub(crate) mask: QpMask,
}

macro_rules! attributes {
    ($($(#[$doc:meta])+ $name:ident, $with:ident: $type:ty = $bit:ident;)+) => {
        impl QpAttributes {
            /// No attributes.
            pub fn new() -> Self {
                Self::default()
            }

            $(
                $(#[$doc])+
                pub fn $name(&self) -> Option<$type> {
                    self.mask.contains(QpMask::$bit).then_some(self.values.$name)
                }

                #[doc = concat!("Sets [`", stringify!($name), "`](Self::", stringify!($name), ").")]
                #[must_use]
                pub fn $with(mut self, $name: $type) -> Self {
                    self.values.$name = $name;
                    self.mask |= QpMask::$bit;
                    self
                }
            )+
        }

        impl fmt::Debug for QpAttributes {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut fields = formatter.debug_struct("QpAttributes");
                $(if let Some(value) = self.$name() {
                    fields.field(stringify!($name), &value);
                })+
                fields.finish()
            }
        }
    };
}

attributes! {
    /// The state to move to, or the present one.
    state, with_state: QpState = STATE;
    /// What the peer may do through the queue pair.
    access, with_access: Access = ACCESS_FLAGS;
    /// The local port, counted from 1.
    port, with_port: u8 = PORT;
    /// The index of the partition key.
    pkey_index, with_pkey_index: u16 = PKEY_INDEX;
    /// The key that datagrams to it must carry.
    qkey, with_qkey: u32 = QKEY;
    /// The way to the peer.
    path, with_path: AddressVector = AV;
    /// The largest payload of a packet.
    path_mtu, with_path_mtu: Mtu = PATH_MTU;
    /// The number of the peer's queue pair.
    destination_qp, with_destination_qp: u32 = DEST_QPN;
    /// The next sequence number that it expects.
    receive_psn, with_receive_psn: u32 = RQ_PSN;
    /// The next sequence number that it sends.
    send_psn, with_send_psn: u32 = SQ_PSN;
    /// READs and atomics that the peer may have in flight.
    responder_resources, with_responder_resources: u8 = MAX_DEST_RD_ATOMIC;
    /// READs and atomics that it may have in flight.
    initiator_depth, with_initiator_depth: u8 = MAX_QP_RD_ATOMIC;
    /// The code of the time that the peer must wait when no receive is posted.
    min_rnr_timer, with_min_rnr_timer: u8 = MIN_RNR_TIMER;
    /// The exponent of the acknowledgement timeout, in units of 4.096 µs; 0 waits for ever.
    timeout, with_timeout: u8 = TIMEOUT;
    /// Timeouts in a row that it survives.
    retry_count, with_retry_count: u8 = RETRY_CNT;
    /// "Receiver not ready" answers in a row that it survives; 7 is any number.
    rnr_retry, with_rnr_retry: u8 = RNR_RETRY;
    /// Whether an event tells when the send queue has drained.
    notify_drained, with_notify_drained: bool = EN_SQD_ASYNC_NOTIFY;
    /// Where it stands in path migration.
    migration, with_migration: MigrationState = PATH_MIG_STATE;
    /// The way to the peer after migration. The four alternate attributes are set together.
    alternate_path, with_alternate_path: AddressVector = ALT_PATH;
    /// The port after migration.
    alternate_port, with_alternate_port: u8 = ALT_PATH;
    /// The partition key index after migration.
    alternate_pkey_index, with_alternate_pkey_index: u16 = ALT_PATH;
    /// The timeout after migration.
    alternate_timeout, with_alternate_timeout: u8 = ALT_PATH;
}
