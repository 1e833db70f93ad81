//! The bodies of fuzz targets. Any input is allowed, and a broken rule is a panic.

mod packets;
mod parsers;
mod ring;

pub use packets::packets;
pub use parsers::parsers;
pub use ring::ring;
