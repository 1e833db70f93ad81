//! Internal to ferroce.
