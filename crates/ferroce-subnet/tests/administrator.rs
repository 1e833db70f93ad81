//! The administrator, against answers recorded from OpenSM.

use ferroce_subnet::{Administrator, Subnet};
use ferroce_types::Interface;
use ferroce_wire::mad::sa::{Record, SaMad, SaStatus};

/// The fabric that OpenSM managed.
const FABRIC: &str = r#"
mtu = 2048
rate = 10
port = [
    { address = "192.0.2.1", lid = 2, guid = 0x100001 },
    { address = "192.0.2.2", lid = 3, guid = 0x100003 },
]
"#;

/// The recorded requests or responses.
fn recorded(heading: &str) -> Vec<Vec<u8>> {
    let sections = include_str!("data/opensm-exchanges.txt").split(heading).skip(1);
    let bytes = |section: &str| {
        let lines = section.lines().skip(1);
        let hex: String =
            lines.take_while(|line| line.bytes().all(|byte| byte.is_ascii_hexdigit())).collect();
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect()
    };
    sections.map(bytes).collect()
}

fn start(more: &str) -> impl FnMut(&[u8]) -> [u8; 256] + use<> {
    let subnet = Subnet::parse(format!("{FABRIC}{more}").as_bytes()).unwrap();
    let mut administrator = Administrator::new(subnet.into(), 0);
    let addresses = vec![([192, 0, 2, 1].into(), 24)];
    let asker = Interface { addresses, mtu: 9000, ..Interface::default() };
    move |request| administrator.answer(&asker, request).unwrap()
}

#[test]
fn it_answers_byte_for_byte_as_opensm_did() {
    let (requests, responses) = (recorded("\nrequest ("), recorded("\nresponse ("));
    assert_eq!((requests.len(), responses.len()), (7, 7));
    let mut ask = start("");
    for (number, (request, mut expected)) in (1..).zip(requests.iter().zip(responses)) {
        assert_eq!(SaMad::parse(request).unwrap().emit()[..], request[..]);
        // The simulator wrote its own number into the transaction, and errors end in stray bytes.
        expected[8..10].fill(0);
        expected.truncate(120);
        assert_eq!(ask(request)[..expected.len()], expected, "exchange {number}");
    }
}

#[test]
fn a_group_ends_with_its_last_member() {
    let requests = recorded("\nrequest (");
    let (join, join_with_other_qkey, leave) = (&requests[4], &requests[5], &requests[6]);
    let mut ask = start("");
    let statuses = [leave, join, join_with_other_qkey, leave, join_with_other_qkey]
        .map(|request| SaMad::parse(&ask(request)).unwrap().status.0);
    assert_eq!(statuses, [0x200, 0, 0x200, 0, 0]);
}

#[test]
fn a_path_needs_a_common_partition_with_a_full_member() {
    let mut query = SaMad::parse(&recorded("\nrequest (")[0]).unwrap();
    let Record::Path(path) = &mut query.record else { panic!("not a path") };
    path.pkey = 0x8001;
    for (members, status) in [
        ("", SaStatus::SUCCESS),
        ("limited = '192.0.2.1'", SaStatus::SUCCESS),
        ("limited = '192.0.2.0/24'", SaStatus::NO_RECORDS),
        ("full = '192.0.2.1'", SaStatus::NO_RECORDS),
    ] {
        let answer = start(&format!("[[partition]]\npkey = 1\n{members}"))(&query.emit());
        assert_eq!(SaMad::parse(&answer).unwrap().status, status, "{members}");
    }
}

#[test]
fn a_cut_mad_is_refused() {
    let request = &recorded("\nrequest (")[0];
    assert!((0..120).all(|length| SaMad::parse(&request[..length]).is_err()));
}
