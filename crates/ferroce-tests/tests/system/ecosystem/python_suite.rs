//! rdma-core's own tests, as Debian ships them.

use ferroce_tests::{Host, reserve_cores};

use super::first_device;

#[test]
fn rdma_cores_python_suite_passes() {
    let _turn = reserve_cores();
    let host = Host::new();
    let unpack = "cp -r /usr/share/doc/rdma-core/tests . && gunzip tests/*.gz";
    host.user("sh -c").arg(unpack).succeeds();
    let line = format!("/usr/bin/python3 tests/run_tests.py -v --dev {}", first_device(&host));
    let report = host.rdma(line).env("FERROCE_LOG", "off").limit_seconds(300).succeeds().stderr;

    let number_after = |label: &str| -> usize {
        let rest = report.rsplit_once(label).unwrap_or_else(|| panic!("no {label}\n{report}")).1;
        rest.split([' ', ')']).next().unwrap().parse().unwrap()
    };
    let passes = number_after("\nRan ") - number_after("\nOK (skipped=");
    assert!(passes >= 138, "only {passes} passes\n{report}");

    let results =
        report.split("\ntest_").filter(|result| result.contains("test_rdmacm.CMTestCase"));
    assert_eq!(results.filter(|result| result.ends_with("ok")).count(), 10, "{report}");
}
