//! Which state changes a queue pair allows, and with which attributes.

use ferroce_types::{Access, QpAttributes, QpMask, QpState, QpType, Result, bail, ensure, limits};

/// Checks a modification, and returns the state that it leads to. As Linux's `ib_modify_qp_is_ok`.
pub(crate) fn check(
    qp_type: QpType,
    present: QpState,
    new: &QpAttributes,
    mask: QpMask,
) -> Result<QpState> {
    let from = if mask.contains(QpMask::CUR_STATE) { new.current_state } else { present };
    let to = if mask.contains(QpMask::STATE) { new.state } else { present };
    ensure!(from == present, EINVAL, "modify_qp to {to}: the state is {present}, not {from}");
    ensure!(!mask.contains(QpMask::RATE_LIMIT), EOPNOTSUPP, "rate limits are not supported");
    let Some((required, optional)) = masks(qp_type, from, to) else {
        bail!(EINVAL, "modify_qp to {to}: that state cannot follow {from}");
    };
    let missing = required - mask;
    ensure!(missing.is_empty(), EINVAL, "modify_qp to {to}: {} missing", names(missing));
    let extra = mask - required - optional - QpMask::STATE;
    ensure!(
        extra.is_empty(),
        EINVAL,
        "modify_qp from {from} to {to}: {} not allowed",
        names(extra)
    );

    let ranges = [
        (QpMask::TIMEOUT, "timeout", new.timeout, 31),
        (QpMask::ALT_PATH, "alt_timeout", new.alternate_timeout, 31),
        (QpMask::MIN_RNR_TIMER, "min_rnr_timer", new.min_rnr_timer, 31),
        (QpMask::MAX_QP_RD_ATOMIC, "max_rd_atomic", new.initiator_depth, limits::READ_DEPTH),
        (
            QpMask::MAX_DEST_RD_ATOMIC,
            "max_dest_rd_atomic",
            new.responder_resources,
            limits::READ_DEPTH,
        ),
    ];
    for (bit, name, value, most) in ranges {
        let fits = !mask.contains(bit) || value <= most;
        ensure!(fits, EINVAL, "modify_qp to {to}: {name} is {value}, and the most is {most}");
    }
    let fits = !mask.contains(QpMask::DEST_QPN) || new.destination_qp < 1 << 24;
    ensure!(fits, EINVAL, "modify_qp to {to}: dest_qp_num has more than 24 bits");
    Ok(to)
}

/// Copies the attributes that `mask` names, apart from the state.
pub(crate) fn apply(attributes: &mut QpAttributes, new: &QpAttributes, mask: QpMask) {
    macro_rules! copy {
        ($($bit:ident: $($field:ident),+;)*) => {
            $(if mask.contains(QpMask::$bit) { $(attributes.$field = new.$field;)+ })*
        };
    }
    copy! {
        EN_SQD_ASYNC_NOTIFY: notify_drained;
        ACCESS_FLAGS: access;
        PKEY_INDEX: pkey_index;
        PORT: port;
        QKEY: qkey;
        AV: path;
        PATH_MTU: path_mtu;
        TIMEOUT: timeout;
        RETRY_CNT: retry_count;
        RNR_RETRY: rnr_retry;
        RQ_PSN: receive_psn;
        MAX_QP_RD_ATOMIC: initiator_depth;
        ALT_PATH: alternate_path, alternate_pkey_index, alternate_port, alternate_timeout;
        MIN_RNR_TIMER: min_rnr_timer;
        SQ_PSN: send_psn;
        MAX_DEST_RD_ATOMIC: responder_resources;
        PATH_MIG_STATE: migration;
        DEST_QPN: destination_qp;
    }
    attributes.access &= Access::all();
    attributes.retry_count = attributes.retry_count.min(7);
    attributes.rnr_retry = attributes.rnr_retry.min(7);
}

/// The required and the optional attributes of a transition, if there is such a transition.
fn masks(qp_type: QpType, from: QpState, to: QpState) -> Option<(QpMask, QpMask)> {
    use QpMask as M;
    use QpState::{
        Error, Init, ReadyToReceive, ReadyToSend, Reset, SendQueueDrained, SendQueueError,
    };

    let only = |condition: bool, mask: M| if condition { mask } else { M::empty() };
    let connected = |mask| only(qp_type != QpType::Ud, mask);
    let requester = |mask| only(matches!(qp_type, QpType::Rc | QpType::XrcSend), mask);
    let responder = |mask| only(matches!(qp_type, QpType::Rc | QpType::XrcReceive), mask);
    let reliable = |mask| requester(mask) | responder(mask);
    // What guards a queue pair: the Q_Key for datagrams, access rights for connections.
    let guard = if qp_type == QpType::Ud { M::QKEY } else { M::ACCESS_FLAGS };
    let migration = connected(M::ALT_PATH | M::PATH_MIG_STATE);
    let retries = requester(M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC);
    let running = M::CUR_STATE | guard | migration | responder(M::MIN_RNR_TIMER);

    Some(match (from, to) {
        (_, Reset | Error) => (M::empty(), M::empty()),
        (Reset, Init) => (M::PKEY_INDEX | M::PORT | guard, M::empty()),
        (Init, Init) => (M::empty(), M::PKEY_INDEX | M::PORT | guard),
        (Init, ReadyToReceive) => (
            connected(M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN)
                | responder(M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER),
            M::PKEY_INDEX
                | guard
                | connected(M::ALT_PATH)
                | reliable(M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER),
        ),
        (ReadyToReceive, ReadyToSend) => (
            M::SQ_PSN | reliable(M::TIMEOUT) | retries,
            running | reliable(M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC),
        ),
        (ReadyToSend | SendQueueDrained, ReadyToSend) => (M::empty(), running),
        (ReadyToSend, SendQueueDrained) => (M::empty(), M::EN_SQD_ASYNC_NOTIFY),
        (SendQueueDrained, SendQueueDrained) => (
            M::empty(),
            (running - M::CUR_STATE)
                | M::PKEY_INDEX
                | connected(M::AV)
                | reliable(M::PORT | M::TIMEOUT)
                | retries
                | responder(M::MAX_DEST_RD_ATOMIC),
        ),
        (SendQueueError, ReadyToSend) => (M::empty(), M::CUR_STATE | guard),
        _ => return None,
    })
}

/// "DEST_QPN is", or "AV and DEST_QPN are".
fn names(mask: QpMask) -> String {
    let mut names: Vec<String> = mask.iter_names().map(|(name, _)| name.to_owned()).collect();
    let unknown = mask.bits() & !QpMask::all().bits();
    if unknown != 0 {
        names.push(format!("{unknown:#x}"));
    }
    match names.split_last() {
        Some((last, [])) => format!("{last} is"),
        Some((last, others)) => format!("{} and {last} are", others.join(", ")),
        None => String::new(),
    }
}
