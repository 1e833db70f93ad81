//! The InfiniBand link layer, under unmodified programs.

mod programs;
mod subnet_file;

use std::fs;

use ferroce_tests::{Host, Job, scratch_directory};

/// A host, and the flags that put its programs on a subnet.
struct Node<'a> {
    host: &'a Host,
    flags: String,
}

impl<'a> Node<'a> {
    fn plain(host: &'a Host) -> Self {
        Self { host, flags: "--link infiniband".into() }
    }

    fn with_file(host: &'a Host, text: &str) -> Self {
        let file = scratch_directory().join("subnet.toml");
        fs::write(&file, text).unwrap();
        Self { host, flags: format!("--link infiniband --subnet {}", file.display()) }
    }

    fn job(&self, line: impl AsRef<str>) -> Job<'a> {
        self.host.ferroce(format!("run {} -- {}", self.flags, line.as_ref()))
    }

    /// Serves `client` to a good end, and returns what that printed.
    fn serve(&self, line: &str, client: &Self, client_line: &str) -> String {
        let server = self.job(line).serve();
        let printed = client.job(client_line).succeeds().stdout;
        server.succeeds();
        printed
    }
}
