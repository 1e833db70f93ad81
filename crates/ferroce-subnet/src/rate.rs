//! The link rates that a subnet can report.

/// The rate of a link with four lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// In Gb/s.
    pub gigabits: u16,
    /// Its `ibv_rate` code.
    pub code: u8,
    /// The code of one lane's speed, as in `active_speed`.
    pub speed: u8,
    /// The generation's name.
    pub name: &'static str,
}

impl Rate {
    /// What a port reports unless the subnet file says otherwise.
    pub const DEFAULT: Self = Self { gigabits: 40, code: 7, speed: 4, name: "QDR" };

    pub(crate) const ALL: [Self; 7] = [
        Self { gigabits: 10, code: 3, speed: 1, name: "SDR" },
        Self { gigabits: 20, code: 6, speed: 2, name: "DDR" },
        Self::DEFAULT,
        Self { gigabits: 56, code: 12, speed: 16, name: "FDR" },
        Self { gigabits: 100, code: 16, speed: 32, name: "EDR" },
        Self { gigabits: 200, code: 17, speed: 64, name: "HDR" },
        Self { gigabits: 400, code: 21, speed: 128, name: "NDR" },
    ];
}
