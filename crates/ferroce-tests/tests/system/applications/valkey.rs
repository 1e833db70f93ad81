//! Valkey's own tests of RDMA.

use super::{INSTALLED, on_one_host_and_two};

#[test]
#[ignore = "scripts/applications runs it"]
fn valkeys_own_tests_pass() {
    let tree = format!("{INSTALLED}/valkey");
    on_one_host_and_two([100_000; 2], |server, client| {
        // Its script builds and writes beside itself, and has status 0 even if the tests fail.
        let copy = format!(
            "mkdir -p src tests; cp -r {tree}/tests/rdma tests; ln -sf {tree}/src/valkey-server src"
        );
        client.user("sh -ec").arg(copy + "; make -C tests/rdma").succeeds();
        let address = server.ipv4();
        if server.id() == client.id() {
            let output = client.rdma("/usr/bin/python3 -u tests/rdma/run.py").succeeds();
            assert!(output.stdout.contains(&format!("test over {address} [OK]")), "{output}");
        } else {
            let options =
                format!("--port 0 --protected-mode no --rdma-port 6379 --rdma-bind {address}");
            let _server = server.rdma(format!("{tree}/src/valkey-server {options}")).serve();
            let output = client
                .rdma(format!("tests/rdma/rdma-test --thread 4 -h {address}"))
                .limit_seconds(600)
                .succeeds();
            assert!(
                output.stdout.contains("[OK]") && !output.stdout.contains("FAILED"),
                "{output}"
            );
        }
    });
}
