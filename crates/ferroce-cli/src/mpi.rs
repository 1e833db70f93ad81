//! Carries ferroce through MPI's launchers, to hosts whose ranks start with a fresh environment.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use crate::library;
use crate::run::OWN_FAILURE;

/// Open MPI forwards the variables that start so, and reads its parameters from them.
const FORWARDED: &str = "OMPI_MCA_";

/// The variables for a program that may be a launcher or a rank. The user's own stand.
pub fn variables(library: &Path, own: &[(&str, OsString)]) -> Vec<(String, OsString)> {
    let is_set = |name: &str| env::var_os(name).is_some();
    let mut variables = Vec::new();
    if let Some(is_on_one_host) = place_of_job() {
        let mut choose = |names: &[&str], value: &str| {
            if !names.iter().any(|name| is_set(&format!("{FORWARDED}{name}"))) {
                variables.push((format!("{FORWARDED}{}", names[0]), value.into()));
            }
        };
        // Left alone, Open MPI would send even a host's own messages to the device, by libfabric.
        choose(&["pml", "mtl"], if is_on_one_host { "ob1" } else { "^cm" });
        choose(&["btl"], "^ofi,openib,uct");
        // UCX uses shared memory within a host, but is taken only for NVIDIA's adapters.
        choose(&["pml_ucx_devices", "opal_common_ucx_devices", "osc_ucx_devices"], "any");
        return variables;
    }

    // Launchers split these at spaces, and pass them through a shell.
    let is_plain =
        |path: &&str| path.chars().all(|it| it.is_alphanumeric() || "/._+-@".contains(it));
    let command = env::current_exe().unwrap_or_default();
    let [Some(command), Some(library)] =
        [&command, library].map(|path| path.to_str().filter(is_plain))
    else {
        return variables;
    };
    for name in ["PRTE_MCA_odls_base_exec_agent", "OMPI_MCA_orte_fork_agent"] {
        variables
            .extend((!is_set(name)).then(|| (name.into(), format!("{command} run --").into())));
    }
    variables.push(("FERROCE_PROXY_PREFIX".into(), format!("{command} stage {library} --").into()));
    let inherited =
        env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let settings = inherited.chain(own.iter().map(|(name, value)| ((*name).into(), value.clone())));
    // Each host has its own files.
    let travels = |name: &str| {
        name.starts_with("FERROCE_") && !name.ends_with("_CAPTURE") && !name.ends_with("_PREFIX")
    };
    variables.extend(
        settings
            .filter(|(name, _)| travels(name))
            .map(|(name, value)| (format!("{FORWARDED}{name}"), value)),
    );
    variables
}

/// In a rank of Open MPI, whether all of the job is on this host.
fn place_of_job() -> Option<bool> {
    Some(env::var_os("OMPI_COMM_WORLD_SIZE")? == env::var_os("OMPI_COMM_WORLD_LOCAL_SIZE")?)
}

/// In a rank of Open MPI, takes on the settings that its launcher had.
///
/// # Safety
/// The process must have only one thread.
pub unsafe fn adopt_settings() {
    for (name, value) in env::vars_os().filter(|_| place_of_job().is_some()) {
        let name = name.to_str().and_then(|name| name.strip_prefix(FORWARDED));
        if let Some(name) =
            name.filter(|it| it.starts_with("FERROCE_") && env::var_os(it).is_none())
        {
            // SAFETY: the caller promises that nobody else reads the environment.
            unsafe { env::set_var(OsStr::new(name), value) };
        }
    }
}

/// Puts the library where the environment that MPICH forwards expects it, and starts its proxy.
#[derive(clap::Args)]
pub struct Stage {
    library: PathBuf,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

impl Stage {
    pub fn execute(self) -> ExitCode {
        let error = match library::unpack_at(&self.library) {
            Ok(()) => Command::new(&self.command[0]).args(&self.command[1..]).exec(),
            Err(error) => error,
        };
        eprintln!("ferroce: cannot start this host's ranks: {error}");
        OWN_FAILURE.into()
    }
}
