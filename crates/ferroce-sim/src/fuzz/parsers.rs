//! Every parser that does no I/O. What one accepts must mean the same after being written again.

use std::net::SocketAddr;

use ferroce_subnet::Subnet;
use ferroce_types::cm::PortSpace;
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::mad::sa::SaMad;
use ferroce_wire::mad::{CmMad, MadHeader};
use ferroce_wire::private_data::{self, Endpoints};
use ferroce_wire::{grh, packet, ucma};

/// Gives `bytes` to every parser, and returns how many of those that can be reversed took them.
pub fn parsers(bytes: &[u8]) -> usize {
    let mut accepted = 0;
    if let Ok((header, payload)) = packet::parse(bytes) {
        assert_eq!(packet::parse(&packet::emit(&header, payload)), Ok((header, payload)));
        check_icrc(bytes);
        accepted += 1;
    }
    let mad = padded::<256>(bytes);
    _ = (MadHeader::parse(bytes), CmMad::parse(bytes), SaMad::parse(bytes));
    if let Ok(parsed) = CmMad::parse(&mad) {
        assert_eq!(CmMad::parse(&parsed.emit()), Ok(parsed));
        accepted += 1;
    }
    if let Ok(parsed) = SaMad::parse(&mad) {
        assert_eq!(SaMad::parse(&parsed.emit()), Ok(parsed));
        accepted += 1;
    }
    for space in [PortSpace::Tcp, PortSpace::Sdp] {
        if let Ok((endpoints, rest)) = Endpoints::parse(space, bytes)
            && let Ok(again) = endpoints.emit(space, rest)
        {
            assert_eq!(Endpoints::parse(space, &again).map(|(again, _)| again), Ok(endpoints));
            accepted += 1;
        }
    }
    _ = private_data::check_sdp_version(bytes);
    _ = grh::parse_route_header(&padded(bytes));
    _ = (ucma::parse_path_option(bytes), ucma::parse_paths(bytes), ucma::path_count(bytes));
    _ = (ucma::AddressReply::parse(&padded(bytes)), ucma::RouteReply::parse(&padded(bytes)));
    _ = (ucma::parse_qp_attributes(&padded(bytes)), ucma::EventReply::parse(&padded(bytes)));
    if let Err(error) = Subnet::parse(bytes) {
        assert!(error.line >= 1 && !error.cause.is_empty());
    }
    accepted
}

/// A receiver must work out whichever IPv4 ID the sender had.
fn check_icrc(packet: &[u8]) {
    let [source, destination] = [1, 2].map(|host| SocketAddr::from(([192, 0, 2, host], 4791)));
    let (pseudo_header, mut packet) =
        (PseudoHeader::new(source, destination, packet.len()), packet.to_vec());
    let id = u16::from_le_bytes([packet[10], packet[11]]);
    pseudo_header.seal(id, &mut packet);
    assert_eq!(pseudo_header.check(0, &packet), Some(id));
}

fn padded<const LENGTH: usize>(bytes: &[u8]) -> [u8; LENGTH] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}
