//! Boilerplate.

/// Implements `Debug` by calling the named methods.
macro_rules! debug_by {
    ($type:ident $(<$lifetime:lifetime>)? $(: $($method:ident),+)?) => {
        impl std::fmt::Debug for $type $(<$lifetime>)? {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter
                    .debug_struct(stringify!($type))
                    $($(.field(stringify!($method), &self.$method()))+)?
                    .finish_non_exhaustive()
            }
        }
    };
}

/// Writes a builder's setters: `name(value: Type) => field = expression`.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) => $($field:ident).+ = $new:expr;)+) => {
        $($(#[$doc])*
        #[must_use]
        pub fn $name(mut self, $value: $type) -> Self {
            self.$($field).+ = $new;
            self
        })+
    };
}

pub(crate) use {debug_by, setters};
