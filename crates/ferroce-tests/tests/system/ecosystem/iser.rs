//! The Linux kernel's iSER initiator, against Debian's `tgtd` on ferroce.

use std::fs;

use ferroce_tests::{Linux, scratch_directory};

const TARGET: &str = "iqn.2000-01.test:target";
const INITIATOR: &str = "iqn.2000-01.test:guest";
const BYTES: usize = 1 << 20;

/// Runs in a mount namespace of its own, since the guest's `/etc` is read-only.
const SESSION: &str = r#"
    target=$1 initiator=$2 portal=$3 data=$4
    modprobe -a overlay ib_iser sd_mod
    mkdir -p /run/iser/upper /run/iser/work /run/lock
    mount -t overlay -o lowerdir=/etc,upperdir=/run/iser/upper,workdir=/run/iser/work overlay /etc
    mkdir -p /etc/iscsi
    echo 'node.conn[0].timeo.noop_out_interval = 0' >/etc/iscsi/iscsid.conf
    echo "InitiatorName=$initiator" >/etc/iscsi/initiatorname.iscsi
    iscsid -f >/dev/null 2>&1 &
    trap "kill -KILL $!" EXIT
    until grep -q ISCSIADM /proc/net/unix; do sleep 0.2; done

    node() { iscsiadm -m node -T "$target" -p "$portal" -I iser "$@"; }
    node -o new
    node --login
    until [ -b /dev/sda ]; do sleep 0.2; done
    dd if="$data" of=/dev/sda bs=64k oflag=direct
    dd if=/dev/sda bs=256k count=4 iflag=direct | cmp - "$data"
    node --logout
"#;

#[test]
fn the_kernels_initiator_reads_back_what_it_wrote_to_tgtd() {
    let (linux, folder) = (Linux::shared(), scratch_directory());
    let (disk, data, control) = (folder.join("disk"), folder.join("data"), folder.join("control"));
    let bytes: Vec<u8> = (0..BYTES).map(|index| (index * 31 + index / 509) as u8).collect();
    fs::write(&data, &bytes).unwrap();
    fs::write(&disk, vec![0; 4 * BYTES]).unwrap();

    let control = control.display().to_string();
    let daemon = linux.host.rdma("tgtd -f --iser pool_sz_mb=128").env("TGT_IPC_SOCKET", &control);
    let mut daemon = daemon.as_user(0).limit_seconds(400).serve();
    daemon.wait_until("it takes commands", |_| fs::exists(format!("{control}.0")).unwrap());
    for command in [
        format!("target --op new --targetname {TARGET}"),
        format!("logicalunit --op new --lun 1 --backing-store {}", disk.display()),
        "target --op bind --initiator-address ALL".into(),
        format!("target --op bind --initiator-name {INITIATOR}"),
    ] {
        let line = format!("tgtadm --lld iser --tid 1 --mode {command}");
        linux.host.root(line).env("TGT_IPC_SOCKET", &control).succeeds();
    }

    let session = linux.guest.root("unshare --mount bash -ec").arg(SESSION).arg("session");
    let session = session.arg(TARGET).arg(INITIATOR).arg(linux.host.ipv4().to_string());
    session.arg(data.display().to_string()).limit_seconds(300).succeeds();
    assert!(fs::read(&disk).unwrap()[..BYTES] == bytes, "the backing file differs");
    assert!(daemon.is_running());
}
