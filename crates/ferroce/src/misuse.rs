//! Misuse that must not build.
