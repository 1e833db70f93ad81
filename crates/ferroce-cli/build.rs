//! Tells the command where ferroce-capi's linker leaves the shared object.

use std::env;
use std::error::Error;
use std::fs::OpenOptions;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let shared = out.ancestors().find(|folder| folder.ends_with("build"));
    let library = shared.ok_or("OUT_DIR is not inside a build folder")?.join("ferroce-capi.so");
    // `cargo check` links nothing, but still needs a file to include.
    OpenOptions::new().create(true).append(true).open(&library)?;
    println!("cargo::rustc-env=FERROCE_LIBRARY={}", library.display());
    Ok(())
}
