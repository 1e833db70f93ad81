//! Typed values from TOML tables, which remember where they stood.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::partition::Network;

pub(super) struct Mistake {
    /// The offset in the text.
    pub(super) at: usize,
    pub(super) cause: String,
}

/// A table.
pub(super) struct Fields<'a> {
    table: &'a DeTable<'a>,
    title: &'static str,
    at: usize,
}

/// A key and its value.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    key: &'static str,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Fields<'a> {
    pub(super) fn new(table: &'a DeTable<'a>, title: &'static str, at: usize) -> Self {
        Self { table, title, at }
    }

    pub(super) fn allow_only(&self, known: &[&str]) -> Result<(), Mistake> {
        let unknown = self.table.keys().filter(|key| !known.contains(&&**key.get_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else { return Ok(()) };
        let (name, title, known) = (key.get_ref(), self.title, known.join(", "));
        let cause = format!("unknown key `{name}`; {title} takes {known}");
        Err(Mistake { at: key.span().start, cause })
    }

    pub(super) fn get(&self, key: &'static str) -> Option<Field<'a>> {
        Some(Field { key, value: self.table.get(key)? })
    }

    pub(super) fn require(&self, key: &'static str) -> Result<Field<'a>, Mistake> {
        let missing = || Mistake { at: self.at, cause: format!("{} needs `{key}`", self.title) };
        self.get(key).ok_or_else(missing)
    }

    /// The tables of an array, each of which is headed by `title`.
    pub(super) fn tables(
        &self,
        key: &'static str,
        title: &'static str,
    ) -> Result<Vec<Self>, Mistake> {
        let Some(field) = self.get(key) else { return Ok(Vec::new()) };
        let wrong = || field.mistake(format!("must be written as {title}"));
        let table = |item: &'a Spanned<DeValue<'a>>| {
            Ok(Self::new(item.get_ref().as_table().ok_or_else(wrong)?, title, item.span().start))
        };
        field.value.get_ref().as_array().ok_or_else(wrong)?.iter().map(table).collect()
    }
}

impl Field<'_> {
    /// `cause` completes a sentence that starts with the key.
    pub(super) fn mistake(self, cause: impl Display) -> Mistake {
        Mistake { at: self.value.span().start, cause: format!("`{}` {cause}", self.key) }
    }

    pub(super) fn flag(self) -> Result<bool, Mistake> {
        self.value.get_ref().as_bool().ok_or_else(|| self.mistake("must be true or false"))
    }

    pub(super) fn number(self, range: RangeInclusive<u64>) -> Result<u64, Mistake> {
        self.unsigned().filter(|number| range.contains(number)).ok_or_else(|| {
            let (least, most) = range.into_inner();
            let most = if most > 0xff { format!("{most:#x}") } else { most.to_string() };
            self.mistake(format!("must be a whole number from {least} to {most}"))
        })
    }

    /// The meaning of one of a few numbers.
    pub(super) fn choice<T>(
        self,
        choices: impl IntoIterator<Item = (u64, T)>,
    ) -> Result<T, Mistake> {
        let mut others = Vec::new();
        for (number, meaning) in choices {
            if self.unsigned() == Some(number) {
                return Ok(meaning);
            }
            others.push(number.to_string());
        }
        Err(self.mistake(format!("must be one of {}", others.join(", "))))
    }

    pub(super) fn ipv4(self) -> Result<Ipv4Addr, Mistake> {
        let address = self.text().and_then(|text| text.parse::<Ipv4Addr>().ok());
        address
            .filter(|ip| !(ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast()))
            .ok_or_else(|| self.mistake(r#"must be a host's IPv4 address, such as "192.0.2.1""#))
    }

    /// A list of addresses and networks, or just one.
    pub(super) fn networks(self) -> Result<Vec<Network>, Mistake> {
        match self.value.get_ref().as_array() {
            Some(items) => items.iter().map(|value| Self { value, ..self }.network()).collect(),
            None => Ok(vec![self.network()?]),
        }
    }

    fn network(self) -> Result<Network, Mistake> {
        let read = |text: &str| {
            let (address, prefix) =
                text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
            let address: IpAddr = address.parse().ok()?;
            let bits = Network::bits_of(address);
            let prefix =
                prefix.map_or(Ok(bits), str::parse).ok().filter(|prefix| *prefix <= bits)?;
            Some(Network { address, prefix })
        };
        self.text().and_then(read).ok_or_else(|| {
            let given = self.text().map_or(String::new(), |text| format!(", not {text:?}"));
            self.mistake(format!(r#"takes addresses and networks, such as "192.0.2.0/24"{given}"#))
        })
    }

    fn text(&self) -> Option<&str> {
        self.value.get_ref().as_str().map(str::trim)
    }

    /// A number, which may be in quotes: other readers of TOML refuse a bare 64-bit GUID.
    fn unsigned(self) -> Option<u64> {
        if let Some(integer) = self.value.get_ref().as_integer() {
            return u64::from_str_radix(integer.as_str(), integer.radix()).ok();
        }
        let text = self.text()?;
        text.strip_prefix("0x")
            .map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16))
            .ok()
    }
}
