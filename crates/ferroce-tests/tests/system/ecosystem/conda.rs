//! conda-forge's builds, which link to rdma-core 65 and carry an RPATH to it.

use super::programs::pair;
use super::{first_device, on_one_host_and_two};

/// Where `scripts/install-packages` puts them, if micromamba is installed.
const TOOLS: &str = "/var/cache/ferroce/conda/bin";

#[test]
fn tools_built_against_rdma_core_65_run() {
    on_one_host_and_two(|server, client| {
        let device = first_device(server);
        let facts =
            client.rdma(format!("{TOOLS}/ibv_devinfo -v")).env("FERROCE_LOG", "off").succeeds();
        assert!(facts.stdout.contains(&device) && facts.stderr.is_empty(), "{facts}");
        pair(server, client, &format!("{TOOLS}/ibv_rc_pingpong -g 1 -n 100 -c"));

        let rping = format!("{TOOLS}/rping -a {} -C 10 -V", server.ipv4());
        let listener = server.rdma(format!("{rping} -s")).serve();
        client.rdma(format!("{rping} -c")).succeeds();
        listener.succeeds();

        let only_ours = format!("env UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES={device}:1");
        pair(
            server,
            client,
            &format!("{only_ours} {TOOLS}/ucx_perftest -t tag_bw -s 100000 -n 100 -w 2"),
        );
    });
}
