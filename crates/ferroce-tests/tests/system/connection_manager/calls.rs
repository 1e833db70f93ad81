//! The cases of `c/cm_calls.c`.

use ferroce_tests::{Host, c_program};

macro_rules! cases {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let line = format!("{} {}", c_program("cm_calls"), stringify!($name));
            // The C library then spoils freed memory, so that using it shows.
            Host::loopback_only().rdma(line).env("MALLOC_PERTURB_", "165").succeeds();
        }
    )*};
}

cases! {
    user_events address_information cancellation interruption channel_with_ids discarded_events
    assigned_qp forked_child synchronous_leave given_path late_reader
}

#[test]
fn a_waiting_destroy_names_the_event() {
    let host = Host::loopback_only();
    let job = host.rdma(format!("{} unacknowledged", c_program("cm_calls")));
    let mut program = job.env("FERROCE_LOG", "warn").spawn();
    program.wait_for_output("destruction waits until event Rejected is acknowledged");
    super::release(&host, "acknowledge");
    program.succeeds();
}
