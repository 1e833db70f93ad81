//! The bytes of netlink messages. See `netlink(7)` and `rtnetlink(7)`.

use std::net::IpAddr;

const HEADER_LENGTH: usize = 16;
const NLM_F_REQUEST: u16 = 0x1;
const NLM_F_DUMP: u16 = 0x300;
/// The bits of an attribute's type that are not flags.
const ATTRIBUTE_TYPE: u16 = 0x3fff;

/// Attributes that are being put together.
#[derive(Clone, Debug, Default)]
pub struct Attributes(pub Vec<u8>);

impl Attributes {
    /// Adds one of less than 64 KiB.
    pub fn add(&mut self, kind: u16, value: impl AsRef<[u8]>) -> &mut Self {
        let value = value.as_ref();
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    /// Adds one of 32 bits.
    pub fn add_word(&mut self, kind: u16, value: u32) -> &mut Self {
        self.add(kind, value.to_ne_bytes())
    }

    /// Adds one of 64 bits.
    pub fn add_long(&mut self, kind: u16, value: u64) -> &mut Self {
        self.add(kind, value.to_ne_bytes())
    }

    /// Adds a string.
    pub fn add_text(&mut self, kind: u16, text: &str) -> &mut Self {
        self.add(kind, [text.as_bytes(), &[0]].concat())
    }
}

impl AsRef<[u8]> for Attributes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A request to the kernel.
pub struct Request {
    kind: u16,
    flags: u16,
    body: Attributes,
}

impl Request {
    /// Asks for one object.
    pub fn get(kind: u16, fixed: &[u8]) -> Self {
        Self { kind, flags: NLM_F_REQUEST, body: Attributes(fixed.to_vec()) }
    }

    /// Asks for all objects of a kind.
    pub fn dump(kind: u16, fixed: &[u8]) -> Self {
        Self { flags: NLM_F_REQUEST | NLM_F_DUMP, ..Self::get(kind, fixed) }
    }

    /// Adds an attribute.
    pub fn add(&mut self, kind: u16, value: &[u8]) {
        self.body.add(kind, value);
    }

    /// Adds an attribute that holds an address.
    pub fn add_address(&mut self, kind: u16, address: IpAddr) {
        match address {
            IpAddr::V4(address) => self.add(kind, &address.octets()),
            IpAddr::V6(address) => self.add(kind, &address.octets()),
        }
    }

    /// The whole message.
    pub fn emit(&self, sequence: u32) -> Vec<u8> {
        Message { kind: self.kind.into(), flags: self.flags.into(), sequence, body: &self.body.0 }
            .emit(0)
    }
}

/// A message.
pub struct Message<'a> {
    /// Its type.
    pub kind: i32,
    /// Its `NLM_F_` flags.
    pub flags: i32,
    /// What ties an answer to its request.
    pub sequence: u32,
    /// What follows its header.
    pub body: &'a [u8],
}

impl Message<'_> {
    /// Its bytes, as they go to or from the socket with this port ID.
    pub fn emit(&self, port: u32) -> Vec<u8> {
        let length = ((HEADER_LENGTH + self.body.len()) as u32).to_ne_bytes();
        let [kind, flags] = [self.kind, self.flags].map(|it| (it as u16).to_ne_bytes());
        [&length[..], &kind, &flags, &self.sequence.to_ne_bytes(), &port.to_ne_bytes(), self.body]
            .concat()
    }
}

/// The messages in one datagram.
pub fn messages(bytes: &[u8]) -> impl Iterator<Item = Message<'_>> {
    records(bytes, HEADER_LENGTH, |rest| Some(word(rest, 0)? as usize)).filter_map(|record| {
        Some(Message {
            kind: half_word(record, 4)?.into(),
            flags: half_word(record, 6)?.into(),
            sequence: word(record, 8)?,
            body: &record[HEADER_LENGTH..],
        })
    })
}

/// The type and value of each attribute.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    short_records(bytes).filter_map(|it| Some((half_word(it, 2)? & ATTRIBUTE_TYPE, &it[4..])))
}

/// The value of the first attribute of a type.
pub fn attribute(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
}

/// Records that start with a 16-bit length: attributes and next hops.
pub fn short_records(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    records(bytes, 4, |rest| half_word(rest, 0).map(usize::from))
}

/// Ends at the first record whose length is impossible.
fn records(
    mut rest: &[u8],
    shortest: usize,
    length: fn(&[u8]) -> Option<usize>,
) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = rest.get(..length(rest).filter(|&length| length >= shortest)?)?;
        rest = rest.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

/// The 32 bits at `offset`.
pub fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn half_word(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes.get(offset..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

/// An attribute's value as text, which ends at a NUL.
pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// An attribute's value as an address of either family.
pub fn address(value: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(value).map(IpAddr::from);
    ipv4.or_else(|_| <[u8; 16]>::try_from(value).map(IpAddr::from)).ok()
}
