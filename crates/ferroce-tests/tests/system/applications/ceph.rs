//! A Ceph cluster of one monitor and one OSD.

use std::fs;

use ferroce_tests::{Host, scratch_directory};

use super::{INSTALLED, on_one_host_and_two};

const ID: &str = "8d1a5f0e-55c1-4f0b-9d7e-0c3f6b2a9e41";
const OBJECT: u64 = 8 << 20;

#[test]
#[ignore = "scripts/applications runs it"]
fn ceph_stores_and_returns_objects() {
    on_one_host_and_two([2 * OBJECT; 2], |server, client| {
        let (folder, address) = (scratch_directory().display().to_string(), server.ipv4());
        let root = format!("{INSTALLED}/ceph");
        let libraries = format!("{root}/usr/lib/x86_64-linux-gnu");
        let settings = format!(
            "[global]
             ms_type = async+rdma
             fsid = {ID}
             mon_host = v2:{address}:3300
             public_network = 198.18.0.0/24
             auth_cluster_required = none
             auth_service_required = none
             auth_client_required = none
             osd_objectstore = memstore
             osd_pool_default_size = 1
             osd_class_dir = {libraries}/rados-classes
             erasure_code_dir = {libraries}/ceph/erasure-code
             plugin_dir = {libraries}/ceph
             mon_data_avail_crit = 0
             mon_data = {folder}/mon
             osd_data = {folder}/osd
             run_dir = {folder}
             log_file = {folder}/$name.log
             mon_cluster_log_to_file = false\n"
        );
        fs::write(format!("{folder}/ceph.conf"), settings).unwrap();
        let start = |host: &Host, script: String| {
            let job = host.rdma("sh -ec").arg(format!("cd {folder}; {script}"));
            job.env("PATH", format!("/usr/bin:{root}/usr/bin"))
                .env(
                    "LD_LIBRARY_PATH",
                    format!(
                        "{libraries}:{libraries}/ceph:{root}/usr/lib:{root}/lib/x86_64-linux-gnu"
                    ),
                )
                .env("PYTHONPATH", format!("{root}/usr/lib/python3/dist-packages"))
                .env("CEPH_CONF", format!("{folder}/ceph.conf"))
                .limit_seconds(300)
                .spawn()
        };
        let map = format!("monmaptool --create --addv a [v2:{address}:3300] --fsid {ID} map");
        start(server, format!("set -f; {map}; ceph-mon --mkfs -i a --monmap map")).succeeds();
        let _monitor = start(server, "exec ceph-mon -f -i a".into());
        start(
            server,
            "ceph osd create; ceph osd pool create objects 8; mkdir osd; ceph-osd -i 0 --mkfs"
                .into(),
        )
        .succeeds();
        let _osd = start(server, "exec ceph-osd -f -i 0".into());
        let round_trip =
            "rados -p objects put one written; rados -p objects get one read; cmp written read";
        start(client, format!("head -c {OBJECT} /dev/urandom >written; {round_trip}")).succeeds();
    });
}
