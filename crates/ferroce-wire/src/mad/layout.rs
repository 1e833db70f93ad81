//! Structs whose fields lie at fixed bit positions, most significant bit first.

/// A value that fills `width` bits, starting at bit `at`. Both must lie within `bytes`.
pub(crate) trait Field {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self;
    /// Sets bits that are still zero. Bits of the value beyond `width` are dropped.
    fn write(&self, bytes: &mut [u8], at: usize, width: usize);
}

impl Field for u64 {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self {
        let end = (at + width).div_ceil(8);
        let window = bytes[at / 8..end].iter().fold(0, |all, &byte| all << 8 | Self::from(byte));
        (window >> (end * 8 - at - width)) & (Self::MAX >> (64 - width))
    }

    fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
        let end = (at + width).div_ceil(8);
        let mut window = (self & (Self::MAX >> (64 - width))) << (end * 8 - at - width);
        for byte in bytes[at / 8..end].iter_mut().rev() {
            *byte |= window as u8;
            window >>= 8;
        }
    }
}

macro_rules! narrow_fields {
    ($($integer:ty),*) => {$(
        impl Field for $integer {
            fn read(bytes: &[u8], at: usize, width: usize) -> Self {
                u64::read(bytes, at, width) as Self
            }

            fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
                u64::from(*self).write(bytes, at, width);
            }
        }
    )*};
}
narrow_fields!(u8, u16, u32);

impl Field for bool {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self {
        u64::read(bytes, at, width) != 0
    }

    fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
        u64::from(*self).write(bytes, at, width);
    }
}

impl<const SIZE: usize> Field for [u8; SIZE] {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self {
        let mut array = [0; SIZE];
        array.copy_from_slice(&bytes[at / 8..][..width / 8]);
        array
    }

    fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
        bytes[at / 8..][..width / 8].copy_from_slice(self);
    }
}

impl Field for ferroce_types::Gid {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self {
        Self(Field::read(bytes, at, width))
    }

    fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
        self.0.write(bytes, at, width);
    }
}

/// Declares a struct that is a [`Field`]. Each of its fields gives `[byte, bit, width in bits]`,
/// as the specification's tables do. Bits that no field covers are reserved: sent as zeros, and
/// ignored on arrival.
macro_rules! layout {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[$field_meta:meta])* $field:ident: $type:ty = [$byte:expr, $bit:expr, $width:expr],)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl Field for $name {
            fn read(bytes: &[u8], at: usize, _width: usize) -> Self {
                Self { $($field: Field::read(bytes, at + $byte * 8 + $bit, $width),)* }
            }

            fn write(&self, bytes: &mut [u8], at: usize, _width: usize) {
                $(self.$field.write(bytes, at + $byte * 8 + $bit, $width);)*
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::read(&[0; super::SIZE], 0, 0)
            }
        }
    )*};
}
pub(crate) use layout;
