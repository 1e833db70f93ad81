//! Tests of the local link, with both ends in one process.
