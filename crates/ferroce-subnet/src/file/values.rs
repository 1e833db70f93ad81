//! The kinds of value in a subnet file. Each refuses a wrong one with what it takes.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use ferroce_types::Mtu;
use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Unexpected, Visitor};

use crate::Rate;
use crate::partition::Network;

/// A whole number, which may be in quotes: other readers of TOML refuse a bare 64-bit GUID.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Number<const LEAST: u64, const MOST: u64>(pub u64);

impl<'de, const LEAST: u64, const MOST: u64> Deserialize<'de> for Number<LEAST, MOST> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let number = input.deserialize_any(Unsigned).ok().filter(|it| (LEAST..=MOST).contains(it));
        number.map(Self).ok_or_else(|| {
            let most = if MOST > 0xff { format!("{MOST:#x}") } else { MOST.to_string() };
            Error::custom(format!("the value must be a whole number from {LEAST} to {most}"))
        })
    }
}

/// The address of one host.
#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub(super) struct HostAddress(pub Ipv4Addr);

impl TryFrom<String> for HostAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_one =
            |ip: &Ipv4Addr| !(ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast());
        let address = text.trim().parse().ok().filter(is_one);
        address.map(Self).ok_or(r#"the value must be a host's IPv4 address, such as "192.0.2.1""#)
    }
}

/// A list of addresses and networks, or just one.
#[derive(Default)]
pub(super) struct Networks(pub Vec<Network>);

impl<'de> Deserialize<'de> for Networks {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Networks {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(r#"addresses and networks, such as "192.0.2.0/24""#)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        let network = network(text.trim()).map(|network| Self(vec![network]));
        network.ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self(more)) = items.next_element()? {
            self.0.extend(more);
        }
        Ok(self)
    }
}

pub(super) fn mtu<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Mtu>, D::Error> {
    choose(input, (1..=5).filter_map(Mtu::from_raw).map(|mtu| (mtu.bytes().into(), mtu))).map(Some)
}

pub(super) fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Rate>, D::Error> {
    choose(input, Rate::ALL.map(|rate| (rate.gigabits.into(), rate))).map(Some)
}

/// The meaning of one of a few numbers.
fn choose<'de, D: Deserializer<'de>, T>(
    input: D,
    choices: impl IntoIterator<Item = (u64, T)>,
) -> Result<T, D::Error> {
    let (given, mut others) = (input.deserialize_any(Unsigned).ok(), Vec::new());
    for (number, meaning) in choices {
        if given == Some(number) {
            return Ok(meaning);
        }
        others.push(number.to_string());
    }
    Err(Error::custom(format!("the value must be one of {}", others.join(", "))))
}

fn network(text: &str) -> Option<Network> {
    let (address, prefix) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
    let address: IpAddr = address.parse().ok()?;
    let bits = Network::bits_of(address);
    let prefix = prefix.map_or(Ok(bits), str::parse).ok().filter(|prefix| *prefix <= bits)?;
    Some(Network { address, prefix })
}

struct Unsigned;

impl Visitor<'_> for Unsigned {
    type Value = u64;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a whole number")
    }

    fn visit_u64<E>(self, number: u64) -> Result<u64, E> {
        Ok(number)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<u64, E> {
        number.try_into().map_err(E::custom)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<u64, E> {
        let (text, hex) = (text.trim(), |digits| u64::from_str_radix(digits, 16));
        text.strip_prefix("0x").map_or_else(|| text.parse(), hex).map_err(E::custom)
    }
}
