//! Packet sequence numbers.

/// A 24-bit packet sequence number, which wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// The low 24 bits of `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & 0xff_ffff)
    }

    /// The number itself.
    #[inline]
    pub const fn value(self) -> u32 {
        self.0
    }

    /// The number `count` packets later.
    #[inline]
    pub const fn after(self, count: u32) -> Self {
        Self::new(self.0.wrapping_add(count))
    }

    /// The number just before this one.
    #[inline]
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// How far this is ahead of `other`: negative in the half of the space behind it.
    #[inline]
    pub const fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }
}

#[cfg(test)]
mod tests {
    use super::Psn;

    #[test]
    fn distances_hold_across_the_wrap() {
        let last = Psn::new(0xff_ffff);
        assert_eq!(last.after(3), Psn::new(2));
        assert_eq!(Psn::new(2).since(last), 3);
        assert_eq!(last.since(Psn::new(2)), -3);
        assert_eq!(Psn::new(0).previous(), last);
    }
}
