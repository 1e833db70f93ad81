//! The header that every management datagram starts with (InfiniBand volume 1, 13.4.2).

use super::layout::{Field, layout};
use super::{MadError, SIZE};

layout! {
    /// The common MAD header.
    pub struct MadHeader {
        /// The version of this header: 1.
        base_version: u8 = [0, 0, 8],
        /// The management class.
        class: u8 = [1, 0, 8],
        /// The version of the class's messages.
        class_version: u8 = [2, 0, 8],
        /// What is asked, with the top bit set in a response.
        method: u8 = [3, 0, 8],
        /// How a request ended.
        status: u16 = [4, 0, 16],
        /// For the class's own use.
        class_specific: u16 = [6, 0, 16],
        /// Ties an answer to its request.
        transaction: u64 = [8, 0, 64],
        /// The kind of message.
        attribute: u16 = [16, 0, 16],
        /// Qualifies the attribute. The CM carries ECE options here.
        modifier: u32 = [20, 0, 32],
    }
}

impl MadHeader {
    /// Its size in bytes.
    pub const SIZE: usize = 24;
    /// The only base version.
    pub const BASE_VERSION: u8 = 1;

    /// Reads the header of a whole MAD.
    pub fn parse(bytes: &[u8]) -> Result<Self, MadError> {
        if bytes.len() != SIZE {
            return Err(MadError::Length(bytes.len()));
        }
        let header = Self::read(bytes, 0, 0);
        match header.base_version {
            Self::BASE_VERSION => Ok(header),
            other => Err(MadError::BaseVersion(other)),
        }
    }

    /// A MAD with this header, and zeros after it.
    pub fn emit(&self) -> [u8; SIZE] {
        let mut bytes = [0; SIZE];
        self.write(&mut bytes, 0, 0);
        bytes
    }
}
