//! Links the library with rdma-core's SONAME and symbol versions.

use std::error::Error;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=link");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // The command's build script works out the same place.
    let shared = out.ancestors().find(|folder| folder.ends_with("build"));
    let delivery = shared.ok_or("OUT_DIR is not inside a build folder")?.join("ferroce-capi.so");

    let script = fs::read_to_string("link/ld.sh")?
        .replace("@LINKER@", &quoted(&gnu_linker()?))
        .replace("@DELIVERY@", &quoted(&delivery));
    let stand_in = out.join("ld.bfd");
    fs::write(&stand_in, script)?;
    fs::set_permissions(&stand_in, fs::Permissions::from_mode(0o755))?;

    let exports = out.join("exports.map");
    // The version that programs ask `munmap` and the like for. It must be the object's first, or a
    // reference with no version would pass over those stand-ins as `dlsym` does.
    let version = match env::var("CARGO_CFG_TARGET_ARCH")?.as_str() {
        "x86_64" => "GLIBC_2.2.5",
        "riscv64" => "GLIBC_2.27",
        _ => "GLIBC_2.17",
    };
    println!("cargo::rustc-env=FIRST_LIBC_VERSION={version}");
    fs::write(&exports, format!("{version} {{}};\n{}", fs::read_to_string("link/exports.map")?))?;
    for argument in [
        &format!("-B{}", out.display()),
        "-fuse-ld=bfd",
        "-Xlinker",
        &format!("--version-script={}", exports.display()),
        "-Wl,--undefined-version",
        "-Wl,--exclude-libs=ALL",
        "-Wl,-soname=libibverbs.so.1",
        // Names the folder that the command unpacks the library into.
        "-Wl,--build-id=sha1",
        // The progress thread must outlive a dlclose.
        "-Wl,-z,nodelete",
        "-Wl,-Bsymbolic-functions",
    ] {
        println!("cargo::rustc-link-arg-cdylib={argument}");
    }
    // See src/process/imports.rs.
    for name in
        "memcpy memmove memset memcmp bcmp process_vm_readv write writev clock_nanosleep".split(' ')
    {
        println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap={name}");
    }
    Ok(())
}

/// The GNU linker that goes with the target's C compiler.
fn gnu_linker() -> Result<PathBuf, Box<dyn Error>> {
    let compiler = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    let answer = Command::new(&compiler)
        .arg("-print-prog-name=ld.bfd")
        .output()
        .map_err(|error| format!("cannot run the C compiler `{compiler}`: {error}"))?;
    let name = String::from_utf8(answer.stdout)?;
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|folder| folder.join(name.trim()))
        .find(|path| path.is_file())
        .ok_or_else(|| "GNU ld (ld.bfd) is not installed".into())
}

/// A path as it stands between single quotes in a shell script.
fn quoted(path: &Path) -> String {
    path.to_string_lossy().replace('\'', r"'\''")
}
