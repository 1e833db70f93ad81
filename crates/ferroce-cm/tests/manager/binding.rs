//! Bind rules, ephemeral ports and address resolution.

use std::collections::BTreeSet;

use ferroce_cm::IdOption::{AckTimeout, FamilyOnly, ReuseAddress};
use ferroce_cm::{Addresses, Binding, BindingMode};
use ferroce_types::Errno;
use ferroce_types::cm::PortSpace::{Tcp, Udp};
use ferroce_types::cm::{Address, IbAddress};

use crate::call;
use crate::host::ETHERNET;
use crate::world::{ANY, Process, SERVER, address, errno};

fn process() -> Process {
    Process::new(2, 2)
}

#[test]
fn an_address_must_be_local_scoped_permitted_and_on_a_device() {
    let mut side = process();
    let id = side.id(Tcp);
    for (at, expected) in [
        (address("198.18.0.9:7471"), Errno::EADDRNOTAVAIL),
        (address("[::ffff:198.18.0.2]:7471"), Errno::EADDRNOTAVAIL),
        (address("[fe80::2%1]:7471"), Errno::EADDRNOTAVAIL),
        (address("10.0.0.2:7471"), Errno::ENODEV),
        (address("[fe80::2]:7471"), Errno::EINVAL),
        (address("198.18.0.2:1023"), Errno::EACCES),
        (
            Address::Ib(IbAddress { gid: ferroce_types::Gid([9; 16]), ..IbAddress::default() }),
            Errno::ENODEV,
        ),
    ] {
        assert_eq!(errno(call!(side, bind(id, at))), expected, "{at:?}");
        assert_eq!(side.manager.addresses(id), Ok(Addresses::default()));
    }
    side.host.privileged = true;
    call!(side, bind(id, address("198.18.0.2:1023"))).unwrap();
    assert_eq!(side.manager.addresses(id).unwrap().interface, Some(ETHERNET));
    let wildcard = side.bind(&[], ANY).unwrap();
    assert_eq!(side.manager.addresses(wildcard).unwrap().interface, None);
}

#[test]
fn conflicts_give_linuxs_errors() {
    let (none, reuse, only): (&[_], &[_], &[_]) = (&[], &[ReuseAddress(true)], &[FamilyOnly(true)]);
    for (first, second, expected) in [
        ((none, SERVER), (none, SERVER), Some(Errno::EADDRINUSE)),
        ((none, SERVER), (none, "198.18.1.2:7471"), None),
        ((none, SERVER), (none, ANY), Some(Errno::EADDRNOTAVAIL)),
        ((none, ANY), (none, SERVER), Some(Errno::EADDRNOTAVAIL)),
        ((none, ANY), (none, ANY), Some(Errno::EADDRNOTAVAIL)),
        ((none, ANY), (none, "[::]:7471"), Some(Errno::EADDRNOTAVAIL)),
        ((none, ANY), (only, "[::]:7471"), None),
        ((reuse, SERVER), (none, SERVER), Some(Errno::EADDRINUSE)),
        ((reuse, SERVER), (reuse, SERVER), None),
    ] {
        let mut side = process();
        let id = side.bind(first.0, first.1).unwrap();
        let mut other = process();
        other.host.foreign = side.host.claims.clone();
        for side in [&mut side, &mut other] {
            let result = side.bind(second.0, second.1);
            assert_eq!(result.err().map(|error| error.errno()), expected, "{first:?} {second:?}");
        }
        call!(side, destroy_id(id)).unwrap();
        assert_eq!(side.host.claims.len(), usize::from(expected.is_none()));
    }
}

#[test]
fn listening_ends_the_sharing_of_an_address() {
    let mut side = process();
    let [first, second] = [(); 2].map(|()| side.bind(&[ReuseAddress(true)], SERVER).unwrap());
    assert_eq!(errno(call!(side, listen(first, 0))), Errno::EADDRINUSE);
    call!(side, destroy_id(second)).unwrap();
    call!(side, listen(first, 0)).unwrap();
    assert_eq!(errno(call!(side, listen(first, 0))), Errno::EINVAL);
    assert_eq!(errno(call!(side, set_option(first, ReuseAddress(true)))), Errno::EINVAL);
    assert_eq!(errno(side.bind(&[ReuseAddress(true)], SERVER)), Errno::EADDRINUSE);
    assert_eq!(
        side.host.claims.iter().map(|claim| claim.mode).collect::<Vec<_>>(),
        [BindingMode::Listening]
    );
}

#[test]
fn options_count_after_bind_too() {
    let mut side = process();
    let id = side.bind(&[], "[::]:7471").unwrap();
    call!(side, set_option(id, FamilyOnly(true))).unwrap();
    side.bind(&[], ANY).unwrap();
    call!(side, set_option(id, ReuseAddress(true))).unwrap();
    side.bind(&[ReuseAddress(true), FamilyOnly(true)], "[::]:7471").unwrap();
    let datagrams = side.id(Udp);
    assert_eq!(errno(call!(side, set_option(datagrams, AckTimeout(14)))), Errno::EINVAL);
}

#[test]
fn an_idle_id_listens_on_an_ephemeral_port_and_claims_it() {
    let mut side = process();
    let id = side.id(Tcp);
    call!(side, listen(id, 0)).unwrap();
    assert!(side.host.ephemeral.contains(&side.source(id).port()));
    assert_eq!(side.host.claims[0].address, side.source(id));
}

#[test]
fn ephemeral_ports_skip_bound_ones_run_out_and_come_back() {
    let mut side = process();
    side.host.ephemeral = 40000..=40199;
    let own = side.bind(&[], "0.0.0.0:40007").unwrap();
    let address = "0.0.0.0:40008".parse().unwrap();
    let mode = BindingMode::Exclusive;
    side.host.foreign.push(Binding { space: Tcp, address, family_only: true, mode });
    let ids: Vec<_> = (0..198).map(|_| side.bind(&[], "0.0.0.0:0").unwrap()).collect();
    let ports: BTreeSet<_> = ids.iter().map(|&id| side.source(id).port()).collect();
    assert!(ports.len() == 198 && !ports.contains(&40007) && !ports.contains(&40008));
    assert_eq!(errno(side.bind(&[], "0.0.0.0:0")), Errno::EADDRNOTAVAIL);
    call!(side, destroy_id(own)).unwrap();
    let last = side.bind(&[], "0.0.0.0:0").unwrap();
    assert_eq!(side.source(last).port(), 40007);
    for id in ids.into_iter().chain([last]) {
        call!(side, destroy_id(id)).unwrap();
    }
    assert_eq!(side.host.port_blocks.len(), 1, "one spare block is kept");
}

#[test]
fn a_port_that_was_given_up_is_not_drawn_next_and_lasting_ones_hold_few_blocks() {
    let mut side = process();
    let mut last = 0;
    for round in 0..2000 {
        let id = side.bind(&[], "0.0.0.0:0").unwrap();
        assert_ne!(std::mem::replace(&mut last, side.source(id).port()), last);
        if round % 500 != 0 {
            call!(side, destroy_id(id)).unwrap();
        }
    }
    assert!(side.host.port_blocks.len() <= 5);
}

#[test]
fn ephemeral_ports_are_shared_between_destinations_only() {
    let mut side = process();
    side.host.ephemeral = 40000..=40099;
    for to in ["198.18.0.3:1", "198.18.0.3:2", "198.18.0.4:1"] {
        let ids: Vec<_> = (0..100).map(|_| side.resolved(Tcp, to)).collect();
        assert_eq!(ids.iter().map(|&id| side.source(id)).collect::<BTreeSet<_>>().len(), 100);
        let id = side.id(Tcp);
        assert_eq!(
            errno(call!(side, resolve_address(id, None, address(to)))),
            Errno::EADDRNOTAVAIL
        );
    }
}

#[test]
fn resolution_fails_at_once_with_no_route_or_mixed_families() {
    let mut side = process();
    let id = side.id(Tcp);
    let result = call!(side, resolve_address(id, None, address("203.0.113.1:1")));
    assert_eq!(errno(result), Errno::ENETUNREACH);
    let result = call!(side, resolve_address(id, None, address("[fd00:18::3]:1")));
    assert_eq!(errno(result), Errno::EINVAL, "the id stays bound to 0.0.0.0");
    side.expect_nothing();
    side.resolve(id, "198.18.0.3:1");
}

#[test]
fn a_given_source_is_kept() {
    let mut side = process();
    let (id, source) = (side.id(Tcp), address("198.18.1.2:5000"));
    call!(side, resolve_address(id, Some(source), address("198.18.0.3:1"))).unwrap();
    let found = side.manager.addresses(id).unwrap();
    assert_eq!((found.source, found.source_gid.to_ip()), (Some(source), side.source(id).ip()));
    assert_eq!(side.manager.paths(id), Ok(vec![]));
}
