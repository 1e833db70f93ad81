//! Calls that are made to fail, counted across the whole process.

use std::str::FromStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{PoisonError, RwLock};

use ferroce_types::{Errno, Error, Result};

use super::check::sweep;
use super::settings::{self, Parsed};

/// The functions that can be made to fail. Their `_ex` and `_iova` forms count as them.
pub const FUNCTIONS: &str = "ibv_alloc_dm ibv_alloc_mw ibv_alloc_pd ibv_attach_mcast \
    ibv_create_ah ibv_create_comp_channel ibv_create_cq ibv_create_qp ibv_create_srq \
    ibv_dealloc_mw ibv_dealloc_pd ibv_dereg_mr ibv_destroy_ah ibv_destroy_comp_channel \
    ibv_destroy_cq ibv_destroy_qp ibv_destroy_srq ibv_detach_mcast ibv_get_device_list \
    ibv_modify_qp ibv_modify_srq ibv_open_device ibv_poll_cq ibv_post_recv ibv_post_send \
    ibv_post_srq_recv ibv_query_device ibv_query_gid ibv_query_port ibv_query_qp ibv_reg_mr \
    ibv_req_notify_cq ibv_resize_cq rdma_accept rdma_bind_addr rdma_connect rdma_create_ep \
    rdma_create_event_channel rdma_create_id rdma_create_qp rdma_create_srq rdma_destroy_id \
    rdma_disconnect rdma_establish rdma_get_devices rdma_getaddrinfo rdma_join_multicast \
    rdma_leave_multicast rdma_listen rdma_migrate_id rdma_reject rdma_resolve_addr \
    rdma_resolve_route rdma_set_option";
const LARGEST_ERRNO: i32 = 4095;

static ANY_PLANNED: AtomicBool = AtomicBool::new(false);
/// Each with the calls that it has seen.
static PLANNED: RwLock<Vec<(Failure, AtomicU64)>> = RwLock::new(Vec::new());

/// One call that fails, and does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    function: &'static str,
    call: u64,
    errno: Errno,
}

impl Failure {
    /// Fails call number `call` of `function`, counted from 1.
    pub fn new(function: &str, call: u64, errno: i32) -> Parsed<Self> {
        let Some(function) = FUNCTIONS.split(' ').find(|known| *known == function) else {
            return Err(format!("expected one of these functions: {FUNCTIONS}"));
        };
        if call == 0 {
            return Err("expected the number of the call, counted from 1".to_owned());
        }
        if !(1..=LARGEST_ERRNO).contains(&errno) {
            return Err("expected an error such as ENOMEM, or its number".to_owned());
        }
        Ok(Self { function, call, errno: Errno(errno) })
    }

    /// Starts to count the calls.
    pub fn plan(self) {
        PLANNED.write().unwrap_or_else(PoisonError::into_inner).push((self, 0.into()));
        ANY_PLANNED.store(true, Relaxed);
    }
}

impl FromStr for Failure {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let [function, call, errno] = *text.split(':').collect::<Vec<_>>() else {
            return Err("expected FUNCTION:N:ERRNO, such as ibv_create_cq:2:ENOMEM".to_owned());
        };
        let named = (1..=LARGEST_ERRNO).find(|number| Errno(*number).name() == Some(errno));
        Self::new(function, call.parse().unwrap_or(0), named.or(errno.parse().ok()).unwrap_or(0))
    }
}

/// Plans what `FERROCE_FAIL` lists, once. A bad value is left for the engine's start to refuse.
pub fn plan_from_env() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if DONE.swap(true, Relaxed) {
        return;
    }
    ANY_PLANNED.fetch_or(sweep::is_on(), Relaxed);
    if let Ok(Some(failures)) = settings::read(settings::FAIL, settings::failures) {
        failures.into_iter().for_each(Failure::plan);
    }
}

/// Whether [`count`] has anything to do.
#[inline(always)]
pub fn are_planned() -> bool {
    ANY_PLANNED.load(Relaxed)
}

/// Counts a call of `function`, and fails if that is planned.
#[inline(always)]
pub fn check(function: &str) -> Result<()> {
    if are_planned() { count(function) } else { Ok(()) }
}

/// The part of [`check`] that is needed only if failures [`are_planned`].
#[cold]
pub fn count(function: &str) -> Result<()> {
    let function = function.trim_end_matches("_ex").trim_end_matches("_iova2");
    let swept = sweep::is_on().then(|| FUNCTIONS.split(' ').find(|known| *known == function));
    let mut outcome = swept.flatten().map_or(Ok(()), sweep::count);
    for (failure, calls) in PLANNED.read().unwrap_or_else(PoisonError::into_inner).iter() {
        if failure.function == function && calls.fetch_add(1, Relaxed) + 1 == failure.call {
            let cause = format!("call {} of {function} was made to fail", failure.call);
            outcome = Err(Error::new(failure.errno, cause));
        }
    }
    outcome
}
