//! rdma-core's own tests.

use ferroce_tests::{Host, Job, reserve_cores};

/// Runs a suite in which no test may fail, and returns its report.
fn passes(least: usize, suite: Job<'_>) -> String {
    let report = suite.env("FERROCE_LOG", "off").limit_seconds(900).succeeds().stderr;
    let number_after = |label: &str| -> usize {
        let rest = report.rsplit_once(label).unwrap_or_else(|| panic!("no {label}\n{report}")).1;
        rest.split([' ', ')']).next().unwrap().parse().unwrap()
    };
    let passes = number_after("\nRan ") - number_after("\nOK (skipped=");
    assert!(passes >= least, "only {passes} passes\n{report}");
    report
}

#[test]
fn rdma_cores_python_suite_passes() {
    let _turn = reserve_cores();
    let host = Host::new();
    let unpack = "cp -r /usr/share/doc/rdma-core/tests . && gunzip tests/*.gz";
    host.user("sh -c").arg(unpack).succeeds();
    let report = passes(138, host.rdma("/usr/bin/python3 tests/run_tests.py -v"));
    let results =
        report.split("\ntest_").filter(|result| result.contains("test_rdmacm.CMTestCase"));
    assert_eq!(results.filter(|result| result.ends_with("ok")).count(), 10, "{report}");
}

#[test]
#[ignore = "scripts/applications runs it"]
fn the_suite_of_todays_rdma_core_passes() {
    let _turn = reserve_cores();
    let (host, tree) = (Host::new(), "/var/cache/ferroce/rdma-core");
    let suite = host.rdma(format!("/usr/bin/python3 {tree}/tests/run_tests.py -v"));
    passes(190, suite.env("PYTHONPATH", format!("{tree}/build/python")));
}
