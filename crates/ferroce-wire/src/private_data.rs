//! How IP addresses and ports travel in a connection request: service IDs, the IP header at the
//! start of the private data (InfiniBand annex A11), and the Sockets Direct Protocol's hello.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ferroce_types::cm::PortSpace;

/// The size of the IP header.
pub const IP_HEADER_SIZE: usize = 36;
/// The size of the part of an SDP hello that ends with its addresses.
pub const SDP_HELLO_SIZE: usize = 64;

const SDP_MAJOR_VERSION: u8 = 2;
const SDP_VERSION_AT: usize = 16;

/// Where a header keeps its fields. The destination follows the source.
struct Offsets {
    ip_version: usize,
    port: usize,
    source: usize,
}

const IP_HEADER: Offsets = Offsets { ip_version: 1, port: 2, source: 4 };
const SDP_HELLO: Offsets = Offsets { ip_version: 17, port: 28, source: 32 };

/// The service ID of a port.
pub fn service_id(space: PortSpace, port: u16) -> u64 {
    u64::from(space.raw()) << 16 | u64::from(port)
}

/// The port that a service ID stands for, if it lies in a port space.
pub fn service_port(service_id: u64) -> Option<(PortSpace, u16)> {
    let space = PortSpace::from_raw(u16::try_from(service_id >> 16).ok()?)?;
    Some((space, service_id as u16))
}

/// Why private data does not hold a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    /// It is too short.
    #[error("the private data has {length} bytes, and its header needs {needed}")]
    Short {
        /// The bytes that there are.
        length: usize,
        /// The header's size.
        needed: usize,
    },
    /// The IP header's version is not 0.
    #[error("version {0:#04x} of the IP header in the private data is unknown")]
    Version(u8),
    /// The hello's major version is not 2.
    #[error("SDP major version {0} is not 2")]
    SdpVersion(u8),
    /// The IP version is neither 4 nor 6.
    #[error("IP version {0} in the private data is unknown")]
    IpVersion(u8),
}

/// The ends of a connection, less the destination port, which the service ID gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoints {
    /// The sender's address. It decides the IP version.
    pub source: IpAddr,
    /// The sender's port.
    pub source_port: u16,
    /// The receiver's address, of the same family.
    pub destination: IpAddr,
}

impl Endpoints {
    /// Reads them from a request's private data. Also gives the part that the program is handed:
    /// all of an SDP hello, or what follows the IP header.
    pub fn parse(space: PortSpace, data: &[u8]) -> Result<(Self, &[u8]), HeaderError> {
        if space == PortSpace::Sdp {
            check_sdp_hello(data)?;
            return Ok((Self::read(&SDP_HELLO, data)?, data));
        }
        check_length(data, IP_HEADER_SIZE)?;
        if data[0] != 0 {
            return Err(HeaderError::Version(data[0]));
        }
        Ok((Self::read(&IP_HEADER, data)?, &data[IP_HEADER_SIZE..]))
    }

    /// A request's private data: the program's SDP hello filled in, or its bytes after an IP header.
    /// The IP header is that of Linux's `cma_format_hdr`.
    pub fn emit(&self, space: PortSpace, program_data: &[u8]) -> Result<Vec<u8>, HeaderError> {
        let (offsets, mut data) = if space == PortSpace::Sdp {
            check_sdp_hello(program_data)?;
            (SDP_HELLO, program_data.to_vec())
        } else {
            (IP_HEADER, [&[0; IP_HEADER_SIZE], program_data].concat())
        };
        let version = if self.source.is_ipv4() { 4 } else { 6 };
        data[offsets.ip_version] = version << 4 | data[offsets.ip_version] & 0x0f;
        data[offsets.port..][..2].copy_from_slice(&self.source_port.to_be_bytes());
        for (at, address) in [(0, self.source), (16, self.destination)] {
            let address = match address {
                IpAddr::V4(address) => address.to_ipv6_compatible(),
                IpAddr::V6(address) => address,
            };
            data[offsets.source + at..][..16].copy_from_slice(&address.octets());
        }
        Ok(data)
    }

    fn read(offsets: &Offsets, data: &[u8]) -> Result<Self, HeaderError> {
        let address = |at: usize| {
            let bits = u128::from_be_bytes(std::array::from_fn(|index| data[at + index]));
            match data[offsets.ip_version] >> 4 {
                4 => Ok(IpAddr::V4(Ipv4Addr::from_bits(bits as u32))),
                6 => Ok(IpAddr::V6(Ipv6Addr::from_bits(bits))),
                other => Err(HeaderError::IpVersion(other)),
            }
        };
        Ok(Self {
            source: address(offsets.source)?,
            source_port: u16::from_be_bytes([data[offsets.port], data[offsets.port + 1]]),
            destination: address(offsets.source + 16)?,
        })
    }
}

/// Checks the major version of an SDP hello, or of the acknowledgement in a reply.
pub fn check_sdp_version(data: &[u8]) -> Result<(), HeaderError> {
    check_length(data, SDP_VERSION_AT + 1)?;
    match data[SDP_VERSION_AT] >> 4 {
        SDP_MAJOR_VERSION => Ok(()),
        other => Err(HeaderError::SdpVersion(other)),
    }
}

fn check_sdp_hello(data: &[u8]) -> Result<(), HeaderError> {
    check_length(data, SDP_HELLO_SIZE)?;
    check_sdp_version(data)
}

fn check_length(data: &[u8], needed: usize) -> Result<(), HeaderError> {
    if data.len() < needed {
        return Err(HeaderError::Short { length: data.len(), needed });
    }
    Ok(())
}
